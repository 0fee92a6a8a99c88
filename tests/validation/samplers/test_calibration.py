from functools import partial

import arviz as az
import numpy as np
import pytest
from matplotlib import pyplot as plt
from scipy import signal

import custom_steps as cs
from tests.custom_steps.support import SEED
from validation import calibrate, observed
from validation.samplers.problems import build_problem

MODEL = build_problem("real")
run = partial(calibrate, model=MODEL, random_seed=SEED, progressbar=False)


def simulate_chain(model, seed, rho=0.0, length=400, scale=1.0, use_data=True):
    """An AR(1) chain whose marginal is the posterior N((1 + y) / 2, 1.125), unless altered."""
    y = observed(model, "y")
    mean, sd = ((1 + y) / 2, np.sqrt(1.125)) if use_data else (1.0, 1.5)
    noise = np.random.default_rng(seed).normal(size=length)
    noise[1:] *= np.sqrt(1 - rho**2)
    draws = mean + scale * sd * signal.lfilter([1], [1, -rho], noise)
    return az.from_dict({"posterior": {"mu": draws[None]}})


def exceeds_band(result):
    figure = result.plot()
    axes = figure.axes[0]
    plt.close(figure)
    band = axes.collections[0].get_paths()[0]
    return not band.contains_points(axes.lines[-1].get_xydata()[1:-1]).all()


def test_an_autocorrelated_chain_is_thinned_and_passes():
    result = run(partial(simulate_chain, rho=0.9, length=2000))
    result.raise_if_failed()
    # The ESS is 2000 * 0.1 / 1.9 = 105, of which half is kept.
    assert 35 < np.median(result.draws) < 65
    assert not exceeds_band(result)


def test_a_sampler_that_ignores_the_data_fails_though_its_parameter_ranks_are_uniform():
    result = run(partial(simulate_chain, use_data=False))
    findings = result.findings.set_index("quantity")
    assert result.verdict == "fail"
    assert findings.loc["log likelihood", "direction"] == "too low"
    assert findings.loc["log likelihood", "p_value"] < 1e-3 < findings.loc["mu", "p_value"]
    assert exceeds_band(result)


def test_an_overconfident_sampler_fails():
    result = run(partial(simulate_chain, scale=0.5))
    findings = result.findings.set_index("quantity").loc["spread of mu"]
    assert (result.verdict, findings["direction"]) == ("fail", "too narrow")


def test_chains_too_short_to_thin_are_inconclusive():
    result = run(partial(simulate_chain, rho=0.9, length=50), replicates=40)
    with pytest.raises(AssertionError, match=r"inconclusive.*Run them longer"):
        result.raise_if_failed()


def test_our_whole_sampler_is_calibrated():
    sample = partial(
        cs.sample, draws=400, chains=1, progressbar=False, compute_convergence_checks=False
    )
    run(sample, replicates=40).raise_if_failed()


def test_draws_of_the_wrong_shape_are_refused():
    with pytest.raises(ValueError, match=r"mu must be finite, of shape \(\)"):
        run(lambda model, seed: az.from_dict({"posterior": {"mu": np.ones((1, 9, 2))}}))


def test_annotations_for_a_type_checker_are_not_evaluated():
    def sample(model: OnlyForTypeCheckers, random_seed):  # noqa: F821
        return simulate_chain(model, random_seed)

    assert run(sample, replicates=50).verdict == "pass"
