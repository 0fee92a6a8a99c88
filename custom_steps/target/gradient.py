"""The gradient of a model's log density, compiled on first use.

The compiled function omits the density, which HMC needs only at the end of a trajectory.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.logprob.utils import local_remove_check_parameter
from pymc.pytensorf import rewrite_pregrad
from pytensor.gradient import NullTypeGradError, disconnected_grad
from pytensor.graph import Apply, Op, clone_replace, rewrite_graph
from pytensor.graph.rewriting.basic import in2out
from pytensor.graph.traversal import toposort

from custom_steps.internals import call_bound, register_implementation
from custom_steps.internals.routines import BoundFunction, Routine
from custom_steps.target.coordinates import Coordinates, Variable
from custom_steps.target.density import Density
from custom_steps.target.graphs import (
    CompiledGraph,
    Graph,
    compilation_lock,
    find_dependents,
    replace_variables,
)
from custom_steps.target.rewrites.columns import split_columns
from custom_steps.target.rewrites.glm_kernel import Tiles, add_gradients
from custom_steps.target.rewrites.options import RewriteOptions
from custom_steps.target.rewrites.sufficient_statistics import sum_each_term

_GRADIENT_ERRORS = (NotImplementedError, NullTypeGradError, TypeError, ValueError)
"""What PyTensor raises for a derivative that is missing, undefined, complex or malformed."""


class Gradient:
    """The gradient with respect to `variables`, as a function of the full position.

    Construction is cheap, and sets `unavailable_reason`. `routine` compiles it.

    Parameters
    ----------
    terms
        The log densities that the GLM kernel does not evaluate, by variable or Potential.
    predictors
        The inputs of the GLM kernel, as functions of `vector`.
    """

    def __init__(
        self,
        coordinates: Coordinates,
        variables: Sequence[Variable],
        terms: Mapping[Graph, Graph],
        predictors: Sequence[Graph],
        vector: Graph,
        rewrites: RewriteOptions,
    ) -> None:
        self._rewrites = rewrites
        self._vector, self._handle = vector, pytensor.shared(np.int64(0))
        self._bound: tuple[Density, Routine] | None = None
        self.unavailable_reason: str | None = None
        """The reason why there is no gradient, or None."""
        values = [v.value for v in variables if not v.discrete]
        densities = list(terms.values())
        shapes = {v.value: v.value_shape for v in coordinates.variables}
        glm_parameters = (
            coordinates.model.replace_rvs_by_values(
                [
                    graph
                    for rv in coordinates.model.observed_RVs
                    if rv not in terms
                    for graph in rv.owner.inputs[2:]
                ]
            )
            if predictors
            else []
        )
        self.terms = [[graph] for graph in densities] + [list(glm_parameters)] * bool(predictors)
        """Graphs of the value variables, for each term that `get_term_routine` differentiates."""
        self._weights = pytensor.shared(np.ones(len(self.terms)), shape=(len(self.terms),))
        sums = sum_each_term(densities, shapes, None, rewrites)
        weighted = (self._weights[index] * total for index, total in enumerate(sums))
        total = prepare_graph(pt.add(0.0, *weighted), rewrites)
        try:
            gradients = dict(zip(values, differentiate(total, values), strict=True))
            segments = [gradients.get(v.value, pt.zeros(v.value_shape)).ravel() for v in variables]
            (self._output,) = coordinates.substitute_vector([pt.concatenate(segments)], vector)
            if predictors:
                self._output += self._build_glm_gradient(predictors, variables)
        except NoGradientError as error:
            self.unavailable_reason = str(error)

    def _build_glm_gradient(
        self, predictors: Sequence[Graph], variables: Sequence[Variable]
    ) -> Graph:
        """Backpropagate the GLM kernel's gradient from its inputs to `variables`."""
        vector = self._vector
        # The kernel's first input is the rest of the log density, which has no effect here.
        inputs = prepare_graph(
            pt.concatenate([vector[:1], *(x.ravel() for x in predictors)]), self._rewrites
        )
        input_gradient = disconnected_grad(_GlmGradient()(self._handle, inputs))
        (gradient,) = differentiate(self._weights[-1] * (input_gradient * inputs).sum(), [vector])
        return pt.concatenate([gradient[variable.columns] for variable in variables])

    @cached_property
    def _graph(self) -> CompiledGraph:
        if self.unavailable_reason:
            raise ValueError(self.unavailable_reason)
        return CompiledGraph(self._vector, [self._output], self._rewrites)

    def routine(self, density: Density) -> Routine:
        """Return the compiled function, for the data to which `density` is bound."""
        with compilation_lock():
            if self._bound is None or self._bound[0] is not density:
                tiles = Tiles(density.kernel_floats, density.kernel_ints)
                kernel = BoundFunction(add_gradients, tiles) if density.kernel else 0
                self._handle.set_value(np.int64(kernel.__index__()))
                routine = self._graph.routine()
                self._bound = density, routine._replace(owner=(routine.owner, kernel))
            return self._bound[1]

    def get_term_routine(self, density: Density, term_index: int) -> Routine:
        """Return the compiled gradient of ``terms[term_index]`` alone."""
        with compilation_lock():
            total_routine = self.routine(density)
            self._weights.set_value(np.eye(len(self.terms))[term_index])
            try:
                return self._graph.routine()._replace(owner=total_routine.owner)
            finally:
                self._weights.set_value(np.ones(len(self.terms)))


class NoGradientError(Exception):
    """The log density contains an Op that PyTensor cannot differentiate."""


def prepare_graph(graph: Graph, rewrites: RewriteOptions) -> Graph:
    """Return a stabilised copy of `graph` without parameter checks, which the density makes."""
    unchecked = rewrite_graph(clone_replace(graph), (), in2out(local_remove_check_parameter))
    stable = rewrite_pregrad(unchecked)
    return split_columns([stable])[0] if rewrites.fast_paths else stable


def differentiate(total: Graph, inputs: Sequence[Graph]) -> list[Graph]:
    """Return the gradients of `total`, or raise `NoGradientError` with the responsible Op."""
    try:
        return pt.grad(total, list(inputs), disconnected_inputs="ignore")
    except _GRADIENT_ERRORS as error:
        varying = find_dependents([total], inputs)
        failing_op = next(
            (node.op for node in toposort([total]) if _lacks_gradient(node, varying)), None
        )
        cause = f"the operation {failing_op} has none" if failing_op else error
        raise NoGradientError(f"The model's log density has no gradient: {cause}") from error


def _lacks_gradient(node: Apply, varying: set[Graph]) -> bool:
    """Return whether `node` has no gradient with respect to one of its `varying` inputs."""
    placeholders = {x: x.type() for x in node.inputs if x in varying and _is_float_tensor(x)}
    outputs = replace_variables([x for x in node.outputs if _is_float_tensor(x)], placeholders)
    if not (placeholders and outputs):
        return False
    try:
        total = pt.add(*(x.sum() for x in outputs))
        pt.grad(total, list(placeholders.values()), disconnected_inputs="ignore")
    except _GRADIENT_ERRORS:
        return True
    return False


def _is_float_tensor(graph: Graph) -> bool:
    return isinstance(graph.type, pt.TensorType) and graph.dtype.startswith("float")


class _GlmGradient(Op):
    """The gradient of the GLM likelihoods, from the bound kernel at the handle."""

    __props__ = ()

    def make_node(self, handle: Graph, inputs: Graph) -> Apply:
        inputs = inputs.astype("float64")
        return Apply(self, [handle, inputs], [inputs.type()])

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        raise NotImplementedError("Only compiled code can call the GLM kernel")


def _call_glm_gradient(handle: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    result = np.zeros(len(inputs))
    call_bound(handle.item(), (inputs.copy(), result))
    return result


register_implementation(_GlmGradient)(lambda _: (_call_glm_gradient, None))
