import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats

import ppl_models
from ppl_models import design_matrix, identification_notes, scaled_prior


def table(rows=200, seed=0):
    rng = np.random.default_rng(seed)
    columns = {
        "x": rng.normal(3, 2, rows),
        "w": rng.normal(size=rows),
        "g": rng.choice(list("abc"), rows),
        "y": rng.integers(2, size=rows),
    }
    return pd.DataFrame(columns)


def test_model_has_the_stated_prior_and_likelihood():
    frame = table()
    model = ppl_models.logistic_formula("y ~ x", frame)
    assert model.coords["coefficient"] == ("Intercept", "x")
    z = np.array([0.2, -0.1])
    average, slope = 2.5 * z[0], 2.5 * z[1] / frame.x.std(ddof=0)
    beta = model["beta"].eval({model["z"]: z}, mode="FAST_COMPILE")
    assert beta == pytest.approx([average - slope * frame.x.mean(), slope])
    likelihood = stats.bernoulli.logpmf(frame.y, special.expit(beta[0] + slope * frame.x)).sum()
    log_joint = model.compile_logp()
    for width in (1.0, 2.0):
        pm.set_data({"prior_width": width}, model=model)
        assert log_joint({"z": z}) == pytest.approx(
            likelihood + stats.norm.logpdf(z, 0, width).sum()
        )


@pytest.mark.parametrize(
    "formula", ["y ~ x + g", "y ~ x * w * g", "y ~ I(x**2) + x", "y ~ 0 + x + g"]
)
@given(log_scale=st.floats(-9, 9), shift=st.floats(-2000, 2000))
def test_units_and_origin_leave_the_prior_on_every_rows_log_odds_unchanged(
    formula, log_scale, shift
):
    def log_odds_factor(frame):
        design = design_matrix(formula, frame)
        return design.X @ scaled_prior(design).factor

    frame = table()
    converted = frame.assign(x=(frame.x + shift) * 10**log_scale)
    assert np.allclose(log_odds_factor(converted), log_odds_factor(frame), rtol=0, atol=1e-5)


def test_priors_can_be_set_in_the_coefficients_original_units():
    design = design_matrix("y ~ x + w", table())
    everywhere = scaled_prior(design, prior_mean=1, prior_sd=10)
    assert everywhere.mean == pytest.approx(1)
    assert everywhere.factor == pytest.approx(10 * np.eye(3))
    one = scaled_prior(design, {"x": 0.5}, {"x": 0.1}, prior_scale=1)
    assert (one.mean[1], one.sd[1]) == pytest.approx((0.5, 0.1))
    average_row = design.X.mean(axis=0)
    assert average_row @ one.mean == pytest.approx(0)
    assert np.linalg.norm(average_row @ one.factor) == pytest.approx(1)
    with pytest.raises(ValueError, match=r"names \['age'\], but the coefficients are"):
        scaled_prior(design, prior_sd={"age": 1})


def test_only_rows_missing_a_used_value_are_dropped_and_it_is_said():
    frame = table().rename(columns={"x": "a b"})
    frame.loc[:2, "a b"] = frame.loc[10:, "w"] = np.nan
    for formula in ("y ~ center(`a b`)", "y ~ Q('a b')"):
        assert design_matrix(formula, frame).dropped == 3
    with pytest.warns(ppl_models.DataWarning, match="Dropped 3 of 200 rows"):
        ppl_models.logistic_formula("y ~ `a b`", frame)


@pytest.mark.parametrize(
    ("no", "yes"), [("No", "YES"), ("n", "Y"), ("F", "T"), (False, True), ("false", "true"), (0, 1)]
)
def test_outcomes_in_words(no, yes):
    frame = table()
    design = design_matrix("y ~ x", frame.assign(y=np.where(frame.y, yes, no)))
    assert (design.y == frame.y).all()
    assert design.success == str(yes)


def test_a_column_may_have_the_name_of_a_contrast():
    frame = table().rename(columns={"g": "Treatment"})
    design = design_matrix("y ~ I(Treatment == 'a') + C(x > 3, Sum)", frame)
    assert (design.X[:, 1] == (frame.Treatment == "a")).all()
    assert set(design.X[:, 2]) == {-1, 1}


def test_exp10_is_ten_to_the_power():
    frame = table()
    assert design_matrix("y ~ exp10(w)", frame).X[:, 1] == pytest.approx(10**frame.w)


def test_integers_do_not_overflow_and_still_name_categories():
    frame = pd.DataFrame({"y": [0, 1], "n": [1, 10**10], "k": [1, 2]})
    design = design_matrix("y ~ I(n**2) + C(k)", frame)
    assert design.X[1, 1] == 1e20
    assert design.names[2] == "C(k)[T.2]"


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        ("y ~ xx", r"No column is named 'xx'.*\['x'\]"),
        ("g ~ x", "must be 0/1, yes/no or true/false"),
        ("y ~ log(w)", r"log\(w\) must be finite, but is nan in row \d"),
        ("y ~ x +", "Cannot use the formula"),
        ("x + w", "outcome ~ predictors"),
        ("y ~ y", "cannot also be a predictor"),
        ("y ~ C(x > 100)", "only one category"),
        ("y ~ C(g.map({'a': 1, 'b': 2}))", "gives no category in row"),
        ("y ~ C(g, levels=['a', 'b'])", "leave out {'c'}"),
        ("y ~ I(g == 'A')", "looks for 'A', which no row has"),
        ("I(g == 1) ~ x", "looks for 1, which no row has"),
        ("I(g.map({'a': 'N', 'b': 'F', 'c': 'F'})) ~ x", "Y/N or T/F"),
        ("y ~ factor(g)", r"as C\(x\)"),
        ("y ~ x + 1 | g", r"like \(1 \| site\)"),
        ("y ~ x + (1 | g", r"like \(1 \| site\)"),
        ("y ~ (| g)", r"like \(1 \| site\)"),
        ("y ~ (g | 1)", r"like \(1 \| site\)"),
        ("y ~ (1 | g + w)", r"like \(1 \| site\)"),
        ("y ~ (1 | g | w)", r"like \(1 \| site\)"),
        ("y ~ x * (1 | g)", "on its own"),
        ("y ~ (g | x)", "groups go after the bar"),
        ("y ~ (1 | g) + (x | g)", r"\(1 \| g\) \+ \(0 \+ x \| g\)"),
        ("y ~ (1 | gg)", "No column is named 'gg'"),
        ("cbind(y) ~ x", r"cbind\(successes, failures\)"),
        ("c(y, 1 - y) ~ x", r"cbind\(successes, failures\)"),
        ("y / w ~ x", r"cbind\(successes, failures\)"),
        ("y | trials(w) ~ x", r"cbind\(successes, failures\)"),
        ("w ~ x", r"cbind\(successes, failures\)"),
        ("p(y + 1, 1) ~ x", "2 successes in 1 trials in row"),
        ("cbind(y, w) ~ x", "failures .* must be counts"),
        ("y ~ x:offset(w)", r"\+ offset\(x\)"),
        ("y ~ x - offset(w)", r"offset\(-x\)"),
        ("y ~ offset(2)", "needs one column"),
        ("y ~ (1 | y)", "cannot also be in a group term"),
        ("y ~ (. | g)", r"like \(1 \| site\)"),
        ("y ~ (1 | g) (x | g)", "between a group term and a group term"),
        ("y ~ offset(g)", "must hold numbers"),
        ("y ~ C(x):C(w)", "200 rows and 40,000 columns"),
    ],
)
def test_bad_formula_names_its_cause(formula, cause):
    with pytest.raises(ValueError, match=cause):
        design_matrix(formula, table())


def test_too_many_cells_and_no_rows_are_refused():
    frame = pd.DataFrame({"y": 0, "k": np.arange(300_000) % 400})
    with pytest.raises(ValueError, match="300,000 rows and 400 columns"):
        design_matrix("y ~ C(k)", frame)
    with pytest.raises(ValueError, match="empty"):
        design_matrix("y ~ k", frame[:0])


@pytest.mark.parametrize(
    ("change", "note"),
    [
        ({"y": lambda f: f.x > 3}, "Separated data: x can"),
        ({"y": lambda f: f.y * (f.g != "c")}, "Separated data: g[T.c] can"),
        ({"y": 1}, "same in every row"),
        ({"w": lambda f: 1.8 * f.x + 32}, "Collinear columns: x, w."),
        ({"w": 7.0}, "Collinear columns: Intercept, w."),
    ],
)
def test_unidentified_coefficients_fit_and_are_named(change, note):
    with pytest.warns(ppl_models.DataWarning) as caught:
        ppl_models.logistic_formula("y ~ x + w + g", table().assign(**change))
    assert [note in str(warning.message) for warning in caught] == [True]


def test_a_predictor_far_from_zero_is_not_collinear():
    frame = table().assign(x=lambda f: f.x + 1e9)
    assert identification_notes(design_matrix("y ~ x + g", frame)) == []


def test_separation_agrees_with_a_linear_programme():
    found, expected = [], []
    for seed in range(100):
        design = design_matrix("y ~ x + w + g", table(rows=14, seed=seed))
        signed = design.X * (2 * design.y - 1)[:, None]
        best = optimize.linprog(-signed.sum(axis=0), -signed, np.zeros(14), bounds=(-1, 1))
        expected.append(best.fun < -1e-6)
        found.append(any("Separated" in note for note in identification_notes(design)))
    assert 10 < sum(expected) < 90
    assert found == expected
