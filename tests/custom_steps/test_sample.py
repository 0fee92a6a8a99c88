import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm
import pytest
import scipy.stats as st
import xarray as xr
from numba.core import event

import custom_steps as cs
from custom_steps.driver import run
from tests.custom_steps.support import SEED, assert_distribution, sample_compiled, sample_with_step

UNCHECKED = {"compute_convergence_checks": False}


def create_grouped_model():
    with pm.Model(coords={"group": ["north", "south"]}) as model:
        index = pm.Data("index", np.array([0, 0, 1, 1, 1]), dims="row")
        means = pm.Normal("means", dims="group")
        pm.Deterministic("difference", means[1] - means[0])
        pm.HalfNormal("unused")
        observations = pm.Data("observations", np.array([0.1, -0.3, 1.2, 0.8, 1.0]), dims="row")
        pm.Normal("y", means[index], observed=observations, dims="row")
    return model


@pytest.fixture(scope="module")
def grouped():
    return create_grouped_model()


# With two or three rows per group each is influential, and ArviZ may warn.
@pytest.mark.filterwarnings("ignore:Estimated shape parameter of Pareto")
def test_result_groups_and_dims_match_pm_sample(grouped):
    actual = sample_compiled(grouped, draws=501, chains=2, log_likelihood=True, **UNCHECKED)
    reference = sample_with_step(grouped, draws=501)
    for group in reference.children:
        assert set(actual[group].data_vars) == set(reference[group].data_vars)
        for name, array in reference[group].data_vars.items():
            assert (actual[group][name].dims, actual[group][name].dtype) == (
                array.dims,
                array.dtype,
            )
            assert actual[group][name].coords.equals(array.coords)
    expected = pm.compute_log_likelihood(
        actual, model=grouped, extend_inferencedata=False, progressbar=False
    )
    xr.testing.assert_allclose(actual.log_likelihood["y"], expected["y"])
    assert list(az.summary(actual).index) == [
        "means[north]",
        "means[south]",
        "unused",
        "difference",
    ]
    assert np.isfinite(az.loo(actual).elpd)
    predicted = pm.sample_posterior_predictive(actual, model=grouped, progressbar=False)
    assert predicted.posterior_predictive["y"].shape == (2, 501, 5)


def test_set_data_reuses_compiled_code_and_refits():
    model = create_grouped_model()
    step = cs.MetropolisHastings(model=model)
    assert_distribution(sample_compiled(model).posterior["means"][..., 1], st.norm(0.75, 0.5))
    pm.set_data(
        {"index": np.ones(8, int), "observations": np.full(8, 90.0)},
        model,
        coords={"row": range(8)},
    )
    with event.install_recorder("numba:compile") as compilations:
        idata = sample_compiled(model)
    assert not compilations.buffer
    for result in (idata, sample_with_step(model, step=step)):
        assert_distribution(result.posterior["means"][..., 1], st.norm(80, 1 / 3))


def test_adding_a_variable_recompiles_the_model():
    with pm.Model() as model:
        x = pm.Normal("x")
        sample_compiled(model)
        pm.Normal("y", x, observed=2)
    assert_distribution(sample_compiled(model).posterior["x"], st.norm(1, np.sqrt(0.5)))


def test_adaptive_length_reaches_target_ess(pair):
    idata = sample_compiled(pair, cs.RandomWalk(), draws=None, target_ess=2500)
    for method in ("bulk", "tail"):
        assert az.ess(idata, method=method).to_dataset().to_dataarray().min() >= 2500
    assert az.rhat(idata).to_dataset().to_dataarray().max() < 1.01


@pytest.mark.slow
def test_draws_are_independent_of_cores_and_executor(pair, monkeypatch):
    expected = sample_compiled(pair).posterior.to_dataset()
    assert not expected.equals(sample_compiled(pair, random_seed=SEED + 1).posterior.to_dataset())
    assert len(np.unique(expected["a"][:, 0])) == 4
    assert expected.equals(sample_compiled(pair, cores=2).posterior.to_dataset())
    with ThreadPoolExecutor(2) as pool:
        assert expected.equals(sample_compiled(pair, executor=pool).posterior.to_dataset())
    monkeypatch.setattr(run, "_LOCAL_SEGMENT_SECONDS", 5e-4)
    assert expected.equals(sample_compiled(pair).posterior.to_dataset())


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_step_draws_are_independent_of_start_method(pair, method):
    step = cs.MetropolisHastings(model=pair)
    serial = sample_with_step(pair, step=step, draws=200)
    parallel = sample_with_step(pair, step=step, draws=200, cores=2, mp_ctx=method)
    assert serial.posterior.to_dataset().equals(parallel.posterior.to_dataset())


def test_thinning_keeps_every_nth_step(pair):
    unthinned = sample_compiled(pair, draws=7000, var_names=["b"])
    thinned = sample_compiled(pair, draws=1000, thin=7, var_names=["b"])
    assert list(thinned.posterior.data_vars) == ["b"]
    np.testing.assert_array_equal(thinned.posterior["b"], unthinned.posterior["b"][:, 6::7])


def test_initvals_are_exact_and_other_starts_are_jittered(pair):
    tiny_walk = cs.RandomWalk(1e-12)
    first = sample_compiled(pair, tiny_walk, 1, tune=0, initvals={"b": 7}, **UNCHECKED).posterior
    np.testing.assert_allclose(first["b"], 7)
    assert first["a"].std() > 0.01


@pytest.mark.parametrize("driver", [sample_compiled, sample_with_step])
def test_zero_density_start_raises(driver):
    with pm.Model() as model:
        pm.Uniform("y", 0, pm.Beta("top", 1, 1), observed=50)
    with pytest.raises(ValueError, match=r"start has zero density: top=.*cause is in y"):
        driver(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draws": 0}, "draws must be an integer of at least 1"),
        ({"draws": 10.5}, "draws must be an integer"),
        ({"tune": -1}, "tune must be"),
        ({"chains": 0}, "chains must be"),
        ({"max_seconds": 0}, "max_seconds must be positive"),
        ({"thin": 0}, "thin must be"),
        ({"target_ess": -1}, "target_ess must be"),
        ({"var_names": ["c"]}, r"var_names has \['c'\]"),
        ({"initvals": {"c": 1}}, "'c' is not a free variable"),
        ({"initvals": {"a": [1, 2]}}, "gives a the shape"),
        ({"initvals": {"b": -1}}, "start has zero density.*cause is in b"),
        ({"initvals": [{}, {}]}, "2 entries for 4 chains"),
        ({"callback": print}, r"does not support callback. Use pm.sample"),
        ({"nuts": {"target_accept": 0.9}}, "pass target_accept= directly"),
        ({"target_accept": 95}, "target_accept must be between 0 and 1"),
        ({"idata_kwargs": {"include_transformed": True}}, "does not support .'include_transformed"),
    ],
)
def test_invalid_arguments_raise(pair, options, message):
    with pytest.raises(ValueError, match=message):
        sample_compiled(pair, **options)


def test_memory_error_states_the_required_size(pair):
    with pytest.raises(MemoryError, match=r"need [\d,.]+ GB"):
        sample_compiled(pair, draws=10**13)


def test_interrupt_returns_resumable_draws(pair, monkeypatch):
    store_segment = run.Run._store_segment

    def store_and_interrupt(self, index, segment):
        store_segment(self, index, segment)
        if min(self.draw_counts) > 0:
            os.kill(os.getpid(), signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(run.Run, "_store_segment", store_and_interrupt)
        patch.setattr(run, "_LOCAL_SEGMENT_SECONDS", 0.01)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        with pytest.warns(cs.InterruptWarning, match="the result holds"):
            partial = sample_compiled(pair, draws=10**6)
    resumed = cs.resume(partial, 1000, model=pair, progressbar=False, **UNCHECKED).posterior
    uninterrupted = sample_compiled(
        pair, draws=partial.posterior.sizes["draw"] + 1000, **UNCHECKED
    ).posterior
    np.testing.assert_array_equal(resumed["b"], uninterrupted["b"].sel(chain=resumed["chain"]))


RESUME_SCRIPT = """
import sys, custom_steps as cs
from tests.custom_steps.test_sample import create_grouped_model
idata = cs.resume(cs.load(sys.argv[1]), 700, model=create_grouped_model(), progressbar=False)
cs.save(idata, sys.argv[1])
"""


@pytest.mark.slow
def test_resume_in_a_new_process_matches_an_uninterrupted_run(grouped, tmp_path, pytestconfig):
    path = tmp_path / "run.nc"
    cs.save(sample_compiled(grouped, draws=600, thin=3), path)
    subprocess.run(
        [sys.executable, "-c", RESUME_SCRIPT, path], check=True, cwd=pytestconfig.rootpath
    )
    resumed, uninterrupted = cs.load(path), sample_compiled(grouped, draws=1300, thin=3)
    for group in ("posterior", "unconstrained_posterior", "sample_stats"):
        xr.testing.assert_equal(resumed[group].to_dataset(), uninterrupted[group].to_dataset())


def test_resume_with_a_proposer_matches_an_uninterrupted_run(lopsided):
    proposer = cs.Proposer(lambda x, rng: x + rng.normal(0, 0.3), symmetric=True)
    first = sample_compiled(lopsided, proposer, 1000, **UNCHECKED)
    resumed = cs.resume(first, 500, model=lopsided, proposal=proposer, cores=1, progressbar=False)
    assert resumed.posterior["theta"].equals(
        sample_compiled(lopsided, proposer, 1500).posterior["theta"]
    )


def test_resume_rejects_another_model_or_proposal(pair):
    idata = sample_compiled(pair)
    with pytest.raises(ValueError, match="same model and proposal"):
        cs.resume(idata, 10, model=pair, proposal=cs.RandomWalk(1))
    with pm.Model() as other:
        pm.Normal("a", 1)
        pm.Gamma("b", 3, 2)
    with pytest.raises(ValueError, match="another model, or with other data"):
        cs.resume(idata, 10, model=other)


def test_failed_save_preserves_the_existing_file(pair, tmp_path):
    path, idata = tmp_path / "run.nc", sample_compiled(pair)
    cs.save(idata, path)
    before = path.read_bytes()
    idata["sample_stats"]["unwritable"] = xr.DataArray(np.array([{}, 1], object))
    with pytest.raises(ValueError, match="unwritable"):
        cs.save(idata, path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "total"), [(1, 81.79523674260463), (2, 70.44240235104041), (3, 75.7054445486971)]
)
def test_each_format_version_loads_and_resumes(version, total):
    with pm.Model(coords={"side": ["left", "right"]}) as model:
        pm.StudentT("a", nu=2, dims="side")
        pm.Poisson("y", pm.Gamma("b", 3, 2), observed=[1, 4])
    saved = cs.load(Path(__file__).parent / "saved" / f"version_{version}.nc")
    assert float(saved.posterior["b"].sum()) == pytest.approx(total)
    assert list(saved.posterior["side"]) == ["left", "right"]
    assert saved.attrs.get("reviewed") is (True if version == 3 else None)
    unconstrained = az.get_unconstrained_samples(saved, return_dataset=True)
    np.testing.assert_allclose(unconstrained["b"], np.log(saved.posterior["b"]))
    longer = cs.resume(saved, 40_000, model=model, progressbar=False)
    assert set(longer.children) == set(saved.children)
    for group in ("posterior", "unconstrained_posterior", "sample_stats", "log_likelihood"):
        xr.testing.assert_equal(longer[group].to_dataset().head(draw=20), saved[group].to_dataset())
    assert_distribution(longer.posterior["b"], st.gamma(8, scale=1 / 4))
    assert_distribution(longer.posterior["a"][..., 1], st.t(2))


def test_load_rejects_a_later_format_version(tmp_path):
    xr.DataTree(xr.Dataset(attrs={"hastings_format_version": 99})).to_netcdf(tmp_path / "new.nc")
    with pytest.raises(ValueError, match="format version 99"):
        cs.load(tmp_path / "new.nc")


def test_nan_deterministic_does_not_prevent_convergence():
    with pm.Model() as model:
        x = pm.Normal("x")
        pm.Deterministic("cut", pm.math.switch(x > 2.8, np.nan, x))
    idata = sample_compiled(model, None, None, target_ess=4000, max_draws=20_000)
    assert np.isnan(idata.posterior["cut"]).any()
    assert idata.posterior.sizes["draw"] < 20_000


def test_pm_sample_arguments_are_supported(grouped):
    options = {"chains": None, "cores": 3, "idata_kwargs": {"log_likelihood": True}}
    idata = sample_compiled(grouped, draws=50, return_inferencedata=True, **options, **UNCHECKED)
    assert idata.log_likelihood["y"].shape == (3, 50, 5)


def test_the_kernels_are_logged_and_recorded(pair, caplog):
    with caplog.at_level("INFO", "pymc"):
        idata = sample_compiled(pair, {"a": cs.RandomWalk(2)})
        sample_compiled(pair, quiet=True)
    lines = ["random walk: [a]", "fitted independence: [b]", "tuned random walk: [b]"]
    assert idata.sample_stats.attrs["kernels"].split("; ") == lines
    assert caplog.messages == ["Plan: proposal, fitted", *(f">{line}" for line in lines)]


@pytest.mark.parametrize("step_count", [0, 30, 150])
def test_restoring_the_sampling_state_replays_the_step(pair, step_count):
    def run_steps(step, point, steps):
        points = [point := step.step(point)[0] for _ in range(steps)]
        return point, [float(state["a"]) for state in points]

    step = cs.MetropolisHastings(model=pair)
    step.setup_chain(np.random.default_rng(SEED), 100, 100)
    point, _ = run_steps(step, pair.initial_point(), step_count)
    state = step.sampling_state
    _, path = run_steps(step, point, 120)
    for restored in (step, cs.MetropolisHastings(model=pair)):
        restored.sampling_state = state
        assert run_steps(restored, point, 120)[1] == path
    assert len(set(path)) > 50


@pytest.mark.parametrize("draws", [None, 10**7])
def test_timeout_returns_draws_and_checks_convergence(pair, draws):
    with pytest.warns(cs.ConvergenceWarning, match="have not converged"):
        idata = sample_compiled(pair, draws=draws, tune=10**9, max_seconds=1e-9)
    assert idata.posterior.sizes == {"chain": 4, "draw": 2}


def test_run_projected_over_budget_stops_early(pair):
    with pytest.warns(cs.ConvergenceWarning) as caught:
        idata = sample_compiled(pair, cs.RandomWalk(1e-4), draws=None)
    assert "stopped early" in str(caught[0].message)
    assert "have not converged: " in str(caught[1].message)
    assert idata.posterior.sizes["draw"] <= 4000


def test_progress_bar_shows_the_ess(pair, capsys):
    sample_compiled(pair, cs.RandomWalk(), draws=None, progressbar=True)
    assert " of 1,000" in capsys.readouterr().err


def test_nan_region_does_not_inflate_the_run_length():
    calls = []

    def log_p(x):
        calls.append(None)
        return np.nan if x[0] + x[1] > 0.5 else -(x @ x + (x[2] - x[3]) ** 2) / 2

    with pytest.warns(cs.DensityWarning):
        idata = cs.sample_density(log_p, np.zeros(4), cores=1, quiet=True, random_seed=SEED)
    assert 1000 <= az.ess(idata)["x"].min() < 4000
    assert len(calls) < 40_000
