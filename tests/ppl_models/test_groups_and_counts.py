import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import ppl_models
from ppl_models import design_matrix, scaled_prior


def table(rows=40):
    rng = np.random.default_rng(0)
    columns = {"x": rng.normal(3, 2, rows), "offset": rng.normal(size=rows)}
    columns |= {"a": rng.choice(list("uvw"), rows), "b": rng.integers(4, size=rows)}
    return pd.DataFrame(
        columns | {"s": rng.integers(4, size=rows), "f": rng.integers(3, size=rows)}
    )


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ("(1 | a)", [(["1|a"], 3)]),
        ("(x|C(a))", [(["1|a", "x|a"], 3)]),
        ("(1 | a) + (0 + x | a)", [(["1|a"], 3), (["x|a"], 3)]),
        ("(1 | a) + (1 | `b`)", [(["1|a"], 3), (["1|b"], 4)]),
        ("(1 | a) + (1 | a/b)", [(["1|a"], 3), (["1|a:b"], 12)]),
    ],
)
def test_lme4s_notation(groups, expected):
    design = design_matrix(f"cbind(s, f) ~ {groups} + x", table(400))
    assert design.names == ["Intercept", "x"]
    assert [(term.names, len(term.levels)) for term in design.groups] == expected


def test_a_grouping_that_is_also_a_predictor_is_pointed_out():
    for groups, count in {"(1 | a)": 1, "(0 + x | a)": 0, "(1 | a:b)": 0}.items():
        notes = ppl_models.identification_notes(
            design_matrix(f"cbind(s, f) ~ a + {groups}", table())
        )
        assert sum("a is both a predictor and a grouping" in note for note in notes) == count


def test_a_dot_leaves_out_the_columns_with_other_roles():
    frame = table().assign(w=2)
    design = design_matrix("cbind(s, f) ~ . + offset(offset) + (1 | a)", frame, weights="w")
    assert design.names == ["Intercept", "x", "b"]


@pytest.mark.parametrize("terms", ["x * a", "scale(x) + (x | a)", "bs(x, df=5)", "I(x - x.mean())"])
def test_counts_and_weights_give_the_table_written_out(terms):
    frame = table().assign(w=lambda f: f.b)
    cells = pd.concat(
        [frame.assign(y=1, n=frame.s * frame.w), frame.assign(y=0, n=frame.f * frame.w)]
    )
    cells = cells.reset_index(drop=True)
    designs = [
        design_matrix(f"y ~ {terms}", cells.loc[cells.index.repeat(cells.n)]),
        design_matrix(f"y ~ {terms}", cells, weights="n"),
        design_matrix(f"cbind(s, f) ~ {terms}", frame, weights="w"),
        design_matrix(f"p(s * w, (s + f) * w) ~ {terms}", frame),
    ]

    def summary(design):
        prior = scaled_prior(design)
        logit = design.X @ np.linspace(-1, 1, len(design.names))
        likelihood = design.y @ logit + design.trials @ special.log_expit(-logit)
        return np.concatenate([likelihood, prior.factor, *prior.group_factors], axis=None)

    for design in designs[1:]:
        assert summary(design) == pytest.approx(summary(designs[0]))


@settings(max_examples=15)
@given(log_scale=st.floats(-6, 6), shift=st.floats(-2000, 2000), correlated=st.booleans())
def test_units_leave_the_prior_on_groups_effects_unchanged(log_scale, shift, correlated):
    def factor(frame):
        design = design_matrix(f"cbind(s, f) ~ (x {'|' if correlated else '||'} a)", frame)
        return design.groups[0].effects.X @ scaled_prior(design).group_factors[0]

    frame = table()
    converted = frame.assign(x=(frame.x + shift * correlated) * 10**log_scale)
    assert np.allclose(factor(converted), factor(frame), rtol=0, atol=1e-6)


def test_a_grouped_model_has_the_stated_likelihood_and_scales():
    frame = table().query("s + f > 0")
    formula = "cbind(s, f) ~ x + offset(offset) + (1 + x | a) + (1 | b)"
    model = ppl_models.logistic_formula(formula, frame, prior_group_sd={"1|b": 0.01})
    names = ["beta", "1|a", "x|a", "1|b", "group_sd", "group_correlation", "1|a+x|a_z", "1|b_scale"]
    outputs = [*model.replace_rvs_by_values([model[name] for name in names]), model.observedlogp]
    rng = np.random.default_rng(1)
    point = {name: rng.normal(0, 0.3, x.shape) for name, x in model.initial_point().items()}
    function = model.compile_fn(outputs, inputs=model.value_vars, mode="FAST_COMPILE")
    beta, level, slope, other, sd, correlation, z, scale, found = function(point)
    a = frame.a.map({"u": 0, "v": 1, "w": 2})
    logit = beta[0] + level[a] + (beta[1] + slope[a]) * frame.x + other[frame.b] + frame.offset
    exact = stats.binom.logpmf(frame.s, frame.s + frame.f, special.expit(logit)).sum()
    assert found == pytest.approx(exact)
    root = np.linalg.lstsq(z, np.c_[level, slope])[0]
    covariance = root.T @ root
    assert sd == pytest.approx([*np.sqrt(np.diag(covariance)), 0.01 * scale])
    assert correlation == pytest.approx(covariance[0, 1] / sd[0] / sd[1])


def known_posterior(draws=4000):
    """Every draw is the same, so a prediction has a closed form."""
    values = {"beta": [-1, 0.5], "1|a": [1, 2, 3], "x|a": [0.1, 0.2, 0.3]}
    values |= {"group_sd": [1, 0.5], "group_correlation": [-0.6]}
    coords = {"coefficient": ["Intercept", "center(x)"], "a_level": list("uvw")}
    coords |= {"group_effect": ["1|a", "x|a"], "group_effect_pair": ["1|a, x|a"]}
    dims = ["coefficient", "a_level", "a_level", "group_effect", "group_effect_pair"]
    return az.from_dict(
        {"posterior": {name: np.tile(x, (1, draws, 1)) for name, x in values.items()}},
        coords=coords,
        dims={name: [dim] for name, dim in zip(values, dims, strict=True)},
    )


def test_predictions_for_old_new_and_incomplete_rows():
    frame = table()
    model = ppl_models.logistic_formula("p(s, 3) ~ center(x) + offset(offset) + (x | a)", frame)
    new = pd.DataFrame({"x": [4, 4, None], "a": ["v", "new", "u"], "offset": 0.3}, [7, 7, 1])
    with pytest.warns(ppl_models.DataWarning, match="1 of 3 new rows"):
        found = ppl_models.predict(known_posterior(), new, model, random_seed=1)
    common = -1 + 0.5 * (4 - frame.x.mean()) + 0.3
    assert list(found.index) == [7, 7, 1]
    assert found.iloc[0].to_numpy() == pytest.approx(special.expit(common + 2 + 0.2 * 4))
    population = stats.norm(common, np.sqrt(1 + 2**2 - 2 * 0.6 * 1 * 2))
    exact = [population.expect(special.expit), *special.expit(population.ppf([0.025, 0.975]))]
    assert found.iloc[1].to_numpy() == pytest.approx(exact, abs=1e-3)
    assert found.iloc[2].isna().all()


@pytest.mark.parametrize(
    ("terms", "new", "cause"),
    [
        ("a", {"a": ["u", "z"]}, "a has the new category 'z' in row 1"),
        ("a", {"a": [5]}, "new category '5"),
        ("C(b)", {"b": [9]}, "new category '9'"),
        ("(0 + a | b)", {"a": ["z"], "b": [1]}, "new category 'z'"),
        ("x", {"x": ["high"]}, "held numbers"),
        ("x", {"xx": [1]}, "No column is named 'x'"),
        ("I(x - x.mean())", {"x": [9.0]}, "depends on the other rows"),
        ("x", {"x": [1.0]}, "draws are not those of"),
    ],
)
def test_what_cannot_be_predicted_is_named(terms, new, cause):
    design = design_matrix(f"cbind(s, f) ~ {terms}", table())
    with pytest.raises(ValueError, match=cause):
        ppl_models.predict(known_posterior(4), pd.DataFrame(new), design)


def test_predict_needs_a_formulas_model():
    with pytest.raises(TypeError, match="logistic_formula"):
        ppl_models.predict(known_posterior(4), table(), pm.Model())


@pytest.mark.parametrize(
    ("terms", "coefficients", "effects"),
    [
        ("0 + (1 | a)", [], ["1|a"]),
        ("(1 | a) - 1", [], ["1|a"]),
        ("-1 + x + (x - 1 | a)", ["x"], ["x|a"]),
        ("x + (1 | a) + (1 | b) - (1|a)", ["Intercept", "x"], ["1|b"]),
        ("(1 | a/b) - (1 | a)", ["Intercept"], ["1|a:b"]),
        ("(x | a) - (1 + x | a)", ["Intercept"], []),
    ],
)
def test_terms_are_removed_as_in_lme4(terms, coefficients, effects):
    design = design_matrix(f"cbind(s, f) ~ {terms}", table())
    assert design.names == coefficients
    assert [name for term in design.groups for name in term.names] == effects


def test_subtracting_an_absent_group_term_is_rejected():
    with pytest.raises(ValueError, match="subtracts a group term"):
        design_matrix("cbind(s, f) ~ x - (1 | a)", table())


def test_long_ids_keep_their_digits_or_are_rejected():
    frame = pd.DataFrame({"y": [0, 1], "g": np.array([2**63 + 1, 2**63 + 2], np.uint64)})
    levels = design_matrix("y ~ (1 | g)", frame).groups[0].levels
    assert levels == [(str(2**63 + 1),), (str(2**63 + 2),)]
    with pytest.raises(ValueError, match="ids as floats"):
        design_matrix("y ~ (1 | g)", frame.astype(float))
