import numpy as np
import pytest
from scipy import special, stats


@pytest.mark.parametrize(
    ("options", "acceptance"),
    [
        (["--proposal", "prior"], "prior"),
        (["--proposal", "uniform", "--step", 0.3], "walk"),
    ],
)
def test_counts_prior_and_proposal_reach_the_sampler(hastings, options, acceptance):
    run = hastings("proportion", 0, 5, "--alpha", 3, "--beta", 3, *options, "--json", "--seed", 1)
    result, exact, rng = run.json, stats.beta(3, 8), np.random.default_rng(0)
    ess = result["convergence"]["ess_bulk"]
    assert run.status == 0
    assert result["theta"]["mean"] == pytest.approx(3 / 11, abs=4 * exact.std() / np.sqrt(ess))
    evidence, truth = result["log_evidence"], special.betaln(3, 8) - special.betaln(3, 3)
    assert evidence["estimate"] == pytest.approx(truth, abs=4 * evidence["mcse"])

    # The acceptance rate is the mean of min(1, ratio) under the posterior.
    x = exact.rvs(100_000, random_state=rng)
    if acceptance == "prior":
        ratio = ((1 - rng.beta(3, 3, x.size)) / (1 - x)) ** 5
    else:
        ratio = exact.pdf(x + rng.uniform(-0.3, 0.3, x.size)) / exact.pdf(x)
    rate = result["convergence"]["acceptance_rate"]
    assert rate == pytest.approx(ratio.clip(max=1).mean(), abs=4 * 0.5 / np.sqrt(ess))


def test_a_run_that_hardly_moves_has_status_3(hastings):
    run = hastings("proportion", 241945, 493472, "--proposal", "prior", "--draws", 500, "--seed", 1)
    assert run.status == 3
    assert "Beta(241946, 251528)" in run.out
    assert "inconclusive" in run.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([5, 3], "cannot exceed"),
        ([-1, 3], "successes"),
        ([1.5, 3], "successes"),
        ([1, 3, "--alpha", 0], "alpha"),
        ([1, 3, "--step", 0], "positive"),
        ([1, 3, "--proposal", "prior", "--step", 1], "--step"),
    ],
)
def test_bad_input_has_status_2(hastings, arguments, message):
    run = hastings("proportion", *arguments)
    assert (run.status, run.out) == (2, "")
    assert message in run.err
