"""Compositions of kernels: a cycle and a mixture (Tierney 1994)."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from custom_steps.adaptation.joint import CompositeParameters, JointAdaptation
from custom_steps.adaptation.window import Steps
from custom_steps.internals import Indices, Vector, call_bound, jit_internal, unpack_record
from custom_steps.internals.routines import BoundFunction
from custom_steps.kernels.kernel import Kernel
from custom_steps.spaces.space import Workspace


class Composite(Kernel):
    """A kernel made of kernels. A child of weight zero is neither compiled nor tuned."""

    adaptation: JointAdaptation

    def __init__(self, children: Sequence[Kernel], weights: Sequence[float]) -> None:
        super().__init__(children[0].space)
        self.children = children
        adaptations = [child.adaptation for child in children]
        self.adaptation = JointAdaptation(adaptations, weights, self.split_steps)

    @abstractmethod
    def split_steps(self, steps: Steps) -> list[Steps]:
        """Return each child's part of `steps`."""

    def precompute(self, steps: Steps) -> None:
        for child, child_steps in zip(self.children, self.split_steps(steps), strict=True):
            if len(child_steps.rows):
                child.precompute(child_steps)

    def estimate_cost(self, parameters: CompositeParameters) -> float:
        return sum(
            parameters.weights[index] * self.children[index].estimate_cost(child_parameters)
            for index, child_parameters in parameters.iter_active()
        )

    def iter_active(self, parameters: CompositeParameters) -> Iterator[Kernel]:
        for index, child_parameters in parameters.iter_active():
            yield from self.children[index].iter_active(child_parameters)

    def restore(self, saved: Any) -> CompositeParameters:
        weights, saved_children = saved
        children = (
            None if saved_child is None else child.restore(saved_child)
            for child, saved_child in zip(self.children, saved_children, strict=True)
        )
        return CompositeParameters(weights, tuple(children))

    def _bind_children(
        self, parameters: CompositeParameters, workspace: Workspace
    ) -> tuple[list[BoundFunction], np.ndarray]:
        """Return the active children's transitions, and a handle or zero for every child."""
        transitions, handles = [], np.zeros(len(self.children), np.int64)
        for index, child_parameters in parameters.iter_active():
            transitions.append(self.children[index].bind(child_parameters, workspace))
            handles[index] = transitions[-1].handle
        return transitions, handles


class Cycle(Composite):
    """Each step applies every child in order."""

    def __init__(self, children: Sequence[Kernel]) -> None:
        super().__init__(children, [1.0] * len(children))
        self._input_edges = np.cumsum([0, *(child.random_input_width for child in children)])
        self._info_edges = np.cumsum([0, *(child.info_width for child in children)])
        self.random_input_width = int(self._input_edges[-1])
        self.info_width = int(self._info_edges[-1])

    @classmethod
    def from_kernels(cls, kernels: Sequence[Kernel]) -> Kernel:
        """Return the cycle of `kernels`, or the kernel itself if there is only one."""
        return kernels[0] if len(kernels) == 1 else cls(kernels)

    def split_steps(self, steps: Steps) -> list[Steps]:
        edges = zip(pairwise(self._input_edges), pairwise(self._info_edges), strict=True)
        return [
            Steps(steps.random_inputs[:, slice(*inputs)], steps.info[:, slice(*info)], steps.rows)
            for inputs, info in edges
        ]

    def draw_random_inputs(
        self, parameters: CompositeParameters, rng: np.random.Generator, out: np.ndarray
    ) -> None:
        for index, child_parameters in parameters.iter_active():
            columns = slice(self._input_edges[index], self._input_edges[index + 1])
            self.children[index].draw_random_inputs(child_parameters, rng, out[:, columns])

    def bind(self, parameters: CompositeParameters, workspace: Workspace) -> BoundFunction:
        children = self._bind_children(parameters, workspace)
        record = _CycleRecord(*children, self._input_edges, self._info_edges)
        return BoundFunction(_apply_all, record)


class _CycleRecord(NamedTuple):
    transitions: object
    """Keeps the handles valid."""
    handles: Indices
    input_edges: Indices
    info_edges: Indices


@jit_internal(borrows=True)
def _apply_all(handle: int, random_inputs: Vector, info: Vector) -> float:
    _, handles, input_edges, info_edges = unpack_record(_CycleRecord, handle)
    for index in range(len(handles)):
        inputs = random_inputs[input_edges[index] : input_edges[index + 1]]
        call_bound(handles[index], (inputs, info[info_edges[index] : info_edges[index + 1]]))
    return 0.0


class Choice(Composite):
    """Each step applies one child, chosen with a probability proportional to its weight.

    The first random input is the child's index.
    """

    def __init__(self, children: Sequence[Kernel], weights: Sequence[float]) -> None:
        super().__init__(children, weights)
        self.random_input_width = 1 + max(child.random_input_width for child in children)
        self.info_width = max(child.info_width for child in children)
        if all(child.coverage_error for child in children):
            self.coverage_error = children[0].coverage_error

    def split_steps(self, steps: Steps) -> list[Steps]:
        inputs, chosen = steps.random_inputs, steps.random_inputs[:, 0][steps.rows]
        return [
            Steps(inputs[:, 1 : 1 + child.random_input_width], steps.info, steps.rows[chosen == k])
            for k, child in enumerate(self.children)
        ]

    def draw_random_inputs(
        self, parameters: CompositeParameters, rng: np.random.Generator, out: np.ndarray
    ) -> None:
        active = list(parameters.iter_active())
        if len(active) == 1:
            out[:, 0] = active[0][0]
        else:
            edges = np.cumsum(parameters.weights)
            out[:, 0] = np.searchsorted(edges, edges[-1] * rng.random(len(out)), "right")
        for index, child_parameters in active:
            child, rows = self.children[index], np.flatnonzero(out[:, 0] == index)
            columns = slice(1, 1 + child.random_input_width)
            if len(rows) == len(out):
                child.draw_random_inputs(child_parameters, rng, out[:, columns])
            elif len(rows):
                inputs = np.empty((len(rows), child.random_input_width))
                child.draw_random_inputs(child_parameters, rng, inputs)
                out[rows, columns] = inputs

    def estimate_cost(self, parameters: CompositeParameters) -> float:
        return super().estimate_cost(parameters) / parameters.weights.sum()

    def log_weights(self, steps: Steps) -> np.ndarray | None:
        found = [
            weights
            for child, child_steps in zip(self.children, self.split_steps(steps), strict=True)
            if len(child_steps.rows) and (weights := child.log_weights(child_steps)) is not None
        ]
        # One independence proposal may have light tails where another covers them.
        return found[0] if len(found) == 1 else None

    def bind(self, parameters: CompositeParameters, workspace: Workspace) -> BoundFunction:
        return BoundFunction(_apply_one, _ChoiceRecord(*self._bind_children(parameters, workspace)))


class _ChoiceRecord(NamedTuple):
    transitions: object
    """Keeps the handles valid."""
    handles: Indices


@jit_internal(borrows=True)
def _apply_one(handle: int, random_inputs: Vector, info: Vector) -> float:
    handles = unpack_record(_ChoiceRecord, handle).handles
    return call_bound(handles[int(random_inputs[0])], (random_inputs[1:], info))
