"""Whether some draws cover the mass that the search and the pilots found."""

from typing import NamedTuple

import numpy as np

from custom_steps.exploration.modes import Mode, ModeSet
from custom_steps.exploration.region import Region
from custom_steps.search.searcher import ModeSearcher
from custom_steps.target import Target

MIN_DRAW_COUNT = 100  # The range of fewer says little.
MAX_COMPARED_ELEMENTS = 2**23
MIN_OUTSIDE_COUNT = 25  # Fewer of a trace's correlated draws may be one excursion into a tail.
MIN_MISSED_MASS = 0.01
NEGLECT_RATIO = 0.25  # A mode is neglected if it gets less than this fraction of its share.
DRAWS_PER_VISIT, MIN_EXPECTED_VISITS = 20, 10


class ModeCheck(NamedTuple):
    """The results of one warmup, against which any draws of its target can be checked."""

    target: Target
    searcher: ModeSearcher
    is_made: bool
    """False if warmup did not look for other modes, as under a proposal of the user's."""
    mode_set: ModeSet | None = None
    """None where a proof or a search of the whole posterior made pilot chains needless."""
    is_complete: bool = True
    is_external: bool = False
    """Whether the draws to be checked come from another kernel than the pilots used."""
    failure: str | None = None
    """The exception from the model's Python code that ended the check."""

    def get_warning(self, points: np.ndarray, columns: np.ndarray | None = None) -> str | None:
        """Describe the mass that rows of draws miss, or why that could not be checked.

        If `columns` is given, only those hold real draws.
        """
        if self.failure:
            return (
                f"The check for other modes failed, as the log density raised {self.failure}. "
                "It should return -inf where it cannot be evaluated."
            )
        if warning := self.searcher.get_warning(points):
            return warning
        if not self.is_complete:
            return "The check for other modes was cut short by max_seconds or max_evaluations."
        if self.mode_set is None or len(points) < MIN_DRAW_COUNT:
            return None
        if len(self.mode_set.modes) == 1 and not self.is_external:
            return None
        columns = np.arange(self.target.size) if columns is None else columns
        points = points[:: 1 + points.size // MAX_COMPARED_ELEMENTS, columns]
        warnings = (self._check_mode(mode, points, columns) for mode in self.mode_set.modes)
        return next(filter(None, warnings), None)

    def _check_mode(self, mode: Mode, points: np.ndarray, columns: np.ndarray) -> str | None:
        trace = mode.draws.points[:, columns]
        fraction, index = Region(points).get_outside_fraction(trace)
        if fraction * len(trace) < MIN_OUTSIDE_COUNT:
            fraction = 0.0
        difference = (
            "" if index is None else f", at other values of {self._get_name(columns[index])}"
        )
        if np.isnan(mode.mass):
            return (
                f"The draws may miss a mode{difference}: pilot chains stay in separate regions, "
                "whose masses could not be compared."
                if fraction
                else None
            )
        missed = fraction * mode.mass
        if mode.mass < 1 and mode.mass * len(points) > DRAWS_PER_VISIT * MIN_EXPECTED_VISITS:
            share = 1 - Region(trace).get_outside_fraction(points)[0]
            missed = max(missed, mode.mass - share if share < NEGLECT_RATIO * mode.mass else 0)
        if missed < MIN_MISSED_MASS:
            return None
        return (
            f"The draws miss a mode{difference}: pilot chains find about {missed:.0%} of the "
            "posterior's mass in regions with few or no draws."
        )

    def _get_name(self, column: int) -> str:
        return next(v.name for v in self.target.variables if column < v.columns.stop)
