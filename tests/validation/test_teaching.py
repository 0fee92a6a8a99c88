import re

import numpy as np
import pytest

import ppl_models
from tests.custom_steps.support import SEED
from validation.teaching import plot_step_sizes


def test_each_column_shows_its_own_chain_from_the_start():
    figure = plot_step_sizes(ppl_models.standard_normal(), 0.5, 5, draws=20_000, random_seed=SEED)
    for sd, above, below in zip((0.5, 5), figure.axes[:2], figure.axes[2:], strict=True):
        trace = below.lines[0].get_ydata()
        rate = float(re.search(r"accepts (\S+)%", above.get_title())[1]) / 100
        assert trace[0] == -3
        # The title rounds to a thousandth, and a rate can fall exactly half way.
        assert round(abs(rate - np.mean(np.diff(trace) != 0)), 9) <= 5e-4
        # The exact rate on a normal target; four errors of 5,000 effective draws.
        assert rate == pytest.approx(2 / np.pi * np.arctan(2 / sd), abs=4 * 0.5 / np.sqrt(5000))
