"""The interface of a kernel: its random inputs, drawn ahead, and a compiled transition."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from custom_steps.adaptation.base import Adaptation, Parameters
from custom_steps.adaptation.window import Steps
from custom_steps.internals.routines import BoundFunction
from custom_steps.spaces.space import Space, Workspace


class Kernel(ABC):
    """A transition that leaves the posterior invariant, whatever its parameters.

    Chains share it, so its parameters are passed in. Its compiled form is
    ``transition(handle, random_inputs, info)``: it reads one row of random inputs, moves the chain
    through a space's view, and writes one row of info for the adaptation. The view applies any
    Jacobian.
    """

    name: str
    random_input_width = 0
    """Zero for a kernel that draws from the workspace's generator during its transition."""
    info_width = 1
    """By convention the first column is the acceptance probability."""
    adaptation = Adaptation()
    children: Sequence[Kernel] = ()
    calls_python = False
    """Whether every step needs Python's global lock."""
    reads_data = False
    """Whether `pm.set_data` may change its random inputs."""
    can_diverge = False
    exact = False
    """Whether it draws its whole block from the exact conditional distribution."""
    handles_funnels = False
    """Whether it samples the neck of a funnel, or else reports divergences."""
    coverage_error: str | None = None
    """The error to raise if no other kernel reaches a part of the support that this one cannot."""

    def __init__(self, space: Space) -> None:
        self.space = space

    def __str__(self) -> str:
        return f"{self.name}: [{self.space}]"

    def draw_random_inputs(  # noqa: B027
        self, parameters: Parameters, rng: np.random.Generator, out: np.ndarray
    ) -> None:
        """Fill a row of `out` for each step with whatever does not depend on the chain's state."""

    @abstractmethod
    def bind(self, parameters: Parameters, workspace: Workspace) -> BoundFunction:
        """Return the compiled transition of one chain."""

    def precompute(self, steps: Steps) -> None:  # noqa: B027
        """Evaluate in one batch whatever is known before the chain takes `steps`."""

    def log_weights(self, steps: Steps) -> np.ndarray | None:
        """Return the candidates' importance weights, if they are a weighted posterior sample."""
        return None

    def estimate_cost(self, parameters: Parameters) -> float:
        """Return the approximate work of one step, in evaluations of the density."""
        return self.space.evaluation_cost * (1.0 if self.space.whole else 2.0)

    def remove_symmetry(self, positions: np.ndarray) -> np.ndarray:
        """Map rows of `positions` so that moves along a symmetry, which mimic mixing, vanish."""
        for child in self.children:
            positions = child.remove_symmetry(positions)
        return positions

    def iter_active(self, parameters: Parameters) -> Iterator[Kernel]:
        """Yield the leaf kernels that move a chain under `parameters`."""
        yield self

    def restore(self, saved: Any) -> Parameters:
        """Rebuild parameters from the nested lists of arrays as which they are saved."""
        return saved

    def iter_tree(self) -> Iterator[Kernel]:
        """Yield this kernel and all its descendants."""
        yield self
        for child in self.children:
            yield from child.iter_tree()
