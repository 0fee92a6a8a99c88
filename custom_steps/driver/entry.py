"""`sample` and `resume`: entire chains run in compiled code."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.util import get_random_generator

from custom_steps.adaptation.context import PhaseCallback, WarmupContext, ignore_phase
from custom_steps.bambi_models import warn_if_inner_model
from custom_steps.chain import TUNING_SHARE, Chain
from custom_steps.clock import get_time
from custom_steps.deadline import Deadline
from custom_steps.driver.checkpoint import decode_layout, has_surrogate, read_layout, restore_chains
from custom_steps.driver.completion import StoppingRule, complete_run
from custom_steps.driver.fallback import HmcFallback
from custom_steps.driver.pymc_arguments import parse_pymc_arguments
from custom_steps.driver.resumption import PreviousResult
from custom_steps.driver.run import Run, show_phases
from custom_steps.driver.segments import Job
from custom_steps.driver.simulator_runs import create_run, train_surrogate_run
from custom_steps.driver.simulator_workers import start_workers
from custom_steps.driver.tree import build_example_groups
from custom_steps.driver.variables import ResultOptions
from custom_steps.driver.warm_start import WarmStart
from custom_steps.errors import check_counts, check_target_accept
from custom_steps.mixing import LOG_WEIGHT_STATISTIC
from custom_steps.planning.plan import log_plan
from custom_steps.proposals.surrogate import Surrogate
from custom_steps.runtime.loop import STATISTICS
from custom_steps.sampler import Proposals, Sampler
from custom_steps.search.result import ModeSearchResult
from custom_steps.search.searcher import ModeSearcher, check_search_effort
from custom_steps.simulation import Simulation
from custom_steps.starts import Initvals, create_starts
from custom_steps.target import Target
from custom_steps.target.caching import OwnerCache
from custom_steps.target.graphs import compilation_lock
from custom_steps.target.threads import count_usable_cores, get_blas_controller, use_batch_threads
from custom_steps.warmup import Warmup, WarmupOptions, warm_up

_PRECOMPILED: OwnerCache[None] = OwnerCache()
_NOMINAL_STEPS = 1000
"""The `tune` and `draws` that the mode search's budget assumes if they are None."""


def sample(
    draws: int | None = None,
    *,
    tune: int | None = None,
    chains: int | None = 4,
    cores: int | None = None,
    random_seed: Any = None,
    model: pm.Model | None = None,
    proposal: Proposals = None,
    initvals: Initvals = None,
    var_names: Sequence[str] | None = None,
    progressbar: bool = True,
    quiet: bool = False,
    compute_convergence_checks: bool = True,
    target_ess: float = 1000,
    max_draws: int | None = None,
    max_seconds: float | None = None,
    thin: int = 1,
    target_accept: float | None = None,
    search_effort: float = 1,
    log_likelihood: bool = False,
    executor: Executor | None = None,
    warm_start: xr.DataTree | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    max_evaluations: int | None = None,
    **pymc_arguments: Any,
) -> xr.DataTree:
    """Sample a PyMC model by Metropolis-Hastings, with the whole chain compiled.

    Parameters
    ----------
    draws
        The draws to keep from each chain. If None, sampling continues until every variable has a
        bulk and tail ESS of `target_ess` and an R-hat under 1.01, or until `max_draws`.
    tune
        The number of discarded warmup steps per chain. If None, an adaptive proposal tunes until
        its adaptation converges, and a fixed one takes 1,000 steps.
    chains
        The number of chains. None means, as in PyMC, one for each core and at least two.
    cores
        How many cores the chains and the search for modes use. The draws do not depend on it.
    random_seed
        A seed or a NumPy generator. The draws also depend on the run's requested length, and on
        floating-point rounding, which can differ between freshly compiled and cached code.
    model
        The model, if not the one in context.
    proposal
        A proposal, or a mapping from variables (or tuples of them) to proposals. The default
        depends on the model's structure: `plan_sampler` prints it, and `Auto` overrides it.
    initvals
        Starting values by variable, or a list of them by chain. Other variables are jittered.
    var_names
        The variables and Deterministics to keep; all by default.
    progressbar
        Whether to show progress.
    quiet
        Show no progress, and do not log the kernels that were chosen.
    compute_convergence_checks
        Whether to check convergence and look for missed modes after sampling. If `draws` is None,
        the checks always run.
    target_ess
        The ESS to reach when `draws` is None.
    max_draws
        The maximum number of draws per chain when `draws` is None: by default 100,000, or as many
        as fill 1 GB, not counting large Deterministics or the log likelihood.
    max_seconds
        Return the draws so far after about this long, excluding compilation. Warmup, including the
        search for modes, gets half of it at most. The draws then depend on timing as well as
        on the seed.
    thin
        Keep one step in this many.
    target_accept
        The acceptance rate to which HMC tunes its step size, on any route that uses HMC. A higher
        one gives fewer divergences. Other kernels have no such setting, and ignore it.
    search_effort
        A multiplier, from 1 to 1,000, of the budget of the search for separated modes.
    log_likelihood
        Whether to add the pointwise log likelihood, which `arviz.loo` needs.
    executor
        Any `concurrent.futures` executor, such as a Dask client's, to run the chains on,
        or the calls of a costly Python Op.
    checkpoint
        A file that records each call of the model's Python Ops. The same call of `sample` reads
        them from it, and so continues a run that was killed.
    max_evaluations
        A limit on the calls of the model's Python Ops, including those read from `checkpoint`.
    warm_start
        A result of `sample` or `load` for the same model and proposal, on other data. Its route
        is reused, and so is its tuning wherever that still fits. None of its draws are kept, and
        the checks for other modes and for convergence run as usual.
    **pymc_arguments
        ``idata_kwargs={"log_likelihood": True}`` is honoured. Any other argument of `pm.sample`
        that is not at its default raises an error that names an alternative.

    Returns
    -------
    xarray.DataTree
        As from `pm.sample`. After Ctrl-C it holds the draws so far. An exception raised during
        or after sampling carries them as its attribute ``idata``.
    """
    check_counts(1, draws=draws, chains=chains, cores=cores, max_draws=max_draws, thin=thin)
    check_counts(0, tune=tune)
    check_target_accept(target_accept)
    if not 0 < target_ess < np.inf:
        raise ValueError(f"target_ess must be positive, not {target_ess}")
    if max_seconds is not None and not max_seconds > 0:
        raise ValueError(f"max_seconds must be positive, not {max_seconds}")
    log_likelihood = parse_pymc_arguments(pymc_arguments) or log_likelihood
    chains = chains or max(2, cores or min(4, count_usable_cores()))
    warn_if_inner_model(model)
    steps = (_NOMINAL_STEPS if tune is None else tune) + (draws or _NOMINAL_STEPS) * thin
    check_search_effort(search_effort)
    tune, progressbar = None if tune is None else int(tune), progressbar and not quiet
    with ExitStack() as stack:
        simulation = stack.enter_context(
            Simulation.open(model, proposal, checkpoint, max_evaluations)
        )
        rngs = get_random_generator(simulation.get_seed(random_seed)).spawn(chains)
        with show_phases(progressbar):
            target = Target.from_model(model)
            job = Job(target, simulation.proposal)
            earlier = WarmStart.from_result(warm_start, job.sampler)
            with compilation_lock():
                default_starts = create_starts(target, initvals, rngs)
            starts, pinned = earlier.replace_starts(job.sampler, default_starts)
            simulation.assess(target, starts[0])
            options = ResultOptions.from_arguments(
                target, var_names, thin, log_likelihood, starts[0]
            )
            build_example_groups(options)
            rule = StoppingRule.from_arguments(
                draws, target_ess, max_draws, compute_convergence_checks, options, chains
            )
            if not simulation.uses_surrogate:
                _PRECOMPILED.get_or_build(
                    target,
                    (job.sampler.description, *earlier.rejections),
                    lambda: _precompile(job.sampler, starts, pinned, earlier.rejections),
                )
        stack.enter_context(get_blas_controller().limit(limits=1))
        stack.enter_context(use_batch_threads(cores))
        stack.enter_context(start_workers(simulation, cores, executor))
        start_time = get_time()
        end_time = Deadline(start_time + (max_seconds or np.inf))
        run_settings = options.thin, options.get_columns(), start_time, max_seconds

        def finish_run(run: Run, fallback: HmcFallback | None = None) -> xr.DataTree:
            idata = complete_run(run, rule, options, cores, executor, progressbar, None, fallback)
            return _log_result_plan(run, idata, quiet)

        if simulation.uses_surrogate:
            with simulation.reject_if_unsuited():
                deadline, searcher = end_time.allocate(TUNING_SHARE), ModeSearcher(search_effort)
                with show_phases(progressbar, simulation.evaluator) as report:
                    context = WarmupContext(starts, pinned, rngs, True, searcher, deadline, report)
                    run = train_surrogate_run(
                        simulation, target, context, rule.adaptive, run_settings
                    )
                return finish_run(run)

        search_results: list[tuple[np.ndarray, ModeSearchResult]] = []

        def run_warmup(
            rejections: Mapping[int, str], report: PhaseCallback = ignore_phase
        ) -> Warmup:
            searcher = ModeSearcher(search_effort, chains * steps, earlier_results=search_results)
            deadline = simulation.limit_deadline(end_time.allocate(TUNING_SHARE), TUNING_SHARE)
            options = WarmupOptions(
                tune, deadline, report, target_accept, rejections, earlier.parameters
            )
            warmup = warm_up(job.sampler, rngs, starts, pinned, searcher, options)
            search_results.extend(searcher.results)
            return warmup._replace(plan=simulation.revise_plan(warmup.plan, target))

        with show_phases(progressbar, simulation.evaluator) as report_phase:
            warmup = run_warmup(earlier.rejections, report_phase)
        run = create_run(simulation, job, warmup, *run_settings)
        run.steps_per_ess = earlier.steps_per_ess
        return finish_run(run, HmcFallback(run_warmup))


def _precompile(
    sampler: Sampler, starts: np.ndarray, pinned: np.ndarray, rejections: Mapping[int, str]
) -> None:
    """Compile the kernels before any process is forked."""
    (saved,) = warm_up(
        sampler,
        [np.random.default_rng(0)],
        starts[:1],
        pinned[:1],
        ModeSearcher(),
        WarmupOptions(tune=0, rejections=rejections),
    ).chains
    Chain(sampler.kernel, saved).advance(0)


def resume(
    idata: xr.DataTree,
    draws: int,
    *,
    model: pm.Model | None = None,
    proposal: Proposals = None,
    cores: int | None = None,
    progressbar: bool = True,
    quiet: bool = False,
    compute_convergence_checks: bool = True,
    executor: Executor | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    max_evaluations: int | None = None,
) -> xr.DataTree:
    """Continue a run of `sample`, with each chain's tuned kernel and random stream.

    The draws need not equal those of one longer call of `sample`, whose warmup budgets grow with
    the requested length.

    Parameters
    ----------
    idata
        A result of `sample` or `load`, or a selection of its chains and draws. Each chain
        continues from its last draw. `idata` is not modified.
    draws
        How many more draws to keep from each chain.
    model, proposal
        The same as in the first run: a file holds no code.
    cores, progressbar, quiet, compute_convergence_checks, executor, checkpoint, max_evaluations
        As for `sample`.

    Returns
    -------
    xarray.DataTree
        The previous draws followed by the new ones, and any groups that were added.
    """
    check_counts(1, draws=draws or 0, cores=cores)
    previous = PreviousResult.from_tree(idata)
    with ExitStack() as stack:
        simulation = stack.enter_context(
            Simulation.open(model, proposal, checkpoint, max_evaluations)
        )
        target = Target.from_model(model)
        had_surrogate = simulation.is_allowed and has_surrogate(decode_layout(idata))
        job = Job(target, Surrogate() if had_surrogate else simulation.proposal)
        layout = read_layout(job.sampler, idata)
        names, log_likelihood = previous.get_names(target), previous.has_log_likelihood(target)
        thin, start = layout["settings"]["thin"], layout["chains"][0]["position"]
        simulation.assess(target, start, had_surrogate)
        options = ResultOptions.from_arguments(target, names, thin, log_likelihood, start)
        previous.check_extensible(
            build_example_groups(options), [*STATISTICS, LOG_WEIGHT_STATISTIC]
        )
        rule = StoppingRule.from_arguments(
            draws, 0, None, compute_convergence_checks, options, len(previous.chain_labels)
        )
        stack.enter_context(get_blas_controller().limit(limits=1))
        stack.enter_context(use_batch_threads(cores))
        stack.enter_context(start_workers(simulation, cores, executor))
        warmup = restore_chains(job.sampler, layout, partial(previous.select_chains, target))
        run = create_run(simulation, job, warmup, thin, options.get_columns(), get_time())
        run.chain_labels = previous.chain_labels
        if compute_convergence_checks:
            run.previous_rows = previous.read_positions(target, run.max_full_rows)
        return _log_result_plan(
            run,
            complete_run(run, rule, options, cores, executor, progressbar and not quiet, previous),
            quiet,
        )


def _log_result_plan(run: Run, idata: xr.DataTree, quiet: bool) -> xr.DataTree:
    if not quiet:
        log_plan(run.plan, run.get_active_kernels())
    return idata
