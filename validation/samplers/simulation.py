"""Draw parameters and data together, and give a sampler a model that holds the drawn data."""

from collections.abc import Callable
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.continuous import FlatRV, HalfFlatRV
from pymc.distributions.simulator import SimulatorRV
from pymc.initial_point import make_initial_point_fn
from pymc.model.core import BaseModel
from pymc.model.fgraph import clone_model
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.compile import SharedVariable
from pytensor.graph import ancestors
from pytensor.graph.traversal import toposort
from pytensor.tensor.shape import Shape

from custom_steps.toolkit import (
    Coordinates,
    ForwardSampler,
    Graph,
    NumpyFunction,
    RandomFunction,
    Target,
    get_plain_model,
)

from .testbed import Values, label_elements


class Joint(Coordinates):
    """A model's joint distribution. A row holds the unconstrained parameters, then the data."""

    def __init__(self, model: pm.Model) -> None:
        if not isinstance(model, BaseModel):
            raise TypeError(f"model must be a PyMC model, not {model!r}")
        self.original = model
        _check_generative(get_plain_model(model))
        joint = _copy_model(model)
        point = _get_example_point(joint)
        parameters = len(joint.free_RVs)
        while joint.observed_RVs:
            rv = joint.observed_RVs.pop(0)
            joint.free_RVs.append(rv)
            joint.create_value_var(rv, transform=None, default_transform=None)
        super().__init__(joint, point)
        self.parameters, self.data = self.variables[:parameters], self.variables[parameters:]
        self.dimension = self.parameters[-1].columns.stop
        """How many columns the parameters take."""
        self.coordinates = [
            x for v in self.parameters for x in label_elements(v.name, v.value_shape)
        ]
        columns = np.arange(self.dimension)
        self.real = [int(i) for v in self.parameters if not v.discrete for i in columns[v.columns]]
        """The columns of the continuous parameters."""
        self._discrete_columns = sorted(set(range(self.dimension)) - set(self.real))
        self._log_density = [joint.logp()]
        self._ancestral = ForwardSampler(self, self.variables)

    def __reduce__(self) -> tuple[Any, ...]:
        return Joint, (self.original,)

    def log_density(self, rows: np.ndarray) -> np.ndarray:
        """Evaluate the joint log density, Jacobians included."""
        return self.evaluate(self._log_density, rows)[0]

    def log_density_at(self, row: np.ndarray) -> float:
        """Evaluate it at one row, in compiled code."""
        if self._discrete_columns and (row[self._discrete_columns] % 1).any():
            return -np.inf
        return self._target.log_density(row[None])[0]

    def gradient_at(self, row: np.ndarray) -> np.ndarray:
        """Evaluate its gradient in the parameters at one row."""
        return self._target.evaluate_gradient(row)[1][: self.dimension]

    @cached_property
    def _target(self) -> Target:
        return Target.from_model(self.model)

    def traced_log_density(self) -> Callable[[Any], Any]:
        """Return the log density as a JAX function of one row."""
        from pymc.sampling.jax import get_jaxified_graph

        row = pt.vector("row", dtype="float64", shape=(self.size,))
        (graph,) = self.substitute_vector(self._log_density, row)
        # PyMC checks no parameters in JAX, where an invalid one gives NaN.
        possible = ~pt.isnan(graph) & pt.eq(row[np.array(self._discrete_columns, int)] % 1, 0).all()
        function = get_jaxified_graph([row], [pt.where(possible, graph, -np.inf)])
        return lambda row: function(row)[0]

    def quantities(self, rows: np.ndarray) -> Values:
        """Return the parameters and the model's log densities."""
        results = self.evaluate(list(self._quantities.values()), rows)
        return dict(zip(self._quantities, results, strict=True))

    @cached_property
    def _quantities(self) -> dict[str, Graph]:
        model = self.model
        graphs = {variable.name: self.expressions[variable.name] for variable in self.parameters}
        graphs["log prior"] = model.logp(
            [variable.rv for variable in self.parameters], jacobian=False
        )
        if self.data:
            graphs["log likelihood"] = model.logp([variable.rv for variable in self.data])
            graphs["log posterior"] = model.logp()
        return graphs

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draw independent rows, rejecting those that a transform such as `ordered` excludes."""
        kept = np.empty((0, self.size))
        while len(kept) < count:
            rows = self.unconstrain(self._ancestral.draw(rng, max(count, 500)))
            possible = np.isfinite(rows).all(axis=1) & np.isfinite(self.log_density(rows))
            if possible.mean() < 0.01:
                raise ValueError(
                    "The model cannot be simulated: its density is zero at over 99% of the draws "
                    f"of {', '.join(variable.name for variable in self.variables)}."
                )
            kept = np.vstack([kept, rows[possible]])
        return kept[:count]


class Replica:
    """A copy of a model whose observed data are shared variables, to be set from a row."""

    def __init__(self, model: pm.Model) -> None:
        self.model = copy = _copy_model(model)
        example = _get_example_point(copy)
        ends = list(accumulate((value.size for value in example.values()), initial=0))
        layout = [
            (name, slice(start, start + value.size), value.shape, value.dtype)
            for (name, value), start in zip(example.items(), ends, strict=False)
        ]
        parameters = len(copy.free_RVs)
        self.size = ends[parameters]
        self._parameters = layout[:parameters]
        self._data = [
            (self._get_shared_data(copy[name], example[name]), columns, shape)
            for name, columns, shape, _ in layout[parameters:]
        ]

    def _get_shared_data(self, rv: Graph, value: np.ndarray) -> Graph:
        """Return the shared variable that the observations of `rv` will be read from."""
        model, observed = self.model, self.model.rvs_to_values[rv]
        # A sampler may read a `pm.Data` by name. It can hold the draws if it has no other use.
        shapes = [node.out for node in toposort(model.basic_RVs) if isinstance(node.op, Shape)]
        others = [model.rvs_to_values[other] for other in model.observed_RVs if other is not rv]
        in_use = set(ancestors([*model.basic_RVs, *others], blockers=shapes))
        for data in {v for v in model.data_vars if isinstance(v, SharedVariable)} - in_use:
            same = observed is data or pytensor.graph.basic.equal_computations(
                [observed], [data.astype(rv.dtype)]
            )
            if same and np.can_cast(rv.dtype, data.dtype, "same_kind"):
                return data
        shared_data = pytensor.shared(value, name=rv.name, shape=value.shape)
        observed = rv.type.filter_variable(shared_data)
        model.rvs_to_values[rv] = rv.tag.observations = observed
        model.values_to_rvs[observed] = rv
        return shared_data

    def set_data(self, row: np.ndarray) -> None:
        """Make the row's data the observations."""
        for shared_data, columns, shape in self._data:
            shared_data.set_value(
                row[columns].reshape(shape).astype(shared_data.dtype), borrow=True
            )

    def point(self, row: np.ndarray) -> Values:
        """Return the row's parameters as a new PyMC point."""
        return {
            name: row[columns].reshape(shape).astype(dtype)
            for name, columns, shape, dtype in self._parameters
        }

    def ravel(self, point: Values, row: np.ndarray) -> None:
        """Copy a PyMC point into a row."""
        for name, columns, _, _ in self._parameters:
            row[columns] = np.ravel(point[name])


def _copy_model(model: pm.Model) -> pm.Model:
    model = get_plain_model(model)
    # `clone_model` refuses initial values, and `copy.copy` would call it.
    bare = object.__new__(type(model))
    vars(bare).update(vars(model), rvs_to_initial_values={})
    copy = clone_model(bare)
    copy.check_bounds = model.check_bounds
    for name in ("free_RVs", "observed_RVs"):
        setattr(copy, name, [copy[rv.name] for rv in getattr(model, name)])
    for rv, value in model.rvs_to_initial_values.items():
        if not isinstance(value, pytensor.graph.Variable):
            copy.rvs_to_initial_values[copy[rv.name]] = value
    return copy


def _get_example_point(model: pm.Model) -> Values:
    """Return an initial point and then the observations, for their shapes and types."""
    point = make_initial_point_fn(model=model)(0)
    values = {value.name: np.asarray(point[value.name]) for value in model.value_vars}
    observations = [model.rvs_to_values[rv] for rv in model.observed_RVs]
    for rv, data in zip(model.observed_RVs, NumpyFunction([], observations)(), strict=True):
        values[rv.name] = data
    return values


def _check_generative(model: pm.Model) -> None:
    if not model.free_RVs:
        raise ValueError("The model has no free variables to sample.")
    kinds = {
        FlatRV: "Flat",
        HalfFlatRV: "HalfFlat",
        MinibatchRandomVariable: "scaled by total_size",
        SimulatorRV: "a Simulator",
    }
    causes = [f"{potential.name} is a Potential" for potential in model.potentials]
    for rv in model.basic_RVs:
        causes += [f"{rv.name} is {kinds[kind]}" for kind in kinds if isinstance(rv.owner.op, kind)]
    if causes:
        raise ValueError(
            f"The model cannot be simulated: {'; '.join(causes)}. The test draws parameters and "
            "data from the model, so each of its terms must be a proper distribution."
        )
    for rv in _sort_topologically(model.basic_RVs):
        try:
            RandomFunction([], [rv])(np.random.default_rng(0))
        except (NotImplementedError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise ValueError(f"The model cannot be simulated at {rv.name}: {reason}") from error


def _sort_topologically(rvs: list[Graph]) -> list[Graph]:
    return [out for node in toposort(rvs) for out in node.outputs if out in set(rvs)]
