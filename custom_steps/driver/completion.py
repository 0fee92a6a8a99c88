"""Running chains until a stopping rule is met, and building the result however the run ends."""

import json
from concurrent.futures import Executor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from math import ceil

import numpy as np
import psutil
import xarray as xr

from custom_steps.audit import FINGERPRINT_ATTRIBUTE, compute_fingerprint
from custom_steps.clock import get_time
from custom_steps.driver import checkpoint
from custom_steps.driver.checks import check_importance_weights, check_run, complete_mode_check
from custom_steps.driver.fallback import HmcFallback
from custom_steps.driver.refitting import try_refit
from custom_steps.driver.resumption import PreviousResult
from custom_steps.driver.run import Run, create_progress_bar
from custom_steps.driver.tree import build_groups, build_tree
from custom_steps.driver.variables import Arrays, ResultOptions, compute_variables
from custom_steps.errors import ConvergenceWarning, DensityWarning, InterruptWarning, warn_at_caller
from custom_steps.kernels.relabelling import Relabelling
from custom_steps.mixing import MixingSummary
from custom_steps.runtime.loop import STATISTICS
from custom_steps.target import Variable
from custom_steps.target.threads import count_usable_cores

_FIXED_LENGTH_ESS = 400
"""The ESS below which a run of a given length warns."""
_DRAWS_PER_ESS, _EXPENSIVE_DRAWS_PER_ESS = 3, 2
"""Set the first round's length: long enough that most runs are checked only once."""
_MIN_DRAWS, _MIN_EXPENSIVE_DRAWS, _MIN_WARM_DRAWS = 1000, 100, 400
_GROWTH_MARGIN, _MIN_GROWTH = 1.4, 1.5
"""The margin keeps an overestimated ESS from ending the run."""
_WARM_MARGIN = 1.7
"""On the length that an earlier run predicts, since a second round costs another check."""
_MAX_ESS_SURPLUS = 3
"""Heavy-tailed importance weights extend a run until its ESS is this multiple of the target."""
_EARLY_STOP_RATIO, _EARLY_STOP_ROUNDS = 2, 2
"""A run stops once it is projected to need this multiple of its budget in this many rounds."""
_COSTLY_STEP = 500
"""If a step takes more evaluations, one such round is enough."""
_BUDGET_DRAWS, _BUDGET_BYTES = 100_000, 2**30
_SORTED_PREFIX = "sorted "
_MAX_MEMORY_FRACTION = 0.5
"""Of the available memory, for the arrays that are computed after an adaptive run."""


@dataclass(frozen=True)
class StoppingRule:
    """Stop after `max_draws` per chain or, if `adaptive`, once the chains reach `target_ess`."""

    max_draws: int
    target_ess: float
    adaptive: bool
    check_convergence: bool

    @classmethod
    def from_arguments(
        cls,
        draws: int | None,
        target_ess: float,
        max_draws: int | None,
        check_convergence: bool,
        options: ResultOptions,
        chain_count: int,
    ) -> StoppingRule:
        """Create the rule, or raise MemoryError if its draws cannot fit in memory."""
        draw_bytes = chain_count * options.count_sampling_bytes()
        budget = int(np.clip(_BUDGET_BYTES // draw_bytes, _MIN_DRAWS, _BUDGET_DRAWS))
        limit = int(draws or max_draws or budget)
        deferred_bytes = chain_count * sum(options.count_deferred_bytes().values())
        required = limit * draw_bytes + (draws or 0) * deferred_bytes
        if required > (available := psutil.virtual_memory().available):
            raise MemoryError(
                f"{limit:,} draws per chain need {required / 1e9:,.1f} GB of memory, and "
                f"{available / 1e9:,.1f} GB is available. Lower draws or max_draws (with thin= for "
                "the same run length), or pass var_names=."
            )
        if draws:
            return cls(limit, _FIXED_LENGTH_ESS, False, check_convergence)
        return cls(limit, target_ess, True, True)


def complete_run(
    run: Run,
    rule: StoppingRule,
    options: ResultOptions,
    cores: int | None,
    executor: Executor | None,
    progressbar: bool,
    previous: PreviousResult | None = None,
    fallback: HmcFallback | None = None,
) -> xr.DataTree:
    """Sample until `rule` is met, build the result and warn of its problems.

    After an interrupt the draws so far are returned. Any exception carries them as ``idata``.
    """
    idata, sampled = None, False
    try:
        monitored, mixing = _sample_until(
            rule, run, options, cores, executor, progressbar, fallback
        )
        sampled = True
        fitted = _fit_to_memory(run, rule, options)
        posterior = monitored
        if list(monitored) != fitted.names:
            posterior = compute_variables(run, fitted.names)
        idata = _build_result(run, posterior, fitted, previous)
        if previous is not None:
            monitored = {name: idata["posterior"][name].to_numpy() for name in monitored}
        _report_nan_densities(run, idata)
        if rule.check_convergence:
            _report_convergence(run, idata, mixing or _summarize_mixing(run, monitored, rule))
    except (KeyboardInterrupt, Exception) as error:
        interrupted, omitted = isinstance(error, KeyboardInterrupt), ""
        if idata is None:
            if fallback:
                fallback.restore_first_route(run)
            run.truncate_chains()
            if not run.chains:
                raise
            idata, omitted = _recover_result(run, rule, options, previous, sampled and interrupted)
        size = "{draw:,} draws from each of {chain} chains".format_map(idata["posterior"].sizes)
        if interrupted:
            message = f"Interrupted: the result holds {size}, not checked for convergence."
            warn_at_caller(message + omitted, InterruptWarning)
            return idata
        error.idata = idata  # type: ignore[union-attr]
        error.add_note(f"The exception's attribute `idata` holds {size}.{omitted}")
        raise
    return idata


def _sample_until(
    rule: StoppingRule,
    run: Run,
    options: ResultOptions,
    cores: int | None,
    executor: Executor | None,
    progressbar: bool,
    fallback: HmcFallback | None,
) -> tuple[Arrays, MixingSummary | None]:
    """Return the monitored variables, and their summary if it showed convergence."""
    with ExitStack() as stack:
        worker_count = min(len(run.chains), cores or count_usable_cores())
        pool = stack.enter_context(run.create_executor(executor, worker_count))
        bar = stack.enter_context(create_progress_bar()) if progressbar else None
        target = run.job.sampler.target
        expensive = target.calls_python or target.has_large_data
        draws_per_ess = _EXPENSIVE_DRAWS_PER_ESS if expensive else _DRAWS_PER_ESS
        draws = ceil(draws_per_ess * rule.target_ess / len(run.chains))
        draws = first_draws = max(_MIN_EXPENSIVE_DRAWS if expensive else _MIN_DRAWS, draws)
        if run.steps_per_ess:
            expected = _WARM_MARGIN * rule.target_ess * run.steps_per_ess / run.thin
            draws = max(ceil(expected / len(run.chains)), min(_MIN_WARM_DRAWS, first_draws))
            draws = min(draws, int(run.max_growth * first_draws))
        rounds_over_budget, is_refitted = 0, False
        while True:
            draws = min(draws, rule.max_draws) if rule.adaptive else rule.max_draws
            run.extend(draws, pool, bar, local=executor is None)
            monitored = compute_variables(run, options.monitored_names)
            is_final = draws == rule.max_draws or run.timed_out
            if is_final and not (fallback and fallback.is_comparing):
                return monitored, None
            mixing = _summarize_mixing(run, monitored, rule, per_variable=False)
            if fallback and fallback.is_comparing:
                if fallback.keep_better_route(run, mixing, is_final):
                    monitored = compute_variables(run, options.monitored_names)
                    mixing = _summarize_mixing(run, monitored, rule, per_variable=False)
                    draws = run.points.shape[1]
                if is_final:
                    return monitored, None
            step_count = run.thin * len(run.chains) * draws
            run.steps_per_ess = step_count / float(np.clip(mixing.min_ess, 1, step_count))
            if mixing.converged and not check_importance_weights(run):
                return monitored, mixing
            if fallback:
                run.record_sticking_points()
            if fallback and not is_refitted and (is_refitted := try_refit(run, mixing)):
                continue
            if fallback and fallback.try_restart(run, mixing, rule.target_ess):
                draws, rounds_over_budget = first_draws, 0
                continue
            ess_ratio = rule.target_ess / max(1, mixing.min_ess)
            if mixing.converged and ess_ratio < 1 / _MAX_ESS_SURPLUS:
                return monitored, mixing
            over_budget = draws * ess_ratio > _EARLY_STOP_RATIO * rule.max_draws
            rounds_over_budget = rounds_over_budget + 1 if over_budget else 0
            step_cost = run.job.sampler.kernel.estimate_cost(run.chains[0].parameters)
            if rounds_over_budget >= (1 if step_cost > _COSTLY_STEP else _EARLY_STOP_ROUNDS):
                warn_at_caller(
                    f"Sampling stopped early: an ESS of {rule.target_ess:,.0f} would take over "
                    f"{draws * ess_ratio:,.0f} draws per chain, and max_draws is "
                    f"{rule.max_draws:,}.",
                    ConvergenceWarning,
                )
                return monitored, None
            if bar is not None:
                status = f"ESS {mixing.min_ess:,.0f} of {rule.target_ess:,.0f}"
                bar.update(bar.task_ids[0], ess=status)
            growth = np.clip(_GROWTH_MARGIN * ess_ratio, _MIN_GROWTH, run.max_growth)
            draws = ceil(draws * growth)
            # Only a round that is mostly new can afford to discard the draws so far.
            if fallback and growth == run.max_growth and draws <= rule.max_draws:
                try_refit(run, mixing)


def _summarize_mixing(
    run: Run, monitored: Arrays, rule: StoppingRule, per_variable: bool = True
) -> MixingSummary:
    """Diagnose `monitored` and the free variables that the result omits."""
    target = run.job.sampler.target
    omitted = [variable for variable in target.variables if variable.name not in monitored]
    total_draws = max((values.shape[1] for values in monitored.values()), default=0)
    if run.points.shape[1] < min(_MIN_DRAWS, total_draws):
        omitted = []  # A resumed run has only their new draws, which are too few.
    draws = compute_variables(run, [v.name for v in omitted if run.is_fully_stored(v)])
    draws |= {v.name: run.get_stored_draws(v) for v in omitted if not run.is_fully_stored(v)}
    if run.points.shape[1] >= min(_MIN_DRAWS, total_draws):
        draws |= _get_sorted_components(run)
    free_names = {variable.name for variable in target.variables}
    draws |= monitored
    for variable in target.variables:  # An overflow to inf has no rank, unlike its logarithm.
        if variable.transformed and np.isinf(draws.get(variable.name, 0)).any():
            draws[variable.name] = run.get_stored_draws(variable)
    return MixingSummary.from_draws(draws, free_names, rule.target_ess, per_variable)


def _get_sorted_components(run: Run) -> Arrays:
    """Return label-invariant draws, since relabelling makes even a stuck chain appear to mix."""
    variables: list[Variable] = []
    for kernel in run.get_active_kernels():
        if isinstance(kernel, Relabelling):
            variables += [v for v in kernel.space.block.variables if not v.discrete]
    if not variables:
        return {}
    points = run.get_full_draws()[0]
    rows = run.job.sampler.kernel.remove_symmetry(points.reshape(-1, points.shape[-1]))
    return {_SORTED_PREFIX + v.name: rows.reshape(points.shape)[..., v.columns] for v in variables}


def _fit_to_memory(run: Run, rule: StoppingRule, options: ResultOptions) -> ResultOptions:
    """Omit, largest first, the deferred arrays that an adaptive run has made too long to hold."""
    if not rule.adaptive:  # The memory was checked before sampling.
        return options
    draw_count = run.points.shape[0] * run.points.shape[1]
    sizes = {name: draw_count * size for name, size in options.count_deferred_bytes().items()}
    required, limit = sum(sizes.values()), _MAX_MEMORY_FRACTION * psutil.virtual_memory().available
    omitted = []
    while sum(sizes.values()) > limit:
        omitted.append(max(sizes, key=sizes.__getitem__))
        del sizes[omitted[-1]]
    if not omitted:
        return options
    warn_at_caller(
        f"The result omits {', '.join(name or 'the log likelihood' for name in omitted)}: "
        f"{draw_count:,} draws would need {required / 1e9:,.1f} GB, and the limit is "
        f"{limit / 1e9:,.1f} GB. Apply pm.compute_deterministics or pm.compute_log_likelihood to "
        "a subset, such as idata.isel(draw=slice(None, None, 10)).",
        UserWarning,
    )
    return options.omit(omitted)


def _build_result(
    run: Run, posterior: Arrays, options: ResultOptions, previous: PreviousResult | None
) -> xr.DataTree:
    model = run.job.sampler.target.model
    attrs = {
        "sampling_time": get_time() - run.start_time,
        "deterministics": json.dumps([variable.name for variable in model.deterministics]),
        "plan": str(run.plan),
        "kernels": "; ".join(map(str, run.get_active_kernels())),
        "tuning_steps": max(chain.tune or 0 for chain in run.chains),
    }
    groups = build_groups(run, posterior, options.log_likelihood, attrs)
    run.annotate_statistics(groups["sample_stats"])
    groups[checkpoint.GROUP] = checkpoint.serialize_state(run)
    return build_tree(groups) if previous is None else previous.extend(groups)


def _recover_result(
    run: Run,
    rule: StoppingRule,
    options: ResultOptions,
    previous: PreviousResult | None,
    free_only: bool,
) -> tuple[xr.DataTree, str]:
    """Build a result from whatever can be computed, and describe what it omits."""
    free_names = {variable.name for variable in run.job.sampler.target.variables}
    derived = [name for name in options.names if name not in free_names]
    failures = dict.fromkeys(derived, "interrupted")
    if not free_only:
        with suppress(KeyboardInterrupt):  # A second interrupt skips the Deterministics.
            try:
                fitted = _fit_to_memory(run, rule, options)
                posterior = compute_variables(run, fitted.names)
                return _build_result(run, posterior, fitted, previous), ""
            except Exception:  # The causes are identified one by one, and reported.
                failures = _find_failures(run, derived, options.monitored_names)
    descriptions = [f"{name} ({reason})" for name, reason in failures.items()]
    descriptions += ["the log likelihood"] * options.log_likelihood
    reduced = options.omit([*failures, None])
    idata = _build_result(run, compute_variables(run, reduced.names), reduced, previous)
    return idata, f" It omits {', '.join(descriptions)}." if descriptions else ""


def _find_failures(run: Run, names: list[str], small_names: list[str]) -> dict[str, str]:
    """Return the reason to omit each of `names` that is large or that cannot be computed."""
    failures = {}
    for name in names:
        if name not in small_names:
            failures[name] = "too large to retry"
            continue
        try:
            compute_variables(run, [name])
        except Exception as error:
            failures[name] = f"{type(error).__name__}: {str(error).partition('\n')[0]}"
    return failures


def _report_nan_densities(run: Run, idata: xr.DataTree) -> None:
    if run.nan_densities:
        idata["sample_stats"].attrs["nan_densities"] = run.nan_densities
        warn_at_caller(
            f"The model's log density was NaN at {run.nan_densities:,} candidates, which were "
            "rejected (see sample_stats['nan_density']). The posterior excludes that region.",
            DensityWarning,
        )


def _report_convergence(run: Run, idata: xr.DataTree, mixing: MixingSummary) -> None:
    complete_mode_check(run, has_mixed=not mixing.get_warning())
    target = run.job.sampler.target
    if run.mode_check.is_made and run.mode_check.is_complete and len(run.columns) == target.size:
        fingerprint = compute_fingerprint(target, run.points.reshape(-1, target.size))
        idata["sample_stats"].attrs[FINGERPRINT_ATTRIBUTE] = fingerprint
    # A resumed result keeps its warning until the new draws are at least half of it.
    previous_warning = idata["sample_stats"].attrs.pop("warnings", None)
    is_superseded = 2 * run.points.shape[1] >= idata["posterior"].sizes["draw"]
    if run_warning := check_run(run) or (None if is_superseded else previous_warning):
        idata["sample_stats"].attrs["warnings"] = run_warning
    elif any(name.startswith(_SORTED_PREFIX) for name in mixing.names) and mixing.get_warning():
        # Diagnostics of the stored draws, which are not sorted, may not show the failure.
        idata["sample_stats"].attrs["warnings"] = mixing.get_warning()
    if divergence_count := np.count_nonzero(run.statistics[..., STATISTICS.index("diverging")]):
        kernels = [kernel for kernel in run.get_hmc_kernels() if kernel.can_diverge]
        remedies = dict.fromkeys(text for k in kernels for text in k.get_divergence_remedies())
        warn_at_caller(
            f"{divergence_count:,} draws had divergences (see sample_stats['diverging']), so a "
            f"narrow part of the posterior may be missing. {' '.join(remedies)}",
            ConvergenceWarning,
        )
    if messages := list(filter(None, (mixing.get_warning(), run_warning))):
        warn_at_caller(" ".join(messages), ConvergenceWarning)
