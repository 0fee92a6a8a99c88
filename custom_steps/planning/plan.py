"""The printable record of which routes were chosen, and why."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

type Status = Literal["chosen", "fallback", "rejected"]


@dataclass(frozen=True)
class RouteDecision:
    """The planner's decision on one route.

    Attributes
    ----------
    route : str
        The name by which `Auto` requires or excludes it.
    status : {"chosen", "fallback", "rejected"}
        A fallback is used if the routes before it fail their trials.
    variables : tuple of str
        The variables that it updates, or would have.
    reason : str
    """

    route: str
    status: Status
    variables: tuple[str, ...]
    reason: str


@dataclass(frozen=True, repr=False)
class SamplerPlan:
    """The routes of a sampler, in the order in which they were considered. Print it to read it.

    Attributes
    ----------
    decisions : tuple of RouteDecision
    """

    decisions: tuple[RouteDecision, ...]

    @property
    def routes(self) -> list[str]:
        """The names of the chosen routes."""
        return [decision.route for decision in self.decisions if decision.status == "chosen"]

    def revise(self, revisions: Mapping[RouteDecision, tuple[Status, str]]) -> SamplerPlan:
        """Return the plan with a new status and reason for some of its decisions."""
        return SamplerPlan(
            tuple(
                replace(decision, status=revisions[decision][0], reason=revisions[decision][1])
                if decision in revisions
                else decision
                for decision in self.decisions
            )
        )

    def __repr__(self) -> str:
        width = max(len(decision.route) for decision in self.decisions)
        return "\n".join(
            f"{decision.route:<{width}}  {decision.status:<8}  "
            + (f"[{', '.join(decision.variables)}]: " if decision.status != "rejected" else "")
            + decision.reason
            for decision in self.decisions
        )


def log_plan(plan: SamplerPlan, kernels: Iterable[object]) -> None:
    """Log the chosen routes and their kernels, as `pm.sample` logs its steps."""
    logger = logging.getLogger("pymc.hastings")  # A child of PyMC's, so that it shares its level.
    logger.info("Plan: %s", ", ".join(plan.routes))
    for kernel in kernels:
        logger.info(">%s", kernel)
