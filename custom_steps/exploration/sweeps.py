"""Adaptive Metropolis-within-Gibbs (Roberts and Rosenthal 2009), on many pilot chains at once.

It needs no approximation of the posterior, so the pilots share nothing but the model. Its draws
are never kept, so the scales adapt throughout.
"""

import numpy as np

from custom_steps.analysis.partition import Partition
from custom_steps.analysis.term_sums import evaluate_term_sums
from custom_steps.analysis.terms import Terms
from custom_steps.runtime.acceptance import accept, log_uniforms
from custom_steps.target import Target

GROWTH, SHRINKAGE = 1.7, 0.65  # They balance at an acceptance rate of 0.45.
LONG_STEP_RATE, LONG_STEP_RANGE = 0.2, 2.0  # Within exp(this range) of the starts' spread.
MAX_UNORDERED_VALUES = 12  # Among so few categories, every other one is proposed equally often.
MAX_INITIAL_SCALE = 30.0
UPDATE_OVERHEAD_SECONDS = 6e-5  # NumPy's cost for one update of all pilots.


class ComponentwiseSweeps:
    """Pilot chains whose `points` and `log_densities` each call of `sweep` updates in place.

    Every second pilot also takes long steps, if `is_global`. They find a narrow basin, but also
    lead out of a light one, which the other pilots therefore stay in.
    """

    def __init__(
        self,
        target: Target,
        partition: Partition,
        points: np.ndarray,
        spreads: np.ndarray,
        is_global: bool,
    ) -> None:
        self._target, self._shared = target, partition.shared
        self._classes = [
            (columns, Terms.from_target(target).bind_sums(cells))
            for columns, cells in partition.classes
        ]
        self.points = np.array(points, order="C")
        self.log_densities = target.evaluate_or_neg_inf(self.points)
        self._spreads = spreads
        self._takes_long_steps = is_global & (np.arange(len(points))[:, None] % 2 == 0)
        self._scales = np.tile(np.minimum(spreads, MAX_INITIAL_SCALE) / 2, (len(points), 1))

    def estimate_sweep_cost(self, evaluation_seconds: float) -> tuple[int, float]:
        """Return the evaluations and the seconds of one sweep of all pilots."""
        evaluations = len(self.points) * (len(self._shared) + 2 * len(self._classes))
        overhead = UPDATE_OVERHEAD_SECONDS * (len(self._shared) + len(self._classes))
        return evaluations, overhead + evaluations * evaluation_seconds

    @np.errstate(all="ignore")
    def sweep(self, rng: np.random.Generator, holds_shared_discrete: bool = False) -> None:
        """Update each class in parallel, and then each shared column."""
        points, target = self.points, self._target
        proposals, adapts = self._propose(rng)
        thresholds, accepted = log_uniforms(rng, points.shape), np.zeros(points.shape, bool)
        for columns, sums in self._classes:
            candidates = points.copy()
            candidates[:, columns] = proposals[:, columns]
            before, after = cells = np.empty((2, len(points), len(columns) + 1))
            try:
                evaluate_term_sums(
                    sums.handle,
                    np.vstack([points, candidates]),
                    cells.reshape(-1, len(columns) + 1),
                )
            except (
                IndexError,
                np.linalg.LinAlgError,
            ):  # A count is an index, or a matrix is singular.
                continue
            gains = (after - before)[:, :-1]
            accepted[:, columns] = moved = accept(gains, thresholds[:, columns]) & (gains < np.inf)
            points[:, columns] = np.where(moved, candidates[:, columns], points[:, columns])
            self.log_densities = before.sum(axis=1) + np.where(moved, gains, 0).sum(axis=1)
        for column in self._shared:
            if holds_shared_discrete and target.discrete[column]:
                adapts[:, column] = False
                continue
            previous = points[:, column].copy()
            points[:, column] = proposals[:, column]
            try:
                values = target.evaluate_or_neg_inf(points)
            except IndexError:  # A count is an index.
                values = np.full(len(points), -np.inf)
            accepted[:, column] = moved = accept(values - self.log_densities, thresholds[:, column])
            points[:, column] = np.where(moved, points[:, column], previous)
            self.log_densities = np.where(moved, values, self.log_densities)
        self._scales *= np.where(adapts, np.where(accepted, GROWTH, SHRINKAGE), 1)
        np.clip(
            self._scales,
            0.5 * target.discrete,
            np.maximum(10 * self._spreads, MAX_INITIAL_SCALE),
            out=self._scales,
        )

    def _propose(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return a symmetric proposal for each element, and a mask of those of the tuned scale."""
        target, shape = self._target, self.points.shape
        uniforms = rng.random(shape)
        is_tuned = (uniforms > LONG_STEP_RATE) | ~self._takes_long_steps
        long_scales = self._spreads * np.exp(LONG_STEP_RANGE * (2 * uniforms / LONG_STEP_RATE - 1))
        steps = np.where(is_tuned, self._scales, long_scales) * rng.standard_normal(shape)
        if target.discrete.any():
            integer_steps = np.copysign(np.maximum(1, np.rint(np.abs(steps))), steps)
            # A step of zero keeps binary elements from flipping in lockstep.
            any_category = np.floor(rng.random(shape) * target.period)
            is_category = (target.period > 0) & (target.period <= MAX_UNORDERED_VALUES)
            steps = np.where(
                target.discrete, np.where(is_category, any_category, integer_steps), steps
            )
        proposals = self.points + steps
        if (is_periodic := target.period > 0).any():
            wrapped = target.lower + (proposals - target.lower) % target.period
            proposals = np.where(is_periodic, wrapped, proposals)
        return proposals, is_tuned
