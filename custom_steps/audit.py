"""The default's check for other modes, applied to draws from any sampler."""

import numpy as np
import xarray as xr

from custom_steps.adaptation.context import WarmupContext
from custom_steps.deadline import NO_DEADLINE, Deadline
from custom_steps.exploration.verdict import ModeCheck
from custom_steps.sampler import Sampler
from custom_steps.search.searcher import ModeSearcher, select_start_rows
from custom_steps.target import Target
from custom_steps.warmup import WarmupOptions, warm_up

FINGERPRINT_ATTRIBUTE = "checked_draws"
_FINGERPRINT_ROW_COUNT = 64


def find_missed_modes(
    idata: xr.DataTree,
    target: Target,
    points: np.ndarray,
    rng: np.random.Generator,
    effort: float,
    evaluations: float,
) -> str | None:
    """Describe the mass that `points`, the draws of `idata`, miss; or return None.

    If `sample` has checked these very draws, its verdict stands, in the result's warnings.
    """
    searcher = ModeSearcher(effort, evaluations)
    attrs = idata["sample_stats"].attrs if "sample_stats" in idata.children else {}
    if (
        effort == 1
        and (stored := attrs.get(FINGERPRINT_ATTRIBUTE)) is not None
        and np.allclose(stored, compute_fingerprint(target, points), rtol=1e-9, atol=0)
    ):
        return None
    return check_modes(target, points, rng, searcher).get_warning(points)


def check_modes(
    target: Target,
    points: np.ndarray,
    rng: np.random.Generator,
    searcher: ModeSearcher,
    deadline: Deadline = NO_DEADLINE,
) -> ModeCheck:
    """Run the search or the pilot chains that `sample` would, with starts among `points` too."""
    try:
        return _explore_from(select_start_rows(points), target, rng, searcher, deadline)
    except Exception as error:
        # The default kernel visits points that the draws' own sampler may never have proposed.
        if not target.calls_python:
            raise
        failure = f"{type(error).__name__} ({str(error).partition('\n')[0]})"
        return ModeCheck(target, searcher, is_made=True, is_complete=False, failure=failure)


def _explore_from(
    starts: np.ndarray,
    target: Target,
    rng: np.random.Generator,
    searcher: ModeSearcher,
    deadline: Deadline,
) -> ModeCheck:
    sampler = Sampler(target, None)
    strategy, pinned = sampler.mode_strategy, np.zeros(len(starts), bool)
    if strategy.jumps:
        mode_check = warm_up(
            sampler,
            rng.spawn(len(starts)),
            starts,
            pinned,
            searcher,
            WarmupOptions(deadline=deadline),
        ).mode_check
        return mode_check._replace(is_external=True)
    if strategy.searched_space and not strategy.is_unimodal:
        context = WarmupContext(starts, pinned, [rng], True, searcher, deadline)
        context.search_modes(strategy.searched_space)
    return ModeCheck(target, searcher, is_made=True)


def compute_fingerprint(target: Target, points: np.ndarray) -> np.ndarray:
    """Return a few numbers that change with the rows of draws, the model or its data.

    `sample` stores them with its verdict, which the evidence then has no need to make again.
    """
    rows = points[np.linspace(0, len(points) - 1, _FINGERPRINT_ROW_COUNT).astype(int)]
    weighted = rows.mean(axis=0) @ np.linspace(1, 2, target.size)
    return np.array([len(points), weighted, target.evaluate_or_neg_inf(rows[::16]).sum()])
