"""A random choice among proposals."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np

from custom_steps.kernels.compose import Choice
from custom_steps.kernels.kernel import Kernel
from custom_steps.proposals.proposal import Proposal
from custom_steps.target.block import Block


@dataclass(frozen=True)
class Mixture(Proposal):
    """Use one of several proposals at each step, each with its own Hastings ratio.

    Parameters
    ----------
    components
        Pairs of a positive weight and a proposal. The weights need not sum to one, and are not
        tuned; adaptive proposals still adapt.
    """

    components: Sequence[tuple[float, Proposal]]

    def __post_init__(self) -> None:
        object.__setattr__(self, "components", list(self.components))
        if not self.components:
            raise ValueError("Mixture needs at least one (weight, proposal) pair")
        for pair in self.components:
            match pair:
                case (Real() as weight, Proposal()):
                    if not 0 < float(weight) < np.inf:
                        raise ValueError(f"Mixture weights must be positive, not {weight}")
                case _:
                    raise TypeError(f"Mixture takes (weight, proposal) pairs, not {pair!r}")

    @property
    def continuous_only(self) -> bool:
        return any(proposal.continuous_only for _, proposal in self.components)

    def create_kernel(self, block: Block) -> Kernel:
        weights = np.array([weight for weight, _ in self.components], float)
        kernels = [proposal.create_kernel(block) for _, proposal in self.components]
        return Choice(kernels, (weights / weights.sum()).tolist())
