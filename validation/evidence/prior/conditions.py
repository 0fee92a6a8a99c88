"""Conditions on parameters that truncate the prior, as when a Normal variable is used as a scale.

PyMC's density is zero both where a parameter is invalid and where the data are impossible. Only
the first truncates the prior, and PyMC marks it with a CheckParameterValue.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import filterfalse

import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.basic import conditional_logp
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import FromFunctionOp
from pytensor.graph.basic import Apply, Constant, NominalVariable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.linalg import Expm

from custom_steps.toolkit import Graph, inspection, is_user_op, replace_variables

from .distributions import is_distribution, is_elementary, iter_components
from .ranges import RangeAnalysis, is_gram_matrix
from .traversal import (
    GraphFold,
    build_dependency_test,
    expand_inner_graph,
    get_value_inputs,
    iter_unvisited,
)

_SOLVER_MODULES = "pymc.ode", "pytensor.scan", "pytensor.tensor.optimize", "pytensor.link"
_CONJUNCTIONS = "All", "AND", "MakeVector", "ScalarFromTensor", "DimShuffle"


@dataclass(frozen=True, eq=False)
class Condition:
    """A necessary condition for the prior density to be positive.

    Attributes
    ----------
    holds
        The condition, as a boolean scalar graph of the random variables.
    is_proved
        Whether a range analysis proves that the condition holds almost surely.
    loop_rv
        The free variable in whose Scan the condition lies, if `holds` reads that loop's state and
        so cannot be evaluated.
    """

    holds: Graph
    is_proved: Callable[[RangeAnalysis], bool] = lambda _: False
    loop_rv: Graph | None = None


def require_nonnegative(margin: Graph) -> Condition:
    """Return the condition `margin` >= 0. A NaN passes: it is checked at the parameter itself."""
    return Condition(~pt.any(margin < 0), lambda analysis: analysis(margin).low >= 0)


def find_parameter_conditions(
    model: pm.Model, prior_potentials: Sequence[Graph] = ()
) -> list[Condition]:
    """Return the conditions that the model's distributions impose on the free variables.

    The likelihood's conditions on a solver's output are excluded. Where they fail the likelihood
    is zero, so estimating the prior's mass never runs that solver.
    """
    model_rvs, free_rvs = set(model.basic_RVs), set(model.free_RVs)
    prior_terms = free_rvs | set(prior_potentials)
    reads_free_rv = build_dependency_test(free_rvs.__contains__, model_rvs)
    reads_loop_state = build_dependency_test(_is_loop_state, model_rvs)
    runs_solver = build_dependency_test(_build_solver_test(model_rvs), model_rvs)
    candidates = [
        (term, condition)
        for term, test in _find_checked_tests(model, prior_terms)
        for condition in _convert_test(test)
    ]
    for rv in model.basic_RVs:
        for component in iter_components(rv, model_rvs):
            candidates += [(rv, condition) for condition in _require_defined(component)]
    conditions = []
    for term, condition in candidates:
        if reads_loop_state(condition.holds):
            if term in free_rvs:
                conditions.append(replace(condition, loop_rv=term))
        elif reads_free_rv(condition.holds) and (
            term in prior_terms or not runs_solver(condition.holds)
        ):
            conditions.append(condition)
    return conditions


def _is_loop_state(variable: Graph) -> bool:
    is_data = isinstance(variable, Constant | SharedVariable)
    return isinstance(variable, NominalVariable) or (variable.owner is None and not is_data)


def _build_solver_test(model_rvs: set[Graph]) -> Callable[[Graph], bool]:
    """Return a predicate for the outputs of loops, solvers and user code, of unbounded cost."""

    def is_solver_output(variable: Graph) -> bool:
        if variable.owner is None or variable in model_rvs:
            return False
        op = inspection.get_core_op(variable)
        if isinstance(op, OpFromGraph) and any(map(runs_inner_solver, op.inner_outputs)):
            return True
        is_library_solver = type(op).__module__.startswith(_SOLVER_MODULES)
        return is_user_op(op) or is_library_solver or isinstance(op, FromFunctionOp | Expm)

    runs_inner_solver = build_dependency_test(is_solver_output)
    return is_solver_output


def _find_checked_tests(model: pm.Model, prior_terms: set[Graph]) -> Iterator[tuple[Graph, Graph]]:
    """Yield each elementary test of a parameter check, with the term that it belongs to."""
    detached, parameters = _detach_parameters(model)
    values = {rv: rv.type() for rv in model.basic_RVs}
    log_densities = conditional_logp({detached[rv]: values[rv] for rv in values}, warn_rvs=False)
    originals = parameters | {value: rv for rv, value in values.items()}
    reads_value = build_dependency_test(set(values.values()).__contains__)
    for rv, value in values.items():
        tests = list(_iter_tests(log_densities[value], set()))
        if rv not in prior_terms or is_elementary(rv.owner.op):
            # A test of the value states the support of a likelihood or a library distribution.
            tests = [test for test in tests if not reads_value(test)]
        inputs = {leaf: originals[leaf] for leaf in graph_inputs(tests) if leaf in originals}
        yield from ((rv, test) for test in replace_variables(tests, inputs))
    # A check that several Potentials share is attributed to the first, so the prior's come first.
    visited = set(values)
    for potential in sorted(model.potentials, key=lambda term: term not in prior_terms):
        yield from ((potential, test) for test in _iter_tests(potential, visited))


def _detach_parameters(model: pm.Model) -> tuple[dict[Graph, Graph], dict[Graph, Graph]]:
    """Copy each distribution with placeholders for its parameters.

    PyMC rewrites every graph whose density it derives, in time quadratic in the graph's depth.
    Return the copies by random variable, and the parameters by placeholder.
    """
    model_rvs, parameters = set(model.basic_RVs), dict[Graph, Graph]()
    reads_rv = GraphFold[bool](
        lambda variable, results: variable in model_rvs or any(results),
        lambda variable: variable.owner.inputs if variable.owner else (),
    )

    def detach(variable: Graph) -> Graph:
        if is_distribution(variable) and variable not in model_rvs:
            return copy_node(variable.owner).outputs[variable.index]
        if not isinstance(variable.type, pt.TensorType) or not reads_rv(variable):
            return variable
        parameters[placeholder := variable.type()] = variable
        return placeholder

    @cache
    def copy_node(node: Apply) -> Apply:
        return node.clone_with_new_inputs([detach(variable) for variable in node.inputs])

    return {rv: copy_node(rv.owner).outputs[rv.index] for rv in model.basic_RVs}, parameters


def _iter_tests(graph: Graph, visited: set[Graph]) -> Iterator[Graph]:
    """Yield the conjuncts of the parameter checks under `graph`, those in loops included."""

    def get_inputs(variable: Graph) -> list[Graph]:
        inputs = list(get_value_inputs(variable))
        return inputs + expand_inner_graph(variable.owner) if inputs else []

    tests = [
        test
        for variable in iter_unvisited([graph], visited, get_inputs)
        if isinstance(inspection.get_core_op(variable), CheckParameterValue)
        for test in variable.owner.inputs[1:]
    ]
    return filterfalse(_get_conjuncts, iter_unvisited(tests, set(), _get_conjuncts))


def _get_conjuncts(test: Graph) -> Sequence[Graph]:
    return test.owner.inputs if inspection.get_op_name(test) in _CONJUNCTIONS else ()


def _convert_test(test: Graph) -> list[Condition]:
    op_name = inspection.get_op_name(test)
    if op_name not in ("GT", "GE", "LT", "LE"):
        return [_convert_other_test(test)]
    high, low = test.owner.inputs[:: 1 if op_name in ("GT", "GE") else -1]
    if (
        inspection.get_op_name(high) == "ExtractDiag"
        and inspection.get_op_name(factor := high.owner.inputs[0]) == "Cholesky"
    ):
        is_gram = is_gram_matrix(factor.owner.inputs[0])
        return [Condition(pt.all(test), lambda analysis: is_gram and analysis(factor).analytic)]
    margin = high.astype("float64") - low.astype("float64")
    if op_name in ("GE", "LE"):
        return [require_nonnegative(margin)]
    # Where zero is proved to have no mass, a margin of zero is underflow, as in exp(-1000).
    nonzero = Condition(
        ~pt.any(pt.eq(margin, 0)),
        lambda analysis: analysis(margin).analytic or analysis(margin).nonzero,
    )
    return [require_nonnegative(margin), nonzero]


def _convert_other_test(test: Graph) -> Condition:
    """Convert a test that is not an inequality, such as that weights sum to one.

    An analytic equality holds everywhere, or on a null set where the posterior has no draws.
    """

    def get_operands(variable: Graph) -> Sequence[Graph]:
        return get_value_inputs(variable) if variable.type.dtype == "bool" else ()

    variables = list(iter_unvisited([test], set(), get_operands))
    kinds = {inspection.get_op_name(variable) for variable in variables}
    if inspection.get_op_name(test) == "EQ":
        operands = test.owner.inputs
    elif {"EQ", "IsInf"} <= kinds:  # pt.isclose
        operands = [x.owner.inputs[0] for x in variables if inspection.get_op_name(x) == "IsInf"]
    else:
        return Condition(pt.all(test))
    return Condition(pt.all(test), lambda analysis: all(analysis(x).analytic for x in operands))


def _require_defined(distribution: Graph) -> Iterator[Condition]:
    """Yield, for each real parameter of `distribution`, the condition that it is not NaN."""

    def require_defined(parameter: Graph) -> Condition:
        return Condition(~pt.any(pt.isnan(parameter)), lambda analysis: analysis(parameter).defined)

    for parameter in distribution.owner.inputs:
        is_real = getattr(parameter.type, "dtype", "").startswith("float")
        if is_real and parameter.owner is not None and not is_distribution(parameter):
            yield require_defined(parameter)
