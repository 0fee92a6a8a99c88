import numpy as np
import pymc as pm
import pytest
from scipy import stats

from tests.custom_steps.support import SEED
from validation import check_sampler
from validation.samplers.simulation import Joint, Replica


def draw_joint(model, count=4000):
    joint = Joint(model)
    return joint.constrain(joint.draw(np.random.default_rng(SEED), count))


def matches_distribution(values, distribution):
    return stats.kstest(values, distribution.cdf).pvalue > 1e-4


def test_each_row_of_a_hierarchy_is_drawn_given_its_own_parents():
    with pm.Model() as model:
        sd = pm.HalfNormal("sd", initval=2.0)
        kind = pm.Categorical("kind", [0.3, 0.7])
        centre = pm.math.as_tensor([-5.0, 5.0])[kind]
        pm.Normal("y", centre + np.arange(3), sd, observed=np.zeros((2, 3)))
    values = draw_joint(model)
    centres = 10 * values["kind"][:, None, None] - 5 + np.arange(3)
    noise = (values["y"] - centres) / values["sd"][:, None, None]
    assert matches_distribution(values["sd"], stats.halfnorm())
    assert matches_distribution(noise.sum(axis=(1, 2)) / np.sqrt(6), stats.norm())


def test_a_custom_distribution_is_drawn_one_row_at_a_time():
    def random(mu, rng, size):
        return rng.normal(float(mu), size=size)

    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 5)
        pm.CustomDist("y", mu, random=random, logp=lambda y, mu: -((y - mu) ** 2) / 2, observed=0.0)
    values = draw_joint(model, 500)
    assert matches_distribution(values["y"] - values["mu"], stats.norm())


def test_an_ordered_prior_is_the_restricted_one():
    with pm.Model() as model:
        pm.Normal("x", shape=2, transform=pm.distributions.transforms.ordered, initval=[0, 1.0])
    assert matches_distribution(
        np.diff(draw_joint(model)["x"])[:, 0], stats.halfnorm(scale=np.sqrt(2))
    )


@pytest.mark.parametrize("also_a_predictor", [False, True])
def test_the_copy_takes_new_data_and_the_users_model_does_not(also_a_predictor):
    with pm.Model() as model:
        data = pm.Data("data", np.array([1.0, 2.0]))
        mu = pm.Normal("mu", initval=0.5)
        y = pm.Normal("y", mu * data if also_a_predictor else mu, observed=data)
    replica = Replica(model)
    replica.set_data(np.array([0.0, 7.0, 8.0]))
    copy = replica.model
    np.testing.assert_array_equal(copy.rvs_to_values[copy["y"]].get_value(), [7, 8])
    np.testing.assert_array_equal(copy["data"].get_value(), [1, 2] if also_a_predictor else [7, 8])
    np.testing.assert_array_equal(data.get_value(), [1, 2])
    assert model.rvs_to_values[y] is data
    assert model.rvs_to_initial_values[mu] == copy.rvs_to_initial_values[copy["mu"]] == 0.5


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (lambda mu: pm.Flat("level"), "level is Flat"),
        (lambda mu: pm.HalfFlat("scale"), "scale is HalfFlat"),
        (lambda mu: pm.Potential("penalty", -(mu**2)), "penalty is a Potential"),
        (lambda mu: pm.Normal("y", mu, observed=[0.0], total_size=9), "y is scaled by total_size"),
        (lambda mu: pm.CustomDist("y", mu, logp=lambda y, m: -abs(y - m), observed=0.0), "at y"),
        (lambda mu: pm.Beta("share", 0.02, 0.02), "share repeat one value"),
    ],
)
def test_a_model_that_cannot_be_simulated_is_refused_by_name(add, message):
    with pm.Model() as model:
        add(pm.Normal("mu"))
    with pytest.raises(ValueError, match=f"cannot be simulated.*{message}"):
        check_sampler(lambda model: pm.Slice(), model)
