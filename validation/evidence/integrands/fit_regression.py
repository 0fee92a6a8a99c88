"""Predicting the group conditional's fit from the shared parameters, by regression on draws."""

from collections.abc import Callable

import numpy as np

from custom_steps.toolkit import GroupConditional, create_initial_fit

MAX_INTERACTING_PARAMETERS = 16
"""With more shared parameters, pairwise interaction terms need too many interpolation nodes."""


def build_clipped_design(
    reference: np.ndarray, quadratic: bool
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function for a polynomial design matrix, with inputs clipped near `reference`."""
    count = reference.shape[1] * quadratic
    i, j = np.diag_indices(count) if count > MAX_INTERACTING_PARAMETERS else np.triu_indices(count)
    centre, sd = (
        reference.mean(axis=0),
        np.where(np.ptp(reference, axis=0) > 0, reference.std(axis=0), 1),
    )
    minima, maxima = reference.min(axis=0) - sd, reference.max(axis=0) + sd

    def evaluate_design(values: np.ndarray) -> np.ndarray:
        scaled = (values.clip(minima, maxima) - centre) / sd
        return np.column_stack([np.ones(len(scaled)), scaled, scaled[:, i] * scaled[:, j]])

    return evaluate_design


def fit_at_median(conditional: GroupConditional, points: np.ndarray) -> np.ndarray:
    """Return the Laplace approximation at the median of `points`, which initialises the others."""
    # The lower median of a discrete coordinate is one of its values.
    median, layout = np.quantile(points, 0.5, axis=0, method="lower"), conditional.layout
    scales = points[:, layout.pattern.columns].std(axis=0).clip(1e-8)
    return conditional.refine(median[None], create_initial_fit(layout, median, scales))[0][0]
