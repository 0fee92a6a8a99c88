"""Group effects below discrete variables or with several modes, and their answers by quadrature."""

from typing import NamedTuple

import numpy as np
import pymc as pm
from scipy import stats
from scipy.special import expit, logsumexp, softmax


class NestedProblem(NamedTuple):
    """`statistic` maps a posterior dataset to draws whose mean is `expected_mean`."""

    model: pm.Model
    statistic: object
    expected_mean: float
    log_evidence: float


def create_grid(low, high, count):
    """Return the midpoints of `count` equal intervals, and the log of their width."""
    edges, step = np.linspace(low, high, count + 1, retstep=True)
    return edges[:-1] + step / 2, np.log(step)


def integrate_normal_groups(y, sd, sigma):
    """Return the log likelihood of rows of `y` with a Normal(0, sd) effect for each row."""
    (group_count, size), means = y.shape, y.mean(axis=1)
    within = np.square(y - means[:, None]).sum() / sigma**2
    variance = sigma**2 + size * sd**2
    volume = size * np.log(2 * np.pi) + (size - 1) * np.log(sigma**2) + np.log(variance)
    return -(within + size * np.square(means).sum() / variance + group_count * volume) / 2


def create_certain_indicator():
    rng = np.random.default_rng(0)
    y = rng.normal(rng.normal(0, 0.7, (60, 1)), 1, (60, 10))
    with pm.Model() as model:
        mean = pm.Bernoulli("included", 0.4) * pm.Normal("effect", shape=(60, 1))
        pm.Normal("y", mean, observed=y)
    log_masses = integrate_normal_groups(y, np.arange(2), 1) + np.log([0.6, 0.4])
    return NestedProblem(model, lambda p: p["included"], 1, logsumexp(log_masses))


def create_uncertain_indicator(form):
    """The indicator is a "factor" of the effects, or sets their prior's "scale".

    Its prior offsets the Bayes factor, so that the two models are equally probable.
    """
    rng = np.random.default_rng(1)
    y = rng.normal(rng.normal(0, 0.45, (40, 1)), 1, (40, 6))
    (sds, sd_width), (sigmas, sigma_width) = create_grid(0, 5, 1000), create_grid(0.6, 1.6, 200)
    factors = np.array([0.0 if form == "factor" else 0.01, 1])
    log_joint = integrate_normal_groups(y, factors[:, None, None] * sds[:, None], sigmas)
    log_joint += stats.halfnorm.logpdf(sds[:, None]) + stats.halfnorm.logpdf(sigmas)
    log_masses = logsumexp(log_joint, axis=(1, 2)) + sd_width + sigma_width
    prior = expit(log_masses[0] - log_masses[1])
    with pm.Model() as model:
        sd = pm.math.constant(factors)[pm.Bernoulli("included", prior)] * pm.HalfNormal("sd")
        if form == "factor":
            effect = sd * pm.Normal("effect", shape=(40, 1))
        else:
            effect = pm.Normal("effect", 0, sd, shape=(40, 1))
        pm.Normal("y", effect, pm.HalfNormal("sigma"), observed=y)
    log_evidence = logsumexp(log_masses + np.log([1 - prior, prior]))
    return NestedProblem(model, lambda p: p["included"], 0.5, log_evidence)


def create_link_choice():
    """Logit or probit: the slope differs between them by many posterior sds."""
    rng, x = np.random.default_rng(2), np.array([-1.0, 1.0])
    y = rng.binomial(12, expit(1.2 * x + rng.normal(0, 0.6, (30, 1))))
    with pm.Model() as model:
        eta = pm.Normal("slope") * x + pm.Normal("effect", 0, pm.HalfNormal("sd"), shape=(30, 1))
        links = pm.math.stack([pm.math.sigmoid(eta), pm.math.invprobit(eta)])
        pm.Binomial("y", 12, links[pm.Categorical("link", [0.5, 0.5])], observed=y)
    (slopes, slope_width), (sds, sd_width) = create_grid(0.3, 2, 70), create_grid(0, 1.6, 64)
    nodes, weights = np.polynomial.hermite_e.hermegauss(41)
    etas = slopes[:, None, None, None] * x + (sds[:, None] * nodes)[..., None]
    log_masses = []
    for link in (expit, stats.norm.cdf):
        p = link(etas).clip(1e-300, 1 - 1e-16)
        rows = np.log(p) @ y.T + np.log1p(-p) @ (12 - y.T)
        log_joint = logsumexp(rows, axis=2, b=weights[:, None] / weights.sum()).sum(axis=-1)
        log_joint += stats.norm.logpdf(slopes[:, None]) + stats.halfnorm.logpdf(sds)
        log_masses.append(logsumexp(log_joint) + slope_width + sd_width + np.log(0.5))
    constant = (stats.binom.logpmf(y, 12, 0.5) + 12 * np.log(2)).sum()
    return NestedProblem(
        model, lambda p: p["link"], softmax(log_masses)[1], logsumexp(log_masses) + constant
    )


def create_change_point():
    """Each group's effect applies from one common time on."""
    rng, times = np.random.default_rng(3), np.arange(24)
    y = rng.normal(rng.normal(0, 0.35, (30, 1)) * (times >= 12), 1)
    with pm.Model() as model:
        is_active = times >= pm.DiscreteUniform("start", 0, 23)
        effect = pm.HalfNormal("sd") * pm.Normal("effect", shape=(30, 1))
        pm.Normal("y", is_active * effect, observed=y)
    sds, width = create_grid(0, 5, 1000)
    log_masses = [
        logsumexp(integrate_normal_groups(y[:, start:], sds, 1) + stats.halfnorm.logpdf(sds))
        + stats.norm.logpdf(y[:, :start]).sum()
        for start in times
    ]
    log_evidence = logsumexp(log_masses) + width - np.log(24)
    return NestedProblem(model, lambda p: p["start"], softmax(log_masses) @ times, log_evidence)


def create_outlying_group(form, outlier, group_count=30):
    """Group 0 has a narrow mode at its data, which are far in the tail of the effects' prior.

    The effects' sd is "fixed", or free in the "centred" or "non-centred" form.
    """
    rng = np.random.default_rng(0)
    y = np.append(outlier, rng.normal(size=group_count - 1))[:, None]
    y = y + 0.02 * rng.standard_t(1, (group_count, 6))
    with pm.Model() as model:
        sd = 1.0 if form == "fixed" else pm.LogNormal("sd", 0, 0.5)
        if form == "non-centred":
            effect = pm.Deterministic("effect", sd * pm.Normal("z", shape=group_count))
        else:
            effect = pm.Normal("effect", 0, sd, shape=group_count)
        pm.StudentT("y", 1, mu=effect[:, None], sigma=0.02, observed=y)
    effects, width = create_grid(-8, outlier + 2, int((outlier + 10) / 0.004))
    log_sds, log_weights = np.zeros(1), 0.0
    if form != "fixed":
        log_sds, sd_width = create_grid(-1, 3, 400)
        log_weights = stats.norm.logpdf(log_sds, 0, 0.5) + sd_width
    priors = stats.norm.pdf(effects[:, None], 0, np.exp(log_sds))
    likelihoods = np.array([stats.cauchy.pdf(row[:, None], effects, 0.02).prod(0) for row in y])
    masses = likelihoods @ priors
    log_joint = np.log(masses).sum(axis=0) + group_count * width + log_weights
    is_outlying = (likelihoods[0] * (effects > outlier - 0.5)) @ priors / masses[0]
    return NestedProblem(
        model,
        lambda p: p["effect"][..., 0] > outlier - 0.5,
        softmax(log_joint) @ is_outlying,
        logsumexp(log_joint),
    )


def create_bimodal_groups(form):
    """The data give each effect's square, so each sign's weight depends on the effects' mean."""
    y = np.linspace(2, 6, 12)
    with pm.Model() as model:
        mean, sd = pm.Normal("mean", 0.5, 0.5), pm.LogNormal("sd", 0.7, 0.2)
        if form == "centred":
            effect = pm.Normal("effect", mean, sd, shape=len(y))
        else:
            effect = pm.Deterministic("effect", mean + sd * pm.Normal("z", shape=len(y)))
        pm.Normal("y", effect**2, 0.4, observed=y)
    effects, width = create_grid(-3.5, 3.5, 500)
    (means, mean_width), (log_sds, sd_width) = create_grid(-2, 3, 100), create_grid(-1.5, 1.7, 80)
    priors = stats.norm.pdf(effects, means[:, None, None], np.exp(log_sds)[:, None])
    likelihoods = np.exp(width) * stats.norm.pdf(y, effects[:, None] ** 2, 0.4)
    masses, positive = priors @ likelihoods, (priors * (effects > 0)) @ likelihoods
    log_joint = np.log(masses).sum(axis=-1) + stats.norm.logpdf(log_sds, 0.7, 0.2)
    log_joint += stats.norm.logpdf(means[:, None], 0.5, 0.5) + mean_width + sd_width
    return NestedProblem(
        model,
        lambda p: (p["effect"].to_numpy() > 0).mean(axis=-1),
        (softmax(log_joint) * (positive / masses).mean(axis=-1)).sum(),
        logsumexp(log_joint),
    )
