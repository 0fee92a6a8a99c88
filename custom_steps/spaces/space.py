"""The interface of a space, and the workspace in which the kernels of one chain are bound."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import NamedTuple, cast

import numpy as np

from custom_steps.internals import Vector
from custom_steps.internals.routines import BoundFunction
from custom_steps.runtime.state import State
from custom_steps.search.problem import SearchProblem, create_block_problem
from custom_steps.target.block import Block


class View(NamedTuple):
    """The compiled access to one chain in one space. Densities include the space's Jacobian."""

    enter: BoundFunction
    """``()`` fills `current` from the chain's position, and returns the log density there."""
    evaluate: BoundFunction
    """``(known_log_density,)`` returns the log density at `candidate`.

    The argument is the result of `Space.log_densities` for it, or `UNEVALUATED`.
    """
    commit: BoundFunction
    """``()`` moves the chain to the candidate that was evaluated last."""
    current: Vector
    candidate: Vector
    step_stats: Vector


class Space(ABC):
    """Coordinates for some variables, and their density with the others fixed or marginalised."""

    whole: bool
    """Whether the density depends on nothing but these coordinates."""
    approximates_marginal = False
    """Whether the density of its search problem approximates the coordinates' marginal."""
    cost = 1
    """The number of target evaluations in one evaluation of its search problem."""
    evaluation_cost = 1
    """The number of target evaluations in one evaluation of its view."""
    is_whitened = False
    """Whether its coordinates are latent variables whitened by their conditional."""
    batched = False
    """Whether `log_densities` is implemented, and is faster than evaluating single points."""

    def __init__(self, block: Block, size: int) -> None:
        self.block, self.size = block, size

    def __str__(self) -> str:
        return str(self.block)

    @abstractmethod
    def view(self, workspace: Workspace) -> View:
        """Bind the space to the chain of `workspace`."""

    def log_densities(self, values: np.ndarray) -> np.ndarray:
        """Return the log density at each row of `values`."""
        raise NotImplementedError

    def get_coordinates(self, positions: np.ndarray) -> np.ndarray:
        """Convert rows of whole positions to the coordinates of the search problem."""
        return positions.take(self.block.columns, axis=1)

    def create_search_problem(self, position: np.ndarray) -> SearchProblem:
        """Describe the density of the block's variables, for a search from `position`."""
        return create_block_problem(self.block, position)

    def complete_position(
        self, values: np.ndarray, position: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return the whole position for `values`, a point of the search problem."""
        return self.block.embed(values[None], position)[0]

    def explain_missing_gradient(self) -> str | None:
        """Return why the density has no gradient, or None if it has one. Nothing is compiled."""
        return f"The density of {self} has no gradient in these coordinates"

    def gradients(self, positions: np.ndarray) -> np.ndarray:
        """Return the gradient in these coordinates at rows of whole positions."""
        raise NotImplementedError

    def bind_gradient(self, workspace: Workspace) -> BoundFunction:
        """Bind the function ``(out,)`` that writes the gradient at the view's candidate."""
        raise NotImplementedError

    def get_periods(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each coordinate's lower bound, and its period if a random walk wraps around."""
        target, columns = self.block.target, self.block.columns
        return target.lower[columns], target.period[columns]


class Workspace:
    """What the kernels of one chain share, until its parameters or the data change."""

    def __init__(self, state: State, rng: np.random.Generator, memories: list[np.ndarray]) -> None:
        self.state = state
        self.rng = rng
        """For the kernels that draw random numbers inside their transition."""
        self.views: dict[Space, View] = {}
        self._bindings: dict[tuple[Hashable, type], object] = {}
        self._memories, self._allocated_count = memories, 0

    def view(self, space: Space) -> View:
        """Return the chain's view in `space`, creating it on first use."""
        if space not in self.views:
            self.views[space] = space.view(self)
        return self.views[space]

    def add_binding(self, owner: Hashable, binding: object) -> None:
        """Share this chain's `binding` of a conditional `owner` with the kernels that use it."""
        self._bindings[owner, type(binding)] = binding

    def get_binding[T](
        self, owner: Hashable, kind: type[T], create: Callable[[], T] | None = None
    ) -> T:
        """Return the binding of `owner` of the type `kind`; `create` makes it on first use."""
        if create and (owner, kind) not in self._bindings:
            self.add_binding(owner, create())
        return cast(T, self._bindings[owner, kind])

    def allocate_memory(self, size: int) -> np.ndarray:
        """Return a vector, initially NaN, that is saved with the chain until it is retuned."""
        if self._allocated_count == len(self._memories):
            self._memories.append(np.full(size, np.nan))
        self._allocated_count += 1
        return self._memories[self._allocated_count - 1]
