"""The selector, which decides once for all chains which candidate they use.

Candidates are tried in the planner's order. One chain tunes a candidate until it meets its
criteria, or until the windows that they allow are spent; the next candidate is then tried. The last
that can run needs no trial. Only work is counted, so the decision is a function of the seed.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from custom_steps.adaptation.base import Parameters, UnsuitedError
from custom_steps.adaptation.context import WarmupContext
from custom_steps.adaptation.window import Window
from custom_steps.chain import Chain, ChainState
from custom_steps.kernels.kernel import Kernel
from custom_steps.planning.candidates import Candidate
from custom_steps.planning.plan import RouteDecision, SamplerPlan, Status
from custom_steps.spaces.space import Space

MULTIMODAL_WINDOW_COUNT = 3  # A fit to several modes is worth tuning, since HMC cannot cross.
SLOWEST_QUANTILE = 0.001  # Among thousands of coordinates, a few look stuck by chance.


class Selection(NamedTuple):
    """The selected candidate, and the chain that has started to tune it."""

    candidate_index: int
    chain: Chain
    plan: SamplerPlan


def select_candidate(
    plan: SamplerPlan,
    candidates: Sequence[Candidate],
    context: WarmupContext,
    start_chain: Callable[[Parameters], ChainState],
    skipped: Mapping[int, str],
    previous: Mapping[int, Parameters],
) -> Selection:
    """Return the first candidate that passes its trial, or else the last that can run.

    `skipped` has the reasons to skip some candidates, and `previous` the parameters that an earlier
    run has tuned, both by the candidates' indices.
    """
    rejections = dict(skipped)
    selected = None
    for index, candidate in enumerate(candidates):
        if index in skipped:
            continue
        if candidate.obstacle:
            rejections[index] = candidate.obstacle
            continue
        try:
            parameters = candidate.kernel.adaptation.start(context, previous.get(index))
        except UnsuitedError as error:
            rejections[index] = str(error)
            continue
        marginals = _list_approximate_marginals(candidate)
        later = [c for i, c in enumerate(candidates) if i > index and i not in skipped]
        if any(not context.has_complete_search(space) for space in marginals) and any(
            not (_list_approximate_marginals(other) or other.obstacle) for other in later
        ):
            for space in marginals:
                context.withdraw_search(space)
            rejections[index] = "the search of its approximate marginal exceeded its budget"
            continue
        selected = index, Chain(candidate.kernel, start_chain(parameters))
        if not (context.tunes and candidate.criteria) or index + 1 == len(candidates):
            break
        if not (failure := _run_trial(candidate, selected[1], context)):
            break
        rejections[index] = failure
    if selected is None:
        raise ValueError(f"No route that is left can sample the model: {rejections[0]}")
    return Selection(*selected, _revise_plan(plan, candidates, selected[0], rejections))


def preview_plan(plan: SamplerPlan, candidates: Sequence[Candidate]) -> SamplerPlan:
    """Return `plan` without the fallbacks that cannot run."""
    obstacles = {index: c.obstacle for index, c in enumerate(candidates) if c.obstacle}
    first = min(set(range(len(candidates))) - set(obstacles))
    return _revise_plan(plan, candidates, first, obstacles)


def measure_efficiency(kernel: Kernel, window: Window, columns: np.ndarray) -> float:
    """Estimate the effective draws for each step, in the slowest of `columns`.

    Each coordinate is treated as a first-order autoregression. Importance weights, where there are
    any, bound the result, since they show light tails before a chain gets stuck in them.
    """
    positions = kernel.remove_symmetry(window.positions[len(window.positions) // 2 :])
    points = positions.take(columns, axis=1)
    squared_jumps = np.square(np.diff(points, axis=0)).mean(axis=0) / (points.var(axis=0) + 1e-300)
    squared_jump = min(float(np.quantile(squared_jumps, SLOWEST_QUANTILE, method="lower")), 2.0)
    efficiency = squared_jump / (4 - squared_jump)
    log_weights = kernel.log_weights(window.steps)
    if log_weights is None or not np.isfinite(log_weights).any():
        return efficiency
    weights = np.exp(log_weights - log_weights.max())
    return min(efficiency, float(weights.mean() ** 2 / np.square(weights).mean()))


def _list_approximate_marginals(candidate: Candidate) -> set[Space]:
    return {k.space for k in candidate.kernel.iter_tree() if k.space.approximates_marginal}


def _run_trial(candidate: Candidate, chain: Chain, context: WarmupContext) -> str | None:
    """Tune until `candidate` meets its criteria. Return the reason if it does not."""
    is_multimodal = any(result.has_several_modes for _, result in context.searcher.results)
    min_window_count = MULTIMODAL_WINDOW_COUNT if is_multimodal else 1
    context.report_phase("Tuning")
    while window := chain.run_window(context.deadline):
        unmet = [
            (criterion, efficiency)
            for criterion in candidate.criteria
            if (efficiency := measure_efficiency(candidate.kernel, window, criterion.columns))
            < criterion.min_efficiency
        ]
        if not unmet:
            break
        for criterion, efficiency in unmet:
            if chain.saved.window_count >= max(criterion.window_count, min_window_count):
                return (
                    f"its trial gave an ESS per step of {efficiency:.2g}, under "
                    f"{criterion.min_efficiency}"
                )
    return None


def _revise_plan(
    plan: SamplerPlan, candidates: Sequence[Candidate], selected: int, rejections: Mapping[int, str]
) -> SamplerPlan:
    revisions: dict[RouteDecision, tuple[Status, str]] = {}
    for index, reason in rejections.items():
        revisions |= {d: ("rejected", reason) for _, d in candidates[index].alternatives}
    revisions |= {d: ("chosen", d.reason) for _, d in candidates[selected].alternatives}
    return plan.revise(revisions)
