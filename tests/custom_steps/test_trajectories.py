"""The Langevin and Hamiltonian proposals, and the default's selection of HMC."""

from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import scipy.stats as st
from pytensor.compile.ops import wrap_py
from scipy.special import softmax

import custom_steps as cs
from custom_steps.approximations.t_mixture import TMixture
from custom_steps.mixing import get_sampler_warnings
from custom_steps.search.result import ModeSearchResult
from custom_steps.target import Target
from custom_steps.target.block import Block
from tests.custom_steps.support import (
    GridDistribution,
    assert_distribution,
    assert_mean,
    get_routes,
    sample_compiled,
    sample_with_step,
)

pytestmark = pytest.mark.slow

UNCHECKED = {"compute_convergence_checks": False}


def get_kernel_names(idata):
    return {line.split(":")[0] for line in idata.sample_stats.attrs["kernels"].split("; ")}


@pytest.fixture(scope="module")
def irregular():
    """A boundary, a NaN density, a NaN gradient at a finite density, an angle and an indicator."""
    with pm.Model() as model:
        pm.Exponential("bounded", 1, default_transform=None)
        pm.Potential("undefined", 2 * pt.log(pt.sqrt(pm.Normal("rayleigh", initval=1))))
        kinked = pm.Normal("kinked")
        pm.Potential("kink", pt.where(kinked > 0, -kinked * pt.sqrt(kinked), 0))
        pm.VonMises("angle", 3, 1)
        pm.Normal("shifted", 2 * pm.Bernoulli("indicator", 0.3))
    return model


@pytest.mark.parametrize(
    "proposal",
    [cs.Hamiltonian(), cs.Hamiltonian(0.15, 4), cs.Hamiltonian(steps=3), cs.Langevin(0.5)],
    ids=str,
)
def test_boundaries_and_nan_regions_preserve_the_posterior(irregular, proposal):
    with pytest.warns(cs.DensityWarning):
        posterior = sample_compiled(irregular, proposal, 30_000, **UNCHECKED).posterior
    grid = np.linspace(-7, 7, 20_001)
    assert_distribution(posterior["bounded"], st.expon())
    assert_distribution(posterior["rayleigh"], st.rayleigh())
    assert_distribution(
        posterior["kinked"], GridDistribution(grid, -(grid**2) / 2 - grid.clip(0) ** 1.5)
    )
    assert_distribution(
        posterior["angle"], GridDistribution(grid * np.pi / 7, np.cos(grid * np.pi / 7 - 3))
    )
    assert_mean(posterior["shifted"], 0.6)


@pytest.fixture(scope="module")
def funnel():
    with pm.Model() as model:
        pm.Normal("x", 0, pt.exp(pm.Normal("log_sd", 0, 1.5)), shape=3)
    return model


# The mouth's last percent is visited in rare, long excursions, so its ESS cannot be estimated.
FUNNEL_LEVELS = (0.01, 0.1, 0.5, 0.9)


def test_delayed_rejection_reaches_the_neck_of_a_funnel(funnel):
    posterior = sample_compiled(funnel, cs.Hamiltonian(), 15_000, **UNCHECKED).posterior
    assert_distribution(posterior["log_sd"], st.norm(0, 1.5), FUNNEL_LEVELS)


def test_delayed_rejection_is_exact_when_most_trajectories_are_retried(funnel):
    posterior = sample_compiled(
        funnel, cs.Hamiltonian(target_accept=0.3), 4000, **UNCHECKED
    ).posterior
    assert_distribution(posterior["log_sd"], st.norm(0, 1.5), FUNNEL_LEVELS)


def test_divergences_are_recorded_and_warned_of(funnel):
    with pytest.warns(cs.ConvergenceWarning) as caught:
        idata = sample_compiled(funnel, cs.Hamiltonian(0.5), 2000)
    diverging = idata.sample_stats["diverging"]
    assert any(f"{int(diverging.sum()):,} draws had divergences" in str(w.message) for w in caught)
    assert not idata.sample_stats["accepted"].values[diverging.values].any()
    assert "Divergent" in get_sampler_warnings(idata)[-1]
    assert sample_with_step(funnel, cs.Hamiltonian(0.5), 1000).sample_stats["diverging"].any()


@pytest.mark.parametrize("driver", [sample_compiled, sample_with_step])
def test_a_fixed_step_size_has_the_standard_meaning(pair, driver):
    options = UNCHECKED if driver is sample_compiled else {}
    a = driver(pair, {"a": cs.Langevin(0.1)}, 4000, **options).posterior["a"].values
    # Under a tenth of a percent of such short steps are rejected.
    assert_distribution((a[:, 1:] - a[:, :-1] * (1 - 0.1**2 / 2)) / 0.1, st.norm())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: cs.Langevin(0), "step_size must be positive"),
        (lambda: cs.Hamiltonian([1, np.nan]), "step_size must be positive"),
        (lambda: cs.Hamiltonian(steps=0), "steps"),
        (lambda: cs.Hamiltonian([1, 2, 3]), "3 step sizes, but there are 2"),
    ],
)
def test_bad_settings_are_refused(pair, build, message):
    with pytest.raises(ValueError, match=message):
        sample_compiled(pair, build())


@pytest.fixture(scope="module")
def series():
    """A random walk of 200 steps, on a scale far from one."""
    with pm.Model() as model:
        pm.GaussianRandomWalk("x", sigma=50, init_dist=pm.Normal.dist(1000, 50), shape=200)
    return model


def test_a_large_model_uses_hmc(series):
    idata = sample_compiled(series, draws=None, max_draws=2000)
    assert get_kernel_names(idata) == {"Hamiltonian"}
    assert not idata.sample_stats["diverging"].any()
    assert_distribution(idata.posterior["x"][..., -1], st.norm(1000, 50 * np.sqrt(200)))
    assert_distribution(np.diff(idata.posterior["x"])[..., 100], st.norm(0, 50))


def test_a_distant_start_reaches_equilibrium_during_tuning(series):
    far = {"x": np.tile([-1e5, 1e5], 100)}
    steps = np.diff(sample_compiled(series, draws=5, initvals=far, **UNCHECKED).posterior["x"])
    assert np.abs(steps).max() < 6 * 50


def test_a_resumed_run_matches_an_uninterrupted_one_on_any_core_count(series, tmp_path):
    cs.save(sample_compiled(series, draws=30, **UNCHECKED), tmp_path / "run.nc")
    resumed = cs.resume(cs.load(tmp_path / "run.nc"), 20, model=series, quiet=True, **UNCHECKED)
    unbroken = sample_compiled(series, draws=50, cores=2, **UNCHECKED)
    np.testing.assert_array_equal(resumed.posterior["x"], unbroken.posterior["x"])


def test_the_step_method_uses_hmc(series):
    x = sample_with_step(series, draws=1000).posterior["x"]
    assert_distribution(x[..., -1], st.norm(1000, 50 * np.sqrt(200)))


@pytest.fixture(scope="module")
def skewed():
    """Thirty coordinates with one mode or two, and with a skew that no fitted proposal follows."""
    with pm.Model() as model:
        x = pm.Gamma("x", pm.Data("shape", 0.3), 1, shape=29)
        pm.Potential("no groups", pm.Data("nothing", 0.0) * pt.log(x.sum()))
        pm.NormalMixture("side", [0.5, 0.5], pm.Data("gap", 0.0) * np.array([-1, 1]))
    return model


def set_skewed_data(model, **data):
    pm.set_data({"shape": 0.3, "gap": 0.0} | data, model=model)
    return model


def test_a_good_fit_compiles_no_gradient(skewed, monkeypatch):
    monkeypatch.setattr(Target, "get_gradient", None)
    idata = sample_compiled(set_skewed_data(skewed, shape=100.0), draws=100, **UNCHECKED)
    assert "Hamiltonian" not in get_kernel_names(idata)


def test_a_fit_that_fails_its_trial_is_replaced_by_hmc(skewed):
    options = {"proposal": cs.Auto(exclude="warped-hmc"), **UNCHECKED}
    first = sample_compiled(set_skewed_data(skewed, shape=0.1), draws=10, chains=2, **options)
    idata = cs.resume(first, 3000, model=skewed, quiet=True, **options)
    assert get_routes(idata) == ["hmc"]
    assert "its trial gave" in idata.sample_stats.attrs["plan"]
    assert_distribution(idata.posterior["x"][..., 0], st.gamma(0.1))


def test_hmc_jumps_between_the_modes_that_the_search_finds(skewed):
    idata = sample_compiled(
        set_skewed_data(skewed, shape=5.0, gap=12.0), cs.Auto("hmc"), draws=5000
    )
    assert get_kernel_names(idata) == {"fitted independence", "Hamiltonian"}
    assert_mean(idata.posterior["side"] > 0, 0.5)


def test_degenerate_importance_weights_give_no_mode_warning():
    rng = np.random.default_rng(0)
    points, log_weights = rng.standard_normal((2000, 30)), 8 * rng.standard_normal(2000)
    weights = softmax(log_weights)
    narrow_fit = TMixture.from_normals([1], points[[weights.argmax()]], [0.05 * np.eye(30)])
    mode_mixture = SimpleNamespace(sample=(points, weights), mixture=narrow_fit)
    assert (
        ModeSearchResult(narrow_fit, mode_mixture=mode_mixture, singleton_mass=1.0).get_warning(
            points
        )
        is None
    )


def test_a_missing_gradient_is_an_error_only_if_hmc_is_requested():
    @wrap_py(itypes=[pt.dvector], otypes=[pt.dscalar])
    def simulator(x):
        return np.asarray(-x @ x / 2)

    with pm.Model() as model:
        pm.Potential("likelihood", simulator(pm.Normal("x", shape=61)))
    with pytest.raises(ValueError, match=r"simulator.* has none. Langevin needs one for x"):
        sample_compiled(model, cs.Langevin())
    idata = sample_compiled(model, draws=10, tune=0, chains=1, **UNCHECKED)
    assert "Hamiltonian" not in get_kernel_names(idata)


@pytest.fixture(scope="module")
def exponentials():
    """Twenty independent coordinates, whose trajectories have energy errors."""
    with pm.Model() as model:
        pm.Gamma("x", 1, 1, shape=20)
    return model


@pytest.mark.parametrize("source", ["sample", "proposal", "step method"])
def test_target_accept_sets_the_acceptance_rate(exponentials, source):
    def get_acceptance_rate(target_accept):
        if source == "sample":
            options = {"target_accept": target_accept, **UNCHECKED}
            idata = sample_compiled(exponentials, cs.Auto("hmc"), 500, **options)
        elif source == "proposal":  # It takes precedence over the run's.
            proposal = cs.Hamiltonian(target_accept=target_accept)
            idata = sample_compiled(exponentials, proposal, 500, target_accept=0.5, **UNCHECKED)
        else:
            options = {"proposal": cs.Hamiltonian(), "target_accept": target_accept}
            step = cs.MetropolisHastings(model=exponentials, **options)
            idata = sample_with_step(exponentials, draws=1000, step=step)
        return float(idata.sample_stats["acceptance_rate"].mean())

    # The step size is tuned on about 100 trajectories, whose rejection rates have sd <= mean * 2.
    assert 1 - get_acceptance_rate(0.7) == pytest.approx(0.3, rel=0.6)
    assert 1 - get_acceptance_rate(0.97) == pytest.approx(0.03, rel=0.6)


def test_target_accept_applies_to_whitened_hmc():
    group = np.repeat(np.arange(10), 3)
    with pm.Model() as model:
        effect = pm.Normal("effect", pm.Normal("mean"), pm.HalfNormal("sd"), shape=10)
        pm.Poisson("y", pt.exp(effect[group]), observed=group % 4)
    rates = []
    for target_accept in (0.5, 0.99):
        options = {"target_accept": target_accept, **UNCHECKED}
        idata = sample_compiled(model, cs.Auto("coupled-effects"), 1000, **options)
        rates.append(idata.sample_stats["acceptance_rate"].mean())
    # Half of a step's decisions are HMC's, whose step size has a maximum.
    assert rates[1] - rates[0] > 0.05


@pytest.mark.parametrize("driver", [sample_compiled, sample_with_step])
def test_the_energy_is_the_hamiltonian_of_each_draw(exponentials, driver):
    statistics = driver(exponentials, cs.Hamiltonian(target_accept=0.7), 3000).sample_stats
    assert_distribution(statistics["energy"] + statistics["lp"], st.gamma(20 / 2))


def test_every_draw_of_a_mixture_with_hmc_has_an_energy(exponentials, tmp_path):
    proposal = cs.Mixture([(1, cs.Hamiltonian()), (1, cs.RandomWalk(0.1))])
    unbroken = sample_compiled(exponentials, proposal, 60, **UNCHECKED)
    cs.save(sample_compiled(exponentials, proposal, 30, **UNCHECKED), tmp_path / "run.nc")
    options = {"model": exponentials, "proposal": proposal, "quiet": True, **UNCHECKED}
    resumed = cs.resume(cs.load(tmp_path / "run.nc"), 30, **options)
    assert np.isfinite(unbroken.sample_stats["energy"]).all()
    np.testing.assert_allclose(resumed.sample_stats["energy"], unbroken.sample_stats["energy"])
    del unbroken["sample_stats"]["energy"]  # As in a result of 0.2.0.
    assert "energy" not in cs.resume(unbroken, 5, **options).sample_stats
    assert (
        "energy" not in sample_compiled(exponentials, cs.RandomWalk(), 5, **UNCHECKED).sample_stats
    )


@pytest.mark.parametrize(
    ("proposal", "expected"),
    [
        (cs.Hamiltonian(), ["Raise target_accept", "Write x in non-centred"]),
        (cs.Langevin(), ["Raise target_accept", "Use Hamiltonian()", "Write x"]),
        (cs.Hamiltonian(0.5), ["Lower step_size", "Write x"]),
    ],
)
def test_divergence_remedies_depend_on_the_kernel(funnel, exponentials, proposal, expected):
    for model, prefixes in ((funnel, expected), (exponentials, expected[:-1])):
        target = Target.from_model(model)
        kernel = proposal.create_kernel(Block(target, target.variables))
        for remedy, prefix in zip(kernel.get_divergence_remedies(), prefixes, strict=True):
            assert remedy.startswith(prefix)
