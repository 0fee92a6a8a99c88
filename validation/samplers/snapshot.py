"""Take step methods back to an earlier state without compiling them again."""

from collections import deque
from collections.abc import Sequence
from copy import copy
from typing import Any

import numpy as np
from pymc.step_methods.compound import BlockedStep, StepMethodState


class Snapshot:
    """Each step's ``sampling_state``, and its own attributes, since a bare step declares none."""

    def __init__(self, methods: Sequence[BlockedStep]) -> None:
        self._attributes = [(method, dict(vars(method))) for method in methods]
        self._contents = [
            (value, copy(value))
            for method in methods
            for value in vars(method).values()
            if isinstance(value, list | dict | deque)
            or (isinstance(value, np.ndarray) and value.flags.writeable)
        ]
        self._declared = [
            (method, method.sampling_state) for method in methods if _declares_state(method)
        ]

    def restore(self) -> None:
        """Restore the saved attributes, container contents and sampling states."""
        for method, attributes in self._attributes:
            vars(method).clear()
            vars(method).update(attributes)
        for value, contents in self._contents:
            _restore_contents(value, contents)
        for method, state in self._declared:
            method.sampling_state = state


def _declares_state(method: BlockedStep) -> bool:
    # Reading the state of a step that has no generator yet raises AttributeError.
    state = getattr(method, "sampling_state", None)
    return state is not None and type(state) is not StepMethodState


def _restore_contents(container: Any, contents: Any) -> None:
    if isinstance(container, np.ndarray):
        container[...] = contents
    else:
        container.clear()
        (container.update if isinstance(container, dict) else container.extend)(contents)
