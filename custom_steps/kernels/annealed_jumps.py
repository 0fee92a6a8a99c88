"""Jumps between separated modes, by tempered transitions (Neal 1996) through their approximations.

The chain is annealed from the target to the approximation of its own mode. A fresh draw from any
mode's approximation is then annealed back, and accepted on the ratio of the two importance weights.
With no intermediate temperature, this is independence Metropolis-Hastings. A path from the prior
would cross a first-order phase transition wherever an indicator switches a whole block of effects.
"""

from typing import Any, NamedTuple

import numpy as np

from custom_steps.analysis.partition import partition_columns
from custom_steps.analysis.terms import Terms
from custom_steps.approximations.factor_model import FactorModel
from custom_steps.conditionals.annealing import (
    Annealer,
    AnnealingLayout,
    anneal_forward,
    anneal_reverse,
    choose_mode,
    get_point,
    load_point,
)
from custom_steps.internals import Vector, jit_internal, unpack_record
from custom_steps.internals.routines import BoundFunction
from custom_steps.kernels.kernel import Kernel
from custom_steps.runtime.acceptance import accept_and_record
from custom_steps.runtime.state import State
from custom_steps.spaces.space import Workspace


class JumpParameters(NamedTuple):
    """The modes' approximations and weights, and the number of intermediate temperatures."""

    modes: list[FactorModel]
    weights: np.ndarray
    temperature_count: int


class AnnealedJumps(Kernel):
    """Moves all of a model's variables. The exploration supplies its parameters."""

    name = "annealed jumps between modes"

    _layout: AnnealingLayout | None = None

    @property
    def layout(self) -> AnnealingLayout:
        """Built on first use, since it compiles the terms."""
        target = self.space.block.target
        self._layout = self._layout or AnnealingLayout(target, partition_columns(target))
        return self._layout

    def get_terms_if_built(self) -> Terms | None:
        """Return the terms whose dependencies the layout relies on."""
        return self._layout.terms if self._layout else None

    def bind(self, parameters: JumpParameters, workspace: Workspace) -> BoundFunction:
        annealer = Annealer(self.layout, parameters.modes, parameters.weights, workspace.rng)
        record = _JumpRecord(annealer, workspace.state, workspace.rng, parameters.temperature_count)
        return BoundFunction(_jump, record)

    def estimate_cost(self, parameters: JumpParameters) -> float:
        return 2 + 2 * parameters.temperature_count * self.layout.sweep_evaluation_count

    def restore(self, saved: Any) -> JumpParameters:
        modes, weights, temperature_count = saved
        return JumpParameters([FactorModel(*mode) for mode in modes], weights, temperature_count)


class _JumpRecord(NamedTuple):
    annealer: Annealer
    state: State
    rng: np.random.Generator
    temperature_count: int


@jit_internal()
def _jump(handle: int, random_inputs: Vector, info: Vector) -> float:
    annealer, state, rng, temperature_count = unpack_record(_JumpRecord, handle)
    load_point(annealer, state.position)
    log_accept_ratio, mode = -np.inf, choose_mode(annealer, True)
    if mode >= 0:
        reverse = anneal_reverse(annealer, mode, temperature_count)
        forward = anneal_forward(annealer, choose_mode(annealer, False), temperature_count)
        log_accept_ratio = forward - reverse
    log_uniform = -rng.standard_exponential()
    accepted, info[0] = accept_and_record(state.step_stats, log_accept_ratio, log_uniform)
    if accepted:
        state.log_density[0] = get_point(annealer, state.position)
    return 0.0
