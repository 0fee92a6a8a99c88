"""Importance sampling of a prior, with forward (ancestral) draws as the proposal."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors, graph_inputs

from custom_steps.toolkit import (
    BatchFunction,
    ForwardSampler,
    Graph,
    OwnerCache,
    Variable,
    get_data,
    inspection,
    replace_variables,
)

from ..averages import Estimate, check_tail, estimate_log_mean
from ..progress import track_progress
from .factors import PriorFactors

_FORWARD_PRIORS: OwnerCache[ForwardPrior] = OwnerCache()
MIN_DRAWS = 1000
"""Detects a constraint that excludes 0.3% of the prior, where each weight is expensive."""
PILOT_DRAW_LIMITS = 4000, 20_000
MAX_DRAWS = 1_000_000
MAX_ELEMENTS = 2**28
BATCH_ELEMENTS = 2**20


class ForwardPrior:
    """Weighted forward draws of some prior factors, and the values of a `query` vector at them."""

    def __init__(self, factors: PriorFactors, query: Graph | None) -> None:
        self._factors, self._target = factors, factors.target
        self._variables = (*factors.variables, *factors.improper)
        self._names = [variable.name for variable in self._variables]
        model = self._target.model
        data = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
        inputs = {variable.rv: variable.rv.type() for variable in self._variables}
        outputs = [factors.log_weight, pt.zeros(0) if query is None else query]
        outputs = replace_variables(outputs, inputs | data)
        shapes = [variable.shape for variable in self._variables]
        self._function = BatchFunction([*inputs.values()], shapes, outputs)
        self._leaves = set(graph_inputs(outputs)).difference(inputs.values())
        self._has_cholesky = "Cholesky" in map(inspection.get_op_name, ancestors(outputs))

    @classmethod
    def from_factors(cls, factors: PriorFactors, query: Graph | None = None) -> ForwardPrior:
        """Return the cached instance for `factors` and `query`."""
        key = "forward prior", *factors.cache_key, query
        return _FORWARD_PRIORS.get_or_build(factors.target, key, lambda: cls(factors, query))

    @property
    def max_draw_count(self) -> int:
        """The largest sample whose cost is acceptable."""
        limit = MAX_DRAWS if self._sampler.vectorised else PILOT_DRAW_LIMITS[1]
        return int(np.clip(MAX_ELEMENTS // self._estimate_array_size(), MIN_DRAWS, limit))

    def evaluate_log_weights(self, points: np.ndarray) -> np.ndarray:
        """Return the log weights of a subsample of the posterior `points`."""
        batches = self._split_batches(points[:: -(-len(points) // MIN_DRAWS)])
        return np.concatenate(
            [self._evaluate(self._target.constrain(batch, self._names))[0] for batch in batches]
        )

    def sample(
        self, count: int, rng: np.random.Generator, point: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the log weights and the query at `count` draws.

        Improper variables are fixed at `point`. An invalid parameter raises a ValueError.
        """
        results = []
        with track_progress("Sampling the prior", count) as advance:
            for size in map(len, self._split_batches(np.arange(count))):
                results.append(self._evaluate(self._draw(rng, size, point)))
                advance(size)
        log_weights, values = map(np.concatenate, zip(*results, strict=True))
        return log_weights, values

    def estimate_log_mean_weight(
        self, posterior_draw_count: int, rng: np.random.Generator, point: np.ndarray
    ) -> tuple[Estimate, np.ndarray]:
        """Return the log mean weight and the log weights.

        Sampling stops if the weight is constant over a pilot sample of the posterior's size: the
        mass that the pilot misses is then below the evidence's own error.
        """
        pilot_count = int(np.clip(posterior_draw_count, *PILOT_DRAW_LIMITS))
        try:
            first, second = (self._draw(rng, 1, point) for _ in range(2))
            may_tie = all(variable.discrete for variable in self._factors.variables)
            if not may_tie and all(np.array_equal(first[name], second[name]) for name in first):
                raise ValueError("its forward draws do not vary")
            log_weights, _ = self.sample(min(pilot_count, self.max_draw_count), rng, point)
            if np.isfinite(log_weights[0]) and (log_weights == log_weights[0]).all():
                error = 1 / len(log_weights) - 1 / pilot_count
                return Estimate(float(log_weights[0]), error), log_weights
            if self._sampler.vectorised:
                log_weights = np.append(
                    log_weights, self.sample(self.max_draw_count, rng, point)[0]
                )
        except (ValueError, NotImplementedError) as failure:
            return Estimate(0.0, np.inf, (str(failure),)), np.empty(0)
        warnings = check_tail(log_weights, "prior's weights", 0.5)
        return estimate_log_mean(log_weights).with_warnings(*warnings), log_weights

    def _estimate_array_size(self) -> int:
        """Estimate the size of the largest array needed for one draw's weight."""
        lengths = [length for leaf in self._leaves for length in np.shape(get_data(leaf))]
        longest = max([sum(variable.size for variable in self._variables), *lengths])
        return longest**2 if self._has_cholesky else longest

    def _split_batches(self, rows: np.ndarray) -> list[np.ndarray]:
        size = max(1, BATCH_ELEMENTS // self._estimate_array_size())
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def _evaluate(self, draws: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        columns = [draws[name].reshape(len(draws[name]), -1) for name in self._names]
        log_weights, values = self._function(np.hstack(columns))
        return np.where(np.isnan(log_weights), -np.inf, log_weights.astype(float)), values

    def _draw(
        self, rng: np.random.Generator, count: int, point: np.ndarray
    ) -> dict[str, np.ndarray]:
        draws = self._sampler.draw(rng, count, point, adjust=self._sort_components)
        names = [variable.name for variable in self._factors.improper]
        fixed = self._target.constrain(point[None], names)
        return draws | {name: fixed[name].repeat(count, axis=0) for name in names}

    @cached_property
    def _sampler(self) -> ForwardSampler:
        return ForwardSampler(self._target, self._factors.variables)

    def _sort_components(self, variable: Variable, draws: np.ndarray) -> np.ndarray:
        """Sort exchangeable components, which conditions their distribution on the order."""
        order = self._factors.orders.get(variable)
        return np.sort(draws)[..., :: 1 if order.ascending else -1] if order else draws
