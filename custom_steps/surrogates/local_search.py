"""Trust-region maximisation that spends few simulator calls.

Where the outputs are visible, the Hessian is that of the exact density with the simulator
linearised, which generalises Levenberg-Marquardt (Moré 1978) to any likelihood. Where the simulator
returns the log likelihood itself, the Hessian is built by BFGS updates. A maximisation is a
generator of the points that it needs, so that many can share each batch of calls.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from custom_steps.surrogates.split_density import Evaluations, SplitDensity

type Coroutine[T] = Generator[np.ndarray, Evaluations, T]
"""Yields rows of points, and receives their evaluations."""

_DAMPINGS = np.append(0, np.geomspace(1e-2, 1e16, 145))


@dataclass(frozen=True)
class LocalSearchOptions:
    """The settings of a `LocalSearch`. Radii are in units of the prior's spread."""

    difference_step: float = 0.3
    """In standard deviations: large enough to smooth the noise of an ODE solver."""
    step_range: tuple[float, float] = (1e-9, 0.02)
    first_step: float = 0.002
    first_radius: float = 0.5
    max_radius: float = 4.0
    trial_factors: tuple[float, ...] = (1.0, 1 / 3, 1 / 9)
    radius_growth: float = 3.0
    max_backtracks: int = 3
    min_curvature: float = 0.05
    """In units of the prior's precision. It keeps flat directions finite."""
    tolerance: float = 0.05
    max_iterations: int = 40
    max_secant_iterations: int = 100
    max_profile_iterations: int = 10


class Iterate(NamedTuple):
    """A point with its log density, and the precision matrix of the normal fitted there."""

    point: np.ndarray
    log_density: float
    precision: np.ndarray

    @property
    def log_mass(self) -> float:
        """The Laplace approximation of the log mass, up to a constant."""
        return self.log_density - np.linalg.slogdet(self.precision)[1] / 2

    def get_squared_distance(self, point: np.ndarray) -> float:
        """Return the squared Mahalanobis distance of `point`."""
        return float((point - self.point) @ self.precision @ (point - self.point))


class LocalSearch:
    """Maximises `density`, whose coordinates vary a priori by about `scales`."""

    def __init__(
        self,
        density: SplitDensity,
        scales: np.ndarray,
        has_visible_outputs: bool,
        options: LocalSearchOptions = LocalSearchOptions(),
    ) -> None:
        self._density, self._scales, self._options = density, scales, options
        self._has_visible_outputs, self._is_read = has_visible_outputs, density.is_read

    def maximise(
        self, current: Evaluations, should_stop: Callable[[list[Iterate]], bool]
    ) -> Coroutine[Iterate]:
        """Ascend from the one row of `current`, until convergence or `should_stop(path)`."""
        options, visible = self._options, self._has_visible_outputs
        radius, path, gradient = options.first_radius, list[Iterate](), np.empty(0)
        precision = np.diag((options.difference_step / options.first_step / self._scales) ** 2)
        for _ in range(options.max_iterations if visible else options.max_secant_iterations):
            if visible:
                current = self.profile(current)
                gradient, hessian = yield from self._linearise(current, precision)
            else:
                previous = (path[-1].point, gradient) if path else None
                gradient, hessian = yield from self._update_secant(current, precision, previous)
            precision = self._regularise(hessian, self._scales)
            path.append(Iterate(current.points[0], float(current.log_densities[0]), precision))
            newton_step = np.linalg.solve(precision, gradient)
            gains = np.diff([iterate.log_density for iterate in path[-4:]])
            is_stalled = len(gains) == 3 and gains.sum() < options.tolerance
            is_converged = gradient @ newton_step / 2 < options.tolerance
            if is_stalled or (is_converged and (visible or len(path) > 3)) or should_stop(path):
                break
            radius = min(radius, float(np.linalg.norm(newton_step / self._scales)))
            for _ in range(options.max_backtracks):
                radii = radius * np.array(options.trial_factors)
                steps = _solve_trust_regions(gradient, precision, self._scales, radii)
                trials = yield current.points + steps
                best = int(trials.log_densities.argmax())
                if trials.log_densities[best] > current.log_densities[0]:
                    current = trials.take(slice(best, best + 1))
                    radius = min(options.radius_growth * radii[best], options.max_radius)
                    break
                radius = radii[-1] / options.radius_growth
            else:
                break
        return Iterate(current.points[0], float(current.log_densities[0]), precision)

    def profile(self, current: Evaluations) -> Evaluations:
        """Maximise over the coordinates that the simulator does not read, which needs no call."""
        is_free, options = ~self._is_read, self._options
        scales, radii = self._scales[is_free], options.max_radius * 0.5 ** np.arange(10)

        def evaluate_offsets(offsets: np.ndarray) -> Evaluations:
            points = np.repeat(current.points, len(offsets), axis=0)
            points[:, is_free] += offsets
            outputs = np.broadcast_to(current.outputs, (len(points), current.outputs.size))
            return Evaluations(points, outputs, self._density.compute_log_density(points, outputs))

        for _ in range(options.max_profile_iterations if is_free.any() else 0):
            gradient, hessian = _differentiate(
                lambda offsets: evaluate_offsets(offsets).log_densities, options.first_step * scales
            )
            steps = _solve_trust_regions(gradient, self._regularise(hessian, scales), scales, radii)
            # Newton's step is too short for the logarithm of a scale that is far too small.
            trials = evaluate_offsets(np.vstack([steps, 3 * steps[:1], 9 * steps[:1]]))
            best = int(trials.log_densities.argmax())
            if (gain := trials.log_densities[best] - current.log_densities[0]) > 0:
                current = trials.take(slice(best, best + 1))
            if not gain > 1:
                break
        return current

    def _linearise(
        self, current: Evaluations, precision: np.ndarray
    ) -> Coroutine[tuple[np.ndarray, np.ndarray]]:
        options, is_read = self._options, self._is_read
        relative_steps = options.difference_step / np.sqrt(np.diag(precision)) / self._scales
        steps = np.clip(relative_steps, *options.step_range) * self._scales
        offsets = np.diag(steps)[is_read]
        changes = (yield current.points + offsets).outputs - current.outputs
        if (failed := ~np.isfinite(changes).all(axis=1)).any():
            changes[failed] = current.outputs - (yield current.points - offsets[failed]).outputs
        jacobian = np.where(np.isfinite(changes), changes, 0) / steps[is_read, None]

        def evaluate_linearised(offsets: np.ndarray) -> np.ndarray:
            outputs = current.outputs + offsets[:, is_read] @ jacobian
            return self._density.compute_log_density(current.points + offsets, outputs)

        return _differentiate(evaluate_linearised, steps / 4)

    def _update_secant(
        self,
        current: Evaluations,
        precision: np.ndarray,
        previous: tuple[np.ndarray, np.ndarray] | None,
    ) -> Coroutine[tuple[np.ndarray, np.ndarray]]:
        """Measure the slope and curvature along each whitened axis, then apply a BFGS update."""
        # With this triangular basis, an axis of an unread coordinate needs no call.
        order = np.argsort(~self._is_read, kind="stable")
        basis = np.empty_like(precision)
        basis[order] = np.linalg.cholesky(np.linalg.inv(precision)[np.ix_(order, order)])
        lengths = np.linalg.norm(basis / self._scales[:, None], axis=0)
        steps = np.minimum(self._options.difference_step, self._options.step_range[1] / lengths)
        offsets = (basis * steps).T
        neighbours = yield current.points + np.vstack([offsets, -offsets])
        forward, backward = neighbours.log_densities.reshape(2, -1) - current.log_densities
        slopes, curvatures = (forward - backward) / 2 / steps, -(forward + backward) / steps**2
        # At a boundary of the support, use the one-sided difference if it points inwards.
        is_interior = np.isfinite(curvatures)
        inward = (np.maximum(forward, 0) - np.maximum(backward, 0)) / steps
        inverse = np.linalg.inv(basis)
        gradient = np.where(is_interior, slopes, inward) @ inverse
        curvatures = np.clip(np.abs(curvatures), 0.1 if previous else 1e-12, 1e12)
        hessian = inverse.T @ (np.where(is_interior, curvatures, 1)[:, None] * inverse)
        if previous is not None:
            step, change = current.points[0] - previous[0], previous[1] - gradient
            if step @ change > 0.01 * (step @ (image := hessian @ step)):
                hessian += np.outer(change, change) / (step @ change)
                hessian -= np.outer(image, image) / (step @ image)
        return gradient, hessian

    def _regularise(self, hessian: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """Return a positive definite matrix with the absolute curvatures of `hessian`."""
        curvatures, axes = np.linalg.eigh(hessian * np.outer(scales, scales))
        floor = max(self._options.min_curvature, 1e-14 * np.abs(curvatures).max())
        return (axes * np.maximum(np.abs(curvatures), floor)) @ axes.T / np.outer(scales, scales)


def _differentiate(
    evaluate_offsets: Callable[[np.ndarray], np.ndarray], steps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradient and the negative Hessian at an offset of zero, by central differences."""
    size, axes = len(steps), np.diag(steps)
    rows, columns = np.triu_indices(size, k=1)
    offsets = np.vstack([axes, axes[rows] + axes[columns]])
    values = evaluate_offsets(np.vstack([offsets, -offsets, np.zeros(size)]))
    forward, backward = values[:-1].reshape(2, -1) - values[-1]
    sums = forward + backward
    hessian = np.diag(-sums[:size])
    hessian[rows, columns] = hessian[columns, rows] = (sums[rows] + sums[columns] - sums[size:]) / 2
    gradient, hessian = (forward - backward)[:size] / 2 / steps, hessian / np.outer(steps, steps)
    return np.where(np.abs(gradient) < 1e100, gradient, 0), np.where(
        np.abs(hessian) < 1e100, hessian, 0
    )


def _solve_trust_regions(
    gradient: np.ndarray, precision: np.ndarray, scales: np.ndarray, radii: np.ndarray
) -> np.ndarray:
    """Return, for each of `radii`, the least damped Newton step of about that scaled length."""
    curvatures, axes = np.linalg.eigh(precision * np.outer(scales, scales))
    dampings = _DAMPINGS[:, None] * max(1, 1e-12 * curvatures[-1])
    steps = (gradient * scales) @ axes / (np.abs(curvatures) + dampings)
    is_too_long = np.linalg.norm(steps, axis=1) > 1.001 * radii[:, None]
    return steps[np.minimum(is_too_long.sum(axis=1), len(steps) - 1)] @ axes.T * scales
