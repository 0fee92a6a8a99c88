import arviz as az
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import ppl_models
from ppl_models import design_matrix, scaled_prior
from ppl_models.families import FAMILIES

DISTRIBUTIONS = {
    "gaussian": stats.norm,
    "poisson": lambda eta, _: stats.poisson(np.exp(eta)),
    "negative-binomial": lambda eta, alpha: stats.nbinom(alpha, alpha / (alpha + np.exp(eta))),
}


def make_table(rows=30):
    rng = np.random.default_rng(0)
    columns = {"x": rng.normal(3, 2, rows), "t": rng.uniform(1, 5, rows), "w": np.arange(rows) % 3}
    return pd.DataFrame(columns | {"g": rng.choice(list("abc"), rows), "y": rng.poisson(6, rows)})


def compute_log_density(family, y, eta, auxiliary):
    distribution = DISTRIBUTIONS[family](eta, auxiliary)
    return distribution.logpdf(y) if family == "gaussian" else distribution.logpmf(y)


@pytest.mark.parametrize("family", DISTRIBUTIONS)
def test_the_likelihood_with_groups_offsets_and_weights_is_scipys(family):
    frame, formula = make_table(), "y ~ x + offset(log(t)) + (1 | g)"
    model = ppl_models.regression_formula(formula, frame, family=family, weights="w")
    names = ["beta", "1|g", FAMILIES[family].auxiliary or "prior_width"]
    outputs = [*model.replace_rvs_by_values([model[name] for name in names]), model.observedlogp]
    rng = np.random.default_rng(1)
    point = {name: rng.normal(0, 0.3, x.shape) for name, x in model.initial_point().items()}
    function = model.compile_fn(outputs, inputs=model.value_vars, mode="FAST_COMPILE")
    beta, effects, auxiliary, actual = function(point)
    eta = beta[0] + beta[1] * frame.x + np.log(frame.t) + effects[frame.g.map("abc".index)]
    expected = compute_log_density(family, frame.y, eta, auxiliary)
    assert actual == pytest.approx(expected @ frame.w)
    pointwise = FAMILIES[family].compute_log_density(frame.y.values, eta.values, auxiliary)
    assert pointwise == pytest.approx(expected)


def compute_prior_of_rows(formula, frame, family):
    """Return the prior mean of each row's linear predictor, and all scales of the prior."""
    design = design_matrix(formula, frame, family=family)
    prior = scaled_prior(design)
    scales = [design.X @ prior.factor, design.groups[0].effects.X @ prior.group_factors[0]]
    return design.X @ prior.mean + design.offset, np.concatenate([*scales, prior.unit], axis=None)


@settings(max_examples=15)
@given(st.floats(-6, 6), st.floats(-2000, 2000), st.sampled_from(["x", "0 + g + x"]))
def test_the_units_of_outcome_and_exposure_leave_the_prior_unchanged(log_scale, shift, terms):
    frame, scale, formula = make_table(), 10**log_scale, f"y ~ {terms} + (x | w)"
    mean, scales = compute_prior_of_rows(formula, frame, "gaussian")
    converted = frame.assign(y=(frame.y + shift) * scale, x=frame.x / scale)
    new_mean, new_scales = compute_prior_of_rows(formula, converted, "gaussian")
    assert new_mean / scale - shift == pytest.approx(mean)
    assert new_scales / scale == pytest.approx(scales, abs=1e-6)

    formula += " + offset(log(t))"
    expected = compute_prior_of_rows(formula, frame, "poisson")
    actual = compute_prior_of_rows(formula, frame.assign(t=frame.t * scale), "poisson")
    assert np.concatenate(actual) == pytest.approx(np.concatenate(expected))


@pytest.mark.parametrize("family", DISTRIBUTIONS)
def test_predictions_match_the_distribution_at_known_parameters(family):
    design = design_matrix("y ~ x + offset(log(t))", make_table(), family=family)
    values = {"beta": np.tile([1, 0.5], (1, 8000, 1))}
    values |= {name: np.full((1, 8000), 2.0) for name in ("sigma", "alpha")}
    coords = {"coefficient": design.names}
    idata = az.from_dict({"posterior": values}, coords=coords, dims={"beta": ["coefficient"]})
    new = pd.DataFrame({"x": [4], "t": [10]})
    row = ppl_models.predict(idata, new, design, random_seed=1).iloc[0]
    exact = DISTRIBUTIONS[family](3 + np.log(10), 2)
    assert row[["mean", "lower", "upper"]].tolist() == pytest.approx([exact.mean()] * 3)
    error = 4 * np.sqrt(0.025 * 0.975 / 8000)
    for name, share in {"predictive_lower": 0.025, "predictive_upper": 0.975}.items():
        assert exact.ppf(share - error) <= row[name] <= exact.ppf(share + error)


@pytest.mark.parametrize(
    ("formula", "family", "message"),
    [
        ("y ~ x", "logistic", "--family poisson"),
        ("x ~ y", "logistic", "--family gaussian"),
        ("x ~ y", "poisson", "must be counts.*--family gaussian"),
        ("I(g.map({'a': 'no', 'b': 'yes', 'c': 'no'})) ~ x", "gaussian", "--family logistic"),
        ("cbind(y, w) ~ x", "negative-binomial", "--family logistic"),
        ("I(0 * y + 7) ~ x", "gaussian", "is constant"),
        ("I(2 * x + 1) ~ x", "gaussian", "determine the outcome"),
        ("y ~ x", "gamma", "family must be one of"),
    ],
)
def test_an_unsuitable_outcome_names_the_cause(formula, family, message):
    with pytest.raises(ValueError, match=message):
        ppl_models.regression_formula(formula, make_table(), family=family)


def test_a_category_with_only_zero_counts_is_pointed_out():
    frame = make_table().assign(y=lambda table: table.y * (table.g != "c"))
    with pytest.warns(ppl_models.DataWarning, match=r"Separated data: g\[T.c\]"):
        ppl_models.regression_formula("y ~ x + g", frame, family="poisson")
