"""Deterministics, failures after sampling, memory limits, and resuming edited results."""

import warnings
from types import SimpleNamespace

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.stats as st
import xarray as xr

import custom_steps as cs
import validation
from custom_steps.driver import completion
from custom_steps.storage import upgrade_format
from tests.custom_steps.support import SEED, assert_distribution, sample_compiled

UNCHECKED = {"compute_convergence_checks": False}
WALK = cs.RandomWalk(0.7)
Y = np.array([[0.1, 3.0], [-2.0, 0.5]])


def resume(idata, model, draws=100):
    return cs.resume(idata, draws, model=model, proposal=WALK, cores=1, quiet=True, **UNCHECKED)


def assert_same_draws(actual, expected):
    for group in ("posterior", "unconstrained_posterior", "sample_stats"):
        xr.testing.assert_equal(actual[group].to_dataset(), expected[group].to_dataset())


@pytest.fixture(scope="module")
def model():
    with pm.Model(coords={"row": ["r", "q"], "column": ["b", "a"]}) as model:
        x = pm.Normal("x", dims=("row", "column"))
        scale = pm.Gamma("scale", 20, 20, dims="column")
        pm.Normal("y", x, scale, observed=Y, dims=("row", "column"))
        pm.Deterministic("gains", x[x > 0].sum())
        pm.Deterministic("middle", pt.median(x))
        noisy = pm.Deterministic("noisy", x[0, 0] + pm.Normal.dist(0, 10))
        pm.Deterministic("doubled", 2 * noisy)
        pm.Deterministic("other", pm.Normal.dist(0, 10))
    return model


@pytest.fixture(scope="module")
def uninterrupted(model):
    return sample_compiled(model, WALK, 400, thin=2, **UNCHECKED)


@pytest.fixture
def first(model):
    return sample_compiled(model, WALK, 300, thin=2, **UNCHECKED)


def test_deterministics_equal_their_definitions(uninterrupted):
    posterior, dims = uninterrupted.posterior, ["row", "column"]
    np.testing.assert_allclose(posterior["gains"], posterior["x"].clip(0).sum(dims))
    np.testing.assert_allclose(posterior["middle"], posterior["x"].median(dims))
    np.testing.assert_array_equal(posterior["doubled"], 2 * posterior["noisy"])
    noise = np.array([posterior["noisy"] - posterior["x"][..., 0, 0], posterior["other"]])
    assert len(np.unique(noise.round(10))) == noise.size
    assert st.kstest(noise.ravel(), st.norm(0, 10).cdf).pvalue > 1e-4


def test_random_deterministics_depend_on_the_seed(model, uninterrupted):
    other = sample_compiled(model, WALK, 400, thin=2, random_seed=SEED + 1, **UNCHECKED)
    assert not np.isin(other.posterior["other"], uninterrupted.posterior["other"]).any()


def test_the_log_likelihood_of_a_change_point():
    y = np.array([0.1, -0.2, 0.3, 1.1, 0.9])
    with pm.Model() as model:
        change = pm.DiscreteUniform("change", 1, 4)
        pm.Deterministic("before", pt.as_tensor(y)[:change].sum())
        pm.Normal("y", pt.zeros(5)[change:].set(1), observed=y)
    idata = sample_compiled(model, draws=200, log_likelihood=True, **UNCHECKED)
    change = idata.posterior["change"].to_numpy()
    np.testing.assert_allclose(idata.posterior["before"], y.cumsum()[change - 1])
    expected = st.norm.logpdf(y, np.arange(5) >= change[..., None])
    np.testing.assert_allclose(idata.log_likelihood["y"], expected)


@pytest.mark.parametrize("options", [{"draws": None}, {"draws": 2000, "var_names": ["partial"]}])
@pytest.mark.parametrize("kind", ["raises", "ragged"])
def test_a_failing_deterministic_leaves_the_draws_in_the_exception(kind, options):
    with pm.Model() as model:
        x = pm.Normal("x")
        index = (x > 1).astype(int)
        pm.Deterministic(
            "partial", pt.arange(2)[2 * index] if kind == "raises" else pt.arange(index + 1)
        )
        pm.Deterministic("total", 2 * x)
    with pytest.raises((IndexError, ValueError), match="It omits partial") as caught:
        sample_compiled(model, **options)
    posterior = caught.value.idata.posterior
    assert list(posterior.data_vars) == (["x"] if "var_names" in options else ["x", "total"])
    assert_distribution(posterior["x"], st.norm())


def test_an_interrupt_while_computing_deterministics_returns_the_free_variables():
    @pytensor.wrap_py(itypes=[pt.dscalar], otypes=[pt.dvector])
    def interrupt(x):
        if x > 1:
            raise KeyboardInterrupt
        return np.zeros(1)

    with pm.Model() as model:
        pm.Deterministic("slow", interrupt(pm.Normal("x")))
    with pytest.warns(cs.InterruptWarning, match="It omits slow"):
        assert_distribution(sample_compiled(model).posterior["x"], st.norm())


def test_a_warning_raised_as_an_error_carries_the_draws(model):
    with warnings.catch_warnings(action="error"), pytest.raises(cs.ConvergenceWarning) as caught:
        sample_compiled(model, WALK, 20)
    assert caught.value.idata.posterior["gains"].shape == (4, 20)


@pytest.mark.parametrize("name", ["draw", "chain", "x_dim_0", "."])
def test_an_unusable_name_is_rejected_before_sampling(name, monkeypatch):
    monkeypatch.delattr(completion, "_sample_until")
    with pm.Model() as model:
        pm.Deterministic(name, pm.Normal("x", shape=2).sum())
    with pytest.raises(ValueError, match=f"'{name}'.*Nothing was sampled"):
        sample_compiled(model)


@pytest.mark.parametrize("available", [10**10, 10**8])
def test_a_large_deterministic_does_not_limit_the_draws(available, monkeypatch):
    monkeypatch.setattr(completion, "_BUDGET_BYTES", 2**24)
    memory = SimpleNamespace(available=available)
    monkeypatch.setattr(completion.psutil, "virtual_memory", lambda: memory)
    with pm.Model() as model:
        pm.Deterministic("rows", pm.Normal("x") * np.arange(1000))
    with warnings.catch_warnings(record=True, action="always") as caught:
        posterior = sample_compiled(model, WALK, None).posterior
    assert az.ess(posterior["x"].to_numpy()) >= 1000
    if available == 10**8:
        assert [str(warning.message)[:22] for warning in caught] == ["The result omits rows:"]
        assert list(posterior.data_vars) == ["x"]
    else:
        assert not caught
        np.testing.assert_array_equal(posterior["rows"][..., 2], 2 * posterior["x"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "selection",
    [{}, {"chain": [3, 1]}, {"draw": slice(50, None)}, {"chain": [2], "row": ["q", "r"]}],
    ids=str,
)
def test_a_selection_resumes_as_if_uninterrupted(model, first, uninterrupted, selection, tmp_path):
    cs.save(first.sel(selection), tmp_path / "run.nc")
    resumed = resume(cs.load(tmp_path / "run.nc"), model)
    assert_same_draws(
        resumed, uninterrupted.sel({k: v for k, v in selection.items() if k != "row"})
    )


def test_a_scalar_or_relabelled_chain_resumes_from_its_own_state(model, first, uninterrupted):
    assert_same_draws(resume(first.sel(chain=2), model), uninterrupted.sel(chain=[2]))
    relabelled = first.sel(chain=[3, 1]).map_over_datasets(
        lambda group: group.assign_coords(chain=[1, 3]) if "chain" in group.dims else group
    )
    np.testing.assert_array_equal(
        resume(relabelled, model).posterior["noisy"], uninterrupted.posterior["noisy"][[3, 1]]
    )


@pytest.mark.slow
@pytest.mark.parametrize("var_names", [None, ["gains"]])
def test_truncated_chains_continue_from_their_last_draws(model, var_names):
    tiny_walk = cs.RandomWalk(1e-3)
    idata = sample_compiled(model, tiny_walk, 2000, tune=0, var_names=var_names, **UNCHECKED)
    truncated = idata.isel(chain=[2, 0], draw=slice(10))
    resumed = cs.resume(truncated, 5, model=model, proposal=tiny_walk, quiet=True, **UNCHECKED)
    lp = resumed.sample_stats["lp"]
    np.testing.assert_array_equal(lp["draw"], range(15))
    if var_names:  # The position is unknown, so each chain continues from its own end.
        np.testing.assert_allclose(lp[:, 10], idata.sample_stats["lp"][[2, 0], -1], atol=0.1)
    else:
        assert abs(resumed.posterior["x"].diff("draw")).max() < 6e-3


def test_additions_are_extended_kept_or_reported(model, first):
    first.attrs["author"] = first.posterior.attrs["note"] = "kept"
    first["posterior"]["weight"] = xr.DataArray([1, 2], dims="row")
    first["posterior"]["square"] = first.posterior["x"] ** 2
    first["notes/nested"] = xr.Dataset({"value": 1})
    first["prior"] = first["posterior_predictive"] = first.posterior.to_dataset()[["gains"]]
    pm.compute_log_likelihood(first, model=model, progressbar=False)
    with pytest.warns(UserWarning, match="omits|kept") as caught:
        resumed = resume(first, model)
    assert "posterior['square']" in str(caught[0].message)
    assert "['posterior_predictive']" in str(caught[1].message)
    assert resumed.attrs["author"] == resumed.posterior.attrs["note"] == "kept"
    for path in ("notes", "prior", "posterior_predictive", "posterior/weight"):
        assert resumed[path].equals(first[path])
    scale = resumed.posterior["scale"].to_numpy()[..., None, :]
    expected = st.norm.logpdf(Y, resumed.posterior["x"], scale)
    np.testing.assert_allclose(resumed.log_likelihood["y"], expected)
    assert first.posterior.sizes["draw"] == 300


@pytest.mark.slow
@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ({"chain": [0, 0]}, "chain labels must be one or more distinct"),
        ({"draw": []}, "draw labels"),
        ({"row": [0]}, "Only chains and draws may be selected"),
    ],
)
def test_a_selection_that_cannot_be_resumed_is_rejected(model, first, selection, message):
    with pytest.raises(ValueError, match=message):
        resume(first.isel(selection), model)


def test_the_evidence_reads_dimensions_and_labels_by_name(model):
    idata = sample_compiled(model, draws=1000, var_names=["x", "scale"])
    reordered = idata.sel(column=["a", "b"]).map_over_datasets(lambda group: group.transpose())
    expected, actual = (
        validation.log_evidence(r, model, random_seed=1) for r in (idata, reordered)
    )
    assert actual.estimate == pytest.approx(expected.estimate, abs=1e-9)


def test_arviz_reads_unconstrained_draws_of_each_format_version():
    with pm.Model(coords={"k": list("abc")}) as model:
        pm.Dirichlet("w", np.ones(3), dims="k")
        pm.HalfNormal("w_scale", dims="k")
    idata = sample_compiled(model, draws=20, **UNCHECKED)
    old, group = idata.copy(), idata.unconstrained_posterior
    names = {"w_simplex__": "w", "w_scale_log__": "w_scale"}
    old["unconstrained_posterior"] = az.dict_to_dataset(
        {k: group[v].data for k, v in names.items()}
    )
    old.attrs["hastings_format_version"] = 2
    for result in (idata, upgrade_format(old)):
        unconstrained = az.get_unconstrained_samples(result, return_dataset=True)
        xr.testing.assert_allclose(unconstrained["w_scale"], np.log(idata.posterior["w_scale"]))
        np.testing.assert_array_equal(unconstrained["w"], group["w"])
        assert unconstrained["w"].shape == (4, 20, 2)


def test_sampler_comparison_pairs_elements_by_dimension_name():
    values = np.random.default_rng(SEED).normal([[0, 1], [2, 3]], size=(4, 500, 2, 2))
    idata = az.from_dict({"posterior": {"x": values}})
    transposed = idata.map_over_datasets(lambda group: group.transpose())
    assert validation.compare_samplers({"a": idata, "b": transposed}).verdict == "pass"
