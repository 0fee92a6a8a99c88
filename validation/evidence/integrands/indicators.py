"""Whitening of coupled inclusion indicators and their coefficients.

Indicator j is 1 where its latent normal u_j is below the normal quantile of q_j, a logistic
regression on the earlier indicators. The coefficients are m + R z, by a Laplace approximation given
the indicators. The density p(indicators, coefficients) |R| phi(u) / q(indicators) has the same
integral as p.

References
----------
Schäfer and Chopin (2013), Sequential Monte Carlo on large binary sampling spaces (q).
Green (2003), Trans-dimensional Markov chain Monte Carlo (whitening within each model).
"""

from collections.abc import Callable

import numpy as np
from scipy.special import expit, ndtr, ndtri

from ..progress import track_progress
from .integrand import Integrand, select_evenly

MAX_COEFFICIENTS = 60
"""Each model's Laplace approximation costs a multiple of this number squared in evaluations."""
_TRAINING_DIVISOR = 4
"""The first 1 / this of each chain fits q, and is then discarded to avoid bias."""
_RIDGE, _LOGISTIC_ITERATIONS = 2.0, 12
_MIN_PROBABILITY = 0.005
"""Keeps q positive for models that are absent from the draws."""
_MAX_NEWTON_ITERATIONS, _NEWTON_TOLERANCE = 12, 0.3
"""Newton's method stops after a step whose squared length, in sds, is under this."""
_DIFFERENCE_STEP = 0.1
_STEP_LENGTHS = np.array([0, 0.03, 0.1, 0.3, 0.6, 1, 1.5])
_MIN_CURVATURE = 0.1
"""Limits each approximation's sd to about three times that of the pooled draws."""
_FLIP_DRAW_COUNT, _RARE_FREQUENCY, _MIN_MISSED_MASS = 40, 0.05, 0.01
_BATCH_ELEMENTS = 2**21


def whiten_indicators(
    integrand: Integrand, is_indicator: np.ndarray, lower: np.ndarray, rng: np.random.Generator
) -> Integrand:
    """Whiten `integrand`, given the mask `is_indicator` and the indicators' `lower` values."""
    chain_count, draw_count, size = integrand.draws.shape
    training, remaining = (
        part.reshape(-1, size)
        for part in np.split(integrand.draws, [draw_count // _TRAINING_DIVISOR], axis=1)
    )

    def log_joint(states: np.ndarray, values: np.ndarray) -> np.ndarray:
        rows = np.empty((len(states), size))
        rows[:, is_indicator], rows[:, ~is_indicator] = states + lower, values
        return integrand.log_density(rows)

    coefficients = _fit_autoregression(training[:, is_indicator] > lower)
    fits = _LaplaceApproximations(log_joint, training[:, ~is_indicator])

    def evaluate_whitened(states: np.ndarray, whitened: np.ndarray) -> np.ndarray:
        means, roots = fits.get_moments(states)
        return log_joint(states, means + np.matvec(roots, whitened)) + np.linalg.slogdet(roots)[1]

    def log_density(rows: np.ndarray) -> np.ndarray:
        whitened = rows[:, is_indicator]
        states, log_probabilities = np.zeros(whitened.shape, bool), np.zeros(len(rows))
        for j, row_coefficients in enumerate(coefficients):
            probability = _compute_probability(row_coefficients[0] + states @ row_coefficients[1:])
            states[:, j] = ndtr(whitened[:, j]) < probability
            log_probabilities += np.log(np.where(states[:, j], probability, 1 - probability))
        log_normal = -(whitened**2 + np.log(2 * np.pi)).sum(axis=1) / 2
        return evaluate_whitened(states, rows[:, ~is_indicator]) + log_normal - log_probabilities

    states, draws = remaining[:, is_indicator] > lower, np.empty_like(remaining)
    probabilities, uniforms = (
        _compute_probability(coefficients[:, 0] + states @ coefficients[:, 1:].T),
        rng.random(states.shape),
    )
    draws[:, is_indicator] = ndtri(
        np.where(states, uniforms * probabilities, 1 - uniforms * (1 - probabilities))
    )
    means, roots = fits.get_moments(states)
    draws[:, ~is_indicator] = np.linalg.solve(
        roots, (remaining[:, ~is_indicator] - means)[..., None]
    )[..., 0]
    warnings = _check_rare_indicators(evaluate_whitened, states, draws[:, ~is_indicator])
    draws, correction = (
        draws.reshape(chain_count, -1, size),
        integrand.correction.with_warnings(*warnings),
    )
    return Integrand(draws, integrand.columns, log_density, correction)


def _check_rare_indicators(
    log_density: Callable[..., np.ndarray], states: np.ndarray, whitened: np.ndarray
) -> list[str]:
    """Return a warning if an indicator's rarer value is underrepresented in `states`.

    By detailed balance, the probability that Barker's rule (Barker 1965) flips an indicator from
    its common value is at most the probability of the rarer one.
    """
    frequencies = states.mean(axis=0)
    states, whitened = (
        select_evenly(states, _FLIP_DRAW_COUNT),
        select_evenly(whitened, _FLIP_DRAW_COUNT),
    )
    log_densities, minor_frequencies = (
        log_density(states, whitened),
        np.minimum(frequencies, 1 - frequencies),
    )
    for j in np.flatnonzero(minor_frequencies < _RARE_FREQUENCY):
        log_ratios = (
            log_density(states ^ (np.arange(len(frequencies)) == j), whitened) - log_densities
        )
        flip_probabilities = np.nan_to_num(expit(log_ratios)) * (
            states[:, j] == (frequencies[j] > 0.5)
        )
        if (
            flip_probabilities.mean()
            - 2 * flip_probabilities.std() / np.sqrt(len(flip_probabilities))
            > 3 * minor_frequencies[j] + _MIN_MISSED_MASS
        ):
            return [
                "the draws miss some models: an indicator's rarer value has a frequency of "
                f"{minor_frequencies[j]:.1%}, where at least {flip_probabilities.mean():.0%} is "
                "expected"
            ]
    return []


def _compute_probability(log_odds: np.ndarray) -> np.ndarray:
    return expit(log_odds).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)


def _fit_autoregression(states: np.ndarray) -> np.ndarray:
    """Fit a ridge logistic regression of each indicator on the earlier ones, intercept first."""
    count = states.shape[1]
    centres = states.mean(axis=0)
    design = np.column_stack([np.ones(len(states)), states - centres])
    coefficients = np.zeros((count, count + 1))
    for j in range(count):
        earlier, row_coefficients = design[:, : j + 1], coefficients[j, : j + 1]
        ridge = np.append(0.1, np.full(j, _RIDGE))
        for _ in range(_LOGISTIC_ITERATIONS):
            probability = expit(earlier @ row_coefficients)
            information = (earlier.T * probability * (1 - probability)) @ earlier + np.diag(ridge)
            row_coefficients += np.linalg.solve(
                information, (states[:, j] - probability) @ earlier - ridge * row_coefficients
            )
    coefficients[:, 0] -= coefficients[:, 1:] @ centres
    return coefficients


class _LaplaceApproximations:
    """A cached Laplace approximation per model. All share one start, so order has no effect.

    The sampler's batched Laplace fit takes one density for all rows. Here each row has its own.
    """

    def __init__(self, log_joint: Callable[..., np.ndarray], draws: np.ndarray) -> None:
        self._log_joint, self._centre = log_joint, np.median(draws, axis=0)
        self._scales = np.where(np.ptp(draws, axis=0) > 0, draws.std(axis=0), 1.0)
        self._cache: dict[bytes, tuple[np.ndarray, np.ndarray]] = {}
        size = draws.shape[1]
        self._pairs, unit = np.triu_indices(size, 1), np.eye(size)
        corners = unit[self._pairs[0]] + unit[self._pairs[1]]
        self._stencil = _DIFFERENCE_STEP * np.vstack([np.zeros((1, size)), unit, -unit, corners])

    def get_moments(self, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and a square root of the covariance for each row of `states`."""
        if not self._centre.size:
            return np.empty((len(states), 0)), np.empty((len(states), 0, 0))
        uncached = np.unique(
            states[[state.tobytes() not in self._cache for state in states]], axis=0
        )
        batch_size = 1 + _BATCH_ELEMENTS // self._stencil.size
        with track_progress("Fitting each model", len(uncached)) as advance:
            for batch in (
                uncached[start : start + batch_size]
                for start in range(0, len(uncached), batch_size)
            ):
                for state, mean, root in zip(batch, *self._fit(batch), strict=True):
                    self._cache[state.tobytes()] = mean, root
                advance(len(batch))
        means, roots = zip(*(self._cache[state.tobytes()] for state in states), strict=True)
        return np.array(means), np.array(roots)

    def _evaluate(self, states: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Evaluate each model in `states` at its own rows of scaled coefficients, `positions`."""
        values = self._centre + self._scales * positions.reshape(-1, positions.shape[-1])
        log_densities = self._log_joint(states.repeat(positions.shape[1], axis=0), values)
        return np.where(log_densities < np.inf, log_densities, -np.inf).reshape(positions.shape[:2])

    def _fit(self, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        size, (i, j) = len(self._centre), self._pairs
        means, roots = np.zeros((len(states), size)), np.tile(np.eye(size), (len(states), 1, 1))
        active = np.arange(len(states))
        for _ in range(_MAX_NEWTON_ITERATIONS):
            log_densities = self._evaluate(states[active], means[active, None] + self._stencil)
            finite = np.isfinite(log_densities).all(axis=1)
            active, differences = (
                active[finite],
                log_densities[finite, 1:] - log_densities[finite, :1],
            )
            if not len(active):
                break
            forward, backward, corners = np.split(differences, [size, 2 * size], axis=1)
            curvature = -(forward + backward)[:, None] * np.eye(size)
            curvature[:, j, i] = forward[:, i] + forward[:, j] - corners
            precisions, eigenvectors = np.linalg.eigh(curvature / _DIFFERENCE_STEP**2)
            # The symmetric root aligns the whitened coordinates across models.
            roots[active] = (
                eigenvectors / np.abs(precisions[:, None]).clip(_MIN_CURVATURE) ** 0.5
            ) @ eigenvectors.mT
            whitened_gradients = np.matvec(
                roots[active], (forward - backward) / (2 * _DIFFERENCE_STEP)
            )
            steps = np.matvec(roots[active], whitened_gradients)
            candidates = means[active, None] + _STEP_LENGTHS[:, None] * steps[:, None]
            best = self._evaluate(states[active], candidates).argmax(axis=1)
            means[active] = candidates[np.arange(len(active)), best]
            if not len(
                active := active[
                    (best > 0) & (np.square(whitened_gradients).sum(axis=1) > _NEWTON_TOLERANCE)
                ]
            ):
                break
        return self._centre + self._scales * means, self._scales[:, None] * roots
