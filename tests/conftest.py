import gc

import matplotlib
import pytensor
import pytest
from hypothesis import settings

gc.set_threshold(100_000)  # Graphs and compiler state make the default collections slow.
matplotlib.use("Agg")
pytensor.config.cxx = ""  # The references evaluate too few points to repay a C compiler.
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")


@pytest.fixture(params=["coupled-effects", "group-effects"])
def crossed_route(request):
    """Each of the two routes for crossed factors."""
    return request.param
