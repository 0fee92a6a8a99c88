"""Emulators: polyharmonic splines (Duchon 1977) from a simulator's inputs to its outputs.

Many outputs are reduced to their principal components. The features, their metric and the scale of
the outputs are selected by the leave-one-out error (Rippa 1999) of the log density.
"""

from dataclasses import dataclass
from functools import cache, reduce
from itertools import combinations_with_replacement
from math import comb
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from custom_steps.surrogates.split_density import Evaluations, SplitDensity


@dataclass(frozen=True)
class EmulatorOptions:
    """The settings of `fit_emulator`."""

    max_components: int = 100
    min_component_variance: float = 1e-13
    max_degree: int = 4
    rows_per_term: tuple[float, float] = (2.5, 1.5)
    """The polynomial tail has the highest degree with this many training rows for each term:
    for a log likelihood, and for visible outputs."""
    ridge: float = 1e-8
    max_radius: float = 5.0
    """Rows beyond this multiple of the typical radius would spoil the conditioning."""
    bulk_deficit: float = 10.0
    """The bulk is within this, plus the dimension, of the highest log density."""
    smoothing_deficit: float = 3.0
    """A log likelihood is smoothed from this multiple of the bulk's deficit."""
    extrapolation_factors: tuple[float, float] = (1.0, 4.0)
    """A log likelihood, and visible outputs, are distrusted from this multiple of the largest
    spacing of the bulk's rows."""


class Variant(NamedTuple):
    """The choices that cross-validation makes. The fields are flags."""

    reads_inputs: bool = False
    """Whether the features are the simulator's inputs, or the coordinates that determine them."""
    is_decorrelated: bool = False
    is_logarithmic: bool = False


@dataclass(frozen=True)
class Emulator:
    """A fitted spline. Outputs are ``offset + (design @ coefficients) @ loadings``."""

    variant: Variant
    mean: np.ndarray
    whitening: np.ndarray
    centres: np.ndarray
    coefficients: np.ndarray
    offset: np.ndarray
    loadings: np.ndarray
    degree: int
    trust_radius: float

    def predict(self, density: SplitDensity, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the outputs, and each row's distance from the training set in trust radii."""
        whitened = (_get_features(density, points, self.variant) - self.mean) @ self.whitening
        squared_distances = _compute_squared_distances(whitened, self.centres)
        nearest, count = squared_distances.min(axis=1), len(self.centres)
        scores = _evaluate_kernel(squared_distances, self.degree) @ self.coefficients[:count]
        scores += _evaluate_monomials(whitened, self.degree) @ self.coefficients[count:]
        return self.decode(scores), np.sqrt(nearest) / self.trust_radius

    def decode(self, scores: np.ndarray) -> np.ndarray:
        """Convert principal component scores to outputs."""
        outputs = self.offset + scores @ self.loadings
        return np.exp(outputs) if self.variant.is_logarithmic else outputs


def fit_emulator(
    density: SplitDensity,
    training: Evaluations,
    has_visible_outputs: bool,
    variant: Variant,
    options: EmulatorOptions = EmulatorOptions(),
) -> Emulator:
    """Fit to `training`. Each flag of `variant` is inverted if that lowers the error."""
    deficits = training.log_densities.max() - training.log_densities
    bulk_deficit = max(
        options.bulk_deficit + training.points.shape[1],
        np.sort(deficits)[: 4 * training.points.shape[1] + 4][-1],
    )
    # A log likelihood is smoothed where it is very low, since only its highest values matter.
    excess = np.clip(deficits / bulk_deficit / options.smoothing_deficit - 1, 0, 1e4)
    ridges = options.ridge + (0 * excess if has_visible_outputs else excess**2)

    @cache
    def compress_outputs(is_logarithmic: bool) -> tuple[np.ndarray, ...]:
        return _compress(np.log(training.outputs) if is_logarithmic else training.outputs, options)

    def fit_variant(variant: Variant) -> tuple[float, Emulator]:
        features, in_bulk = (
            _get_features(density, training.points, variant),
            deficits <= bulk_deficit,
        )
        mean, whitening = _fit_whitening(features[in_bulk], variant.is_decorrelated)
        whitened = (features - mean) @ whitening
        rows = np.flatnonzero(np.linalg.norm(whitened, axis=1) < options.max_radius)
        offset, scores, loadings = compress_outputs(variant.is_logarithmic)
        size, degrees = whitened.shape[1], range(2, options.max_degree + 1)
        degree = 1 + sum(
            len(rows) >= options.rows_per_term[has_visible_outputs] * comb(size + k, k)
            for k in degrees
        )
        coefficients, residuals, spacings = _fit_spline(
            whitened[rows], scores[rows], ridges[rows], degree
        )
        factor = options.extrapolation_factors[has_visible_outputs]
        radius = factor * float(np.quantile(spacings[in_bulk[rows]], 0.98))
        emulator = Emulator(
            variant, mean, whitening, whitened[rows], coefficients, offset, loadings, degree, radius
        )
        held_out, tested = (
            emulator.decode((scores[rows] - residuals)[in_bulk[rows]]),
            rows[in_bulk[rows]],
        )
        errors = density.compute_log_density(training.points[tested], held_out)
        errors = np.abs(errors - training.log_densities[tested])
        return float(np.log(0.02 + np.fmin(errors, 1e3)).mean()), emulator

    flags = ["is_decorrelated"]
    inputs, coordinates = (
        density.compute_inputs(training.points[:2]),
        training.points[:2, density.is_read],
    )
    if np.count_nonzero(inputs[0] != inputs[1]) <= 2 * coordinates.shape[1] and not (
        inputs.shape == coordinates.shape and np.array_equal(inputs, coordinates)
    ):
        flags.append("reads_inputs")
    if has_visible_outputs and training.outputs.min() > 0:
        flags.append("is_logarithmic")
    best = fit_variant(Variant(**{flag: getattr(variant, flag) for flag in flags}))
    for flag in flags:
        current = best[1].variant
        other = fit_variant(current._replace(**{flag: not getattr(current, flag)}))
        best = min(best, other, key=lambda result: result[0])
    return best[1]


def _get_features(density: SplitDensity, points: np.ndarray, variant: Variant) -> np.ndarray:
    return density.compute_inputs(points) if variant.reads_inputs else points[:, density.is_read]


def _fit_whitening(features: np.ndarray, decorrelate: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean, and a matrix that gives the features a root mean square length of 1."""
    mean, sds = features.mean(axis=0), features.std(axis=0)
    sds = np.where(sds > 1e-13 * np.abs(mean), sds, np.inf)
    _, singular_values, axes = np.linalg.svd((features - mean) / sds, full_matrices=False)
    rank = max(1, int(np.count_nonzero(singular_values > 1e-9 * singular_values[0])))
    whitening = axes[:rank].T / sds[:, None] / (singular_values[:rank] if decorrelate else 1)
    return mean, whitening / np.sqrt(np.square((features - mean) @ whitening).sum(axis=1).mean())


def _compress(outputs: np.ndarray, options: EmulatorOptions) -> tuple[np.ndarray, ...]:
    """Return the offset, the scores and the loadings of the principal components."""
    offset, sds = outputs.mean(axis=0), outputs.std(axis=0)
    if outputs.shape[1] == 1:
        return offset, outputs - offset, np.ones((1, 1))
    sds = np.maximum(sds, 1e-3 * np.median(sds) + 1e-300)
    scaled = (outputs - offset) / sds
    is_wide = scaled.shape[1] > len(scaled)
    variances, axes = eigh(scaled @ scaled.T if is_wide else scaled.T @ scaled)
    kept = np.flatnonzero(variances >= options.min_component_variance * variances[-1])
    kept = kept[-options.max_components :]
    axes = scaled.T @ axes[:, kept] / np.sqrt(variances[kept]) if is_wide else axes[:, kept]
    return offset, scaled @ axes, np.ascontiguousarray(axes.T * sds)


def _fit_spline(
    centres: np.ndarray, values: np.ndarray, ridges: np.ndarray, degree: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the coefficients, the leave-one-out residuals and the nearest-neighbour distances."""
    count = len(centres)
    squared_distances = _compute_squared_distances(centres, centres)
    spacings = np.sqrt(np.partition(squared_distances, 1, axis=1)[:, 1])
    kernel = _evaluate_kernel(squared_distances, degree) + np.diag(ridges)
    monomials = _evaluate_monomials(centres, degree)
    regulariser = -1e-14 * np.eye(monomials.shape[1])
    inverse = np.linalg.inv(np.block([[kernel, monomials], [monomials.T, regulariser]]))
    coefficients = inverse[:, :count] @ values
    return coefficients, coefficients[:count] / np.diag(inverse)[:count, None], spacings


def _compute_squared_distances(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    result = points @ (-2 * centres.T)
    result += np.square(points).sum(axis=1)[:, None]
    result += np.square(centres).sum(axis=1)
    return np.maximum(result, 0, out=result)


def _evaluate_kernel(squared_distances: np.ndarray, degree: int) -> np.ndarray:
    """Return r^(2 degree + 1), with the sign that makes it conditionally positive definite."""
    result = np.sqrt(squared_distances)
    for _ in range(degree):
        result *= squared_distances
    return result if degree % 2 else np.negative(result, out=result)


def _evaluate_monomials(points: np.ndarray, degree: int) -> np.ndarray:
    factors = np.vstack([np.ones(len(points)), points.T])
    first, *others = _list_factor_indices(len(factors), degree)
    return reduce(np.multiply, (factors[indices] for indices in others), factors[first]).T


@cache
def _list_factor_indices(factor_count: int, degree: int) -> np.ndarray:
    return np.array(list(combinations_with_replacement(range(factor_count), degree))).T
