import arviz as az
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from tests.custom_steps.support import SEED
from validation import cross_validation, regression
from validation.precision import format_columns


def result(beta, X, y, trials):
    data = {"X": X, "trials": trials, "prior_width": np.ones(1)}
    groups = {"posterior": {"beta": beta}, "constant_data": data, "observed_data": {"y": y}}
    return az.from_dict(groups)


def test_loo_in_blocks_equals_arviz_on_the_table_written_out(monkeypatch):
    monkeypatch.setattr("ppl_models.linear_predictor.BLOCK_VALUES", 7 * 2000)
    rng = np.random.default_rng(SEED - 1)
    X, trials = np.c_[np.ones(20), [*rng.normal(size=19), 60]], np.r_[rng.integers(1, 5, 19), 1]
    y = np.r_[rng.binomial(trials[:-1], 0.5), 0]
    rows = np.repeat(np.arange(20), trials)
    outcomes = np.concatenate([np.arange(n) < s for s, n in zip(y, trials, strict=True)])
    scores, whole = {}, {}
    for name, slope in {"flat": 0.0, "steep": 0.3}.items():
        beta = rng.normal([0, slope], 0.1, size=(4, 500, 2))
        pointwise = special.log_expit(beta @ X[rows].T * (2 * outcomes - 1))
        idata = az.from_dict({"posterior": {"beta": beta}, "log_likelihood": {"y": pointwise}})
        scores[name] = cross_validation.compute_loo(result(beta, X, y, trials))
        with pytest.warns(UserWarning, match="Pareto"):
            whole[name] = az.loo(idata, pointwise=True, reff=1.0)
    table, expected = cross_validation.compare_loo(scores), az.compare(whole, round_to="none")
    np.testing.assert_allclose(
        table[["elpd", "se", "p_loo", "difference", "difference_se"]],
        expected.loc[table.index, ["elpd", "se", "p", "elpd_diff", "dse"]].astype(float),
        rtol=1e-4,
    )
    assert list(table["doubtful_rows"]) == [1, 1]


def test_binned_rates_of_known_coefficients_have_binomial_bands():
    X, beta = np.array([[1.0, 1], [1, -1], [1, 1]]), np.tile([0.0, 1], (2, 200, 1))
    rates = regression.compute_binned_rates(
        result(beta, X, np.array([60, 30, 90]), np.full(3, 100))
    )
    p, n = special.expit([-1, 1]), np.array([100, 200])
    assert rates["predicted"].to_numpy() == pytest.approx(p)
    assert rates["observed"].tolist() == [0.3, 0.75]
    # A 97.5% quantile of 400 draws has an error of 0.13 sd, and a count is rounded.
    error = 4 * 0.13 * np.sqrt(p * (1 - p) / n) + 1 / n
    assert (abs(rates["upper"] - stats.binom.ppf(0.975, n, p) / n) < error).all()


def test_a_column_has_one_precision_which_shows_the_narrowest_interval():
    beta = np.random.default_rng(SEED - 1).normal([-9, 0, 0.07], [1, 0.002, 0.3], (4, 500, 3))
    idata = az.from_dict(
        {"posterior": {"beta": beta}}, dims={"beta": ["c"]}, coords={"c": ["Intercept", "a", "b"]}
    )
    text = regression.format_table(regression.summarize_coefficients(idata))
    assert {len(cell.partition(".")[2]) for cell in text.loc[["a", "b"]].values.ravel()} == {4}
    assert float(text.iloc[0, -2]) == pytest.approx(np.exp(-9 - 1.96), rel=0.3)


def test_numbers_too_far_apart_for_one_precision_are_not_lost():
    table = pd.DataFrame({"mean": [1e-20, 1e20, np.nan], "sd": [1e-22, 1e19, 1]})
    assert format_columns(table)["mean"].tolist() == ["1e-20", "1e+20", ""]


@pytest.mark.parametrize("row_count", [3, 20])  # With 3 rows, X is square.
def test_transposed_result_gives_the_same_rates(row_count):
    rng = np.random.default_rng(SEED)
    X, trials = rng.normal(size=(row_count, 3)), np.full(row_count, 5)
    idata = result(rng.normal(size=(2, 50, 3)), X, rng.binomial(trials, 0.5), trials)
    transposed = idata.map_over_datasets(lambda group: group.transpose())
    np.testing.assert_array_equal(regression.get_row_data(transposed)["X"], X)
    pd.testing.assert_frame_equal(
        regression.compute_binned_rates(transposed), regression.compute_binned_rates(idata)
    )
