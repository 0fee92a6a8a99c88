"""Time each kind of model through each interface, at a usual size and at ten times that.

    uv run python -m benchmarks.interfaces [KIND ...]

Each kind runs in a process that starts with empty caches. No other benchmark uses these models.
"""

import logging
import sys
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

import custom_steps as cs
import validation
from benchmarks.measuring import run_python, time_call
from benchmarks.tables import print_table

Rng = np.random.Generator


def survival(rng: Rng, scale: int) -> None:
    x = rng.normal(size=(500 * scale, 4))
    times = np.exp(x @ [0.5, -0.3, 0, 0.2]) * rng.weibull(1.5, len(x))
    length = pm.math.exp(pm.Normal("a") + x @ pm.Normal("b", shape=4))
    waiting = pm.Weibull.dist(pm.LogNormal("shape"), length)
    pm.Censored("t", waiting, upper=2, observed=np.minimum(times, 2))


def rhythm(rng: Rng, scale: int) -> None:
    t = rng.uniform(0, 20, 60 * scale)
    rate = pm.math.exp(pm.Normal("a") + pm.Normal("b") * pm.math.cos(pm.Uniform("f", 0, 6) * t))
    pm.Poisson("y", rate, observed=rng.poisson(np.exp(1 + 0.7 * np.cos(2.3 * t))))


def counts_by_site(rng: Rng, scale: int) -> None:
    sites = 40 * scale
    site, x = rng.integers(sites, size=12 * sites), rng.normal(size=12 * sites)
    mean = np.exp(1 + 0.4 * x + rng.normal(0, 0.6, sites)[site])
    effect = pm.Normal("effect", pm.Normal("a"), pm.HalfNormal("sd"), shape=sites)
    mu, y = pm.math.exp(effect[site] + pm.Normal("b") * x), rng.negative_binomial(4, 4 / (4 + mean))
    pm.NegativeBinomial("y", mu=mu, alpha=pm.Gamma("alpha", 2, 0.3), observed=y)


def raters(rng: Rng, scale: int) -> None:
    sizes, rows = {"item": 60 * scale, "rater": 15}, 400 * scale
    mean, y = pm.Normal("a"), rng.standard_t(5, rows)
    for name, size in sizes.items():
        codes = rng.integers(size, size=rows)
        mean += pm.HalfNormal(f"{name}_sd") * pm.Normal(name, shape=size)[codes]
        y += rng.normal(0, 0.8, size)[codes]
    pm.StudentT("y", nu=5, mu=mean, sigma=pm.HalfNormal("sigma"), observed=y)


def classes(rng: Rng, scale: int) -> None:
    y = rng.poisson(rng.choice([1, 7, 20], 200 * scale))
    label = pm.Categorical("label", pm.Dirichlet("w", np.ones(3)), shape=len(y))
    pm.Poisson("y", pm.LogNormal("rate", [0, 2, 3], 0.3)[label], observed=y)


def lasso(rng: Rng, scale: int) -> None:
    x = rng.normal(size=(400 * scale, 80)) + rng.normal(size=(400 * scale, 1))
    beta = pm.Laplace("beta", 0, pm.HalfNormal("scale"), shape=80)
    y = x[:, :5].sum(axis=1) + rng.normal(size=len(x))
    pm.Normal("y", x @ beta, pm.HalfNormal("sigma"), observed=y)


KINDS = {
    define.__name__: define for define in (survival, rhythm, counts_by_site, raters, classes, lasso)
}
OPTIONS: dict[str, dict[str, Any]] = {
    "Langevin": {"proposal": cs.Langevin()},
    "Hamiltonian": {"proposal": cs.Hamiltonian()},
    "RandomWalk": {"proposal": cs.RandomWalk()},
    "search_effort=10": {"search_effort": 10},
    "max_seconds=1": {"max_seconds": 1, "target_ess": 1e6},
    "thin=10": {"thin": 10},
    "log_likelihood": {"log_likelihood": True},
}


def time_with_warnings(work: Callable[[], Any]) -> tuple[Any, str]:
    """Return the result and its seconds, with a star if it was warned of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", cs.ConvergenceWarning)
        result, seconds = time_call(work)
    return result, f"{seconds:.2f}{'*' * bool(caught)}"


def time_interfaces(model: pm.Model, directory: str, options: bool) -> dict[str, str]:
    common = {"model": model, "random_seed": 1, "quiet": True}
    idata, seconds = time_with_warnings(lambda: cs.sample(**common))
    calls = {
        "pm.sample": lambda: pm.sample(step=cs.MetropolisHastings(model=model), chains=4, **common),
        "convergence": lambda: validation.convergence(idata),
        "log_evidence": lambda: validation.log_evidence(idata, model, random_seed=1),
        "report": lambda: validation.report(idata, f"{directory}/report.html"),
    }
    for name, extra in OPTIONS.items() if options else ():
        calls[name] = lambda extra=extra: cs.sample(**common, **extra)
    return {"cs.sample": seconds} | {
        name: time_with_warnings(call)[1] for name, call in calls.items()
    }


def build_table(kind: str) -> pd.DataFrame:
    columns = {}
    with tempfile.TemporaryDirectory() as directory:
        for scale, names in ((1, ("cold", "warm")), (10, ("10 x, new", "10 x, warm"))):
            with pm.Model() as model:
                KINDS[kind](np.random.default_rng(7), scale)
            columns |= {
                name: time_interfaces(model, directory, kind == "survival") for name in names
            }
    return pd.DataFrame(columns).rename_axis(kind).reset_index()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        logging.disable(logging.WARNING)
        print_table(build_table(sys.argv[2]))
    else:
        for kind in sys.argv[1:] or KINDS:
            with tempfile.TemporaryDirectory() as cache:
                caches = {"NUMBA_CACHE_DIR": cache, "PYTENSOR_FLAGS": f"base_compiledir={cache}"}
                print(
                    run_python("-m", "benchmarks.interfaces", "--here", kind, **caches), flush=True
                )
