"""The adaptation of a composite kernel, which tunes each child on its own steps."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from custom_steps.adaptation.base import Adaptation, Parameters, UnsuitedError
from custom_steps.adaptation.context import WarmupContext
from custom_steps.adaptation.window import Steps, Window


class CompositeParameters(NamedTuple):
    """Each child's weight, and its parameters, which are None where the weight is zero."""

    weights: np.ndarray
    children: tuple[Parameters, ...]

    def iter_active(self) -> Iterator[tuple[int, Parameters]]:
        """Yield the index and the parameters of each child of positive weight."""
        return ((index, self.children[index]) for index in np.flatnonzero(self.weights).tolist())


class JointAdaptation(Adaptation):
    """Updates the children's parameters, and leaves their weights unchanged."""

    def __init__(
        self,
        children: Sequence[Adaptation],
        weights: Sequence[float],
        split_steps: Callable[[Steps], list[Steps]],
    ) -> None:
        self.children, self.weights = children, np.array(weights, float)
        self.split_steps = split_steps
        self.learns = any(child.learns for child in children)
        self.max_tuning_steps = max(
            (child.max_tuning_steps for child in children if child.learns), default=0
        )
        self.shared = any(children[index].shared for index in np.flatnonzero(weights).tolist())

    def init(self, context: WarmupContext) -> CompositeParameters:
        return self.reuse(context, CompositeParameters(self.weights, (None,) * len(self.children)))

    def reuse(self, context: WarmupContext, previous: CompositeParameters) -> CompositeParameters:
        weights, parameters = self.weights.copy(), [None] * len(self.children)
        for index in np.flatnonzero(weights).tolist():
            try:
                parameters[index] = self.children[index].start(context, previous.children[index])
            except UnsuitedError:
                if not self.children[index].is_optional:
                    raise
                weights[index] = 0
        return CompositeParameters(weights, tuple(parameters))

    def update(self, parameters: CompositeParameters, window: Window) -> CompositeParameters:
        children = list(parameters.children)
        for index, child_window in self.split_window(parameters, window).items():
            children[index] = self.children[index].update(children[index], child_window)
        return parameters._replace(children=tuple(children))

    def is_settled(self, parameters: CompositeParameters, window: Window) -> bool:
        return all(
            self.children[index].is_settled(parameters.children[index], child_window)
            for index, child_window in self.split_window(parameters, window).items()
        )

    def finalize(self, parameters: CompositeParameters) -> CompositeParameters:
        children = list(parameters.children)
        for index, child_parameters in parameters.iter_active():
            children[index] = self.children[index].finalize(child_parameters)
        return parameters._replace(children=tuple(children))

    def refit(self, parameters: CompositeParameters, positions: np.ndarray) -> CompositeParameters:
        children = list(parameters.children)
        for index, child_parameters in parameters.iter_active():
            children[index] = self.children[index].refit(child_parameters, positions)
        return parameters._replace(children=tuple(children))

    def get_first_window_length(self, parameters: CompositeParameters) -> int:
        return max(
            self.children[index].get_first_window_length(child_parameters)
            for index, child_parameters in parameters.iter_active()
        )

    def split_window(self, parameters: CompositeParameters, window: Window) -> dict[int, Window]:
        """Return the window of each active child, by its index."""
        steps = self.split_steps(window.steps)
        return {index: replace(window, steps=steps[index]) for index, _ in parameters.iter_active()}
