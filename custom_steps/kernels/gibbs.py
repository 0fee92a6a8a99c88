"""A blocked Gibbs update of discrete elements, by forward filtering and backward sampling."""

from typing import NamedTuple

import numpy as np

from custom_steps.adaptation.base import Parameters
from custom_steps.analysis.sum_product import draw_into
from custom_steps.analysis.summation import Summation
from custom_steps.internals import Vector, jit_internal, unpack_record
from custom_steps.internals.routines import BoundFunction
from custom_steps.kernels.kernel import Kernel
from custom_steps.runtime.acceptance import DECISIONS, UNDEFINED, accept_and_record
from custom_steps.spaces.space import Workspace
from custom_steps.spaces.summed_out import TableCache, get_current_tables, get_table_cache
from custom_steps.spaces.unconstrained import Unconstrained
from custom_steps.target.block import Block


class Gibbs(Kernel):
    """Draws the elements that `summation` covers from their exact joint conditional."""

    name = "Gibbs"
    random_input_width = 0

    def __init__(self, block: Block, summation: Summation) -> None:
        super().__init__(Unconstrained(block))
        self.summation, self.exact = summation, len(summation.columns) == block.size

    def draw_random_inputs(
        self, parameters: Parameters, rng: np.random.Generator, out: np.ndarray
    ) -> None:
        """Draw nothing: the transition uses the chain's generator."""

    def bind(self, parameters: Parameters, workspace: Workspace) -> BoundFunction:
        return BoundFunction(
            _transition, _GibbsRecord(get_table_cache(self.summation, workspace), workspace.rng)
        )


class _GibbsRecord(NamedTuple):
    cache: TableCache
    rng: np.random.Generator


@jit_internal()
def _transition(handle: int, random_inputs: Vector, info: Vector) -> float:
    cache, rng = unpack_record(_GibbsRecord, handle)
    state, tables = cache.state, get_current_tables(cache)
    if tables.outcome[0] > -np.inf:
        state.log_density[0] = draw_into(cache.summer, tables, rng, state.position)
    state.step_stats[UNDEFINED] += tables.outcome[1]
    info[0] = 1.0
    # Counting a certain acceptance would inflate the other kernels' acceptance rate.
    if not state.step_stats[DECISIONS]:
        accept_and_record(state.step_stats, 0.0, -np.inf)
    return 0.0
