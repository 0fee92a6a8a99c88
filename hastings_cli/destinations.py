"""The files that a command writes, checked before any work is done."""

import tempfile
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path


@dataclass(frozen=True)
class Destinations:
    """Where the report, the draws and the predictions go. None may be an input, or another."""

    source: Path | None
    report: Path | None = None
    save: Path | None = None
    new_table: Path | None = None
    predictions: Path | None = None

    def __post_init__(self) -> None:
        if bool(self.new_table) != bool(self.predictions):
            raise ValueError("Pass both --predict NEW.csv and --predictions OUT.csv.")
        inputs = {"the input": self.source, "the table to predict for": self.new_table}
        outputs = {
            "the report": self.report,
            "the saved draws": self.save,
            "the predictions": self.predictions,
        }
        given = [(role, path) for role, path in (inputs | outputs).items() if path]
        for (role, path), (other_role, other) in combinations(given, 2):
            linked = path.exists() and other.exists() and path.samefile(other)
            if other_role in outputs and (linked or path.resolve() == other.resolve()):
                raise ValueError(f"Writing {other_role} to {other} would overwrite {role}.")
        if self.predictions and self.predictions.suffix.lower() in (".xlsx", ".xls", ".ods"):
            raise ValueError(
                f"Predictions are written as CSV: name the file {self.predictions.stem}.csv."
            )
        for path in filter(None, outputs.values()):
            if path.exists() and not path.is_file():
                raise ValueError(f"Cannot write {path}: it is not a file.")
            require_writable(path.resolve().parent)


def require_writable(directory: Path) -> None:
    """Raise an OSError that names the directory, unless a file can be made in it."""
    try:
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise OSError(f"Cannot write in the directory {directory}: {error.strerror}.") from error
