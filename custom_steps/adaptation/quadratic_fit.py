"""Fitting a quadratic surrogate to the terms, such as a likelihood, that coefficients share.

`approximations.laplace` does not serve here: it maximises a whole density, whereas the surrogate
needs the gradient and Hessian of some terms alone, at the chain's mean and not at their maximum.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from custom_steps.adaptation.base import Adaptation
from custom_steps.adaptation.context import WarmupContext
from custom_steps.adaptation.window import Window
from custom_steps.analysis.inclusion_indicators import InclusionIndicators
from custom_steps.analysis.term_sums import evaluate_term_sums
from custom_steps.analysis.terms import Terms
from custom_steps.internals import Matrix, Vector

MAX_BLOCK_SIZE = 24
"""Each flip factorises a matrix of up to this size."""


@dataclass(frozen=True)
class SurrogateOptions:
    """The settings of the surrogate's fit and of the block size's adaptation."""

    initial_block_size: int = 16
    min_acceptance: float = 0.35
    max_acceptance: float = 0.75
    """Outside this range of acceptance rates the block size is halved or doubled."""
    first_window_length: int = 150
    min_windows: int = 2
    min_visits: int = 10
    """A coefficient's moments in a state are updated only from at least this many draws."""
    max_newton_iterations: int = 10
    gain_tolerance: float = 0.5
    difference_step: float = 0.02
    """In standard deviations."""


_OPTIONS = SurrogateOptions()
_STEP_LENGTHS = 0.5 ** np.arange(12)[:, None]


class Quadratic(NamedTuple):
    """The shared terms as a function of the effects: each coefficient times its state's factor."""

    factors: Matrix
    """By state and coefficient. In a regression it is zero for the excluded state."""
    means: Matrix
    sds: Matrix
    """The moments of each coefficient by state, at which its own terms are interpolated."""
    centre: Vector
    slopes: Vector
    curvatures: Matrix
    """The negative Hessian."""
    point: Vector
    """The whole position at which the derivatives were computed."""
    shared_log_density: Vector
    """The sum of the shared terms at `point`, by which a change of the data is detected."""
    settings: Vector
    """The included state, the reference second difference, and the block size.

    The included state has the largest factors. The second difference is the shared terms' over that
    state's `sds`; a change of their scale is measured against it.
    """


class QuadraticFit(Adaptation):
    """Expands at the mode of the full model at first, and then at the chain's mean."""

    learns = True

    def __init__(self, switches: InclusionIndicators) -> None:
        self._switches = switches

    @np.errstate(all="ignore")
    def init(self, context: WarmupContext) -> Quadratic:
        switches, point = self._switches, context.positions[0].copy()
        target, columns = switches.indicators.target, switches.coefficients.columns
        differences, sds = _TermDifferences(switches), np.ones((switches.state_count, len(columns)))
        factors, included_state = differences.compute_factors(point)
        point = differences.set_state(point, included_state)
        for _ in range(_OPTIONS.max_newton_iterations):
            slopes, curvatures = differences.compute_derivatives(
                point, _OPTIONS.difference_step * sds[included_state], include_priors=True
            )
            curvatures += np.diag(1e-9 / sds[included_state] ** 2)
            sds[included_state] = np.diag(curvatures) ** -0.5
            trial_points = point[columns] + _STEP_LENGTHS * np.linalg.solve(curvatures, slopes)
            values = switches.coefficients.log_density(
                np.vstack([trial_points, point[columns]]), point
            )
            if not values.max() > values[-1] + _OPTIONS.gain_tolerance:
                break
            point[columns] = trial_points[values.argmax()]
        for chain in np.flatnonzero(~context.pinned) if context.tunes else []:
            moved = differences.set_state(context.positions[chain], included_state)
            moved[columns] = point[columns]
            if target.evaluate_or_neg_inf(moved[None])[0] > -np.inf:
                context.positions[chain] = moved
        means = np.where(
            np.arange(len(sds))[:, None] == included_state, point[columns], target.origin[columns]
        )
        return self._fit_quadratic(
            point, point[columns], factors, means, sds, included_state, _OPTIONS.initial_block_size
        )

    def get_first_window_length(self, parameters: Quadratic) -> int:
        return _OPTIONS.first_window_length

    @np.errstate(all="ignore")
    def update(self, parameters: Quadratic, window: Window) -> Quadratic:
        indicators, coefficients = self._switches
        included_state, _, block_size = parameters.settings
        positions = window.positions[len(window.positions) // 4 :]
        values = positions[:, coefficients.columns]
        states = np.full(values.shape, int(included_state))
        lower = indicators.target.lower[indicators.columns]
        states[:, : indicators.size] = positions[:, indicators.columns] - lower
        means, sds = parameters.means.copy(), parameters.sds.copy()
        for state in range(len(means)):
            visits = (in_state := states == state).sum(axis=0)
            mean = (in_state * values).sum(axis=0) / visits
            sd = np.sqrt((in_state * (values - mean) ** 2).sum(axis=0) / visits)
            is_estimable = (visits >= _OPTIONS.min_visits) & (sd > 1e-9 * np.abs(mean))
            means[state, is_estimable] = mean[is_estimable]
            sds[state, is_estimable] = sd[is_estimable]
        centre = (np.take_along_axis(parameters.factors, states, axis=0) * values).mean(axis=0)
        multiplier = (
            0.5
            if window.acceptance < _OPTIONS.min_acceptance
            else 2
            if window.acceptance > _OPTIONS.max_acceptance
            else 1
        )
        block_size = int(np.clip(multiplier * min(block_size, len(centre)), 1, MAX_BLOCK_SIZE))
        return self._fit_quadratic(
            positions[-1], centre, parameters.factors, means, sds, int(included_state), block_size
        )

    def is_settled(self, parameters: Quadratic, window: Window) -> bool:
        is_acceptable = window.acceptance > _OPTIONS.min_acceptance or parameters.settings[2] == 1
        return is_acceptable and window.index + 1 >= _OPTIONS.min_windows

    @np.errstate(all="ignore")
    def refit_if_data_changed(self, parameters: Quadratic) -> Quadratic:
        """Recompute the quadratic at the same point if the data have changed."""
        (
            factors,
            means,
            sds,
            centre,
            _,
            _,
            point,
            shared_log_density,
            (included_state, _, block_size),
        ) = parameters
        if np.array_equal(
            _TermDifferences(self._switches).evaluate_shared(point),
            shared_log_density,
            equal_nan=True,
        ):
            return parameters
        return self._fit_quadratic(
            point, centre, factors, means, sds, int(included_state), block_size
        )

    def _fit_quadratic(
        self,
        position: np.ndarray,
        centre: np.ndarray,
        factors: np.ndarray,
        means: np.ndarray,
        sds: np.ndarray,
        included_state: int,
        block_size: int,
    ) -> Quadratic:
        differences = _TermDifferences(self._switches)
        point = differences.set_state(position, included_state)
        second_difference = differences.compute_second_difference(
            point, means[included_state], sds[included_state]
        )
        point[self._switches.coefficients.columns] = centre
        slopes, curvatures = differences.compute_derivatives(
            point, _OPTIONS.difference_step * sds[included_state], include_priors=False
        )
        settings = np.array([included_state, second_difference, block_size], float)
        return Quadratic(
            factors,
            means,
            sds,
            centre,
            slopes,
            curvatures,
            point,
            differences.evaluate_shared(point),
            settings,
        )


class _TermDifferences:
    """Finite differences of the terms."""

    def __init__(self, switches: InclusionIndicators) -> None:
        self._switches, self._size = switches, switches.coefficients.size
        self._sums = Terms.from_target(switches.indicators.target).bind_sums(
            switches.get_term_cells()
        )

    def set_state(self, position: np.ndarray, state: int) -> np.ndarray:
        block = self._switches.indicators
        return block.embed(block.target.lower[None, block.columns] + state, position)[0]

    def _evaluate_cells(self, values: np.ndarray, position: np.ndarray) -> np.ndarray:
        out = np.empty((len(values), self._size + 2))
        evaluate_term_sums(
            self._sums.handle, self._switches.coefficients.embed(values, position), out
        )
        return out

    def evaluate_shared(self, point: np.ndarray) -> np.ndarray:
        return self._evaluate_cells(point[None, self._switches.coefficients.columns], point)[
            :, self._size
        ]

    def compute_second_difference(
        self, position: np.ndarray, means: np.ndarray, sds: np.ndarray
    ) -> float:
        low, middle, high = self._evaluate_cells(means + np.outer([-1, 0, 1], sds), position)[
            :, self._size
        ]
        return float(2 * middle - low - high)

    def compute_factors(self, position: np.ndarray) -> tuple[np.ndarray, int]:
        """Return each state's factors, and the state whose factors are 1."""
        indicators, coefficients = self._switches
        steps = _OPTIONS.difference_step * (np.arange(self._size) < indicators.size)
        second_differences = [
            self.compute_second_difference(
                self.set_state(position, state), position[coefficients.columns], steps
            )
            for state in range(self._switches.state_count)
        ]
        sizes = np.sqrt(np.abs(np.nan_to_num(second_differences, posinf=0, neginf=0)))
        included_state = len(sizes) - 1 - int(sizes[::-1].argmax())
        return np.where(
            steps > 0, sizes[:, None] / (sizes[included_state] or 1), 1.0
        ), included_state

    def compute_derivatives(
        self, point: np.ndarray, steps: np.ndarray, include_priors: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient and the nearest positive semidefinite negative Hessian."""
        centre, displacements = point[self._switches.coefficients.columns], np.diag(steps)

        def evaluate(offsets: np.ndarray) -> np.ndarray:
            cells = self._evaluate_cells(centre + offsets, point)
            return cells[:, 0 if include_priors else self._size : self._size + 1].sum(axis=1)

        (middle,) = evaluate(displacements[:1] * 0)
        forward = evaluate(displacements)
        backward = evaluate(-displacements)
        second_differences = np.diag(2 * middle - forward - backward)
        for row in range(1, self._size):
            second_differences[row, :row] = (
                forward[row]
                + forward[:row]
                - middle
                - evaluate(displacements[row] + displacements[:row])
            )
        eigenvalues, eigenvectors = np.linalg.eigh(
            np.nan_to_num(second_differences, posinf=0, neginf=0)
        )
        second_differences = eigenvectors * np.maximum(eigenvalues, 0) @ eigenvectors.T
        slopes = np.nan_to_num((forward - backward) / 2, posinf=0, neginf=0)
        return slopes / steps, second_differences / np.outer(steps, steps)
