"""Continuous variables, with discrete elements marginalised by variable elimination."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from custom_steps.analysis.marginal_gradient import (
    bind_marginal_gradient,
    evaluate_marginal_gradients,
    explain_missing_gradient,
)
from custom_steps.analysis.sum_product import ConditionalTables, draw_into, fill_tables
from custom_steps.analysis.summation import BoundSummation, Summation
from custom_steps.analysis.term_sums import evaluate_term_sums
from custom_steps.analysis.terms import Terms
from custom_steps.approximations.laplace import LogDensity
from custom_steps.internals import Indices, Vector, call_bound, jit_internal, unpack_record
from custom_steps.internals.routines import BoundFunction
from custom_steps.runtime.acceptance import UNDEFINED
from custom_steps.runtime.state import State
from custom_steps.search.problem import ReferenceDistribution, SearchProblem, create_block_problem
from custom_steps.spaces.space import Space, View, Workspace
from custom_steps.target.block import Block


class SummedOut(Space):
    """A move in this space invalidates the summed elements, so `Gibbs` must follow it.

    The pair is a partially collapsed Gibbs sampler (van Dyk and Park 2008). If the space `redraws`,
    each accepted move draws the elements itself, so that a kernel in it can run alone.
    """

    def __init__(
        self, block: Block, summed: Block, summation: Summation, redraws: bool = False
    ) -> None:
        super().__init__(block, block.size)
        self.summed, self.summation, self._redraws = summed, summation, redraws
        self.evaluation_cost = summation.plan.assignment_count
        self.whole = block.size + summed.size == block.target.size

    def __str__(self) -> str:
        return f"{self.block}, with {self.summed} summed out"

    def create_search_problem(self, position: np.ndarray) -> SearchProblem:
        summer, cost = self.summation.bind(), self.summation.plan.assignment_count
        problem = create_collapsed_problem(
            self, position, summer.log_marginal, cost, not self._is_zero_inflation(position)
        )
        own_variables = {variable.rv for variable in self.block.variables}
        parts = [
            part
            for part in Terms.from_target(self.block.target).blocks
            if part.source in own_variables
        ]
        if any(
            variable in part.dependencies for part in parts for variable in self.summed.variables
        ):
            return replace(problem, prior=self._create_marginal_prior(position))
        return problem

    def _is_zero_inflation(self, position: np.ndarray) -> bool:
        """Return whether the elements are binary and their first value fixes the data."""
        target, columns = self.block.target, self.summed.columns
        terms = Terms.from_target(target)
        own_variables = {variable.rv for variable in self.summed.variables}
        is_read = np.diff(terms.get_column_dependencies(columns).indptr) > 0
        for part in terms.blocks:
            is_read[part.terms] &= part.source not in own_variables
        sums, values = terms.bind_sums(np.arange(terms.count)), np.empty((1, terms.count))
        evaluate_term_sums(
            sums.handle, self.summed.embed(target.lower[None, columns], position), values
        )
        is_binary = (target.period[columns] == 2).all()
        return bool(is_binary and is_read.any() and np.isin(values[0, is_read], [0, -np.inf]).all())

    def _create_marginal_prior(self, position: np.ndarray) -> ReferenceDistribution:
        block, target = self.block, self.block.target
        joint_variables = [
            v for v in target.variables if v in (*block.variables, *self.summed.variables)
        ]
        kept_columns = np.searchsorted(Block(target, joint_variables).columns, block.columns)
        summer = self.summation.bind({variable.rv for variable in joint_variables})
        return ReferenceDistribution(
            lambda rng, count: target.draw_prior(rng, count, joint_variables, position)[
                :, kept_columns
            ],
            lambda values: target.evaluate_or_neg_inf(
                block.embed(values, position), summer.log_marginal
            ),
        )

    def complete_position(
        self, values: np.ndarray, position: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        return self.summation.bind().redraw_points(self.block.embed(values[None], position), rng)[0]

    def view(self, workspace: Workspace) -> View:
        current, candidate = np.empty((2, self.size))
        record = _SummedOutRecord(
            get_table_cache(self.summation, workspace), self.block.columns, current, candidate
        )
        functions = (
            BoundFunction(_enter, record),
            BoundFunction(_evaluate, record),
            BoundFunction(_commit, record),
        )
        view = View(*functions, current, candidate, workspace.state.step_stats)
        if not self._redraws:
            return view
        redraw_record = _RedrawRecord(view.commit, record.cache, workspace.rng)
        return view._replace(commit=BoundFunction(_commit_and_redraw, redraw_record))

    def explain_missing_gradient(self) -> str | None:
        return explain_missing_gradient(self.summation)

    def gradients(self, positions: np.ndarray) -> np.ndarray:
        gradient = bind_marginal_gradient(self.summation, self.block.columns)
        gradients = np.empty((len(positions), self.size))
        evaluate_marginal_gradients(gradient.handle, np.array(positions, order="C"), gradients)
        return gradients

    def bind_gradient(self, workspace: Workspace) -> BoundFunction:
        gradient = bind_marginal_gradient(self.summation, self.block.columns)
        record = _GradientRecord(workspace.view(self).evaluate.record, gradient)
        return BoundFunction(_compute_gradient, record)


def create_collapsed_problem(
    space: Space,
    position: np.ndarray,
    log_marginal: LogDensity,
    evaluation_count: int,
    is_mixture: bool,
) -> SearchProblem:
    """Describe the density of `space`, given as `log_marginal` of whole points.

    If it `is_mixture`, it may have a mode for each assignment of the components.
    """
    block, joint = space.block, create_block_problem(space.block, position)
    return replace(
        joint,
        log_density=lambda values: block.target.evaluate_or_neg_inf(
            block.embed(values, position), log_marginal
        ),
        seconds_per_evaluation=evaluation_count * joint.seconds_per_evaluation,
        may_be_multimodal=is_mixture or joint.may_be_multimodal,
        is_full_posterior=space.whole,
    )


class TableCache(NamedTuple):
    """One chain's tables at its position and at a candidate, in the order given by `swapped`."""

    state: State
    summer: BoundSummation
    held: Indices
    first: ConditionalTables
    second: ConditionalTables
    swapped: Indices


def get_table_cache(summation: Summation, workspace: Workspace) -> TableCache:
    """Return the tables that the kernels of one chain share."""

    def create_cache() -> TableCache:
        summer = summation.bind()
        first = (
            summer.allocate_tables() if len(summer.work.held) else summation.get_constant_tables()
        )
        tables = first, summer.allocate_tables(), np.zeros(1, np.int64)
        return TableCache(workspace.state, summer, summer.work.held, *tables)

    return workspace.get_binding(summation, TableCache, create_cache)


@jit_internal(borrows=True, forceinline=True)
def get_current_tables(self: TableCache) -> ConditionalTables:
    """Return the tables at the chain's position, recomputed if another kernel has moved it."""
    tables = self.second if self.swapped[0] else self.first
    is_cached = not np.isnan(tables.outcome[0])
    for column in self.held:
        is_cached &= tables.point[column] == self.state.position[column]
    if not is_cached:
        fill_tables(self.summer, self.state.position, tables)
    return tables


class _SummedOutRecord(NamedTuple):
    cache: TableCache
    columns: Indices
    current: Vector
    candidate: Vector


@jit_internal(borrows=True)
def _enter(handle: int) -> float:
    cache, columns, current, _ = unpack_record(_SummedOutRecord, handle)
    for index in range(len(columns)):
        current[index] = cache.state.position[columns[index]]
    return get_current_tables(cache).outcome[0]


@jit_internal(borrows=True, forceinline=True)
def _embed_candidate(record: _SummedOutRecord) -> None:
    cache, columns, _, candidate = record
    for column in cache.held:
        cache.state.candidate[0, column] = cache.state.position[column]
    for index in range(len(columns)):
        cache.state.candidate[0, columns[index]] = candidate[index]


@jit_internal(borrows=True)
def _evaluate(handle: int, known_log_density: float) -> float:
    record = unpack_record(_SummedOutRecord, handle)
    _embed_candidate(record)
    cache = record.cache
    state, tables = cache.state, cache.first if cache.swapped[0] else cache.second
    log_marginal = fill_tables(cache.summer, state.candidate[0], tables)
    state.step_stats[UNDEFINED] += tables.outcome[1]
    return log_marginal


@jit_internal(borrows=True)
def _commit(handle: int) -> float:
    cache, columns, _, _ = unpack_record(_SummedOutRecord, handle)
    for column in columns:
        cache.state.position[column] = cache.state.candidate[0, column]
    cache.swapped[0] ^= 1
    return 0.0


class _RedrawRecord(NamedTuple):
    commit: BoundFunction
    cache: TableCache
    rng: np.random.Generator


@jit_internal()
def _commit_and_redraw(handle: int) -> float:
    commit, cache, rng = unpack_record(_RedrawRecord, handle)
    call_bound(commit, ())
    tables = cache.second if cache.swapped[0] else cache.first
    cache.state.log_density[0] = draw_into(cache.summer, tables, rng, cache.state.position)
    return 0.0


class _GradientRecord(NamedTuple):
    space: _SummedOutRecord
    gradient: BoundFunction


@jit_internal(borrows=True)
def _compute_gradient(handle: int, out: Vector) -> float:
    space, gradient = unpack_record(_GradientRecord, handle)
    _embed_candidate(space)
    return call_bound(gradient, (space.cache.state.candidate[0], out))
