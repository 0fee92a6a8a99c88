"""The kernels for discrete variables go through `check_sampler`."""

import pytest

import custom_steps as cs
from tests.custom_steps.support import SEED
from tests.custom_steps.test_discrete import abundance, labels, selection, totals  # noqa: F401
from validation import check_sampler


@pytest.mark.parametrize("name", ["labels", "abundance", "selection", "totals"])
def test_default_kernels_pass_check_sampler(name, request):
    check_sampler(
        lambda model: cs.MetropolisHastings(),
        request.getfixturevalue(name),
        replicates=500,
        random_seed=SEED,
        progressbar=False,
    ).raise_if_failed()
