"""The last route: how a sampler learns of separated modes, and whether it may jump between them."""

from dataclasses import replace

from custom_steps.analysis.partition import Partition, partition_columns
from custom_steps.analysis.structure import ModelStructure
from custom_steps.exploration.modes import ModeSet
from custom_steps.exploration.options import ExplorationOptions
from custom_steps.kernels.annealed_jumps import AnnealedJumps
from custom_steps.kernels.fitted import FittedIndependence, TunedWalk
from custom_steps.kernels.kernel import Kernel
from custom_steps.planning.plan import RouteDecision, SamplerPlan, Status
from custom_steps.planning.planner import JUMP_ROUTE, Auto
from custom_steps.search.full_search import MAX_SMC_SIZE
from custom_steps.spaces.unconstrained import Unconstrained
from custom_steps.target.block import Block


class ModeStrategy:
    """The evidence on other modes that warmup has to gather for a sampler.

    Parameters
    ----------
    kernel
        The first candidate.
    auto
        The user's request, or None unless the default samples the whole model as one block.
    uses_terms
        Whether the kernel evaluates the density term by term, so that the pilots can do so too
        without compiling another graph.
    """

    def __init__(
        self, structure: ModelStructure, kernel: Kernel, auto: Auto | None, uses_terms: bool
    ) -> None:
        self._structure, self.uses_terms, target = structure, uses_terms, structure.target
        kernels = list(kernel.iter_tree())
        exact_blocks = [kernel.space.block for kernel in kernels if kernel.exact]
        is_enumerated = sum(block.size for block in exact_blocks) == target.discrete.sum()
        searched = (k.space for k in kernels if isinstance(k, FittedIndependence | TunedWalk))
        self.searched_space = next(
            (s for s in searched if is_enumerated and s.whole and s.size <= MAX_SMC_SIZE), None
        )
        """The space in which the search, from its own independent starts, sees the posterior."""
        self.is_unimodal = structure.is_log_concave or any(b.covers_target for b in exact_blocks)
        """Also true for independent draws, which need no check."""
        self.requires_jumps = bool(auto and JUMP_ROUTE in auto.require)
        self.allows_jumps = bool(auto and JUMP_ROUTE not in auto.exclude)
        self.jumps = None
        """The jump kernel, if warmup runs pilot chains."""
        if auto and (self.requires_jumps or not (self.is_unimodal or self.searched_space)):
            self.jumps = AnnealedJumps(Unconstrained(Block(target, target.variables)))

    @property
    def decision(self) -> RouteDecision:
        """The jumps' line in the plan, before any pilot chain has run."""
        status: Status = "rejected"
        if self.jumps and self.allows_jumps:
            status, reason = "fallback", "used if independent pilot chains stay in separate modes"
        elif self.jumps:
            reason = "it is excluded"
        elif self.is_unimodal:
            reason = "the posterior is log-concave, or is drawn exactly"
        elif self.searched_space:
            reason = "the search covers the whole posterior, and the fitted proposal has its modes"
        else:
            reason = "it needs the default proposal for all variables"
        names = tuple(variable.name for variable in self._structure.target.variables)
        return RouteDecision(JUMP_ROUTE, status, names, reason)

    def get_pilot_settings(self) -> tuple[Partition, ExplorationOptions]:
        """Return the classes that the pilots sweep, and their budgets."""
        structure, options = self._structure, ExplorationOptions()
        if structure.is_generalised_linear:
            # Only the scales can have several modes, and the search covers those too.
            options = replace(options, pilot_count=6, sweep_count=15)
        elif not self.uses_terms:
            options = replace(options, pilot_count=8)  # Each of HMC's steps is a trajectory.
        return partition_columns(structure.target, self.uses_terms), options


def revise_jump_decision(plan: SamplerPlan, mode_set: ModeSet) -> SamplerPlan:
    """Return `plan` with the outcome of the pilot chains."""
    decision, (modes, jumps) = plan.decisions[-1], mode_set
    if decision.status == "rejected":
        return plan
    if jumps:
        masses = ", ".join(f"{mode.mass:.3g}" for mode in modes)
        reason = f"modes of mass {masses}, through {jumps.temperature_count} temperatures"
        return plan.revise({decision: ("chosen", reason)})
    reason = "independent pilot chains found all the mass in one region"
    if len(modes) > 1:
        reason = f"annealing could not connect the {len(modes)} regions that pilot chains stay in"
    return plan.revise({decision: ("rejected", reason)})
