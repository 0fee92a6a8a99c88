"""Independence proposals: from a given distribution, or fitted to the posterior."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from custom_steps.adaptation.base import Parameters
from custom_steps.kernels.fitted import FittedIndependence
from custom_steps.kernels.independence import Independence
from custom_steps.kernels.kernel import Kernel
from custom_steps.proposals.distributions import Distribution, wrap_distribution
from custom_steps.proposals.proposal import Proposal
from custom_steps.spaces.constrained import Constrained, Units, check_units, create_space
from custom_steps.target.block import Block
from custom_steps.target.caching import OwnerCache

_DISTRIBUTIONS: OwnerCache[Distribution] = OwnerCache()


@dataclass(frozen=True, repr=False)
class Independent(Proposal):
    """Draw candidates that do not depend on the current value.

    Parameters
    ----------
    dist
        A frozen SciPy distribution or a PyMC ``.dist()``. A scalar one applies to every element.
        If omitted, a heavy-tailed mixture is fitted to the posterior while tuning.
    space
        Whether `dist` is on the "constrained" scale, or "unconstrained".
    """

    dist: Any = None
    _: KW_ONLY
    space: Units = "constrained"

    def __post_init__(self) -> None:
        check_units(self.space)
        if self.dist is not None:
            _ = self._name  # Raises if `dist` is not a distribution.

    @cached_property
    def _name(self) -> str:
        return wrap_distribution(self.dist).name

    def __repr__(self) -> str:
        if self.dist is None:
            return "Independent()"
        return f"Independent({self._name}, space={self.space!r})"

    @property
    def continuous_only(self) -> bool:
        return self.dist is None

    def create_kernel(self, block: Block) -> Kernel:
        return (
            FittedIndependence(create_space(block))
            if self.dist is None
            else GivenIndependence(block, self)
        )


class GivenIndependence(Independence):
    """Candidates from the user's distribution."""

    def __init__(self, block: Block, proposal: Independent) -> None:
        super().__init__(create_space(block, proposal.space))
        self._is_constrained = isinstance(self.space, Constrained)
        self._dist = _DISTRIBUTIONS.get_or_build(
            block.target, id(proposal.dist), lambda: wrap_distribution(proposal.dist)
        )
        size = self._dist.draw(np.random.default_rng(0), 2).shape[1]
        if size not in (1, self.space.size):
            raise ValueError(
                f"The proposal {self._dist.name} draws {size} elements, "
                f"but there are {self.space.size} in {block}"
            )
        self._repeat_count = self.space.size // size
        if (block.get_discrete_mask(self._is_constrained) != self._dist.discrete).any():
            raise ValueError(
                f"The proposal {self._dist.name} is "
                f"{'discrete' if self._dist.discrete else 'continuous'}, unlike some of {block}. "
                "Give each kind of variable its own proposal."
            )
        self._check_dependent_elements()
        self.coverage_error = self._find_coverage_error()

    def draw(self, parameters: Parameters, rng: np.random.Generator, count: int) -> np.ndarray:
        return self._dist.draw(rng, count * self._repeat_count).reshape(count, self.space.size)

    def log_density(self, parameters: Parameters, values: np.ndarray) -> np.ndarray:
        terms = self._dist.log_density(values.reshape(len(values) * self._repeat_count, -1))
        return terms.reshape(len(values), self._repeat_count).sum(axis=1)

    def _check_dependent_elements(self) -> None:
        if self.space.size == self.space.block.size:
            return
        target = self.space.block.target
        values = target.constrain(np.tile(target.origin, (20, 1)))
        ends = np.cumsum([variable.size for variable in self.space.block.variables])
        draws = np.split(self.draw((), np.random.default_rng(0), 20), ends[:-1], axis=1)
        values.update(
            zip((variable.name for variable in self.space.block.variables), draws, strict=True)
        )
        if np.isnan(target.unconstrain(values)).any(axis=1).all():
            raise ValueError(
                f"The elements of {self.space.block} are jointly constrained, as in a simplex, and "
                f"the draws of {self._dist.name} are not. Use a distribution with the same "
                "support, such as a Dirichlet."
            )

    def _find_coverage_error(self) -> str | None:
        """Test distant points for one that the model allows and the proposal cannot draw."""
        block, target = self.space.block, self.space.block.target
        max_offsets = np.full(target.size, 1e6 if self._dist.exact_support else 1e2)
        for variable in target.variables:
            if variable.transformed:
                max_offsets[variable.columns] = 15
        rng = np.random.default_rng(0)
        shape = (2000, block.size)
        offsets = rng.choice([-1, 1], shape) * max_offsets[block.columns] ** rng.uniform(
            -0.3, 1, shape
        )
        # Most test points move a single element, so the others stay inside the model's support.
        offsets[200:] *= rng.integers(block.size, size=(1800, 1)) == np.arange(block.size)
        offsets[0] = 0
        offsets = np.where(block.get_discrete_mask(constrained=False), np.rint(offsets), offsets)
        points = block.embed(target.origin[block.columns] + offsets, target.origin)
        values = (
            block.get_constrained_values(points)
            if self._is_constrained
            else points[:, block.columns]
        )
        covered = self._dist.covers(values.reshape(len(values) * self._repeat_count, -1))
        missed = points[~covered.reshape(len(values), -1).all(axis=1)]
        for point in missed[np.abs(missed - target.origin).sum(axis=1).argsort()]:
            if target.log_density(point[None])[0] > -np.inf:
                return (
                    f"The proposal {self._dist.name} does not cover the support of {block}: it can "
                    f"never propose {target.format_point(point)}, "
                    "so the posterior would be truncated"
                )
        return None
