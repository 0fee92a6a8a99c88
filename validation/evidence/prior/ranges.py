"""Interval arithmetic on a model's graph, to prove without simulation that a parameter is valid.

References
----------
Moore (1966), Interval analysis.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product

import numpy as np
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import FromFunctionOp
from pytensor.graph.basic import Constant
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import DimShuffle
from scipy import special

from custom_steps.toolkit import (
    Graph,
    get_data,
    get_default_transform,
    get_op_properties,
    inspection,
    is_user_op,
)

from .traversal import GraphFold, get_value_inputs

Range = tuple[float, float]
REAL: Range = (-np.inf, np.inf)
NONNEGATIVE: Range = (0.0, np.inf)
UNIT: Range = (0.0, 1.0)
SUPPORT_BY_TRANSFORM = {
    "log": NONNEGATIVE,
    "logodds": UNIT,
    "simplex": UNIT,
    "circular": (-np.pi, np.pi),
}
SUPPORT_BY_DISCRETE_OP = {
    "BernoulliRV": UNIT,
    "BetaBinomialRV": NONNEGATIVE,
    "BinomialRV": NONNEGATIVE,
    "CategoricalRV": NONNEGATIVE,
    "GeometricRV": (1.0, np.inf),
    "NegBinomialRV": NONNEGATIVE,
    "PoissonRV": NONNEGATIVE,
}


@dataclass(frozen=True)
class ValueProperties:
    """What is proved of every element of an expression, over the supports of its variables.

    Attributes
    ----------
    low, high
        Bounds on the elements that are not NaN.
    random
        The expression may depend on a random variable.
    analytic
        It is an analytic function of continuous variables, so an equality in it holds either
        everywhere or with probability zero.
    nonzero
        It is almost surely nonzero in exact arithmetic.
    defined
        No operation is applied outside its domain, so it is not NaN.
    """

    low: float = -np.inf
    high: float = np.inf
    random: bool = True
    analytic: bool = False
    nonzero: bool = False
    defined: bool = True

    @property
    def range(self) -> Range:
        return self.low, self.high


RangeAnalysis = GraphFold[ValueProperties]


def build_range_analysis() -> RangeAnalysis:
    """Return a memoised map from expressions to their properties under the current data."""
    return GraphFold(_infer_properties, _get_operands)


def get_fixed_support(rv: Graph) -> Range:
    """Return bounds on a random variable that hold for all values of its parameters."""
    if is_user_op(rv.owner.op):
        return REAL
    transform_name = getattr(get_default_transform(rv), "name", "")
    return SUPPORT_BY_TRANSFORM.get(
        transform_name, SUPPORT_BY_DISCRETE_OP.get(inspection.get_op_name(rv), REAL)
    )


def is_gram_matrix(matrix: Graph) -> bool:
    """Return whether `matrix` is L @ L.T, which PyMC forms from a Cholesky factor."""
    while inspection.get_op_name(matrix) == "DimShuffle":
        matrix = matrix.owner.inputs[0]
    if inspection.get_op_name(matrix) != "Dot":
        return False
    left, right = matrix.owner.inputs
    op = right.owner and right.owner.op
    return isinstance(op, DimShuffle) and op.is_matrix_transpose and right.owner.inputs[0] is left


def _get_operands(variable: Graph) -> Sequence[Graph]:
    """Return an operation's inputs, or the bounds of a random variable that has any."""
    if not isinstance(variable.type, pt.TensorType) or not inspection.is_random(variable):
        return get_value_inputs(variable)
    transform = None if is_user_op(variable.owner.op) else get_default_transform(variable)
    if getattr(transform, "name", "") != "interval":
        return ()
    assert transform is not None
    return [pt.as_tensor(bound) for bound in transform.get_a_and_b(variable.owner.inputs)[:2]]


def _infer_properties(variable: Graph, operands: list[ValueProperties]) -> ValueProperties:
    if isinstance(variable, Constant | SharedVariable):
        data = np.asarray(get_data(variable))
        if not data.size or data.dtype.kind not in "biuf":
            return ValueProperties(random=False, analytic=True)
        return ValueProperties(*_hull(data.min(), data.max()), False, True, bool(data.all()))
    if variable.owner is None or not hasattr(variable.type, "dtype"):
        return ValueProperties(random=variable.owner is None or any(x.random for x in operands))
    is_float = variable.type.dtype.startswith("float")
    if inspection.is_random(variable):
        low, high = (operands[0].low, operands[1].high) if operands else get_fixed_support(variable)
        return ValueProperties(low, high, True, is_float, is_float or low > 0)

    random = any(operand.random for operand in operands)
    op, op_name = inspection.get_core_op(variable), inspection.get_op_name(variable)
    if is_user_op(op) or isinstance(op, Scan | FromFunctionOp) or type(op) is OpFromGraph:
        return ValueProperties(random=random, analytic=not random, defined=not random)
    with np.errstate(all="ignore"):
        low, high = _infer_range(variable, [operand.range for operand in operands])
    low, high = _fit_to_dtype((low, high), variable.type.dtype)
    analytic = is_float and op_name not in PIECEWISE and all(x.analytic for x in operands)
    return ValueProperties(
        low,
        high,
        random,
        analytic=analytic or not random,
        nonzero=low > 0 or high < 0 or (is_float and _is_nonzero(variable, operands)),
        defined=all(x.defined for x in operands) and _is_in_domain(variable, operands),
    )


def _infer_range(variable: Graph, ranges: list[Range]) -> Range:
    if rule := RULES.get(inspection.get_op_name(variable)):
        return rule(*ranges)
    properties = get_op_properties(variable)
    return _union(*ranges[properties.operands]) if properties.is_selection else REAL


def _fit_to_dtype(bounds: Range, dtype: str) -> Range:
    """Round `bounds` outward for an integer `dtype`, or widen them if they may wrap around."""
    if np.dtype(dtype).kind not in "biu":
        return bounds
    limits = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    # An unbounded count is assumed to fit in int64.
    checked = [bound for bound in bounds if np.isfinite(bound) or dtype != "int64"]
    if all(limits[0] <= bound <= limits[1] for bound in checked):
        return float(np.floor(bounds[0])), float(np.ceil(bounds[1]))
    return float(limits[0]), float(limits[1])


def _is_nonzero(variable: Graph, operands: list[ValueProperties]) -> bool:
    op_name, properties = inspection.get_op_name(variable), get_op_properties(variable)
    if properties.is_selection:
        return all(operand.nonzero for operand in operands[properties.operands])
    if op_name in ("Erfc", "Exp", "Sigmoid", "Softmax", "Softplus"):
        return True
    if op_name in ("Abs", "Cast", "Neg", "Pow", "Reciprocal", "Sign", "Sqr", "Sqrt"):
        return operands[0].nonzero
    if op_name in ("Mul", "TrueDiv"):
        return all(operand.nonzero for operand in operands)
    if op_name in ("Add", "Sum"):
        return min(x.low for x in operands) >= 0 and any(x.nonzero for x in operands)
    return op_name == "Sub" and operands[0].nonzero and operands[1].range == (0, 0)


def _is_in_domain(variable: Graph, operands: list[ValueProperties]) -> bool:
    op_name = inspection.get_op_name(variable)
    if not any(operand.random for operand in operands):
        return True
    if op_name == "Pow":
        base, exponent = operands
        return base.low >= 0 or (exponent.low == exponent.high and exponent.low % 1 == 0)
    if op_name == "Cholesky":
        return is_gram_matrix(variable.owner.inputs[0]) and operands[0].analytic
    low, high = DOMAINS.get(op_name, REAL)
    return all(low <= operand.low and operand.high <= high for operand in operands)


def _hull(*values: float) -> Range:
    return REAL if np.isnan(values).any() else (float(min(values)), float(max(values)))


def _make_monotone_rule(function: Callable[..., float]) -> Callable[..., Range]:
    """Return the rule for a `function` that is monotone in each of its arguments."""
    return lambda *ranges: _hull(*(function(*corner) for corner in product(*ranges)))


def _add(*ranges: Range) -> Range:
    return _hull(sum(low for low, _ in ranges), sum(high for _, high in ranges))


def _multiply(*ranges: Range) -> Range:
    # Infinite bounds are never attained, so zero times infinity is zero.
    return reduce(_make_monotone_rule(lambda a, b: a * b if a and b else 0.0), ranges)


def _absolute(x: Range) -> Range:
    return max(x[0], -x[1], 0.0), max(-x[0], x[1])


def _power(base: Range, exponent: Range) -> Range:
    if exponent[0] == exponent[1] and exponent[0] % 2 == 0:
        base = _absolute(base)
    return _make_monotone_rule(np.power)(_absolute(base), exponent) if base[0] >= 0 else REAL


def _union(*ranges: Range) -> Range:
    return _hull(*np.ravel(ranges or REAL))


def _clip(x: Range, lower: Range, upper: Range) -> Range:
    # PyTensor and NumPy disagree where the lower bound exceeds the upper.
    if lower[1] > upper[0]:
        return _union(lower, upper)
    return _make_monotone_rule(np.clip)(x, lower, upper)


PIECEWISE = {
    *("Abs", "Ceil", "Clip", "Floor", "IfElse", "IntDiv", "Max", "Maximum", "Min", "Minimum"),
    *("Mod", "RoundHalfAwayFromZero", "RoundHalfToEven", "Sign", "SortOp", "Switch", "Trunc"),
}
DOMAINS: dict[str, Range] = {
    **dict.fromkeys(("Log", "Log2", "Log10", "Sqrt"), NONNEGATIVE),
    **dict.fromkeys(("BetaInc", "GammaInc", "GammaIncC"), NONNEGATIVE),
    **dict.fromkeys(("ArcCos", "ArcSin", "ArcTanh", "Erfinv"), (-1.0, 1.0)),
    "ArcCosh": (1.0, np.inf),
    "Erfcinv": (0.0, 2.0),
    "Log1mexp": (-np.inf, 0.0),
    "Log1p": (-1.0, np.inf),
}
_MONOTONE_FUNCTIONS: dict[str, Callable[..., float]] = {
    "Erf": special.erf,
    "Erfc": special.erfc,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Log": np.log,
    "Log1p": np.log1p,
    "Maximum": max,
    "Minimum": min,
    "Neg": np.negative,
    "Sigmoid": special.expit,
    "Sign": np.sign,
    "Softplus": special.softplus,
    "Sqrt": np.sqrt,
    "Tanh": np.tanh,
}
RULES: dict[str, Callable[..., Range]] = {
    **{op_name: _make_monotone_rule(function) for op_name, function in _MONOTONE_FUNCTIONS.items()},
    "Abs": _absolute,
    "Add": _add,
    "Cast": lambda x: x,
    "Clip": _clip,
    "Dot": lambda a, b: _multiply(a, b, NONNEGATIVE),
    "Mul": _multiply,
    "Pow": _power,
    "Reciprocal": lambda x: _power(x, (-1, -1)),
    "Softmax": lambda _: UNIT,
    "Sqr": lambda x: _power(x, (2, 2)),
    "Sub": lambda a, b: _add(a, (-b[1], -b[0])),
    "Sum": lambda x: _multiply(x, NONNEGATIVE),
    "TrueDiv": lambda a, b: _multiply(a, _power(b, (-1, -1))),
}
