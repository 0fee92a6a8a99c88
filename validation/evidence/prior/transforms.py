"""The effect of a free variable's transform on the prior's mass."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.transforms import (
    ChainedTransform,
    Interval,
    IntervalTransform,
    LogExpM1,
    LogOddsTransform,
    LogTransform,
    Ordered,
    ZeroSumTransform,
)
from pymc.distributions.truncated import TruncatedRV
from pymc.pytensorf import constant_fold
from pytensor.graph.basic import equal_computations

from custom_steps.toolkit import (
    Graph,
    Variable,
    get_default_transform,
    get_private_distribution,
    inspection,
)

from .conditions import Condition, require_nonnegative
from .distributions import is_elementary
from .ranges import RangeAnalysis
from .traversal import expand_inner_graph

TRUNCATING_TRANSFORMS = {
    *(Interval, IntervalTransform, LogExpM1, LogOddsTransform, LogTransform, Ordered)
}
"""Bijections onto a region of full dimension, whose `forward` is NaN outside that region."""
_CHOLESKY_COV = get_private_distribution("LKJCholeskyCov")


def is_transform_truncating(variable: Variable) -> bool:
    """Return whether the transform at most restricts the distribution to part of its support."""
    default, added = _split_transform(variable)
    if default is None and inspection.has_joint_constraint(variable.rv):
        return False
    return all(type(step) in TRUNCATING_TRANSFORMS for step in added)


def find_transform_conditions(variable: Variable, order: Ordered | None) -> list[Condition]:
    """Return the conditions that a truncating transform imposes, besides the `order` itself."""
    rv, is_cholesky_cov = variable.rv, isinstance(variable.op, _CHOLESKY_COV)
    if order is not None:
        return [require_nonnegative(rv)] if order.positive else []
    _, added = _split_transform(variable)
    if not added and not is_cholesky_cov:
        return []
    in_image = ~pt.any(pt.isnan(variable.transform.forward(rv, *rv.owner.inputs)))
    if added:
        return [Condition(in_image)]
    # The default transform of LKJCholeskyCov takes the log of the standard deviations.
    return [Condition(in_image, require_nonnegative(rv.owner.inputs[-1]).is_proved)]


def find_exchangeable_order(variable: Variable, analysis: RangeAnalysis) -> Ordered | None:
    """Return the ordered transform of K conditionally i.i.d. components, which keeps 1 / K!."""
    default, added = _split_transform(variable)
    if len(added) != 1 or type(order := added[0]) is not Ordered:
        return None
    if default is not None and (order.positive or analysis(variable.rv).low == -np.inf):
        return None  # The order would apply on a shifted or reversed scale.
    return order if _is_iid_along_last_axis(variable.rv) else None


def _is_iid_along_last_axis(rv: Graph) -> bool:
    while isinstance(rv.owner.op, CustomSymbolicDistRV):
        rv = expand_inner_graph(rv.owner)[0]
        if rv.owner is None:
            return False
    op = rv.owner.op
    base_op = op.base_rv_op if isinstance(op, TruncatedRV) else op
    if not is_elementary(base_op) or getattr(base_op, "ndim_supp", None) != 0:
        return False
    if base_op.ndims_params is None or any(base_op.ndims_params):
        return False
    parameters = rv.owner.inputs[2:] if isinstance(op, TruncatedRV) else op.dist_params(rv.owner)
    vectors = [parameter for parameter in parameters if False in parameter.broadcastable[-1:]]
    folded = constant_fold(vectors, raise_not_constant=False) if vectors else []
    return all(isinstance(x, np.ndarray) and (x == x[..., :1]).all() for x in folded)


def _split_transform(variable: Variable) -> tuple[Any, list[Any]]:
    """Return the distribution's default transform, if it is in use, and the steps added to it."""
    rv, transform = variable.rv, variable.transform
    if transform is None:
        return None, []
    steps = transform.transform_list if isinstance(transform, ChainedTransform) else [transform]
    default, first = get_default_transform(rv), steps[0]
    is_default = type(first) is type(default)
    if is_default and isinstance(first, IntervalTransform | ZeroSumTransform):
        inputs = [rv, *rv.owner.inputs]
        images = ([step.forward(*inputs)] for step in (first, default))
        is_default = equal_computations(*images, inputs, inputs)
    return (first, steps[1:]) if is_default else (None, steps)
