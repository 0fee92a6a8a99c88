"""What a slow run does: refit its proposal, or return to warmup with HMC and compare the two."""

import warnings

import numpy as np
import pymc as pm
import pytest
import scipy.stats as st

import custom_steps as cs
from benchmarks.modes import flatten_draws, padded_needle
from custom_steps.adaptation.importance_fit import ImportanceFit
from custom_steps.approximations.t_mixture import TMixture
from custom_steps.approximations.transport_mixture import TransportMixture
from custom_steps.driver import fallback
from custom_steps.driver.run import Run
from custom_steps.kernels.hamiltonian import HamiltonianKernel
from tests.custom_steps.support import assert_distribution, get_routes, sample_compiled

FIRST_ROUND_DRAWS = 1000


@pytest.fixture(scope="module")
def model():
    with pm.Model() as model:
        pm.Normal("x", shape=2)
    return model


def patch_hmc_round(monkeypatch, replacement):
    """Report heavy weights for the fitted route, and call `replacement` for HMC's rounds."""
    extend = Run.extend

    def extend_run(run, *arguments, **options):
        if run.get_hmc_kernels():
            return replacement(run, lambda: extend(run, *arguments, **options))
        return extend(run, *arguments, **options)

    def check_weights(run):
        return None if run.get_hmc_kernels() else "heavy"

    monkeypatch.setattr(Run, "extend", extend_run)
    monkeypatch.setattr(fallback, "check_importance_weights", check_weights)
    monkeypatch.setattr("custom_steps.driver.completion.check_importance_weights", check_weights)


def test_heavy_weights_lead_to_hmc_even_with_a_surplus_of_ess(model, monkeypatch):
    patch_hmc_round(monkeypatch, lambda _, extend: extend())
    idata = sample_compiled(model, draws=None, target_ess=100)
    assert get_routes(idata) == ["hmc"]
    assert get_routes(sample_compiled(model, draws=None, warm_start=idata)) == ["hmc"]


def test_an_interrupt_before_the_first_draw_of_hmc_returns_the_first_route(model, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    patch_hmc_round(monkeypatch, interrupt)
    with pytest.warns(cs.InterruptWarning):
        idata = sample_compiled(model, draws=None)
    assert (get_routes(idata), idata.posterior.sizes["draw"]) == (["fitted"], FIRST_ROUND_DRAWS)


def test_a_timeout_in_the_first_round_of_hmc_returns_the_first_route(model, monkeypatch):
    def expire(run, extend):
        monkeypatch.setattr(Run, "elapsed_fraction", 1.0)
        extend()
        run.draw_counts = [1] * len(run.chains)
        run.truncate_chains()

    patch_hmc_round(monkeypatch, expire)
    idata = sample_compiled(model, draws=None, max_seconds=1000)
    assert (get_routes(idata), idata.posterior.sizes["draw"]) == (["fitted"], FIRST_ROUND_DRAWS)


def test_a_slower_hmc_is_rejected_late_in_max_seconds(model, monkeypatch):
    def mix_slowly(run, extend):
        monkeypatch.setattr(Run, "elapsed_fraction", 0.45)
        extend()
        run.points[:] = np.sort(run.points, axis=1)

    patch_hmc_round(monkeypatch, mix_slowly)
    monkeypatch.setattr(HamiltonianKernel, "estimate_cost", lambda *_: 10.0)
    idata = sample_compiled(model, draws=None, max_seconds=1000)
    assert get_routes(idata) == ["fitted"]


def test_a_run_that_mixes_far_worse_than_its_trial_moves_to_hmc(monkeypatch):
    with pm.Model() as model:
        pm.StudentT("x", nu=30, shape=11)
    extend = Run.extend

    def stick_unless_hmc(run, *arguments, **options):
        extend(run, *arguments, **options)
        if not run.get_hmc_kernels():
            run.points[:] = run.points[:, np.arange(run.points.shape[1]) // 20 * 20]

    monkeypatch.setattr(Run, "extend", stick_unless_hmc)
    idata = sample_compiled(model, cs.Auto(exclude="group-effects"), draws=None)
    assert get_routes(idata) == ["hmc"]
    assert "draws for each effective one" in idata.sample_stats.attrs["plan"]


def test_a_proposal_that_is_too_narrow_is_refitted_to_the_draws(model, monkeypatch):
    def narrow_proposal(adaptation, parameters):
        proposal = TransportMixture(TMixture.from_normals([1], [[2, 2]], [0.2 * np.eye(2)]))
        return parameters._replace(proposal=proposal)

    monkeypatch.setattr(ImportanceFit, "finalize", narrow_proposal)
    options = {"model": model, "proposal": cs.Auto("fitted"), "quiet": True}
    idata = sample_compiled(model, options["proposal"], draws=None)
    assert idata.posterior.sizes["draw"] <= 4 * FIRST_ROUND_DRAWS
    assert_distribution(idata.posterior["x"][..., 0], st.norm())
    resumed = cs.resume(idata, 2000, **options)
    assert_distribution(resumed.posterior["x"][:, -2000:, 1], st.norm())
    assert resumed.sample_stats["accepted"][:, -2000:].mean() > 0.4


@pytest.mark.slow
def test_a_restart_does_not_silently_lose_a_mode_in_which_chains_were_stuck():
    with pm.Model() as model:
        truth = padded_needle(1e-3, grouped=True)
    with warnings.catch_warnings(record=True, action="always") as caught:
        idata = sample_compiled(model, draws=None, max_draws=8000)
    has_warned = any(warning.category is cs.ConvergenceWarning for warning in caught)
    assert has_warned or truth.is_matched_by(flatten_draws(idata.posterior))
