"""A model has the same density with or without `pymc.dims`, frozen or not, in either precision."""

import pickle

import cloudpickle
import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytest
import scipy.stats as st
from pymc.dims.distributions import transforms
from pymc.model.transform.optimization import freeze_model
from pytensor.graph import ancestors

import custom_steps as cs
import validation
from custom_steps.target.forward import make_initial_point_function
from custom_steps.target.graphs import NumpyFunction
from custom_steps.target.lowering import has_dims
from custom_steps.toolkit import get_plain_model
from tests.custom_steps.support import assert_distribution

pytestmark = pytest.mark.slow

COORDS = {"row": ["a", "b"], "kind": range(3), "other": range(3)}
VALUES = np.array([1.0, 2, 3])
SCALARS = {
    "Bernoulli": {"p": 0.3},
    "Beta": {"alpha": 2, "beta": 3},
    "BetaBinomial": {"n": 5, "alpha": 2, "beta": 3},
    "Binomial": {"n": 5, "p": 0.3},
    "Cauchy": {"alpha": 1, "beta": 2},
    "Exponential": {"lam": 2},
    "Flat": {},
    "Gamma": {"alpha": 2, "beta": 3},
    "Geometric": {"p": 0.3},
    "HalfCauchy": {"beta": 2},
    "HalfNormal": {"sigma": 2},
    "HalfStudentT": {"nu": 4, "sigma": 2},
    "InverseGamma": {"alpha": 3, "beta": 2},
    "Kumaraswamy": {"a": 2, "b": 3},
    "LogNormal": {"mu": 1, "sigma": 2},
    "NegativeBinomial": {"mu": 3, "alpha": 2},
    "Normal": {"mu": 1, "sigma": 2},
    "Pareto": {"alpha": 3, "m": 2},
    "Poisson": {"mu": 3},
    "StudentT": {"nu": 4, "mu": 1},
    "Triangular": {"lower": -1, "c": 0, "upper": 3},
    "TruncatedNormal": {"mu": 1, "sigma": 2, "lower": 0},
    "Uniform": {"lower": -1, "upper": 3},
    "VonMises": {"mu": 1, "kappa": 2},
    "Weibull": {"alpha": 2, "beta": 3},
}


def create_named_array(values=VALUES):
    return pmd.as_xtensor(values, dims=("kind", "other")[: np.ndim(values)])


def create_shifted_normal(mean, extra_dims):
    return mean + pmd.Normal.dist(dim_lengths=extra_dims | mean.sizes)


class Doubled(transforms.DimTransform):
    name = "doubled"

    def forward(self, value, *inputs):
        return 2 * value

    def backward(self, value, *inputs):
        return value / 2

    def log_jac_det(self, value, *inputs):
        return 0 * value - np.log(2)


# Each pair is a variable with named dimensions, then the same without.
PAIRS = {
    name: (
        lambda name=name, given=given: getattr(pmd, name)("x", **given, dims="row"),
        lambda name=name, given=given: getattr(pm, name)("x", **given, dims="row"),
    )
    for name, given in SCALARS.items()
} | {
    "transposed": (
        lambda: pmd.Uniform("x", 0, create_named_array(), dims=("kind", "row")),
        lambda: pm.Uniform("x", 0, VALUES[:, None], dims=("kind", "row")),
    ),
    "added interval": (
        lambda: pmd.Normal("x", transform=transforms.IntervalTransform(-1, 2)),
        lambda: pm.Normal("x", transform=pm.distributions.transforms.Interval(-1, 2)),
    ),
    "Categorical": (
        lambda: pmd.Categorical("x", create_named_array() / 6, core_dims="kind", dims="row"),
        lambda: pm.Categorical("x", VALUES / 6, dims="row"),
    ),
    "Censored": (
        lambda: pmd.Censored(
            "x", pmd.Normal.dist(create_named_array()), lower=0, dims=("kind", "row")
        ),
        lambda: pm.Censored("x", pm.Normal.dist(VALUES[:, None]), lower=0, dims=("kind", "row")),
    ),
    "CustomDist": (
        lambda: pmd.CustomDist("x", 2 * create_named_array(), dist=create_shifted_normal),
        lambda: pm.CustomDist("x", dist=lambda size: 2 * VALUES + pm.Normal.dist(size=3)),
    ),
    "DiracDelta": (
        lambda: pmd.DiracDelta("x", create_named_array(np.arange(3)), dims=("kind", "row")),
        lambda: pm.DiracDelta("x", np.arange(3)[:, None], dims=("kind", "row")),
    ),
    "Dirichlet": (
        lambda: pmd.Dirichlet("x", create_named_array(), core_dims="kind", dims=("row", "kind")),
        lambda: pm.Dirichlet("x", VALUES, dims=("row", "kind")),
    ),
    "LKJCorr": (
        lambda: pmd.LKJCorr("x", eta=2, core_dims=("kind", "other")),
        lambda: pm.LKJCorr("x", eta=2, n=3),
    ),
    "Multinomial": (
        lambda: pmd.Multinomial("x", 6, create_named_array() / 6, core_dims="kind"),
        lambda: pm.Multinomial("x", 6, VALUES / 6),
    ),
    "MvNormal": (
        lambda: pmd.MvNormal(
            "x",
            create_named_array(),
            create_named_array(np.eye(3) + 1),
            core_dims=("kind", "other"),
        ),
        lambda: pm.MvNormal("x", VALUES, np.eye(3) + 1),
    ),
    "ZeroSumNormal": (
        lambda: pmd.ZeroSumNormal("x", 2, core_dims="kind", dims=("row", "kind")),
        lambda: pm.ZeroSumNormal("x", 2, dims=("row", "kind")),
    ),
}
ONLY_NAMED = {
    "a simplex down the columns": lambda: pmd.Dirichlet(
        "x",
        create_named_array() * pmd.Exponential("scale", 1),
        core_dims="kind",
        dims=("kind", "row"),
    ),
    "a density by hand": lambda: pmd.CustomDist(
        "x",
        pmd.Normal("mean", dims="kind"),
        logp=lambda value, mean: -abs(value - mean),
        dims=("row", "kind"),
        default_transform=transforms.IntervalTransform(-1, 2),
    ),
    "a transform of the user's": lambda: pmd.Normal(
        "x", pmd.Normal("mean", dims="row"), transform=Doubled()
    ),
}


def build_model(declare):
    with pm.Model(coords=COORDS) as model:
        declare()
    return model


def draw_initial_values(model):
    rng = np.random.default_rng(0)
    point = make_initial_point_function(model, {})(0)
    return [v + rng.random(v.shape) if v.dtype.kind == "f" else v for v in point.values()]


def evaluate_log_density(model, values):
    return NumpyFunction(model.value_vars, [model.logp()])(*values)[0]


def assert_plain_and_equivalent(named):
    plain = get_plain_model(named)
    assert not any(map(has_dims, ancestors([*plain.named_vars.values(), plain.logp()])))
    assert [v.name for v in plain.value_vars] == [v.name for v in named.value_vars]
    values = draw_initial_values(plain)
    assert np.isfinite(result := evaluate_log_density(plain, values))
    assert result == pytest.approx(evaluate_log_density(named, values))
    return plain


@pytest.mark.parametrize("name", PAIRS)
def test_named_and_plain_models_are_equivalent(name):
    named, reference = map(build_model, PAIRS[name])
    plain = assert_plain_and_equivalent(named)
    assert get_plain_model(reference) is reference
    types = [
        (
            type(model["x"].owner.op).__name__.removesuffix("_x"),
            type(model.rvs_to_transforms[model["x"]]),
        )
        for model in (plain, reference)
    ]
    assert types[0] == types[1]
    values = draw_initial_values(plain)
    assert evaluate_log_density(plain, values) == pytest.approx(
        evaluate_log_density(reference, values)
    )


@pytest.mark.parametrize("name", ONLY_NAMED)
def test_custom_lowering_preserves_the_density(name):
    assert_plain_and_equivalent(build_model(ONLY_NAMED[name]))


def test_results_keep_their_labels_and_follow_the_data():
    with pm.Model(coords={"group": ["a", "b"], "row": range(3)}) as model:
        index = pmd.Data("index", np.array([0, 0, 1]), dims="row")
        y = pmd.Data("y_data", np.array([1.0, 2, 6]), dims="row")
        mean = pmd.Normal("mean", dims="group")
        pmd.Deterministic("twice", 2 * mean)
        pmd.Normal("y", mean.isel(group=index), observed=y)
        first = cs.sample(2000, random_seed=0, progressbar=False, log_likelihood=True)
        rows = {"index": np.array([1, 1, 1, 0]), "y_data": np.array([4.0, 4, 4, -2])}
        pm.set_data(rows, coords={"row": range(10, 14)})
        second = cs.sample(2000, random_seed=0, progressbar=False)
        step = pickle.loads(cloudpickle.dumps(cs.MetropolisHastings()))
        assert step.step(model.initial_point())[0].keys() == {"mean"}
        assert cs.MetropolisHastings().vars == model.value_vars
    assert first.log_likelihood["y"].dims == ("chain", "draw", "row")
    assert second.posterior["twice"]["group"].values.tolist() == ["a", "b"]
    assert second.observed_data["y"].sel(row=13) == -2
    assert second.constant_data["index"].sel(row=10) == 1
    for idata, means, precisions in (first, [1, 3], [3, 2]), (second, [-1, 3], [2, 4]):
        for group, exact, precision in zip("ab", means, precisions, strict=True):
            draws = idata.posterior["twice"].sel(group=group) / 2
            assert_distribution(draws, st.norm(exact, precision**-0.5))


@pytest.mark.parametrize("kind", ["named", "frozen", "float32"])
def test_evidence_of_a_truncated_prior(kind):
    precision = "float32" if kind == "float32" else "float64"
    with pytensor.config.change_flags(floatX=precision):
        with pm.Model() as model:
            api = pm if kind == "float32" else pmd
            api.Poisson("y", api.Laplace("rate", 0, 1, initval=1), observed=2)
        model = freeze_model(model) if kind == "frozen" else model
        idata = cs.sample(2000, model=model, random_seed=0, progressbar=False)
        result = validation.log_evidence(idata, model, random_seed=0)
    assert idata.posterior["rate"].dtype == precision
    assert abs(result.estimate - np.log(1 / 8)) < 4 * result.mcse < 0.05


def test_named_point_mass_is_rejected():
    with pytest.raises(ValueError, match="point mass"):
        cs.sample(model=build_model(PAIRS["Censored"][0]))
