import io

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats

from tests.custom_steps.support import SEED
from tests.validation.processes import simulate_ar1
from validation import geweke, plots

X = simulate_ar1(np.random.default_rng(SEED - 1), 0.8, 2, 20_000)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.mark.parametrize("name", ["density", "trace", "rank", "autocorrelation", "geweke"])
def test_names_stay_text(name):
    figure = getattr(plots, name)({r"$\bad^$": X[:, :500]})
    figure.savefig(io.BytesIO())
    (ax,) = figure.axes
    assert r"$\bad^$" in [text.get_text() for text in [ax.title, *ax.get_yticklabels()]]


def test_a_long_trace_keeps_its_iteration_numbers():
    for line, chain in zip(plots.trace({"x": X}).axes[0].lines, X, strict=True):
        steps, values = line.get_data()
        assert len(steps) < 5000
        assert steps[-1] > 19_900
        assert (values == chain[steps]).all()


def test_autocorrelation_is_the_processes():
    lags, values = plots.autocorrelation({"x": X}).axes[0].lines[-1].get_data()
    # Bartlett's standard error is at most 0.015.
    assert values == pytest.approx(0.8**lags, abs=0.06)


@pytest.mark.parametrize(("shift", "leaves"), [(0, False), (0.7, True), (2, True)])
def test_ranks_leave_the_band_when_chains_differ(shift, leaves):
    (ax,) = plots.rank({"x": X + np.array([[0], [shift]])}).axes
    assert (
        max(abs(line.get_ydata()).max() for line in ax.lines) > -ax.patches[0].get_y()
    ) == leaves


def test_the_ranks_of_chains_stuck_in_different_places_leave_the_band():
    (ax,) = plots.rank({"x": np.repeat([[0.0], [1]], 100, axis=1)}).axes
    assert ax.lines[0].get_ydata().max() == 0.5 > -ax.patches[0].get_y()


def test_histogram_and_exact_density_share_a_scale():
    exact = stats.norm(0.5, 0.001)
    figure = plots.against_exact(
        {"p": 0.5 + X / 1000}, {"p": stats.truncnorm(-500, 500, 0.5, 0.001)}
    )
    whole, zoomed = figure.axes
    assert np.ptp(whole.get_xlim()) > 1 > 0.01 > np.ptp(zoomed.get_xlim())
    assert whole.lines[0].get_ydata().max() == pytest.approx(exact.pdf(0.5))
    heights, edges, _ = zoomed.patches[0].get_data()
    assert np.cumsum(heights * np.diff(edges)) == pytest.approx(exact.cdf(edges[1:]), abs=0.03)


def test_geweke_draws_the_scores():
    drawn = [line.get_xdata()[0] for line in plots.geweke({"x": X}).axes[0].lines[-2:]]
    assert drawn == list(geweke({"x": X})["x"].values)


def test_acceptance_draws_the_local_mean_or_says_that_there_is_none():
    rates = np.tile([0.0, 0.6], (2, 10_000))
    idata = az.from_dict({"posterior": {"x": X}, "sample_stats": {"acceptance_rate": rates}})
    assert plots.acceptance(idata).axes[0].lines[-1].get_ydata() == pytest.approx(0.3)
    with pytest.raises(ValueError, match="no acceptance"):
        plots.acceptance({"x": X})


def test_elements_can_be_chosen_and_a_crowd_is_cut_short():
    run = {"b": X.reshape(2, 1000, 20)}
    assert [ax.get_title() for ax in plots.trace(run, ["b[17]"]).axes] == ["b[17]"]
    assert plots.trace(run).get_suptitle() == "12 of 20 quantities"


def test_pairs_are_labelled_with_names_as_text():
    figure = plots.pairs({r"$\bad^$": X[:, :500], "constant": np.ones((2, 500)), "b": X[:, -500:]})
    figure.savefig(io.BytesIO())
    assert [text.get_text() for ax in figure.axes for text in ax.texts] == [r"$\bad^$", "b"]


@pytest.mark.parametrize("mean", [-12, -1.5, -0.01, 0.3, 1.9, 4, 9, 30])
def test_the_odds_ratio_axis_labels_one(mean):
    beta = mean * (1 + X[:, :200, None] / 20)
    (ax,) = plots.odds_ratios(az.from_dict({"posterior": {"beta": beta}})).axes
    labels = [label.get_text() for label in ax.get_xticklabels()]
    assert "1" in labels
    assert 3 <= len(labels) <= 8
