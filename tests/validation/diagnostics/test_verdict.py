import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

from custom_steps.mixing import MixingSummary
from tests.custom_steps.support import SEED
from tests.validation.processes import simulate_ar1
from validation import compare_to_exact, convergence


def simulate_chains(rho=0.5, shape=(4, 2000), seed=0):
    return simulate_ar1(np.random.default_rng(1000 * (SEED - 1) + seed), rho, *shape)


def make_result(stats=None, **posterior):
    return az.from_dict({"posterior": posterior} | ({"sample_stats": stats} if stats else {}))


def test_statistics_are_arvizs_and_the_lag_is_the_processes():
    idata = make_result(
        {"accepted": np.tile([1.0, 0, 0, 0], (4, 10_000))}, x=simulate_chains(0.5, (4, 40_000))
    )
    result = convergence(idata)
    expected = az.summary(idata, round_to="none").loc["x"].copy()
    expected["ess_tail"] = az.ess(idata, method="tail", prob=(0.05, 0.95))["x"].item()
    for column in ["mean", "sd", "mcse_mean", "ess_bulk", "ess_tail", "r_hat"]:
        assert result.table.loc["x", column] == pytest.approx(expected[column], rel=1e-6)
    assert result.table.loc["x", "lag"] == 5  # 0.5**4 > 0.05 > 0.5**5
    assert (result.verdict, result.acceptance_rate, result.burn_in) == ("pass", 0.25, 0)


def test_many_slow_parameters_are_not_failed_by_chance():
    result = convergence(
        make_result(x=np.moveaxis(simulate_chains(0.7, (200, 4, 1000)), 0, -1)), min_ess=200
    )
    assert result.table["r_hat"].max() > 1.01
    assert result.table["geweke_z"].abs().max() > 2.5
    assert result.verdict == "pass"


@pytest.mark.parametrize(
    "x",
    [
        simulate_chains(shape=(1, 4000)),
        simulate_chains() > 1,
        np.round(simulate_chains()).astype(int),
        simulate_chains() * 1e-30,
    ],
)
def test_one_chain_discrete_values_and_tiny_units_pass(x):
    assert convergence(make_result(x=x)).verdict == "pass"


@pytest.mark.parametrize(
    ("x", "reason"),
    [
        (np.ones((4, 2000)), "stuck"),
        (np.full((1, 2000), 3), "stuck"),
        (simulate_chains() * [[1], [1], [0], [1]], "stuck"),
        (simulate_chains() + np.array([[0], [0], [0], [1]]), "disagree"),
        (simulate_chains() * [[1], [1], [1], [3]], "disagree"),
        (np.where(simulate_chains() > 3, np.nan, simulate_chains()), "NaN"),
    ],
)
def test_faults_fail_with_their_reason(x, reason):
    result = convergence(make_result(x=x))
    assert result.verdict == "fail"
    assert reason in result.reason


def test_a_short_run_is_inconclusive():
    result = convergence(make_result(x=simulate_chains(0, (1, 3))))
    assert (result.verdict, result.burn_in) == ("inconclusive", None)
    assert convergence(make_result(x=simulate_chains()), min_ess=10_000).verdict == "inconclusive"


def test_a_distant_start_fails_until_the_suggested_burn_in_is_discarded():
    x = simulate_chains(0.9, (4, 10_000)) + 100 * 0.9 ** np.arange(10_000)
    result = convergence(make_result(x=x))
    assert result.verdict == "fail"
    assert 50 < result.burn_in <= 2000
    assert convergence(make_result(x=x[:, result.burn_in :])).verdict == "pass"


def test_a_correlation_matrix_passes_despite_its_diagonal():
    matrix = np.eye(2) + np.tanh(simulate_chains())[..., None, None] * (1 - np.eye(2))
    matrix[:2, :, 1, 1] += 2e-16
    result = convergence(make_result(corr=matrix))
    assert result.verdict == "pass"
    assert "constant: corr[0, 0], corr[1, 1]" in result.reason


def test_a_constant_passes_only_when_known_not_to_be_stuck():
    draws = {"x": simulate_chains(), "c": np.ones((4, 2000))}
    with pm.Model() as derived:
        pm.Deterministic("c", pm.Normal("x") ** 0)
    with pm.Model() as free:
        pm.Normal("c", pm.Normal("x"))
    labelled = make_result(**draws)
    labelled["posterior"].attrs["deterministics"] = '["c"]'
    assert convergence(make_result(**draws)).verdict == "inconclusive"
    assert convergence(make_result(**draws), "x").verdict == "pass"
    assert convergence(make_result(**draws), model=derived).verdict == "pass"
    assert convergence(labelled).verdict == "pass"
    assert (
        convergence(make_result({"diverging": np.zeros((4, 2000), bool)}, **draws)).verdict
        == "pass"
    )
    assert convergence(make_result(**draws), model=free).verdict == "fail"
    assert (
        convergence(make_result({"accepted": np.tile([1, 0], (4, 2000, 1))}, **draws)).verdict
        == "fail"
    )


def test_the_samplers_own_warnings_prevent_a_pass():
    idata = make_result({"diverging": simulate_chains() > 3}, x=simulate_chains())
    assert "Divergent" in convergence(idata).reason
    idata["sample_stats"] = xr.Dataset(attrs={"warnings": "Heavy tails."})
    result = convergence(idata)
    assert result.verdict == "inconclusive"
    assert "Heavy tails." in result.reason


def test_missing_draws_are_named():
    with pytest.raises(ValueError, match=r"no draws of \['y'\]"):
        convergence(make_result(x=simulate_chains()), "y")
    with pytest.raises(ValueError, match="no posterior group"):
        convergence(az.from_dict({"prior": {"x": simulate_chains()}}))


def lay_out_statistics(layout, **steps):
    """Lay two steps' statistics out as PyMC's default backend does, or as a ZarrTrace does."""
    if layout == "axis":
        return {name: np.stack(pair, axis=-1) for name, pair in steps.items()}
    return {f"sampler_{i}__{name}": x for name, pair in steps.items() for i, x in enumerate(pair)}


@pytest.mark.parametrize("layout", ["axis", "prefix"])
def test_statistics_are_read_from_every_step(layout):
    never, often = np.zeros((4, 2000)), np.tile([1.0, 0], (4, 1000))
    rare = never + (np.arange(2000) < 5)
    idata = make_result(
        lay_out_statistics(layout, diverging=(never, rare), nan_density=(rare, rare)),
        x=simulate_chains(),
    )
    result = convergence(idata)
    assert result.verdict == "inconclusive"
    assert "Divergent transitions (20)" in result.reason
    assert "NaN at 40 candidates" in result.reason
    assert "Divergent" in compare_to_exact(idata, {"x": stats.norm()}).reason

    idata = make_result(
        lay_out_statistics(layout, accepted=(often, never)), x=simulate_chains(), c=never
    )
    assert (convergence(idata).verdict, convergence(idata).acceptance_rate) == ("fail", 0.25)
    idata = make_result(
        lay_out_statistics(layout, mean_tree_accept=(often, often + 0.0)), x=simulate_chains()
    )
    assert convergence(idata).acceptance_rate == 0.5


def test_a_walk_that_accepts_too_much_is_told_so_though_it_records_divergences():
    recorded = {"accepted": np.ones((4, 2000)), "diverging": np.zeros((4, 2000))}
    assert "step size" in convergence(make_result(recorded, x=simulate_chains(0.99))).reason


@pytest.mark.parametrize(("rho", "shift"), [(0.5, 0), (0.8, 0), (0.95, 0), (0, 0.6)])
def test_the_sampler_warns_exactly_when_the_verdict_is_no_pass(rho, shift):
    x = (
        np.moveaxis(simulate_chains(rho, (30, 4, 2000)), 0, -1)
        + shift * np.eye(4)[0, :, None, None]
    )
    warning = MixingSummary.from_draws({"x": x}, {"x"}, 400).get_warning()
    assert (
        (warning is None)
        == (convergence(make_result(x=x)).verdict == "pass")
        == (rho in (0.5, 0.8))
    )
