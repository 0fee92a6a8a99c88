"""Predicates on the graph of a model."""

from collections.abc import Iterator
from typing import Any

from pymc import Model
from pymc.distributions.censored import CensoredRV
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.distribution import DiracDeltaRV
from pymc.logprob.abstract import MeasurableOp
from pytensor.graph.traversal import ancestors

from custom_steps.internals import get_default_transform, get_private_distribution
from custom_steps.target.graphs import Graph, find_dependents
from custom_steps.target.operations import get_core_op

_ROUNDING_OPS = {"Floor", "Ceil", "RoundHalfToEven", "RoundHalfAwayFromZero"}
# Each of these can return either of its last two inputs, so a constant there is an atom.
_SELECTING_OPS = {"Clip", "Maximum", "Minimum", "Switch"}
_POINT_MASS_OPS = CensoredRV, DiracDeltaRV, get_private_distribution("hurdle")


def get_op_name(variable: Graph) -> str:
    """Return the class name of the Op that computes `variable`."""
    return type(get_core_op(variable)).__name__


def is_random(variable: Graph) -> bool:
    """Return whether `variable` is drawn from a distribution."""
    return isinstance(get_core_op(variable), MeasurableOp)


def has_joint_constraint(rv: Graph) -> bool:
    """Return whether the elements of `rv` constrain one another, as on a simplex."""
    transform = get_default_transform(rv)
    return transform is not None and transform.ndim_supp != 0


def has_atoms(expression: Graph) -> bool:
    """Return whether `expression` can map a range of random values to one value, as clip does."""
    draws = [variable for variable in ancestors([expression]) if is_random(variable)]
    dependents = find_dependents([expression], draws)
    for variable in ancestors([expression], blockers=draws):
        if get_op_name(variable) in _ROUNDING_OPS | _SELECTING_OPS:
            is_dependent = [operand in dependents for operand in variable.owner.inputs]
            if any(is_dependent) and (
                get_op_name(variable) in _ROUNDING_OPS or not all(is_dependent[-2:])
            ):
                return True
    return False


def iter_components(variable: Graph, blockers: set[Graph]) -> Iterator[Graph]:
    """Yield the ancestors of `variable` up to `blockers`, such as a mixture's components."""
    for component in ancestors([variable], blockers=blockers):
        if component not in blockers:
            yield component
            if isinstance(op := get_core_op(component), CustomSymbolicDistRV):
                yield from filter(is_random, iter_components(op.inner_outputs[0], set()))


def is_drawn_from(component: Graph, distributions: tuple[type, ...]) -> bool:
    """Return whether `component` is drawn from one of `distributions`, truncated or not."""
    op = get_core_op(component)
    return isinstance(getattr(op, "base_rv_op", op), distributions)


def has_point_mass(rv: Graph, model: Model) -> bool:
    """Return whether the real-valued `rv` takes some value with positive probability."""
    return rv.dtype.startswith("float") and any(
        is_drawn_from(component, _POINT_MASS_OPS) or _is_custom_with_atoms(get_core_op(component))
        for component in iter_components(rv, set(model.basic_RVs) - {rv})
    )


def _is_custom_with_atoms(op: Any) -> bool:
    if not isinstance(op, CustomSymbolicDistRV):
        return False
    draw = op.inner_outputs[0]
    while get_op_name(draw) == "DimShuffle":
        draw = draw.owner.inputs[0]
    # With a user-defined density, an inner selection may only serve to draw a sign.
    return (op.inline_logprob or get_op_name(draw) in _SELECTING_OPS) and has_atoms(draw)
