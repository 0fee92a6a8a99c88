"""Models, broken kernels and the shipped proposals, as the tests and the benchmarks pair them."""

from functools import partial

import numpy as np
import pymc as pm
from scipy import stats

import custom_steps as cs
import ppl_models
from tests.validation.samplers import broken_kernels as broken
from validation.samplers.problems import PROBLEMS, build_problem


def build_untransformed():
    with pm.Model() as model:
        rate = pm.Gamma("rate", 1.5, 1.0, default_transform=None)
        pm.Poisson("y", rate, observed=0)
    return model


def build_discrete():
    with pm.Model() as model:
        switch = pm.Bernoulli("switch", 0.3)
        kind = pm.Categorical("kind", [0.6, 0.3, 0.1])
        count = pm.Poisson("count", 2.5)
        shift = pm.Normal("shift")
        pm.Normal("y", switch + kind + 0.5 * count + shift, 1.5, observed=0.0)
    return model


MODELS = {name: partial(build_problem, name) for name in PROBLEMS} | {
    "untransformed": build_untransformed,
    "discrete": build_discrete,
    "Beta-Bernoulli": partial(ppl_models.beta_bernoulli, successes=49, trials=100, alpha=3, beta=3),
}

BROKEN = {
    "`pm.Metropolis` with Exp(1) - 1 steps": (broken.skewed_stock_metropolis, "Beta-Bernoulli"),
    "Hastings term missing": (broken.HastingsMissing, "unit_interval"),
    "Hastings term reversed": (broken.HastingsReversed, "unit_interval"),
    "Jacobian missing": (broken.JacobianMissing, "unit_interval"),
    "Jacobian doubled": (broken.JacobianDoubled, "unit_interval"),
    "cached density never updated": (broken.CacheNeverUpdated, "unit_interval"),
    "cached density updated on rejection": (broken.CacheUpdatedOnRejection, "unit_interval"),
    "prior ignored": (broken.PriorIgnored, "unit_interval"),
    "prior counted twice": (broken.PriorCountedTwice, "unit_interval"),
    "data ignored": (broken.DataIgnored, "unit_interval"),
    "likelihood to the power 0.8": (broken.LikelihoodTempered, "unit_interval"),
    "clipped at a bound": (broken.ClippedAtBound, "unit_interval"),
    "redrawn until inside the bounds": (broken.RedrawnUntilInside, "untransformed"),
    "random number reused": (broken.RandomNumberReused, "unit_interval"),
    "retried until accepted": (broken.RetriedUntilAccepted, "correlated"),
    "step size depends on the state": (broken.ScaleDependsOnState, "unit_interval"),
    "adapts to recent draws for ever": (broken.AdaptsForEver, "unit_interval"),
    "log of the uniform forgotten": (broken.LogOfUniformForgotten, "unit_interval"),
    "log ratio times 0.85": (broken.RatioDamped, "unit_interval"),
    "1 candidate in 25 always accepted": (broken.SometimesUnchecked, "unit_interval"),
    "steps off centre by 0.05 sd": (broken.StepsOffCentre, "unit_interval"),
    "Langevin with no reverse density": (broken.ReverseDensityMissing, "unit_interval"),
    "leapfrog that is not reversible": (broken.IntegratorNotReversible, "unit_interval"),
}


def multiply(x, rng):
    return x * np.exp(0.8 * rng.normal(size=x.size))


def log_multiply(x, y):
    return np.sum(-0.5 * (np.log(y / x) / 0.8) ** 2 - np.log(y))


# Every proposal that ships, with the models whose units it suits.
PROPOSALS = {
    "the default": (None, ["simplex", "positive", "correlated"]),
    "the default, discrete variables": (None, ["discrete"]),
    "`RandomWalk()`": (cs.RandomWalk(), ["correlated", "unit_interval", "simplex"]),
    "`RandomWalk(scale)`": (cs.RandomWalk(0.3), ["unit_interval"]),
    "`RandomWalk`, uniform": (cs.RandomWalk(1.5, step="uniform"), ["positive"]),
    "`RandomWalk(cov=)`": (cs.RandomWalk(cov=[[2.0, -0.8], [-0.8, 0.8]]), ["correlated"]),
    "`Independent(dist)`": (cs.Independent(stats.beta(1.2, 2)), ["unit_interval"]),
    "`Independent()`": (cs.Independent(), ["positive", "real", "simplex"]),
    "`FromPrior()`": (cs.FromPrior(), ["simplex", "unit_interval", "correlated"]),
    "`Langevin()`": (cs.Langevin(), ["positive", "correlated"]),
    "`Hamiltonian()`": (cs.Hamiltonian(), ["positive", "simplex", "correlated"]),
    "`Proposer`": (cs.Proposer(multiply, log_multiply), ["positive"]),
    "`Mixture`": (
        cs.Mixture([(2, cs.RandomWalk(0.2)), (1, cs.Independent(stats.beta(2, 2)))]),
        ["unit_interval"],
    ),
}


def make_step_factory(proposal):
    return lambda model: cs.MetropolisHastings(proposal=proposal)
