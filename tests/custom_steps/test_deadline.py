"""`max_seconds` and the limits on work bound every phase. The clock is simulated."""

import time

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import scipy.stats as st
from hypothesis import given, settings
from hypothesis import strategies as hs
from pytensor.graph import Op

import custom_steps as cs
from custom_steps import clock
from custom_steps.adaptation.context import WarmupContext
from custom_steps.adaptation.hmc_adaptation import HmcAdaptation, HmcOptions
from custom_steps.deadline import Deadline
from custom_steps.kernels.hamiltonian import HamiltonianKernel
from custom_steps.search.mode_search import SearchOptions, find_modes
from custom_steps.search.searcher import ModeSearcher
from custom_steps.spaces.unconstrained import Unconstrained
from custom_steps.target import Target
from custom_steps.target.block import Block
from custom_steps.target.graphs import compilation_lock
from tests.custom_steps.support import SEED, assert_distribution, get_routes, sample_compiled
from tests.custom_steps.test_search import CountingMixture

EVALUATION_SECONDS = 0.01


class SimulatedTime:
    """Advances only when a density is evaluated, so the tests do not depend on the machine."""

    seconds = 0.0

    def read(self):
        self.seconds += 1e-7
        return self.seconds


TIME = SimulatedTime()


@pytest.fixture
def simulated_time(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", TIME.read)


class SlowGradient(Op):
    itypes, otypes = [pt.dvector], [pt.dvector]

    def perform(self, node, inputs, outputs):
        TIME.seconds += EVALUATION_SECONDS
        outputs[0][0] = -inputs[0]


class SlowLikelihood(Op):
    itypes, otypes = [pt.dvector], [pt.dscalar]

    def perform(self, node, inputs, outputs):
        TIME.seconds += EVALUATION_SECONDS
        outputs[0][0] = np.asarray(-inputs[0] @ inputs[0] / 2)

    def pullback(self, inputs, outputs, cotangents):
        return [cotangents[0] * SlowGradient()(inputs[0])]


@pytest.fixture(scope="module")
def slow_model():
    with pm.Model() as model:
        pm.Potential("likelihood", SlowLikelihood()(pm.StudentT("x", 3, shape=8)))
    return model


@pytest.mark.parametrize(
    ("options", "is_search_cut_short"),
    [
        ({}, True),
        ({"search_effort": 10, "proposal": cs.Auto(exclude="surrogate")}, True),
        ({"proposal": cs.RandomWalk(0.5)}, False),
        ({"proposal": cs.Hamiltonian()}, False),
    ],
    ids=str,
)
@pytest.mark.usefixtures("simulated_time")
def test_max_seconds_bounds_a_slow_likelihood(slow_model, options, is_search_cut_short):
    start_time = clock.get_time()
    with pytest.warns(cs.ConvergenceWarning):
        idata = sample_compiled(slow_model, draws=None, max_seconds=3, **options)
    assert 3 <= clock.get_time() - start_time < 3 * 1.2
    warning = idata.sample_stats.attrs.get("warnings", "")
    assert ("modes was cut short" in warning) == is_search_cut_short


@pytest.mark.usefixtures("simulated_time")
def test_the_clock_stops_during_compilation():
    start_time = clock.get_time()
    with compilation_lock():
        with compilation_lock():
            TIME.seconds += 5
        TIME.seconds += 5
    TIME.seconds += 1
    assert clock.get_time() - start_time == pytest.approx(1, abs=1e-3)


@settings(max_examples=40)
@given(hs.floats(0, 4.3))
def test_a_search_stopped_at_any_point_returns_a_usable_result(log_limit):
    density = CountingMixture([0.5, 0.5], [[-8, 0], [9, 3]], [1, 0.5])
    options = SearchOptions(max_seconds=0, max_runs=10**log_limit / 8000)
    rng = np.random.default_rng(SEED)
    result = find_modes(density.problem, density.centres[:1], rng, options=options)
    assert density.evaluations <= 10**log_limit
    assert "cut short" in result.get_warning(density.centres)
    assert np.isfinite(result.log_density(result.draw_start(0, rng)[None]))
    if density.evaluations > 2000:
        assert len(result.modes.weights) >= 2


def test_a_deadline_that_is_not_reached_changes_no_result():
    density = CountingMixture([0.5, 0.5], [[-8, 0], [9, 3]], [1, 0.5])
    unlimited, limited = density.search(), density.search(deadline=Deadline(1e12))
    assert limited.is_complete
    np.testing.assert_array_equal(limited.modes.means, unlimited.modes.means)


def test_the_progress_bar_names_each_phase(pair, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TTY_INTERACTIVE", "1")
    sample_compiled(pair, progressbar=True)
    output = capsys.readouterr().err
    phases = ["Compiling", "Searching for modes", "Fitting the proposal", "Sampling"]
    assert sorted(phases, key=output.index) == phases


def test_hmc_adaptation_stops_at_its_work_budget():
    with pm.Model() as model:
        pm.Gamma("x", 0.1, 1, shape=10)
    target, rng = Target.from_model(model), np.random.default_rng(SEED)
    kernel = HamiltonianKernel(Unconstrained(Block(target, target.variables)))

    def count_leapfrog_steps(options):
        context = WarmupContext(target.origin[None], np.zeros(1, bool), [rng], True, ModeSearcher())
        return HmcAdaptation(kernel, None, options=options).init(context).leapfrog_count

    limited = count_leapfrog_steps(HmcOptions(max_leapfrog_count=300))
    assert 300 < limited < count_leapfrog_steps(HmcOptions()) / 2


def test_a_marginal_whose_search_exceeds_its_budget_falls_back(monkeypatch):
    def search_with_small_budget(problem, *arguments):
        limits = {"max_seconds": 0, "max_runs": 0} if problem.relative_cost > 1 else {}
        return find_modes(problem, *arguments, options=SearchOptions(**limits))

    monkeypatch.setattr("custom_steps.search.searcher.find_modes", search_with_small_budget)
    with pm.Model() as model:
        effect = pm.Normal("effect", pm.Normal("mean"), shape=70)
        pm.Normal("y", effect, observed=np.zeros(70))
    idata = sample_compiled(model, draws=1000)
    assert get_routes(idata) == ["hmc"]
    assert "exceeded its budget" in idata.sample_stats.attrs["plan"]
    assert_distribution(idata.posterior["mean"], st.norm(0, 1 / 6))
