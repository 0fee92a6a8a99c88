"""A model's initial point, and ancestral sampling of its variables in batches."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc import Model
from pymc.distributions.custom import CustomDistRV
from pymc.distributions.multivariate import CARRV
from pymc.distributions.shape_utils import change_dist_size
from pymc.distributions.simulator import SimulatorRV
from pymc.distributions.timeseries import GARCH11RV, AutoRegressiveRV
from pymc.distributions.truncated import TruncatedRV
from pymc.initial_point import convert_str_to_rv_dict, make_initial_point_expression
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.rewriting import inline_ofg_node
from pytensor.graph import Apply, ancestors, vectorize_graph
from pytensor.graph.traversal import toposort
from pytensor.raise_op import Assert
from pytensor.scan.op import Scan
from pytensor.tensor.random.op import RandomVariable, RNGConsumerOp
from pytensor.tensor.shape import Shape

from custom_steps.target.batchability import Batchability
from custom_steps.target.batches import RandomFunction, is_generator
from custom_steps.target.coordinates import Coordinates, Variable
from custom_steps.target.graphs import Graph, replace_variables
from custom_steps.target.traversal import rebuild_graphs

Values = dict[str, np.ndarray]


def make_initial_point_function(
    model: Model, overrides: dict[str, Any]
) -> Callable[[int], dict[str, np.ndarray]]:
    """Return PyMC's initial point as a function of a seed. Unlike PyMC's, it compiles no C."""
    graphs = make_initial_point_expression(
        free_rvs=model.free_RVs,
        rvs_to_transforms=model.rvs_to_transforms,
        initval_strategies=model.rvs_to_initial_values | convert_str_to_rv_dict(model, overrides),
        return_transformed=True,
    )
    function, names = (
        RandomFunction([], _remove_multinomial_assertions(graphs)),
        [model.rvs_to_values[rv].name for rv in model.free_RVs],
    )
    return lambda seed: dict(zip(names, function(np.random.default_rng(seed)), strict=True))


def _remove_multinomial_assertions(graphs: list[Graph]) -> list[Graph]:
    """Allow the negative counts that rounding gives a small multinomial. Starts are repaired."""
    for node in toposort(graphs):
        if isinstance(node.op, Assert) and "support_point of Multinomial" in node.op.msg:
            unchecked = replace_variables(graphs, {node.outputs[0]: node.inputs[0]})
            return _remove_multinomial_assertions(unchecked)
    return graphs


class ForwardSampler:
    """Batched ancestral sampling of `variables`, conditional on the other free variables.

    `draw` returns values on the constrained scale, with a leading axis of draws. The other free
    variables keep their unconstrained values. Observed variables are replaced by their data.
    """

    def __init__(self, coordinates: Coordinates, variables: Sequence[Variable]) -> None:
        model, variables_by_rv = (
            coordinates.model,
            {variable.rv: variable for variable in coordinates.variables},
        )
        data = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
        required = set(ancestors([variable.rv for variable in variables], data))
        order = [
            out
            for node in toposort(list(variables_by_rv))
            for out in node.outputs
            if out in variables_by_rv
        ]
        self._fixed = [
            variables_by_rv[rv]
            for rv in order
            if rv in required and variables_by_rv[rv] not in variables
        ]
        self.conditional = bool(self._fixed)
        """Whether the draws depend on other variables."""
        shapes = {v.rv: v.shape for v in variables_by_rv.values()}
        shapes |= {v.value: v.value_shape for v in self._fixed}
        self._samplers = {}
        for variable in (variables_by_rv[rv] for rv in order if rv in required):
            graph = variable.rv.owner.clone().outputs[variable.rv.index]
            if variable in self._fixed:
                # A bound of its transform may be among the variables drawn.
                inputs = variable.rv.owner.inputs
                graph = variable.value
                graph = (
                    variable.transform.backward(graph, *inputs) if variable.transformed else graph
                )
            self._samplers[variable] = _VariableSampler(graph, variable.shape, shapes, data)
        self.vectorised = all(sampler.vectorised for sampler in self._samplers.values())
        """Whether no variable has to be drawn in a Python loop, as a `CustomDist` has."""

    def draw(
        self,
        rng: np.random.Generator,
        count: int,
        point: np.ndarray | None = None,
        *,
        adjust: Callable[[Variable, np.ndarray], np.ndarray] = lambda _, draws: draws,
        invalid_as_nan: bool = False,
    ) -> Values:
        """Draw `count` times.

        Parameters
        ----------
        point
            The position of the other variables, if the draws are `conditional`.
        adjust
            Transforms a variable's draws before its children read them.
        invalid_as_nan
            Return NaN instead of raising ValueError for draws that have an invalid parameter.
        """
        drawn = {}
        for variable in self._fixed:
            assert point is not None
            value = point[variable.columns].reshape(variable.value_shape)
            drawn[variable.value] = np.broadcast_to(value, (count, *value.shape))
        for variable, sampler in self._samplers.items():
            draw = sampler.draw_where_valid if invalid_as_nan else sampler.draw
            drawn[variable.rv] = adjust(
                variable, draw(rng, count, [drawn[p] for p in sampler.parents])
            )
        return {variable.name: drawn[variable.rv] for variable in self._samplers}


class _VariableSampler:
    """One variable as a random function of its parents' values."""

    def __init__(
        self,
        graph: Graph,
        shape: tuple[int, ...],
        shapes: Mapping[Graph, tuple[int, ...]],
        data: Mapping[Graph, Graph],
    ) -> None:
        self._shape = shape
        self.parents = [
            parent for parent in ancestors([graph], [*shapes, *data]) if parent in shapes
        ]
        single_inputs = [
            pt.tensor(dtype=parent.dtype, shape=shapes[parent]) for parent in self.parents
        ]
        batched_inputs = [
            pt.tensor(dtype=parent.dtype, shape=(None, *parent.type.shape))
            for parent in single_inputs
        ]
        (graph,) = replace_variables(
            [graph], {**data, **dict(zip(self.parents, single_inputs, strict=True))}
        )
        count = pt.lscalar("count")
        try:
            batch = _build_batch(
                graph, shape, count, dict(zip(single_inputs, batched_inputs, strict=True))
            )
            self._function, self.vectorised = (
                RandomFunction([count, *batched_inputs], [_inline_distributions(batch)]),
                True,
            )
        except NotImplementedError:
            self._function, self.vectorised = (
                RandomFunction(single_inputs, [_inline_distributions(graph)]),
                False,
            )

    def draw(self, rng: np.random.Generator, count: int, parents: list[np.ndarray]) -> np.ndarray:
        parents = [
            values.astype(parent.dtype, copy=False)
            for parent, values in zip(self.parents, parents, strict=True)
        ]
        if self.vectorised:
            return self._function(rng, count, *parents)[0].copy()
        rows = ([parent[row, ...] for parent in parents] for row in range(count))
        return np.array([self._function(rng, *row)[0].copy() for row in rows])

    def draw_where_valid(
        self, rng: np.random.Generator, count: int, parents: list[np.ndarray]
    ) -> np.ndarray:
        draws, valid = np.full((count, *self._shape), np.nan), np.ones(count, bool)
        for parent in parents:
            valid &= ~np.isnan(parent.reshape(count, -1)).any(axis=1)
        pending = [np.flatnonzero(valid)] if valid.any() else []
        while pending:
            rows = pending.pop()
            try:
                draws[rows] = self.draw(rng, len(rows), [parent[rows] for parent in parents])
            except ValueError:  # NumPy rejects the entire batch for one invalid parameter.
                if not parents:
                    raise
                if len(rows) > 1:
                    pending += np.array_split(rows, 2)
        return draws


def _build_batch(
    graph: Graph, shape: tuple[int, ...], count: Graph, batches: dict[Graph, Graph]
) -> Graph:
    """Return `count` independent copies of a graph, or raise NotImplementedError."""
    try:
        return _vectorise_random_graph(graph, count, batches)
    except _RandomScanError:
        node, op = graph.owner, graph.owner.op
        if not hasattr(op, "ndim_supp"):
            raise
    # PyMC rebuilds a distribution that is drawn by a Scan at the new size.
    size = (count, *shape[: len(shape) - op.ndim_supp])
    if not batches:
        return change_dist_size(graph, size)
    if isinstance(op, AutoRegressiveRV | GARCH11RV):
        *parameters, initial, steps, rng = node.inputs
        parameters = _vectorise_parameters(parameters, op.ndims_params[:-2], len(size), batches)
        inputs = [*parameters, _vectorise_random_graph(initial, count, batches), steps, rng]
    elif isinstance(op, TruncatedRV) and isinstance(op.base_rv_op, RandomVariable):
        rng, _, *parameters = node.inputs
        core_ndims = [*op.base_rv_op.ndims_params, 0, 0]
        inputs = [
            rng,
            pt.stack(size),
            *_vectorise_parameters(parameters, core_ndims, len(size), batches),
        ]
    else:
        raise NotImplementedError(f"{op} is not known to support batching")
    unchecked = Apply(op, inputs, [output.type() for output in node.outputs])
    return change_dist_size(unchecked.outputs[graph.index], size)


class _RandomScanError(NotImplementedError):
    """Random numbers are drawn inside a Scan."""


def _vectorise_random_graph(graph: Graph, count: Graph, batches: dict[Graph, Graph]) -> Graph:
    """Add a leading axis to `graph`, along which its random numbers are independent."""
    graph, batches = _inline_distributions(graph), dict(batches)
    for node in toposort([graph]):
        if isinstance(node.op, Shape):
            # All copies have one shape. PyTensor would give each its own, and loop over them.
            (batched,) = _vectorise(node.inputs, batches)
            batches[node.out] = batched.shape[batched.ndim - node.inputs[0].ndim :]
        elif isinstance(node.op, RandomVariable):
            batches[node.outputs[1]] = _vectorise_random_variable(node, count, batches)
        elif isinstance(node.op, Scan) and any(map(is_generator, node.inputs)):
            raise _RandomScanError
        elif isinstance(node.op, RNGConsumerOp):
            raise NotImplementedError(f"{node.op} is not known to support batching")
    if graph in batches:
        return batches[graph]
    (batch,) = _vectorise_parameters([graph], [graph.ndim], 1, batches)
    return pt.broadcast_to(batch, (count, *tuple(batch.shape)[1:]))


def _vectorise_random_variable(node: Apply, count: Graph, batches: dict[Graph, Graph]) -> Graph:
    """Draw a RandomVariable `count` times, with a separate generator."""
    op, (rng, size, *parameters) = node.op, node.inputs
    if isinstance(op, CustomDistRV | SimulatorRV | CARRV):
        raise NotImplementedError(f"{op} may not support batching")
    ndim = 1 + op.batch_ndim(node)
    parameters = _vectorise_parameters(parameters, op.ndims_params, ndim, batches)
    if isinstance(size.type, pt.TensorType):
        (size,) = _vectorise([size], batches)
        if size.ndim > 1:
            raise NotImplementedError("The size is random")
        lengths = [size[axis] for axis in range(ndim - 1)]
    else:
        lengths = [
            pt.max([parameter.shape[axis] for parameter in parameters]) for axis in range(1, ndim)
        ]
    return op.make_node(rng.type(), (count, *lengths), *parameters).out


def _vectorise_parameters(
    parameters: Sequence[Graph], core_ndims: Sequence[int], ndim: int, batches: dict[Graph, Graph]
) -> list[Graph]:
    """Vectorise a distribution's parameters so that they broadcast against `ndim` axes."""
    padded = [pt.atleast_Nd(p, n=ndim - 1 + c) for p, c in zip(parameters, core_ndims, strict=True)]
    batched = _vectorise(padded, batches)
    return [pt.atleast_Nd(p, n=ndim + c) for p, c in zip(batched, core_ndims, strict=True)]


def _vectorise(graphs: Sequence[Graph], batches: dict[Graph, Graph]) -> list[Graph]:
    """Replace the keys of `batches` in `graphs`, or raise NotImplementedError where invalid."""
    varying = [old for old, new in batches.items() if new.ndim > old.ndim]
    if not Batchability(varying, graphs).unvectorisable.isdisjoint(graphs):
        raise NotImplementedError("A shape or a branch depends on the draw")
    # PyTensor cannot vectorise indexing by a random variable, but can by a copy of one.
    return vectorize_graph(graphs, {old: new.copy() for old, new in batches.items()})


def _inline_distributions(graph: Graph) -> Graph:
    """Inline the distributions that PyMC composes from others, such as a mixture."""
    while any(isinstance(node.op, OpFromGraph) for node in toposort([graph])):
        (graph,) = rebuild_graphs(
            [graph],
            lambda _, node: inline_ofg_node(node) if isinstance(node.op, OpFromGraph) else None,
        )
    return graph


class Prior:
    """Draws of some variables from their prior, given the others, on the unconstrained scale."""

    def __init__(self, coordinates: Coordinates, variables: Sequence[Variable]) -> None:
        self._coordinates, self._variables = coordinates, variables
        self._forward = ForwardSampler(coordinates, variables)
        self.conditional = self._forward.conditional
        """Whether the draws depend on other variables."""

    def draw(self, rng: np.random.Generator, count: int, point: np.ndarray) -> np.ndarray:
        """Draw `count` rows, with NaN where a transform or an invalid parameter excludes one."""
        values = self._forward.draw(rng, count, point, invalid_as_nan=True)
        fixed_names = [
            variable.name for variable in self._coordinates.variables if variable.name not in values
        ]
        for name, value in self._coordinates.constrain(point[None], fixed_names).items():
            values[name] = np.repeat(value, count, axis=0)
        points = self._coordinates.unconstrain(values)
        # An angle beyond its period must be rejected: wrapping it would change the density.
        return np.hstack(
            [
                values[variable.name].reshape(count, variable.size)
                if variable.circular
                else points[:, variable.columns]
                for variable in self._variables
            ]
        )
