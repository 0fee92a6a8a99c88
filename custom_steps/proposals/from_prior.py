"""Independence proposals from the model's prior."""

from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.sharedvar import TensorSharedVariable

from custom_steps.adaptation.base import Parameters
from custom_steps.internals.routines import Routine
from custom_steps.kernels.general import General
from custom_steps.kernels.independence import Independence
from custom_steps.kernels.kernel import Kernel
from custom_steps.proposals.proposal import Proposal
from custom_steps.spaces.constrained import create_space
from custom_steps.target.batches import BatchFunction
from custom_steps.target.block import Block
from custom_steps.target.caching import OwnerCache
from custom_steps.target.graphs import CompiledGraph, replace_variables

_LOG_PRIORS: OwnerCache[CompiledGraph] = OwnerCache()


@dataclass(frozen=True)
class FromPrior(Proposal):
    """Draw candidates from the model's prior, given any variables that are sampled separately.

    The acceptance ratio is then the likelihood ratio, so this suits weakly informative data.
    """

    def create_kernel(self, block: Block) -> Kernel:
        try:
            prior = block.target.get_prior(block.variables)
            prior.draw(np.random.default_rng(0), 1, block.target.origin)
        except NotImplementedError as error:
            raise ValueError(f"FromPrior cannot draw from the prior of {block}: {error}") from None
        return (
            ConditionalPriorDraws(create_space(block)) if prior.conditional else PriorDraws(block)
        )


class PriorDraws(Independence):
    """Draws of a prior that depends on nothing outside the block."""

    name = "draws from the prior"

    def __init__(self, block: Block) -> None:
        super().__init__(create_space(block))
        leaves = graph_inputs([variable.rv for variable in block.variables])
        self.reads_data = any(isinstance(leaf, TensorSharedVariable) for leaf in leaves)

    def draw(self, parameters: Parameters, rng: np.random.Generator, count: int) -> np.ndarray:
        target = self.space.block.target
        return target.get_prior(self.space.block.variables).draw(rng, count, target.origin)

    def log_density(self, parameters: Parameters, values: np.ndarray) -> np.ndarray:
        return _compile_log_prior(self.space.block).map(values, 1)[:, 0]

    def get_routine(self, parameters: Parameters) -> Routine:
        return _compile_log_prior(self.space.block)


class ConditionalPriorDraws(General):
    """Draws of a prior whose parameters are sampled in another block."""

    name = "draws from the prior"
    calls_python = True

    def get_routines(self, rng: np.random.Generator) -> tuple[Routine, Routine]:
        prior = self.space.block.target.get_prior(self.space.block.variables)
        position = slice(2 * self.space.size, 2 * self.space.size + self.space.block.target.size)
        draw = Routine.from_python(lambda vector: prior.draw(rng, 1, vector[position])[0])
        return draw, _compile_log_prior(self.space.block)


def _compile_log_prior(block: Block) -> Routine:
    """Compile the prior density of `block` on the unconstrained scale, for a `General` kernel."""

    def compile_graph() -> CompiledGraph:
        vector = pt.dvector("vector")
        values = [variable.value for variable in block.variables]
        shapes = [variable.value_shape for variable in block.variables]
        log_prior = block.target.model.logp([variable.rv for variable in block.variables])
        graphs = replace_variables([log_prior], BatchFunction.split(vector, values, shapes))
        return CompiledGraph(
            vector, block.target.substitute_vector(graphs, vector[2 * block.size :])
        )

    return _LOG_PRIORS.get_or_build(block.target, block.variables, compile_graph).routine()
