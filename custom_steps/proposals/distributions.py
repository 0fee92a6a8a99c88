"""SciPy's and PyMC's distributions behind one interface, with one draw in each row."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pymc.logprob.abstract import MeasurableOp
from pytensor.graph import ancestors

from custom_steps.target.coordinates import nudge_towards
from custom_steps.target.forward import RandomFunction
from custom_steps.target.graphs import NumpyFunction


class Distribution:
    """What an independence proposal needs of a distribution."""

    name: str
    discrete: bool
    exact_support = False
    """Whether `covers` is exact even where the density underflows."""

    def __init__(self, dist: Any) -> None:
        self._dist = dist

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draw `count` rows."""
        values = np.reshape(self._draw(rng, count), (count, -1)).astype(float)
        if self.discrete:
            return values
        # Beta(0.05, 0.05) rounds 8% of its draws to 1. They represent the mass next to the bound.
        on_bound = ~np.isfinite(self.log_density(values))
        if on_bound.any():
            sample = np.reshape(self._draw(np.random.default_rng(0), 100), (100, -1))
            values[on_bound] = nudge_towards(values[on_bound], sample.mean(axis=0))
        return values

    def covers(self, values: np.ndarray) -> np.ndarray:
        """Return a mask of the rows of `values` that are in the support."""
        return self.log_density(values) > -np.inf

    def log_density(self, values: np.ndarray) -> np.ndarray:
        """Return the log density of each row of `values`."""
        raise NotImplementedError

    def _draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        raise NotImplementedError


class ScipyUnivariate(Distribution):
    """A frozen distribution of numbers, whose parameters may be arrays."""

    exact_support = True

    def __init__(self, dist: Any) -> None:
        super().__init__(dist)
        self.name, self.discrete = self._get_name_and_discreteness()
        self._shape = np.shape(dist.median())
        if np.isnan(dist.support()).any():
            raise ValueError(f"The proposal {self.name} has invalid parameters")

    def _get_name_and_discreteness(self) -> tuple[str, bool]:
        dist = self._dist
        arguments = [*map(str, dist.args), *(f"{key}={value}" for key, value in dist.kwds.items())]
        return f"{dist.dist.name}({', '.join(arguments)})", hasattr(dist, "logpmf")

    def _draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return self._dist.rvs(size=(count, *self._shape), random_state=rng)

    def log_density(self, values: np.ndarray) -> np.ndarray:
        function = self._dist.logpmf if self.discrete else self._dist.logpdf
        return function(values.reshape(-1, *self._shape)).reshape(values.shape).sum(axis=1)

    def covers(self, values: np.ndarray) -> np.ndarray:
        lower, upper = self._dist.support()
        shaped = values.reshape(-1, *self._shape)
        return ((lower <= shaped) & (shaped <= upper)).reshape(values.shape).all(axis=1)


class ScipyRandomVariable(ScipyUnivariate):
    """One of SciPy's newer distribution objects, such as ``scipy.stats.Normal()``."""

    def _get_name_and_discreteness(self) -> tuple[str, bool]:
        # They all have both densities, and only a discrete one has mass at its median.
        return str(self._dist), bool(np.any(self._dist.pmf(self._dist.median()) > 0))

    def _draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return self._dist.sample(count, rng=rng)


class ScipyMultivariate(Distribution):
    """A frozen distribution of vectors or matrices."""

    def __init__(self, dist: Any) -> None:
        super().__init__(dist)
        self.name = type(dist).__name__.removesuffix("_frozen")
        self.discrete = hasattr(dist, "logpmf")
        self._shape = self._draw(np.random.default_rng(0), 2).shape[1:]

    def _draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return self._dist.rvs(size=count, random_state=rng)

    def log_density(self, values: np.ndarray) -> np.ndarray:
        shaped = values.reshape(-1, *self._shape)
        if self.name == "dirichlet":  # The only one that raises outside its support
            inside = (values > 0).all(axis=1) & np.isclose(values.sum(axis=1), 1, 0, 1e-10)
            safe = np.where(inside[:, None], values, 1 / values.shape[1])
            return np.where(inside, self._dist.logpdf(safe.T), -np.inf)
        if self.name.endswith("wishart"):
            shaped = np.moveaxis(shaped, 0, -1)
        return np.ravel(self._dist.logpmf(shaped) if self.discrete else self._dist.logpdf(shaped))


class PymcDistribution(Distribution):
    """The result of a PyMC distribution's ``.dist()``."""

    def __init__(self, dist: Any) -> None:
        super().__init__(dist)
        self.name = getattr(dist.owner.op, "name", None) or type(dist.owner.op).__name__
        self.discrete = not dist.dtype.startswith("float")
        if any(node.name and isinstance(_get_op(node), MeasurableOp) for node in ancestors([dist])):
            raise ValueError(
                "An independence proposal cannot be, or depend on, a variable of the model. "
                "Use .dist() with fixed parameters, or FromPrior()."
            )
        count = pt.lscalar("count")
        batch = change_dist_size(dist, count, expand=True)
        self._random = RandomFunction([count], [batch])
        self._shape = self._draw(np.random.default_rng(0), 1).shape[1:]
        values = batch.type()
        self._log_density = NumpyFunction([count, values], [pm.logp(batch, values)])

    def _draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return self._random(rng, count)[0]

    def log_density(self, values: np.ndarray) -> np.ndarray:
        shaped = values.reshape(-1, *self._shape).astype(self._dist.dtype)
        return self._log_density(len(values), shaped)[0].reshape(len(values), -1).sum(axis=1)


def _get_op(graph: Any) -> object:
    return getattr(getattr(graph, "owner", None), "op", None)


def wrap_distribution(dist: Any) -> Distribution:
    """Wrap a frozen SciPy distribution or a PyMC ``.dist()``."""
    if isinstance(_get_op(dist), MeasurableOp):
        return PymcDistribution(dist)
    if hasattr(dist, "rvs") and not callable(dist):
        return ScipyUnivariate(dist) if hasattr(dist, "kwds") else ScipyMultivariate(dist)
    if hasattr(dist, "iccdf") and not callable(dist):
        return ScipyRandomVariable(dist)
    raise TypeError(
        "An independence proposal is a frozen SciPy distribution, such as scipy.stats.beta(2, 2), "
        f"or a PyMC one, such as pm.Beta.dist(2, 2), not {dist!r}"
    )
