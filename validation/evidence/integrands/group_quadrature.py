"""Integrating out the finest factor's groups, and summing out the discrete variables above them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import logsumexp, softmax

from custom_steps.toolkit import GroupConditional, GroupLayout, fit_assignments

from ..averages import Estimate
from .group_rules import (
    MultimodalGroups,
    Rule,
    UnimodalGroups,
    create_hermite_rule,
    create_sinh_rule,
)
from .integrand import Integrand, select_evenly

_ORDERS = 1, 2, 3, 5, 7, 9, 12, 16, 22, 30
_REFERENCE_ORDERS = {1: 45, 2: 17, 3: 7, 4: 5, 5: 4, 6: 3}
"""The order of the reference rule, by the number of effects per group."""
_SINH_STEPS, _SINH_LIMIT, _SINH_REFERENCE = (0.5, 0.25, 0.125), 10.0, (0.06, 13.0)


@dataclass(frozen=True)
class QuadratureOptions:
    """The cost limits of the quadrature, and the checks that it must pass."""

    max_nodes: int = 100
    max_assignments: int = 64
    min_assignment_probability: float = 1e-7
    validation_draw_count: int = 40
    coverage_draw_count: int = 500
    mixture_draws_per_coordinate: int = 200
    """An integrand with several modes in a group is costly, so it gets fewer draws."""
    tolerance: float = 0.002
    """The limit on the RMS error of the total log density. The mean error is then subtracted."""
    mixture_tolerance: float = 0.02
    """For groups that have several modes, since no other estimator suits those."""
    negligible_weight: float = 1e-4
    max_mixture_parameters: int = 40
    """Interpolating each mode's fit in more variables than this costs too much."""
    light_mode_weight: float = 0.002
    max_misplaced_fraction: float = 0.2
    min_missed_probability: float = 0.03
    """An assignment this probable is missed if its frequency is under a tenth of that."""
    mode_offsets: tuple[float, ...] = (-2, -1, -0.5, 0.5, 1, 2)
    """Along each remaining coordinate: where the integrand is compared with that at the draws."""


_OPTIONS = QuadratureOptions()


def integrate_finest_factor(
    conditional: GroupConditional, points: np.ndarray, rng: np.random.Generator
) -> tuple[Integrand | None, list[str]]:
    """Return the marginal integrand, or None if no rule is accurate at `points`; and warnings.

    The conditional's discrete columns must be the only discrete ones.
    """
    factor, terms = conditional.layout.factors[0], conditional.terms
    coverage_points = select_evenly(points, _OPTIONS.coverage_draw_count)
    assignments, truncation, warnings = _select_assignments(conditional, points, rng)
    if len(assignments) > _OPTIONS.max_assignments:
        return None, warnings
    others = [v for v in terms.target.variables if not (v.discrete or v in factor.variables)]
    finest = GroupConditional(terms, GroupLayout([factor]), others, conditional.discrete_variables)
    point_sets = [coverage_points.copy() for _ in assignments]
    for point_set, assignment in zip(point_sets, assignments, strict=True):
        point_set[:, finest.discrete_columns] = assignment

    minor_weight = max(_scan_minor_modes(finest, point_set, rng) for point_set in point_sets)
    integrand = None
    if minor_weight > 0 and len(finest.shared_columns) <= _OPTIONS.max_mixture_parameters:
        mixtures = [MultimodalGroups(finest, point_set, rng) for point_set in point_sets]
        integrand = _build_integrand(mixtures, points, is_mixture=True)
        warnings += _check_group_modes(mixtures, integrand, coverage_points) if integrand else []
    if integrand is None and minor_weight > _OPTIONS.negligible_weight:
        return None, [*warnings, "some groups have several modes, and no quadrature is accurate"]
    if integrand is None:
        parts = [UnimodalGroups(finest, point_set) for point_set in point_sets]
        integrand = _build_integrand(parts, points, is_mixture=False)
    return integrand and replace(integrand, correction=integrand.correction + truncation), warnings


def _select_assignments(
    conditional: GroupConditional, points: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, Estimate, list[str]]:
    """Return the drawn or probable assignments, the error of omitting the rest, and warnings."""
    columns, rows = conditional.discrete_columns, points.reshape(-1, points.shape[-1])
    if not len(columns):
        return np.empty((1, 0)), Estimate(0.0), []
    drawn, counts = np.unique(rows[:, columns], axis=0, return_counts=True)
    fits = fit_assignments(conditional, rows[len(rows) // 2], rng)
    fitted = np.reshape([fit.position[columns] for fit in fits], (-1, len(columns)))
    probabilities = softmax([-np.inf, *(fit.log_mass for fit in fits)])[1:] if fits else np.empty(0)
    is_fitted = (fitted[:, None] == drawn).all(axis=2)
    is_missed = is_fitted @ counts / len(rows) < probabilities / 10
    warnings = []
    # With no other coordinate left, the sum does not depend on the draws.
    uses_draws = len(conditional.shared_columns) or len(conditional.layout.factors) > 1
    if uses_draws and (is_missed & (probabilities > _OPTIONS.min_missed_probability)).any():
        names = ", ".join(repr(variable.name) for variable in conditional.discrete_variables)
        warnings.append(f"the draws miss a mode, in which {names} has another value")
    probable = fitted[probabilities > _OPTIONS.min_assignment_probability]
    # The Good-Turing estimate of the mass of the assignments that were never drawn.
    unseen = ((counts == 1) & ~is_fitted.any(axis=0)).sum() / len(rows)
    return np.unique(np.vstack([drawn, probable]), axis=0), Estimate(0.0, unseen), warnings


def _scan_minor_modes(
    conditional: GroupConditional, points: np.ndarray, rng: np.random.Generator
) -> float:
    """Return the largest weight of a further mode at the middle row: 0 only if there is none."""
    if conditional.is_log_concave:
        return 0.0
    point = points[[len(points) // 2]]
    given_all = GroupConditional(
        conditional.terms, conditional.layout, [], conditional.discrete_variables
    )
    groups = MultimodalGroups(given_all, point, rng)
    return max(groups.get_minor_mode_weight(point), 1e-300) if groups.components else 0.0


def _build_integrand(
    parts: Sequence[UnimodalGroups], points: np.ndarray, is_mixture: bool
) -> Integrand | None:
    """Sum `parts` under the cheapest rule that agrees with a reference rule at the draws."""
    conditional = parts[0].conditional
    width = conditional.layout.levels[0].width

    def log_marginal(rows: np.ndarray, rule: Rule) -> np.ndarray:
        return logsumexp([part.log_marginal(rows, rule) for part in parts], axis=0)

    if is_mixture and width == 1:
        rules = [create_sinh_rule(step, _SINH_LIMIT) for step in _SINH_STEPS]
        reference_rule = create_sinh_rule(*_SINH_REFERENCE)
    else:
        max_order = _REFERENCE_ORDERS[width]
        orders = [n for n in _ORDERS if n < max_order and n**width <= _OPTIONS.max_nodes]
        rules = [create_hermite_rule(order, width) for order in orders]
        reference_rule = create_hermite_rule(max_order, width)
    validation_points = select_evenly(points, _OPTIONS.validation_draw_count)
    reference = log_marginal(validation_points, reference_rule)
    if not np.isfinite(reference).all():
        return None
    for rule in rules:
        errors = reference - log_marginal(validation_points, rule)
        # The RMS is used instead of the sd because the reference rule has an error too.
        rms_error = float(np.sqrt(np.square(errors).mean()))
        if rms_error < (_OPTIONS.mixture_tolerance if is_mixture else _OPTIONS.tolerance):
            break
    else:
        return None
    count = _OPTIONS.mixture_draws_per_coordinate if is_mixture else _OPTIONS.coverage_draw_count
    coverage_points = select_evenly(points, count)
    for part in parts:
        if len(rows := _select_rows(part, coverage_points)) and not part.covers(rows, rule):
            return None
    removed = np.append(conditional.layout.pattern.columns, conditional.discrete_columns)
    integrand = Integrand.from_marginal(removed, points, lambda rows: log_marginal(rows, rule))
    integrand = integrand.thin(len(parts) * (conditional.evaluations_per_fit + len(rule.nodes)))
    if is_mixture:
        chain_count, draw_count, size = integrand.draws.shape
        stride = min(chain_count * draw_count // (count * (size + 2)), draw_count // 100)
        integrand = replace(integrand, draws=integrand.draws[:, :: max(stride, 1)])
    correction = Estimate(float(errors.mean()), rms_error / np.sqrt(len(errors)))
    return replace(integrand, correction=correction)


def _select_rows(part: UnimodalGroups, points: np.ndarray) -> np.ndarray:
    return points[(points[:, part.conditional.discrete_columns] == part.assignment).all(axis=1)]


def _check_group_modes(
    parts: Sequence[MultimodalGroups], integrand: Integrand, points: np.ndarray
) -> list[str]:
    """Warn if the remaining coordinates were drawn with some group in the wrong mode."""
    if not (size := len(integrand.columns)):
        return []
    is_misplaced = any(
        part.get_max_misplaced_fraction(rows, _OPTIONS.light_mode_weight)
        > _OPTIONS.max_misplaced_fraction
        for part in parts
        if len(rows := _select_rows(part, points)) >= _OPTIONS.validation_draw_count
    )
    draws = select_evenly(integrand.draws, _OPTIONS.validation_draw_count)
    offsets = np.kron(np.eye(size), np.array(_OPTIONS.mode_offsets)[:, None])
    probes, all_draws = np.median(draws, axis=0) + offsets, integrand.draws.reshape(-1, size)
    probes = probes[
        ((probes < all_draws.min(axis=0)) | (probes > all_draws.max(axis=0))).any(axis=1)
    ]
    typical = np.median(integrand.log_density(draws))
    if is_misplaced or (integrand.log_density(probes) > typical).any():
        return ["the draws miss a mode of some group's effect"]
    return []
