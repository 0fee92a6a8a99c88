"""Cycles of kernels that share a conditional approximation of the latent variables."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from custom_steps.adaptation.base import Adaptation, Parameters
from custom_steps.adaptation.context import WarmupContext
from custom_steps.adaptation.coupled_fit import CoupledFitAdaptation
from custom_steps.adaptation.group_fit import GroupFitAdaptation
from custom_steps.adaptation.joint import CompositeParameters
from custom_steps.adaptation.window import Steps, Window
from custom_steps.conditionals.coupled.gaussian import Expansion
from custom_steps.conditionals.grouped.binding import GroupBinding, GroupParameters
from custom_steps.conditionals.grouped.conditional import GroupConditional
from custom_steps.internals import Vector, call_bound, jit_internal, unpack_record
from custom_steps.internals.routines import BoundFunction
from custom_steps.kernels.compose import Cycle
from custom_steps.kernels.group_jumps import GroupJumps
from custom_steps.kernels.kernel import Kernel
from custom_steps.spaces.group_marginal import GroupMarginalSpace
from custom_steps.spaces.space import Workspace
from custom_steps.spaces.whitened import WhitenedSpace

CONDITIONAL_COST_FACTOR = 1.5  # Each move also updates the conditional and its whitening.


class ConditionalParameters(NamedTuple):
    """The parameters of the conditional, and those of the kernels that use it."""

    conditional: Parameters
    cycle: CompositeParameters


class ConditionalCycle(Kernel):
    """Owns a conditional and its adaptation, and hands the conditional to `kernels`."""

    def __init__(self, kernels: Sequence[Kernel], adaptation: Adaptation) -> None:
        self._cycle = cycle = Cycle(kernels)
        super().__init__(cycle.space)
        self.children = [cycle]
        self.random_input_width, self.info_width = cycle.random_input_width, cycle.info_width
        self.adaptation = _ConditionalAdaptation(adaptation, cycle.adaptation)

    @abstractmethod
    def restore_conditional(self, saved: Any) -> Parameters:
        """Rebuild the conditional's parameters from nested lists of arrays."""

    def draw_random_inputs(
        self, parameters: ConditionalParameters, rng: np.random.Generator, out: np.ndarray
    ) -> None:
        self._cycle.draw_random_inputs(parameters.cycle, rng, out)

    def precompute(self, steps: Steps) -> None:
        self._cycle.precompute(steps)

    def estimate_cost(self, parameters: ConditionalParameters) -> float:
        return CONDITIONAL_COST_FACTOR * self._cycle.estimate_cost(parameters.cycle)

    def iter_active(self, parameters: ConditionalParameters) -> Iterator[Kernel]:
        return self._cycle.iter_active(parameters.cycle)

    def restore(self, saved: Any) -> ConditionalParameters:
        return ConditionalParameters(
            self.restore_conditional(saved[0]), self._cycle.restore(saved[1])
        )


class CoupledEffectsCycle(ConditionalCycle):
    """Kernels on the whitened latent variables of `space`, and on their hyperparameters."""

    def __init__(self, kernels: Sequence[Kernel], space: WhitenedSpace) -> None:
        super().__init__(kernels, CoupledFitAdaptation(space))
        self._whitened_space = space

    def restore_conditional(self, saved: Any) -> Expansion:
        return Expansion.from_saved(saved)

    def bind(self, parameters: ConditionalParameters, workspace: Workspace) -> BoundFunction:
        workspace.add_binding(self._whitened_space, parameters.conditional)
        return self._cycle.bind(parameters.cycle, workspace)


class GroupEffectsCycle(ConditionalCycle):
    """Kernels on group effects and the variables above them, which keep one cache up to date."""

    def __init__(
        self,
        kernels: Sequence[Kernel],
        conditional: GroupConditional,
        shared_space: GroupMarginalSpace | None,
        movable_columns: np.ndarray,
    ) -> None:
        super().__init__(kernels, GroupFitAdaptation(conditional, shared_space, movable_columns))
        self._conditional = conditional

    def restore_conditional(self, saved: Any) -> GroupParameters:
        return GroupParameters.from_saved(saved)

    def iter_active(self, parameters: ConditionalParameters) -> Iterator[Kernel]:
        for kernel in super().iter_active(parameters):
            if parameters.conditional.components or not isinstance(kernel, GroupJumps):
                yield kernel

    def bind(self, parameters: ConditionalParameters, workspace: Workspace) -> BoundFunction:
        binding = GroupBinding(self._conditional, parameters.conditional, workspace.state)
        workspace.add_binding(self._conditional, binding)
        cycle = self._cycle.bind(parameters.cycle, workspace)
        return BoundFunction(_refresh_and_apply, _GroupCycleRecord(binding.cache, cycle))


class _GroupCycleRecord(NamedTuple):
    refresh_cache: BoundFunction
    cycle: BoundFunction


@jit_internal(borrows=True)
def _refresh_and_apply(handle: int, random_inputs: Vector, info: Vector) -> float:
    refresh_cache, cycle = unpack_record(_GroupCycleRecord, handle)
    call_bound(refresh_cache, ())  # Kernels outside this cycle may have moved the chain.
    return call_bound(cycle, (random_inputs, info))


class _ConditionalAdaptation(Adaptation):
    """Adapts the conditional first, since its search places the chains for the kernels."""

    learns = shared = True

    def __init__(self, conditional: Adaptation, cycle: Adaptation) -> None:
        self._conditional, self._cycle = conditional, cycle
        self.max_tuning_steps = max(conditional.max_tuning_steps, cycle.max_tuning_steps)

    def init(self, context: WarmupContext) -> ConditionalParameters:
        return ConditionalParameters(self._conditional.init(context), self._cycle.init(context))

    def reuse(
        self, context: WarmupContext, previous: ConditionalParameters
    ) -> ConditionalParameters:
        conditional = self._conditional.init(context)  # It is a function of the data.
        return ConditionalParameters(conditional, self._cycle.reuse(context, previous.cycle))

    def update(self, parameters: ConditionalParameters, window: Window) -> ConditionalParameters:
        return ConditionalParameters(
            self._conditional.update(parameters.conditional, window),
            self._cycle.update(parameters.cycle, window),
        )

    def is_settled(self, parameters: ConditionalParameters, window: Window) -> bool:
        return self._cycle.is_settled(parameters.cycle, window)

    def finalize(self, parameters: ConditionalParameters) -> ConditionalParameters:
        return parameters._replace(cycle=self._cycle.finalize(parameters.cycle))

    def refit(
        self, parameters: ConditionalParameters, positions: np.ndarray
    ) -> ConditionalParameters:
        return parameters._replace(cycle=self._cycle.refit(parameters.cycle, positions))

    def get_first_window_length(self, parameters: ConditionalParameters) -> int:
        return max(
            self._conditional.get_first_window_length(parameters.conditional),
            self._cycle.get_first_window_length(parameters.cycle),
        )
