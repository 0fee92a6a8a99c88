"""Costly simulators: exact draws from a surrogate, and the bookkeeping of the true calls."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.stats as st
from scipy.special import logsumexp

import custom_steps as cs
import validation
from custom_steps.kernels.surrogate import SurrogateTraining
from custom_steps.surrogates.emulator import Emulator
from tests.custom_steps.support import (
    SEED,
    Z_LIMIT,
    GridDistribution,
    assert_distribution,
    assert_mean,
    get_routes,
    sample_with_step,
)

TIMES, OBSERVED, NOISE = np.array([0.2, 1, 2, 4]), np.array([1.3, 0.3, 0.4, -0.1]), 0.3
OPTIONS = {"random_seed": SEED, "cores": 1, "quiet": True, "proposal": cs.Surrogate()}

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Numba will use object mode")]


class Recorder:
    """A function that can be replaced without compiling again, and the inputs of its calls."""

    def __init__(self, function=None):
        self.function, self.inputs = function, []

    def __call__(self, x):
        self.inputs.append(x.tobytes())
        return self.function(x)


def compute_decay(x):
    return x[..., :1] * np.exp(-x[..., 1:] * TIMES)


SIMULATOR, LOG_P = Recorder(compute_decay), Recorder()
simulate = pytensor.wrap_py([pt.dvector], [pt.dvector])(lambda x: SIMULATOR(x))


@pytest.fixture(autouse=True)
def reset_recorders():
    SIMULATOR.function, SIMULATOR.inputs, LOG_P.inputs = compute_decay, [], []


@pytest.fixture(scope="module")
def model():
    with pm.Model() as model:
        curve = pm.Deterministic("curve", simulate(pm.LogNormal("x", shape=2)))
        pm.Normal("y", curve, NOISE, observed=pm.Data("data", OBSERVED))
    return model


@pytest.fixture(scope="module")
def result(model):
    """A complete run, and the inputs of its calls."""
    SIMULATOR.function, SIMULATOR.inputs = compute_decay, []
    return cs.sample(model=model, log_likelihood=True, **OPTIONS), SIMULATOR.inputs


def integrate_posterior():
    """Return the marginal distributions of log x, and the log evidence, by quadrature."""
    grid = np.linspace(-7, 7, 701)
    logs = np.stack(np.meshgrid(grid, grid, indexing="ij"), axis=-1)
    values = st.norm(compute_decay(np.exp(logs)), NOISE).logpdf(OBSERVED).sum(axis=-1)
    values += st.norm.logpdf(logs).sum(axis=-1)
    marginals = [GridDistribution(grid, logsumexp(values, axis)) for axis in (1, 0)]
    return marginals, logsumexp(values) + 2 * np.log(grid[1] - grid[0])


def assert_posterior(idata):
    for index, marginal in enumerate(integrate_posterior()[0]):
        assert_distribution(np.log(idata.posterior["x"][..., index]), marginal)


def assert_evidence(idata, model, expected):
    evidence = validation.log_evidence(idata, model)
    assert (evidence.method, evidence.reliable) == ("importance", True)
    assert abs(evidence.estimate - expected) < Z_LIMIT * evidence.mcse < Z_LIMIT * 0.05


@pytest.fixture
def biased_emulator(monkeypatch):
    decode = Emulator.decode
    monkeypatch.setattr(Emulator, "decode", lambda *arguments: 0.8 * decode(*arguments))


def test_posterior_and_evidence_match_quadrature(model, result):
    idata, _ = result
    assert get_routes(idata) == ["surrogate"]
    assert_posterior(idata)
    assert_evidence(idata, model, integrate_posterior()[1])
    assert len(SIMULATOR.inputs) <= 3


def test_deterministics_and_log_likelihood_repeat_no_call(result):
    idata, inputs = result
    assert idata.sample_stats.attrs["evaluations"] == len(inputs) < 6000
    assert len(inputs) - len(set(inputs)) == 1  # The test for a random simulator.
    curve = compute_decay(idata.posterior["x"].to_numpy())
    np.testing.assert_allclose(idata.posterior["curve"], curve, rtol=1e-9)
    np.testing.assert_allclose(idata.log_likelihood["y"], st.norm(curve, NOISE).logpdf(OBSERVED))


def test_evidence_does_not_use_the_weights_of_another_model(model, result):
    SIMULATOR.function = lambda x: 2 * compute_decay(x)
    with pytest.raises(ValueError, match="do not belong to this model"):
        validation.log_evidence(result[0], model)


@pytest.mark.usefixtures("biased_emulator")
def test_a_biased_surrogate_gives_exact_draws_and_evidence(model):
    idata = cs.sample(700, thin=2, model=model, **OPTIONS)
    assert get_routes(idata) == ["surrogate"]
    assert idata.sample_stats["accepted"].mean() < 0.8
    assert_posterior(idata)
    assert_evidence(idata, model, integrate_posterior()[1])


@pytest.fixture
def make_biased_step(monkeypatch):
    """A step factory whose steps share one surrogate, which is biased after its training."""
    fits, train, decode = [], SurrogateTraining.init, Emulator.decode

    def train_once(*arguments):
        if not fits:
            fits.append(train(*arguments))
            monkeypatch.setattr(Emulator, "decode", lambda *arguments: 0.7 * decode(*arguments))
        return fits[0]

    monkeypatch.setattr(SurrogateTraining, "init", train_once)
    return lambda model: cs.MetropolisHastings(proposal=cs.Surrogate(), model=model)


def test_the_step_method_with_a_biased_surrogate_matches_quadrature(model, make_biased_step):
    step = make_biased_step(model)
    assert_posterior(sample_with_step(model, None, 1000, step, tune=10, chains=1))


def test_the_step_method_with_a_biased_surrogate_is_invariant(model, make_biased_step):
    options = {"replicates": 100, "steps": 2, "tune": 1, "progressbar": False, "random_seed": SEED}
    validation.check_sampler(make_biased_step, model, **options).raise_if_failed()


def test_a_surrogate_beside_a_discrete_variable_matches_quadrature():
    with pm.Model() as model:
        shift = 0.3 * pm.Bernoulli("is_shifted", 0.5)
        pm.Normal("y", simulate(pm.LogNormal("x", shape=2)) + shift, NOISE, observed=OBSERVED)
    options = OPTIONS | {"proposal": {"x": cs.Surrogate()}, "compute_convergence_checks": False}
    idata = cs.sample(600, tune=20, chains=2, model=model, **options)
    curves = compute_decay(np.random.default_rng(0).lognormal(size=(200_000, 2)))
    masses = [st.norm(curves + shift, NOISE).pdf(OBSERVED).prod(1).mean() for shift in (0, 0.3)]
    assert_mean(idata.posterior["is_shifted"], masses[1] / sum(masses))
    assert len(SIMULATOR.inputs) - len(set(SIMULATOR.inputs)) == 1


def test_the_default_plan_has_a_surrogate_only_for_costly_calls(model):
    assert cs.plan_sampler(model).routes == ["fitted"]
    SIMULATOR.function = lambda x: time.sleep(0.002) or compute_decay(x)
    assert cs.plan_sampler(model).routes == ["surrogate"]
    assert cs.plan_sampler(model, proposal=cs.Auto(exclude="surrogate")).routes == ["fitted"]


def test_threads_and_processes_give_the_same_draws(model, result):
    expected = result[0].posterior["x"][:, :20]
    options = OPTIONS | {"model": model, "compute_convergence_checks": False}
    with ThreadPoolExecutor(7) as executor:
        assert cs.sample(20, executor=executor, **options).posterior["x"].equals(expected)
    SIMULATOR.function = lambda x: time.sleep(0.0005) or compute_decay(x)
    SIMULATOR.inputs = []
    assert cs.sample(20, **options | {"cores": 2, "proposal": None}).posterior["x"].equals(expected)
    assert len(SIMULATOR.inputs) < 10  # Other processes made the rest.


def test_a_saved_run_resumes_as_if_uninterrupted(model, result, tmp_path):
    options = {"model": model, "cores": 1, "quiet": True, "compute_convergence_checks": False}
    cs.save(cs.sample(130, **OPTIONS | options), tmp_path / "run.nc")
    idata = cs.resume(cs.load(tmp_path / "run.nc"), 170, **options)
    expected = result[0].isel(draw=slice(300))
    np.testing.assert_allclose(idata.posterior["x"], expected.posterior["x"])
    np.testing.assert_allclose(*(x.sample_stats["log_weight"] for x in (idata, expected)))
    assert idata.sample_stats.attrs["evaluations"] == len(SIMULATOR.inputs)


def test_a_checkpoint_survives_an_exception_and_refuses_other_models(model, tmp_path):
    path, call_indices = tmp_path / "calls.db", count()
    options = OPTIONS | {"model": model, "random_seed": None, "compute_convergence_checks": False}

    def fail_eventually(x):
        if next(call_indices) >= 300:
            raise ConnectionError("no licence")
        return compute_decay(x)

    SIMULATOR.function = fail_eventually
    with pytest.raises(ConnectionError, match="no licence"):
        cs.sample(10, checkpoint=path, **options)
    finished, SIMULATOR.inputs = set(SIMULATOR.inputs[:300]), []
    SIMULATOR.function = compute_decay
    first = cs.sample(10, checkpoint=path, **options)
    assert sum(x in finished for x in SIMULATOR.inputs) == 1  # The test for another simulator.
    SIMULATOR.inputs = []
    assert cs.sample(10, checkpoint=path, **options).posterior["x"].equals(first.posterior["x"])
    assert len(SIMULATOR.inputs) == 1

    copy = shutil.copy(path, tmp_path / "copy.db")
    SIMULATOR.function = lambda x: 1.001 * compute_decay(x)
    with pytest.raises(ValueError, match="no longer gives the recorded outputs"):
        cs.sample(10, checkpoint=path, **options)
    pm.set_data({"data": OBSERVED + 1}, model)
    try:
        with pytest.raises(ValueError, match=r"another model or other data\. Pass"):
            cs.sample(10, checkpoint=path, **options)
    finally:
        pm.set_data({"data": OBSERVED}, model)
    assert path.read_bytes() == copy.read_bytes()


def test_a_file_that_is_no_checkpoint_is_refused_and_unchanged(model, tmp_path):
    (path := tmp_path / "data.csv").write_text("x,y\n" * 100)
    with pytest.raises(ValueError, match="Cannot use checkpoint"):
        cs.sample(model=model, checkpoint=path)
    assert path.read_text() == "x,y\n" * 100


def test_an_exception_during_sampling_carries_the_draws(model, result):
    expected = result[0].posterior["x"]
    trigger = expected[0, np.flatnonzero(result[0].sample_stats["accepted"][0])[50]].to_numpy()

    def fail_at_trigger(x):
        if np.allclose(x, trigger, rtol=1e-9, atol=0):
            raise ZeroDivisionError
        return compute_decay(x)

    SIMULATOR.function = fail_at_trigger
    with pytest.raises(ZeroDivisionError, match="The inputs of") as caught:
        cs.sample(model=model, **OPTIONS)
    draws = caught.value.idata.posterior["x"]
    assert draws.sizes["draw"] >= 50
    assert draws.equals(expected[:, : draws.sizes["draw"]])


@pytest.mark.parametrize("proposal", [None, cs.Auto(exclude="surrogate")])
@pytest.mark.parametrize("limit", [150, 900])
def test_max_evaluations_is_never_exceeded(model, proposal, limit):
    with pytest.warns(cs.ConvergenceWarning):
        idata = cs.sample(model=model, max_evaluations=limit, **OPTIONS | {"proposal": proposal})
    assert 0.9 * limit < idata.sample_stats.attrs["evaluations"] == len(SIMULATOR.inputs) <= limit


def test_an_expired_max_seconds_gives_draws_and_a_warning(model):
    with pytest.warns(cs.ConvergenceWarning, match="cut short"):
        idata = cs.sample(model=model, max_seconds=1e-6, **OPTIONS)
    assert idata.posterior.sizes["draw"] == 1
    assert len(SIMULATOR.inputs) < 30


def test_options_for_simulators_are_refused_without_one(pair, tmp_path):
    with pytest.raises(ValueError, match="calls no Python Op"):
        cs.sample(model=pair, proposal=cs.Surrogate())
    with pytest.raises(ValueError, match="density has none"):
        cs.sample(model=pair, checkpoint=tmp_path / "calls.db")
    with pytest.raises(ValueError, match="max_evaluations must be an integer"):
        cs.sample(model=pair, max_evaluations=0)


def test_two_modes_of_a_plain_density_get_their_masses():
    def compute_log_density(x):
        return np.logaddexp(np.log(3) - 8 * (x - 2) @ (x - 2), -8 * (x + 2) @ (x + 2))

    LOG_P.function = compute_log_density
    idata = cs.sample_density(LOG_P, [1.0, 1.0], **OPTIONS)
    assert get_routes(idata) == ["surrogate"]
    assert_mean(idata.posterior["x"][..., 0] > 0, 0.75)
    assert_evidence(idata, LOG_P, np.log(np.pi / 2))


def test_nan_rejects_its_point_and_is_counted():
    LOG_P.function = lambda x: np.nan if x[0] < 0 else -x @ x / 2
    with pytest.warns(cs.DensityWarning, match="NaN at"):
        idata = cs.sample_density(LOG_P, [1.0, 1.0], **OPTIONS)
    assert get_routes(idata) == ["surrogate"]
    assert idata.sample_stats.attrs["nan_densities"] == idata.sample_stats["nan_density"].sum() > 0
    assert_distribution(idata.posterior["x"][..., 0], st.halfnorm())


def test_a_rough_density_falls_back_to_the_usual_kernels():
    LOG_P.function = lambda x: -x @ x / 2 + 20 * np.sin(1e5 * x[0]) * np.sin(1e5 * x[1])
    with pytest.warns(cs.ConvergenceWarning):
        idata = cs.sample_density(LOG_P, [1.0, 1.0], max_evaluations=9000, **OPTIONS)
    assert idata.sample_stats.attrs["plan"].split()[:2] == ["surrogate", "rejected"]
    assert get_routes(idata) == ["fitted"]
    assert idata.sample_stats.attrs["evaluations"] == len(LOG_P.inputs)


def test_a_random_simulator_is_named_and_gets_no_surrogate(model, tmp_path):
    rng = np.random.default_rng(0)
    SIMULATOR.function = lambda x: compute_decay(x) + rng.normal(0, 0.01)
    with pytest.warns(cs.DensityWarning, match="<lambda>} gave two different outputs"):
        assert cs.plan_sampler(model, proposal=cs.Surrogate()).routes == ["fitted"]
    with pytest.raises(ValueError, match="no checkpoint can replay it"):
        cs.sample(model=model, checkpoint=tmp_path / "calls.db")
