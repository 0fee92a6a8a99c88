"""Models with discrete variables or group effects, and their evidence by other means."""

from itertools import product
from typing import NamedTuple

import numpy as np
import pymc as pm
from scipy import linalg, stats
from scipy.special import betaln, expit, gammaln, logsumexp, roots_legendre


class EvidenceProblem(NamedTuple):
    model: pm.Model
    log_evidence: float


def _create_grid(low: float, high: float, count: int = 60) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Legendre nodes and log weights."""
    nodes, weights = roots_legendre(count)
    return low + (high - low) * (nodes + 1) / 2, np.log(weights * (high - low) / 2)


def change_point() -> EvidenceProblem:
    y = np.random.default_rng(0).poisson(np.repeat([3.0, 1.2], [25, 35]))
    with pm.Model() as model:
        rates, index = pm.Exponential("rates", 1, shape=2), pm.DiscreteUniform("at", 0, len(y))
        pm.Poisson("y", pm.math.where(np.arange(len(y)) < index, rates[0], rates[1]), observed=y)
    terms = [
        sum(gammaln(part.sum() + 1) - (part.sum() + 1) * np.log(len(part) + 1) for part in parts)
        for parts in (np.split(y, [k]) for k in range(len(y) + 1))
    ]
    return EvidenceProblem(model, logsumexp(terms) - np.log(len(terms)) - gammaln(y + 1).sum())


def labels(ordered: bool = True) -> EvidenceProblem:
    rng = np.random.default_rng(1)
    y = rng.normal(np.repeat([-2.5, 2.5], [16, 24]))
    with pm.Model() as model:
        order = {"transform": pm.distributions.transforms.ordered, "initval": [-1, 1]}
        means = pm.Normal("means", 0, 3, shape=2, **(order if ordered else {}))
        pm.Normal("y", means[pm.Categorical("label", [0.5, 0.5], shape=len(y))], observed=y)
    means, weights = _create_grid(-6, 6, 300)
    likelihoods = stats.norm.pdf(y, means[:, None])
    weights = weights + stats.norm.logpdf(means, 0, 3)
    terms = (
        np.log((likelihoods[:, None] + likelihoods) / 2).sum(axis=-1) + weights[:, None] + weights
    )
    return EvidenceProblem(model, logsumexp(terms))


def occupancy() -> EvidenceProblem:
    rng, sites, visits = np.random.default_rng(2), 80, 4
    y = rng.binomial(visits, 0.4 * rng.binomial(1, 0.6, sites))
    with pm.Model() as model:
        present = pm.Bernoulli(
            "present", pm.Beta("share", 1, 1), initval=np.ones(sites, int), shape=sites
        )
        pm.Binomial("y", visits, present * pm.Beta("detection", 1, 1), observed=y)
    detected_count, undetected_counts = np.count_nonzero(y), np.arange(np.sum(y == 0) + 1)
    terms = -np.log(len(undetected_counts)) - betaln(
        undetected_counts + 1, len(undetected_counts) - undetected_counts
    )
    terms += betaln(
        detected_count + undetected_counts + 1, sites - detected_count - undetected_counts + 1
    )
    terms += betaln(y.sum() + 1, visits * (detected_count + undetected_counts) - y.sum() + 1)
    return EvidenceProblem(
        model, logsumexp(terms) + (stats.binom.logpmf(y, visits, 0.5) + visits * np.log(2)).sum()
    )


def selection(predictors: int = 15) -> EvidenceProblem:
    rng, rows = np.random.default_rng(3), 60
    x = rng.normal(size=(rows, predictors)) + 0.7 * rng.normal(size=(rows, 1))
    y = x[:, :4] @ [1, -0.6, 0.35, 0.25] + rng.normal(size=rows)
    with pm.Model() as model:
        used = pm.Bernoulli("used", 0.3, shape=predictors)
        beta = pm.Normal("beta", shape=predictors)
        pm.Normal("y", x @ (used * beta), pm.HalfNormal("sigma", 2), observed=y)
    states = np.array(list(product([0, 1], repeat=predictors)))
    eigenvalues, eigenvectors = np.linalg.eigh(x.T @ x * states[:, None] * states[..., None])
    squares, terms = np.vecmat(states * (y @ x), eigenvectors) ** 2, []
    for sigma, weight in zip(*_create_grid(0.4, 2.5), strict=True):
        residual = (y @ y - (squares / (eigenvalues + sigma**2)).sum(axis=1)) / sigma**2
        volume = np.log1p(eigenvalues / sigma**2).sum(axis=1) + rows * np.log(2 * np.pi * sigma**2)
        terms.append(weight + stats.halfnorm.logpdf(sigma, 0, 2) - (residual + volume) / 2)
    return EvidenceProblem(
        model, logsumexp(terms + stats.bernoulli.logpmf(states, 0.3).sum(axis=1))
    )


def population() -> EvidenceProblem:
    """A count with no upper bound."""
    y = np.array([11, 14, 9, 12, 15])
    with pm.Model() as model:
        pm.Binomial("y", pm.Poisson("size", 30), pm.Beta("chance", 1, 1), observed=y)
    n = np.arange(y.max(), 200)[:, None]
    log_coefficients = (gammaln(n + 1) - gammaln(y + 1) - gammaln(n - y + 1)).sum(
        axis=1, keepdims=True
    )
    terms = (
        log_coefficients
        + betaln(y.sum() + 1, len(y) * n - y.sum() + 1)
        + stats.poisson.logpmf(n, 30)
    )
    return EvidenceProblem(model, logsumexp(terms))


def hidden_chain() -> EvidenceProblem:
    """States that tend to persist, by a Potential that is part of the prior and not normalised."""
    y = np.random.default_rng(4).normal(np.repeat([0, 2, 0], 10))
    with pm.Model() as model:
        state = pm.Bernoulli("state", 0.5, shape=len(y))
        pm.Potential("persistence", 2.0 * pm.math.eq(state[1:], state[:-1]).sum())
        pm.Normal("y", pm.Normal("rise", 2, 0.5) * state, observed=y)
    shifts, weights = _create_grid(-1, 5)
    forward, stay_probability = np.full((len(shifts), 2), 0.5), expit(2)
    for value in y:
        forward = forward @ [
            [stay_probability, 1 - stay_probability],
            [1 - stay_probability, stay_probability],
        ]
        forward *= stats.norm.pdf(value, shifts[:, None] * [0, 1])
    terms = np.log(forward.sum(axis=1)) + weights + stats.norm.logpdf(shifts, 2, 0.5)
    return EvidenceProblem(model, logsumexp(terms))


def beta_rates(groups: int = 60) -> EvidenceProblem:
    """One factor, whose conditionals are skewed."""
    rng = np.random.default_rng(5)
    y = rng.binomial(12, rng.beta(3, 5, groups))
    with pm.Model() as model:
        a, b = pm.LogNormal("shapes", 1.3, 0.5, shape=2)
        pm.Binomial("y", 12, pm.Beta("rate", a, b, shape=groups), observed=y)
    logs, weights = _create_grid(-1, 4, 150)
    shapes, weights = np.exp(logs), weights + stats.norm.logpdf(logs, 1.3, 0.5)
    terms = stats.betabinom.logpmf(y, 12, shapes[:, None, None], shapes[:, None]).sum(axis=-1)
    return EvidenceProblem(model, logsumexp(terms + weights[:, None] + weights))


def two_factors(kind: str, fine: int = 30, coarse: int = 14) -> EvidenceProblem:
    """Normal effects that are "nested", "crossed", or the intercepts and "slopes" of one factor."""
    rng = np.random.default_rng(6)
    first = np.repeat(np.arange(fine), 6)
    x = rng.normal(size=len(first)) if kind == "slopes" else np.ones(len(first))
    crossed = rng.permutation(len(first)) % coarse
    second = {"nested": first % coarse, "crossed": crossed, "slopes": first}[kind]
    count = int(second.max()) + 1
    y = rng.normal(rng.normal(size=fine)[first] + x * rng.normal(size=count)[second])
    with pm.Model() as model:
        sds = pm.LogNormal("sds", 0, 0.4, shape=2)
        first_effect = sds[0] * pm.Normal("one", shape=fine)
        second_effect = pm.Normal("other", 0, sds[1], shape=count)
        pm.Normal(
            "y", pm.Normal("mean") + first_effect[first] + x * second_effect[second], observed=y
        )
    covariances = first[:, None] == first, (second[:, None] == second) * np.outer(x, x)
    logs, weights = _create_grid(-1.6, 1.3, 50)
    weights, terms = weights + stats.norm.logpdf(logs, 0, 0.4), []
    for variance in np.exp(2 * logs):
        # In the basis that makes both matrices diagonal, the other variance costs nothing.
        base = np.eye(len(y)) + 1 + variance * covariances[0]
        eigenvalues, eigenvectors = linalg.eigh(covariances[1], base)
        scales = np.sqrt(1 + np.exp(2 * logs)[:, None] * eigenvalues)
        log_densities = stats.norm.logpdf(y @ eigenvectors, 0, scales).sum(axis=1)
        terms.append(log_densities - np.linalg.slogdet(base)[1] / 2)
    return EvidenceProblem(model, logsumexp(terms + weights[:, None] + weights))
