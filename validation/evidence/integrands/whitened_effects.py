"""Whitening of group effects, which nearly decorrelates them from the shared parameters."""

from dataclasses import replace

import numpy as np

from custom_steps.toolkit import GroupConditional, GroupFit

from .fit_regression import MAX_INTERACTING_PARAMETERS, build_clipped_design, fit_at_median
from .integrand import Integrand, select_evenly

_MIN_EFFECTS = 12
"""The normal proposal fits fewer effects equally well without whitening."""
_NODES_PER_TERM, _MIN_NODES = 3, 100
_BATCH_ELEMENTS = 2**20


def whiten_effects(
    integrand: Integrand, conditional: GroupConditional, points: np.ndarray
) -> Integrand:
    """Whiten the effects that remain in `integrand`.

    Their Laplace approximation is a quadratic in the shared parameters, fitted by least squares at
    interpolation nodes among `points`. This is a change of variables, so a poor fit increases the
    standard error but adds no bias.

    References
    ----------
    Kleppe (2019), Dynamically rescaled Hamiltonian Monte Carlo for Bayesian hierarchical models.
    """
    layout, shared = (
        conditional.layout,
        np.searchsorted(integrand.columns, conditional.shared_columns),
    )
    # The remaining effects are the coarser ones, whose whitening does not read the finer.
    is_remaining = np.isin(layout.pattern.columns, integrand.columns)
    if is_remaining.sum() < _MIN_EFFECTS:
        return integrand
    effect_columns = np.searchsorted(integrand.columns, layout.pattern.columns[is_remaining])
    count = len(shared)
    term_count = count + (count if count > MAX_INTERACTING_PARAMETERS else count * (count + 1) // 2)
    nodes = select_evenly(points, max(_NODES_PER_TERM * term_count, _MIN_NODES))
    shared_values = nodes[:, conditional.shared_columns]
    design = build_clipped_design(shared_values, quadratic=True)
    fits = conditional.fit(nodes, fit_at_median(conditional, nodes)).fits
    if not np.isfinite(fits).all():
        return integrand
    coefficients = np.linalg.lstsq(design(shared_values), fits)[0]

    def convert_rows(rows: np.ndarray, whiten: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the converted `rows`, and the log Jacobian of effects by whitened variables."""
        rows, log_jacobians = rows.copy(), []
        for part in np.array_split(rows, 1 + len(rows) * fits.shape[1] // _BATCH_ELEMENTS):
            full_points = np.zeros((len(part), points.shape[-1]))
            full_points[:, integrand.columns] = part
            fit = GroupFit(layout, full_points, design(part[:, shared]) @ coefficients)
            if whiten:
                values = fit.whiten(full_points)
            else:
                values = fit.unwhiten(full_points[:, fit.columns])[:, fit.columns]
            part[:, effect_columns] = values[:, is_remaining]
            log_jacobians.append(fit.log_scales[:, is_remaining].sum(axis=1))
        return rows, np.concatenate(log_jacobians)

    def log_density(rows: np.ndarray) -> np.ndarray:
        rows, log_jacobians = convert_rows(rows, whiten=False)
        return integrand.log_density(rows) + log_jacobians

    shape = integrand.draws.shape
    draws, _ = convert_rows(integrand.draws.reshape(-1, shape[-1]), whiten=True)
    return replace(integrand, draws=draws.reshape(shape), log_density=log_density)
