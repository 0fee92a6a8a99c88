"""Logistic regression on a matrix of predictors, and its simulator."""

from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from numpy.typing import ArrayLike
from scipy import special

from ppl_models import checks


def logistic(
    X: ArrayLike, y: ArrayLike, prior_mean: ArrayLike = 0.0, prior_sd: ArrayLike = 10.0
) -> pm.Model:
    """Build the model ``y ~ Bernoulli(sigmoid(X @ beta))``, with normal priors on ``beta``.

    Parameters
    ----------
    X
        Predictors, rows by columns, used as given: no intercept is added and nothing is scaled.
        A vector is one predictor. The columns of a DataFrame name the coefficients.
    y
        One outcome, 0 or 1, for each row.
    prior_mean, prior_sd
        One number for all coefficients, or one for each.
    """
    matrix, outcomes, mean, sd = check_regression(X, y, prior_mean, prior_sd)
    names = pd.Index(X.columns.map(str) if isinstance(X, pd.DataFrame) else range(len(mean)))
    if names.has_duplicates:
        raise ValueError(f"X has more than one column named {names[names.duplicated()][0]!r}")
    with pm.Model(coords={"coefficient": names}, model=None) as model:
        observe(pm.Data("X", matrix) @ pm.Normal("beta", mean, sd, dims="coefficient"), outcomes)
    return model


def simulate_logistic(
    X: ArrayLike, beta: ArrayLike, random_seed: int | np.random.Generator | None = None
) -> np.ndarray:
    """Draw one outcome, 0 or 1, for each row of `X` under the coefficients `beta`."""
    matrix = _check_predictors(X)
    probability = special.expit(matrix @ checks.broadcast_to_columns("beta", beta, matrix.shape[1]))
    return np.random.default_rng(random_seed).binomial(1, probability)


def observe(logit: Any, y: np.ndarray, trials: np.ndarray | None = None) -> None:
    """Add the logistic likelihood to the model in context, with data that `pm.set_data` can set."""
    shared = {"logit_p": logit, "observed": pm.Data("outcome", y), "shape": logit.shape}
    if trials is None or (trials == 1).all():
        pm.Bernoulli("y", **shared)
    else:
        pm.Binomial("y", n=pm.Data("trials", trials), **shared)


def check_regression(
    X: ArrayLike, y: ArrayLike, prior_mean: ArrayLike, prior_sd: ArrayLike
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the arguments of `logistic` as arrays of matching shapes."""
    matrix, outcomes = _check_predictors(X), checks.check_binary("y", y)
    rows, columns = matrix.shape
    if len(outcomes) != rows:
        raise ValueError(f"Mismatched shapes: X has {rows} rows, but y has {len(outcomes)}")
    mean = checks.broadcast_to_columns("prior_mean", prior_mean, columns)
    sd = checks.broadcast_to_columns(
        "prior_sd", checks.check_positive("prior_sd", prior_sd), columns
    )
    return matrix, outcomes, mean, sd


def _check_predictors(X: ArrayLike) -> np.ndarray:
    matrix = checks.check_finite("X", X)
    if matrix.ndim not in (1, 2) or not matrix.size:
        raise ValueError(f"X must have rows and columns, but has shape {matrix.shape}")
    return np.ascontiguousarray(matrix.reshape(len(matrix), -1))
