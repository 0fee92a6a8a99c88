"""Training a surrogate: find the modes, then sample the surrogate, call the simulator and refit."""

from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from functools import partial

import numpy as np
from scipy.special import softmax

from custom_steps.adaptation.base import UnsuitedError
from custom_steps.adaptation.context import WarmupContext
from custom_steps.approximations.importance_sampling import ImportanceSample
from custom_steps.approximations.normal_mixture import NormalMixture
from custom_steps.approximations.t_mixture import TMixture
from custom_steps.approximations.transport_mixture import TransportMixture
from custom_steps.deadline import BudgetExceededError
from custom_steps.surrogates.emulator import Variant, fit_emulator
from custom_steps.surrogates.mixture_pair import MixturePair
from custom_steps.surrogates.multistart import Multistart
from custom_steps.surrogates.screened_proposal import (
    ScreenedProposal,
    ScreeningOptions,
    SurrogateFit,
    SurrogateModel,
)
from custom_steps.surrogates.split_density import Evaluations, SplitDensity


@dataclass(frozen=True)
class TrainingOptions:
    """The settings of a `Trainer`. An efficiency is an importance sampling ESS for each call."""

    budget_fraction: float = 0.7
    search_fraction: float = 0.7
    """Training gets this fraction of `max_evaluations`, and the search this fraction of that."""
    min_round_calls: int = 192
    round_calls_per_coordinate: int = 16
    mode_calls_per_coordinate: int = 6
    max_training_rows: tuple[int, int] = (1500, 1000)
    """For a log likelihood, and for visible outputs."""
    training_rows_per_coordinate: int = 40
    target_efficiencies: tuple[float, ...] = (0.75, 0.7, 0.65, 0.6, 0.5, 0.45, 0.4, 0.35, 0.3, 0.25)
    """The efficiency that ends the training, by round."""
    max_tail_error: float = 0.7
    tail_deficit: float = 8.0
    max_tail_rounds: int = 7
    """For this many rounds, training also goes on while the error in the tails is larger."""
    min_efficiency: float = 0.1
    """Below this after the last round, the usual kernels are expected to do better."""
    funnel_log_ratio: float = 10.0
    """A maximum that exceeds the mean log density by this, plus the dimension, is in a funnel."""
    anchor_count: int = 2000


class Trainer:
    """The state of one training, which can be continued.

    Attributes
    ----------
    fit
        The latest parameters.
    efficiency
        Their predecessor's efficiency on true calls.
    """

    def __init__(
        self,
        density: SplitDensity,
        context: WarmupContext,
        options: TrainingOptions = TrainingOptions(),
    ) -> None:
        self._density, self._context, self._options = density, context, options
        self.rng, size = context.rngs[0], density.block.size
        self.target = density.block.target
        context.report_phase("Searching for modes")
        starts = context.positions[:, density.block.columns]
        self.search = Multistart(density, starts, self.rng, context.deadline.allocate(0.7))
        with density.evaluator.restrict(options.budget_fraction * options.search_fraction):
            fits = self.search.run(context.searcher.effort)
        self._max_rows = max(
            options.max_training_rows[self.search.has_visible_outputs],
            options.training_rows_per_coordinate * size,
        )
        weights = np.maximum(softmax([fit.log_mass for fit in fits]), 0.1 / len(fits))
        factors = [np.linalg.inv(np.linalg.cholesky(fit.precision)).T for fit in fits]
        components = weights / weights.sum(), np.array([f.point for f in fits]), np.array(factors)
        self._mixtures = MixturePair(*components)
        bounds = np.outer([-np.inf, np.inf], np.ones(size))
        self.fit = self._build_fit(SurrogateModel(NormalMixture(*components), (), bounds))
        self._evaluations = Evaluations(
            np.empty((0, size)), np.empty((0, density.output_count)), np.empty(0)
        )
        self._sample, self._log_weights = density.evaluate(components[1]), np.log(weights)
        self.efficiency, self._max_log_density = 0.0, max(fit.log_density for fit in fits)

    @np.errstate(all="ignore")
    def train(self) -> SurrogateFit:
        """Refit until the importance weights are even, or raise `UnsuitedError`."""
        options, density, context = self._options, self._density, self._context
        context.report_phase("Training the surrogate")
        size, mode_count = int(density.is_read.sum()), len(self.fit.model.modes.weights)
        count = max(options.min_round_calls, options.round_calls_per_coordinate * size)
        if not self.search.has_visible_outputs:
            count = max(count, min((size + 1) * (size + 2) * 3 // 2, self._max_rows))
        count = count * (1 + mode_count) // 2
        with suppress(BudgetExceededError), density.evaluator.restrict(options.budget_fraction):
            if not self.fit.model.emulators:
                points = np.vstack([self.fit.mixture.draw(self.rng, count), self._draw_each_mode()])
                self.refit(density.evaluate(points, context.deadline))
            for index, target_efficiency in enumerate(options.target_efficiencies, 1):
                tail_error = self._run_round(count)
                has_tails = tail_error < options.max_tail_error or index >= options.max_tail_rounds
                if has_tails and self.efficiency >= target_efficiency:
                    break
            if self.efficiency < options.min_efficiency:
                raise UnsuitedError(
                    f"its importance weights had an efficiency of {self.efficiency:.2g} after "
                    f"{len(self._evaluations.points):,} training calls, as for a rough simulator"
                )
            excess = self._max_log_density - softmax(self._log_weights) @ self._sample.log_densities
            if excess > density.block.size + options.funnel_log_ratio:
                raise UnsuitedError("the density's maximum is far above its mass, as in a funnel")
        return self.fit

    @np.errstate(all="ignore")
    def retrain(self, new: Evaluations) -> None:
        """Continue the training, with as many of the last rows of `new` as half a training set."""
        self.refit(new.take(slice(-self._max_rows // 2, None)))
        self.train()

    def draw_starts(self, count: int) -> Evaluations:
        """Resample `count` points of the last round, by their true importance weights."""
        weights = softmax(self._log_weights)
        return self._sample.take(self.rng.choice(len(weights), count, p=weights))

    def _draw_each_mode(self) -> np.ndarray:
        """Draw around each of several modes, which the mixture would otherwise seldom propose."""
        modes, options = self.fit.model.modes, self._options
        mode_count, size = modes.means.shape
        count = (mode_count > 1) * (options.mode_calls_per_coordinate * (size + 2))
        normals = self.rng.standard_normal((mode_count, count, size))
        return (modes.means[:, None] + normals @ modes.factors.mT).reshape(-1, size)

    def _run_round(self, count: int) -> float:
        """Test the fit on new calls, half of them in its tails, and refit with them.

        Return the 98th percentile of its error in the log density, where that is not negligible.
        """
        density, half = self._density, count // 2
        tempering = ScreeningOptions(exponent=self._mixtures.tail_exponent, max_trials=20)
        proposal = ScreenedProposal(self.fit, density)
        points, log_proposals = proposal.draw(self.rng, half)
        tails, log_tails = ScreenedProposal(self.fit, density, tempering).draw(self.rng, half)
        new = density.evaluate(
            np.vstack([points, tails, self._draw_each_mode()]), self._context.deadline
        )
        values, tail_values = new.log_densities[: 2 * half].reshape(2, -1)
        sample = ImportanceSample.from_log_weights(points, values - log_proposals)
        self.efficiency = sample.efficiency
        if sample.ess and (is_positive := tail_values > -np.inf).any():
            self._sample = new.take(np.flatnonzero(values > -np.inf))
            self._log_weights = sample.log_weights
            # The efficiency is also 1 / E[w] under the posterior, for normalised weights w. The
            # tempered draws estimate that, and so detect mass that the proposal seldom reaches.
            log_weights = (tail_values - proposal.log_density(tails) - sample.log_mass)[is_positive]
            mean_weight = softmax((tail_values - log_tails)[is_positive]) @ np.exp(log_weights)
            self.efficiency = float(np.fmin(sample.efficiency, 1 / mean_weight))
        min_value = self._max_log_density - density.block.size - self._options.tail_deficit
        tested = new.take(new.log_densities > min_value)
        errors = tested.log_densities - self.fit.model.log_density(density, tested.points)
        self.refit(new)
        return float(np.quantile(np.abs(errors), 0.98, method="lower")) if len(errors) else np.inf

    def refit(self, new: Evaluations) -> None:
        """Add `new` to the training set, and fit the emulators and then the mixture."""
        density, model = self._density, self.fit.model
        self._evaluations = evaluations = self._evaluations.concatenate(new)
        is_usable = np.isfinite(evaluations.outputs).all(axis=1)
        is_usable &= evaluations.log_densities > -np.inf
        labels, emulators = model.assign_modes(evaluations.points), []
        for label in range(len(model.modes.weights)):
            rows = np.flatnonzero(is_usable & (labels == label))[-self._max_rows :]
            if len(rows) < density.is_read.sum() + 4:
                raise UnsuitedError("the density is zero at nearly all points around a mode")
            variant = model.emulators[label].variant if model.emulators else Variant()
            visible = self.search.has_visible_outputs
            emulators.append(fit_emulator(density, evaluations.take(rows), visible, variant))
        model = replace(
            model, emulators=tuple(emulators), bounds=_find_bounds(evaluations.points, is_usable)
        )
        if not self.search.has_visible_outputs:
            highest = max(self._max_log_density, evaluations.log_densities.max())
            model = replace(model, ceiling=float(highest))
        if self.efficiency < self._options.min_efficiency:
            self._mixtures = MixturePair(*astuple(model.modes))  # Discard any artefact.
        self._mixtures.adapt(partial(model.log_density, density), self.rng, self._context.deadline)
        self.fit = self._build_fit(model)

    def _build_fit(self, model: SurrogateModel) -> SurrogateFit:
        mixture = self._mixtures.combine()
        anchors = mixture.draw(self.rng, self._options.anchor_count)
        return SurrogateFit(model, mixture, anchors, self.search.is_complete)


def _find_bounds(points: np.ndarray, is_usable: np.ndarray) -> np.ndarray:
    """Return, on each side, the nearest failed point that no other side explains."""
    usable, failed = points[is_usable], points[~is_usable]
    is_below, is_above = failed < usable.min(axis=0), failed > usable.max(axis=0)
    is_explained = ((is_below | is_above).sum(axis=1) == 1)[:, None]
    lower = np.where(is_below & is_explained, failed, -np.inf).max(axis=0, initial=-np.inf)
    upper = np.where(is_above & is_explained, failed, np.inf).min(axis=0, initial=np.inf)
    return np.array([lower, upper])


def create_untrained_fit(centre: np.ndarray, rng: np.random.Generator) -> SurrogateFit:
    """Return the parameters for a chain with no tuning: a unit t distribution at `centre`."""
    components = np.ones(1), centre[None], np.eye(len(centre))[None]
    bounds = np.outer([-np.inf, np.inf], np.ones(len(centre)))
    mixture = TransportMixture(TMixture.from_normals(*components))
    model = SurrogateModel(NormalMixture(*components), (), bounds)
    return SurrogateFit(model, mixture, mixture.draw(rng, 1), False)
