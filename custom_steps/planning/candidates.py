"""Candidates: complete kernels, made of one update for each variable."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from custom_steps.kernels.compose import Cycle
from custom_steps.kernels.kernel import Kernel
from custom_steps.planning.planner import BlockPlan, PlannedUpdate
from custom_steps.planning.rule import Criterion

HMC_ROUTES = frozenset({"hmc", "relabelling-hmc", "summed-out-hmc", "warped-hmc"})


@dataclass(frozen=True)
class Candidate:
    """A kernel for all sampled variables, and the alternatives that distinguish it."""

    kernel: Kernel
    alternatives: Sequence[PlannedUpdate]

    @property
    def criteria(self) -> list[Criterion]:
        return [criterion for update, _ in self.alternatives for criterion in update.criteria]

    @property
    def is_hmc(self) -> bool:
        return any(decision.route in HMC_ROUTES for _, decision in self.alternatives)

    @cached_property
    def obstacle(self) -> str | None:
        """The reason why it cannot run, such as a missing gradient."""
        checks = (update.find_obstacle for update, _ in self.alternatives)
        return next(filter(None, (check() for check in checks if check)), None)


def combine_blocks(plans: Sequence[BlockPlan]) -> list[Candidate]:
    """Return the candidates in order. The i-th has each block's i-th alternative, or its last."""
    candidates = []
    for index in range(max(1, *(len(plan.alternatives) for plan in plans))):
        kernels: list[Kernel] = []
        alternatives: list[PlannedUpdate] = []
        for plan in plans:
            alternative = plan.alternatives[: index + 1][-1:]
            alternatives += alternative
            kernels += [k for update, _ in (*alternative, *plan.fixed) for k in update.kernels]
        candidates.append(Candidate(Cycle.from_kernels(kernels), alternatives))
    if all(candidate.obstacle for candidate in candidates):
        raise ValueError(f"No route that is left can sample the model: {candidates[0].obstacle}")
    return candidates
