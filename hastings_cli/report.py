"""``hastings report``: the page for a saved result."""

from pathlib import Path

import custom_steps as cs
import validation

from .terminal import print_text


def run(file: Path, page: Path) -> None:
    """Write the page. It opens with the verdict, so a run that did not converge is no error."""
    try:
        idata = cs.load(file)
    except OSError as error:
        raise ValueError(f"Cannot read {file} as a saved ArviZ result (netCDF): {error}") from error
    validation.report(idata, page, title=file.name)
    print_text(f"Report: {page}")
