"""A density of continuous coordinates whose integral is the model's."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import prod

import numpy as np

from custom_steps.toolkit import Target

from ..averages import Estimate

LogDensity = Callable[[np.ndarray], np.ndarray]

_EVALUATIONS_PER_STRIDE, _MAX_STRIDE = 4, 4
"""With this thinning, evaluating an expensive integrand costs about as much as sampling did."""
_MIN_DRAWS, _MIN_DRAWS_PER_COORDINATE = 2000, 250


@dataclass(frozen=True)
class Integrand:
    """An unnormalised density for the estimators to integrate, with draws from it."""

    draws: np.ndarray
    """Of shape (chains, draws, size)."""
    columns: np.ndarray
    """The column of the target that corresponds to each coordinate."""
    log_density: LogDensity
    correction: Estimate = field(default=Estimate(0.0))
    """The quadrature's bias correction to the log integral, with any warnings."""

    @classmethod
    def from_marginal(
        cls, removed: np.ndarray, points: np.ndarray, log_marginal: LogDensity
    ) -> Integrand:
        """Drop the `removed` columns, given a `log_marginal` of full points that ignores them."""
        columns, template = np.setdiff1d(np.arange(points.shape[-1]), removed), points[0, 0]

        def log_density(rows: np.ndarray) -> np.ndarray:
            full_points = np.tile(template, (len(rows), 1))
            full_points[:, columns] = rows
            return log_marginal(full_points)

        return cls(points[..., columns], columns, log_density)

    def thin(self, evaluation_count: int) -> Integrand:
        """Thin the draws, given that the integrand costs `evaluation_count` model evaluations."""
        chain_count, draw_count, size = self.draws.shape
        min_draws = max(_MIN_DRAWS, _MIN_DRAWS_PER_COORDINATE * size, 12 * chain_count)
        max_stride = min(round(evaluation_count / _EVALUATIONS_PER_STRIDE), _MAX_STRIDE)
        stride = max(min(chain_count * draw_count // min_draws, max_stride), 1)
        return replace(self, draws=self.draws[:, ::stride])

    def get_names(self, target: Target) -> list[str]:
        """Return the name of each coordinate's variable."""
        ends = [variable.columns.stop for variable in target.variables]
        return [target.variables[k].name for k in np.searchsorted(ends, self.columns, "right")]


def select_evenly(points: np.ndarray, count: int) -> np.ndarray:
    """Return up to `count` rows of `points`, evenly spaced over all chains."""
    rows = points.reshape(prod(points.shape[:-1]), points.shape[-1])  # There may be no columns.
    return rows[np.linspace(0, len(rows) - 1, min(count, len(rows))).astype(int)]
