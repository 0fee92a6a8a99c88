"""Lowering of `pymc.dims` graphs and distributions to tensors without named dimensions.

Axes keep their order and data keep their storage, so `pm.set_data` updates both forms.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import dropwhile
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.dims.distributions import transforms as dims_transforms
from pymc.dims.distributions.censored import DimCensoredRV
from pymc.dims.distributions.core import DimSymbolicRandomVariable, expand_dist_dims
from pymc.distributions import transforms
from pymc.distributions.distribution import DiracDeltaRV, support_point
from pymc.logprob.transforms import IntervalTransform, Transform
from pymc.pytensorf import constant_fold
from pytensor.compile import SharedVariable, ViewOp
from pytensor.graph import Constant, FunctionGraph, node_rewriter
from pytensor.graph.rewriting.basic import in2out
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import toposort
from pytensor.tensor.random.type import AbstractRandomGeneratorType
from pytensor.tensor.rewriting.ofg import inline_ofg_node
from pytensor.tensor.sharedvar import TensorSharedVariable
from pytensor.xtensor.basic import TensorFromXTensor, XTensorFromTensor, xtensor_from_tensor
from pytensor.xtensor.random.type import XRNGToRNG
from pytensor.xtensor.rewriting.utils import lower_aligned
from pytensor.xtensor.shape import Transpose
from pytensor.xtensor.type import XTensorType
from pytensor.xtensor.vectorization import XRV

from custom_steps.internals import get_default_transform
from custom_steps.target.graphs import Graph, replace_variables

Dims = tuple[str, ...]
_ELEMENTWISE_TRANSFORMS = {
    dims_transforms.LogTransform: transforms.log,
    dims_transforms.LogOddsTransform: transforms.logodds,
    dims_transforms.CircularTransform: transforms.circular,
}


def has_dims(graph: Graph) -> bool:
    """Return whether `graph` has named dimensions."""
    return isinstance(graph.type, XTensorType)


def drop_dims(graph: Graph) -> Graph:
    """Return `graph` without the names of its dimensions."""
    return graph.values if has_dims(graph) else graph


def lower_graph(graphs: FunctionGraph) -> None:
    """Replace every Op on named dimensions by its tensor equivalent, in place."""
    in2out(_remove_wrapper, ignore_newtrees=False).rewrite(graphs)
    rewrite_graph(graphs, include=("lower_xtensor",))
    lower_leaf = cache(_lower_leaf)
    for node in graphs.toposort():
        drops_dims = isinstance(node.op, TensorFromXTensor | XRNGToRNG)
        if drops_dims and isinstance(node.inputs[0], Constant | SharedVariable):
            graphs.replace(node.out, lower_leaf(node.inputs[0]), import_missing=True)


@node_rewriter([DimSymbolicRandomVariable, ViewOp])
def _remove_wrapper(_: object, node: Graph) -> list[Graph]:
    """Remove a wrapper that PyTensor's lowering does not handle."""
    return node.inputs if isinstance(node.op, ViewOp) else inline_ofg_node(node)


def _lower_leaf(leaf: Graph) -> Graph:
    if not has_dims(leaf):
        return pt.random.shared_rng(seed=None)
    if isinstance(leaf, Constant):
        return pt.constant(leaf.data, leaf.name)
    tensor_type = pt.TensorType(leaf.dtype, leaf.type.shape)
    return TensorSharedVariable(tensor_type, None, None, container=leaf.container, name=leaf.name)


def _lower_expression(graph: Graph) -> Graph:
    graphs = FunctionGraph(outputs=[drop_dims(graph)], copy_inputs=False)
    lower_graph(graphs)
    return graphs.outputs[0]


def lower_distribution(rv: Graph, value: Graph, transform: Any) -> tuple[Graph, Any]:
    """Return the equivalent tensor variable and transform, with the same density and scale.

    The parameters are left to `lower_graph`. A distribution with no built-in equivalent, such as a
    simplex along the first axis, becomes a `pm.CustomDist`.
    """
    plain = _find_builtin_distribution(rv, rv.dims)
    if plain is not None:
        if transform is None:
            return plain, None
        if builtin := _find_builtin_transform(transform, rv.dims, value.dims, plain):
            return plain, builtin
    custom = _CustomDistribution(rv)
    if transform is None or type(transform) in _ELEMENTWISE_TRANSFORMS:
        return custom.plain, _ELEMENTWISE_TRANSFORMS.get(type(transform))
    return custom.plain, _CustomTransform(custom, transform, value)


def _strip_transposes(rv: Graph) -> Graph:
    return _strip_transposes(rv.owner.inputs[0]) if isinstance(rv.owner.op, Transpose) else rv


def _align_dims(graph: Graph, dims: Dims) -> Graph:
    """Return `graph` as a tensor that broadcasts against an array with `dims`."""
    return lower_aligned(graph, list(dropwhile(lambda dim: dim not in graph.dims, dims)))


def _find_builtin_distribution(rv: Graph, dims: Dims) -> Graph | None:
    node = _strip_transposes(rv).owner
    op = node.op
    if isinstance(op, DimCensoredRV):
        base, *bounds, _ = node.inputs
        if (base := _find_builtin_distribution(base, dims)) is None:
            return None
        return pm.Censored.dist(base, *(_lower_bound_expression(x, dims) for x in bounds))
    if isinstance(op, XTensorFromTensor) and isinstance(node.inputs[0].owner.op, DiracDeltaRV):
        (point,) = inline_ofg_node(node.inputs[0].owner)
        return pm.DiracDelta.dist(_align_dims(op(point), dims))
    if not isinstance(op, XRV):
        return None
    parameter_cores, core = op.core_dims
    batch = dims[: len(dims) - len(core)]
    if (*batch, *core) != dims:
        return None
    first = 1 + len(op.extra_dims)
    lengths, parameters = node.inputs[1:first], node.inputs[first:]
    sizes = {dim: length for x in parameters for dim, length in x.sizes.items()}
    sizes.update(zip(op.extra_dims, map(drop_dims, lengths), strict=True))
    return op.core_op.make_node(
        pt.random.shared_rng(seed=None),
        [sizes[dim] for dim in batch] if lengths else None,
        *map(_align_dims, parameters, [(*batch, *x) for x in parameter_cores], strict=True),
    ).outputs[1]


def _lower_bound_expression(bound: Graph, dims: Dims) -> Graph:
    """Return a fixed `bound` as a constant, in which PyMC can recognise infinity."""
    aligned = _align_dims(bound, dims)
    return pt.constant(*constant_fold([aligned])) if isinstance(bound, Constant) else aligned


def _find_builtin_transform(transform: Any, dims: Dims, value_dims: Dims, plain: Graph) -> Any:
    default = get_default_transform(plain)
    match transform:
        case _ if type(transform) in _ELEMENTWISE_TRANSFORMS:
            return _ELEMENTWISE_TRANSFORMS[type(transform)]
        case dims_transforms.IntervalTransform():
            bounds = [
                _lower_bound_expression(bound, dims) for bound in (transform.lower, transform.upper)
            ]
            if isinstance(default, IntervalTransform):
                default_bounds = default.get_a_and_b(plain.owner.inputs)[:2]
                default_bounds = constant_fold(
                    list(map(pt.as_tensor, default_bounds)), raise_not_constant=False
                )
                if all(
                    isinstance(default_bound, np.ndarray) and np.all(default_bound == bound.data)
                    for default_bound, bound in zip(default_bounds, bounds, strict=True)
                ):
                    return default
            return transforms.Interval(bounds_fn=lambda *_: bounds)
        case dims_transforms.SimplexTransform():
            core, is_aligned = (transform.core_dim,), value_dims == dims
        case dims_transforms.ZeroSumTransform():
            core, is_aligned = tuple(transform.dims), value_dims == dims
        case dims_transforms.CholeskyCorrTransform():
            core, is_aligned = transform.dims, True
        case _:
            return None
    is_aligned &= dims[plain.ndim - plain.owner.op.ndim_supp :] == core
    return default if is_aligned and getattr(default, "name", None) == transform.name else None


def _iter_parameters(rv: Graph) -> Iterator[Graph]:
    node = _strip_transposes(rv).owner
    for index, parameter in enumerate(node.inputs):
        if index == 0 and isinstance(node.op, DimCensoredRV):
            yield from _iter_parameters(parameter)
        elif not isinstance(parameter.type, AbstractRandomGeneratorType):
            yield parameter


def _make_placeholder(template: Graph) -> tuple[Graph, Graph]:
    """Return a new tensor input, and a view of it with the type of `template`."""
    plain = drop_dims(template).type()
    return plain, xtensor_from_tensor(plain, template.dims) if has_dims(template) else plain


def _build_support_point(rv: Graph) -> Graph:
    rv = _strip_transposes(rv)
    plain = _find_builtin_distribution(rv, rv.dims)
    return (
        support_point(rv) if plain is None else xtensor_from_tensor(support_point(plain), rv.dims)
    )


class _CustomDistribution:
    """A distribution as a `pm.CustomDist`, whose functions are lowered from its own."""

    def __init__(self, rv: Graph) -> None:
        parameters = [p for p in dict.fromkeys(_iter_parameters(rv)) if not isinstance(p, Constant)]
        pairs = {parameter: _make_placeholder(parameter) for parameter in parameters}
        self.inputs = [plain for plain, _ in pairs.values()]
        (self.rv,) = replace_variables(
            [rv], {parameter: view for parameter, (_, view) in pairs.items()}
        )
        build_start = self.lower_function(rv, lambda _: _build_support_point(self.rv), rv.dims)
        base_rv = _strip_transposes(self.rv)
        log_density = self.lower_function(
            rv, lambda x: pm.logp(base_rv, x.transpose(*base_rv.dims)), rv.dims
        )
        self.plain = pm.CustomDist.dist(
            *map(drop_dims, parameters),
            dist=self._build_draw,
            logp=None if self._is_derived() else log_density,
            support_point=lambda value, _, *parameters: build_start(value, *parameters),
            ndim_supp=rv.ndim,
            ndims_params=[parameter.ndim for parameter in parameters],
        )

    def _is_derived(self) -> bool:
        """Return whether PyMC derives the density from the random graph, which normalises it."""
        rv = _strip_transposes(self.rv)
        op = rv.owner.op
        if not isinstance(op, DimSymbolicRandomVariable) or rv.dims != self.rv.dims:
            return False
        nodes = toposort([*op.inner_outputs, *rv.owner.inputs])
        nested = (isinstance(node.op, DimSymbolicRandomVariable) for node in nodes)
        return op.inline_logprob and not any(nested)

    def _build_draw(self, *arguments: Graph) -> Graph:
        *parameters, size = arguments
        rv = self.rv
        if isinstance(size.type, pt.TensorType):
            copies = {f"__copy_{axis}__": length for axis, length in enumerate(size)}
            rv = expand_dist_dims(rv, copies).transpose(*copies, *rv.dims)
        return replace_variables(
            [_lower_expression(rv)], dict(zip(self.inputs, parameters, strict=True))
        )[0]

    def lower_function(
        self, template: Graph, build: Callable[[Graph], Graph], dims: Dims
    ) -> Callable[..., Graph]:
        """Convert `build`, a function of a named value, to one of a tensor and the parameters."""

        def apply_lowered(value: Graph, *parameters: Graph) -> Graph:
            plain, view = _make_placeholder(template)
            output = build(view)
            if has_dims(output):
                output = output.transpose(*dims, ..., missing_dims="ignore")
            pairs = zip([plain, *self.inputs], [value, *parameters], strict=True)
            return replace_variables([_lower_expression(output)], dict(pairs))[0]

        return apply_lowered


class _CustomTransform(Transform):
    """A transform of `pymc.dims`, for a variable that has become a `pm.CustomDist`."""

    def __init__(self, custom: _CustomDistribution, transform: Any, value: Graph) -> None:
        self.name, self.ndim_supp = transform.name, transform.ndim_supp
        self._custom, self._transform, self._value = custom, transform, value

    def _apply_method(
        self, method: Any, template: Graph, dims: Dims, value: Graph, inputs: Sequence[Graph]
    ) -> Graph:
        custom = self._custom
        apply_lowered = custom.lower_function(
            template, lambda x: method(x, *custom.rv.owner.inputs), dims
        )
        return apply_lowered(
            value, *inputs[1:][: len(custom.inputs)]
        )  # The first input is the size.

    def forward(self, value: Graph, *inputs: Graph) -> Graph:
        rv = self._custom.rv
        return self._apply_method(self._transform.forward, rv, self._value.dims, value, inputs)

    def backward(self, value: Graph, *inputs: Graph) -> Graph:
        dims = self._custom.rv.dims
        return self._apply_method(self._transform.backward, self._value, dims, value, inputs)

    def log_jac_det(self, value: Graph, *inputs: Graph) -> Graph:
        dims = self._custom.rv.dims
        return self._apply_method(self._transform.log_jac_det, self._value, dims, value, inputs)
