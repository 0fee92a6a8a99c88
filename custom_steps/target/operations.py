"""The table of algebraic properties of PyTensor's Ops, and the linearity test built on it.

An Op that is not in the table has none of the properties.
"""

from collections.abc import Container
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.compile import ViewOp
from pytensor.graph import Constant
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc, ExtractDiag, Join, MakeVector
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Dot, Max, Min, Sum
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.special import LogAddExp, LogSumExp
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
)

Graph = Any
"""A PyTensor variable, with the graph that computes it."""


class Linearity(Enum):
    """How an Op's output depends on its operands."""

    NONLINEAR = auto()
    JOINT = auto()
    """Affine in all operands together, as a sum is."""
    SEPARATE = auto()
    """Linear in each operand while the others are fixed, as a product is."""


@dataclass(frozen=True)
class OpProperties:
    """Properties of an Op as a function of its operands, while its other inputs are fixed.

    Attributes
    ----------
    operands
        The inputs that are operands. The others are shapes, indices, conditions or a divisor.
    is_increasing
        No output element decreases when an operand element increases.
    is_selection
        Every output element is an element of an operand.
    is_exhaustive
        Every operand element is copied or added into an output element.
    preserves_sum
        The output has the same sum as the only operand.
    is_identity
        The output equals the only operand.
    """

    operands: slice = slice(None)
    linearity: Linearity = Linearity.NONLINEAR
    is_increasing: bool = False
    is_selection: bool = False
    is_exhaustive: bool = False
    preserves_sum: bool = False
    is_identity: bool = False


_FIRST, _ALL, _ALL_BUT_FIRST = slice(1), slice(None), slice(1, None)
_UNKNOWN = OpProperties()
_LINEAR = OpProperties(linearity=Linearity.JOINT)
_ADDITIVE = replace(_LINEAR, is_increasing=True)
_INDEXING = replace(_ADDITIVE, operands=_FIRST, is_selection=True)
_COPYING = replace(_INDEXING, is_exhaustive=True)
_RESHAPING = replace(_COPYING, preserves_sum=True)

_PROPERTIES_BY_OPS: dict[tuple[type, ...], OpProperties] = {
    (ViewOp, SpecifyShape, ps.Identity): replace(_RESHAPING, is_identity=True),
    (DimShuffle, Reshape): _RESHAPING,
    (Alloc, CheckAndRaise): _COPYING,
    (Join, MakeVector): replace(_COPYING, operands=_ALL),
    (ps.Second,): replace(_COPYING, operands=_ALL_BUT_FIRST),
    (Subtensor, AdvancedSubtensor, ExtractDiag): _INDEXING,
    (ps.Switch,): replace(_INDEXING, operands=_ALL_BUT_FIRST),
    (Max, Min, ps.Maximum, ps.Minimum): OpProperties(is_increasing=True, is_selection=True),
    (Sum,): replace(_ADDITIVE, is_exhaustive=True, preserves_sum=True),
    (ps.Add, CumOp): replace(_ADDITIVE, is_exhaustive=True),
    (IncSubtensor, AdvancedIncSubtensor): replace(_ADDITIVE, operands=slice(2)),
    (ps.Cast,): _ADDITIVE,
    (ps.Sub, ps.Neg): _LINEAR,
    (ps.TrueDiv,): replace(_LINEAR, operands=_FIRST),
    (ps.Mul, Dot): OpProperties(linearity=Linearity.SEPARATE),
    (ps.Exp, LogAddExp, LogSumExp): OpProperties(is_increasing=True),
}


def get_core_op(graph: Graph) -> Any:
    """Return the Op that computes `graph`, without its Elemwise or Blockwise wrapper, or None."""
    op = graph.owner.op if graph.owner else None
    if isinstance(op, Elemwise):
        return op.scalar_op
    return op.core_op if isinstance(op, Blockwise) else op


def get_op_properties(graph: Graph) -> OpProperties:
    """Return the properties of the Op that computes `graph`."""
    op = get_core_op(graph)
    is_cumulative_product = isinstance(op, CumOp) and op.mode != "add"
    op_class: type = type(op)
    return _UNKNOWN if is_cumulative_product else _find_properties(op_class)


@cache
def _find_properties(op_class: type) -> OpProperties:
    matches = (row for ops, row in _PROPERTIES_BY_OPS.items() if issubclass(op_class, ops))
    return next(matches, _UNKNOWN)


def get_operand_indices(graph: Graph) -> range:
    """Return the indices of the operands among the inputs of the node that computes `graph`."""
    return range(len(graph.owner.inputs) if graph.owner else 0)[get_op_properties(graph).operands]


def get_operands(graph: Graph) -> list[Graph]:
    """Return the operands of the node that computes `graph`."""
    return [graph.owner.inputs[index] for index in get_operand_indices(graph)]


def is_linear(graph: Graph, varying: Container[Graph], exact: bool = True) -> bool:
    """Return whether the node that computes `graph` is affine in its `varying` inputs.

    With `exact`, those inputs and the output must be float64. Integers overflow, Booleans add as
    a logical or, and narrower floats round, so algebraic identities do not hold for them.
    """
    linearity = get_op_properties(graph).linearity
    if linearity is Linearity.NONLINEAR:
        return False
    inputs, operand_indices = graph.owner.inputs, get_operand_indices(graph)
    indices = [index for index, variable in enumerate(inputs) if variable in varying]
    if not all(index in operand_indices for index in indices):
        return False
    if exact and not all(map(is_float64, [graph, *(inputs[index] for index in indices)])):
        return False
    return linearity is Linearity.JOINT or len(indices) == 1


def is_float64(graph: Graph) -> bool:
    """Return whether `graph` has the dtype float64."""
    return getattr(graph.type, "dtype", None) == "float64"


def strip_leading_axes(graph: Graph) -> Graph:
    """Return `graph` without the leading axes that broadcasting added."""
    while graph.owner and getattr(graph.owner.op, "is_left_expand_dims", False):
        graph = graph.owner.inputs[0]
    return graph


def is_constant(graph: Graph, value: float) -> bool:
    """Return whether `graph` is a constant with the single element `value`."""
    while get_op_properties(graph).preserves_sum and not isinstance(graph.owner.op, Sum):
        graph = graph.owner.inputs[0]
    is_scalar = isinstance(graph, Constant) and np.size(graph.data) == 1
    return is_scalar and bool(graph.data == value)
