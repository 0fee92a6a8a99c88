"""The proposal: draws of a heavy-tailed mixture, screened by rejection on the surrogate's density.

A draw x of the mixture q is kept with probability a(x) = clip(surrogate(x) / (c q(x)), floor, 1),
as in the rejection sampling chains of Tierney (1994). The survivors are independent, and their
density is q(x) a(x) up to a constant, so a Metropolis-Hastings step on the true density is exact
however wrong the surrogate is. The floor keeps the tails of q wherever the surrogate has none.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from custom_steps.approximations.normal_mixture import NormalMixture
from custom_steps.approximations.transport_mixture import TransportMixture
from custom_steps.surrogates.emulator import Emulator, Variant
from custom_steps.surrogates.split_density import SplitDensity

_CHUNK_ROWS = 256
_EXTRAPOLATION_PENALTY = 20.0


@dataclass(frozen=True)
class SurrogateModel:
    """An emulator for each mode, which serves the points nearest to it. There may be none yet.

    Attributes
    ----------
    bounds
        The lower and upper limits of each coordinate, beyond which the simulator has only failed.
    ceiling
        The highest true log density, if the simulator returns only a log likelihood.
    """

    modes: NormalMixture
    emulators: tuple[Emulator, ...]
    bounds: np.ndarray
    ceiling: float = np.inf

    def assign_modes(self, points: np.ndarray) -> np.ndarray:
        """Return the index of each row's mode."""
        return self.modes.get_log_terms(points).argmax(axis=0)

    def _reflect(self, values: np.ndarray) -> np.ndarray:
        """Mirror predictions above `ceiling`, which are artefacts of extrapolation."""
        return values - 2 * np.maximum(values - self.ceiling - 1, 0)

    @np.errstate(all="ignore")
    def log_density(self, density: SplitDensity, points: np.ndarray) -> np.ndarray:
        """Return the log density with the emulators in place of the simulators."""
        values, labels = np.full(len(points), -np.inf), self.assign_modes(points)
        is_inside = ((points > self.bounds[0]) & (points < self.bounds[1])).all(axis=1)
        for label, emulator in enumerate(self.emulators):
            members = np.flatnonzero(is_inside & (labels == label))
            for start in range(0, len(members), size := min(density.chunk_size, _CHUNK_ROWS)):
                rows = members[start : start + size]
                outputs, distances = emulator.predict(density, points[rows])
                penalties = _EXTRAPOLATION_PENALTY * np.maximum(distances - 1, 0) ** 2
                predicted = density.compute_log_density(points[rows], outputs)
                values[rows] = self._reflect(predicted) - penalties
        return np.where(values < np.inf, values, -np.inf)


@dataclass(frozen=True)
class SurrogateFit:
    """The parameters of a surrogate kernel. None of them depends on the data being current.

    Attributes
    ----------
    anchors
        Draws of `mixture`, from whose weights the threshold c is computed.
    """

    model: SurrogateModel
    mixture: TransportMixture
    anchors: np.ndarray
    has_complete_search: bool

    @classmethod
    def from_arrays(cls, model: Any, mixture: Any, *rest: Any) -> SurrogateFit:
        """Rebuild an instance from the nested lists as which its fields are saved."""
        modes, saved_emulators, *limits = model
        emulators = tuple(Emulator(Variant(*flags), *arrays) for flags, *arrays in saved_emulators)
        model = SurrogateModel(NormalMixture(*modes), emulators, *limits)
        return cls(model, TransportMixture.from_arrays(*mixture), *rest)


@dataclass(frozen=True)
class ScreeningOptions:
    """The settings of a `ScreenedProposal`."""

    exponent: float = 1.0
    """Below 1, the surrogate is tempered, so that its tails are explored."""
    headroom: float = 2.0
    max_trials: float = 100
    """The threshold is the smaller of these multiples of the anchors' largest and mean weight."""
    max_trial_outputs: int = 200_000
    """With many outputs, the trials for one candidate predict at most this many."""
    floor_fraction: float = 0.1
    """The floor, relative to the mean probability: about the share of unscreened candidates."""
    normaliser_error: float = 0.006
    max_normaliser_draws: int = 16_000


class ScreenedProposal:
    """The distribution of the candidates that `fit` gives for `density`."""

    def __init__(
        self,
        fit: SurrogateFit,
        density: SplitDensity,
        options: ScreeningOptions = ScreeningOptions(),
    ) -> None:
        self._fit, self._density, self._options = fit, density, options
        log_weights = self._evaluate(fit.anchors)[1]
        self._log_threshold, self._floor, self._rate = 0.0, 1.0, 1.0
        if log_weights.max() > -np.inf:
            weights = np.exp(log_weights - log_weights.max())
            max_trials = max(
                10, min(options.max_trials, options.max_trial_outputs / density.output_count)
            )
            threshold = min(options.headroom, max_trials * weights.mean())
            self._log_threshold = log_weights.max() + np.log(threshold)
            self._rate = max(np.minimum(weights / threshold, 1).mean(), 1 / max_trials)
            self._floor = options.floor_fraction * self._rate

    @np.errstate(all="ignore")
    def _evaluate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mixture's log density, and the surrogate's log weight against it."""
        log_mixture = self._fit.mixture.log_density(points)
        log_surrogate = self._fit.model.log_density(self._density, points)
        log_weights = self._options.exponent * log_surrogate - log_mixture
        return log_mixture, np.where(log_weights < np.inf, log_weights, -np.inf)

    def _screen(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the probability of keeping each row, and the unnormalised log density."""
        log_mixture, log_weights = self._evaluate(points)
        log_probabilities = np.clip(log_weights - self._log_threshold, np.log(self._floor), 0)
        return np.exp(log_probabilities), log_mixture + log_probabilities

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Return the unnormalised log density at each row of `points`."""
        return self._screen(points)[1]

    def draw(self, rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return `count` independent candidates, and their unnormalised log densities."""
        points, log_densities = np.empty((0, self._density.block.size)), np.empty(0)
        while (missing := count - len(points)) > 0:
            trials = self._fit.mixture.draw(rng, int((missing + 1) / self._rate))
            probabilities, values = self._screen(trials)
            is_kept = rng.random(len(trials)) < probabilities
            points = np.vstack([points, trials[is_kept]])
            log_densities = np.append(log_densities, values[is_kept])
        return points[:count], log_densities[:count]

    @cached_property
    def log_normaliser(self) -> tuple[float, float]:
        """The log integral of `log_density`, and its Monte Carlo standard error."""
        rng, options = np.random.default_rng(self._fit.anchors[0].view(np.uint64)), self._options
        probabilities, error = np.empty(0), np.inf
        while (
            error > options.normaliser_error and len(probabilities) < options.max_normaliser_draws
        ):
            trials = self._fit.mixture.draw(rng, options.max_normaliser_draws // 8)
            probabilities = np.append(probabilities, self._screen(trials)[0])
            error = probabilities.std() / probabilities.mean() / np.sqrt(len(probabilities))
        return float(np.log(probabilities.mean())), float(error)
