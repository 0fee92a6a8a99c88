"""Adapting an independence proposal to the importance weights of its own candidates."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from custom_steps.adaptation.base import Adaptation
from custom_steps.adaptation.context import WarmupContext
from custom_steps.adaptation.window import Window
from custom_steps.analysis.structure import ModelStructure
from custom_steps.approximations.importance_sampling import (
    ImportanceSample,
    WeightedPoints,
    adapt_proposal,
    get_min_fit_size,
)
from custom_steps.approximations.laplace import LogDensity
from custom_steps.approximations.refit import MIN_FIT_ESS, refit_mixture
from custom_steps.approximations.t_mixture import TMixture
from custom_steps.approximations.tails import add_tail_components
from custom_steps.approximations.transport_mixture import TransportMixture
from custom_steps.deadline import BudgetExceededError
from custom_steps.spaces.space import Space


@dataclass(frozen=True)
class ImportanceFitOptions:
    """The settings of an `ImportanceFit`. An efficiency is an ESS for each draw."""

    max_small_size: int = 5
    """Up to this dimension a transport map is cheap. In more, it is fitted only if needed."""
    slow_seconds: float = 5e-5
    """With a longer estimated evaluation, one chain tunes for all."""
    good_acceptance: float = 0.55
    good_efficiency: float = 0.7
    """Below these, more components or a map are worth their cost."""
    settled_efficiencies: tuple[float, ...] = (0.65, 0.65, 0.3, 0.2, 0.15, 0.1)
    """The efficiency that ends tuning, by window. It falls because each window costs double."""
    min_non_gaussian_windows: int = 3
    """A fit to only the middle of a curved ridge looks efficient until it has grown."""
    broad_weight: float = 0.02
    """The weight of a component as wide as the prior, which frees a chain from a minor mode."""

    draws_per_particle: int = 6
    max_map_draws: int = 6000
    min_map_windows: int = 6
    """A map fitted to a few thousand effective draws is accurate to 3 sd in a funnel."""
    final_map_efficiency: float = 0.4
    max_map_refits: int = 8
    min_map_progress: float = 1.1
    """The map is refitted until `final_map_efficiency`, or two refits gain less than this."""

    max_marginal_refits: int = 4
    max_marginal_evaluations: int = 300_000
    fair_efficiency: float = 0.5
    """An approximate marginal gets a third or fourth refit below this efficiency, if affordable."""
    marginal_trial_steps: int = 100
    min_marginal_acceptance: float = 0.25
    """Its fit stays final if it has this acceptance rate in `marginal_trial_steps`."""
    tail_weight: float = 0.08
    max_map_weight: float = 0.6

    refit_efficiency: float = 0.25
    """Assumed of a slow run's distinct draws, which the fit only has to cover."""
    refit_split_count: int = 4
    previous_weight: float = 0.4
    """The weight that the previous mixture keeps, with any modes that the run has not visited."""

    min_reused_efficiency: float = 0.35
    max_reused_log_weight: float = 3
    """An earlier run's proposal is kept if it has that efficiency on a new non-Gaussian posterior,
    and if the log of its weight at the search's mode, relative to the mean, is below this."""


_DEFAULT_OPTIONS = ImportanceFitOptions()


class Fitted(NamedTuple):
    """The parameters of the fitted independence kernel. The flags are arrays, to be saved."""

    proposal: TransportMixture
    is_non_gaussian: np.ndarray
    is_final: np.ndarray
    """Whether it was fitted to more draws than a window has, so that a refit would degrade it."""


class ImportanceFit(Adaptation):
    """Fits a heavy-tailed proposal by adaptive importance sampling, starting from the modes.

    Each chain fits its own, unless the data are large or the density is slow.
    """

    learns = True

    def __init__(self, space: Space, options: ImportanceFitOptions = _DEFAULT_OPTIONS) -> None:
        self._space, self._options = space, options
        self._is_small = space.size <= options.max_small_size
        target = space.block.target
        seconds = ModelStructure.from_target(target).cost.estimate_seconds()
        is_slow = target.has_large_data or seconds * space.evaluation_cost > options.slow_seconds
        self.shared = is_slow and (space.batched or (space.whole and space.evaluation_cost > 1))

    def init(self, context: WarmupContext) -> Fitted:
        space, options, rng = self._space, self._options, context.rngs[0]
        result = context.initialize_at_modes(space)
        modes, is_non_gaussian = result.modes, result.is_non_gaussian
        if result.log_density is None or not result.is_complete:
            return Fitted(TransportMixture(modes), np.array(0.0), np.array(0.0))
        context.report_phase("Fitting the proposal")
        log_density = context.deadline.limit(result.log_density)
        # With several modes, a point far from one measures the others, and not its tail.
        if len(modes.weights) == 1:
            with suppress(BudgetExceededError):
                modes = add_tail_components(log_density, modes, space.approximates_marginal)
            is_non_gaussian |= len(modes.weights) > 1 and space.size > 1
        if result.broad_proposal:
            modes = modes.concatenate(result.broad_proposal, options.broad_weight)
        proposal, is_final = TransportMixture(modes), False
        if is_non_gaussian and result.particles is not None and not result.has_degenerate_weights:
            proposal, is_final = self._fit_particles(
                modes, log_density, result.particles.points, rng
            )
        is_final &= space.whole
        if space.approximates_marginal:
            proposal = self._fit_marginal(proposal, log_density, is_non_gaussian, rng)
            is_final = True
            if len(result.modes.weights) == 1 < len(modes.weights):
                # Few draws lie far out in a long tail, so the refits may have truncated it.
                tails = modes.take(np.arange(len(modes.weights)) > 0)
                map_weight = min(proposal.map_weight, options.max_map_weight)
                mixture = proposal.mixture.concatenate(
                    tails, options.tail_weight / (1 - map_weight)
                )
                proposal = TransportMixture(mixture, proposal.map, map_weight)
        return Fitted(proposal, np.array(float(is_non_gaussian)), np.array(float(is_final)))

    def reuse(self, context: WarmupContext, previous: Fitted) -> Fitted:
        space, options, proposal = self._space, self._options, previous.proposal
        result = context.initialize_at_modes(space)
        if result.log_density is None:  # There is no tuning.
            return previous
        if result.is_complete and not result.has_several_modes:
            log_density, means = context.deadline.limit(result.log_density), result.modes.means
            min_efficiency = options.min_reused_efficiency
            if not result.is_non_gaussian:  # A new fit is then cheap and accurate.
                min_efficiency = options.good_efficiency
            with suppress(BudgetExceededError):
                count = get_min_fit_size(space.size)
                sample = ImportanceSample.draw(proposal, log_density, context.rngs[0], count)
                log_weight = (log_density(means) - proposal.log_density(means)).max()
                if (
                    sample.efficiency > min_efficiency
                    and log_weight < sample.log_mass + options.max_reused_log_weight
                    and not sample.has_heavy_weights
                ):
                    return previous._replace(is_final=np.array(1.0))
        return self.init(context)

    def refit(self, parameters: Fitted, positions: np.ndarray) -> Fitted:
        options, previous = self._options, parameters.proposal.mixture
        points, counts = np.unique(
            self._space.get_coordinates(positions), axis=0, return_counts=True
        )
        # The root keeps a component from collapsing onto a point at which a chain was stuck.
        weights = np.sqrt(counts) / np.sqrt(counts).sum()
        if (ess := options.refit_efficiency / float(weights @ weights)) < MIN_FIT_ESS:
            return parameters
        mixture = previous.merge_components()
        for _ in range(options.refit_split_count):
            mixture = refit_mixture(mixture, points, weights, ess, split=True)
        mixture = mixture.concatenate(previous, options.previous_weight)
        proposal = TransportMixture.fit_with_map(mixture, points, weights, ess)
        map_weight = min(proposal.map_weight, options.max_map_weight)
        return parameters._replace(proposal=replace(proposal, map_weight=map_weight))

    def get_first_window_length(self, parameters: Fitted) -> int:
        if parameters.is_final and self._space.approximates_marginal:
            return self._options.marginal_trial_steps
        return get_min_fit_size(self._space.size)

    def update(self, parameters: Fitted, window: Window) -> Fitted:
        if parameters.is_final:
            return parameters._replace(is_final=np.array(float(self._remains_final(window))))
        # Every candidate, accepted or not, is an importance sample of the posterior. That does not
        # hold beside other blocks, and with uneven weights the chain's own draws may be worth more.
        options, is_full = self._options, self._space.whole
        path, sample = window.get_path(self._space), self._get_candidates(window)
        weighted = sample.tempered
        if (
            path.ess > max(2 * sample.ess, weighted.ess)
            or not is_full
            or weighted.ess < MIN_FIT_ESS
        ):
            weights = np.full(len(path.points), 1 / len(path.points))
            weighted = WeightedPoints(path.points, weights, path.ess)
        if weighted.ess < MIN_FIT_ESS:
            return parameters
        is_poor = window.acceptance < options.good_acceptance
        # Beside other blocks no fit accepts everything, and more components would fit noise.
        split = is_poor and (is_full or self._is_small)
        if self._is_small:
            is_poor = bool(parameters.is_non_gaussian) or (
                self._get_efficiency(window, sample) < options.good_efficiency
            )
        add_map = window.index > 0 and (is_poor or (is_full and sample.has_heavy_weights))
        return parameters._replace(proposal=parameters.proposal.refit(*weighted, add_map, split))

    def is_settled(self, parameters: Fitted, window: Window) -> bool:
        if parameters.is_final:
            return self._remains_final(window)
        options, is_full = self._options, self._space.whole
        min_index = options.min_non_gaussian_windows if self._is_small and is_full else 1
        if parameters.is_non_gaussian and window.index < min_index:
            return False
        sample, thresholds = self._get_candidates(window), options.settled_efficiencies
        threshold = thresholds[min(window.index, len(thresholds) - 1)]
        return self._get_efficiency(window, sample) > threshold and not (
            is_full and sample.has_heavy_weights
        )

    def _remains_final(self, window: Window) -> bool:
        return self._space.whole or window.acceptance > self._options.min_marginal_acceptance

    def _get_candidates(self, window: Window) -> ImportanceSample:
        points = window.random_inputs[:, : self._space.size]
        return ImportanceSample.from_log_weights(points, window.info[:, 1])

    def _get_efficiency(self, window: Window, candidates: ImportanceSample) -> float:
        """Return the acceptance rate, bounded by the weights, which are more sensitive to tails."""
        return min(window.acceptance, candidates.efficiency if self._space.whole else 1)

    def _fit_marginal(
        self,
        proposal: TransportMixture,
        log_density: LogDensity,
        is_non_gaussian: bool,
        rng: np.random.Generator,
    ) -> TransportMixture:
        """Refit by importance sampling, which reaches tails that a short chain would not visit."""
        options, first_count = self._options, get_min_fit_size(self._space.size)

        def is_efficient(sample: ImportanceSample, threshold: float) -> bool:
            return sample.efficiency > threshold and not sample.has_heavy_weights

        def is_sufficient(sample: ImportanceSample) -> bool:
            return not is_non_gaussian and is_efficient(sample, options.good_efficiency)

        def refit(proposal: TransportMixture, samples: list[ImportanceSample]) -> TransportMixture:
            add_map = len(samples) > 1 and not is_sufficient(samples[-1])
            return proposal.refit(*samples[-1].tempered, add_map, len(samples) > 2)

        def should_stop(samples: list[ImportanceSample]) -> bool:
            sample = samples[-1]
            is_costly = 2 * sample.draw_count * self._space.cost > options.max_marginal_evaluations
            return is_sufficient(sample) or (
                len(samples) > 1 and (is_costly or is_efficient(sample, options.fair_efficiency))
            )

        counts = [first_count << index for index in range(options.max_marginal_refits)]
        return adapt_proposal(proposal, log_density, rng, counts, refit, should_stop)[0]

    def _fit_particles(
        self,
        modes: TMixture,
        log_density: LogDensity,
        particles: np.ndarray,
        rng: np.random.Generator,
    ) -> tuple[TransportMixture, bool]:
        """Fit a map to SMC `particles`, then to its own draws. Return it, and whether it is final.

        The particles cover regions that no candidate would reach, such as the neck of a funnel.
        """
        options = self._options
        points, counts = np.unique(particles, axis=0, return_counts=True)
        weights = counts / counts.sum()
        draw_count = max(
            min(options.draws_per_particle * len(particles), options.max_map_draws),
            options.min_map_windows * get_min_fit_size(self._space.size),
        )

        def is_final(samples: list[ImportanceSample]) -> bool:
            # Only a map that was itself fitted to good draws has accurate tails.
            return (
                len(samples) > 1
                and min(sample.efficiency for sample in samples[-2:]) > options.final_map_efficiency
                and not samples[-1].has_heavy_weights
            )

        def should_stop(samples: list[ImportanceSample]) -> bool:
            previous_ess = min(samples[-2].ess, samples[-3].ess) if len(samples) > 2 else 0
            return (
                is_final(samples)
                or samples[-1].tempered.ess <= MIN_FIT_ESS
                or samples[-1].ess < options.min_map_progress * previous_ess
            )

        proposal, samples = adapt_proposal(
            TransportMixture.fit_with_map(modes, points, weights, 1 / float(weights @ weights)),
            log_density,
            rng,
            [draw_count] * options.max_map_refits,
            lambda _, samples: TransportMixture.fit_with_map(modes, *samples[-1].tempered),
            should_stop,
            refit_at_stop=False,
        )
        return proposal, is_final(samples)
