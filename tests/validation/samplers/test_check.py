import re
from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytest
from matplotlib import pyplot as plt
from pymc.step_methods.compound import BlockedStep
from scipy import stats
from scipy.special import ndtr, ndtri

from tests.custom_steps.support import SEED
from tests.validation.samplers import broken_kernels as broken
from tests.validation.samplers.cases import BROKEN, MODELS
from validation import check_sampler, observed

pytestmark = pytest.mark.slow


def check(make_step, model="real", **options):
    options = {"replicates": 1000, "random_seed": SEED, "progressbar": False} | options
    return check_sampler(make_step, model, **options)


class Gibbs(BlockedStep):
    """Exact draws for the problem "real", where mu given y is N((1 + y) / 2, 1.125)."""

    shift, sd_factor = 0.0, 1.0

    def __init__(self, model, **kwargs):
        self.model = model

    def __new__(cls, model):
        return super().__new__(cls, model=model)

    @property
    def y(self):
        return observed(self.model, "y")

    @property
    def mean(self):
        return (1 + self.y) / 2

    def density(self, x):
        return -((x - self.mean) ** 2) / 2.25 - (self.y - 1) ** 2 / 9

    def draw(self, x):
        return self.mean + np.sqrt(1.125) * (self.shift + self.sd_factor * self.rng.normal())

    def step(self, point):
        return {"mu": np.asarray(self.draw(point["mu"]))}, [{}]


def make_gibbs(**changes):
    return type("Changed", (Gibbs,), changes)


def step_metropolis(self, x, scale=2.0, current=None):
    """Return the next point and its log density."""
    density = self.density
    current = density(x) if current is None else current
    y = x + scale * self.rng.normal()
    return (y, density(y)) if np.log(self.rng.random()) < density(y) - current else (x, current)


@pytest.mark.parametrize(
    "fault",
    [
        "`pm.Metropolis` with Exp(1) - 1 steps",
        "Hastings term missing",
        "Jacobian doubled",
        "cached density never updated",
        "data ignored",
        "clipped at a bound",
        "redrawn until inside the bounds",
        "random number reused",
        "adapts to recent draws for ever",
    ],
)
def test_broken_kernels_fail(fault):
    kind, problem_name = BROKEN[fault]
    model = problem_name if problem_name == "unit_interval" else MODELS[problem_name]()
    assert check(lambda model: kind(), model, replicates=None).verdict == "fail"


@pytest.mark.parametrize("kind", [pm.NUTS, pm.DEMetropolisZ, pm.DEMetropolis])
def test_pymc_steps_pass(kind):
    check(lambda model: kind(), "unit_interval", replicates=200).raise_if_failed()


def test_a_list_of_steps_passes_and_a_variable_left_out_is_named():
    def both(model):
        return [pm.Slice([model["slope"]]), pm.Metropolis([model["intercept"]])]

    check(both, "correlated", replicates=200).raise_if_failed()
    result = check(lambda model: both(model)[:1], "correlated", replicates=200)
    assert result.verdict == "inconclusive"
    assert "hardly moves intercept" in result.reason


def test_the_built_in_set_passes_a_bare_step_built_once_for_each_problem():
    built = []
    result = check(lambda model: built.append(model) or broken.Walk(), None, replicates=200)
    result.raise_if_failed()
    assert len(built) == result.findings["problem"].nunique() == 5
    assert (result.quantity, result.direction) == (None, None)


@pytest.mark.parametrize(
    ("changes", "quantity", "direction"),
    [
        ({"shift": 0.1}, "residual of mu", "too high"),
        ({"shift": -0.1}, "residual of mu", "too low"),
        ({"sd_factor": 1.15}, "spread of residual of mu", "too wide"),
        ({"sd_factor": 0.85}, "spread of residual of mu", "too narrow"),
    ],
)
def test_a_failure_names_the_quantity_and_the_direction(changes, quantity, direction):
    result = check(make_gibbs(**changes), replicates=4000)
    assert (result.quantity, result.direction) == (quantity, direction)
    with pytest.raises(AssertionError, match=f"{result.quantity} is {result.direction}"):
        result.raise_if_failed()


def test_the_plot_shows_the_fault():
    figure = check(make_gibbs(shift=1.0)).plot()
    curves = {axes.get_title(): axes.lines[-1].get_ydata() for axes in figure.axes}
    plt.close(figure)
    # A shift of one sd takes the median's ECDF from 0.5 down to 0.16.
    assert curves["residual of mu"].min() == pytest.approx(-0.38, abs=0.15)


def test_small_faults_get_more_draws():
    large, small = (check(make_gibbs(shift=shift)) for shift in (1.0, 0.07))
    assert large.verdict == small.verdict == "fail"
    assert large.replicates < 1000 < small.replicates


@pytest.mark.parametrize("scale", [0.0, 1e-3, 1e3])
def test_a_kernel_that_hardly_moves_is_inconclusive(scale):
    result = check(make_gibbs(draw=lambda self, x: step_metropolis(self, x, scale)[0]))
    assert result.verdict == "inconclusive"
    with pytest.raises(AssertionError, match="hardly moves mu"):
        result.raise_if_failed()


@pytest.mark.parametrize(
    ("problem_name", "noise"),
    [("correlated", lambda rng: rng.normal()), ("real", lambda rng: rng.choice([-1, 1]))],
)
def test_an_invariant_kernel_that_cannot_reach_everywhere_does_not_pass(problem_name, noise):
    kind = type("Confined", (broken.Walk,), {"propose": lambda self, x: x + noise(self.rng)})
    result = check(lambda model: kind(), problem_name, replicates=200)
    assert result.verdict == "inconclusive"
    assert "is reducible" in result.reason


class CachesPermanently(Gibbs):
    """Right in a chain, but it trusts that each point is the one it last returned."""

    current = None

    def draw(self, x):
        x, self.current = step_metropolis(self, x, current=self.current)
        return x


class CachesPerChain(CachesPermanently):
    def setup_chain(self, rng, tune, draws):
        super().setup_chain(rng, tune, draws)
        self.current = None


class CachesByValue(CachesPermanently):
    last = None

    def draw(self, x):
        self.current = self.current if x == self.last else None
        self.last = super().draw(x)
        return self.last


class CachingSlice(CachesPerChain):
    """Would shrink its bracket for ever if it remembered too high a density."""

    def draw(self, x):
        density = self.density
        level = (density(x) if self.current is None else self.current) - self.rng.exponential()
        bracket = x + 8 * (np.array([0, 1]) - self.rng.random())
        for _ in range(1000):
            y = self.rng.uniform(*bracket)
            if density(y) > level:
                self.current = density(y)
                return y
            bracket[int(y > x)] = y
        raise TimeoutError


class WrongWhileTuning(Gibbs):
    tune = True
    shift = property(lambda self: float(self.tune))


class AdaptsEverMoreSlowly(Gibbs):
    """Ignores the end of tuning, but its adaptation dies away."""

    count, scale = 0, 0.1

    def draw(self, x):
        y, _ = step_metropolis(self, x, self.scale)
        self.count += 1
        self.scale *= np.exp(5 * (float(y != x) - 0.44) / self.count)
        return y


class OwnGenerator(Gibbs):
    def __init__(self, model):
        super().__init__(model)
        self.private = np.random.default_rng()

    def draw(self, x):
        noise = self.private.normal() + stats.norm.rvs()
        return self.mean + np.sqrt(1.125 / 2) * noise


@pytest.mark.parametrize(
    "kind",
    [
        CachesPermanently,
        CachesPerChain,
        CachesByValue,
        CachingSlice,
        WrongWhileTuning,
        AdaptsEverMoreSlowly,
    ],
)
def test_steps_that_cache_or_adapt_pass(kind):
    check(kind, replicates=1000).raise_if_failed()


def test_a_memory_that_cannot_be_reset_is_named_and_not_failed():
    class CachesInAHelper(Gibbs):
        def __init__(self, model):
            super().__init__(model)
            self.helper = SimpleNamespace(current=None)

        def draw(self, x):
            x, self.helper.current = step_metropolis(self, x, current=self.helper.current)
            return x

    result = check(CachesInAHelper, replicates=8000, steps=1)
    assert result.verdict == "inconclusive"
    assert "Clear that state in `setup_chain`" in result.reason


@pytest.mark.parametrize(("shift", "verdict"), [(0, "pass"), (0.5, "fail")])
def test_random_numbers_from_elsewhere_are_judged_all_the_same(shift, verdict):
    elsewhere = np.random.default_rng(SEED)

    def outside(self, x):
        return self.mean + shift + np.sqrt(1.125) * elsewhere.normal()

    def keyed(self, x):  # rewinding such a step would repeat its random numbers
        self.key += 1
        return self.mean + shift + np.sqrt(1.125) * np.random.default_rng(self.key).normal()

    assert check(make_gibbs(draw=outside)).verdict == verdict
    assert check(make_gibbs(draw=keyed, key=0), steps=1, tune=0, replicates=8000).verdict == verdict


class ReadsOnce(Gibbs):
    y = None

    def __init__(self, model):
        self.y = observed(model, "y")


class ReadsInPartOnce(Gibbs):
    def __init__(self, model):
        super().__init__(model)
        self.first = self.y

    mean = property(lambda self: (2 + self.y + self.first) / 4)


@pytest.mark.parametrize("kind", [ReadsOnce, ReadsInPartOnce, make_gibbs(y=0.0)])
def test_stale_data_are_named_and_not_failed(kind):
    result = check(kind)
    assert result.verdict == "inconclusive"
    assert re.search(
        "stale data.*passes on the model's original.*validation.observed", result.reason
    )


def test_stale_data_do_not_excuse_a_wrong_kernel():
    result = check(type("Wrong", (ReadsOnce,), {"shift": 0.5}))
    assert result.verdict == "fail"
    assert re.search("original data, .*mu is too high", result.reason)


@pytest.mark.parametrize(
    "wrap", [np.asarray, lambda x: pm.Data("data", x), lambda x: pm.Data("data", x.astype(int))]
)
def test_the_data_are_read_in_one_way_outside_a_test_too(wrap):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu"), observed=wrap(np.array([3.0, 5.0])))
    np.testing.assert_array_equal(observed(model, "y"), [3, 5])
    with pytest.raises(ValueError, match=r"no observed variable 'mu', only \['y'\]"):
        observed(model, "mu")


def test_a_step_that_is_slow_only_away_from_its_tuning_gets_longer_runs():
    class SlowOnOtherData(Gibbs):
        def stop_tuning(self):
            self.tuned_mean = self.mean

        def draw(self, x):
            is_tuned_data = self.mean == getattr(self, "tuned_mean", self.mean)
            return super().draw(x) if is_tuned_data or self.rng.random() < 0.005 else x

    check(SlowOnOtherData).raise_if_failed()


def test_a_fault_in_what_was_tuned_is_caught():
    class Mistuned(Gibbs):
        def setup_chain(self, rng, tune, draws):
            super().setup_chain(rng, tune, draws)
            self.sd_factor = 0.7 if tune else 1.0

    assert check(Mistuned).verdict == "fail"


def test_a_seed_fixes_even_private_and_global_generators():
    first, second, other = (
        check(OwnGenerator, replicates=100, random_seed=s) for s in SEED + np.array([0, 0, 1])
    )
    first.raise_if_failed()
    np.testing.assert_equal(first.curves, second.curves)
    assert first.movement == second.movement != other.movement


def test_the_rank_test_tells_reversible_from_merely_invariant():
    def rotate(self, x):
        sd = np.sqrt(1.125)
        return self.mean + sd * ndtri((ndtr((x - self.mean) / sd) + 0.1 * self.rng.random()) % 1)

    check(make_gibbs(draw=rotate)).raise_if_failed()
    result = check(make_gibbs(draw=rotate), reversible=True)
    assert result.verdict == "fail"
    assert "not reversible" in result.reason
    sticky = make_gibbs(draw=lambda self, x: step_metropolis(self, x, 6.0)[0])
    check(sticky, reversible=True).raise_if_failed()


def test_a_users_quantity_is_tested():
    quantities = {"gap": lambda draw: draw["mu"] - draw["y"] / 2}
    result = check(make_gibbs(shift=1.0), quantities=quantities)
    assert "gap" in set(result.findings.query("p_value < 1e-5")["quantity"])
    with pytest.raises(ValueError, match="in use: mu"):
        check(Gibbs, quantities={"mu": quantities["gap"]})


def test_discrete_ties_raise_no_alarm_and_hide_no_fault():
    with pm.Model() as model:
        pm.Bernoulli("y", 0.2 + 0.5 * pm.Bernoulli("z", 0.3), observed=1)

    class Flip(Gibbs):
        prior_odds, last = 3 / 7, None

        def step(self, point):
            # Caching by value is right in a chain, though stale if only the data change.
            if point["z"] != self.last:
                self.odds = self.prior_odds * (3.5 if self.y else 3 / 8)
            z = int(point["z"])
            self.last = z ^ int(self.rng.random() < 0.8 * min(1, self.odds ** (1 - 2 * z)))
            return {"z": np.asarray(self.last)}, [{}]

    check(Flip, model, reversible=True, replicates=2000).raise_if_failed()
    result = check(type("Wrong", (Flip,), {"prior_odds": 0.6}), model)
    assert result.findings.set_index("quantity").loc["z", "direction"] == "too high"
    assert result.verdict == "fail"


def test_a_nan_fails_however_rare():
    def draw(self, x):
        return np.nan if self.rng.random() < 1e-3 else Gibbs.draw(self, x)

    result = check(make_gibbs(draw=draw))
    assert (result.quantity, result.direction) == ("mu", "not finite")


def test_an_exception_in_the_step_propagates():
    with pytest.raises(ZeroDivisionError):
        check(make_gibbs(draw=lambda self, x: 1 / 0))


def test_progress_is_shown_unless_turned_off(capsys):
    check(Gibbs, replicates=100)
    assert capsys.readouterr() == ("", "")
    check(Gibbs, replicates=100, progressbar=True)
    assert "real: replicates up to 100" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"make_step": 3}, TypeError, "function of the model"),
        ({"make_step": lambda model: None}, TypeError, "must return a PyMC step"),
        ({"model": "cauchy"}, ValueError, "no built-in problem 'cauchy'"),
        ({"model": 3}, TypeError, "must be a PyMC model"),
        ({"level": 0}, ValueError, "level"),
        ({"replicates": 10}, ValueError, "replicates"),
        ({"steps": 0}, ValueError, "steps"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        check(**{"make_step": Gibbs} | arguments)


def test_a_step_built_on_the_original_model_is_refused():
    original = MODELS["real"]()
    with pytest.raises(ValueError, match="mu of another model"):
        check(lambda model: broken.Walk(model=original), original)
