"""Iterative graph traversals that visit each variable once, however many roots share it."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence

from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Apply
from pytensor.scan.op import Scan

from custom_steps.toolkit import Graph, inspection, rebuild_graphs


def get_value_inputs(variable: Graph) -> Sequence[Graph]:
    """Return the inputs whose values `variable` depends on. A shape depends on none."""
    if variable.owner is None or inspection.get_op_name(variable) in ("Shape", "Shape_i"):
        return ()
    return variable.owner.inputs


class GraphFold[T]:
    """A memoised bottom-up evaluation of a graph.

    `combine` maps a variable and the results of its `get_inputs` to the variable's result.
    """

    def __init__(
        self,
        combine: Callable[[Graph, list[T]], T],
        get_inputs: Callable[[Graph], Sequence[Graph]] = get_value_inputs,
    ) -> None:
        self._combine, self._get_inputs = combine, get_inputs
        self._results: dict[Graph, T] = {}

    def __call__(self, root: Graph) -> T:
        results = self._results
        stack: list[tuple[Graph, Sequence[Graph] | None]] = [(root, None)]
        while stack:
            variable, inputs = stack.pop()
            if variable in results:
                continue
            if inputs is None:
                inputs = self._get_inputs(variable)
                stack.append((variable, inputs))
                stack.extend((operand, None) for operand in inputs)
            else:
                results[variable] = self._combine(variable, [results[key] for key in inputs])
        return results[root]


def build_dependency_test(
    is_source: Callable[[Graph], bool], blockers: Container[Graph] = ()
) -> GraphFold[bool]:
    """Return a predicate for dependence on a source, through no path that crosses `blockers`."""
    return GraphFold(
        lambda variable, results: any(results) or is_source(variable),
        lambda variable: () if variable in blockers else get_value_inputs(variable),
    )


def iter_unvisited(
    roots: Iterable[Graph],
    visited: set[Graph],
    get_inputs: Callable[[Graph], Iterable[Graph]] = get_value_inputs,
) -> Iterator[Graph]:
    """Yield `roots` and their ancestors that are not in `visited`, and add them to it."""
    stack = list(roots)
    while stack:
        if (variable := stack.pop()) not in visited:
            visited.add(variable)
            yield variable
            stack.extend(get_inputs(variable))


def expand_inner_graph(node: Apply) -> list[Graph]:
    """Return the inner outputs of a Scan or OpFromGraph `node`, in terms of its outer inputs.

    The sequences and states of a Scan remain free inputs. Other nodes have no inner outputs.
    """
    if not isinstance(op := node.op, Scan | OpFromGraph):
        return []
    body = op.fgraph.unfreeze()
    inner, outer = body.inputs, node.inputs
    if isinstance(op, Scan):
        inner, outer = op.inner_non_seqs(inner), op.outer_non_seqs(outer)
    return rebuild_graphs(body.outputs, leaves=dict(zip(inner, outer, strict=True)))
