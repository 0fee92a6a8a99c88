"""A run: chains advanced segment by segment on an executor, and their stored draws."""

import copy
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from queue import SimpleQueue

import numpy as np
import xarray as xr
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as ProgressBar

from custom_steps.adaptation.context import PhaseCallback, ignore_phase
from custom_steps.chain import TUNING_SHARE, Chain
from custom_steps.clock import get_time
from custom_steps.deadline import Deadline
from custom_steps.driver.executors import create_local_executor
from custom_steps.driver.segments import Job, Segment, run_segment
from custom_steps.kernels.hamiltonian import HamiltonianKernel
from custom_steps.kernels.kernel import Kernel
from custom_steps.runtime.loop import STATISTICS
from custom_steps.surrogates.evaluator import Evaluator
from custom_steps.target import Variable
from custom_steps.warmup import Warmup

# Ctrl-C waits for the running segment. A remote segment is longer, as it also transfers the model.
_LOCAL_SEGMENT_SECONDS, _REMOTE_SEGMENT_SECONDS = 0.25, 1.0
_MIN_SEGMENTS_PER_CHAIN = 10
"""Under `max_seconds`, so that the chains have similar lengths at the timeout."""
_CHECK_TIME_FRACTION = 0.1  # Of `max_seconds`, in addition to it.
_MAX_RESTART_FRACTION = 0.3  # Of `max_seconds`. A later restart would not finish.
_MAX_FULL_ELEMENTS = 2**22
_MIN_STUCK_DRAWS = 50


class Run:
    """The chains of one call, and their draws so far."""

    max_growth = 4.0
    """The largest factor by which one round lengthens the chains, since a low ESS is noisy."""

    def __init__(
        self,
        job: Job,
        warmup: Warmup,
        thin: int,
        columns: np.ndarray,
        start_time: float,
        max_seconds: float | None = None,
    ) -> None:
        self.job, self.thin = job, thin
        self.columns = columns
        """The columns of the flat vector that `points` stores."""
        self._max_seconds = max_seconds or np.inf
        self.max_full_rows = 1 + _MAX_FULL_ELEMENTS // job.sampler.target.size
        self.start_time = start_time
        """The `clock.get_time` value at which warmup started."""
        self.chain_labels = np.arange(len(warmup.chains))
        self.previous_rows = np.empty((0, job.sampler.target.size))
        """A subset of the positions of the result that this run resumes."""
        self.sticking_points = np.empty((0, job.sampler.target.size))
        """Where chains were stuck in any round: possibly modes, which a restart must not lose."""
        self.restart(warmup)

    def restart(self, warmup: Warmup) -> None:
        """Discard any draws, and go on with the chains of `warmup`."""
        self.chains, self.plan, self.mode_check = chains, _, _ = warmup
        self.points = np.empty((len(chains), 0, len(self.columns)))
        self.statistics = np.empty((len(chains), 0, len(STATISTICS)))
        self.draw_counts = [0] * len(chains)
        self.log_weights: list[list[np.ndarray]] = [[] for _ in chains]
        self.nan_densities = 0
        self.steps_per_ess: float | None = None
        """As last measured, in this run or in the one that it was warm-started from."""
        self._previous_steps = [
            0 if chain.tuning else chain.steps - (chain.tune or 0) for chain in chains
        ]

    def record_sticking_points(self) -> None:
        """Add each chain's draw at which a continuous coordinate was constant longest, if long."""
        target = self.job.sampler.target
        if len(self.columns) < target.size:
            return
        columns = [v.columns.start for v in target.variables if v.size and not v.discrete]
        draw_indices = np.arange(1, self.points.shape[1])[:, None]
        for points in self.points:
            has_moved = np.diff(points[:, columns], axis=0) != 0
            lengths = draw_indices - np.maximum.accumulate(has_moved * draw_indices, axis=0)
            if lengths.max(initial=0) >= _MIN_STUCK_DRAWS:
                point = points[1 + lengths.max(axis=1).argmax()]
                self.sticking_points = np.vstack([self.sticking_points, point])

    def suspend(self) -> Run:
        """Return a copy that keeps the chains and their draws through a `restart`."""
        return copy.copy(self)

    def restore(self, suspended: Run) -> None:
        """Discard any draws, and go on with the chains and draws of `suspended`."""
        vars(self).update(vars(suspended))

    def extend(self, draws: int, executor: Executor, bar: ProgressBar | None, local: bool) -> None:
        """Advance every chain to `draws` draws, or until the timeout.

        After an exception, the draws so far remain stored.
        """
        self.allocate_draws(draws)
        finished: SimpleQueue[tuple[int, Future[Segment]]] = SimpleQueue()
        running: dict[int, Future[Segment]] = {}

        def submit_segment(index: int) -> None:
            steps = self._previous_steps[index] + draws * self.thin
            seconds = self.get_segment_seconds(local)
            if self.elapsed_fraction > TUNING_SHARE:
                Chain(self.job.sampler.kernel, self.chains[index]).stop_tuning()
            running[index] = executor.submit(
                run_segment, self.job, self.chains[index], steps, self.thin, self.columns, seconds
            )
            running[index].add_done_callback(lambda future: finished.put((index, future)))

        try:
            for index in range(len(self.chains)):
                submit_segment(index)
            while running:
                index, future = finished.get()
                del running[index]
                self._store_segment(index, future.result())
                if self.draw_counts[index] < (1 if self.timed_out else draws):
                    submit_segment(index)
                if bar is not None:
                    phase = "Tuning" if any(chain.tuning for chain in self.chains) else "Sampling"
                    total = draws * len(self.chains)
                    bar.update(
                        bar.task_ids[0],
                        description=phase,
                        completed=sum(self.draw_counts),
                        total=total,
                    )
        finally:
            for future in running.values():
                future.cancel()
        if min(self.draw_counts) < draws:
            self.truncate_chains()

    def create_executor(
        self, executor: Executor | None, worker_count: int
    ) -> AbstractContextManager[Executor]:
        """Return a context with the executor of the segments: `executor`, if the user gave one."""
        if executor:
            return nullcontext(executor)
        positions = np.array([chain.state.position for chain in self.chains])
        return create_local_executor(self.job, worker_count, positions)

    def allocate_draws(self, draws: int) -> None:
        """Grow the stored arrays to `draws` draws for each chain."""
        self.points = _grow_draw_axis(self.points, draws)
        self.statistics = _grow_draw_axis(self.statistics, draws)

    def get_segment_seconds(self, local: bool) -> float:
        """Return the duration of the next segment."""
        seconds = _LOCAL_SEGMENT_SECONDS if local else _REMOTE_SEGMENT_SECONDS
        return min(seconds, self._max_seconds / _MIN_SEGMENTS_PER_CHAIN / len(self.chains))

    def annotate_statistics(self, statistics: xr.Dataset) -> None:
        """Add to the result's `sample_stats` whatever a subclass has recorded."""

    @property
    def deadline(self) -> Deadline:
        """When sampling must end."""
        return Deadline(self.start_time + self._max_seconds)

    @property
    def elapsed_fraction(self) -> float:
        """The fraction of `max_seconds` that has passed."""
        return (get_time() - self.start_time) / self._max_seconds

    @property
    def can_restart(self) -> bool:
        """Whether enough of `max_seconds` is left to discard the draws."""
        return self.elapsed_fraction <= _MAX_RESTART_FRACTION

    @property
    def check_deadline(self) -> Deadline:
        """When the checks of the draws must end."""
        return Deadline(self.start_time + (1 + _CHECK_TIME_FRACTION) * self._max_seconds)

    @property
    def timed_out(self) -> bool:
        return self.elapsed_fraction >= 1

    def get_seed(self, row: int) -> np.random.SeedSequence:
        """Return the seed of the random Deterministics at a row of the concatenated chains.

        It depends only on the chain and the step, so a resumed run equals an uninterrupted one.
        """
        index, draw = divmod(row, self.points.shape[1])
        step = self._previous_steps[index] + (draw + 1) * self.thin
        return np.random.SeedSequence(self.chains[index].seed.tolist(), spawn_key=(0, step))

    def get_stored_draws(self, variable: Variable) -> np.ndarray:
        """Return the draws of the stored columns of `variable`."""
        first, last = np.searchsorted(self.columns, [variable.columns.start, variable.columns.stop])
        return self.points[..., first:last]

    def is_fully_stored(self, variable: Variable) -> bool:
        """Return whether every column of `variable` is stored."""
        return (
            self.get_stored_draws(variable).shape[-1]
            == variable.columns.stop - variable.columns.start
        )

    def get_full_draws(self) -> tuple[np.ndarray, np.ndarray]:
        """Return full positions and their log densities, by chain and draw.

        If some columns are not stored, return a subset of the draws, with those columns filled
        from each chain's last position.
        """
        log_densities = self.statistics[..., STATISTICS.index("lp")]
        if len(self.columns) == self.job.sampler.target.size:
            return self.points, log_densities
        subset = np.s_[:, :: 1 + log_densities.size // self.max_full_rows]
        last_positions = np.array([chain.state.position for chain in self.chains])
        full_points = np.repeat(last_positions[:, None], log_densities[subset].shape[1], axis=1)
        full_points[..., self.columns] = self.points[subset]
        return full_points, log_densities[subset]

    def get_all_rows(self) -> np.ndarray:
        """Return rows of positions that represent the whole result, previous draws included."""
        rows = self.get_full_draws()[0].reshape(-1, self.job.sampler.target.size)
        return np.vstack([self.previous_rows, rows]) if len(self.previous_rows) else rows

    def _store_segment(self, index: int, segment: Segment) -> None:
        for points, statistics in zip(segment.points, segment.statistics, strict=True):
            rows = slice(self.draw_counts[index], self.draw_counts[index] + len(points))
            self.points[index, rows], self.statistics[index, rows] = points, statistics
            self.draw_counts[index] = rows.stop
        self.chains[index] = segment.chain
        self.log_weights[index] += segment.log_weights
        self.nan_densities += segment.nan_densities
        if segment.error is not None:
            raise segment.error

    def get_active_kernels(self) -> list[Kernel]:
        """Return the kernels that any chain uses."""
        iter_active = self.job.sampler.kernel.iter_active
        return list(
            dict.fromkeys(k for chain in self.chains for k in iter_active(chain.parameters))
        )

    def get_hmc_kernels(self) -> list[HamiltonianKernel]:
        """Return the active kernels that integrate trajectories."""
        return [k for k in self.get_active_kernels() if isinstance(k, HamiltonianKernel)]

    def truncate_chains(self) -> None:
        """Keep the subset of chains and the common length that maximise the number of draws."""
        length = max(
            self.draw_counts, key=lambda n: n * sum(other >= n for other in self.draw_counts)
        )
        retained = [index for index, count in enumerate(self.draw_counts) if count >= length]
        self.points, self.statistics = (
            self.points[retained, :length],
            self.statistics[retained, :length],
        )
        self.chain_labels, self.draw_counts = self.chain_labels[retained], [length] * len(retained)
        self._previous_steps = [self._previous_steps[index] for index in retained]
        if len(self.columns) < self.job.sampler.target.size:  # The position is unknown.
            self.chains = [self.chains[index] for index in retained if length]
            return
        self.chains = [
            self.chains[index].rewind(
                self._previous_steps[new_index] + length * self.thin,
                self.points[new_index, -1],
                self.statistics[new_index, -1, STATISTICS.index("lp")],
            )
            for new_index, index in enumerate(retained if length else [])
        ]


def _grow_draw_axis(array: np.ndarray, draws: int) -> np.ndarray:
    grown = np.empty((len(array), draws, array.shape[2]))
    grown[:, : array.shape[1]] = array
    return grown


def create_progress_bar(phase: str = "Tuning") -> ProgressBar:
    """Create a progress bar on standard error that shows the draw count and the ESS."""
    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[ess]}"),
        TextColumn("{task.fields[calls]}"),
    )
    bar = ProgressBar(*columns, console=Console(stderr=True), redirect_stdout=False)
    bar.add_task(phase, total=None, ess="", calls="")
    return bar


def show_call_count(bar: ProgressBar, evaluator: Evaluator | None) -> None:
    """Keep the number of simulator calls in `bar` current."""
    if evaluator is not None:
        evaluator.on_progress = lambda count: bar.update(bar.task_ids[0], calls=f"{count:,} calls")
        evaluator.on_progress(evaluator.count)


@contextmanager
def show_phases(enabled: bool, evaluator: Evaluator | None = None) -> Iterator[PhaseCallback]:
    """Provide a callback that names the current phase in a progress bar, which is erased on exit.

    Its thread ends before the chains' processes are forked.
    """
    if not enabled:
        yield ignore_phase
        return
    bar = create_progress_bar("Compiling")
    bar.live.transient = True
    show_call_count(bar, evaluator)
    with bar:
        yield lambda name: bar.update(bar.task_ids[0], description=name, refresh=True)
