from functools import partial

import arviz as az
import numpy as np
import pymc as pm
import pytest
from matplotlib import pyplot as plt
from scipy import signal, stats

import custom_steps as cs
from tests.custom_steps.support import SEED
from validation import compare_samplers
from validation.samplers.problems import build_problem

EXACT = {"x": stats.norm()}


def simulate_run(seed, rho=0.5, shift=0.0, scale=1.0, name="x"):
    noise = np.random.default_rng(1000 * (SEED - 1) + seed).normal(size=(4, 2000))
    noise[:, 1:] *= np.sqrt(1 - rho**2)
    draws = shift + scale * signal.lfilter([1], [1, -rho], noise)
    idata = az.from_dict({"posterior": {name: draws}, "sample_stats": {"accepted": noise > 0}})
    idata.posterior.attrs["sampling_time"] = 2.0
    return idata


def test_the_table_of_runs_that_agree():
    result = compare_samplers({"quick": simulate_run(1, 0.0), "slow": simulate_run(2)}, exact=EXACT)
    result.raise_if_failed()
    # The ESS of an AR(1) chain is n (1 - rho) / (1 + rho).
    np.testing.assert_allclose(result.table["ess_per_second"], [4000, 4000 / 3], rtol=0.2)
    np.testing.assert_allclose(result.table["acceptance"], 0.5, atol=0.025)
    assert result.table[["z_exact", "z_others"]].max(axis=None) < 4


def test_a_gap_is_measured_in_monte_carlo_errors():
    result = compare_samplers({"right": simulate_run(1), "wrong": simulate_run(2, shift=0.3)})
    assert result.verdict == "fail"
    assert "right and wrong differ in the mean of x" in result.reason
    assert result.table["z_others"].iloc[0] == pytest.approx(0.3 / np.sqrt(2 * 3 / 8000), abs=3.5)


def test_a_wrong_spread_fails():
    assert (
        compare_samplers({"a": simulate_run(1), "b": simulate_run(2, scale=1.2)}).verdict == "fail"
    )


def test_only_the_exact_answer_exposes_a_shared_fault():
    runs = {"a": simulate_run(1, shift=0.3), "b": simulate_run(2, shift=0.3)}
    assert compare_samplers(runs).verdict == "pass"
    assert "a disagrees with the exact answer" in compare_samplers(runs, exact=EXACT).reason


def test_a_run_that_did_not_mix_is_inconclusive():
    result = compare_samplers({"good": simulate_run(1), "stuck": simulate_run(2, rho=0.999)})
    assert result.verdict == "inconclusive"
    assert result.reason.startswith("stuck:")


def test_sampling_functions_are_run_on_the_model():
    def slice_sampler(model, seed):
        options = {"tune": 100, "chains": 2, "cores": 1, "progressbar": False}
        return pm.sample(1000, step=pm.Slice(), random_seed=seed, **options)

    samplers = {"ours": partial(cs.sample, progressbar=False), "slice": slice_sampler}
    exact = {"mu": stats.norm(0.5, np.sqrt(1.125))}
    result = compare_samplers(samplers, build_problem("real"), exact=exact, random_seed=SEED)
    result.raise_if_failed()
    assert (result.table["ess_per_second"] > 0).all()


def test_the_overlay_shows_every_sampler_and_names_stay_text():
    runs = {"_$\\bad$": simulate_run(1), "<b>": simulate_run(2)}
    result = compare_samplers(runs, exact=EXACT)
    figure = result.plot()
    figure.canvas.draw()
    plt.close(figure)
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["exact", *runs]
    assert "<b>" not in result._repr_html_()


@pytest.mark.parametrize(
    ("samplers", "message"),
    [
        ({"a": simulate_run(1)}, "two or more"),
        ({"a": simulate_run(1), "b": simulate_run(2, name="y")}, "no variable in common"),
        ({"a": simulate_run(1), "b": simulate_run(2, shift=np.nan)}, "b has NaN"),
    ],
)
def test_runs_that_cannot_be_compared_are_refused(samplers, message):
    with pytest.raises(ValueError, match=message):
        compare_samplers(samplers)
