import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tests.custom_steps.support import SEED
from tests.validation.processes import simulate_ar1
from validation import geweke


def compute_scores(chains, **options):
    return geweke(xr.Dataset({"x": (("chain", "draw"), chains)}), **options)["x"]


def simulate_chains(rho, count=2000, draws=1000):
    return simulate_ar1(np.random.default_rng(2 + SEED), rho, count, draws)


@pytest.mark.slow
@pytest.mark.parametrize("rho", [-0.5, 0, 0.5, 0.9])
def test_false_alarms_are_near_the_nominal_rate(rho):
    # The standard error of the rate is 0.5%.
    z = compute_scores(simulate_chains(rho)).values
    assert 0.03 < np.mean(abs(z) > 1.96) < 0.07
    assert np.isnan(z).mean() < 0.03


def test_a_chain_too_slow_for_its_length_is_called_too_short():
    z = compute_scores(simulate_chains(0.99, count=300))
    assert np.isnan(z).mean() > 0.9
    assert "too short" in z.attrs["reason"]


def test_rare_events_do_not_give_extreme_scores():
    z = compute_scores(simulate_chains(0.9) > 2.7).values
    assert np.sum(abs(z) > 3.5) <= stats.poisson.isf(1e-4, 2000 * 2 * stats.norm.sf(3.5))


@pytest.mark.parametrize(
    "drift", [np.linspace(2, 0, 1000), np.arange(1000) < 300, 100 * 0.9 ** np.arange(1000)]
)
def test_a_drift_is_found(drift):
    assert np.mean(compute_scores(simulate_chains(0.5, count=200) + drift) > 1.96) > 0.95


def test_a_long_chain_has_the_score_that_its_known_variance_gives():
    x = simulate_chains(0.99, count=4, draws=400_000)
    error = np.sqrt(1.99 / 0.01 * (1 / 80_000 + 1 / 160_000))
    expected = (x[:, :80_000].mean(axis=1) - x[:, -160_000:].mean(axis=1)) / error
    # The last window's 800 effective draws fix the error to about 5%.
    assert compute_scores(x, first=0.2, last=0.4).values == pytest.approx(expected, rel=0.2)


@given(st.floats(-100, 100), st.floats(-1e6, 1e6))
def test_units_and_origin_change_nothing(log_scale, shift):
    x = simulate_chains(0.5, count=2)
    assert compute_scores((x + shift) * 10**log_scale).values == pytest.approx(
        compute_scores(x).values, abs=1e-6
    )


@pytest.mark.parametrize(
    ("chain", "reason"),
    [(np.arange(60.0), "too short"), (np.ones(500), "constant"), (np.full(500, np.nan), "NaN")],
)
def test_an_untestable_chain_gives_nan_and_the_reason(chain, reason):
    z = compute_scores(chain[None])
    assert np.isnan(z).all()
    assert reason in z.attrs["reason"]


def test_scores_keep_their_labels_whatever_the_order_of_dimensions():
    x = simulate_chains(0, count=6).reshape(3, 2, 1000)
    x[2, 1, :100] += 5
    z = geweke(xr.Dataset({"b": (("name", "chain", "draw"), x)}, {"name": list("uvw")}))["b"]
    assert z.dims == ("chain", "name")
    assert z.sel(name="w", chain=1) == z.max() > 10


def test_overlapping_windows_are_refused():
    with pytest.raises(ValueError, match="add up to at most 1"):
        compute_scores(simulate_chains(0, count=1), first=0.6)
