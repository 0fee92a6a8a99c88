"""Quadrature over each group of one factor, at one assignment of any discrete variables above it.

A unimodal conditional gets adaptive Gauss-Hermite quadrature (Liu and Pierce 1994). One with
several modes is split by the responsibilities of the sampler's mixture, and each part is integrated
around its own mode.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.special import roots_hermitenorm

from custom_steps.toolkit import (
    GroupConditional,
    GroupFit,
    ModeComponent,
    bind_mixture,
    evaluate_term_sums,
    find_group_modes,
    fit_mixture,
    place_nodes,
    run_in_batches,
)

from .fit_regression import build_clipped_design, fit_at_median
from .integrand import select_evenly

_MAX_NEWTON_ITERATIONS, _NEWTON_TOLERANCE = 12, 0.1
"""After a smaller Newton step, the approximation is accurate enough for every order."""
_MAX_WHITENED_EFFECT = 10.0
"""An effect beyond this many sds is in a mode or tail that a Gauss-Hermite rule would miss."""
_MAX_DENSITY_TIMES_DISTANCE = 10.0
"""It is at most 1 where a density decreases with the distance from the nearest known mode."""
_MIN_DRAWS_PER_PREDICTOR = 4
_SCANNED_DRAW_COUNT = 3
_PARTITION_DOF, _MIN_WEIGHT = 4.0, 1e-7
"""A lighter mode gets no nodes of its own."""
_BATCH_ELEMENTS = _MIN_THREADED_TERMS = 2**20


class Rule(NamedTuple):
    """Rows of whitened nodes, and their log weights for an integral with no weight function."""

    nodes: np.ndarray
    log_weights: np.ndarray


def create_hermite_rule(order: int, width: int) -> Rule:
    """Return the product Gauss-Hermite rule with `order` nodes for each of `width` coordinates."""
    nodes, weights = roots_hermitenorm(order)
    indices = np.array(list(product(range(order), repeat=width)))
    return Rule(nodes[indices], (np.log(weights) + nodes**2 / 2)[indices].sum(axis=1))


def create_sinh_rule(step: float, limit: float) -> Rule:
    """Return the trapezoidal rule in asinh(z) on ``[-limit, limit]``, which suits power laws."""
    arguments = step * np.arange(-round(limit / step), round(limit / step) + 1)
    return Rule(np.sinh(arguments)[:, None], np.log(step * np.cosh(arguments)))


class _Components(NamedTuple):
    """The fit of each mode, and the weights, of shape (components, rows, groups)."""

    fits: list[GroupFit]
    weights: np.ndarray


class UnimodalGroups:
    """Integrates out the groups of a one-factor `conditional`, given typical `points`."""

    def __init__(self, conditional: GroupConditional, points: np.ndarray) -> None:
        self.conditional, (self._factor,) = conditional, conditional.layout.factors
        self.assignment = points[0, conditional.discrete_columns]
        self._median_fit = fit_at_median(conditional, points)
        fits = self._refine(points, self._median_fit)
        # From a start predicted by linear regression, one Newton iteration usually suffices.
        columns = conditional.shared_columns
        self._predictors = columns[
            : len(columns) * (_MIN_DRAWS_PER_PREDICTOR * len(columns) < len(points))
        ]
        self._design = build_clipped_design(points[:, self._predictors], quadratic=False)
        self._coefficients = np.linalg.lstsq(self._design(points[:, self._predictors]), fits)[0]

    def _refine(self, points: np.ndarray, starts: np.ndarray, **options: float) -> np.ndarray:
        fits, _ = self.conditional.refine(points, starts, None, _MAX_NEWTON_ITERATIONS, **options)
        return np.where(np.isfinite(fits), fits, self._median_fit)

    def fit_components(self, points: np.ndarray) -> _Components:
        """Fit the conditional at each row of `points`."""
        layout, starts = self.conditional.layout, self._design(points[:, self._predictors])
        tolerance = _NEWTON_TOLERANCE * np.sqrt(layout.size)
        fits = self._refine(points, starts @ self._coefficients, tolerance=tolerance)
        weights = np.ones((1, len(points), len(self._factor.columns)))
        return _Components([GroupFit(layout, points, fits)], weights)

    def covers(self, points: np.ndarray, rule: Rule) -> bool:
        """Return whether the effects of `points` all lie where the quadrature sees them."""
        (fit,), _ = self.fit_components(points)
        return bool(np.abs(fit.whiten(points)).max(initial=0) < _MAX_WHITENED_EFFECT)

    def log_marginal(self, points: np.ndarray, rule: Rule) -> np.ndarray:
        """Return the log density of `points` at this assignment, with the groups integrated out."""
        node_count, results = len(rule.nodes), np.empty(len(points))
        batch_size = 1 + _BATCH_ELEMENTS // (node_count * points.shape[1])

        def integrate(rows: slice) -> None:
            batch = points[rows].copy()
            batch[:, self.conditional.discrete_columns] = self.assignment
            results[rows] = self._integrate_groups(self.fit_components(batch), rule).sum(axis=1)

        term_count = len(points) * node_count * len(self._factor.term_groups)
        run_in_batches(integrate, len(points), batch_size, term_count > _MIN_THREADED_TERMS)
        return results

    def _evaluate_groups(self, points: np.ndarray) -> np.ndarray:
        """Return each group's log density, then that of the terms that read no group."""
        term_sums = self.conditional.terms.bind_sums(self._factor.term_groups)
        sums = np.empty((*points.shape[:-1], len(self._factor.columns) + 1))
        rows = points.reshape(-1, points.shape[-1])
        evaluate_term_sums(term_sums.handle, rows, sums.reshape(len(rows), -1))
        return sums

    @np.errstate(all="ignore")
    def _integrate_groups(self, components: _Components, rule: Rule) -> np.ndarray:
        """Return each group's log integral, then the sum of the terms that read no group."""
        (group_count, width), (fits, weights) = self._factor.columns.shape, components
        weights = np.where(weights > _MIN_WEIGHT, weights, 0)
        log_integrals = np.full((weights.shape[1], group_count + 1), -np.inf)
        for index in np.flatnonzero(weights.any(axis=(1, 2))):
            fit, has_mode = fits[index], weights[index] > 0
            points = np.array([fit.unwhiten(np.tile(node, group_count)) for node in rule.nodes])
            sums = self._evaluate_groups(points)
            terms = sums[..., :-1] + rule.log_weights[:, None, None]
            rows, groups = np.nonzero(has_mode & (np.count_nonzero(weights, axis=0) > 1))
            if len(rows):
                effects = points[:, rows[:, None], self._factor.columns[groups]]
                densities = _evaluate_components(fits, weights, rows, groups, effects)
                terms[:, rows, groups] += np.log(densities[index] / densities.sum(axis=0))
            # An extreme node may overflow, and then counts as zero.
            terms = np.fmax(terms, -np.inf)
            maxima = np.nan_to_num(terms.max(axis=0), neginf=0)
            log_parts = maxima + np.log(np.exp(terms - maxima).sum(axis=0))
            log_parts += fit.log_scales.reshape(-1, group_count, width).sum(axis=2)
            log_parts = np.where(has_mode, log_parts, -np.inf)
            log_integrals[:, :-1] = np.logaddexp(log_integrals[:, :-1], log_parts)
            log_integrals[:, -1] = np.fmax(log_integrals[:, -1], sums[len(sums) // 2, :, -1])
        return log_integrals


def _evaluate_components(
    fits: Sequence[GroupFit],
    weights: np.ndarray,
    rows: np.ndarray,
    groups: np.ndarray,
    effects: np.ndarray,
) -> np.ndarray:
    """Return weighted Student-t kernels of `effects`, whose axis -2 follows `rows` and `groups`."""
    width, densities = effects.shape[-1], np.zeros((len(fits), *effects.shape[:-1]))
    for density, fit, weight in zip(densities, fits, weights[:, rows, groups], strict=True):
        active = np.flatnonzero(weight)
        indices = rows[active, None], groups[active, None] * width + np.arange(width)
        scales = np.exp(fit.log_scales[indices])
        squared_norms = np.square((effects[..., active, :] - fit.means[indices]) / scales).sum(-1)
        kernels = (_PARTITION_DOF + squared_norms) ** (-(_PARTITION_DOF + width) / 2)
        density[..., active] = weight[active] / scales.prod(axis=-1) * kernels
    return densities


class MultimodalGroups(UnimodalGroups):
    """Adds the further modes that a scan finds at some of `points`."""

    def __init__(
        self, conditional: GroupConditional, points: np.ndarray, rng: np.random.Generator
    ) -> None:
        super().__init__(conditional, points)
        shared = conditional.get_shared(points)
        scales = np.diag(shared.std(axis=0).clip(1e-8))
        first, *others = select_evenly(points, _SCANNED_DRAW_COUNT if shared.size else 1)
        start, _ = conditional.fit_from_scratch(first)
        (centre,) = conditional.get_shared(first[None])
        self._node_sets = [place_nodes(conditional, first, centre, scales, start)]
        self.components: list[ModeComponent] = []
        for point in (first, *others):
            self.components = find_group_modes(
                conditional, point, self._node_sets, self.components, rng
            )

    def fit_components(self, points: np.ndarray) -> _Components:
        mixture = bind_mixture(self.conditional, self._node_sets, self.components)
        results = [fit_mixture(mixture, point)[0] for point in points]
        fits = np.stack([result.fits for result in results], axis=1)
        weights = np.stack([result.weights[:, :-1] for result in results], axis=1)
        return _Components(
            [GroupFit(self.conditional.layout, points, rows) for rows in fits], weights
        )

    @np.errstate(all="ignore")
    def covers(self, points: np.ndarray, rule: Rule) -> bool:
        components, shape = self.fit_components(points), (len(points), *self._factor.columns.shape)
        log_densities = self._evaluate_groups(points)
        log_densities -= self._integrate_groups(components, rule)
        log_volumes = [
            shape[2] * np.log(np.linalg.norm(fit.whiten(points).reshape(shape), axis=2))
            + fit.log_scales.reshape(shape).sum(axis=2)
            for fit in components.fits
        ]
        nearest = np.where(components.weights > 0, log_volumes, np.inf).min(axis=0)
        return bool((log_densities[:, :-1] + nearest < np.log(_MAX_DENSITY_TIMES_DISTANCE)).all())

    def get_minor_mode_weight(self, points: np.ndarray) -> float:
        """Return the largest probability, in any group and row, outside the heaviest mode."""
        return float(1 - self.fit_components(points).weights.max(axis=0).min())

    @np.errstate(all="ignore")
    def get_max_misplaced_fraction(self, points: np.ndarray, min_weight: float) -> float:
        """Return the largest fraction of `points` in which one group is in a very light mode."""
        fits, weights = self.fit_components(points)
        rows, groups = np.indices(weights.shape[1:]).reshape(2, -1)
        effects = points[rows[:, None], self._factor.columns[groups]]
        nearest = _evaluate_components(fits, 1.0 * (weights > 0), rows, groups, effects).argmax(0)
        is_misplaced = weights[nearest, rows, groups] < min_weight
        return float(is_misplaced.reshape(weights.shape[1:]).mean(axis=0).max())
