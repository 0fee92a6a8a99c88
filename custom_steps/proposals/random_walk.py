"""The random walk, with a fixed step or one adapted during tuning."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import orth

from custom_steps.adaptation.base import Parameters
from custom_steps.kernels.fitted import TunedWalk, draw_unit_steps
from custom_steps.kernels.kernel import Kernel
from custom_steps.kernels.walk import Walk
from custom_steps.proposals.proposal import Proposal
from custom_steps.spaces.constrained import Constrained, Units, check_units, create_space
from custom_steps.target.block import Block


@dataclass(frozen=True)
class RandomWalk(Proposal):
    """Add a symmetric random step to the current value.

    Parameters
    ----------
    scale
        The step's standard deviation, or its half-width with ``step="uniform"``: one number, or
        one for each element. It is never tuned. With neither `scale` nor `cov`, the size and the
        covariance of the step are learned while tuning, on the unconstrained scale.
    step
        "normal" or "uniform".
    cov
        The step's covariance matrix, in place of `scale`.
    space
        Whether `scale` and `cov` are on the "constrained" scale, or "unconstrained".
    """

    scale: ArrayLike | None = None
    step: Literal["normal", "uniform"] = "normal"
    _: KW_ONLY
    cov: ArrayLike | None = None
    space: Units = "constrained"

    def __post_init__(self) -> None:
        check_units(self.space)
        if self.step not in ("normal", "uniform"):
            raise ValueError(f'step must be "normal" or "uniform", not {self.step!r}')
        if self.scale is not None and self.cov is not None:
            raise ValueError("Give RandomWalk a scale or a cov, not both")
        if self.scale is not None:
            scale = np.asarray(self.scale, float)
            if not (np.isfinite(scale) & (scale > 0)).all():
                raise ValueError(f"scale must be positive and finite, not {self.scale}")
        if self.cov is not None:
            _factor_covariance(self.cov)

    @property
    def continuous_only(self) -> bool:
        return self.scale is None and self.cov is None

    def create_kernel(self, block: Block) -> Kernel:
        return (
            TunedWalk(create_space(block), self.step)
            if self.continuous_only
            else FixedWalk(block, self)
        )


class FixedWalk(Walk):
    """A random walk with the step that the user gave."""

    def __init__(self, block: Block, proposal: RandomWalk) -> None:
        super().__init__(create_space(block, proposal.space))
        self._step = proposal.step
        if proposal.cov is not None:
            self._factor = _factor_covariance(proposal.cov)
        else:
            sd = np.ravel(proposal.scale) / (np.sqrt(3) if proposal.step == "uniform" else 1)  # type: ignore[arg-type]
            self._factor = np.repeat(sd, self.space.size) if sd.size == 1 else sd
        if len(self._factor) != self.space.size:
            raise ValueError(
                f"RandomWalk was given {len(self._factor)} scales or rows of cov, "
                f"but there are {self.space.size} elements in {block}"
            )
        self._discrete = block.get_discrete_mask(isinstance(self.space, Constrained))
        self._subspace = _find_subspace(block) if self.space.size != block.size else None

    def draw(self, parameters: Parameters, rng: np.random.Generator, count: int) -> np.ndarray:
        steps = draw_unit_steps(self._step, rng, (count, self.space.size))
        steps = steps @ self._factor.T if self._factor.ndim == 2 else steps * self._factor
        if self._subspace is not None:
            steps = steps @ self._subspace @ self._subspace.T
        return np.where(self._discrete, np.rint(steps), steps)


def _factor_covariance(cov: ArrayLike) -> np.ndarray:
    matrix = np.atleast_2d(np.asarray(cov, float))
    square = matrix.ndim == 2 and matrix.shape == matrix.T.shape
    if square and np.isfinite(matrix).all() and np.allclose(matrix, matrix.T, atol=0):
        try:
            return np.linalg.cholesky(matrix)
        except np.linalg.LinAlgError:
            pass
    raise ValueError("cov must be a symmetric, positive definite matrix")


def _find_subspace(block: Block) -> np.ndarray:
    """Return an orthonormal basis of the subspace of dependent elements, as of a simplex."""
    shape = (2 * block.count_elements(constrained=True) + 2, block.size)
    test_points = np.random.default_rng(0).uniform(-1, 1, shape)
    values = block.get_constrained_values(block.embed(test_points, block.target.origin))
    basis = orth((values[1:] - values[0]).T, rcond=1e-10)
    if basis.shape[1] != block.size:
        tied = ", ".join(
            variable.name for variable in block.variables if variable.has_dependent_elements
        )
        raise ValueError(
            f"The values of {tied} satisfy a nonlinear constraint, which a constrained-scale step "
            'would violate. Use RandomWalk(), or give the scale with space="unconstrained".'
        )
    return basis
