"""Exact marginalisation of discrete elements by variable elimination."""

from collections.abc import Collection, Sequence

import numpy as np

from custom_steps.analysis.elements import Elements
from custom_steps.analysis.elimination import EliminationPlan, plan_elimination
from custom_steps.analysis.sum_product import (
    ConditionalTables,
    SummationRecord,
    evaluate_log_marginals,
    redraw_elements,
)
from custom_steps.analysis.terms import Terms
from custom_steps.internals import pack_record
from custom_steps.target import Target, Variable
from custom_steps.target.block import Block
from custom_steps.target.caching import OwnerCache
from custom_steps.target.graphs import Graph

MAX_ASSIGNMENTS = 2**16
_MAX_TABLE_ENTRIES = 2**22
"""A chain has three tables, which then take 100 MB."""
_BATCH_TERMS = 2**22
"""A batch evaluates about this many terms, so that Ctrl-C is handled promptly."""
_PLANS: OwnerCache[tuple[EliminationPlan | None, float]] = OwnerCache()
"""Each plan, or None, with the limit on assignments under which it was sought."""


class Summation:
    """Elements of finite support, which a few evaluations of the density sum out.

    Use `Summation.from_variables`. The summation follows `pm.set_data`.
    """

    def __init__(self, target: Target, columns: np.ndarray) -> None:
        self.target, self.columns = target, columns
        self._constant_tables: tuple[object, ConditionalTables] | None = None

    @classmethod
    def from_variables(
        cls, target: Target, variables: Sequence[Variable], max_assignments: float = MAX_ASSIGNMENTS
    ) -> Summation | None:
        """Return the summation, or None if a variable is unbounded or too many are coupled."""
        terms = Terms.from_target(target)
        for variable in variables:
            element_count = variable.size // (variable.shape[-1] if variable.is_multinomial else 1)
            if element_count > np.log2(max_assignments) and not terms.is_local(variable):
                return None
        return cls.from_columns(target, Block(target, variables).columns, max_assignments)

    @classmethod
    def from_columns(
        cls, target: Target, columns: np.ndarray, max_assignments: float
    ) -> Summation | None:
        """Sum out `columns`, under the same conditions as `from_variables`."""
        summation = cls(target, columns)
        return summation if summation._find_plan(max_assignments) else None

    def _find_plan(self, max_assignments: float) -> EliminationPlan | None:
        terms = Terms.from_target(self.target)
        elements = Elements.from_columns(self.target, self.columns)
        value_counts = elements.value_counts
        if value_counts.min() < 1:
            return None
        max_assignments = min(max_assignments, _MAX_TABLE_ENTRIES / len(self.columns))
        plans, key = _PLANS.get_entries(terms), (self.columns.tobytes(), value_counts.tobytes())
        plan, rejected_limit = plans.get(key, (None, 0))
        if plan is None and max_assignments > rejected_limit:
            dependencies = (
                terms.get_column_dependencies(elements.columns) @ elements.get_membership()
            )
            plan = plan_elimination(dependencies.tocsr(), value_counts, max_assignments)
            plans[key] = plan, max_assignments
        return plan if plan and plan.assignment_count <= max_assignments else None

    @property
    def plan(self) -> EliminationPlan:
        """The elimination plan for the current data."""
        if plan := self._find_plan(MAX_ASSIGNMENTS):
            return plan
        raise ValueError("With the new data, the discrete variables have too many values to sum")

    def get_constant_tables(self) -> ConditionalTables:
        """Return the tables of a summation over the whole target, computed once per data set."""
        if self._constant_tables is None or self._constant_tables[0] is not self.target.density:
            bound = self.bind()
            evaluate_log_marginals(
                bound.handle,
                tables := bound.allocate_tables(),
                self.target.origin[None],
                np.empty(1),
            )
            self._constant_tables = self.target.density, tables
        return self._constant_tables[1]

    def bind(self, sources: Collection[Graph] | None = None) -> BoundSummation:
        """Bind to the data, for one thread, with only the terms of `sources` if they are given."""
        return BoundSummation(self, sources)


class BoundSummation:
    """A compiled summation. `handle` is the argument of `fill_tables` and `draw_into`."""

    def __init__(self, summation: Summation, sources: Collection[Graph] | None) -> None:
        target, plan = summation.target, summation.plan
        elements = Elements.from_columns(target, summation.columns).reorder(plan.elements)
        terms, columns = Terms.from_target(target), elements.columns
        cells, size = plan.cells.copy(), len(plan.elements)
        if sources is not None:
            is_included = np.zeros(terms.count, bool)
            for block in terms.blocks:
                is_included[block.terms] = block.source in sources
            cells[~is_included] = size + 1
        # The last bucket has the terms that depend on no element, and one more the excluded terms.
        self._shape, self._size = (plan.assignment_count, size + 2), target.size
        digits, last = plan.digits(), elements.value_counts - 1
        self.work = SummationRecord(
            terms.bind_sums(cells),
            plan,
            columns,
            elements.edges,
            elements.get_values(np.minimum(digits, last)),
            np.flatnonzero(np.pad(digits > last, [(0, 0), (0, 2)])),
            np.setdiff1d(np.arange(target.size), columns, assume_unique=True),
            target.density,
            np.empty(size),
            np.empty(size),
            np.zeros(size + 1, np.int64),
        )
        self._words = pack_record(0, self.work)
        self.handle: int = self._words.ctypes.data
        self._batch_size = 1 + _BATCH_TERMS // (plan.assignment_count * terms.count)

    def __index__(self) -> int:
        return self.handle

    def allocate_tables(self) -> ConditionalTables:
        """Return uninitialised tables for one point."""
        return ConditionalTables(
            np.empty(self._shape), np.full(self._size, np.nan), np.full(2, np.nan)
        )

    def log_marginal(self, points: np.ndarray) -> np.ndarray:
        """Return the log marginal density at full `points`. NaN assignments contribute zero."""
        points = np.require(points, float, ["C", "W"])
        if points.ndim != 2 or points.shape[1] != self._size:
            raise ValueError(f"Expected points of shape (n, {self._size}), not {points.shape}")
        results, tables = np.empty(len(points)), self.allocate_tables()
        for start in range(0, len(points), self._batch_size):
            rows = slice(start, start + self._batch_size)
            evaluate_log_marginals(self.handle, tables, points[rows], results[rows])
        return results

    def redraw_points(self, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return a copy of `points` with the elements drawn from their exact conditional."""
        points = np.array(points, float, order="C")
        redraw_elements(self.handle, self.allocate_tables(), rng, points)
        return points
