"""The proposal that requests a surrogate of a model's Python Ops."""

from dataclasses import dataclass

from custom_steps.adaptation.base import UnsuitedError
from custom_steps.kernels.kernel import Kernel
from custom_steps.kernels.surrogate import SurrogateKernel
from custom_steps.proposals.proposal import Proposal
from custom_steps.target.block import Block


@dataclass(frozen=True)
class Surrogate(Proposal):
    """Propose from a surrogate of the model's Python Ops, and accept by the true density.

    `sample` does this by default if a call takes over half a millisecond. The draws are exact
    whatever the surrogate's error, which only lowers the acceptance rate.
    """

    @property
    def continuous_only(self) -> bool:
        return True

    def create_kernel(self, block: Block) -> Kernel:
        try:
            return SurrogateKernel(block)
        except UnsuitedError as error:
            raise ValueError(f"Surrogate() cannot sample {block}: {error}") from None
