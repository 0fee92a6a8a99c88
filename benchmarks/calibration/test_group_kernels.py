"""The kernels for multilevel models go through `check_sampler`."""

import numpy as np
import pymc as pm
import pytest

import custom_steps as cs
from custom_steps.kernels import eigendirections, groupwise
from custom_steps.runtime.acceptance import log_uniforms
from tests.custom_steps.support import SEED
from validation import check_sampler

ROOM, RATER = np.divmod(np.arange(72), 6)
QUIET = {"random_seed": SEED, "progressbar": False}


@pytest.fixture(scope="module")
def crossed():
    """Rooms within schools, crossed with raters, and so much data that these shift together."""
    with pm.Model() as model:
        schools = pm.Normal("schools", pm.Normal("mean"), 0.5, shape=6)
        rooms = pm.Normal("rooms", schools[np.arange(12) // 2], 0.5)
        raters = pm.LogNormal("sd", -0.5, 0.3) * pm.Normal("raters", shape=6)
        pm.Binomial("y", 4, logit_p=rooms[ROOM] + raters[RATER], observed=np.full(72, 2))
    return model


@pytest.mark.parametrize("route", ["coupled-effects", "group-effects"])
def test_the_kernels_leave_the_posterior_invariant(crossed, route):
    check_sampler(
        lambda model: cs.MetropolisHastings(proposal=cs.Auto(route)),
        crossed,
        replicates=300,
        **QUIET,
    ).raise_if_failed()


def test_always_accepting_control_fails(crossed, monkeypatch):
    for module in (eigendirections, groupwise):
        monkeypatch.setattr(
            module, "log_uniforms", lambda *arguments: log_uniforms(*arguments) - 1e9
        )
    result = check_sampler(
        lambda model: cs.MetropolisHastings(proposal=cs.Auto("group-effects")),
        crossed,
        replicates=300,
        **QUIET,
    )
    assert result.verdict == "fail"
