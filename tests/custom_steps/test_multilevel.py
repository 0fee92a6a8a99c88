"""Group effects, against answers in which the groups are integrated out."""

import numpy as np
import pymc as pm
import pytest
import scipy.stats as st
from scipy.special import log_expit, logsumexp

import custom_steps as cs
from custom_steps.analysis import factors
from custom_steps.conditionals.grouped.conditional import find_group_conditional
from custom_steps.conditionals.grouped.newton import create_initial_fit
from custom_steps.target import Target
from tests.custom_steps.support import (
    Z_LIMIT,
    GridDistribution,
    assert_distribution,
    assert_mean,
    get_max_z_score,
    get_routes,
    sample_compiled,
    sample_with_step,
)

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
# Half of the groups have one row, and the last has none.
GROUP = np.concatenate([np.arange(20), RNG.integers(10, size=60)])
SUCCESS = RNG.random(80) < 0.35


def get_kernel_names(idata):
    return idata.sample_stats.attrs["kernels"]


def create_logistic_model(centred):
    with pm.Model() as model:
        mean, sd, group = pm.Normal("mean"), pm.HalfNormal("sd"), pm.Data("group", GROUP)
        u = pm.Normal("u", mean, sd, shape=21) if centred else mean + sd * pm.Normal("z", shape=21)
        pm.Bernoulli("y", logit_p=u[group], observed=SUCCESS)
    return model


def integrate_logistic_posterior(group, max_sd=3):
    """The posteriors of the mean and the sd, which is near zero, by quadrature."""
    means, sds = np.linspace(-4, 2, 241), max_sd * (np.arange(750) + 0.5) / 750
    nodes, weights = np.polynomial.hermite_e.hermegauss(7 * max_sd)
    u = means[:, None, None] + sds[:, None] * nodes
    log_success = log_expit(u)
    log_failure = log_expit(-u)
    log_p = -(means[:, None] ** 2 + sds**2) / 2
    for rows in (SUCCESS[group == g] for g in np.unique(group)):
        log_p += np.log(np.exp(rows.sum() * log_success + (~rows).sum() * log_failure) @ weights)
    return GridDistribution(means, logsumexp(log_p, axis=1)), GridDistribution(
        sds, logsumexp(log_p, axis=0)
    )


@pytest.fixture(scope="module")
def centred():
    return create_logistic_model(centred=True)


@pytest.fixture(scope="module")
def exact_marginals():
    return integrate_logistic_posterior(GROUP)


@pytest.mark.parametrize(
    ("driver", "is_centred"), [(sample_compiled, 1), (sample_with_step, 1), (sample_compiled, 0)]
)
def test_small_groups_with_a_small_variance(centred, exact_marginals, driver, is_centred):
    posterior = driver(
        centred if is_centred else create_logistic_model(False), draws=8000
    ).posterior
    assert_distribution(posterior["mean"], exact_marginals[0])
    assert_distribution(posterior["sd"], exact_marginals[1])
    if is_centred:
        empty = (posterior["u"][..., -1] - posterior["mean"]) / posterior["sd"]
        assert_distribution(empty, st.norm())


@pytest.mark.filterwarnings("ignore::custom_steps.ConvergenceWarning")
def test_missed_dependency_is_detected(monkeypatch):
    def find_wrong_factor(terms, variables):
        factor = find_factor(terms, variables)
        factor.term_groups[-2] = len(factor.columns)  # the last datum is said to read no group
        return factor

    find_factor = factors._build_factor
    monkeypatch.setattr(factors, "_build_factor", find_wrong_factor)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x", shape=8), observed=np.full(8, 2))
    x = sample_compiled(model).posterior["x"].values
    assert_distribution(x[..., 0], st.norm(1, 0.5**0.5))
    assert get_max_z_score(x[..., -1], st.norm(1, 0.5**0.5), [0.5]) > Z_LIMIT


def test_step_method_follows_new_group_indices(centred):
    step, point = cs.MetropolisHastings(model=centred), centred.initial_point()
    step.setup_chain(np.random.default_rng(1), 1000, 12_000)
    point, regrouped, draws = step.step(point)[0], np.argsort(np.argsort(SUCCESS)) // 4, []
    regrouped[::3] = GROUP[::3]
    pm.set_data({"group": regrouped}, centred)
    for _ in range(13_000):
        draws.append((point := step.step(point)[0])["mean"])
    pm.set_data({"group": GROUP}, centred)
    assert_distribution(
        np.array([draws[1000:]]),
        integrate_logistic_posterior(regrouped, max_sd=6)[0],
        (0.1, 0.5, 0.9),
    )


def test_resumed_run_equals_uninterrupted_run(centred, tmp_path):
    options = {"model": centred, "quiet": True, "compute_convergence_checks": False}
    cs.save(sample_compiled(draws=300, **options), tmp_path / "run.nc")
    resumed = cs.resume(cs.load(tmp_path / "run.nc"), 300, **options)
    uninterrupted = sample_compiled(draws=600, **options)
    assert "group by group: [u]" in get_kernel_names(uninterrupted)
    np.testing.assert_array_equal(resumed.posterior["u"], uninterrupted.posterior["u"])


def test_nested_crossed_and_correlated_effects(crossed_route):
    """Classes within schools, crossed with raters who have an intercept and a slope."""
    rng = np.random.default_rng(1)
    room, rater, x = rng.integers(18, size=150), rng.integers(7, size=150), rng.normal(1, 1, 150)
    y = rng.normal(size=18)[room] + rng.normal(size=7)[rater] * x + rng.normal(0, 0.5, 150)
    root = np.array([[1.0, 0], [0.5, 0.7]])
    with pm.Model() as model:
        schools = pm.HalfNormal("sd") * pm.Normal("schools", shape=6)
        rooms = pm.Normal("rooms", pm.Normal("mean", 0, 2) + schools[np.arange(18) // 3], 0.8)
        lines = pm.Normal("lines", shape=(7, 2)) @ root.T
        pm.Normal("y", rooms[room] + lines[rater, 0] + lines[rater, 1] * x, 0.5, observed=y)
    idata = sample_compiled(model, cs.Auto(crossed_route))
    assert get_routes(idata) == [crossed_route]

    def is_same_group(labels):
        return labels[:, None] == labels

    slopes = np.column_stack([np.ones(150), x]) @ root
    rest = (
        4
        + 0.64 * is_same_group(room)
        + is_same_group(rater) * (slopes @ slopes.T)
        + 0.25 * np.eye(150)
    )
    sds = np.linspace(0.005, 4.005, 401)
    covariances = rest + sds[:, None, None] ** 2 * is_same_group(room // 3)
    solved = np.linalg.solve(covariances, y)
    log_p = -(solved @ y + np.linalg.slogdet(covariances)[1] + sds**2) / 2
    weights = np.exp(log_p - logsumexp(log_p))
    assert_distribution(idata.posterior["sd"], GridDistribution(sds, log_p))
    assert_mean(idata.posterior["mean"], 4 * weights @ solved.sum(axis=1))
    assert_mean(
        idata.posterior["lines"][..., 2, 1], weights @ solved @ (slopes[:, 1] * (rater == 2))
    )


@pytest.mark.parametrize("start", [0.01, 0.1, 1, 10])
def test_a_conditional_with_a_cusp_is_fitted_at_its_width_from_any_start(start):
    with pm.Model() as model:
        pm.Normal("y", pm.Laplace("a", 0, pm.HalfNormal("b"), shape=15), observed=np.zeros(15))
    target, scale = Target.from_model(model), 0.01
    conditional = find_group_conditional(target, target.variables)
    point = np.append(np.log(scale), np.zeros(15))
    (fit,), _ = conditional.refine(
        point[None], create_initial_fit(conditional.layout, point, start * scale)
    )
    assert np.exp(fit[15:]) == pytest.approx(st.laplace(0, scale).std(), rel=0.25)


def test_poisson_slopes_are_fitted_from_any_jittered_start():
    rng = np.random.default_rng(3)
    group = rng.integers(60, size=600)
    x = np.column_stack([np.ones(600), rng.normal(size=(600, 2))])
    with pm.Model() as model:
        u = pm.Normal("u", shape=(60, 3)) @ np.tri(3).T * pm.HalfNormal("sd", shape=3)
        pm.Poisson("y", pm.math.exp((x * u[group]).sum(axis=1)), observed=rng.poisson(2, 600))
    target = Target.from_model(model)
    conditional = find_group_conditional(target, target.variables)
    points = rng.uniform(-1, 1, (20, target.size))
    points[:, conditional.shared_columns] = 0.5
    assert np.ptp([conditional.fit_from_scratch(point)[1] for point in points]) < 2


def test_multiplied_crossed_effects_use_hmc():
    """There are too many slopes for them to be taken for the skills' hyperparameters."""
    with pm.Model() as model:
        slopes = pm.LogNormal("slopes", 0, 0.5, shape=12)
        skills = pm.Normal("skills", shape=(60, 1))
        pm.Bernoulli("y", logit_p=slopes * skills, observed=np.tri(60, 12, -20))
    assert get_kernel_names(sample_compiled(model, draws=None)).startswith(
        "Hamiltonian: [slopes, skills]"
    )


def test_groups_with_two_modes_each():
    y = np.linspace(2, 6, 70)
    with pm.Model() as model:
        pm.Normal(
            "y", pm.Normal("x", pm.Normal("mean", 0.3, 0.01), 2, shape=70) ** 2, 0.3, observed=y
        )
    x, grid = sample_compiled(model).posterior["x"], np.linspace(-4, 4, 8001)
    for k in (0, 35, 69):
        log_p = st.norm(0.3, 2).logpdf(grid) + st.norm(y[k], 0.3).logpdf(grid**2)
        assert_distribution(x[..., k], GridDistribution(grid, log_p), (0.05, 0.2, 0.6, 0.95))


def test_a_loading_and_its_effects_change_sign_together():
    y = np.random.default_rng(2).normal(0, 3, 40)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("loading", 1, 2) * pm.Normal("u", shape=40), 1, observed=y)
    grid = np.linspace(-7, 7, 2801)
    log_p = st.norm(1, 2).logpdf(grid) + st.norm(0, np.hypot(1, grid[:, None])).logpdf(y).sum(
        axis=1
    )
    assert_distribution(
        sample_compiled(model).posterior["loading"], GridDistribution(grid, log_p), (0.05, 0.5, 0.9)
    )


def test_unstored_effects_use_no_memory_and_are_diagnosed():
    with pm.Model() as model:
        u = pm.Normal("u", pm.Normal("mean"), 1, shape=3000)
        pm.Normal("y", u, 1, observed=np.linspace(-2, 3, 3000))
    with pytest.raises(MemoryError, match="var_names"):
        sample_compiled(model, draws=10**7)
    idata = sample_compiled(model, draws=None, var_names=["mean"])
    assert_distribution(idata.posterior["mean"], st.norm(750 / 1501, 1501**-0.5))
    longer = cs.resume(idata, 10, model=model, quiet=True)
    assert longer.posterior.sizes["draw"] == idata.posterior.sizes["draw"] + 10
    with pytest.warns(cs.ConvergenceWarning, match=r"not converged: .*u \(ESS"):
        sample_compiled(model, {"u": cs.RandomWalk(1e-3)}, 300, var_names=["mean"], tune=0)
