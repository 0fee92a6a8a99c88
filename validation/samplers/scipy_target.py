"""A SciPy distribution as the target of a test."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .testbed import Values, label_elements

# The cube root of the machine epsilon balances a central difference's two errors.
_RELATIVE_STEP = 6e-6


def is_scipy_distribution(target: object) -> bool:
    """Return whether something has SciPy's methods for drawing, in the old style or the new."""
    return any(hasattr(target, name) for name in ("logpdf", "logpmf")) and any(
        hasattr(target, name) for name in ("rvs", "sample")
    )


class ScipyTarget:
    """A `Testbed` with no data, whose rows are draws on the distribution's constrained scale."""

    def __init__(self, distribution: Any) -> None:
        self._distribution = distribution
        if callable(distribution):
            raise TypeError("Freeze the distribution with its parameters, as in stats.norm(0, 1).")
        family = type(getattr(distribution, "dist", distribution)).__name__
        if family.startswith(("vonmises_gen", "vonmises_fisher", "dirichlet_", "wish", "invwish")):
            raise ValueError(
                "A kernel's x is unconstrained, but this distribution is on a circle, a sphere, a "
                "simplex or a cone. Write it as a PyMC model, which maps it to the real numbers."
            )
        rng = np.random.default_rng(0)
        example = self._sample(rng, None)
        # Distributions in the new style have both methods, and an infinite density if discrete.
        discrete = (
            not hasattr(distribution, "logpdf") or np.isposinf(distribution.logpdf(example)).all()
        )
        self._log_density = distribution.logpmf if discrete else distribution.logpdf
        self._shape = np.shape(example)
        # Parameters that are arrays make independent elements, which SciPy counts in a `size`.
        self._elements = (
            np.shape(self._log_density(example)) if hasattr(distribution, "rvs") else ()
        )
        self.size = self.dimension = np.size(example)
        self.coordinates = label_elements("x", self._shape)
        self.real = [] if discrete else list(range(self.size))
        rows = self.draw(rng, 1000)
        if not np.isfinite(self.log_density(rows)).all():
            raise ValueError("The distribution's log density is not finite at its own draws.")
        self._steps = _RELATIVE_STEP * np.ptp(np.quantile(rows, [0.25, 0.75], axis=0), axis=0)

    def _sample(self, rng: np.random.Generator, size: tuple[int, ...] | None) -> np.ndarray:
        if not hasattr(self._distribution, "rvs"):
            return self._distribution.sample(size or (), rng=rng)
        options = {} if size is None else {"size": size if size[1:] else size[0]}
        return self._distribution.rvs(random_state=rng, **options)

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return np.asarray(self._sample(rng, (count, *self._elements)), float).reshape(count, -1)

    def log_density(self, rows: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            terms = self._log_density(rows.reshape(len(rows), *self._shape))
        return np.reshape(terms, (len(rows), -1)).sum(axis=1)

    def log_density_at(self, row: np.ndarray) -> float:
        return self.log_density(row[None])[0]

    def gradient_at(self, row: np.ndarray) -> np.ndarray:
        return self._compute_gradients(row[None])[0]

    def traced_log_density(self) -> Callable[[Any], Any]:
        from .jax_runner import make_traceable

        return make_traceable(self.log_density, self._compute_gradients)

    def constrain(self, points: np.ndarray) -> Values:
        return {"x": points.reshape(len(points), *self._shape)}

    def quantities(self, rows: np.ndarray) -> Values:
        return self.constrain(rows) | {"log density": self.log_density(rows)}

    def _compute_gradients(self, rows: np.ndarray) -> np.ndarray:
        """Take central differences, which count as zero outside the support."""
        if not self.real:
            return np.zeros_like(rows)
        offsets = np.vstack([np.diag(self._steps), -np.diag(self._steps)])
        values = self.log_density((rows[:, None] + offsets).reshape(-1, self.size))
        up, down = np.hsplit(values.reshape(len(rows), -1), 2)
        with np.errstate(invalid="ignore"):
            return np.nan_to_num((up - down) / (2 * self._steps), posinf=0, neginf=0)
