"""The region that some draws occupy, in any number of dimensions."""

import numpy as np

MEDIAN_MARGIN, POINT_MARGIN = 0.1, 0.5  # As fractions of a coordinate's range.
DISTANCE_FACTOR = 2.0
MAX_Z_SCORE = 6.0  # One coordinate, such as a rare label, does not decide the joint distance.


class Region:
    """Each coordinate's range, and the largest standardised distance from the mean.

    The ranges show a mode that differs in a few coordinates. The distance shows one that differs a
    little in many, as where most of an array of indicators flip.
    """

    def __init__(self, draws: np.ndarray) -> None:
        self._lower, self._upper = draws.min(axis=0), draws.max(axis=0)
        self._means, self._sds = draws.mean(axis=0), draws.std(axis=0) + 1e-100
        self._max_distance = DISTANCE_FACTOR * self._get_distances(draws).max()

    def find_overlaps(self, trace: np.ndarray) -> np.ndarray:
        """Return whether `trace` overlaps the region: in each coordinate and, last, jointly."""
        medians = np.sort(trace, axis=0)[len(trace) // 2]
        is_near = np.median(self._get_distances(trace)) <= self._max_distance
        return np.append(~self._exceeds_range(medians, MEDIAN_MARGIN), is_near)

    def get_outside_fraction(self, points: np.ndarray) -> tuple[float, int | None]:
        """Return the largest fraction of `points` that one test excludes, and its column."""
        fractions = self._exceeds_range(points, POINT_MARGIN).mean(axis=0)
        joint_fraction = float(np.mean(self._get_distances(points) > self._max_distance))
        if joint_fraction > fractions.max():
            return joint_fraction, None
        return float(fractions.max()), int(fractions.argmax())

    def _exceeds_range(self, points: np.ndarray, margin: float) -> np.ndarray:
        padding = margin * (self._upper - self._lower)
        return (points < self._lower - padding) | (points > self._upper + padding)

    def _get_distances(self, points: np.ndarray) -> np.ndarray:
        z_scores = np.minimum(np.abs(points - self._means) / self._sds, MAX_Z_SCORE)
        return 1 + np.square(z_scores).sum(axis=1)
