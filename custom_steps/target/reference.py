"""PyMC's unoptimised log density, against which each compiled density is checked.

The reference is interpreted by NumPy, so the check compiles nothing. Where it differs from the
compiled density, its own rounding error is estimated by stochastic arithmetic (Vignes 1993, "A
stochastic arithmetic for reliable scientific computation"), and a difference within that error is
accepted. A point at which the reference is not finite proves nothing, since a saturated sigmoid
alone can cause that.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Op

from custom_steps.target.coordinates import Coordinates
from custom_steps.target.graphs import Graph, NumpyFunction
from custom_steps.target.operations import get_op_properties
from custom_steps.target.traversal import rebuild_graphs

# What NumPy, SciPy and PyTensor raise for an invalid value, index or shape.
_NUMERICAL_ERRORS = (
    *(ValueError, TypeError, IndexError),
    *(ArithmeticError, AssertionError, NotImplementedError),
)


@dataclass(frozen=True)
class ToleranceOptions:
    """The differences from the reference that are accepted.

    Attributes
    ----------
    relative
        A difference, relative to 1 plus the sum of the absolute values of the terms.
    noise_multiple
        A multiple of the reference's rounding noise, times the square root of the term count.
    noise_replicates
        The number of perturbed evaluations that estimate that noise.
    """

    relative: float = 1e-8
    noise_multiple: float = 100.0
    noise_replicates: int = 3


class ReferenceValue(NamedTuple):
    """The reference log density at a point, with the size and number of its terms."""

    point: np.ndarray
    log_density: float
    magnitude: float
    term_count: int


class ReferenceDensity:
    """The sum of `terms`, which are graphs of the value variables, evaluated without rewrites."""

    def __init__(
        self,
        coordinates: Coordinates,
        terms: Sequence[Graph],
        calls_python: bool,
        tolerance: ToleranceOptions = ToleranceOptions(),
    ) -> None:
        self._variables, self._terms, self._tolerance = coordinates.variables, terms, tolerance
        # The user's own code can raise anything outside its domain.
        self._errors = (Exception,) if calls_python else _NUMERICAL_ERRORS
        self._function = self._build_function(terms)

    def _build_function(self, terms: Sequence[Graph]) -> NumpyFunction:
        inputs = [variable.value for variable in self._variables]
        return NumpyFunction(inputs, terms, optimise=False)

    @cached_property
    def _perturbed_function(self) -> NumpyFunction:
        return self._build_function(_perturb_graphs(self._terms))

    def _evaluate(self, function: NumpyFunction, point: np.ndarray) -> ReferenceValue:
        values = [
            point[v.columns].reshape(v.value_shape).astype(v.value.dtype) for v in self._variables
        ]
        try:
            terms = np.concatenate(function(*values), axis=None, dtype=float)
        except self._errors:
            return ReferenceValue(point, np.nan, np.nan, 0)
        with np.errstate(all="ignore"):
            return ReferenceValue(point, terms.sum(), np.abs(terms).sum(), terms.size)

    def evaluate(self, points: Iterable[np.ndarray], max_count: int) -> list[ReferenceValue]:
        """Return the reference at the first `max_count` of `points` at which it is finite."""
        results = []
        for point in points:
            if np.isfinite((value := self._evaluate(self._function, point)).log_density):
                results.append(value)
            if len(results) == max_count:
                break
        return results

    def matches(
        self, log_density: Callable[[np.ndarray], float], expected: Sequence[ReferenceValue]
    ) -> bool:
        """Return whether `log_density` equals the `expected` values, to within rounding error."""
        for value in expected:
            try:
                difference = abs(float(log_density(value.point)) - float(value.log_density))
            except self._errors:
                difference = np.inf
            difference = np.inf if np.isnan(difference) else difference
            is_close = difference <= self._tolerance.relative * (1 + value.magnitude)
            if not is_close and difference > self._estimate_rounding_error(value):
                return False
        return True

    def _estimate_rounding_error(self, value: ReferenceValue) -> float:
        """Return a bound on the reference's error. It also covers a stochastic Op's noise."""
        replicates = [
            self._evaluate(self._perturbed_function, value.point).log_density
            for _ in range(self._tolerance.noise_replicates)
        ]
        noise = np.abs(np.subtract(replicates, value.log_density)).max()
        bound = self._tolerance.noise_multiple * np.sqrt(value.term_count) * noise
        return float(bound) if np.isfinite(bound) else np.inf


def _perturb_graphs(graphs: Sequence[Graph]) -> list[Graph]:
    """Return copies of `graphs` with random rounding error after each inexact operation."""
    add_noise = _RoundingNoise(np.random.default_rng(0))

    def perturb_output(output: Graph) -> Graph:
        is_float = type(output.type) is pt.TensorType and output.dtype.startswith("float")
        is_inexact = is_float and not get_op_properties(output).is_selection
        return add_noise(output) if is_inexact else output

    return rebuild_graphs(graphs, lambda _, node: list(map(perturb_output, node.outputs)))


class _RoundingNoise(Op):
    """Multiplies each element by one plus normal noise of about one unit in the last place."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng

    def make_node(self, value: Graph) -> Apply:
        return Apply(self, [value], [value.type()])

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        (value,) = inputs
        noise = 2 * np.finfo(value.dtype).eps * self._rng.standard_normal(value.shape)
        outputs[0][0] = np.asarray(value * (1 + noise), value.dtype)
