"""The tuned parameters of the group conditional, and their binding to one chain."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from custom_steps.conditionals.grouped.cache import bind_cache
from custom_steps.conditionals.grouped.conditional import GroupConditional
from custom_steps.conditionals.grouped.interpolation import InterpolationNodes
from custom_steps.conditionals.grouped.mixture import (
    ModeComponent,
    bind_mixture,
    bind_mixture_cache,
)
from custom_steps.runtime.state import State


class CrossedPrecision(NamedTuple):
    """The part of z's precision matrix that is due to crossed factors."""

    values: np.ndarray
    columns: np.ndarray
    row_starts: np.ndarray
    """The entries between different factors, in CSR form. All are empty if none are crossed."""
    eigendirections: np.ndarray
    eigenvalues: np.ndarray
    """Those that are small."""


class GroupParameters(NamedTuple):
    """Everything about the conditional that warmup determines."""

    node_sets: Sequence[InterpolationNodes]
    """One for each tabulated assignment of the discrete columns, the most probable first."""
    log_masses: np.ndarray
    """The approximate log posterior mass of each of those assignments."""
    components: Sequence[ModeComponent]
    crossed: CrossedPrecision

    @classmethod
    def from_saved(cls, saved: Any) -> GroupParameters:
        """Rebuild the parameters from nested lists of arrays."""
        node_sets, log_masses, components, crossed = saved
        return cls(
            [InterpolationNodes(*nodes) for nodes in node_sets],
            log_masses,
            [ModeComponent(InterpolationNodes(*nodes), mask) for nodes, mask in components],
            CrossedPrecision(*crossed),
        )


class GroupBinding:
    """The caches that the kernels of one chain share. Only multimodal groups have a mixture."""

    def __init__(
        self, conditional: GroupConditional, parameters: GroupParameters, state: State
    ) -> None:
        self.parameters = parameters
        self.cache = bind_cache(conditional, parameters.node_sets, state)
        self.mixture_cache = None
        if parameters.components:
            mixture = bind_mixture(conditional, parameters.node_sets, parameters.components)
            self.mixture_cache = bind_mixture_cache(
                mixture, conditional.conditioning_columns, state.position
            )
