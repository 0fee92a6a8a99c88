"""The view of `GroupMarginalSpace` for groups that have several modes.

On entry each group's component k is drawn from its responsibilities r, and a level v uniformly from
that component's interval of the cumulative weights w. The shared parameters then move with (v, z)
fixed, so a group changes its mode as the weights change. The density in these coordinates is
p(theta, u) r(k | theta, u) |L_k| / w_k, which is the marginal of theta if the mixture is exact.
"""

from typing import NamedTuple

import numpy as np

from custom_steps.conditionals.grouped.cache import (
    ConditionalCache,
    commit_joint_candidate,
    copy_vector,
    evaluate_unwhitened,
    propose_shared_parameters,
    read_shared_parameters,
)
from custom_steps.conditionals.grouped.mixture import (
    GroupMixture,
    MixtureCache,
    MixtureFit,
    compute_mixture_fit,
    copy_mixture_fit,
    evaluate_components,
    invert_cdf,
    smooth_weights,
    sum_column,
)
from custom_steps.conditionals.grouped.whitening import sum_log_scales, whiten
from custom_steps.internals import Indices, Vector, call_bound, jit_internal, unpack_record
from custom_steps.internals.routines import BoundFunction
from custom_steps.spaces.space import View, Workspace

_UNIFORM_FRACTION = 1e-6
"""Keeps every interval wide enough for a level in it to be represented accurately."""


def create_mixture_view(
    cache: BoundFunction, mixture_cache: BoundFunction, workspace: Workspace
) -> View:
    """Bind the view to the chain of the two caches."""
    fit, scales, _ = cache.record.current
    group_count = mixture_cache.record.weights.shape[1]
    current, candidate = np.empty((2, len(cache.record.shared_columns)))
    record = _MixtureRecord(
        cache,
        mixture_cache,
        workspace.rng,
        current,
        candidate,
        np.zeros(group_count, np.int64),
        *map(np.empty, (group_count, len(fit), len(scales))),
    )
    enter, evaluate, commit = (BoundFunction(f, record) for f in (_enter, _evaluate, _commit))
    return View(enter, evaluate, commit, current, candidate, workspace.state.step_stats)


class _MixtureRecord(NamedTuple):
    cache: BoundFunction
    mixture_cache: BoundFunction
    rng: np.random.Generator
    current: Vector
    candidate: Vector
    components: Indices
    levels: Vector
    fit: Vector
    scales: Vector
    """Each group's part of the fit of its component."""


@jit_internal(borrows=True)
def _select_fit(handle: int, mixture_fit: MixtureFit) -> None:
    self = unpack_record(_MixtureRecord, handle)
    mixture = unpack_record(GroupMixture, unpack_record(MixtureCache, self.mixture_cache).mixture)
    size, row_starts = len(self.scales), mixture.pattern.row_starts
    for group, component in enumerate(self.components):
        fit = mixture_fit.fits[component]
        for i in range(mixture.effect_starts[group], mixture.effect_starts[group + 1]):
            self.fit[i], self.fit[size + i] = fit[i], fit[size + i]
            self.scales[i] = mixture_fit.scales[component, i]
            for pair in range(row_starts[i], row_starts[i + 1]):
                self.fit[2 * size + pair] = fit[2 * size + pair]


@jit_internal(borrows=True)
def _sum_log_ratios(handle: int) -> float:
    """Return the sum over the groups of log(r / w)."""
    self = unpack_record(_MixtureRecord, handle)
    mixture_cache, total = unpack_record(MixtureCache, self.mixture_cache), 0.0
    weights, densities = mixture_cache.weights, mixture_cache.densities
    for group, component in enumerate(self.components):
        responsibility = densities[component, group] / sum_column(densities, group, len(densities))
        total += np.log(responsibility / weights[component, group])
    return total


@jit_internal()
def _enter(handle: int) -> float:
    self = unpack_record(_MixtureRecord, handle)
    cache = unpack_record(ConditionalCache, self.cache)
    call_bound(self.mixture_cache, ())
    mixture, position, _, _, fit, _, weights, densities = unpack_record(
        MixtureCache, self.mixture_cache
    )
    smooth_weights(mixture, fit, _UNIFORM_FRACTION, weights)
    evaluate_components(mixture, fit, weights, position, densities)
    for group in range(len(self.levels)):
        level = self.rng.random() * sum_column(densities, group, len(densities))
        self.components[group] = component = invert_cdf(densities, group, level)
        self.levels[group] = self.rng.random() * weights[component, group]
        self.levels[group] += sum_column(weights, group, component)
    _select_fit(handle, fit)
    whiten(cache.pattern, self.fit, self.scales, position, cache.whitened, 0 * handle)
    log_jacobian = read_shared_parameters(self.cache, self.current)
    log_jacobian += sum_log_scales(self.fit, len(self.scales))
    return cache.state.log_density[0] + log_jacobian + _sum_log_ratios(handle)


@jit_internal(borrows=True)
def _evaluate(handle: int, known_log_density: float) -> float:
    self = unpack_record(_MixtureRecord, handle)
    point = unpack_record(ConditionalCache, self.cache).state.candidate[0]
    mixture, _, _, _, _, fit, weights, densities = unpack_record(MixtureCache, self.mixture_cache)
    log_density = propose_shared_parameters(self.cache, self.candidate)
    if log_density == -np.inf:
        return log_density
    compute_mixture_fit(mixture, point, fit)
    smooth_weights(mixture, fit, _UNIFORM_FRACTION, weights)
    for group in range(len(self.levels)):
        self.components[group] = invert_cdf(weights, group, self.levels[group])
    _select_fit(handle, fit)
    log_density += evaluate_unwhitened(self.cache, self.fit, self.scales)
    if log_density == -np.inf:
        return log_density
    evaluate_components(mixture, fit, weights, point, densities)
    log_density += _sum_log_ratios(handle)
    return log_density if log_density < np.inf else -np.inf


@jit_internal(borrows=True)
def _commit(handle: int) -> float:
    self = unpack_record(_MixtureRecord, handle)
    cache = unpack_record(ConditionalCache, self.cache)
    mixture_cache = unpack_record(MixtureCache, self.mixture_cache)
    copy_vector(mixture_cache.candidate.fits[0], cache.candidate.fit)
    copy_vector(mixture_cache.candidate.scales[0], cache.candidate.scales)
    commit_joint_candidate(self.cache)
    copy_mixture_fit(mixture_cache.candidate, mixture_cache.current)
    copy_vector(cache.state.position, mixture_cache.cached_position)
    return 0.0
