"""Pilot chains: from independent starts into their basins, and on under the selected kernel."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from custom_steps.adaptation.context import WarmupContext
from custom_steps.analysis.partition import Partition
from custom_steps.analysis.structure import ModelStructure
from custom_steps.chain import Chain, ChainState
from custom_steps.exploration.options import ExplorationOptions
from custom_steps.exploration.region import Region
from custom_steps.exploration.starts import draw_dispersed_starts
from custom_steps.exploration.sweeps import ComponentwiseSweeps
from custom_steps.runtime.loop import STATISTICS
from custom_steps.runtime.state import State
from custom_steps.spaces.space import Space

MIN_SWEEP_COUNT = 6  # Fewer leave the scales untuned.
SWEEPS_PER_ROUND = 2
MIN_LOCAL_SPREAD = 1e-6


class Draws(NamedTuple):
    """Consecutive points of a chain, and their log densities."""

    points: np.ndarray
    log_densities: np.ndarray

    def take(self, rows: np.ndarray | slice) -> Draws:
        return Draws(self.points[rows], self.log_densities[rows])

    @classmethod
    def concatenate(cls, parts: Sequence[Draws]) -> Draws:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class Pilots:
    """The pilots of one warmup. Creating them runs their sweeps, before anything is shared."""

    def __init__(
        self,
        structure: ModelStructure,
        partition: Partition,
        options: ExplorationOptions,
        context: WarmupContext,
    ) -> None:
        self.target, self.options, self.context = structure.target, options, context
        self.rng = context.rngs[0]
        self.evaluation_seconds = structure.cost.estimate_seconds()
        self._partition = partition._replace(shared=partition.shared[: options.max_swept_size])
        self.is_complete = True
        """False once the deadline has cut a phase short."""
        context.report_phase("Running pilot chains")
        count = round(options.pilot_count * np.sqrt(context.searcher.effort))
        starts = draw_dispersed_starts(self.target, context.positions[0], count, self.rng)
        starts = np.vstack([starts, context.positions])
        lower, upper = np.quantile(starts, [0.1, 0.9], axis=0)
        spreads = np.maximum(upper - lower, 1)
        sweeps = ComponentwiseSweeps(self.target, self._partition, starts, spreads, is_global=True)
        sweep_count = self._get_affordable_count(sweeps, options.sweep_count)
        # An indicator would switch off at once the effects that have yet to be fitted.
        held_count = 0 if self.target.discrete.all() else sweep_count // 3
        for index in range(sweep_count if sweep_count >= MIN_SWEEP_COUNT else 0):
            if self.is_out_of_time():
                break
            sweeps.sweep(self.rng, holds_shared_discrete=index < held_count)
        log_densities = self.target.evaluate_or_neg_inf(sweeps.points)
        order = np.argsort(-log_densities)
        self.points = sweeps.points[order[np.isfinite(log_densities[order])]]
        """Where the pilots are, the highest first."""

    def is_out_of_time(self) -> bool:
        self.is_complete &= not self.context.deadline.expired
        return not self.is_complete

    def move_to_conditional(self, space: Space) -> None:
        """Skip the transient of latent variables that have one mode given those of `space`."""
        pairs = zip(space.get_coordinates(self.points), self.points, strict=True)
        moved = np.array([space.complete_position(*pair, self.rng) for pair in pairs])
        is_valid = np.isfinite(self.target.evaluate_or_neg_inf(moved))
        self.points[is_valid] = moved[is_valid]

    def trace_reference(self, tuner: Chain) -> Draws:
        """Adopt the kernel that `tuner` has tuned, and return draws from where that chain is."""
        position, options = tuner.saved.state.position, self.options
        seed, state = self.rng.integers(2**32, size=4), State.from_position(position, np.nan)
        self._chain = Chain(
            tuner.kernel, ChainState(seed, state, tuner.saved.parameters, self.rng, 0)
        )
        batch_count = options.reference_step_count // options.batch_length
        stride = 1 + options.reference_step_count * len(position) // options.max_trace_elements
        batches = [self.run_kernel(position, options.batch_length)]
        while len(batches) < batch_count and not self.is_out_of_time():
            batch = self.run_kernel(self._chain.saved.state.position, options.batch_length)
            batches.append(batch.take(np.arange(0, options.batch_length, stride)))
        return Draws.concatenate(batches[len(batches) // 10 :])

    def run_kernel(self, point: np.ndarray, step_count: int) -> Draws:
        """Take `step_count` steps from `point`."""
        chain, parts = self._chain, []
        if not np.array_equal(point, chain.saved.state.position) or not chain.saved.steps:
            chain.restart_at(point, self.target.log_density(point[None])[0])
        while step_count:
            first_step = chain.saved.steps
            batch, start = chain.advance(step_count)
            rows = slice(start, start + chain.saved.steps - first_step)
            statistics = batch.trace.statistics[rows]
            parts.append(Draws(batch.trace.positions[rows], statistics[:, STATISTICS.index("lp")]))
            step_count -= len(statistics)
        return Draws.concatenate(parts)

    def try_batch(self, point: np.ndarray) -> Draws | None:
        """Run a batch from a point that no chain need ever visit; return None if that raises."""
        try:
            return self.run_kernel(point, self.options.batch_length)
        except Exception as error:
            # Out there a density may be +inf, a matrix singular, or the user's own code may fail.
            if not (self.target.calls_python or isinstance(error, ValueError | IndexError)):
                raise
        # The same random inputs would raise again, whichever pilot ran next.
        saved = self._chain.saved
        saved.steps, saved.batch = saved.steps + self.options.batch_length, None
        self._chain.restart_at(point, self.target.log_density(point[None])[0])
        return None

    def find_unabsorbed(self, points: np.ndarray, reference: Draws) -> dict[int, np.ndarray]:
        """Return by index the last point of each pilot that the kernel keeps from `reference`."""
        region, lowest = Region(reference.points), reference.log_densities.min()
        lowest -= np.ptp(reference.log_densities)
        unabsorbed = {}
        for index, point in enumerate(points):
            overlaps = np.zeros(self.target.size + 1, bool)
            for _ in range(self.options.max_batch_count):
                if self.is_out_of_time():
                    break
                if (batch := self.try_batch(point)) is None:
                    continue
                point = batch.points[-1]
                if batch.log_densities[len(batch.points) // 2] > lowest:
                    overlaps |= region.find_overlaps(batch.points)
                if overlaps.all():
                    break
            else:
                unabsorbed[index] = point
        return unabsorbed

    def sample_locally(self, points: np.ndarray, reference: Draws, round_count: int) -> list[Draws]:
        """Return a trace from each point, less its burn-in.

        Sweeps alternate with the kernel, which was tuned elsewhere and may not move here.
        """
        spreads = reference.points.std(axis=0) + MIN_LOCAL_SPREAD
        sweeps = ComponentwiseSweeps(self.target, self._partition, points, spreads, is_global=False)
        sweep_count = max(1, self._get_affordable_count(sweeps, SWEEPS_PER_ROUND))
        round_elements = points.size * (self.options.batch_length + sweep_count)
        stride = 1 + round_count * round_elements // self.options.max_trace_elements
        traces: list[list[Draws]] = [[] for _ in points]
        for round_index in range(round_count):
            if round_index and self.is_out_of_time():
                break
            is_kept = round_index % stride == 0
            for _ in range(sweep_count):
                sweeps.sweep(self.rng)
                current = Draws(sweeps.points.copy(), sweeps.log_densities.copy())
                for row, trace in enumerate(traces if is_kept else ()):
                    trace.append(current.take(slice(row, row + 1)))
            for row, trace in enumerate(traces):
                if (batch := self.try_batch(sweeps.points[row])) is not None:
                    sweeps.points[row] = batch.points[-1]
                    sweeps.log_densities[row] = batch.log_densities[-1]
                    trace += [batch] if is_kept else []
        return [Draws.concatenate(trace[len(trace) // 4 :]) for trace in traces]

    def _get_affordable_count(self, sweeps: ComponentwiseSweeps, requested: int) -> int:
        evaluations, seconds = sweeps.estimate_sweep_cost(self.evaluation_seconds)
        searcher, options = self.context.searcher, self.options
        by_run = options.run_fraction * searcher.evaluations / evaluations
        return min(requested, int(searcher.effort * max(by_run, options.min_seconds / seconds)))
