"""The ordered rules, and their application to a block of variables."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from custom_steps.analysis.structure import ModelStructure
from custom_steps.planning.plan import RouteDecision, Status
from custom_steps.planning.routes import (
    coupled_effects,
    fitted,
    gibbs,
    group_effects,
    hmc,
    integer_walk,
    interpolated,
    lattice_walk,
    relabelling,
    spike_and_slab,
    summed_out,
    warped_hmc,
)
from custom_steps.planning.rule import Request, RouteRejectedError, Rule, Update
from custom_steps.target import Variable

RULES = [
    lattice_walk.RULE,
    spike_and_slab.RULE,
    interpolated.RULE,
    relabelling.RULE,
    relabelling.HMC_RULE,
    summed_out.RULE,
    summed_out.HMC_RULE,
    gibbs.RULE,
    gibbs.CHROMATIC_RULE,
    integer_walk.RULE,
    warped_hmc.RULE,
    coupled_effects.RULE,
    group_effects.RULE,
    fitted.RULE,
    hmc.RULE,
]
"""Each rule sees the variables that those before it have left."""
SURROGATE_ROUTE = "surrogate"
"""Precedes the rules, since it depends on the measured cost of a call (see `simulation`)."""
JUMP_ROUTE = "annealed-jumps"
"""Follows the rules, since it joins whichever kernel they choose (see `mode_jumps`)."""


@dataclass(frozen=True)
class Auto:
    """The default proposal, with some routes required or excluded.

    `plan_sampler` prints the routes' names.

    Parameters
    ----------
    require
        A route, or several, to use even where another is expected to be faster. It is an error if
        one cannot sample the model.
    exclude
        A route, or several, not to use.
    """

    require: str | Iterable[str] = ()
    exclude: str | Iterable[str] = ()

    def __post_init__(self) -> None:
        known = [SURROGATE_ROUTE, *(rule.name for rule in RULES), JUMP_ROUTE]
        for parameter in ("require", "exclude"):
            value = getattr(self, parameter)
            names = (value,) if isinstance(value, str) else tuple(value)
            if unknown := [name for name in names if name not in known]:
                raise ValueError(f"{parameter} has {unknown}, but the routes are {known}")
            object.__setattr__(self, parameter, tuple(name for name in known if name in names))
        if both := sorted(set(self.require) & set(self.exclude)):
            raise ValueError(f"The routes {both} are both required and excluded")


class PlannedUpdate(NamedTuple):
    """An accepted route, and its line in the plan."""

    update: Update
    decision: RouteDecision


class BlockPlan(NamedTuple):
    """The outcome of the rules for one block of variables."""

    decisions: list[RouteDecision]
    fixed: list[PlannedUpdate]
    """The updates that are part of every candidate."""
    alternatives: list[PlannedUpdate]
    """The updates of the remaining continuous variables, of which the selector keeps one."""


def plan_block(structure: ModelStructure, variables: Sequence[Variable], auto: Auto) -> BlockPlan:
    """Apply the rules in order, until each variable has an update."""
    plan, remaining = BlockPlan([], [], []), list(variables)
    for index, rule in enumerate(RULES):
        accepted = [decision.route for decision in plan.decisions if decision.status != "rejected"]
        request = Request(structure, remaining, variables, rule.name in auto.require, accepted)
        try:
            _check_eligible(rule, request, auto, RULES[index + 1 :])
            update = rule.apply(request)
        except RouteRejectedError as error:
            if request.is_required:
                raise ValueError(f"The route {rule.name!r} cannot be used: {error}") from None
            plan.decisions.append(_decide(rule, "rejected", remaining, str(error)))
            continue
        is_alternative = rule.is_alternative or rule.kinds == ("continuous",)
        status: Status = "fallback" if is_alternative and plan.alternatives else "chosen"
        plan.decisions.append(_decide(rule, status, update.variables, update.reason))
        updates = plan.alternatives if is_alternative else plan.fixed
        updates.append(PlannedUpdate(update, plan.decisions[-1]))
        if request.is_required or not is_alternative or update.is_last_alternative:
            remaining = [variable for variable in remaining if variable not in update.variables]
    if names := [v.name for v in remaining if v.discrete or not plan.alternatives]:
        raise ValueError(f"No route is left for {names} once {list(auto.exclude)} are excluded")
    return plan


def _check_eligible(rule: Rule, request: Request, auto: Auto, later_rules: Sequence[Rule]) -> None:
    if rule.name in auto.exclude:
        raise RouteRejectedError("it is excluded")
    for kind in rule.kinds:
        if not getattr(request, kind):
            exists = any(v.discrete == (kind == "discrete") for v in request.block_variables)
            raise RouteRejectedError(f"no {kind} variable is {'left' if exists else 'sampled'}")
    for later in later_rules:
        request.reject_unless_required(
            later.name in auto.require and set(later.kinds) & set(rule.kinds),
            f"{later.name} is required",
        )


def _decide(
    rule: Rule, status: Status, variables: Sequence[Variable], reason: str
) -> RouteDecision:
    return RouteDecision(rule.name, status, tuple(variable.name for variable in variables), reason)
