"""A triangular (Knothe-Rosenblatt) transport map, for skew, heavy tails, curved ridges and funnels.

Points are first whitened. Each coordinate then has a piecewise quadratic location and a linear log
scale in the preceding coordinates. The residual has a distribution function F through its own
quantiles, with logit(F) piecewise linear in asinh of the value. The tails are therefore polynomial,
with exponents fitted to the points. Parno and Marzouk (2018) use such maps as proposals.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, ndtri

from custom_steps.internals import get_function_address, jit_internal
from custom_steps.internals.routines import Routine

_FEATURE_CLIP = 14.0
"""Beyond this many scale units, a coordinate has no further nonlinear effect."""
_MAX_ASINH = 300
"""The square of its sinh is still finite."""


@dataclass(frozen=True)
class TransportMapOptions:
    """The settings of `TriangularMap.fit`."""

    error_dof: float = 5.0
    """The regressions assume t errors, for robustness to outliers."""
    error_log_scale: float = -0.15
    """The log scale of that t distribution when fitted to a standard normal."""
    tail_widening: tuple[float, float] = (1.3, 2.0)
    """Two more pieces extend each tail, wider by these factors than the last fitted piece."""
    max_tail_dof: float = 2.0
    """Beyond them, the tail is at least as heavy as a t distribution's with this many dof."""
    min_correlation_z: float = 4
    max_dropped_correlation: float = 0.5
    """A correlation is kept if its z-score or its size exceeds these."""
    log_ess_offset: float = 2.5
    knot_count_range: tuple[int, int] = (2, 6)
    """Each side of the median has log(ess) - `log_ess_offset` knots, clipped to this range."""
    outer_draws: float = 5
    outer_logit_range: tuple[float, float] = (1.5, 6)
    """The outermost knot has `outer_draws` beyond it, with its logit clipped to this range."""
    min_relative_gap: float = 0.03
    min_gap: float = 1e-6
    shrinkage_threshold: float = 3
    """For each pair of gaps: 1.5 times the weighted squared deviation expected by chance."""
    max_iterations: int = 12
    tolerance: float = 0.002
    """Fisher scoring stops when the mean log density gains less than this for each coordinate."""
    entry_chi_square: float = 7
    entry_per_log_size: float = 3
    """A feature enters at the 1% level, corrected for the number of features tested."""
    ridge: float = 1e-9


_DEFAULT_OPTIONS = TransportMapOptions()


@dataclass(frozen=True)
class TriangularMap:
    """Row j of `locations` and `log_scales` has the coefficients of the features before j."""

    centre: np.ndarray
    whitening: np.ndarray
    locations: np.ndarray
    log_scales: np.ndarray
    logits: np.ndarray
    knots: np.ndarray
    """For each coordinate, asinh(residual / 2) at the quantiles with these `logits`."""

    @classmethod
    def fit(
        cls,
        centre: np.ndarray,
        factor: np.ndarray,
        points: np.ndarray,
        weights: np.ndarray,
        ess: float,
        order: slice,
        options: TransportMapOptions = _DEFAULT_OPTIONS,
    ) -> TriangularMap:
        """Fit to weighted points, given their centre and a square root of their scale matrix.

        `order` takes the coordinates forwards or backwards.
        """
        whitening = np.tril(np.linalg.inv(np.linalg.qr(factor[order].T, mode="r").T))[:, order]
        # In a heavy tail or a funnel, even a small spurious correlation ruins the fit.
        effects = np.abs(whitening) * np.linalg.norm(factor, axis=1)
        whitening[
            effects < min(options.min_correlation_z / np.sqrt(ess), options.max_dropped_correlation)
        ] = 0
        whitened = whitening @ (points - centre).T
        locations, log_scales, residuals = _fit_regressions(whitened, weights, ess, options)
        return cls(
            centre,
            whitening,
            locations,
            log_scales,
            *_fit_marginals(residuals, weights, ess, options),
        )

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draw `count` rows."""
        size = len(self.centre)
        offsets = (rng.logistic(size=(size, count)) - self.logits[0]) / np.diff(self.logits)[0]
        pieces = np.clip(offsets, 0, len(self.logits) - 2).astype(int)
        flat = pieces + len(self.logits) * np.arange(size)[:, None]
        left, right = self.knots.take(flat), self.knots.take(flat + 1)
        whitened = 2 * np.sinh(
            np.clip(left + (offsets - pieces) * (right - left), -_MAX_ASINH, _MAX_ASINH)
        )
        features = _compute_features(whitened)
        for j in range(size):
            used = np.flatnonzero((self.locations[j] != 0) | (self.log_scales[j] != 0))
            inputs = features[used]
            whitened[j] *= np.exp(self.log_scales[j, used] @ inputs)
            whitened[j] += self.locations[j, used] @ inputs
            features[1 + j :: size] = _compute_features(whitened[j : j + 1])[1:]
        return self.centre + whitened.T @ np.linalg.inv(self.whitening).T

    def get_routine(self) -> Routine:
        """Return the log density of one point, for compiled code."""
        size, spacing = len(self.centre), self.logits[1] - self.logits[0]
        # The constant part of the Jacobian: the whitening, the 2 in the asinh, and the spacing.
        constant = size * np.log(spacing / 2) + np.linalg.slogdet(self.whitening)[1]
        # Each coordinate has three sums over one vector: the centred point, then the features.
        sums = np.zeros((size, 3, size + self.locations.shape[1]))
        sums[:, 0, :size] = self.whitening
        sums[:, 1, size:], sums[:, 2, size:] = self.locations, self.log_scales
        rows, columns = np.nonzero(sums := sums.reshape(3 * size, -1))
        bounds = np.searchsorted(rows, np.arange(3 * size + 1))
        parts = sums[rows, columns], self.centre, self.knots, constant, self.logits[0], spacing
        ints = np.concatenate([bounds, columns], dtype=np.int64)
        return Routine(
            get_function_address(_evaluate_log_density), np.concatenate(parts, axis=None), ints
        )


def _compute_features(whitened: np.ndarray) -> np.ndarray:
    """Stack a constant, the coordinates, and the squares of their positive and negative parts."""
    clipped = np.clip(whitened, -_FEATURE_CLIP, _FEATURE_CLIP)
    return np.concatenate(
        [
            np.ones((1, whitened.shape[1])),
            clipped,
            np.maximum(clipped, 0) ** 2,
            np.minimum(clipped, 0) ** 2,
        ]
    )


def _fit_marginals(
    residuals: np.ndarray, weights: np.ndarray, ess: float, options: TransportMapOptions
) -> tuple[np.ndarray, ...]:
    """Return evenly spaced logits, and each coordinate's knots at them."""
    half = int(np.clip(np.log(ess) - options.log_ess_offset, *options.knot_count_range))
    spacing = np.clip(np.log(ess / options.outer_draws), *options.outer_logit_range) / half
    levels = expit(spacing * np.arange(-half, half + 1))
    knots = np.empty((len(residuals), len(levels)))
    for row, values in enumerate(np.arcsinh(residuals / 2)):
        order = np.argsort(values)
        knots[row] = np.interp(
            levels, np.cumsum(weights[order]) - weights[order] / 2, values[order]
        )
    gaps = np.diff(knots)
    # Repeated points must not make a point mass.
    gaps = np.maximum(
        gaps, options.min_relative_gap * gaps.mean(axis=1, keepdims=True) + options.min_gap
    )

    # Shrink each marginal towards a normal one. A log gap has the variance 1 / count.
    normal, counts = (
        np.diff(np.arcsinh(ndtri(levels) * np.exp(-options.error_log_scale) / 2)),
        ess * np.diff(levels),
    )
    deviations = np.log(gaps / normal)
    deviations -= (deviations @ counts / counts.sum())[:, None]
    threshold = options.shrinkage_threshold * half
    shrinkage = threshold / np.maximum(deviations**2 @ counts, threshold)
    deviations[:, [0, -1]] = np.minimum(deviations[:, [0, -1]], 0)  # a long tail is kept
    gaps *= np.exp(-shrinkage[:, None] * deviations)

    widening = np.array(options.tail_widening)
    gaps = np.hstack([widening[::-1] * gaps[:, :1], gaps, widening * gaps[:, -1:]])
    gaps[:, [0, -1]] = np.maximum(gaps[:, [0, -1]], spacing / options.max_tail_dof)
    curves = np.pad(gaps, ((0, 0), (1, 0))).cumsum(axis=1)
    medians = knots[:, [half]] - curves[:, [half + 2]]
    return spacing * np.arange(-half - 2, half + 3), curves + medians


def _fit_regressions(
    whitened: np.ndarray, weights: np.ndarray, ess: float, options: TransportMapOptions
) -> tuple[np.ndarray, ...]:
    """Fit every coordinate's location and log scale at once, by Fisher scoring."""
    size = len(whitened)
    features = _compute_features(whitened)
    preceding = np.tri(size, k=-1, dtype=bool)
    locations = _StepwiseRegressions(features, np.tile(preceding, 3), ess, options)
    log_scales = _StepwiseRegressions(
        features, np.hstack([preceding, np.zeros((size, 2 * size), bool)]), ess, options
    )
    log_scales.values[:, 0] = options.error_log_scale
    information = np.broadcast_to(
        2 * options.error_dof / (options.error_dof + 3) * weights, whitened.shape
    )
    for _ in range(options.max_iterations):
        precisions = np.exp(-log_scales.values @ features)
        residuals = (whitened - locations.values @ features) * precisions
        t_weights = (options.error_dof + 1) / (options.error_dof + residuals**2) * weights
        gain = log_scales.take_scoring_step(
            t_weights * residuals**2 - weights, information, max_step=1
        )
        gain += locations.take_scoring_step(
            t_weights * residuals * precisions, t_weights * precisions**2
        )
        if gain < options.tolerance * size:
            break
    residuals = (whitened - locations.values @ features) * np.exp(-log_scales.values @ features)
    return locations.values, log_scales.values, residuals


class _StepwiseRegressions:
    """One regression in each row, on a constant and features chosen by forward selection."""

    def __init__(
        self, features: np.ndarray, allowed: np.ndarray, ess: float, options: TransportMapOptions
    ) -> None:
        self._design, self._squares, self._ridge = features, features**2, options.ridge
        self._available = np.hstack([np.zeros((len(allowed), 1), bool), allowed])
        self._threshold = (
            options.entry_chi_square + options.entry_per_log_size * np.log(len(allowed))
        ) / ess
        self._used = [[0] for _ in allowed]
        self.values = np.zeros(self._available.shape)

    def take_scoring_step(
        self, scores: np.ndarray, information: np.ndarray, max_step: float = np.inf
    ) -> float:
        """Add at most one coordinate to each row, take a scoring step, and return the gain."""
        slopes, curvatures = scores @ self._design.T, information @ self._squares.T + 1e-300
        gains = slopes**2 / curvatures
        best = (gains * self._available).argmax(axis=1)
        total = 0.0
        for row, used in enumerate(self._used):
            if self._available[row, best[row]] and gains[row, best[row]] > self._threshold:
                # The features of one coordinate are collinear, so they enter together.
                related = np.arange(1 + (best[row] - 1) % len(best), len(self._design), len(best))
                used.extend(related[self._available[row, related]])
                self._available[row, related] = False
            if len(used) == 1:
                step = slopes[row, :1] / curvatures[row, 0]
            else:
                chosen = self._design[used]
                matrix = (chosen * information[row]) @ chosen.T
                step = np.linalg.solve(
                    matrix + self._ridge * np.diag(curvatures[row, used]), slopes[row, used]
                )
            self.values[row, used] += step / max(1, np.abs(step).max() / max_step)
            total += step @ slopes[row, used]
        return total


@jit_internal(fastmath={"contract"})
def _evaluate_log_density(
    point: np.ndarray, floats: np.ndarray, ints: np.ndarray
) -> tuple[np.ndarray]:
    size = len(point)
    centre = ints[3 * size]
    count = (len(floats) - 3 - centre - size) // size
    total, min_logit, spacing = floats[-3], floats[-2], floats[-1]
    inputs = np.empty(1 + 4 * size)
    inputs[size], product = 1.0, 1.0
    for j in range(size):
        inputs[j] = point[j] - floats[centre + j]
    for j in range(size):
        whitened = location = log_scale = 0.0
        for entry in range(ints[3 * j], ints[3 * j + 1]):
            whitened += floats[entry] * inputs[ints[3 * size + 1 + entry]]
        for entry in range(ints[3 * j + 1], ints[3 * j + 2]):
            location += floats[entry] * inputs[ints[3 * size + 1 + entry]]
        for entry in range(ints[3 * j + 2], ints[3 * j + 3]):
            log_scale += floats[entry] * inputs[ints[3 * size + 1 + entry]]
        clipped = min(max(whitened, -_FEATURE_CLIP), _FEATURE_CLIP)
        inputs[1 + size + j] = clipped
        inputs[1 + 2 * size + j], inputs[1 + 3 * size + j] = (
            max(clipped, 0) ** 2,
            min(clipped, 0) ** 2,
        )

        half = (whitened - location) * np.exp(-log_scale) / 2
        root = np.sqrt(1 + half * half)
        value = np.copysign(np.log(abs(half) + root), half)
        first, piece = centre + size + j * count, 0
        for knot in range(1, count - 1):
            piece += value > floats[first + knot]
        left = floats[first + piece]
        gap = floats[first + piece + 1] - left
        logit = abs(min_logit + spacing * (piece + (value - left) / gap))
        total -= log_scale + logit
        product *= (1 + np.exp(-logit)) ** 2 * gap * root
        if j == size - 1 or not 1e-100 < product < 1e100:
            total, product = total - np.log(product), 1.0
    inputs[0] = total if total == total else -np.inf
    return (inputs[:1],)
