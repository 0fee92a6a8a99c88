"""The search for modes on the true density: waves of local maximisations, with shared batches.

Starts come from the prior and from perturbations of the best modes. The search ends once every mode
that holds mass has been reached repeatedly, the stopping rule of Boender and Rinnooy Kan (1987).
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from custom_steps.adaptation.base import UnsuitedError
from custom_steps.deadline import BudgetExceededError, Deadline
from custom_steps.search.initial_search import MIN_VALLEY_DEPTH
from custom_steps.search.start_points import estimate_spreads
from custom_steps.search.symmetries import list_label_swaps
from custom_steps.surrogates.local_search import Coroutine, Iterate, LocalSearch
from custom_steps.surrogates.split_density import Evaluations, SplitDensity


@dataclass(frozen=True)
class MultistartOptions:
    """The settings of a `Multistart`."""

    draw_count: int = 128
    start_count: int = 16
    secant_start_count: int = 8
    """A maximisation costs about four times as much if the outputs are not visible."""
    max_small_size: int = 15
    """In more dimensions there are fewer starts, down to half as many."""
    random_start_fraction: float = 0.25
    """The other starts are the draws of highest density."""
    broad_scales: tuple[float, ...] = (0.1, 0.3, 1.0, 3.0)
    """Without a proper prior, draws are this many times 1 + |start| from the start."""
    unanimous_fraction: float = 0.9
    """With this agreement in the first wave, the second has only perturbations."""
    min_waves: int = 2
    max_waves: int = 10
    min_hits: int = 4
    major_log_deficit: float = 4.0
    """The modes within this of the heaviest must be reached that often in all, and each twice."""
    max_modes: int = 6
    max_log_deficit: float = 8.0
    """A mode holds mass if its Laplace approximation is within this of the heaviest one's."""
    abandon_margin: float = 15.0
    abandon_horizon: float = 4.0
    """A path is abandoned if this multiple of its recent gain leaves it that far below the best."""


@dataclass
class Mode:
    """A local maximum, and the number of maximisations that have reached it."""

    fit: Iterate
    hit_count: int = 1


class Multistart:
    """The search of `density`, from `starts` of positive density."""

    def __init__(
        self,
        density: SplitDensity,
        starts: np.ndarray,
        rng: np.random.Generator,
        deadline: Deadline,
        options: MultistartOptions = MultistartOptions(),
    ) -> None:
        self._density, self._rng, self._deadline, self._options = density, rng, deadline, options
        self._starts = density.evaluate(np.unique(starts, axis=0))
        self.scales = estimate_spreads(self._draw_reference(), 1.0)
        self.has_visible_outputs = _has_visible_outputs(density, self._starts.take(slice(1)))
        self._local = LocalSearch(density, self.scales, self.has_visible_outputs)
        self._modes: list[Mode] = []
        best = self._starts.log_densities.argmax()
        self._best = Iterate(
            self._starts.points[best], self._starts.log_densities[best], np.diag(self.scales**-2)
        )
        self.is_complete = False

    @np.errstate(all="ignore")
    def run(self, effort: float) -> list[Iterate]:
        """Return the modes that hold mass, heaviest first, as far as the budget has allowed."""
        options = self._options
        count = options.start_count if self.has_visible_outputs else options.secant_start_count
        size = self._density.is_read.sum()
        count = max(count // 2, min(count, count * options.max_small_size // size))
        with suppress(BudgetExceededError):
            for wave in range(int(effort * options.max_waves)):
                starts = self._select_perturbed_starts(count // 2) if wave else [self._starts]
                if not (wave == 1 and effort == 1 and self._is_unanimous()):
                    starts += self._select_reference_starts(count - len(starts))
                self._run_together([self._find_mode(start) for start in starts])
                first, *others = self._get_heavy_modes()
                if wave + 1 < effort * options.min_waves:
                    continue
                if len(others) >= options.max_modes and first.hit_count > 1:
                    raise UnsuitedError(f"the posterior has over {options.max_modes} modes")
                hits = [mode.hit_count for mode in self._get_heavy_modes(options.major_log_deficit)]
                if sum(hits) >= options.min_hits and min(hits) > 1:
                    self.is_complete = True
                    break
            else:
                raise UnsuitedError("maximisations from different starts keep finding new modes")
        fits = [mode.fit for mode in self._get_heavy_modes()[: options.max_modes]]
        if not fits or self._best.log_mass > fits[0].log_mass + options.max_log_deficit:
            return fits if self.is_complete else [self._best]
        return fits

    def _is_unanimous(self) -> bool:
        """Return whether nearly all maximisations have reached the heaviest mode."""
        total = sum(mode.hit_count for mode in self._modes)
        return self._get_heavy_modes()[0].hit_count >= self._options.unanimous_fraction * total

    def _get_heavy_modes(self, deficit: float | None = None) -> list[Mode]:
        modes = sorted(self._modes, key=lambda mode: -mode.fit.log_mass)
        deficit = deficit or self._options.max_log_deficit
        return [mode for mode in modes if mode.fit.log_mass > modes[0].fit.log_mass - deficit]

    def _draw_reference(self) -> np.ndarray:
        """Draw from the prior or, if it is improper, from a broad distribution."""
        block, count, rng = self._density.block, self._options.draw_count, self._rng
        draws = block.target.draw_prior(rng, count, block.variables, self._density.position)
        centres = rng.choice(self._starts.points, count - len(draws))
        scales = rng.choice(self._options.broad_scales, (len(centres), 1)) * (1 + np.abs(centres))
        return np.vstack([draws, centres + scales * rng.standard_normal(centres.shape)])

    def _select_reference_starts(self, count: int) -> list[Evaluations]:
        draws = self._density.evaluate(self._draw_reference(), self._deadline)
        draws = draws.take(draws.log_densities > -np.inf)
        if not len(draws.points):
            return []
        # Unread coordinates, such as the noise, would otherwise decide the ranking.
        scores, is_free = draws.log_densities, ~self._density.is_read
        for donor in draws.points[: 8 * is_free.any()]:
            points = np.where(is_free, donor, draws.points)
            scores = np.maximum(scores, self._density.compute_log_density(points, draws.outputs))
        order, top_count = (
            np.argsort(-scores),
            count - int(self._options.random_start_fraction * count),
        )
        rows = np.append(order[:top_count], self._rng.permutation(order[top_count:]))[:count]
        return [draws.take(slice(row, row + 1)) for row in rows]

    def _select_perturbed_starts(self, count: int) -> list[Evaluations]:
        """Redraw, negate or swap coordinates of the modes, and keep points beyond a valley."""
        density, rng, draws = self._density, self._rng, self._draw_reference()
        modes = np.array([mode.fit.point for mode in self._get_heavy_modes()])
        origins, size = rng.choice(modes, len(draws)), draws.shape[1]
        is_changed = np.eye(size, dtype=bool)[rng.integers(size, size=len(draws))]
        is_changed |= rng.random(draws.shape) < 0.5 / size
        candidates = [np.where(is_changed, draws, origins)]
        flips = [*(1 - 2 * np.eye(size)), -np.ones(size)]
        for transform in [*(flip.__mul__ for flip in flips), *list_label_swaps(density.block)]:
            candidates.append(transform(modes[: self._options.max_modes]))
            origins = np.vstack([origins, modes[: self._options.max_modes]])
        trials = density.evaluate(np.vstack(candidates), self._deadline)
        is_new = [self._find_nearby_mode(point) is None for point in trials.points]
        scores = np.where(is_new, trials.log_densities, -np.inf)
        rows = np.argsort(-scores)[: np.count_nonzero(scores > -np.inf)]
        middles = density.evaluate((trials.points[rows] + origins[rows]) / 2, self._deadline)
        rows = rows[middles.log_densities < scores[rows] - MIN_VALLEY_DEPTH]
        return [trials.take(slice(row, row + 1)) for row in rows[:count]]

    def _find_nearby_mode(self, point: np.ndarray) -> Mode | None:
        nearby = (m for m in self._modes if m.fit.get_squared_distance(point) < 4 + len(point))
        return max(nearby, key=lambda mode: mode.fit.log_density, default=None)

    def _find_mode(self, start: Evaluations) -> Coroutine[None]:
        options, is_abandoned = self._options, False

        def should_stop(path: list[Iterate]) -> bool:
            nonlocal is_abandoned
            last = path[-1]
            if last.log_density > self._best.log_density:
                self._best = last
            window = 3 if self.has_visible_outputs else 6
            if len(path) > window:
                gain = last.log_density - path[-window - 1].log_density
                deficit = self._best.log_density - last.log_density - len(last.point)
                is_abandoned = deficit > options.abandon_margin + options.abandon_horizon * gain
            mode = self._find_nearby_mode(last.point)
            return is_abandoned or bool(mode and last.log_density <= mode.fit.log_density)

        best = int(start.log_densities.argmax())
        fit = yield from self._local.maximise(start.take(slice(best, best + 1)), should_stop)
        mode = self._find_nearby_mode(fit.point)
        if mode is None and not is_abandoned:
            mode = yield from self._find_connected_mode(fit)
        if mode is None:
            self._modes.append(Mode(fit))
        else:
            mode.fit = max(mode.fit, fit, key=lambda iterate: iterate.log_density)
            mode.hit_count += 1

    def _find_connected_mode(self, fit: Iterate) -> Coroutine[Mode | None]:
        """Return a mode of similar height that no valley separates from `fit`, as on a ridge."""
        for mode in self._get_heavy_modes()[: self._options.max_modes]:
            low, high = sorted([fit.log_density, mode.fit.log_density])
            if high - low < self._options.max_log_deficit:
                segment = yield np.linspace(fit.point, mode.fit.point, 5)[1:-1]
                if segment.log_densities.min() > low - MIN_VALLEY_DEPTH:
                    return self._find_nearby_mode(fit.point) or mode
        return self._find_nearby_mode(fit.point)

    def _run_together(self, coroutines: Sequence[Coroutine[None]]) -> None:
        """Run `coroutines` to their ends, with one batch for the requests of all."""
        replies: dict[Coroutine[None], Evaluations | None] = dict.fromkeys(coroutines)
        while True:
            requests = {}
            for coroutine, reply in replies.items():
                with suppress(StopIteration):
                    requests[coroutine] = (
                        next(coroutine) if reply is None else coroutine.send(reply)
                    )
            if not requests:
                return
            results = self._density.evaluate(np.vstack(list(requests.values())), self._deadline)
            replies, end = {}, 0
            for coroutine, points in requests.items():
                replies[coroutine] = results.take(slice(end, end := end + len(points)))


@np.errstate(all="ignore")
def _has_visible_outputs(density: SplitDensity, start: Evaluations) -> bool:
    """Return False if the outputs are log likelihoods, in which the log density is linear."""
    factors = np.array([[1.0], [0.9], [0.8]])
    first, second, third = density.compute_log_density(
        np.repeat(start.points, 3, axis=0), factors * start.outputs - (1 - factors)
    )
    is_linear = abs(first - 2 * second + third) <= 1e-9 * (abs(first) + abs(first - second))
    return density.output_count > 1 and not (is_linear and np.isfinite(third))
