"""The full search, in independent rounds of growing size.

Each round runs SMC from the prior, which finds wide modes, and a multistart maximisation, which
finds narrow ones. The search ends when a round adds nothing and every known mode has been observed
twice: the mass observed once estimates the mass not observed (Good 1953).
"""

from dataclasses import dataclass, replace

import numpy as np

from custom_steps.approximations.importance_sampling import get_min_fit_size
from custom_steps.approximations.laplace import (
    LaplaceFits,
    estimate_laplace_evaluations,
    fit_laplace_batch,
)
from custom_steps.approximations.t_mixture import TMixture
from custom_steps.deadline import BudgetExceededError
from custom_steps.search.initial_search import InitialSearchResult, find_points_in_other_basins
from custom_steps.search.mode_mixture import MAX_GAUSSIAN_SD, ModeMixture
from custom_steps.search.problem import SearchProblem
from custom_steps.search.result import ModeSearchResult
from custom_steps.search.smc import Particles, run_smc
from custom_steps.search.start_points import (
    RAY_POSITIONS,
    StartPointGenerator,
    StartPoints,
    estimate_spreads,
)

MAX_SMC_SIZE = 50
"""In more dimensions, moves without gradients cannot keep the particles diverse."""


@dataclass(frozen=True)
class FullSearchOptions:
    """The settings of a `FullSearch`."""

    budget_factor: float = 3
    """Multiplies the budget while rounds still find new mass."""
    last_round_fraction: float = 2 / 3
    """A round costs as much as all before it, so none starts after this fraction of the budget."""
    first_round_fraction: float = 1 / 8
    max_first_round_evaluations: int = 60_000
    """Rounds of 1, 1, 2 and 4 eighths fill the budget."""
    min_rounds: int = 2
    extra_round_sizes: tuple[int, ...] = (4, 8)
    """Basins shrink with the dimension, so there is one more round above each of these sizes."""
    smc_fraction: float = 0.45
    maximisation_fraction: float = 0.35
    ray_fraction: float = 0.2
    """Of a round's evaluations. Each of the three methods finds modes that the others miss."""
    evaluations_per_particle: int = 80
    """About 12 temperatures of 6 steps."""
    min_particles: int = 32
    min_starts: int = 4
    mass_tolerance: float = 0.005
    """Rounds continue while a larger fraction of the mass is new or was observed once."""
    reported_singleton_mass: float = 0.05
    """If more mass was observed only once at the end, the run warns."""
    new_maxima_fraction: float = 0.1
    tested_maxima: int = 64
    """Rounds continue while this fraction of the tested maxima is new: one may be the highest."""
    max_maximum_sd: float = 3 * MAX_GAUSSIAN_SD
    """A fit with a larger sd of log weights has stalled on a ridge or a plateau."""
    flattening: float = 0.1
    """This fraction of the candidates follows the square roots of the masses, which are noisy."""


_DEFAULT_OPTIONS = FullSearchOptions()


class FullSearch:
    """A search that continues from the result of the initial search."""

    def __init__(
        self,
        problem: SearchProblem,
        initial: InitialSearchResult,
        rng: np.random.Generator,
        options: FullSearchOptions = _DEFAULT_OPTIONS,
    ) -> None:
        self._problem, self._reference = problem, initial.reference
        self._rng, self._options = rng, options
        self._evaluation_count, self._label_swaps = 0, problem.list_label_swaps()
        self._incumbent = Particles(initial.modes.modes[:1], np.array([-np.inf]))
        """The best point evaluated for any purpose, which may lie in a very narrow mode."""
        self._known = ModeMixture(self._evaluate, initial.modes.take([0]))
        self._known.add_modes(initial.modes)
        self._generator = StartPointGenerator(self._evaluate, self._known, rng)
        self._round_points = [initial.modes.modes]
        """For each round, its local maxima and final particles."""
        self._round_maxima = [initial.modes.modes[0]]
        self._derived_modes = initial.modes.modes[:0]
        """The maxima reached from recombined and relabelled modes."""
        self._final_particles: list[Particles] = []
        draws = self._reference.draw(rng, get_min_fit_size(problem.size))
        self._median, self._spreads = np.median(draws, axis=0), estimate_spreads(draws, 1.0)

    def run(self, budget: float, effort: float) -> ModeSearchResult:
        """Search until the rounds agree, or until `effort` times `budget` evaluations are spent."""
        try:
            return self._create_result(self._run_rounds(budget, effort))
        except BudgetExceededError:
            return replace(self._create_result(0.0), is_complete=False)

    def _run_rounds(self, budget: float, effort: float) -> float:
        """Return the singleton mass after the last round."""
        options, round_count = self._options, 0
        first_round_evaluations = effort * min(
            options.first_round_fraction * budget, options.max_first_round_evaluations
        )
        min_rounds = options.min_rounds + sum(
            self._problem.size > size or effort > 1 for size in options.extra_round_sizes
        )
        while True:
            new_mass, has_new_maxima = self._run_round(
                first_round_evaluations * 2 ** max(round_count - 1, 0)
            )
            round_count += 1
            singleton_mass = self._get_singleton_mass()
            unconverged = new_mass + singleton_mass > options.mass_tolerance
            limit = effort * budget * (options.budget_factor if unconverged else 1)
            # Two modes make a third likely.
            is_multimodal = len(self._known.mixture.weights) > 1
            too_early = round_count < max(min_rounds, options.min_rounds + is_multimodal)
            if self._evaluation_count >= options.last_round_fraction * limit or not (
                unconverged or has_new_maxima or too_early
            ):
                # Reweighting suppresses the exception of a budget, so this tests the budget.
                self._evaluate(self._incumbent.points)
                return singleton_mass

    def _evaluate(self, points: np.ndarray) -> np.ndarray:
        self._evaluation_count += len(points)
        values = self._problem.log_density(points)
        if len(values) and values.max() > self._incumbent.values[0]:
            self._incumbent = Particles(points[[values.argmax()]], values.max(keepdims=True))
        return values

    def _create_result(self, singleton_mass: float) -> ModeSearchResult:
        known, options = self._known, self._options
        masses, pooled = known.mixture.weights, zip(*self._final_particles, strict=True)
        weights = masses + options.flattening * (masses**0.5 / (masses**0.5).sum() - masses)
        return ModeSearchResult(
            replace(known.mixture, weights=weights),
            self._problem.log_density,
            known.log_weight_sd >= MAX_GAUSSIAN_SD,
            known,
            Particles(*map(np.concatenate, pooled)) if self._final_particles else None,
            TMixture.from_normals([1], [self._median], [np.diag(self._spreads)]),
            singleton_mass if singleton_mass > options.reported_singleton_mass else 0.0,
        )

    def _run_round(self, evaluations: float) -> tuple[float, bool]:
        """Return the mass that derived start points added, and whether many maxima were new."""
        known, generator, options = self._known, self._generator, self._options
        rng, size = self._rng, self._problem.size
        particle_count = int(options.smc_fraction * evaluations / options.evaluations_per_particle)
        particle_count = max(particle_count, options.min_particles)
        affordable = (
            options.maximisation_fraction * evaluations / estimate_laplace_evaluations(size)
        )
        start_count = int(np.clip(affordable, options.min_starts, particle_count / 2))
        if size <= MAX_SMC_SIZE:
            stages, reached_posterior = run_smc(
                self._evaluate, self._reference, particle_count, rng
            )
        else:
            draws = self._reference.draw(rng, particle_count)
            stages, reached_posterior = [Particles(draws, self._evaluate(draws))], False
        # The prior's median is nearer to a mode than its draws are, so the targets shrink to it.
        ray_count = 1 + int(options.ray_fraction * evaluations / len(RAY_POSITIONS))
        targets = self._reference.draw(rng, ray_count)
        targets = self._median + rng.random((len(targets), 1)) * (targets - self._median)
        fits = self._maximise(
            generator.select_particles(stages, start_count, self._spreads),
            generator.scan_rays(targets, start_count // 2),
            generator.select_particles([self._incumbent], 1, self._spreads),
        )
        has_new_maxima = self._has_many_new_maxima(fits)

        # A fit on a ridge or in a funnel represents little mass, so the particles precede it.
        added_count = known.add_modes(fits.take(fits.log_weight_sds < MAX_GAUSSIAN_SD))
        points = fits.modes
        if reached_posterior:
            added_count += known.cover_particles(stages[-1], rng)
            self._final_particles.append(stages[-1])
            points = np.vstack([points, stages[-1].points])
        added_count += known.add_modes(fits)
        self._round_points.append(points)
        if len(fits.modes):
            self._round_maxima.append(fits.modes[self._evaluate(fits.modes).argmax()])

        previous_log_mass = known.log_mass
        derived = self._maximise(
            generator.recombine_modes(2 * start_count),
            generator.relabel_modes(self._label_swaps, start_count),
        )
        self._derived_modes = np.vstack([self._derived_modes, derived.modes])
        added_count += known.add_modes(derived)
        new_mass = -np.expm1(previous_log_mass - known.log_mass)
        if added_count or not known.is_reweighted:
            known.reweight(2 * get_min_fit_size(size), rng)
        return float(new_mass), has_new_maxima

    def _maximise(self, *start_points: StartPoints) -> LaplaceFits:
        starts, bases = map(np.concatenate, zip(*start_points, strict=True))
        if not len(starts):
            return LaplaceFits(starts, bases, np.empty(0), np.empty(0), starts)
        log_density = self._problem.extend_to_orbits(self._evaluate)
        return self._problem.select_representatives(
            fit_laplace_batch(log_density, starts, bases, self._rng)
        )

    def _get_singleton_mass(self) -> float:
        """Return the mass of the modes that at most one round, and no derived start, reached."""
        known = self._known
        counts = sum(
            known.get_bulk_mask(points).any(axis=1).astype(int) for points in self._round_points
        )
        counts += 2 * known.get_bulk_mask(self._derived_modes).any(axis=1)
        singletons = np.flatnonzero(counts < 2)
        if len(singletons):
            # A component in the basin of a maximum reached twice, as in a funnel, is no new mode.
            centres = known.mixture.means[singletons]
            in_basin = [
                ~find_points_in_other_basins(self._evaluate, centres, maximum)
                for maximum in self._round_maxima
            ]
            singletons = singletons[np.sum(in_basin, axis=0) < 2]
        return float(known.mixture.weights[singletons].sum())

    def _has_many_new_maxima(self, fits: LaplaceFits) -> bool:
        """Return whether many of `fits` are at local maxima that no earlier round reached."""
        options = self._options
        tested = fits.take(self._rng.permutation(len(fits.centres))[: options.tested_maxima])
        maxima = tested.take(tested.log_weight_sds < options.max_maximum_sd)
        if not len(maxima.centres):
            return False
        normals = TMixture.from_normals(np.ones(len(maxima.centres)), maxima.centres, maxima.bases)
        is_known = (normals.get_squared_distances(np.vstack(self._round_points)) < 1).any(axis=1)
        is_known |= self._known.get_bulk_mask(maxima.centres).any(axis=0)
        return bool((~is_known).sum() > options.new_maxima_fraction * len(tested.centres))
