"""The Gaussian conditional of group effects, and the marginal density that it implies.

The marginal of the shared parameters is a Laplace approximation (Tierney and Kadane 1986), with
adaptive Gauss-Hermite quadrature over the first slot (Liu and Pierce 1994).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from custom_steps.analysis.factors import MIN_GROUP_COUNT, Factor, find_factors
from custom_steps.analysis.inclusion_indicators import find_inclusion_indicators
from custom_steps.analysis.log_concavity import is_log_concave
from custom_steps.analysis.term_sums import evaluate_term_sums
from custom_steps.analysis.terms import Terms
from custom_steps.approximations.laplace import LogDensity
from custom_steps.conditionals.gaussian import Conditional
from custom_steps.conditionals.grouped.covariance_transform import (
    find_transform_pairs,
    transform_rows,
)
from custom_steps.conditionals.grouped.fit import GroupFit
from custom_steps.conditionals.grouped.layout import GroupLayout
from custom_steps.conditionals.grouped.newton import bind_newton, create_initial_fit, refine_fits
from custom_steps.internals.routines import BoundFunction
from custom_steps.target import Target, Variable
from custom_steps.target.block import Block
from custom_steps.target.caching import cache_on_owner

_NORMAL_NODE_COUNT, _GENERAL_NODE_COUNT = 3, 7
"""Three quadrature nodes are exact for a normal conditional."""
_TEST_POINT_COUNT, _ROUNDING_ERROR = 5, 1e-9
"""Along a line, the third differences of a normal log density are only rounding error."""
_BATCH_ELEMENTS = 2**18


@dataclass(frozen=True)
class NewtonOptions:
    """The stopping rules of the fit. Tolerances bound its squared change in one iteration."""

    tolerance: float = 0.05
    max_iterations: int = 60
    density_tolerance: float = 0.8
    """For the marginal density, which is then accurate to about 0.1, and its differences better."""
    max_density_iterations: int = 8
    typical_iterations: int = 2


@dataclass(frozen=True)
class GroupLimits:
    """The models for which integrating out the groups pays."""

    max_shared_parameters: int = 40
    min_effects_per_shared_parameter: float = 1.5
    max_slots: int = 10
    """The evaluations of a fit grow as the square of the slot count."""
    max_discrete_elements: int = 16
    """The number of discrete elements above the groups that are updated jointly with them."""


_NEWTON, _LIMITS = NewtonOptions(), GroupLimits()


class GroupConditional(Conditional):
    """Fits the conditional of the effects in `layout`, given the shared `variables`.

    Each element of `discrete_variables` affects many groups.
    """

    def __init__(
        self,
        terms: Terms,
        layout: GroupLayout,
        variables: Sequence[Variable],
        discrete_variables: Sequence[Variable],
    ) -> None:
        self.terms, self.layout, self.variables = terms, layout, variables
        self.shared_columns = (
            Block(terms.target, variables).columns if variables else np.empty(0, int)
        )
        self.transform_pairs = find_transform_pairs(variables)
        target = terms.target
        self.conditioning_columns = np.setdiff1d(np.arange(target.size), layout.pattern.columns)
        """All columns that are not effects."""
        self.discrete_variables = discrete_variables
        self.discrete_columns = (
            Block(target, self.discrete_variables).columns
            if self.discrete_variables
            else np.empty(0, int)
        )

    @cached_property
    def is_log_concave(self) -> bool:
        """Whether the graph proves that the conditional is log-concave."""
        effects = [variable for factor in self.layout.factors for variable in factor.variables]
        return is_log_concave(self.terms.target, effects)

    @cached_property
    def node_count(self) -> int:
        """The number of quadrature nodes. It affects only efficiency."""
        target, columns = self.terms.target, self.layout.pattern.columns
        points = np.tile(target.origin + 0.1 * ~target.discrete, (_TEST_POINT_COUNT, 1))
        line = np.random.default_rng(0).standard_normal((2, len(columns)))
        points[:, columns] += line[0] + np.arange(len(points))[:, None] * line[1]
        # At its initial value, a discrete variable may remove the effects from the likelihood.
        bounded = self.discrete_columns[target.period[self.discrete_columns] > 0]
        fractions = np.linspace(0, 1, _TEST_POINT_COUNT if len(bounded) else 0)[:, None]
        assignments = target.lower[bounded] + np.rint(fractions * (target.period[bounded] - 1))
        for index, assignment in enumerate([target.origin[bounded], *assignments]):
            points[:, bounded] = assignment
            cells = self.evaluate_cells(points)
            with np.errstate(invalid="ignore"):
                errors = np.abs(np.diff(cells, 3, axis=0))
            is_curved = (errors > _ROUNDING_ERROR * np.abs(cells).max(axis=0)).any()
            if is_curved or not (index or np.isfinite(cells).all()):
                return _GENERAL_NODE_COUNT
        return _NORMAL_NODE_COUNT

    @property
    def is_normal(self) -> bool:
        """Whether the log density is quadratic in the effects along a test line."""
        return self.node_count == _NORMAL_NODE_COUNT

    @property
    def evaluations_per_fit(self) -> int:
        """The approximate number of density evaluations in one fit."""
        other_slot_count = int(self.layout.slots.max())
        return _NEWTON.typical_iterations * (
            self.node_count * (1 + 2 * other_slot_count) + other_slot_count * (other_slot_count - 1)
        )

    def bind_newton(self) -> BoundFunction:
        """Return a compiled Newton solver, for use by one thread."""
        needs_search = not (self.is_normal or self.is_log_concave)
        return bind_newton(self.layout, self.bind_cell_sums(), self.node_count, needs_search)

    def bind_cell_sums(self) -> BoundFunction:
        """Return the compiled function from a point to its cell sums."""
        return self.terms.bind_sums(self.layout.term_cells)

    def evaluate_cells(self, points: np.ndarray) -> np.ndarray:
        """Return a row of cell sums for each row of `points`."""
        cell_sums, cells = self.bind_cell_sums(), np.empty((len(points), self.layout.cell_count))
        evaluate_term_sums(cell_sums.handle, points, cells)
        return cells

    def fit(self, points: np.ndarray, start: np.ndarray | None = None) -> GroupFit:
        if start is None:
            start, _ = self.fit_from_scratch(points[0])
        return GroupFit(self.layout, points, self.refine(points, start)[0])

    def refine(
        self,
        points: np.ndarray,
        start: np.ndarray,
        solver: BoundFunction | None = None,
        max_iterations: int = _NEWTON.max_iterations,
        tolerance: float = _NEWTON.tolerance,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the fit and log marginal at each of `points`, from one `start` or one for each."""
        solver = solver or self.bind_newton()
        fits = np.array(np.broadcast_to(start, (len(points), start.shape[-1])), order="C")
        log_densities = np.empty(len(points))
        refine_fits(solver.handle, points.copy(), fits, tolerance, max_iterations, log_densities)
        return fits, np.where(log_densities < np.inf, log_densities, -np.inf)

    def fit_from_scratch(
        self, position: np.ndarray, solver: BoundFunction | None = None
    ) -> tuple[np.ndarray, float]:
        """Return the better of the fits started at `position` and at PyMC's initial point.

        Newton's method can stall where the log density is exponentially steep, as it may be at a
        jittered start.
        """
        starts = [
            create_initial_fit(self.layout, point) for point in (position, self.terms.target.origin)
        ]
        fits, log_densities = self.refine(np.array([position, position]), np.array(starts), solver)
        best_index = int(log_densities[1] > log_densities[0] + 1)
        return fits[best_index], log_densities[best_index]

    def move_to_conditional_means(self, position: np.ndarray) -> np.ndarray:
        """Return `position` with its effects at their conditional means."""
        (fit, _), position = self.fit_from_scratch(position), position.copy()
        position[self.layout.pattern.columns] = fit[: self.layout.size]
        return position

    def create_marginal_density(self, position: np.ndarray) -> LogDensity:
        """Return the log marginal of transformed shared parameters, given the rest of `position`.

        Each fit starts from the fit at the point of highest density so far.
        """
        solver = self.bind_newton()
        best_fit, best_log_density = self.fit_from_scratch(position, solver)
        tolerance = np.inf if self.is_normal else _NEWTON.density_tolerance  # one step is exact

        def log_density(values: np.ndarray) -> np.ndarray:
            nonlocal best_fit, best_log_density
            results, batch = np.full(len(values), -np.inf), 1 + _BATCH_ELEMENTS // len(best_fit)
            finite = np.flatnonzero(np.isfinite(values).all(axis=1))
            for rows in (finite[start : start + batch] for start in range(0, len(finite), batch)):
                points = np.tile(position, (len(rows), 1))
                points[:, self.shared_columns] = values[rows]
                fits, results[rows] = self.refine(
                    points, best_fit, solver, _NEWTON.max_density_iterations, tolerance
                )
                if results[rows].max() > best_log_density:
                    best_fit, best_log_density = fits[results[rows].argmax()], results[rows].max()
            return results

        return self.transform_density(log_density)

    def transform_density(self, log_density: LogDensity) -> LogDensity:
        """Convert a density of the shared parameters to one of their transformed values."""

        def transformed_density(values: np.ndarray) -> np.ndarray:
            rows, log_jacobians = transform_rows(self.transform_pairs, values, -1)
            return np.fmax(log_density(rows) + log_jacobians, -np.inf)

        return transformed_density

    def get_shared(self, points: np.ndarray) -> np.ndarray:
        """Return the transformed shared parameters of each row of `points`."""
        return transform_rows(self.transform_pairs, points.take(self.shared_columns, axis=1))[0]

    def embed_shared(self, values: np.ndarray, position: np.ndarray) -> np.ndarray:
        """Return a copy of `position` for each row of transformed shared parameters."""
        points = np.tile(position, (len(values), 1))
        points[:, self.shared_columns] = transform_rows(self.transform_pairs, values, -1)[0]
        return points

    def get_covariance_root(self, fit: np.ndarray) -> sparse.csr_array:
        """Return the matrix that maps z to the effects' offsets from their means."""
        size, (_, pair_rows, pair_columns, row_starts) = self.layout.size, self.layout.pattern
        indices = pair_rows[: row_starts[-1]], pair_columns[: row_starts[-1]]
        slopes = sparse.csr_array((-fit[2 * size :], indices), (size, size))
        root = power = sparse.diags_array(np.exp(fit[size : 2 * size])).tocsr()
        while (power := slopes @ power).nnz:
            root = root + power
        return root

    def get_whitened_precision(self, point: np.ndarray, fit: np.ndarray) -> sparse.csr_array:
        """Return the precision matrix of z, which is the identity unless factors are crossed."""
        solver, size = self.bind_newton(), self.layout.size
        refine_fits(solver.handle, point[None].copy(), fit[None].copy(), np.inf, 1, np.empty(1))
        derivatives = solver.record.differences.record
        _, pair_rows, pair_columns, _ = self.layout.pattern
        upper = sparse.csr_array(
            (derivatives.off_diagonal[:-1], (pair_rows, pair_columns)), (size, size)
        )
        root = sparse.diags_array(1 / derivatives.spacing[:-1]) @ self.get_covariance_root(fit)
        return root.T @ (upper + upper.T + sparse.diags_array(derivatives.diagonal[:-1])) @ root


def _find_discrete_parents(terms: Terms, factors: Sequence[Factor]) -> list[Variable]:
    """Return the few discrete variables of which one element affects many groups."""
    target, parents, size = terms.target, [], 0
    continuous = [variable for variable in target.variables if not variable.discrete]
    for variable in sorted(set(target.variables) - set(continuous), key=lambda v: (v.size, v.name)):
        if size + variable.size > _LIMITS.max_discrete_elements:
            break
        term_indices, columns = terms.get_dependencies([variable]).nonzero()
        group_counts = [0]
        for factor in factors:
            pairs = np.unique([columns, factor.term_groups[term_indices]], axis=1)
            group_counts += np.bincount(pairs[0, pairs[1] < len(factor.columns)]).tolist()
        # Indicators of regression coefficients have a kernel of their own.
        if max(group_counts) >= MIN_GROUP_COUNT and not find_inclusion_indicators(
            target, [variable], continuous
        ):
            parents.append(variable)
            size += variable.size
    return parents


def find_group_conditional(
    target: Target, variables: Sequence[Variable]
) -> GroupConditional | None:
    """Partition continuous `variables` into effects and shared parameters, within the limits."""
    if target.calls_python or all(variable.size < MIN_GROUP_COUNT for variable in variables):
        return None
    return _partition_variables(Terms.from_target(target), *variables)


@cache_on_owner
def _partition_variables(terms: Terms, *variables: Variable) -> GroupConditional | None:
    factors = find_factors(terms, variables)
    shared = [v for v in variables if not any(v in factor.variables for factor in factors)]
    shared_count = sum(variable.columns.stop - variable.columns.start for variable in shared)
    effect_count = sum(factor.columns.size for factor in factors)
    slot_count = sum(factor.columns.shape[1] for factor in factors)
    if (
        not 0 < slot_count <= _LIMITS.max_slots
        or shared_count > _LIMITS.max_shared_parameters
        or effect_count < _LIMITS.min_effects_per_shared_parameter * shared_count
    ):
        return None
    discrete_variables = _find_discrete_parents(terms, factors)
    return GroupConditional(terms, GroupLayout(factors), shared, discrete_variables)
