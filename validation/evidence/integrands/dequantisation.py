"""Uniform dequantisation of integers that cannot be summed out, such as a population size."""

from dataclasses import replace

import numpy as np

from custom_steps.toolkit import Target

from .integrand import Integrand


def dequantise(integrand: Integrand, target: Target, rng: np.random.Generator) -> Integrand:
    """Add Uniform(-1/2, 1/2) noise to the integer coordinates, which turns sums into integrals.

    References
    ----------
    Theis, van den Oord and Bethge (2016), A note on the evaluation of generative models.
    """
    integer_columns = np.flatnonzero(target.discrete[integrand.columns])
    lower, period = (
        array[integrand.columns[integer_columns]] for array in (target.lower, target.period)
    )
    minima, maxima = np.where(period > 0, [lower, lower + period - 1], [[-np.inf], [np.inf]])

    # The noise would hide a constant chain.
    if not np.ptp(integrand.draws[..., integer_columns], axis=(0, 1)).any():
        name = integrand.get_names(target)[integer_columns[0]]
        raise ValueError(
            f"Too few distinct draws for an evidence: {name!r} never "
            "moved. Sample again with a better proposal."
        )

    def log_density(rows: np.ndarray) -> np.ndarray:
        rows, values = rows.copy(), np.rint(rows[:, integer_columns])
        rows[:, integer_columns] = values.clip(minima, maxima)
        inside = (rows[:, integer_columns] == values).all(axis=1)
        return np.where(inside, integrand.log_density(rows), -np.inf)

    draws = integrand.draws.copy()
    draws[..., integer_columns] += rng.uniform(-0.5, 0.5, draws[..., integer_columns].shape)
    return replace(integrand, draws=draws, log_density=log_density)
