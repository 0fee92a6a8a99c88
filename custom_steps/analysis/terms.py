"""A target's log density as a sum of terms, and the coordinates on which each term depends."""

from collections.abc import Sequence
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np
from pytensor.compile import SharedVariable
from pytensor.graph import ancestors
from scipy import sparse

from custom_steps.analysis.addends import split_addends
from custom_steps.analysis.dependencies import NO_COLUMN, Dependencies, make_dense
from custom_steps.analysis.local_checks import localise_checks
from custom_steps.analysis.term_sums import TermSumRecord, evaluate_term_sums, sum_by_cell
from custom_steps.analysis.tracing import Tracer
from custom_steps.internals.routines import BoundFunction
from custom_steps.target import Target, Variable
from custom_steps.target.caching import cache_on_owner
from custom_steps.target.graphs import (
    CompiledGraph,
    DataMonitor,
    Graph,
    NumpyFunction,
    compilation_lock,
    get_data,
)


class TermBlock(NamedTuple):
    """Terms of one variable or Potential. Terms with identical dependencies are summed into one."""

    source: Graph
    terms: slice
    dependencies: Dependencies
    """With one row for each term."""


class Terms:
    """The terms of a target for the current data. Use `Terms.from_target`.

    The terms are in the order of `blocks`, followed by one constant term.
    """

    def __init__(self, target: Target) -> None:
        self.target, regressions = target, target.regressions
        tracer = Tracer(target.vector, target.variables)
        addends = _split_terms(target, tracer)
        addends += [(source, regression.predictor) for source, regression in regressions.items()]
        self.blocks: list[TermBlock] = []
        self.outputs: list[Graph] = []
        """For each block its terms, or a regression's linear predictor."""
        end = 0
        for source, graph in addends:
            shape, dependencies = tracer.trace(graph)
            if source in regressions:
                count = regressions[source].get_rows()[1].size
            elif None in shape or all(columns is None for columns in dependencies.values()):
                count, graph = 1, graph.sum()
            else:
                count = prod(shape)
            by_term = make_dense([dependencies]) if None in shape else _flatten(dependencies, shape)
            self.blocks.append(TermBlock(source, slice(end, end := end + count), by_term))
            self.outputs.append(graph)
        self.count = end + 1
        self._shared = [x for x in ancestors(self.outputs) if isinstance(x, SharedVariable)]
        self._data_shapes = self._get_data_shapes()
        self._monitor = DataMonitor(tracer.get_structural_data())
        self._bound_rows: tuple[object, Any] = None, None

    @classmethod
    def from_target(cls, target: Target) -> Terms:
        """Return the terms of `target`: the same object until new data change the dependencies."""
        with compilation_lock():
            cache = _get_cache(target)
            if (old := cache.latest) is None:
                cache.latest = old = cls(target)
            elif old._monitor.poll_changes() or old._data_shapes != old._get_data_shapes():
                new = cls(target)
                old._data_shapes, old._monitor = new._data_shapes, new._monitor
                if not old._has_same_structure(new):
                    cache.latest = old = new
            return old

    @classmethod
    def get_if_built(cls, target: Target) -> Terms | None:
        """Return the terms of `target` only if they have been requested before."""
        return cls.from_target(target) if _get_cache(target).latest else None

    def _has_same_structure(self, other: Terms) -> bool:
        return self._signature == other._signature and all(
            (own.terms, own.dependencies.keys()) == (new.terms, new.dependencies.keys())
            and all(
                np.array_equal(own.dependencies[v], new.dependencies[v])  # type: ignore[arg-type]
                for v in own.dependencies
            )
            for own, new in zip(self.blocks, other.blocks, strict=True)
        )

    def _get_data_shapes(self) -> list[tuple[int, ...]]:
        return [np.shape(get_data(shared)) for shared in self._shared]

    def is_local(self, variable: Variable) -> bool:
        """Return whether every term depends on only a few elements of `variable`."""
        return all(block.dependencies.get(variable, ()) is not None for block in self.blocks)

    def get_dependencies(self, variables: Sequence[Variable]) -> sparse.csr_array:
        """Return a mask, by term and column, of the possible dependencies on `variables`."""
        row_parts, column_parts = [np.empty(0, int)], [np.empty(0, int)]
        selected = set(variables)
        for block in self.blocks:
            for variable in selected.intersection(block.dependencies):
                columns = block.dependencies[variable]
                if columns is None:
                    columns = np.arange(variable.columns.start, variable.columns.stop)
                    term_count = block.terms.stop - block.terms.start
                    columns = np.broadcast_to(columns, (term_count, len(columns)))
                row_parts.append(block.terms.start + np.nonzero(columns != NO_COLUMN)[0])
                column_parts.append(columns[columns != NO_COLUMN])
        indices = np.concatenate(row_parts), np.concatenate(column_parts)
        return sparse.csr_array(
            (np.ones(len(indices[0]), bool), indices), (self.count, self.target.size)
        )

    def get_column_dependencies(self, columns: np.ndarray) -> sparse.csr_array:
        """Return the `columns` of the dependency mask, in the given order."""
        starts = [variable.columns.start for variable in self.target.variables]
        owners = np.unique(np.searchsorted(starts, columns, side="right") - 1)
        return self.get_dependencies([self.target.variables[owner] for owner in owners])[:, columns]

    def bind_sums(self, cells: np.ndarray) -> BoundFunction:
        """Return a compiled ``f(point, out)`` that sums each term t into ``out[cells[t]]``.

        It clears `out` first, and returns the total. The point must be finite and within the
        target's periods. The function is not thread-safe.
        """
        density = self.target.density
        if self._bound_rows[0] is not density:
            self._bound_rows = density, self._collect_regression_rows()
        descriptors, counts, trials, constant = self._bound_rows[1]
        record = TermSumRecord(
            *(self._graph.routine(), descriptors, counts, trials, constant),
            *(np.asarray(cells, np.uint32), np.empty(self.count), density.saturation_limits),
        )
        return BoundFunction(sum_by_cell, record)

    def evaluate(self, points: np.ndarray) -> np.ndarray:
        """Return every term at each row of `points`, which `bind_sums` must accept."""
        sums, values = self.bind_sums(np.arange(self.count)), np.empty((len(points), self.count))
        evaluate_term_sums(sums.handle, np.require(points, float, ["C", "W"]), values)
        return values

    def _collect_regression_rows(self) -> tuple[Any, ...]:
        descriptors, total_constant, rows = [], 0.0, [np.empty((2, 0))]
        for source, terms, _ in self.blocks:
            if regression := self.target.regressions.get(source):
                constant, counts, trials = regression.get_rows()
                descriptors += [regression.family, terms.start, terms.stop]
                rows.append(np.stack([counts.ravel(), trials.ravel()]))
                total_constant += constant
        counts, trials = np.concatenate(rows, axis=1, dtype=float)
        return np.array(descriptors, np.int64), counts, trials, total_constant

    @cached_property
    def _signature(self) -> tuple[Any, ...]:
        """The types and Ops of the graph. They show which terms are summed and how checked."""
        return tuple((x.type, getattr(x.owner, "op", None)) for x in ancestors(self.outputs))

    @cached_property
    def _graph(self) -> CompiledGraph:
        with compilation_lock():
            target, graphs = self.target, _get_cache(self.target).graphs
            if self._signature not in graphs:
                graph = CompiledGraph(target.vector, self.outputs, target.rewrites)
                graphs[self._signature] = graph
            return graphs[self._signature]


class _TermCache:
    """The state that successive `Terms` of one target share."""

    def __init__(self) -> None:
        self.latest: Terms | None = None
        self.graphs: dict[tuple[Any, ...], CompiledGraph] = {}
        self.can_split: bool | None = None


@cache_on_owner
def _get_cache(target: Target) -> _TermCache:
    return _TermCache()


def _split_terms(target: Target, tracer: Tracer) -> list[tuple[Graph, Graph]]:
    """Return each source with its addends, or with its whole term if their total is wrong."""
    terms, cache = target.graph_terms, _get_cache(target)
    split = split_addends(localise_checks(list(terms.values()), tracer))
    addends = [(source, x) for source, parts in zip(terms, split, strict=True) for x in parts]
    if cache.can_split is None:
        glm_terms = [target.pymc_terms[source] for source in target.regressions]
        graphs = [graph for _, graph in addends]
        graphs += target.substitute_vector(glm_terms, target.vector)
        evaluate = NumpyFunction([target.vector], graphs, optimise=False)
        cache.can_split = target.reference.matches(
            lambda point: np.concatenate(evaluate(point), axis=None, dtype=float).sum(),
            target.reference_values[:1],
        )
    return addends if cache.can_split else list(terms.items())


def _flatten(dependencies: Dependencies, shape: Sequence[int]) -> Dependencies:
    """Return `dependencies` with one row for each element of an array of `shape`."""
    return {
        variable: columns
        if columns is None
        else np.broadcast_to(columns, (*shape, columns.shape[-1])).reshape(-1, columns.shape[-1])
        for variable, columns in dependencies.items()
    }
