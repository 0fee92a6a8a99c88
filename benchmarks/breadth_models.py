"""Models of many kinds with simulated data, in the batches in which they were first measured.

Each function adds its variables to the model in context.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy.special import expit, softmax

from custom_steps.bambi_models import get_pymc_model

type Rng = np.random.Generator
type Builder = Callable[[Rng], Any]
MODELS: dict[str, tuple[int, Builder]] = {}


def register_model(batch: int) -> Callable[[Builder], Builder]:
    def register(builder: Builder) -> Builder:
        MODELS[builder.__name__.removeprefix("build_")] = batch, builder
        return builder

    return register


def create_model(name: str) -> pm.Model:
    """Return the PyMC model, which for a Bambi model is the one that `cs.sample` converts it to."""
    with pm.Model() as model:
        bambi_model = MODELS[name][1](np.random.default_rng(list(name.encode())))
    return model if bambi_model is None else get_pymc_model(bambi_model)


def create_precompilation_models() -> list[pm.Model]:
    """Return small models that import and compile what every later model shares."""
    y = np.linspace(-3, 3, 20)
    with pm.Model() as plain:
        pm.Normal("y", pm.Normal("mean"), pm.HalfNormal("sd"), observed=y)
    with pm.Model() as grouped:
        pm.Normal("y", pm.Normal("effect", 0, pm.HalfNormal("sd"), shape=20), observed=y)
    with pm.Model() as coupled:
        effect = pm.ZeroSumNormal("effect", pm.HalfNormal("sd"), shape=20)
        pm.Binomial("y", 10, logit_p=effect, observed=np.rint(10 * expit(y / 2)))
    return [plain, grouped, coupled]


def create_bambi_model(formula: str, family: str, **columns: Any) -> Any:
    import bambi

    return bambi.Model(formula, pd.DataFrame(columns), family=family)


def create_grid_adjacency(side: int) -> np.ndarray:
    cells = np.indices((side, side)).reshape(2, -1).T
    return (np.abs(cells[:, None] - cells).sum(axis=-1) == 1).astype(int)


def draw_categories(rng: Rng, logits: np.ndarray) -> np.ndarray:
    return rng.multinomial(1, softmax(logits, axis=-1)).argmax(axis=-1)


@register_model(1)
def build_marginal_gp(rng: Rng) -> None:
    x = np.sort(rng.uniform(0, 10, 40))
    covariance = pm.HalfNormal("eta", 2) ** 2 * pm.gp.cov.Matern52(1, pm.Gamma("length", 4, 2))
    y = rng.normal(np.sin(x), 0.3)
    pm.gp.Marginal(cov_func=covariance).marginal_likelihood(
        "y", x[:, None], y, sigma=pm.HalfNormal("sigma")
    )


@register_model(1)
def build_hsgp_counts(rng: Rng) -> None:
    x = np.linspace(0, 10, 100)
    length = pm.InverseGamma("length", 6, 8)
    covariance = pm.HalfNormal("eta") ** 2 * pm.gp.cov.Matern32(1, length)
    f = pm.gp.HSGP(m=[20], c=1.5, cov_func=covariance).prior("f", x[:, None])
    pm.Poisson("y", pt.exp(pm.Normal("level", 0, 2) + f), observed=rng.poisson(np.exp(np.sin(x))))


@register_model(1)
def build_stochastic_volatility(rng: Rng) -> None:
    y = rng.standard_t(8, 150) * np.exp(np.cumsum(rng.normal(0, 0.15, 150)))
    walk = pm.GaussianRandomWalk(
        "walk", sigma=pm.Exponential("step", 10), init_dist=pm.Normal.dist(0, 2), steps=149
    )
    pm.StudentT("y", nu=pm.Gamma("nu", 2, 0.1), sigma=pt.exp(walk), observed=y)


@register_model(1)
def build_garch(rng: Rng) -> None:
    y, variance = np.zeros(300), 1.0
    for t in range(1, 300):
        variance = 0.2 + 0.25 * y[t - 1] ** 2 + 0.55 * variance
        y[t] = rng.normal(0, variance**0.5)
    alpha = pm.Uniform("alpha", 0, 1)
    beta = pm.Uniform("beta", 0, 1 - alpha)
    pm.GARCH11("y", pm.HalfNormal("omega"), alpha, beta, 1.0, observed=y)


@register_model(1)
def build_censored_weibull(rng: Rng) -> None:
    x = rng.normal(size=(150, 3))
    y = np.minimum(np.exp(1 + x @ [0.5, -0.3, 0]) * rng.weibull(1.5, 150), 4)
    scale = pt.exp(pm.Normal("intercept", 0, 5) + x @ pm.Normal("beta", 0, 2, shape=3))
    pm.Censored("y", pm.Weibull.dist(pm.Gamma("shape", 2, 1), scale), None, 4, observed=y)


@register_model(1)
def build_ordered_logistic(rng: Rng) -> None:
    x = rng.normal(size=(200, 3))
    y = np.digitize(rng.logistic(x @ [1, -0.5, 0.2]), [-2, -0.5, 0.5, 2])
    cutpoints = pm.Normal(
        "cutpoints", [-2, -1, 1, 2], 2, transform=pm.distributions.transforms.ordered
    )
    eta = x @ pm.Normal("beta", 0, 2, shape=3)
    pm.OrderedLogistic("y", eta, cutpoints, observed=y, compute_p=False)


@register_model(1)
def build_two_parameter_irt(rng: Rng) -> None:
    logits = rng.lognormal(0, 0.3, 10) * (rng.normal(size=(80, 1)) - rng.normal(size=10))
    ability, difficulty = pm.Normal("ability", shape=(80, 1)), pm.Normal("b", 0, 2, shape=10)
    predictor = pm.LogNormal("a", 0, 0.5, shape=10) * (ability - difficulty)
    pm.Bernoulli("y", logit_p=predictor, observed=rng.binomial(1, expit(logits)))


@register_model(1)
def build_bym(rng: Rng) -> None:
    adjacency, exposure = create_grid_adjacency(6), rng.uniform(10, 40, 36)
    y = rng.poisson(exposure * np.exp(0.4 * np.sin(np.arange(36) / 6) + rng.normal(0, 0.2, 36)))
    rho, spatial = pm.Beta("rho", 1, 1), pm.ICAR("spatial", W=adjacency)
    mixed = pt.sqrt(1 - rho) * pm.Normal("noise", shape=36) + pt.sqrt(rho / 0.55) * spatial
    rate = exposure * pt.exp(pm.Normal("level") + pm.HalfNormal("sigma") * mixed)
    pm.Poisson("y", rate, observed=y)


@register_model(1)
def build_ordered_mixture(rng: Rng) -> None:
    y = rng.normal(rng.choice([-4, 0, 3], 300, p=[0.3, 0.5, 0.2]), 0.9)
    means = pm.Normal("means", [-1, 0, 1], 5, transform=pm.distributions.transforms.ordered)
    weights = pm.Dirichlet("weights", np.full(3, 2.0))
    pm.NormalMixture("y", weights, means, pm.LogNormal("sds", 0, 0.5, shape=3), observed=y)


@register_model(1)
def build_missing_covariate(rng: Rng) -> None:
    x = rng.normal(1, 2, 100)
    y, is_missing = rng.normal(1 + 0.7 * x, 1), rng.random(100) < 0.2
    mean, sd = pm.Normal("mean", 0, 5), pm.HalfNormal("sd", 3)
    imputed = pm.Normal("x", mean, sd, observed=np.where(is_missing, np.nan, x))
    predictor = pm.Normal("a", 0, 5) + pm.Normal("b", 0, 5) * imputed
    pm.Normal("y", predictor, pm.HalfNormal("sigma", 2), observed=y)


@register_model(1)
def build_marketing_mix(rng: Rng) -> None:
    spend = rng.gamma(1, 0.3, (108, 3))
    lagged = np.stack([spend[4 - lag : 108 - lag] for lag in range(5)])
    lags = np.arange(5)[:, None, None]
    y = rng.normal(1 + np.tanh((lagged * 0.5**lags).sum(0)) @ [1, 0.6, 0.3], 0.1)
    adstock = (lagged * pm.Beta("decay", 1, 3, shape=3) ** lags).sum(0)
    saturated = pt.tanh(pm.Gamma("rate", 3, 1, shape=3) * adstock / 2)
    mean = pm.Normal("base", 0, 2) + saturated @ pm.HalfNormal("effect", 2, shape=3)
    pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=y)


@register_model(1)
def build_bambi_negative_binomial(rng: Rng) -> Any:
    x, group = rng.normal(size=200), rng.integers(10, size=200)
    mean = np.exp(1 + 0.5 * x + rng.normal(0, 0.5, 10)[group])
    y = rng.negative_binomial(3, 3 / (3 + mean))
    return create_bambi_model("y ~ x + (1|g)", "negativebinomial", y=y, x=x, g=group.astype(str))


@register_model(1)
def build_correlated_slopes(rng: Rng) -> None:
    group, x = np.repeat(np.arange(30), 12), np.c_[np.ones(360), rng.normal(size=(360, 3))]
    slopes = rng.multivariate_normal(np.ones(4), 0.15 + 0.2 * np.eye(4), 30)
    chol, _, _ = pm.LKJCholeskyCov("chol", n=4, eta=2, sd_dist=pm.Exponential.dist(1, shape=4))
    effects = pm.Normal("mean", 0, 5, shape=4) + pm.Normal("z", shape=(30, 4)) @ chol.T
    y = rng.normal((slopes[group] * x).sum(1), 1)
    pm.Normal("y", (effects[group] * x).sum(1), pm.HalfNormal("sigma", 2), observed=y)


@register_model(1)
def build_regularised_horseshoe(rng: Rng) -> None:
    x = rng.normal(size=(80, 15))
    y = rng.normal(x[:, :3] @ [2, -1, 0.5], 1)
    scale = pm.HalfStudentT("tau", 3, 0.1) * pm.HalfStudentT("local", 5, 1, shape=15)
    slab = pm.InverseGamma("slab", 3, 6)
    beta = pm.Normal("z", shape=15) * scale * pt.sqrt(slab / (slab + scale**2))
    pm.Normal("y", x @ beta, pm.HalfNormal("sigma", 2), observed=y)


@register_model(1)
def build_softmax_regression(rng: Rng) -> None:
    x = np.c_[np.ones(200), rng.normal(size=(200, 4))]
    y = draw_categories(rng, x @ rng.normal(0, 0.8, (5, 4)))
    pm.Categorical("y", logit_p=x @ pm.ZeroSumNormal("beta", 2, shape=(5, 4)), observed=y)


@register_model(1)
def build_holt_winters(rng: Rng) -> None:
    def update_state(value: Any, level: Any, trend: Any, season: Any, rates: Any) -> Any:
        error = value - (level + trend + season)
        gains = rates[0], rates[0] * rates[1], (1 - rates[0]) * rates[2]
        states = level + trend, trend, season
        updated = (state + gain * error for state, gain in zip(states, gains, strict=True))
        return *updated, value - error

    seasons = np.cumsum(rng.normal(0, 0.02, (10, 12)), axis=0) + 0.2 * np.sin(np.arange(12) / 2)
    y = np.cumsum(rng.normal(0.01, 0.02, 120)) + rng.normal(seasons.ravel(), 0.02)
    rates = pm.Beta("rates", 1, 1, shape=3)
    season = {"initial": pm.ZeroSumNormal("season", 0.3, shape=12), "taps": [-12]}
    initial = [pm.Normal("level", 0, 0.5), pm.Normal("trend", 0, 0.05), season, None]
    outputs = pytensor.scan(update_state, [pt.as_tensor(y)], initial, [rates], return_updates=False)
    pm.Normal("y", outputs[3], pm.HalfNormal("sigma", 0.2), observed=y)


@register_model(2)
def build_latent_gp_classifier(rng: Rng) -> None:
    x = np.linspace(0, 6, 30)
    covariance = pm.HalfNormal("eta", 2) ** 2 * pm.gp.cov.Matern32(1, pm.Gamma("length", 4, 3))
    f = pm.gp.Latent(cov_func=covariance).prior("f", x[:, None])
    pm.Binomial("y", 3, logit_p=f, observed=rng.binomial(3, expit(2 * np.sin(x))))


@register_model(2)
def build_arma(rng: Rng) -> None:
    noise, y = rng.normal(size=200), np.zeros(200)
    for t in range(1, 200):
        y[t] = 0.6 * y[t - 1] + noise[t] + 0.3 * noise[t - 1]
    residuals = y[1:] - pm.Normal("mean") - pm.Uniform("phi", -1, 1) * y[:-1]
    errors = pytensor.scan(
        lambda residual, previous, theta: residual - theta * previous,
        [residuals],
        [pt.zeros(())],
        [pm.Uniform("theta", -1, 1)],
        return_updates=False,
    )
    pm.Potential("y", pm.logp(pm.Normal.dist(0, pm.HalfNormal("sigma", 2)), errors))


@register_model(2)
def build_changepoint_trend(rng: Rng) -> None:
    t = np.linspace(0, 1, 150)
    hinges = np.maximum(t[:, None] - np.linspace(0.1, 0.8, 10), 0)
    angles = 2 * np.pi * 12 * t[:, None] * [1, 2, 3]
    fourier = np.c_[np.sin(angles), np.cos(angles)]
    y = rng.normal((1 + t - 1.5 * hinges[:, 5]) * (1 + 0.2 * fourier[:, 0]), 0.1)
    trend = pm.Normal("level", 0, 5) + pm.Normal("slope", 0, 5) * t
    trend += hinges @ pm.Laplace("changes", 0, 0.3, shape=10)
    mean = trend * (1 + fourier @ pm.Normal("season", 0, 0.5, shape=6))
    pm.Normal("y", mean, pm.HalfNormal("sigma", 0.5), observed=y)


@register_model(2)
def build_gamma_frailty(rng: Rng) -> None:
    group, x = np.repeat(np.arange(25), 6), rng.normal(size=150)
    times = rng.exponential(1 / (0.5 * rng.gamma(2, 0.5, 25)[group] * np.exp(0.5 * x)))
    precision = pm.Gamma("precision", 2, 0.5)
    frailty = pm.Gamma("frailty", precision, precision, shape=25)
    hazard = frailty[group] * pt.exp(pm.Normal("a", 0, 3) + pm.Normal("b", 0, 3) * x)
    pm.Poisson("y", hazard * np.minimum(times, 3), observed=(times < 3).astype(int))


@register_model(2)
def build_zero_inflated_counts(rng: Rng) -> None:
    x = np.c_[np.ones(250), rng.normal(size=(250, 2))]
    y = rng.binomial(1, expit(x @ [0.5, 1, 0])) * rng.poisson(np.exp(x @ [1, 0, 0.5]))
    psi = pm.math.sigmoid(x @ pm.Normal("gamma", 0, 2, shape=3))
    pm.ZeroInflatedPoisson("y", psi, pt.exp(x @ pm.Normal("beta", 0, 2, shape=3)), observed=y)


@register_model(2)
def build_one_factor(rng: Rng) -> None:
    y = rng.normal(rng.normal(size=(100, 1)) * rng.uniform(0.6, 1.2, 5), 0.6)
    loadings = pm.HalfNormal("loadings", 2, shape=5)
    mean = pm.Normal("offset", 0, 2, shape=5) + pm.Normal("score", shape=(100, 1)) * loadings
    pm.Normal("y", mean, pm.InverseGamma("sd", 3, 2, shape=5), observed=y)


@register_model(2)
def build_proper_car(rng: Rng) -> None:
    adjacency = create_grid_adjacency(5)
    y = rng.poisson(20 * np.exp(0.5 * np.sin(np.arange(25) / 4)))
    field = pm.CAR(
        "field", np.zeros(25), adjacency, pm.Beta("alpha", 2, 2), pm.Gamma("tau", 3, 1), shape=25
    )
    pm.Poisson("y", 20 * pt.exp(pm.Normal("level") + field), observed=y)


@register_model(2)
def build_dirichlet_multinomial(rng: Rng) -> None:
    y = rng.multinomial(50, rng.dirichlet(8 * np.array([0.4, 0.3, 0.15, 0.1, 0.05]), 20))
    concentration = pm.LogNormal("concentration", 1, 1) * pm.Dirichlet("fractions", np.ones(5))
    pm.DirichletMultinomial("y", 50, concentration, observed=y)


@register_model(2)
def build_sports_league(rng: Rng) -> None:
    home, away = np.nonzero(1 - np.eye(10))
    strength = rng.normal(0, 0.3, (2, 10))
    attack = pm.ZeroSumNormal("attack", pm.HalfNormal("attack_sd"), shape=10)
    defence = pm.ZeroSumNormal("defence", pm.HalfNormal("defence_sd"), shape=10)
    level = pm.Normal("level", shape=2)
    for index, (first, second) in enumerate([(home, away), (away, home)]):
        goals = rng.poisson(np.exp(0.7 + strength[0, first] - strength[1, second]))
        rate = pt.exp(level[index] + attack[first] - defence[second])
        pm.Poisson(f"goals_{index}", rate, observed=goals)


@register_model(2)
def build_pharmacokinetics(rng: Rng) -> None:
    def compute_concentration(logs: Any, exp: Any) -> Any:
        absorption, elimination, volume = (exp(logs[:, k, None]) for k in range(3))
        return 10 / volume * (1 - exp(-absorption * t)) * exp(-elimination * t)

    t, prior_mean = np.array([0.25, 0.5, 1, 2, 4, 6, 9, 12]), np.array([0.3, -2, 0])
    y = rng.lognormal(
        np.log(compute_concentration(rng.normal(prior_mean, 0.3, (12, 3)), np.exp)), 0.1
    )
    mean, sd = pm.Normal("mean", prior_mean, 1), pm.HalfNormal("sd", 0.5, shape=3)
    concentration = compute_concentration(pm.Normal("logs", mean, sd, shape=(12, 3)), pt.exp)
    pm.LogNormal("y", pt.log(concentration), pm.HalfNormal("sigma", 0.5), observed=y)


@register_model(2)
def build_bambi_beta(rng: Rng) -> Any:
    x, group = rng.normal(size=150), rng.choice(list("abcd"), 150)
    y = rng.beta(10 * expit(0.6 * x), 10 * expit(-0.6 * x))
    return create_bambi_model("y ~ x * g", "beta", y=y, x=x, g=group)


@register_model(2)
def build_bambi_cumulative(rng: Rng) -> Any:
    x, z = rng.normal(size=(2, 200))
    y = pd.Categorical(np.digitize(rng.logistic(x - 0.5 * z), [-1, 0, 1.5]), ordered=True)
    return create_bambi_model("y ~ x + z", "cumulative", y=y, x=x, z=z)


@register_model(2)
def build_penalised_spline(rng: Rng) -> None:
    x = rng.uniform(0, 1, 150)
    basis = np.maximum(1 - 19 * np.abs(x[:, None] - np.linspace(0, 1, 20)), 0)
    weights = pm.Normal("start", 0, 2) + pm.HalfNormal("tau") * pm.Normal("z", shape=20).cumsum()
    y = np.sin(7 * x) + 0.3 * rng.standard_t(4, 150)
    pm.StudentT("y", nu=4, mu=basis @ weights, sigma=pm.HalfNormal("sigma"), observed=y)


@register_model(2)
def build_vague_gamma_rates(rng: Rng) -> None:
    exposure, x = rng.uniform(0.5, 2, (20, 12)), rng.normal(size=(20, 1))
    y = rng.poisson(exposure * np.exp(0.5 * x) * rng.choice([0, 0.05, 0.5], 12))
    rates = pm.Gamma("rates", 0.01, 0.01, shape=12)
    pm.Poisson("y", exposure * rates * pt.exp(pm.Normal("beta", 0, 10) * x), observed=y)


@register_model(3)
def build_vector_autoregression(rng: Rng) -> None:
    y = np.zeros((120, 3))
    for t in range(1, 120):
        y[t] = y[t - 1] @ (0.1 + 0.4 * np.eye(3)) + rng.normal(size=3) + 0.5 * rng.normal()
    chol, _, _ = pm.LKJCholeskyCov("chol", n=3, eta=2, sd_dist=pm.HalfNormal.dist(2, shape=3))
    mean = pm.Normal("drift", shape=3) + y[:-1] @ pm.Normal("lags", 0, 0.5, shape=(3, 3))
    pm.MvNormal("y", mean, chol=chol, observed=y[1:])


@register_model(3)
def build_latent_autoregression(rng: Rng) -> None:
    state = np.zeros(80)
    for t in range(1, 80):
        state[t] = rng.normal(0.8 * state[t - 1], 0.4)
    rho, sigma = pm.Uniform("rho", -1, 1, shape=1), pm.HalfNormal("sigma")
    latent = pm.AR("latent", rho, sigma, init_dist=pm.Normal.dist(), shape=80)
    rate = pt.exp(pm.Normal("level", 0, 3) + latent)
    pm.Poisson("y", rate, observed=rng.poisson(np.exp(2 + state)))


@register_model(3)
def build_epidemic_scan(rng: Rng) -> None:
    def update_state(susceptible: Any, infected: Any, beta: Any, gamma: Any) -> Any:
        cases = susceptible * (1 - np.exp(-beta * infected))
        return susceptible - cases, infected * (1 - gamma) + cases

    states = [(1.0, 0.005)]
    for _ in range(50):
        states.append(update_state(*states[-1], 0.5, 0.2))
    y = rng.negative_binomial(20, 20 / (20 + 1000 * np.array(states)[1:, 1]))
    initial = [pt.ones(()), pm.Beta("initial", 1, 100)]
    rates = [pm.LogNormal("beta", -1, 0.5), pm.Beta("gamma", 2, 6)]
    _, infected = pytensor.scan(update_state, [], initial, rates, 50, return_updates=False)
    pm.NegativeBinomial("y", mu=1000 * infected, alpha=pm.Gamma("alpha", 2, 0.1), observed=y)


@register_model(3)
def build_beta_binomial_hierarchy(rng: Rng) -> None:
    trials = rng.integers(10, 50, 40)
    mean, size = pm.Beta("mean", 1, 1), pm.Pareto("size", 1.5, 1)
    rates = pm.Beta("rates", mean * size, (1 - mean) * size, shape=40)
    pm.Binomial("y", trials, rates, observed=rng.binomial(trials, rng.beta(3, 12, 40)))


@register_model(3)
def build_graded_response(rng: Rng) -> None:
    latent = rng.logistic(rng.normal(size=(60, 1)) * 1.3 - rng.normal(0, 0.5, 6))
    cutpoints = pm.Normal("cutpoints", [-1, 0, 1], 2, transform=pm.distributions.transforms.ordered)
    eta = pm.LogNormal("a", 0, 0.5, shape=6) * pm.Normal("trait", shape=(60, 1))
    eta -= pm.ZeroSumNormal("item", shape=6)
    y = np.digitize(latent, [-1.5, 0, 1.5])
    pm.OrderedLogistic("y", eta, cutpoints, observed=y, compute_p=False)


@register_model(3)
def build_mixture_of_regressions(rng: Rng) -> None:
    x = rng.uniform(0, 3, 200)
    y = rng.normal(np.where(rng.random(200) < 0.4, -1 - x, 1 + 0.5 * x), 0.6)
    intercepts = pm.Normal("a", [-1, 1], 2, transform=pm.distributions.transforms.ordered)
    means = intercepts + x[:, None] * pm.Normal("b", 0, 2, shape=2)
    pm.NormalMixture("y", pm.Dirichlet("w", [2, 2]), means, pm.HalfNormal("sigma"), observed=y)


@register_model(3)
def build_measurement_error(rng: Rng) -> None:
    x = rng.normal(size=60)
    latent = pm.Normal("x", pm.Normal("mean"), pm.HalfNormal("sd", 2), shape=60)
    pm.Normal("measured", latent, 0.5, observed=rng.normal(x, 0.5))
    logits = pm.Normal("a", 0, 2) + pm.Normal("b", 0, 2) * latent
    pm.Binomial("y", 5, logit_p=logits, observed=rng.binomial(5, expit(x - 0.5)))


@register_model(3)
def build_site_occupancy(rng: Rng) -> None:
    x, effort = rng.normal(size=120), rng.normal(size=(120, 4))
    y = rng.binomial(1, expit(0.5 + x))[:, None] * rng.binomial(1, expit(0.7 * effort))
    beta, alpha = pm.Normal("beta", 0, 1.5, shape=2), pm.Normal("alpha", 0, 1.5, shape=2)
    psi = pm.math.sigmoid(beta[0] + beta[1] * x)
    detections = pm.logp(pm.Bernoulli.dist(logit_p=alpha[0] + alpha[1] * effort), y).sum(1)
    pm.Potential("y", pt.log(psi * pt.exp(detections) + (1 - psi) * ~y.any(axis=1)))


@register_model(3)
def build_quantile_regression(rng: Rng) -> None:
    x = np.c_[np.ones(200), rng.uniform(0, 2, (200, 3))]
    y = rng.normal(x @ [1, 2, -1, 0], 0.5 + x[:, 1])
    location = x @ pm.Normal("beta", 0, 5, shape=4)
    pm.AsymmetricLaplace("y", mu=location, b=pm.HalfNormal("b", 3), q=0.8, observed=y)


@register_model(3)
def build_instrumental_variable(rng: Rng) -> None:
    z, confounder = rng.normal(size=(2, 150))
    treatment = rng.normal(0.8 * z + confounder, 0.7)
    y = np.c_[treatment, rng.normal(1.5 * treatment - confounder, 0.7)]
    chol, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.Exponential.dist(1, shape=2))
    mean = pm.Normal("a", 0, 3, shape=2) + pm.Normal("b", 0, 3, shape=2) * np.c_[z, treatment]
    pm.MvNormal("y", mean, chol=chol, observed=y)


@register_model(3)
def build_dose_response(rng: Rng) -> None:
    dose = np.repeat(np.geomspace(0.01, 100, 10), 4)
    y = rng.normal(1 + 4 * expit(1.2 * np.log(dose / 2)), 0.4)
    logits = pm.LogNormal("hill", 0, 0.5) * (np.log(dose) - pm.Normal("log_ec50", 0, 3))
    mean = pm.Normal("base", 0, 5) + pm.Normal("maximum", 0, 10) * pm.math.sigmoid(logits)
    pm.Normal("y", mean, pm.HalfCauchy("sigma", 1), observed=y)


@register_model(3)
def build_synthetic_control(rng: Rng) -> None:
    controls = np.cumsum(rng.normal(size=(60, 3)), axis=0) @ rng.normal(size=(3, 12))
    controls += rng.normal(0, 0.5, controls.shape)
    y = rng.normal(controls[:, :3] @ [0.5, 0.3, 0.2], 0.5)
    mean = controls @ pm.Dirichlet("weights", np.ones(12))
    pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=y)


@register_model(3)
def build_bambi_hurdle_gamma(rng: Rng) -> Any:
    x, z = rng.normal(size=(2, 200))
    y = rng.binomial(1, 0.7, 200) * rng.gamma(3, np.exp(0.5 * x) / 3)
    return create_bambi_model("y ~ x + z", "hurdle_gamma", y=y, x=x, z=z)


@register_model(3)
def build_bambi_random_slopes(rng: Rng) -> Any:
    x, group = rng.normal(size=300), rng.integers(15, size=300)
    y = rng.binomial(1, expit(rng.normal(size=15)[group] + rng.normal(1, 0.6, 15)[group] * x))
    return create_bambi_model("y ~ x + (x|g)", "bernoulli", y=y, x=x, g=group.astype(str))
