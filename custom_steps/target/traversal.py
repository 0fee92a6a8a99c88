"""Graph traversals that take linear time and constant Python stack depth."""

from collections.abc import Callable, Container, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

from pytensor.graph import Apply
from pytensor.graph.traversal import toposort

type Visit[K, V] = Generator[K, V, V]
"""One step of a walk: it yields each key whose result it needs, and returns its own result."""


def memoise_walk[K, V](visit: Callable[[K], Visit[K, V]]) -> Callable[[K], V]:
    """Return a recursive function on a DAG, memoised and evaluated with an explicit stack.

    `visit(key)` is a generator function in which ``(yield other_key)`` is the recursive call.
    """
    results: dict[K, V] = {}

    def walk(root: K) -> V:
        stack = [] if root in results else [(root, visit(root))]
        result: Any = None
        while stack:
            key, generator = stack[-1]
            try:
                child = generator.send(result)
            except StopIteration as stop:
                results[key] = result = stop.value
                stack.pop()
                continue
            result = results.get(child)
            if child not in results:
                stack.append((child, visit(child)))
        return results[root]

    return walk


def visit_all[K](keys: Iterable[K]) -> Generator[K, Any, list[Any]]:
    """Return the results for `keys`, as ``yield from visit_all(keys)`` within a `Visit`."""
    results = []
    for key in keys:
        results.append((yield key))
    return results


def iter_reachable[K](roots: Iterable[K], expand: Callable[[K], Iterable[K]]) -> Iterator[K]:
    """Yield `roots` and everything reachable from them through `expand`, once each, in preorder."""
    stack, visited = list(roots)[::-1], set()
    while stack:
        if (key := stack.pop()) not in visited:
            visited.add(key)
            yield key
            stack += list(expand(key))[::-1]


def iter_pending_nodes(graph: Any, computed: Container[Any]) -> Iterator[Any]:
    """Yield, in topological order, the nodes of `graph` whose outputs are not in `computed`.

    The caller must add each node's outputs to `computed` before it requests the next node.
    PyTensor's `toposort` copies its blockers, which is quadratic over many calls.
    """
    stack = [graph]
    while stack:
        variable = stack.pop()
        if variable.owner is None or variable in computed:
            continue
        if pending := [x for x in variable.owner.inputs if x.owner and x not in computed]:
            stack += variable, *pending
        else:
            yield variable.owner


def rebuild_graphs(
    graphs: Sequence[Any],
    rewrite: Callable[[Apply, Apply], Sequence[Any] | None] = lambda node, copy: None,
    leaves: Mapping[Any, Any] | None = None,
) -> list[Any]:
    """Return `graphs` rebuilt bottom-up, with `leaves` replaced and unchanged nodes shared.

    `rewrite` receives each node and its copy with the new inputs, and may return new outputs.
    Unlike PyTensor's `clone_replace`, this neither copies nor visits the graphs of new leaves.
    """
    copies = dict(leaves or {})
    for node in toposort(graphs):
        inputs = [copies.get(variable, variable) for variable in node.inputs]
        copy = node if inputs == node.inputs else node.clone_with_new_inputs(inputs, strict=False)
        copies.update(zip(node.outputs, rewrite(node, copy) or copy.outputs, strict=True))
    return [copies.get(graph, graph) for graph in graphs]


def inline_inner_graph(op: Any, inputs: Sequence[Any]) -> list[Any]:
    """Return the outputs of the inner graph of `op`, as functions of the outer `inputs`."""
    body = op.fgraph.unfreeze()
    return rebuild_graphs(body.outputs, leaves=dict(zip(body.inputs, inputs, strict=False)))
