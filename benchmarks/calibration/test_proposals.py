"""Every proposal that ships goes through `check_sampler`."""

from functools import partial

import pytest

import custom_steps as cs
from tests.custom_steps.support import SEED
from tests.validation.samplers.cases import MODELS, PROPOSALS, make_step_factory, multiply
from validation import check_sampler
from validation.samplers.problems import PROBLEMS

check = partial(check_sampler, replicates=1000, random_seed=SEED, progressbar=False)


@pytest.mark.parametrize("name", PROPOSALS)
def test_the_proposal_leaves_the_posterior_invariant(name):
    proposal, (where, *_) = PROPOSALS[name]
    # Discrete variables are updated in turn, which is not reversible.
    model, reversible = (where, True) if where in PROBLEMS else (MODELS[where](), False)
    result = check(make_step_factory(proposal), model, reversible=reversible)
    result.raise_if_failed()
    assert "no tuning" not in result.reason


def test_the_control_fails():
    result = check(make_step_factory(cs.Proposer(multiply, symmetric=True)), "positive")
    assert (result.verdict, result.direction) == ("fail", "too low")


def test_every_proposal_class_is_covered():
    shipped = {kind for kind in map(partial(getattr, cs), cs.__all__) if isinstance(kind, type)}
    proposals = {kind for kind in shipped if issubclass(kind, cs.Proposal)} - {cs.Proposal}
    proposals -= {cs.Surrogate}  # It needs a simulator, and is checked in test_surrogates.py.
    assert proposals <= {type(proposal) for proposal, _ in PROPOSALS.values()}
