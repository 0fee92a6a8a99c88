"""Everything that precedes the chains' own tuning, for both drivers and for every route.

1. Pilot chains go from independent starts into their basins.
2. The selector chooses a kernel, and one chain tunes it in the best basin.
3. The pilots go on under that kernel. Those that do not join the tuning chain are other modes.
4. The modes are weighed. If the heaviest is new, the kernel is tuned there instead. If several hold
   mass, the kernel gains jumps between them.

The pilots are skipped where a proof, or a search of the whole posterior, stands in for them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from custom_steps.adaptation.base import Parameters
from custom_steps.adaptation.context import PhaseCallback, WarmupContext, ignore_phase
from custom_steps.adaptation.joint import CompositeParameters
from custom_steps.chain import Chain, ChainState
from custom_steps.deadline import NO_DEADLINE, Deadline
from custom_steps.exploration.modes import ModeSet, find_mode_set
from custom_steps.exploration.pilots import Pilots
from custom_steps.exploration.verdict import ModeCheck
from custom_steps.kernels.annealed_jumps import AnnealedJumps, JumpParameters
from custom_steps.planning.mode_jumps import revise_jump_decision
from custom_steps.planning.plan import SamplerPlan
from custom_steps.planning.selector import Selection, select_candidate
from custom_steps.runtime.state import State
from custom_steps.sampler import Sampler
from custom_steps.search.searcher import ModeSearcher

FIXED_KERNEL_BURN_IN = 1000
# A chain that inherits another's tuning first takes this many steps, or this fraction of those.
MIN_BURN_IN, BURN_IN_FRACTION = 50, 0.1
MIN_START_MASS = 0.02  # Chains start in every mode this heavy, so that R-hat tests the jumps.


class Warmup(NamedTuple):
    """Chains that are ready to tune or to sample, their routes, and what is known of the modes."""

    chains: list[ChainState]
    plan: SamplerPlan
    mode_check: ModeCheck


@dataclass(frozen=True)
class WarmupOptions:
    """The driver's settings for one warmup."""

    tune: int | None = None
    """Each chain's tuning steps, or None to tune until the adaptation has settled."""
    deadline: Deadline = NO_DEADLINE
    report_phase: PhaseCallback = ignore_phase
    target_accept: float | None = None
    rejections: Mapping[int, str] = field(default_factory=dict)
    """The reason to skip some candidates, by their index."""
    previous: CompositeParameters | None = None
    """The tuned parameters of an earlier run, on other data."""


def warm_up(
    sampler: Sampler,
    rngs: Sequence[np.random.Generator],
    starts: np.ndarray,
    pinned: np.ndarray,
    searcher: ModeSearcher,
    options: WarmupOptions,
) -> Warmup:
    """Prepare a chain for each generator and start. Those that are `pinned` keep their starts."""
    tune = options.tune
    if tune is None and not sampler.kernel.adaptation.learns:
        tune = FIXED_KERNEL_BURN_IN
    # Spawning ignores what a generator has already drawn, which differs between the drivers.
    seeds = [rng.spawn(1)[0].integers(2**32, size=4) for rng in rngs]
    streams = [np.random.Generator(np.random.PCG64(seed)) for seed in seeds]
    context = WarmupContext(
        starts,
        pinned,
        streams,
        tune != 0,
        searcher,
        options.deadline,
        options.report_phase,
        options.target_accept,
    )
    strategy, mode_set = sampler.mode_strategy, None
    if strategy.jumps and context.tunes:
        pilots = Pilots(sampler.structure, *strategy.get_pilot_settings(), context)
        selection, mode_set = _explore(sampler, strategy.jumps, pilots, options)
        mode_check = ModeCheck(sampler.target, searcher, True, mode_set, pilots.is_complete)
    else:
        selection = _select(sampler, context, options)
        is_made = strategy.is_unimodal or bool(strategy.searched_space and context.tunes)
        mode_check = ModeCheck(sampler.target, searcher, is_made)

    jumps = mode_set.jumps if mode_set and strategy.allows_jumps else None
    chains = _create_chains(sampler, selection, jumps, context, seeds, tune)
    plan = revise_jump_decision(selection.plan, mode_set) if mode_set else selection.plan
    return Warmup(chains, plan, mode_check)


def _create_chains(
    sampler: Sampler,
    selection: Selection,
    jumps: JumpParameters | None,
    context: WarmupContext,
    seeds: Sequence[np.ndarray],
    tune: int | None,
) -> list[ChainState]:
    """Give each chain the selected kernel: finished, if one chain can tune for all."""
    tuner = selection.chain

    def get_parameters() -> CompositeParameters:
        children: list[Parameters] = [None] * len(sampler.kernel.children)
        children[-1] = jumps
        children[selection.candidate_index] = tuner.saved.parameters
        weights = np.array([float(child is not None) for child in children])
        return CompositeParameters(weights, tuple(children))

    chains = [
        ChainState(seed, _create_state(sampler, position), get_parameters(), rng, tune)
        for seed, position, rng in zip(seeds, context.positions, context.rngs, strict=True)
    ]
    is_costly = tuner.kernel.adaptation.shared
    if tune is None and (is_costly or tuner.saved.steps):
        _tune_until_settled(tuner, context.deadline)
        tuner.stop_tuning()
        for chain, is_pinned in zip(chains, context.pinned, strict=True):
            if is_costly or not is_pinned:  # A user's start may be far from where it was tuned.
                chain.parameters, chain.adapts = get_parameters(), False
                chain.tune = max(MIN_BURN_IN, int(BURN_IN_FRACTION * tuner.saved.steps))
    return chains


def _create_state(sampler: Sampler, position: np.ndarray) -> State:
    return State.from_position(position, sampler.target.log_density(position[None])[0])


def _select(sampler: Sampler, context: WarmupContext, options: WarmupOptions) -> Selection:
    def start_chain(parameters: Parameters) -> ChainState:
        rng = context.rngs[0]
        state = _create_state(sampler, context.positions[0])
        return ChainState(rng.integers(2**32, size=4), state, parameters, rng, None)

    previous = dict(options.previous.iter_active()) if options.previous else {}
    return select_candidate(
        sampler.plan, sampler.candidates, context, start_chain, options.rejections, previous
    )


def _tune_until_settled(tuner: Chain, deadline: Deadline, max_steps: float = np.inf) -> None:
    while tuner.kernel.adaptation.learns and not tuner.is_settled and tuner.saved.steps < max_steps:
        if not tuner.run_window(deadline):
            return


def _explore(
    sampler: Sampler, jumps: AnnealedJumps, pilots: Pilots, options: WarmupOptions
) -> tuple[Selection, ModeSet]:
    """Tune a kernel in the heaviest mode, and spread the unpinned chains over the modes."""
    context, strategy = pilots.context, sampler.mode_strategy
    pinned_points = np.unique(context.positions[context.pinned], axis=0)
    # Without structure, the highest pilot may be deep in a funnel, where HMC cannot be tuned.
    is_structured = strategy.uses_terms and not options.rejections
    start = pilots.points[0] if is_structured else context.positions
    for is_last in (False, True):
        # The tuning chain is never pinned, since a user's start may be in a negligible mode.
        trial = context.create_unpinned(start, pilots.points)
        selection = _select(sampler, trial, options)
        _tune_until_settled(selection.chain, context.deadline, options.tune or np.inf)
        if trial.marginal_space and sampler.structure.is_generalised_linear:
            pilots.move_to_conditional(trial.marginal_space)
        pilots.points = np.vstack([pilots.points, np.unique(trial.positions, axis=0)])
        reference = pilots.trace_reference(selection.chain)
        mode_set = find_mode_set(pilots, reference, pinned_points, jumps, strategy.requires_jumps)
        if mode_set.modes[0].is_reference or is_last or pilots.is_out_of_time():
            break
        pilots.points = np.array([mode.draws.points[-1] for mode in mode_set.modes])
        start = pilots.points[0]
    modes = [mode for mode in mode_set.modes if not mode.mass < MIN_START_MASS] or mode_set.modes
    offset = pilots.rng.integers(len(modes))
    for chain in np.flatnonzero(~context.pinned):
        context.positions[chain] = pilots.rng.choice(
            modes[(offset + chain) % len(modes)].draws.points
        )
    return selection, mode_set
