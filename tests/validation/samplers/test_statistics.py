import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tests.custom_steps.support import SEED
from validation.samplers import statistics


@given(values=st.integers(1, 4), draws=st.integers(1, 12), seed=st.integers(0, 1000))
def test_ranks_among_exchangeable_values_are_uniform_despite_ties(values, draws, seed):
    rng = np.random.default_rng(seed)
    sample = rng.integers(values, size=(1000, 1 + draws, 1))
    ranks = statistics.compute_random_ranks(sample[:, 0], sample[:, 1:], rng)
    assert stats.kstest(ranks[:, 0], "uniform").pvalue > 1e-6


@given(rare=st.floats(0.001, 0.5), seed=st.integers(0, 1000))
def test_the_mean_test_keeps_its_level_however_skewed_the_differences(rare, seed):
    # A t-test would reject most of these when the rare value is too rare to be seen.
    differences = (np.random.default_rng(seed).random((200, 1, 300)) < rare) - rare
    p_values = statistics.run_zero_mean_test(differences, ["x"] * 300, "paired")["p_value"]
    assert (p_values <= 0.05).sum() <= stats.binom.isf(1e-6, 300, 0.05)


def test_the_other_tests_keep_their_level():
    # So many data sets tell a rate of 5% from one of 10% by six standard errors.
    rng, names = np.random.default_rng(SEED), ["x"] * 1500
    ends, reference = rng.random((100, 1500)), rng.random((800, 1500))
    for findings in (
        statistics.run_two_sample_test(ends, reference, names),
        statistics.run_rank_test(ends, names),
    ):
        assert (findings["p_value"] <= 0.05).sum() <= stats.binom.isf(1e-4, len(findings), 0.05)


def test_every_test_agrees_on_the_direction():
    rng = np.random.default_rng(SEED)
    truth, draws = rng.normal(size=(500, 1)), rng.normal(0.6, size=(500, 9, 1))
    pilot = np.sort(rng.normal(size=(1000, 1)), axis=0)
    levels = (statistics.compute_percentiles(sample, pilot) for sample in (truth[:, None], draws))
    before, after = map(statistics.compute_mean_scores, levels)
    for findings in (
        statistics.run_zero_mean_test(after - before, ["x"], "paired"),
        statistics.run_two_sample_test(draws[:, 0], truth, ["x"]),
        statistics.run_rank_test(statistics.compute_random_ranks(truth, draws, rng), ["x"]),
    ):
        assert tuple(findings.loc[0, ["quantity", "direction"]]) == ("x", "too high")
        assert findings.loc[0, "p_value"] < 1e-6
