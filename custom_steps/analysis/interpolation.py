"""The conditional distributions of elements with many values, from a few evaluations.

As the other variables change, the log density of a count or a change point over its values stays
in the span of a few basis functions, as many as the model has sufficient statistics. Snapshots of
the full table at a few points determine that basis, and the knots whose values determine the
coefficients (Barrault, Maday, Nguyen and Patera 2004, the empirical interpolation method). The
result is numerical and not a proof, so it is used only for proposals.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

import numpy as np

from custom_steps.analysis.couplings import get_term_cells
from custom_steps.analysis.term_sums import evaluate_term_sums
from custom_steps.analysis.terms import Terms
from custom_steps.internals import Indices, Matrix
from custom_steps.target import Target
from custom_steps.target.caching import cache_on_owner
from custom_steps.target.graphs import NumpyFunction

CHUNK_LENGTH = 16
"""Tables are filled in chunks of this length."""
_JITTER_SCALES = 0.2 ** np.arange(6)
_BATCH_ELEMENTS = 2**20


@dataclass(frozen=True)
class InterpolationOptions:
    """The size limits and the convergence criteria of an interpolant.

    Attributes
    ----------
    count_range_factor
        The table of an unbounded count extends to this multiple of the largest known count.
    absolute_tolerance, relative_tolerance
        The accepted error in log density, and the relative error attributed to rounding.
    max_magnitude_ratio
        A snapshot this many times larger than the first is from an extreme point, and is rejected.
    """

    count_range_factor: int = 8
    max_value_count: int = 2**14
    max_table_entries: int = 2**22
    max_basis_size: int = 16
    absolute_tolerance: float = 1e-4
    relative_tolerance: float = 1e-10
    required_consecutive_fits: int = 2
    max_magnitude_ratio: float = 1e3


_OPTIONS = InterpolationOptions()


class Interpolant(NamedTuple):
    """An element's table is offsets + sum of functions[j] * (knot j + 1's terms - knot 0's)."""

    columns: Indices
    cells: Indices
    firsts: Indices
    """Each element's first value."""
    lengths: Indices
    open_ended: Indices
    knots: Matrix
    """The values, with a row for each evaluation."""
    offsets: Matrix
    functions: Matrix
    """The basis functions, with consecutive rows for each element."""


def get_table_lengths(
    target: Target, columns: np.ndarray, typical_values: np.ndarray
) -> np.ndarray | None:
    """Return the number of values to tabulate for `columns`, or None if there are too many."""
    lengths = target.period[columns]
    if (unbounded := lengths <= 0).any():
        counts = _build_count_reader(target)()
        largest = max(np.max(values, initial=0) for values in (*counts, typical_values))
        lengths = np.where(
            unbounded, _OPTIONS.count_range_factor * (largest + CHUNK_LENGTH), lengths
        )
    fits_in_memory = lengths.max() <= min(
        _OPTIONS.max_value_count, _OPTIONS.max_table_entries / len(columns)
    )
    return lengths.astype(int) if fits_in_memory else None


@cache_on_owner
def _build_count_reader(target: Target) -> Callable[[], list[np.ndarray]]:
    """Return a function that gives the current values of the observed integer variables."""
    model = target.model
    counts = [model.rvs_to_values[rv] for rv in model.observed_RVs if "int" in rv.dtype]
    return NumpyFunction([], counts) if counts else list


@np.errstate(all="ignore")
def fit_interpolant(
    target: Target, columns: np.ndarray, lengths: np.ndarray
) -> tuple[Interpolant, bool]:
    """Return the interpolant of `columns` that share no term, and whether it has converged."""
    snapshots, rows = _SnapshotGenerator(target, columns, lengths), np.arange(len(columns))
    base = snapshots.first
    is_possible = np.isfinite(base)
    base, reference_knot = np.where(is_possible, base, 0), is_possible.argmax(axis=1)
    # Errors matter most at the small counts, where a table usually has its mass.
    distances = np.maximum(np.arange(base.shape[1]) - reference_knot[:, None], 0)
    weights = np.where(
        target.period[columns, None] > 0, 1, CHUNK_LENGTH / (CHUNK_LENGTH + distances)
    )
    knots: list[np.ndarray] = []
    functions: list[np.ndarray] = []
    consecutive_fits = 0
    while consecutive_fits < _OPTIONS.required_consecutive_fits and len(knots) < min(
        _OPTIONS.max_basis_size, lengths.max() / 2
    ):
        if (snapshot := snapshots.draw_snapshot()) is None:
            break
        table, jitter = snapshot
        change = np.where(is_possible, table - base, 0)
        error = change = np.where(is_possible, change - change[rows, reference_knot, None], 0)
        for knot, function in zip(knots, functions, strict=True):
            error = error - function * change[rows, knot, None]
        knot = np.abs(weights * error).argmax(axis=1)
        rounding = _OPTIONS.relative_tolerance * np.abs(np.where(is_possible, table, 0)).max(axis=1)
        exceeds_tolerance = (
            np.abs(weights * error)[rows, knot] > _OPTIONS.absolute_tolerance * jitter**2 + rounding
        )
        consecutive_fits = 0 if exceeds_tolerance.any() else consecutive_fits + 1
        if exceeds_tolerance.any():
            new = np.where(exceeds_tolerance[:, None], error / error[rows, knot, None], 0)
            # Each function is one at its own knot and zero at the others.
            functions = [*(old - new * old[rows, knot, None] for old in functions), new]
            knots.append(np.where(exceeds_tolerance, knot, reference_knot))

    offsets = base = base - base[rows, reference_knot, None]
    for knot, function in zip(knots, functions, strict=True):
        offsets = offsets - function * base[rows, knot, None]
    # Each table begins at its first possible value, and ends in whole chunks of impossible ones.
    indices = reference_knot[:, None] + np.arange(-(-base.shape[1] // CHUNK_LENGTH) * CHUNK_LENGTH)
    is_in_range, indices = indices < lengths[:, None], np.minimum(indices, base.shape[1] - 1)
    offsets = np.where(is_possible, offsets, -np.inf)[rows[:, None], indices]
    shifted_functions = np.reshape(functions, (-1, *base.shape))[
        :, rows[:, None], indices
    ].swapaxes(0, 1)
    interpolant = Interpolant(
        columns,
        snapshots.cells,
        target.lower[columns].astype(int) + reference_knot,
        lengths - reference_knot,
        (target.period[columns] <= 0).astype(int),
        target.lower[columns] + np.array([reference_knot, *knots]),
        np.ascontiguousarray(np.where(is_in_range, offsets, -np.inf)),
        np.ascontiguousarray(shifted_functions.reshape(-1, indices.shape[1])),
    )
    return interpolant, consecutive_fits == _OPTIONS.required_consecutive_fits and bool(
        is_possible.any(axis=1).all()
    )


class _SnapshotGenerator:
    """Full tables, with one row for each element, at points around PyMC's initial point."""

    def __init__(self, target: Target, columns: np.ndarray, lengths: np.ndarray) -> None:
        terms = Terms.from_target(target)
        self.cells = get_term_cells(terms.get_column_dependencies(columns))
        self._target, self._columns, self._sums = target, columns, terms.bind_sums(self.cells)
        indices = np.arange(lengths.max())[:, None]
        self._values = target.lower[columns] + np.minimum(indices, lengths - 1)
        self._is_padding = (indices >= lengths).T
        # A fixed seed makes the proposal a function of the data alone.
        self._rng, self._jitters = np.random.default_rng(0), list(_JITTER_SCALES)
        self._vary_discrete = cycle([False, True])
        self.first = self._evaluate_snapshot(_JITTER_SCALES[-1])

    def draw_snapshot(self) -> tuple[np.ndarray, float] | None:
        """Return a table with the support of the first, and its jitter scale, or None."""
        is_possible = np.isfinite(self.first)
        largest = 1 + np.abs(self.first[is_possible]).max(initial=0)
        while self._jitters:
            table = self._evaluate_snapshot(self._jitters[0])
            # Another variable may leave an element at most one possible value, as absence does.
            table = np.where(np.isfinite(table).sum(axis=1)[:, None] > 1, table, self.first)
            has_same_support = np.array_equal(np.isfinite(table), is_possible)
            if (
                has_same_support
                and (np.abs(table[is_possible]) < _OPTIONS.max_magnitude_ratio * largest).all()
            ):
                return table, self._jitters[0]
            del self._jitters[0]
        return None

    def _evaluate_snapshot(self, jitter: float) -> np.ndarray:
        target, rng = self._target, self._rng
        lower, period = target.lower, target.period
        point = target.origin + jitter * rng.standard_normal(target.size)
        point = np.where(target.discrete, target.origin + rng.integers(4, size=target.size), point)
        uniform = lower + period * rng.random(target.size)
        point = np.where(period > 0, np.where(target.discrete, np.floor(uniform), uniform), point)
        if not next(self._vary_discrete):  # The initial values are most likely to be feasible.
            point = np.where(target.discrete, target.origin, point)
        out = np.empty((len(self._values), len(self._columns) + 1))
        batch = 1 + _BATCH_ELEMENTS // target.size
        for start in range(0, len(out), batch):
            values = self._values[start : start + batch]
            points = np.tile(point, (len(values), 1))
            points[:, self._columns] = values
            evaluate_term_sums(self._sums.handle, points, out[start : start + batch])
        return np.where(self._is_padding, -np.inf, out[:, :-1].T)
