"""One chain: drawing its random inputs ahead, taking its steps, and tuning between windows.

The random inputs of a batch of steps depend only on the chain's seed and the index of the batch's
first step. They are therefore the same however the run is divided: into single steps, by the clock,
or by a save.
"""

import copy
import time
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from custom_steps.adaptation.base import Parameters
from custom_steps.adaptation.window import MAX_WINDOWS, Steps, Window, get_window_length
from custom_steps.deadline import Deadline
from custom_steps.kernels.kernel import Kernel
from custom_steps.runtime.loop import STATISTICS, Loop, Trace
from custom_steps.runtime.state import State
from custom_steps.spaces.space import Workspace

TUNING_SHARE = 0.5  # The part of `max_seconds` that warmup may take.
# Round lengths leave few random inputs unused. In a shorter batch, Python's overhead dominates.
_BATCH_LENGTHS = (2500, 1000, 500, 250, 100, 50)
_CACHED_BATCH_ELEMENTS, _MAX_BATCH_ELEMENTS = 2**19, 2**21  # The first fits in the outer cache.
_POLLING_SECONDS = 0.02  # The interval at which `run_window` checks its deadline and Ctrl-C.


class StepBatch(NamedTuple):
    """The steps whose random inputs have been drawn, from the index `first` on."""

    first: int
    random_inputs: np.ndarray
    trace: Trace


@dataclass
class ChainState:
    """A chain's complete state, as plain data that can be sent to another process."""

    seed: np.ndarray
    state: State
    parameters: Parameters
    rng: np.random.Generator
    """For the kernels that draw during their transitions."""
    tune: int | None
    """The number of tuning steps: None until the adaptation has settled."""
    steps: int = 0
    window_count: int = 0
    adapts: bool = True
    """False if its tuning steps are only a burn-in."""
    memories: list[np.ndarray] = field(default_factory=list)
    batch: StepBatch | None = field(default=None, repr=False)

    @property
    def tuning(self) -> bool:
        return self.tune is None or self.steps < self.tune

    def fork(self) -> ChainState:
        """Return a copy that can advance without changing this one.

        The two share the batch, whose rows come out the same whichever of them fills them.
        """
        state, rng, memories = copy.deepcopy((self.state, self.rng, self.memories))
        return replace(self, state=state, rng=rng, memories=memories)

    def rewind(self, steps: int, position: np.ndarray, log_density: float) -> ChainState:
        """Return the chain at an earlier draw, made `steps` steps after tuning."""
        state, steps = State.from_position(position, log_density), (self.tune or 0) + steps
        return replace(self, state=state, steps=steps, memories=[], batch=None)


class Chain:
    """Advances a `ChainState` by a kernel, in place."""

    def __init__(self, kernel: Kernel, saved: ChainState) -> None:
        self.kernel, self.saved, self.target = kernel, saved, kernel.space.block.target
        self.is_settled = False
        """Whether the last tuning window showed that more tuning would gain little."""
        self._loop: Loop | None = None

    def move_to(self, position: np.ndarray, log_density: float) -> None:
        """Set the position, as another step method may have changed it."""
        self.saved.state.position[:], self.saved.state.log_density[0] = position, log_density

    def restart_at(self, position: np.ndarray, log_density: float) -> None:
        """Set the position, and reset what the kernel has learned since its parameters were set."""
        self.move_to(position, log_density)
        for memory in self.saved.memories:
            memory[:] = np.nan

    def follow_data(self) -> None:
        """Discard whatever was computed from the earlier data, but keep the tuned parameters."""
        saved = self.saved
        self._loop, saved.memories = None, []
        if saved.batch is not None and any(kernel.reads_data for kernel in self.kernel.iter_tree()):
            random_inputs = self._draw_random_inputs(saved.batch.first)
            saved.batch = saved.batch._replace(random_inputs=random_inputs)

    def advance(self, max_steps: int) -> tuple[StepBatch, int]:
        """Take up to `max_steps` steps, all in one batch. Return it, and the first step's row.

        After an exception, the steps before it have been counted and are in the trace.
        """
        saved, was_tuning = self.saved, self.saved.tuning
        batch, start = self._run_steps(max_steps)
        if saved.batch is None and was_tuning and saved.adapts:
            self._adapt(batch)
            if self.is_settled:
                saved.tune = saved.steps
            if not saved.tuning:
                self._set_parameters(self.kernel.adaptation.finalize(saved.parameters))
        return batch, start

    def run_window(self, deadline: Deadline) -> Window | None:
        """Run one tuning window and adapt to it, without ending the tuning.

        Return None if the `deadline` expires first.
        """
        max_steps = 2
        while not deadline.expired:
            start_time = time.perf_counter()
            batch, _ = self._run_steps(max_steps)
            if self.saved.batch is None:
                return self._adapt(batch)
            step_seconds = (time.perf_counter() - start_time) / max_steps
            max_steps = max(2, int(_POLLING_SECONDS / step_seconds))
        return None

    def stop_tuning(self) -> None:
        """Fix the kernel with its current parameters."""
        if self.saved.tuning:
            self.saved.tune, self.saved.batch = self.saved.steps, None
            self._set_parameters(self.kernel.adaptation.finalize(self.saved.parameters))

    def _run_steps(self, max_steps: int) -> tuple[StepBatch, int]:
        saved = self.saved
        batch = saved.batch or self._create_batch()
        loop = self._loop = self._loop or self._bind()
        start = saved.steps - batch.first
        stop = min(start + max_steps, len(batch.random_inputs))
        if max_steps > 1:
            rows = np.arange(start, stop)
            self.kernel.precompute(Steps(batch.random_inputs, batch.trace.info, rows))
        try:
            loop.run(batch.random_inputs, batch.trace, start, stop)
        except Exception as error:
            self.target.annotate_error(error, saved.state.candidate[0])
            saved.steps = batch.first + loop.row
            raise
        saved.steps += stop - start
        if stop == len(batch.random_inputs):
            saved.batch = None
        return batch, start

    def _bind(self) -> Loop:
        saved = self.saved
        workspace = Workspace(saved.state, saved.rng, saved.memories)
        return Loop(self.kernel.bind(saved.parameters, workspace), saved.state)

    def _set_parameters(self, parameters: Parameters) -> None:
        self.saved.parameters, self.saved.memories, self._loop = parameters, [], None

    def _create_batch(self) -> StepBatch:
        saved = self.saved
        # A resumed chain may be in the middle of a batch.
        row = 0 if saved.tuning else (saved.steps - (saved.tune or 0)) % self._get_batch_length(0)
        random_inputs = self._draw_random_inputs(saved.steps - row)
        widths = self.target.size, len(STATISTICS), self.kernel.info_width
        trace = Trace(*(np.zeros((len(random_inputs), width)) for width in widths))
        saved.batch = StepBatch(saved.steps - row, random_inputs, trace)
        return saved.batch

    def _get_batch_length(self, first: int) -> int:
        saved, size = self.saved, self.target.size
        if saved.tuning:
            requested = self.kernel.adaptation.get_first_window_length(saved.parameters)
            return get_window_length(requested, saved.window_count, size, saved.tune, first)
        width = size + self.kernel.random_input_width
        shortest = min(_BATCH_LENGTHS[-1], 1 + _MAX_BATCH_ELEMENTS // width)
        return next((n for n in _BATCH_LENGTHS if n * width <= _CACHED_BATCH_ELEMENTS), shortest)

    def _draw_random_inputs(self, first: int) -> np.ndarray:
        rng = np.random.Generator(np.random.SFC64([*self.saved.seed.tolist(), int(first)]))
        random_inputs = np.zeros((self._get_batch_length(first), self.kernel.random_input_width))
        self.kernel.draw_random_inputs(self.saved.parameters, rng, random_inputs)
        return random_inputs

    def _adapt(self, batch: StepBatch) -> Window:
        saved, adaptation = self.saved, self.kernel.adaptation
        steps = Steps(batch.random_inputs, batch.trace.info, np.arange(len(batch.random_inputs)))
        window = Window(saved.window_count, batch.trace.positions, steps)
        saved.window_count += 1
        self.is_settled = saved.tune is None and (
            saved.window_count >= MAX_WINDOWS or adaptation.is_settled(saved.parameters, window)
        )
        self._set_parameters(adaptation.update(saved.parameters, window))
        return window
