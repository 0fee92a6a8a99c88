"""The gradient-based proposals: MALA and HMC."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from custom_steps.adaptation.hmc_adaptation import FixedHmcParameters
from custom_steps.errors import check_counts, check_target_accept
from custom_steps.kernels.hamiltonian import HamiltonianKernel
from custom_steps.kernels.kernel import Kernel
from custom_steps.proposals.proposal import Proposal
from custom_steps.spaces.unconstrained import Unconstrained
from custom_steps.target.block import Block

_DEFAULT_STEP_COUNT = 10


@dataclass(frozen=True)
class _GradientProposal(Proposal):
    step_size: ArrayLike | None = None
    # `resume` compares the repr, and reads the tuned step size from the result.
    target_accept: float | None = field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        check_target_accept(self.target_accept)
        if self.step_size is not None and self.target_accept is not None:
            raise ValueError("A given step_size is never tuned, so it excludes target_accept")
        if self.step_size is not None:
            sizes = np.asarray(self.step_size, float)
            if not (np.isfinite(sizes) & (sizes > 0)).all():
                raise ValueError(f"step_size must be positive and finite, not {self.step_size}")

    @property
    def continuous_only(self) -> bool:
        return True

    def _create_hmc_kernel(self, block: Block, steps: int | None) -> Kernel:
        name, space = type(self).__name__, Unconstrained(block)
        if obstacle := space.explain_missing_gradient():
            raise ValueError(f"{obstacle}. {name} needs one for {block}; the default does not.")
        kernel = HamiltonianKernel(space, steps, self.target_accept)
        if self.step_size is None:
            return kernel
        sizes = np.ravel(self.step_size)
        if len(sizes) not in (1, block.size):
            raise ValueError(
                f"{name} was given {len(sizes)} step sizes, but there are {block.size} "
                f"unconstrained coordinates in {block}"
            )
        kernel.adaptation = FixedHmcParameters(
            np.broadcast_to(sizes, block.size), steps or _DEFAULT_STEP_COUNT
        )
        return kernel


@dataclass(frozen=True)
class Langevin(_GradientProposal):
    """Take a normal step that drifts up the gradient (MALA), on the unconstrained scale.

    Parameters
    ----------
    step_size
        The h in ``x + h**2 / 2 * gradient + h * normal``: one number, or one for each coordinate.
        It is never tuned. If omitted, the size and the covariance of the step are learned.
    target_accept
        The acceptance rate to which the step is tuned: by default that of the run, or 0.574.
    """

    def create_kernel(self, block: Block) -> Kernel:
        return self._create_hmc_kernel(block, 1)


@dataclass(frozen=True)
class Hamiltonian(_GradientProposal):
    """Propose the end of a leapfrog trajectory (HMC), on the unconstrained scale.

    Parameters
    ----------
    step_size
        The size of a leapfrog step with unit mass: one number, or one for each coordinate. It is
        never tuned. If omitted, it is learned, and so is the mass matrix.
    steps
        The mean number of leapfrog steps. Each trajectory takes from half to one and a half times
        as many. If omitted, it is learned, or is 10 with a given `step_size`.
    target_accept
        The acceptance rate to which the step size is tuned: by default that of the run, or 0.88.
        A higher one gives smaller steps and fewer divergences.
    """

    steps: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(1, steps=self.steps)

    def create_kernel(self, block: Block) -> Kernel:
        return self._create_hmc_kernel(block, self.steps and int(self.steps))
