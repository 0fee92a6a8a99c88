"""A model's prior, log densities and predictions at posterior draws, with no compilation."""

from collections.abc import Sequence
from math import isqrt, prod

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.distributions.continuous import FlatRV, HalfFlatRV
from pymc.distributions.multivariate import ZeroSumNormalRV
from pymc.logprob.basic import conditional_logp
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.basic import NormalRV

from custom_steps.toolkit import (
    BatchFunction,
    ForwardSampler,
    Graph,
    Target,
    get_default_transform,
    get_dims,
    get_private_distribution,
    inspection,
    read_variable,
    replace_variables,
)

PRIOR_DRAWS = 4000
# No array of draws by elements is larger than this: 160 MB.
MAX_VALUES = 20_000_000


class ModelDraws:
    """A model and its `posterior` draws. Arrays have a leading axis of the draws of all chains.

    Raises
    ------
    ValueError
        If the model has Potentials, or `posterior` does not match its free variables.
    """

    def __init__(self, model: pm.Model, posterior: xr.Dataset) -> None:
        if model.potentials:
            raise ValueError("the model's Potentials could be part of its prior or its likelihood")
        if missing := [rv.name for rv in model.free_RVs if rv.name not in posterior]:
            raise ValueError(f"the result has no draws of {missing}")
        self.model = model
        arrays = [read_variable(posterior[rv.name], model, rv.name) for rv in model.free_RVs]
        self._shapes = [array.shape[2:] for array in arrays]
        self._target = Target.from_model(model)
        expected = {variable.rv: tuple(variable.shape) for variable in self._target.variables}
        for rv, shape in zip(model.free_RVs, self._shapes, strict=True):
            if shape != expected[rv]:
                raise ValueError(f"the draws of {rv.name} have shape {shape}, not {expected[rv]}")
        self._points = _flatten_draws(arrays, sample_ndim=2)
        self._inputs = {rv: rv.type(rv.name) for rv in model.free_RVs}
        self._data = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}

    def read_observed(self) -> dict[str, np.ndarray]:
        """Return the values of each observed variable."""
        return {rv.name: pm.pytensorf.extract_obs_data(data) for rv, data in self._data.items()}

    def compute_log_prior(self) -> np.ndarray:
        """Return the log density of the top-level priors, which power-scaling perturbs."""
        variables = [rv for rv in self.model.free_RVs if _is_top_level(rv, self.model)]
        if not variables:
            raise ValueError("the model has no top-level prior")
        total = pt.add(*(density.sum() for density in self._build_log_densities(variables)))
        for rv, shape in zip(self.model.free_RVs, self._shapes, strict=True):
            is_cholesky = isinstance(rv.owner.op, get_private_distribution("LKJCholeskyCov"))
            if is_cholesky and rv in variables:
                total -= _build_cholesky_log_jacobian(self._inputs[rv], shape[0])
        return self._evaluate([total], self._points)[0]

    def compute_log_likelihood(self) -> np.ndarray:
        """Return the log density of each observation."""
        outputs = self._evaluate(self._build_log_densities(list(self._data)), self._points)
        return _flatten_draws(outputs, sample_ndim=1)

    def draw_predictive(self, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Draw each observed variable at `count` evenly spaced posterior draws."""
        points = self._points[np.linspace(0, len(self._points) - 1, count, dtype=int)]
        outputs = self._evaluate(replace_variables(list(self._data), self._inputs), points, rng)
        return {rv.name: output for rv, output in zip(self._data, outputs, strict=True)}

    def draw_prior(self, names: Sequence[str], rng: np.random.Generator) -> xr.Dataset:
        """Draw those of the named variables whose prior is proper and as PyMC would draw it."""
        model, free = self.model, set(self.model.free_RVs)
        parents = {
            name: set(ancestors([model[name]], self._data))
            for name in names
            if name in model.named_vars
        }
        names = [
            name
            for name, graph in parents.items()
            if all(_can_draw(rv, model) for rv in graph & free) and graph & free
        ]
        if not names:
            return xr.Dataset()
        required = free & set().union(*(parents[name] for name in names))
        variables = [variable for variable in self._target.variables if variable.rv in required]
        shapes = [variable.shape for variable in variables]
        count = min(PRIOR_DRAWS, MAX_VALUES // sum(map(prod, shapes)))
        values = ForwardSampler(self._target, variables).draw(rng, count, invalid_as_nan=True)
        outputs = replace_variables([model[name] for name in names], self._inputs | self._data)
        function = BatchFunction([self._inputs[v.rv] for v in variables], shapes, outputs)
        arrays = function(_flatten_draws([values[v.name] for v in variables], sample_ndim=1))
        prior = xr.Dataset(
            {
                name: (["chain", "draw", *get_dims(model, name, array.ndim - 1)], array[None])
                for name, array in zip(names, arrays, strict=True)
            }
        )
        labels = {dim: model.coords.get(dim) for dim in prior.dims}
        return prior.assign_coords(
            {dim: np.array(x) for dim, x in labels.items() if np.ndim(x) == 1}
        )

    def _build_log_densities(self, variables: list[Graph]) -> list[Graph]:
        values = self._inputs | self._data
        densities = conditional_logp(values)
        return [densities[values[rv]] for rv in variables]

    def _evaluate(
        self, outputs: list[Graph], points: np.ndarray, rng: np.random.Generator | None = None
    ) -> list[np.ndarray]:
        entropy = int(rng.integers(2**63)) if rng else 0
        function = BatchFunction(list(self._inputs.values()), self._shapes, outputs)
        return function(points, lambda index: [entropy, index])


def _flatten_draws(arrays: Sequence[np.ndarray], sample_ndim: int) -> np.ndarray:
    """Concatenate `arrays` into a matrix with a row for each draw."""
    matrices = [array.reshape(prod(array.shape[:sample_ndim]), -1) for array in arrays]
    return np.hstack(matrices, dtype=float)


def _build_cholesky_log_jacobian(packed: Graph, length: int) -> Graph:
    """Return the part of LKJCholeskyCov's log density that is not that of sds and correlations.

    Power-scaling it would make even a flat prior look informative.
    """
    rows, columns = np.tril_indices(size := isqrt(2 * length))
    index, diagonal = np.arange(size), np.flatnonzero(rows == columns)
    sds = pt.sqrt(pt.dot((index[:, None] == rows).astype(float), packed**2))
    return pt.sum((size - index) * pt.log(packed[diagonal] / sds) - index * pt.log(sds))


def _can_draw(rv: Graph, model: pm.Model) -> bool:
    """Return whether `rv` is proper, and no transform such as ``ordered`` restricts it."""
    transform = model.rvs_to_transforms[rv]
    is_default = transform is None or type(transform) is type(get_default_transform(rv))
    return is_default and not isinstance(rv.owner.op, FlatRV | HalfFlatRV)


def _is_top_level(rv: Graph, model: pm.Model) -> bool:
    """Return whether `rv` has a fixed prior, and is not the latent effects of a hierarchy.

    Non-centred effects are recognised as a normal array that another variable multiplies.
    """
    others = set(model.free_RVs) - {rv}
    if others.intersection(ancestors(rv.owner.inputs)):
        return False
    if not (rv.ndim and isinstance(rv.owner.op, NormalRV | ZeroSumNormalRV)):
        return True
    for node in ancestors(model.observed_RVs):
        if inspection.get_op_name(node) in ("Mul", "Dot"):
            factors = [set(ancestors([factor], model.free_RVs)) for factor in node.owner.inputs]
            has_effects = any(rv in factor and not factor & others for factor in factors)
            if has_effects and any(factor & others for factor in factors):
                return False
    return True
