"""The interface of a proposal."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from custom_steps.kernels.kernel import Kernel
from custom_steps.target.block import Block


@dataclass(frozen=True)
class Proposal(ABC):
    """A method of proposing candidates, not yet bound to a model."""

    @abstractmethod
    def create_kernel(self, block: Block) -> Kernel:
        """Create the kernel that updates `block` by this method."""

    @property
    def continuous_only(self) -> bool:
        """Whether discrete variables are left to an integer random walk."""
        return False
