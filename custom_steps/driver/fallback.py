"""Returning to warmup with HMC when a run turns out slow, and keeping the faster of the two."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from custom_steps.driver.checks import check_importance_weights
from custom_steps.driver.run import Run
from custom_steps.mixing import MixingSummary
from custom_steps.planning.candidates import HMC_ROUTES
from custom_steps.runtime.state import State
from custom_steps.warmup import Warmup

# Estimated seconds of further sampling that justify compiling a gradient and tuning HMC.
MIN_REMAINING_SECONDS = 3.0
MIN_COST_PER_ESS = 30  # In evaluations. HMC is seldom cheaper.
MAX_ESS_PER_STEP = 0.5  # Of HMC. It bounds what a round could show, given the cost of a step.
MAX_DRAWS_PER_ESS = 100  # Beyond this the memory budget runs out, however cheap a draw is.
STEP_OVERHEAD_SECONDS, COORDINATE_OVERHEAD_SECONDS = 2e-7, 3e-8
MISSED_TAIL_DISCOUNT = 0.1  # The factor on the ESS of draws that may miss a tail.
MIN_TRIAL_FRACTION = 0.5  # Of the ESS per step that the route's trial required.


class _SuspendedRun(NamedTuple):
    run: Run
    ess: float
    cost_per_ess: float
    draws_per_ess: float


class HmcFallback:
    """Compares the selected route with HMC, by effective draws for each evaluation.

    Parameters
    ----------
    warm_up
        Runs the warmup again, without the candidates for which it is given a reason.
    """

    def __init__(self, warm_up: Callable[[Mapping[int, str]], Warmup]) -> None:
        self._warm_up, self._is_tried = warm_up, False
        self._first: _SuspendedRun | None = None

    @property
    def is_comparing(self) -> bool:
        """Whether HMC is in its first round, with the first route's draws kept."""
        return self._first is not None

    def try_restart(self, run: Run, mixing: MixingSummary, target_ess: float) -> bool:
        """Restart `run` with HMC if its route is slow or may miss a tail. Return whether so."""
        sampler = run.job.sampler
        *earlier, last = sampler.candidates
        is_applicable = last.is_hmc and not HMC_ROUTES.intersection(run.plan.routes)
        if self._is_tried or not is_applicable or not run.can_restart:
            return False
        ess = max(1, mixing.min_ess)
        draws_per_ess, cost_per_ess = _count_draws(run) / ess, _count_evaluations(run) / ess
        evaluation_seconds = sampler.structure.cost.estimate_seconds() + STEP_OVERHEAD_SECONDS
        evaluation_seconds += COORDINATE_OVERHEAD_SECONDS * sampler.target.size
        remaining_seconds = (target_ess - ess) * cost_per_ess * evaluation_seconds
        hmc_cost = MIN_COST_PER_ESS * max(k.space.evaluation_cost for k in last.kernel.iter_tree())
        is_slow = remaining_seconds > MIN_REMAINING_SECONDS and cost_per_ess > hmc_cost
        selected = int(run.chains[0].parameters.weights.argmax())
        has_heavy_weights = bool(check_importance_weights(run))
        may_miss_tail = has_heavy_weights or _contradicts_trial(run, selected, ess)
        is_failing = may_miss_tail or draws_per_ess > MAX_DRAWS_PER_ESS
        if not (is_failing or is_slow):
            return False
        reason = f"it took {draws_per_ess:.0f} draws for each effective one"
        reason = "its importance weights were heavy-tailed" if has_heavy_weights else reason
        self._is_tried = True
        if last.obstacle:
            return False
        reasons = dict.fromkeys(range(len(earlier)), "HMC was tried instead")
        warmup = self._warm_up(reasons | {selected: reason})
        step_cost = sampler.kernel.estimate_cost(warmup.chains[0].parameters)
        if not is_failing and step_cost / MAX_ESS_PER_STEP > cost_per_ess:
            return False
        # If HMC cannot leave these points either, they are modes, which R-hat must see.
        points = run.sticking_points[::-1][: max(1, len(warmup.chains) // 2)]
        for chain, point in zip(warmup.chains, points, strict=False):
            chain.state = State.from_position(point, sampler.target.log_density(point[None])[0])
        discount = MISSED_TAIL_DISCOUNT if may_miss_tail else 1
        self._first = _SuspendedRun(
            run.suspend(), discount * ess, cost_per_ess / discount, draws_per_ess
        )
        run.restart(warmup)
        return True

    def keep_better_route(self, run: Run, mixing: MixingSummary, is_final: bool) -> bool:
        """End the comparison after HMC's first round. Return whether the first route is restored.

        If the round `is_final`, the larger ESS decides. Otherwise the cost of more does, unless
        only HMC can reach the target within the budget of draws.
        """
        assert self._first is not None
        ess = max(1, mixing.min_ess)
        if is_final:
            is_first_better = self._first.ess > ess
        elif _count_draws(run) / ess <= MAX_DRAWS_PER_ESS < self._first.draws_per_ess:
            is_first_better = False
        else:
            is_first_better = self._first.cost_per_ess < _count_evaluations(run) / ess
        if is_first_better and not mixing.converged:
            self.restore_first_route(run)
            return True
        self._first = None
        return False

    def restore_first_route(self, run: Run) -> None:
        """Abandon any comparison, and give `run` the first route's chains and draws."""
        if self._first is not None:
            run.restore(self._first.run)
            self._first = None


def _contradicts_trial(run: Run, candidate_index: int, ess: float) -> bool:
    """Return whether `run` mixes far worse than its trial, as chains that stick in a tail do."""
    sampler = run.job.sampler
    criteria = sampler.candidates[candidate_index].criteria
    required = MIN_TRIAL_FRACTION * max((c.min_efficiency for c in criteria), default=0)
    return ess < required * _count_draws(run) and not sampler.structure.is_log_concave


def _count_draws(run: Run) -> int:
    return run.points.shape[0] * run.points.shape[1]


def _count_evaluations(run: Run) -> float:
    step_cost = run.job.sampler.kernel.estimate_cost(run.chains[0].parameters)
    return _count_draws(run) * run.thin * step_cost
