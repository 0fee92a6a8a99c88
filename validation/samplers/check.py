"""Exact tests that a step method leaves the posterior invariant."""

from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from functools import cache, partial
from typing import Any, Literal

import numpy as np
import pandas as pd
import pymc as pm

from .function_runner import FunctionRunner, KernelFunction
from .problems import PROBLEMS, build_problem
from .quantities import Quantities, UserQuantities
from .runner import Runner
from .scipy_target import ScipyTarget, is_scipy_distribution
from .sequential import WORST_FIRST, SamplerCheck, run_kernel_check
from .simulation import Joint
from .stale import ObservedPosterior, explain_failure, follows_data
from .step_runner import MakeStep, StepRunner
from .testbed import Testbed
from .trial import Settings, check_no_point_masses
from .workers import Workers

_POPULATION_SIZE = 12
# Runs on each model for a kernel that evaluates the density once a step. The built-in problems
# differ mainly in their Jacobians, which a step can get wrong and a plain function cannot, so a
# function's runs are divided among them.
_STEP_RUNS, _FUNCTION_RUNS = 8000, 5000


def check_sampler(
    make_step: MakeStep,
    model: pm.Model | str | None = None,
    *,
    reversible: bool = False,
    quantities: UserQuantities | None = None,
    level: float = 1e-5,
    replicates: int | None = None,
    steps: int = 8,
    tune: int | None = None,
    random_seed: int | np.random.Generator | None = None,
    executor: Executor | None = None,
    progressbar: bool = True,
) -> SamplerCheck:
    """Test whether a step method leaves the posterior invariant.

    Parameters and data are drawn together from the model, so the parameters are an exact draw
    from the posterior given those data. After any number of correct steps they still are.

    Parameters
    ----------
    make_step
        Takes a copy of the model, and returns a step method for it or a list of them. It is
        called in the copy's context, once for each model and again to explain a failure.
    model
        A model that can be simulated, or the name of a built-in problem. By default, all of those.
    reversible
        Whether one step satisfies detailed balance. Adds the rank test, which tests that too.
    quantities
        More test quantities, by name. Each takes a dict of one draw's variables and data.
    level
        Upper bound on the probability of failing a correct kernel, over all models and tests.
    replicates
        The minimum runs per model for a pass. By default 1,000 to 8,000, more for a cheaper
        step. Up to eight times as many are made while a fault is suspected.
    steps
        The length of each run.
    tune
        Tuning steps, taken on separate data and frozen before the runs. By default as many as the
        step asks for, and at least 300.
    random_seed
        Fixes the result, with or without an executor.
    executor
        Where to run the replicates.
    progressbar
        Whether to show progress.

    References
    ----------
    Gandy and Scott (2020), Unit testing for MCMC and other Monte Carlo methods, arXiv:2001.06465.
    """
    if not callable(make_step):
        raise TypeError("make_step must be a function of the model, such as lambda m: pm.Slice()")
    settings = Settings(steps, tune, reversible, replicates, level, _STEP_RUNS)
    rng = np.random.default_rng(random_seed)

    def make_factory(joint: Any) -> Callable[[], Runner]:
        return partial(StepRunner, make_step, joint.original, joint.draw(rng, _POPULATION_SIZE))

    remedy = (
        "Read the data at every step with validation.observed(model, name), and do not compile "
        "them in, as get_jaxified_logp does. Or test the kernel as a function, with check_kernel."
    )
    workers = partial(_create_workers, make_factory, executor, progressbar)
    return _run_checks(_get_testbeds(model), workers, quantities, settings, rng, remedy)


def check_kernel(
    step: KernelFunction,
    model: Any = None,
    *,
    backend: Literal["numpy", "jax"] = "numpy",
    reversible: bool = False,
    quantities: UserQuantities | None = None,
    level: float = 1e-5,
    replicates: int | None = None,
    steps: int = 8,
    tune: int | None = None,
    random_seed: int | np.random.Generator | None = None,
    executor: Executor | None = None,
    progressbar: bool = True,
) -> SamplerCheck:
    """Test whether a plain function leaves its target invariant, by `check_sampler`'s tests.

    Parameters
    ----------
    step
        ``step(log_density, x, rng)`` returns the next ``x``, a flat unconstrained array.
        ``log_density(x)`` is this replicate's posterior and ``log_density.gradient(x)`` its
        gradient. Both change from one run to the next, so `step` must not keep their values.
    model
        As in `check_sampler`, or a SciPy distribution, on whose constrained scale ``x`` then is.
    backend
        With ``"jax"``, ``log_density`` can be traced and ``rng`` is a key. `step` is compiled
        once, in double precision, and vectorised over the replicates.
    replicates
        The minimum runs per model for a pass. By default 1,000 to 5,000, more if a step
        evaluates few densities, and 1,000 on each of the built-in problems.
    tune
        Steps to take on separate data before the runs; by default none.
    reversible, quantities, level, steps, random_seed, executor, progressbar
        As in `check_sampler`.
    """
    if not callable(step):
        raise TypeError(f"step must be a function step(log_density, x, rng), not {step!r}")
    if backend not in ("numpy", "jax"):
        raise ValueError(f"backend must be 'numpy' or 'jax', not {backend!r}")
    runner_class: Callable[..., Runner] = FunctionRunner
    if backend == "jax":
        from .jax_runner import JaxRunner as runner_class
    runs = _FUNCTION_RUNS // (len(PROBLEMS) if model is None else 1)
    settings = Settings(steps, tune, reversible, replicates, level, runs)
    testbeds: Mapping[str, Testbed] = (
        {"the distribution": ScipyTarget(model)}
        if is_scipy_distribution(model)
        else _get_testbeds(model)
    )
    workers = partial(
        _create_workers, lambda testbed: partial(runner_class, step, testbed), executor, progressbar
    )
    remedy = "Use only the log_density that each call is given, or pass a SciPy distribution."
    rng = np.random.default_rng(random_seed)
    return _run_checks(testbeds, workers, quantities, settings, rng, remedy)


def _get_testbeds(model: pm.Model | str | None) -> dict[str, Joint]:
    if model is None or isinstance(model, str):
        return {
            name: _get_built_in_joint(name) for name in (PROBLEMS if model is None else [model])
        }
    return {"the model": Joint(model)}


@cache
def _get_built_in_joint(name: str) -> Joint:
    return Joint(build_problem(name))


def _create_workers(
    make_factory: Callable[[Testbed], Callable[[], Runner]],
    executor: Executor | None,
    progressbar: bool,
    name: str,
    testbed: Testbed,
) -> Workers:
    return Workers(make_factory(testbed), executor, name if progressbar else None)


def _run_checks(
    testbeds: Mapping[str, Testbed],
    create_workers: Callable[[str, Testbed], Workers],
    quantities: UserQuantities | None,
    settings: Settings,
    rng: np.random.Generator,
    remedy: str,
) -> SamplerCheck:
    """Test the kernel on each testbed in turn, as far as the first failure."""
    shared, checks = replace(settings, level=settings.level / len(testbeds)), {}
    for name, testbed in testbeds.items():
        check_no_point_masses(testbed, rng)
        workers = create_workers(name, testbed)
        checks[name] = check = run_kernel_check(
            workers, Quantities(testbed, quantities), shared, rng
        )
        if check.verdict != "fail":
            continue
        if isinstance(testbed, Joint) and testbed.data and not follows_data(workers, testbed, rng):
            retest = None
            if (observed_posterior := ObservedPosterior(testbed.original)).is_tractable:
                workers = create_workers(f"{name}, own data", observed_posterior)
                retest = run_kernel_check(
                    workers, Quantities(observed_posterior, quantities), shared, rng
                )
            checks[name] = explain_failure(check, retest, remedy)
        break
    return _merge_checks(checks, settings.level)


def _merge_checks(checks: Mapping[str, SamplerCheck], level: float) -> SamplerCheck:
    """Report the worst of the problems, with p-values that allow for all of them."""
    name = min(checks, key=lambda name: WORST_FIRST.index(checks[name].verdict))
    worst = checks[name]
    findings = pd.concat([check.findings.assign(problem=key) for key, check in checks.items()])
    findings["p_value"] = np.minimum(findings["p_value"] * level / worst.level, 1)
    columns = ["problem", "quantity", "direction", "test", "p_value"]
    where = ", ".join(checks) if worst.verdict == "pass" else name
    return replace(
        worst,
        reason=f"on {where}, {worst.reason}",
        level=level,
        replicates=sum(check.replicates for check in checks.values()),
        findings=findings[columns].sort_values("p_value", kind="stable", ignore_index=True),
        movement=float(np.min([check.movement for check in checks.values()])),
    )
