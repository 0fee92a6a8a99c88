"""A sampler: a model's variables in blocks, and the candidate kernels that update them."""

from collections.abc import Mapping, Sequence
from typing import Any

import pymc as pm

from custom_steps.analysis.structure import ModelStructure
from custom_steps.analysis.terms import Terms
from custom_steps.kernels.compose import Choice
from custom_steps.kernels.hamiltonian import HamiltonianKernel
from custom_steps.kernels.integer_walk import create_integer_walks
from custom_steps.kernels.kernel import Kernel
from custom_steps.planning.candidates import combine_blocks
from custom_steps.planning.mode_jumps import ModeStrategy
from custom_steps.planning.plan import RouteDecision, SamplerPlan
from custom_steps.planning.planner import Auto, BlockPlan, PlannedUpdate, plan_block
from custom_steps.planning.routes.lattice_walk import create_lattice_walk
from custom_steps.planning.rule import Update
from custom_steps.planning.selector import preview_plan
from custom_steps.proposals.proposal import Proposal
from custom_steps.runtime.loop import STATISTICS
from custom_steps.simulation import Simulation
from custom_steps.target import Target, Variable
from custom_steps.target.block import Block
from custom_steps.target.inspection import has_point_mass

Proposals = Proposal | Auto | Mapping[Any, Proposal | Auto | None] | None
"""One proposal for all variables, or a mapping from variables (or tuples of them) to proposals."""


def plan_sampler(model: pm.Model | None = None, *, proposal: Proposals = None) -> SamplerPlan:
    """Return the routes that `sample` would try on a model, without sampling.

    Parameters
    ----------
    model
        The model, if not the one in context.
    proposal
        As for `sample`.

    Returns
    -------
    SamplerPlan
        A chosen route that fails its trial during warmup gives way to the next fallback. `sample`
        stores the final plan in ``sample_stats.attrs["plan"]``.
    """
    with Simulation.open(model, proposal) as simulation:
        target = Target.from_model(model)
        sampler = Sampler(target, simulation.proposal)
        simulation.assess(target, target.origin)
    return simulation.revise_plan(preview_plan(sampler.plan, sampler.candidates), target)


class Sampler:
    """A target and its candidate kernels. Chains share it."""

    def __init__(self, target: Target, proposal: Proposals, variables: Any = None) -> None:
        self.target = target
        sampled = target.variables if variables is None else find_variables(target, variables)
        _refuse_point_masses(target, sampled)
        assignments = _assign_proposals(target, proposal, sampled)
        self.description = "; ".join(
            f"{Block(target, block)}: {'the default' if given == Auto() else given}"
            for block, given in assignments
        )
        """The user's request, which `resume` compares."""
        block_plans = [
            _plan_proposal(target, [v for v in block if all(v.value_shape)], given)
            for block, given in assignments
        ]
        self.candidates = combine_blocks(block_plans)
        kernels = [candidate.kernel for candidate in self.candidates]
        plan = SamplerPlan(tuple(d for plan in block_plans for d in plan.decisions))
        (block, given), *other_blocks = assignments
        is_whole = not other_blocks and len(block) == len(target.variables)
        self.structure = ModelStructure.from_target(target)
        self.mode_strategy = ModeStrategy(
            self.structure,
            kernels[0],
            given if is_whole and isinstance(given, Auto) else None,
            uses_terms=not set(plan.routes) <= {"coupled-effects", "fitted", "hmc", "warped-hmc"},
        )
        self.plan = SamplerPlan((*plan.decisions, self.mode_strategy.decision))
        kernels += filter(None, [self.mode_strategy.jumps])
        self.kernel = Choice(kernels, [1.0] + [0.0] * (len(kernels) - 1))
        """Warmup gives the weight to the candidate that it selects, and to any jumps."""
        self._terms = Terms.get_if_built(target)
        tree = list(self.kernel.iter_tree())
        self.calls_python = target.calls_python or any(kernel.calls_python for kernel in tree)
        # A candidate without criteria is the last that warmup can select.
        count = next((i + 1 for i, c in enumerate(self.candidates) if not c.criteria), None)
        self._selectable = [leaf for kernel in kernels[:count] for leaf in kernel.iter_tree()]

    def get_statistic_names(self, active: Sequence[Kernel] = ()) -> Sequence[str]:
        """Return the statistics of the kernels that warmup can select, and of those `active`."""
        kernels = [*self._selectable, *active]
        can_diverge = any(kernel.can_diverge for kernel in kernels)
        has_hmc = any(isinstance(kernel, HamiltonianKernel) for kernel in kernels)
        return STATISTICS[: STATISTICS.index("energy") + has_hmc + can_diverge]

    def is_outdated(self) -> bool:
        """Return whether new data have changed the dependencies that the kernels rely on."""
        jumps = self.mode_strategy.jumps
        terms = self._terms or (jumps.get_terms_if_built() if jumps else None)
        return terms is not None and Terms.from_target(self.target) is not terms


def _plan_proposal(
    target: Target, variables: list[Variable], proposal: Proposal | Auto
) -> BlockPlan:
    if isinstance(proposal, Auto):
        return plan_block(ModelStructure.from_target(target), variables, proposal)
    walked = [variable for variable in variables if variable.discrete and proposal.continuous_only]
    proposed = [variable for variable in variables if variable not in walked]
    kernels = [proposal.create_kernel(Block(target, proposed))] if proposed else []
    if kernels and kernels[0].coverage_error:
        raise ValueError(kernels[0].coverage_error)
    kernels += create_lattice_walk(target, walked)[0] + create_integer_walks(target, walked)
    update = Update(kernels, variables, repr(proposal))
    decision = RouteDecision("proposal", "chosen", tuple(v.name for v in variables), update.reason)
    return BlockPlan([decision], [PlannedUpdate(update, decision)], [])


def find_variables(target: Target, keys: Any) -> list[Variable]:
    """Look up free variables, given as names, model variables or value variables."""
    known = {name: v for v in target.variables for name in (v.name, v.value_name)}
    names = [
        str(getattr(key, "name", key))
        for key in (keys if isinstance(keys, list | tuple) else [keys])
    ]
    for name in names:
        if name not in known:
            raise ValueError(
                f"{name!r} is not a free variable of the model, "
                f"whose free variables are {Block(target, target.variables)}"
            )
    return list(dict.fromkeys(known[name] for name in names))


def _refuse_point_masses(target: Target, variables: Sequence[Variable]) -> None:
    """Refuse a continuous variable with a point mass, which no candidate would ever equal."""
    for variable in variables:
        if has_point_mass(variable.rv, target.model):
            raise ValueError(
                f"The free variable {variable.name} has a point mass, which its draws would miss. "
                "Give it a continuous prior and apply the limit in a pm.Deterministic, or "
                "multiply it by a Bernoulli variable."
            )


def _assign_proposals(
    target: Target, proposal: Proposals, sampled: Sequence[Variable]
) -> list[tuple[list[Variable], Proposal | Auto]]:
    """Pair blocks of variables with their proposals. The remaining variables get the default."""
    mapping = proposal if isinstance(proposal, Mapping) else {tuple(sampled): proposal}
    assignments: list[tuple[list[Variable], Proposal | Auto]] = []
    remaining = list(sampled)
    for keys, given in mapping.items():
        if not isinstance(given, Proposal | Auto | None):
            raise TypeError(
                "A proposal is an instance of Auto, RandomWalk, Independent, FromPrior, Langevin, "
                "Hamiltonian, Surrogate, Proposer or Mixture, such as RandomWalk(0.1), "
                f"not {given!r}"
            )
        block = find_variables(target, keys)
        for variable in block:
            if variable not in remaining:
                raise ValueError(
                    f"{variable.name} has two proposals, or is not among the sampled variables"
                )
            remaining.remove(variable)
        assignments.append((block, given or Auto()))
    return [*assignments, (remaining, Auto())] if remaining else assignments
