"""Helpers of the samplers' tests: the two drivers, and assertions with Monte Carlo tolerances."""

import os

import arviz as az
import numpy as np
import pymc as pm

import custom_steps as cs

# Set HASTINGS_SEED to see that no test depends on its seed.
SEED = int(os.environ.get("HASTINGS_SEED", "1"))
LEVELS = (0.01, 0.1, 0.5, 0.9, 0.99)
# The suite makes about a thousand comparisons; 4.5 standard errors keeps false alarms under 1%.
Z_LIMIT = 4.5


def sample_compiled(model, proposal=None, draws=5000, **options):
    options = {"random_seed": SEED, "cores": 1, "progressbar": False} | options
    return cs.sample(draws, model=model, proposal=proposal, **options)


def sample_with_step(model, proposal=None, draws=3000, step=None, **options):
    options = {"random_seed": SEED, "cores": 1, "chains": 2} | options
    step = step or cs.MetropolisHastings(proposal=proposal, model=model)
    return pm.sample(
        draws, step=step, model=model, quiet=True, compute_convergence_checks=False, **options
    )


def get_routes(idata):
    """Return the routes that the stored plan marks as chosen."""
    rows = (line.split() for line in idata.sample_stats.attrs["plan"].splitlines())
    return [route for route, status, *_ in rows if status == "chosen"]


def get_z_score(values, expected, sd=None):
    """Return the distance of the mean of `values` from `expected`, in standard errors."""
    values = np.asarray(values, float)
    ess = float(az.ess(values, method="mean"))
    assert ess > 100, "the ESS is too low for the test to have power"
    return abs(values.mean() - expected) / ((sd or values.std()) / np.sqrt(ess))


def assert_mean(values, expected):
    assert get_z_score(values, expected) < Z_LIMIT


def get_max_z_score(values, exact, levels=LEVELS):
    """Return the largest z-score of the fractions of `values` below the quantiles of `exact`."""
    errors = []
    for quantile in exact.ppf(levels):
        if 0 < (level := exact.cdf(quantile)) < 1:
            errors.append(get_z_score(values <= quantile, level, np.sqrt(level * (1 - level))))
    return max(errors)


def assert_distribution(values, exact, levels=LEVELS):
    assert get_max_z_score(np.asarray(values), exact, levels) < Z_LIMIT


class GridDistribution:
    """A distribution by quadrature, from its unnormalised log density on an even grid."""

    def __init__(self, grid, log_density):
        masses = np.exp(log_density - log_density.max())
        self._grid, self._levels = grid, (np.cumsum(masses) - masses / 2) / masses.sum()

    def cdf(self, value):
        return np.interp(value, self._grid, self._levels)

    def ppf(self, levels):
        return np.interp(levels, self._levels, self._grid)
