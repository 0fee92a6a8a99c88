"""What the results of `check_sampler` and `calibrate` have in common."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from validation.results import Result, Verdict

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False, eq=False)
class VerdictResult(Result):
    """A verdict on a sampler, with its reason."""

    verdict: Verdict
    reason: str

    def headline(self) -> str:
        return f"{self.verdict}: {self.reason}"

    def raise_if_failed(self) -> None:
        """Raise AssertionError on anything but a pass."""
        __tracebackhide__ = True
        if self.verdict != "pass":
            raise AssertionError(repr(self))


@dataclass(frozen=True, repr=False, eq=False)
class Outcome(VerdictResult):
    """A verdict from replicates on simulated data."""

    level: float
    replicates: int
    findings: pd.DataFrame
    """Each quantity's strongest finding, strongest first, with p-values adjusted for all tests."""
    curves: dict[str, np.ndarray]
    """For the strongest findings, one value a replicate. They are uniform for a correct sampler."""
    band_level: float
    """Upper bound on the probability of a uniform curve leaving its band anywhere."""

    @property
    def quantity(self) -> str | None:
        """The quantity that failed most clearly, if any did."""
        return self.findings["quantity"].iloc[0] if self.verdict == "fail" else None

    @property
    def direction(self) -> str | None:
        """How that quantity is wrong, such as "too high" or "too narrow"."""
        return self.findings["direction"].iloc[0] if self.verdict == "fail" else None

    def headline(self) -> str:
        return f"{super().headline()} ({self.replicates:,} replicates, level {self.level:g})"

    def details(self) -> pd.DataFrame | None:
        flagged = self.findings[self.findings["p_value"] < 0.05]
        return None if self.verdict == "pass" or flagged.empty else flagged.head(10)

    def plot(self) -> Figure:
        """Draw each curve's ECDF minus the uniform one, inside a simultaneous band."""
        from .figures import plot_ecdf_differences

        return plot_ecdf_differences(self.curves, self.band_level, self.verdict)


def check_level(level: float) -> None:
    """Raise unless a false-alarm level is a probability."""
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, not {level!r}")
