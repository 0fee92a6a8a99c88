"""Independence Metropolis-Hastings with candidates that a surrogate has screened."""

from dataclasses import replace
from typing import Any

import numpy as np

from custom_steps.adaptation.base import Adaptation
from custom_steps.adaptation.context import WarmupContext
from custom_steps.internals.routines import BoundFunction, Routine
from custom_steps.kernels.general import General
from custom_steps.spaces.space import Workspace
from custom_steps.spaces.unconstrained import Unconstrained
from custom_steps.surrogates.screened_proposal import (
    ScreenedProposal,
    ScreeningOptions,
    SurrogateFit,
)
from custom_steps.surrogates.split_density import SimulatorGraph, SplitDensity
from custom_steps.surrogates.training import Trainer, create_untrained_fit
from custom_steps.target.block import Block

_MAX_ANCHORS = 100  # They are evaluated again whenever another variable or the data change.
_SCREENING = ScreeningOptions(max_trials=20)


class SurrogateTraining(Adaptation):
    """Trains the surrogate before the first step, and moves the chains into its mass."""

    def __init__(self, block: Block) -> None:
        self._block = block

    def init(self, context: WarmupContext) -> SurrogateFit:
        if not context.tunes:
            return create_untrained_fit(context.positions[0, self._block.columns], context.rngs[0])
        trainer = Trainer(SplitDensity.from_block(self._block, context.positions[0]), context)
        fit = trainer.train()
        starts = trainer.draw_starts(len(context.positions)).points
        is_free = ~context.pinned
        context.positions[is_free] = self._block.embed(starts[is_free], context.positions[0])
        return fit


class SurrogateKernel(General):
    """Screens its candidates for the current data and the current values of other variables.

    `sample` runs it without the compiled loop if it covers the model, to make its calls in batches.
    """

    name = "surrogate"
    handles_funnels = True  # Training fails on a funnel.

    def __init__(self, block: Block) -> None:
        super().__init__(Unconstrained(block))
        SimulatorGraph.from_target(block.target)
        self.adaptation, self.calls_python = SurrogateTraining(block), True

    def bind(self, parameters: SurrogateFit, workspace: Workspace) -> BoundFunction:
        block, rng = self.space.block, workspace.rng
        fit = replace(parameters, anchors=parameters.anchors[:_MAX_ANCHORS])
        is_other = np.isin(np.arange(block.target.size), block.columns, invert=True)
        proposals: dict[bytes, ScreenedProposal] = {}

        def get_proposal(vector: np.ndarray) -> ScreenedProposal:
            position = vector[2 * block.size : -1].copy()
            if (key := position[is_other].tobytes()) not in proposals:
                proposals.clear()
                proposals[key] = ScreenedProposal(
                    fit, SplitDensity.from_block(block, position), _SCREENING
                )
            return proposals[key]

        def draw_candidate(vector: np.ndarray) -> np.ndarray:
            return get_proposal(vector).draw(rng, 1)[0][0]

        def evaluate_proposal(vector: np.ndarray) -> np.ndarray:
            return get_proposal(vector).log_density(vector[None, : block.size])

        routines = Routine.from_python(draw_candidate), Routine.from_python(evaluate_proposal)
        return self.bind_routines(routines, workspace)

    def restore(self, saved: Any) -> SurrogateFit:
        return SurrogateFit.from_arrays(*saved)
