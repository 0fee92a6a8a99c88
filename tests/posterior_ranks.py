"""Compare a sampler's draws with the parameters that generated the data.

Those parameters are an exact posterior draw, so their ranks among correct draws are uniform
(simulation-based calibration; Talts et al., 2018). A rank cannot resolve a probability below
1 / ESS, so the test of a single run extrapolates the tail beyond the draws.
"""

from typing import NamedTuple

import arviz as az
import numpy as np
import scipy.stats as st

VARIABLE_LEVEL = 3e-4
"""False-alarm level for one variable or log density, divided among its elements (Bonferroni)."""
TAIL_MASS = 0.05
TAIL_SHAPE_RANGE = (0.1, 0.5)
"""Bounds on the generalised Pareto shape. The lower one is heavier than an exponential tail."""
DENSITY_DRAW_COUNT = 600


class RankResult(NamedTuple):
    outliers: list[str]
    """A description of each variable whose generating value the draws exclude."""
    ranks: dict[str, float]
    """Normalised ranks, each uniform on (0, 1) and independent between runs."""


def compute_tail_probability(draws, value):
    """Return a conservative two-sided p-value of `value`, for `draws` of shape (chain, draw).

    It is 1 inside the range of the draws. Outside, a generalised Pareto tail is fitted by the
    method of moments (Hosking and Wallis, 1987), with its scale inflated for the ESS.
    """
    if draws.min() <= value <= draws.max():
        return 1.0
    is_discrete = draws.dtype.kind != "f"
    draws, value = draws.astype(float), float(value)
    if value < draws.min():
        draws, value = -draws, -value
    ess = min(float(az.ess(draws)), draws.size) if np.ptp(draws) else draws.size
    threshold = np.quantile(draws, 1 - TAIL_MASS)
    excess = draws[draws >= threshold] - threshold
    mean_excess = max(excess.mean(), 1.0 if is_discrete else 1e-9 * (1 + abs(threshold)))
    shape = np.clip((1 - mean_excess**2 / max(excess.var(), 1e-300)) / 2, *TAIL_SHAPE_RANGE)
    scale = mean_excess * (1 + 1 / np.sqrt(TAIL_MASS * ess))
    probability = 2 * TAIL_MASS * st.genpareto.sf(value - threshold, shape, scale=scale)
    if is_discrete:  # A value of mass p is generated and never drawn with chance p exp(-p ESS).
        probability = min(probability, 1 / (np.e * ess))
    return float(probability)


def find_outliers(draws, true_values):
    """Describe each variable of `true_values` that its `draws`, (chain, draw, ...), exclude."""
    outliers = []
    for name, value in true_values.items():
        values, columns = np.ravel(value), draws[name].reshape(*draws[name].shape[:2], -1)
        tested_values, tested_columns = values, columns
        if columns.dtype.kind == "f" and min(columns.min(), values.min()) > 0:
            tested_values, tested_columns = np.log(values), np.log(columns)
        probabilities = [
            compute_tail_probability(tested_columns[..., index], tested_values[index])
            for index in range(values.size)
        ]
        index = int(np.argmin(probabilities))
        if probabilities[index] < VARIABLE_LEVEL / values.size:
            label, column = f"{name}[{index}]" if np.ndim(value) else name, columns[..., index]
            outliers.append(
                f"{label} = {values[index]:.4g}, draws {column.min():.4g} to {column.max():.4g}"
            )
    return outliers


def compute_rank(draws, value, rng):
    """Return the rank of `value` among `draws`, scaled to (0, 1), with ties broken at random."""
    return float(
        ((draws < value).sum() + rng.random() * (1 + (draws == value).sum())) / (draws.size + 1)
    )


def rank_parameters(generated, true_values, posterior, rng):
    """Compare the `true_values` of a `GeneratedModel` with a sampler's `posterior` group."""
    draws = {name: posterior[name].to_numpy() for name in true_values}
    chain_count, draw_count = posterior.sizes["chain"], posterior.sizes["draw"]
    indices = range(0, draw_count, max(1, chain_count * draw_count // DENSITY_DRAW_COUNT))
    densities = np.array(
        [
            [
                generated.compute_log_densities({name: draws[name][chain, index] for name in draws})
                for index in indices
            ]
            for chain in range(chain_count)
        ]
    )
    if not np.isfinite(densities).all():
        return RankResult(["some draws have a non-finite log density"], {})
    density_names = "log density", "log likelihood"
    true_densities = dict(
        zip(density_names, generated.compute_log_densities(true_values), strict=True)
    )
    density_draws = dict(zip(density_names, np.moveaxis(densities, -1, 0), strict=True))
    ranks = {
        name: compute_rank(density_draws[name], true_densities[name], rng) for name in density_names
    }
    name = rng.choice(list(draws))
    element = tuple(rng.integers(length) for length in true_values[name].shape)
    ranks["random parameter"] = compute_rank(
        draws[name][:, :, *element], true_values[name][element], rng
    )
    return RankResult(find_outliers(density_draws | draws, true_densities | true_values), ranks)


def compute_uniformity_p_value(ranks):
    """Test the location and the spread of independent `ranks` (Kolmogorov-Smirnov, Bonferroni)."""
    samples = np.asarray(ranks), np.abs(2 * np.asarray(ranks) - 1)
    return min(1.0, 2 * min(float(st.kstest(sample, "uniform").pvalue) for sample in samples))
