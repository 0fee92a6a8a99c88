"""The interface of an adaptation."""

from typing import Any

import numpy as np

from custom_steps.adaptation.context import WarmupContext
from custom_steps.adaptation.window import Window

Parameters = Any
"""A kernel's parameters: arrays, in tuples or dataclasses. They are saved by their index."""


class UnsuitedError(Exception):
    """Raised by `init` if the kernel does not suit the posterior. The message gives the reason."""


class Adaptation:
    """Turns what a kernel reports while tuning into its parameters. This one learns nothing."""

    learns = False
    max_tuning_steps = 6000
    """The upper bound on the default number of tuning steps in `pm.sample`."""
    shared = False
    """Whether tuning is so costly that one chain tunes for all, unless `tune` is given."""
    is_optional = False
    """Whether an `UnsuitedError` only removes this kernel from the `Choice` that contains it."""

    def init(self, context: WarmupContext) -> Parameters:
        """Return the parameters that every chain starts with."""
        return ()

    def reuse(self, context: WarmupContext, previous: Parameters) -> Parameters:
        """Replace `init`, given the final parameters of a run on other data."""
        return self.init(context)

    def start(self, context: WarmupContext, previous: Parameters | None) -> Parameters:
        """Call `reuse` if there are `previous` parameters, and otherwise `init`."""
        return self.init(context) if previous is None else self.reuse(context, previous)

    def update(self, parameters: Parameters, window: Window) -> Parameters:
        """Return the parameters after a window of tuning steps."""
        return parameters

    def is_settled(self, parameters: Parameters, window: Window) -> bool:
        """Return whether more tuning would gain little."""
        return True

    def finalize(self, parameters: Parameters) -> Parameters:
        """Return the parameters for the kept draws."""
        return parameters

    def refit(self, parameters: Parameters, positions: np.ndarray) -> Parameters:
        """Return new final parameters, given rows of all chains' draws under `parameters`."""
        return parameters

    def get_first_window_length(self, parameters: Parameters) -> int:
        """Return the number of steps that the first update needs."""
        return 0
