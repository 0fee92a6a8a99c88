"""Models whose log evidence is known, each with exact draws of its posterior."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import arviz as az
import numpy as np
import pymc as pm
import xarray as xr
from scipy import signal, special, stats

import ppl_models


@dataclass(frozen=True)
class Problem:
    """A model, its log evidence, and a map from standard normal noise to its posterior."""

    model: pm.Model
    exact_log_evidence: float
    noise_size: int
    posterior: Callable[[np.ndarray], dict[str, np.ndarray]]

    def sample_posterior(
        self, rng: np.random.Generator, draws: int = 1000, chains: int = 4, rho: float = 0.0
    ) -> xr.DataTree:
        """Return stationary chains, driven by AR(1) noise with autocorrelation `rho`."""
        innovations = rng.standard_normal((chains, draws, self.noise_size))
        innovations[:, 1:] *= np.sqrt(1 - rho**2)
        noise = signal.lfilter([1], [1, -rho], innovations, axis=1)
        return az.from_dict({"posterior": self.posterior(noise)})


def tabulate_quantile_map(distribution: Any) -> Callable[[np.ndarray], np.ndarray]:
    """Tabulate the map from a standard normal to a positive distribution, since ppf is slow."""
    z = np.linspace(-6, 6, 4001)
    log_quantiles = np.log(distribution.ppf(special.ndtr(z)))
    return lambda noise: np.exp(np.interp(noise, z, log_quantiles))


def make_proportion(successes: int, trials: int, alpha: float = 1, beta: float = 1) -> Problem:
    """A Beta prior and a Binomial count."""
    exact = tabulate_quantile_map(stats.beta(alpha + successes, beta + trials - successes))
    return Problem(
        ppl_models.beta_bernoulli(successes, trials, alpha, beta),
        stats.betabinom.logpmf(successes, trials, alpha, beta),
        1,
        lambda z: {"theta": exact(z[..., 0])},
    )


def make_normal_mean(prior_sd: float) -> Problem:
    """One observation, x = 2, of Normal(t, 1) with t ~ Normal(0, prior_sd)."""
    with pm.Model() as model:
        pm.Normal("x", pm.Normal("t", 0, pm.Data("prior_sd", float(prior_sd))), 1, observed=2.0)
    variance = 1 / (1 + prior_sd**-2.0)
    return Problem(
        model,
        stats.norm.logpdf(2, 0, np.hypot(1, prior_sd)),
        1,
        lambda z: {"t": 2 * variance + np.sqrt(variance) * z[..., 0]},
    )


def make_regression(size: int, rows: int = 200) -> Problem:
    """Conjugate linear regression with correlated predictors; the variance is one of `size`."""
    rng = np.random.default_rng(size)
    columns = size - 1
    X = rng.standard_normal((rows, columns)) + 0.5 * rng.standard_normal((rows, 1))
    y = X @ rng.standard_normal(columns) + rng.standard_normal(rows)
    with pm.Model() as model:
        sd = pm.math.sqrt(pm.InverseGamma("variance", 3, 2))
        pm.Normal("y", X @ pm.Normal("beta", 0, sd, shape=columns), sd, observed=y)
    covariance = np.linalg.inv(X.T @ X + np.eye(columns))
    mean = covariance @ X.T @ y
    variances = tabulate_quantile_map(
        stats.invgamma(3 + rows / 2, scale=2 + (y @ y - y @ X @ mean) / 2)
    )

    def posterior(z: np.ndarray) -> dict[str, np.ndarray]:
        variance = variances(z[..., 0])
        deviations = z[..., 1:] @ np.linalg.cholesky(covariance).T
        return {"variance": variance, "beta": mean + np.sqrt(variance)[..., None] * deviations}

    marginal = stats.multivariate_t(np.zeros(rows), 2 / 3 * (np.eye(rows) + X @ X.T), df=6)
    return Problem(model, marginal.logpdf(y), size, posterior)


def make_dirichlet_multinomial() -> Problem:
    """Five categories, one of them with a count of zero."""
    counts, alpha = np.array([12, 0, 3, 7, 1]), np.array([1, 0.5, 2, 1, 1])
    with pm.Model() as model:
        pm.Multinomial("counts", counts.sum(), pm.Dirichlet("p", alpha), observed=counts)
    components = [tabulate_quantile_map(stats.gamma(shape)) for shape in alpha + counts]

    def posterior(z: np.ndarray) -> dict[str, np.ndarray]:
        gammas = np.stack([gamma(z[..., k]) for k, gamma in enumerate(components)], axis=-1)
        return {"p": gammas / gammas.sum(axis=-1, keepdims=True)}

    expected = stats.dirichlet_multinomial.logpmf(counts, alpha, counts.sum())
    return Problem(model, expected, len(counts), posterior)


def make_hierarchical() -> Problem:
    """The eight schools, non-centred: normal given tau, which is integrated on a grid."""
    y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
    error = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 10)
        pm.Normal("y", mu + tau * pm.Normal("offset", shape=8), error, observed=y)

    edges = np.linspace(0, 70, 14_001)
    grid = (edges[1:] + edges[:-1]) / 2
    covariances = 25 + np.eye(8) * (error**2 + grid[:, None, None] ** 2)
    distance = np.linalg.solve(covariances, y) @ y
    log_likelihood = -(distance + np.linalg.slogdet(2 * np.pi * covariances).logabsdet) / 2
    mass = np.cumsum([0, *(np.exp(log_likelihood) * stats.halfnorm.pdf(grid, 0, 10) * edges[1])])

    def posterior(z: np.ndarray) -> dict[str, np.ndarray]:
        tau = np.interp(special.ndtr(z[..., :1]), mass / mass[-1], edges)
        weight = 1 / (error**2 + tau**2)
        precision = 1 / 25 + weight.sum(axis=-1, keepdims=True)
        mu = (weight @ y)[..., None] / precision + z[..., 1:2] / np.sqrt(precision)
        offset = tau * weight * (y - mu) + error * np.sqrt(weight) * z[..., 2:]
        return {"mu": mu[..., 0], "tau": tau[..., 0], "offset": offset}

    return Problem(model, np.log(mass[-1]), 10, posterior)


def solve_on_grid(
    model: pm.Model, name: str, bounds: tuple[float, float], density: Callable
) -> Problem:
    """Solve a model of one variable from its normalised prior times its likelihood."""
    edges = np.linspace(*bounds, 200_001)
    mass = np.cumsum([0, *(density((edges[1:] + edges[:-1]) / 2) * np.diff(edges))])
    return Problem(
        model,
        np.log(mass[-1]),
        1,
        lambda z: {name: np.interp(special.ndtr(z[..., 0]), mass / mass[-1], edges)},
    )


def make_normal_scale() -> Problem:
    """A Normal prior used as a scale, which truncates it to a half-normal."""
    y = np.array([0.3, -1.1, 0.7])
    with pm.Model() as model:
        pm.Normal("y", 0, pm.Normal("s", initval=1), observed=y)

    def density(s: np.ndarray) -> np.ndarray:
        return stats.halfnorm.pdf(s) * stats.norm.pdf(y[:, None], 0, s).prod(axis=0)

    return solve_on_grid(model, "s", (0, 8), density)


def make_uniform_limit() -> Problem:
    """The upper limit of a uniform, which zeroes the likelihood but does not truncate the prior."""
    with pm.Model() as model:
        pm.Uniform("y", 0, pm.Exponential("limit", 1, initval=2), observed=[0.4, 1.5])
    return solve_on_grid(model, "limit", (1.5, 25), lambda limit: np.exp(-limit) / limit**2)


def make_direction() -> Problem:
    """A von Mises mean whose posterior straddles the ends of the period."""
    y = np.array([3.0, -2.9, 2.6])
    with pm.Model() as model:
        pm.VonMises("y", pm.VonMises("angle", 0, 0.5), 1.0, observed=y)

    def density(angle: np.ndarray) -> np.ndarray:
        return stats.vonmises.pdf(angle, 0.5) * stats.vonmises.pdf(y[:, None] - angle, 1).prod(0)

    return solve_on_grid(model, "angle", (-np.pi, np.pi), density)
