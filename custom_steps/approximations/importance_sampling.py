"""Adaptive importance sampling: draw, weight, temper the weights, refit the proposal.

This is population Monte Carlo (Cappé, Douc, Guillin, Marin and Robert 2008), with the tempered
weights of Koblents and Míguez (2015), which keep a refit stable while the proposal is still poor.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from scipy.special import logsumexp

from custom_steps.approximations.laplace import LogDensity
from custom_steps.approximations.refit import MIN_FIT_ESS
from custom_steps.deadline import BudgetExceededError
from custom_steps.diagnostics import estimate_pareto_k


@dataclass(frozen=True)
class WeightOptions:
    """How importance weights are tempered and diagnosed."""

    exponent_ratio: float = 0.7
    max_temperings: int = 100
    target_ess: float = 20
    target_ess_per_coordinate: float = 4
    """The smallest ESS that improves a fit, given its shrinkage."""
    heavy_weight_ratio: float = 3
    heavy_pareto_k: float = 0.6
    """Weights are heavy-tailed if the largest over the mean, and their Pareto k, exceed these."""


class Approximation(Protocol):
    """A normalised distribution that can serve as an importance proposal."""

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draw `count` rows."""

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Evaluate each row of `points`."""


class WeightedPoints(NamedTuple):
    """The input of a refit: points, weights that sum to 1, and their effective sample size."""

    points: np.ndarray
    weights: np.ndarray
    ess: float


@dataclass(frozen=True)
class ImportanceSample:
    """The points of finite log weight among `draw_count` draws from a proposal."""

    points: np.ndarray
    log_weights: np.ndarray
    draw_count: int
    options: WeightOptions = WeightOptions()

    @classmethod
    def from_log_weights(cls, points: np.ndarray, log_weights: np.ndarray) -> ImportanceSample:
        """Create a sample from all draws, including those outside the support."""
        finite = np.isfinite(log_weights)
        return cls(points[finite], log_weights[finite], len(points))

    @classmethod
    def draw(
        cls, proposal: Approximation, log_density: LogDensity, rng: np.random.Generator, count: int
    ) -> ImportanceSample:
        """Draw `count` points from `proposal`, and weight them by `log_density`."""
        points = proposal.draw(rng, count)
        return cls.from_log_weights(points, log_density(points) - proposal.log_density(points))

    @cached_property
    def log_mass(self) -> float:
        """The estimate of the log normalising constant."""
        return float(logsumexp(self.log_weights, b=1 / self.draw_count))

    @cached_property
    def ess(self) -> float:
        """Kish's effective sample size of the untempered weights."""
        return self._raise_weights(1.0).ess

    @property
    def efficiency(self) -> float:
        """The ESS for each draw."""
        return self.ess / max(1, self.draw_count)

    @cached_property
    def tempered(self) -> WeightedPoints:
        """The weights raised to the largest power that leaves enough ESS for a refit."""
        options, (count, size) = self.options, self.points.shape
        target_ess = min(options.target_ess + options.target_ess_per_coordinate * size, count / 2)
        for exponent in options.exponent_ratio ** np.arange(options.max_temperings):
            if (weighted := self._raise_weights(exponent)).ess >= target_ess:
                break
        return weighted

    @cached_property
    def has_heavy_weights(self) -> bool:
        """Whether the weights show a tail in which the proposal is too light."""
        if not len(self.log_weights):
            return False
        ratio = 1 / np.exp(self.log_weights - self.log_weights.max()).mean()
        return bool(
            ratio > self.options.heavy_weight_ratio
            and estimate_pareto_k(self.log_weights) > self.options.heavy_pareto_k
        )

    def _raise_weights(self, exponent: float) -> WeightedPoints:
        if not len(self.log_weights):
            return WeightedPoints(self.points, self.log_weights, 0.0)
        weights = np.exp(exponent * (self.log_weights - self.log_weights.max()))
        weights /= weights.sum()
        return WeightedPoints(self.points, weights, 1 / np.dot(weights, weights))


def get_min_fit_size(size: int) -> int:
    """Return the number of draws from which a first fit in `size` dimensions is made."""
    return 200 + 30 * size


def adapt_proposal[Proposal: Approximation](
    proposal: Proposal,
    log_density: LogDensity,
    rng: np.random.Generator,
    draw_counts: Iterable[int],
    refit: Callable[[Proposal, list[ImportanceSample]], Proposal],
    should_stop: Callable[[list[ImportanceSample]], bool],
    refit_at_stop: bool = True,
) -> tuple[Proposal, list[ImportanceSample]]:
    """Run one iteration for each of `draw_counts`; return the last proposal and all samples.

    If `log_density` exceeds its budget, the iteration ends, possibly with no sample.

    Parameters
    ----------
    refit
        Returns the next proposal, given the current one and the samples so far. It is skipped if
        the last sample has an ESS of at most `MIN_FIT_ESS` even when tempered.
    should_stop
        Ends the iteration early, given the samples so far.
    refit_at_stop
        Whether the sample that ends the iteration early is used for a last refit.
    """
    samples: list[ImportanceSample] = []
    for count in draw_counts:
        try:
            samples.append(ImportanceSample.draw(proposal, log_density, rng, count))
        except BudgetExceededError:
            break
        stop = should_stop(samples)
        if samples[-1].tempered.ess > MIN_FIT_ESS and (refit_at_stop or not stop):
            proposal = refit(proposal, samples)
        if stop:
            break
    return proposal, samples
