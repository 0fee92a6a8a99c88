from functools import cache

import numpy as np
import pytest

from tests import evidence_problems
from tests.custom_steps.support import SEED


@pytest.fixture
def rng():
    return np.random.default_rng(SEED + 19)


@pytest.fixture(scope="session")
def get_problem():
    """Build each problem once, so that its model is compiled once."""
    return cache(lambda name, *arguments: getattr(evidence_problems, f"make_{name}")(*arguments))
