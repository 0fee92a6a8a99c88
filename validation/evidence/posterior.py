"""The estimators' input: posterior draws, cross-fitted proposals and importance weights."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy.special import chdtri

from custom_steps.toolkit import (
    NormalMixture,
    Target,
    compute_ess_and_rhat,
    fit_normals,
    label_modes,
)

from .integrands.integrand import Integrand
from .progress import map_rows

FOLD_COUNT = 3
MIN_DRAWS_PER_COORDINATE = 6
LOG_WEIGHT_SD = 0.02
"""The sd that inflating a proposal adds to the log weights. With a near-exact proposal, rare tail
draws or rounding would dominate the error, and the standard error would be too small."""
MIN_THINNED_DRAWS = 600
THINNED_DRAWS_PER_COEFFICIENT = 4 * FOLD_COUNT
"""Enough for each fold to fit a quadratic to a nearly quadratic log density."""


class Posterior:
    """Draws of an integrand, with their importance weights under cross-fitted proposals.

    A proposal is a normal mixture with one component per separated mode. Every chain is split into
    three folds, and each fold uses the proposal fitted to the previous one, cyclically, so that no
    draw is weighted by a proposal fitted to itself. Two folds would have correlated errors.

    Parameters
    ----------
    has_large_data
        Whether the density reads many observations. If it is then nearly normal, the draws are
        thinned to a few hundred, which give the same standard error.

    Attributes
    ----------
    draws : ndarray of shape (chains, draws, size)
    log_density : ndarray of shape (chains, draws)
        The unnormalised log density at the draws.
    log_weights : ndarray of shape (chains, draws)
        The log ratio of that density to the proposal's.
    fits : list of NormalMixture
        The proposal of each fold.
    ess, rhat : ndarray of shape (size + 1,)
        Bulk ESS and R-hat of each coordinate and, last, of the log density, from all the draws.
    log_likelihood : callable or None
        Returns the model's log likelihood at each of its draws, if it has a prior.
    names : list of str
        The name of each coordinate's variable.
    nan_count : int
        The number of NaN densities that ``evaluate_log_density`` has treated as zero.
    rng : numpy.random.Generator
    """

    def __init__(
        self,
        target: Target,
        integrand: Integrand,
        rng: np.random.Generator,
        has_large_data: bool = False,
    ) -> None:
        self.rng = rng
        self.nan_count = 0
        self.log_likelihood: Callable[[], np.ndarray] | None = None
        self.names = integrand.get_names(target)
        self._log_density, points = integrand.log_density, integrand.draws
        chain_count, draw_count, size = points.shape
        if chain_count * draw_count < MIN_DRAWS_PER_COORDINATE * size:
            raise ValueError(
                f"Too few draws for an evidence: {chain_count} chain(s) of {draw_count}. This "
                f"model needs at least {MIN_DRAWS_PER_COORDINATE * size} in all."
            )

        # A circular variable is integrated over the period that is centred on its draws.
        self._circular_columns = np.flatnonzero(
            (target.period * ~target.discrete)[integrand.columns]
        )
        self._period = target.period[integrand.columns[self._circular_columns]]
        self._lower = target.lower[integrand.columns[self._circular_columns]]
        phase = np.exp(2j * np.pi * points[..., self._circular_columns] / self._period).mean(
            axis=(0, 1)
        )
        self._window_start = (np.angle(phase) / (2 * np.pi) - 0.5) * self._period
        points = self._wrap_angles(points, self._window_start)

        log_density = self._fit_to_thinned_draws(points) if has_large_data else None
        if log_density is None:
            self._fit_proposals(points, LOG_WEIGHT_SD)
            log_density = self.log_density
        self.ess, _, self.rhat = compute_ess_and_rhat(np.dstack([points, log_density]), tail=False)

    def _fit_proposals(self, points: np.ndarray, log_weight_sd: float) -> None:
        self.draws = points
        draw_count, size = points.shape[1:]
        self.log_density = self._evaluate(points)
        if nonfinite_count := np.count_nonzero(~np.isfinite(self.log_density)):
            raise ValueError(
                f"The draws do not belong to this model: its log density is not finite at "
                f"{nonfinite_count:,} of them."
            )
        labels = label_modes(points.reshape(-1, size), self.log_density.ravel())
        labels, sd = labels.reshape(-1, draw_count), points.std(axis=(0, 1))
        edges = np.linspace(0, draw_count, FOLD_COUNT + 1).astype(int)
        self._folds = [np.s_[:, edges[k] : edges[k + 1]] for k in range(FOLD_COUNT)]
        self.fits = [
            fit_normals(
                points[training_fold].reshape(-1, size),
                self.log_density[training_fold].ravel(),
                labels[training_fold].ravel(),
                sd,
                widening=1 + log_weight_sd / np.sqrt(2 * size),
            )
            for training_fold in (self._folds[-1], *self._folds[:-1])
        ]
        self.log_weights = self.log_density - self.evaluate_log_proposal(points)

    def _fit_to_thinned_draws(self, points: np.ndarray) -> np.ndarray | None:
        """Fit to thinned draws; return the fit's log density at `points`, or None if inexact."""
        chain_count, draw_count, size = points.shape
        required_count = max(
            MIN_THINNED_DRAWS, THINNED_DRAWS_PER_COEFFICIENT * (size + 1) * (size + 2) // 2
        )
        stride = draw_count // max(-(-required_count // chain_count), 4 * FOLD_COUNT)
        if stride < 2:
            return None
        # The error is the sd of the log weights over the root of their number.
        self._fit_proposals(points[:, ::stride], LOG_WEIGHT_SD / np.sqrt(stride))
        fit, rows = self.fits[0], points.reshape(-1, size)
        # A discarded draw may lie in a separate mode.
        is_outlier = fit.get_squared_distances(rows).min(axis=0) > chdtri(size, 1e-3 / len(rows))
        if self.log_weights.std() > LOG_WEIGHT_SD or is_outlier.any():
            return None
        return fit.log_density(rows).reshape(chain_count, draw_count)

    def map_folds(
        self, function: Callable[[NormalMixture, np.ndarray], np.ndarray], points: np.ndarray
    ) -> np.ndarray:
        """Apply `function(proposal, rows)` to each fold of `points`, shaped like ``draws``."""
        parts = []
        for fold, fit in zip(self._folds, self.fits, strict=True):
            part = function(fit, points[fold].reshape(-1, points.shape[-1]))
            parts.append(part.reshape(len(points), -1, *part.shape[1:]))
        return np.concatenate(parts, axis=1)

    def evaluate_log_proposal(self, points: np.ndarray) -> np.ndarray:
        """Evaluate the proposal's log density at points shaped like ``draws``."""
        return self.map_folds(lambda fit, rows: fit.log_density(rows), points)

    def evaluate_log_density(self, points: np.ndarray) -> np.ndarray:
        """Evaluate the log density at points shaped like ``draws``; -inf outside the support."""
        angles = points[..., self._circular_columns] - self._window_start
        inside = ((angles >= 0) & (angles < self._period)).all(axis=-1)
        result = np.where(inside, self._evaluate(points), -np.inf)
        if np.isposinf(result).any():
            raise ValueError("The model's log density is +inf at a point near the draws.")
        undefined = np.isnan(result)
        self.nan_count += int(undefined.sum())
        result[undefined] = -np.inf
        return result

    def evaluate_log_weights(self, points: np.ndarray) -> np.ndarray:
        """Return the log importance weights at `points`, shaped like ``draws``."""
        return self.evaluate_log_density(points) - self.evaluate_log_proposal(points)

    @cached_property
    def proposals(self) -> np.ndarray:
        """Independent draws from the proposals, shaped like ``draws``."""
        return self.map_folds(lambda fit, rows: fit.draw(self.rng, len(rows)), self.draws)

    @cached_property
    def proposal_log_weights(self) -> np.ndarray:
        """The log importance weights of ``proposals``."""
        return self.evaluate_log_weights(self.proposals)

    def _evaluate(self, points: np.ndarray) -> np.ndarray:
        """Evaluate the integrand's log density, once for each run of repeated draws."""
        rows = self._flatten(points)
        is_new = np.append(True, (rows[1:] != rows[:-1]).any(axis=1))
        values = map_rows(self._log_density, rows[is_new], "Evaluating the density")
        return values[np.cumsum(is_new) - 1].reshape(points.shape[:-1])

    def _flatten(self, points: np.ndarray) -> np.ndarray:
        """Return `points` as rows, with angles in the integrand's own period."""
        rows = points.reshape(-1, points.shape[-1])
        return self._wrap_angles(rows, self._lower)

    def _wrap_angles(self, points: np.ndarray, start: np.ndarray) -> np.ndarray:
        if len(self._circular_columns):
            points = points.copy()
            offsets = points[..., self._circular_columns] - start
            points[..., self._circular_columns] = offsets % self._period + start
        return points
