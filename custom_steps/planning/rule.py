"""What a planning rule is given, and what it returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from custom_steps.analysis.structure import ModelStructure
from custom_steps.kernels.kernel import Kernel
from custom_steps.target import Target, Variable
from custom_steps.target.block import Block

type VariableKind = Literal["discrete", "continuous"]


class RouteRejectedError(Exception):
    """Raised by a rule whose route does not apply. The message is the reason in the plan."""


@dataclass(frozen=True)
class PlanningOptions:
    """The sizes at which one route becomes faster than another."""

    min_hmc_size: int = 11
    """In fewer dimensions, a fitted proposal finishes before a gradient is compiled."""
    max_fitted_size: int = 60
    """In more dimensions, the dense search and fit cost more than they save."""
    min_groups_per_scale: int = 10
    """With fewer, the marginal of `min_hmc_size` or more scales and correlations is too skewed."""
    max_collapsed_size: int = 40
    """More continuous coordinates need groups or a gradient, which a marginal does not offer."""
    discrete_dominance: int = 4
    """This many discrete elements for each continuous one stop groupwise updates from mixing."""
    cheap_assignment_count: int = 16
    """Evaluations for one enumeration that are always affordable. Interpolation takes about 7."""
    max_assignment_count: int = 144
    """Evaluations for one enumeration, as for 12 Markov states, that are affordable if they serve
    many elements or take under `max_step_seconds`."""
    max_constrained_assignment_count: int = 1024
    """The same where some assignments are forbidden, so that smaller blocks may never mix."""
    max_gradient_assignment_count: int = 32
    """Evaluations for one enumeration that are affordable in each leapfrog step of HMC."""
    max_step_seconds: float = 2e-3
    max_constant_entries: int = 2**19
    """The size of tables that are filled once for a run. Binding them takes milliseconds."""
    max_cholesky_size: int = 300
    """Whitening saves no time if its factorisation costs more than a dense one of this size."""


@dataclass(frozen=True)
class Request:
    """The variables that earlier rules have left."""

    structure: ModelStructure
    variables: Sequence[Variable]
    block_variables: Sequence[Variable]
    """All the variables that are being planned, which a route may update a second time."""
    is_required: bool = False
    """Whether the user required this route, so that only correctness may reject it."""
    accepted_routes: Sequence[str] = ()
    options: PlanningOptions = field(default_factory=PlanningOptions)

    @property
    def target(self) -> Target:
        return self.structure.target

    @property
    def discrete(self) -> list[Variable]:
        return [variable for variable in self.variables if variable.discrete]

    @property
    def continuous(self) -> list[Variable]:
        return [variable for variable in self.variables if not variable.discrete]

    @property
    def continuous_block(self) -> Block:
        return Block(self.target, self.continuous)

    def reject_unless_required(self, condition: object, reason: str) -> None:
        """Reject the route if `condition`, which predicts that it is slow, is true."""
        if condition and not self.is_required:
            raise RouteRejectedError(reason)


class Criterion(NamedTuple):
    """A condition that a candidate has to meet in its trial."""

    columns: np.ndarray
    min_efficiency: float
    """Effective draws for each step, in the slowest of `columns`."""
    window_count: int = 1
    """The number of tuning windows that the candidate gets to reach `min_efficiency`."""


class Update(NamedTuple):
    """The kernels of a route, and the variables that they update."""

    kernels: Sequence[Kernel]
    variables: Sequence[Variable]
    reason: str
    criteria: Sequence[Criterion] = ()
    """If there are any, the route has a trial during warmup, and may give way to a later one."""
    find_obstacle: Callable[[], str | None] | None = None
    """A further reason for rejection, which is too costly to look for before it matters."""
    is_last_alternative: bool = False
    """Whether later routes are ruled out for these variables, however efficient they seem."""


class Rule(NamedTuple):
    """A named route. `apply` returns its update, or raises `RouteRejectedError`."""

    name: str
    kinds: tuple[VariableKind, ...]
    """The kinds of variable that the route needs and updates."""
    apply: Callable[[Request], Update]
    is_alternative: bool = False
    """Whether later routes stay available as its fallbacks, as they do for every route that needs
    only continuous variables."""
