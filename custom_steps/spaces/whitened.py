"""The spaces of whitened latent variables and of their hyperparameters.

If the conditional approximation were exact, the whitened variables would be independent standard
normals at any hyperparameters, and the hyperparameters' density at fixed whitened values would be
their marginal.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from custom_steps.conditionals.coupled.conditional import CoupledConditional
from custom_steps.conditionals.coupled.gaussian import (
    CoupledFit,
    CoupledFitter,
    Expansion,
    compute_coupled_fit,
    solve_transposed,
    unwhiten_latent,
    whiten_latent,
)
from custom_steps.conditionals.gaussian import GaussianFit
from custom_steps.conditionals.grouped.cache import copy_vector
from custom_steps.internals import Indices, Vector, jit_internal, unpack_record
from custom_steps.internals.routines import BoundFunction, call_routine_into
from custom_steps.runtime.state import UNEVALUATED, State, commit_candidate, evaluate_candidate
from custom_steps.search.problem import SearchProblem
from custom_steps.spaces.space import Space, View, Workspace
from custom_steps.target.block import Block
from custom_steps.target.density import Density


class WhitenedSpace(Space):
    """The whitened latent variables, given the hyperparameters.

    No two of the first `diagonal_size` coordinates share a term.
    """

    whole, is_whitened = False, True

    def __init__(self, block: Block, hyper: Block, diagonal_size: int) -> None:
        super().__init__(block, block.size)
        self.hyper, self.diagonal_size = hyper, diagonal_size

    def __str__(self) -> str:
        return f"{self.block}, standardised"

    def view(self, workspace: Workspace) -> View:
        state, expansion = workspace.state, workspace.get_binding(self, Expansion)
        record = _WhitenedRecord(
            state,
            self.block.target.density,
            CoupledConditional(self.block, self.hyper, expansion).fitter,
            first=CoupledFit.allocate(expansion),
            second=CoupledFit.allocate(expansion),
            swapped=np.zeros(1, np.int64),
            whitened=np.empty(self.size),
            candidate_whitened=np.empty(self.size),
            hyper=np.empty(self.hyper.size),
            candidate_hyper=np.empty(self.hyper.size),
        )
        functions = (
            BoundFunction(_enter, record),
            BoundFunction(_evaluate, record),
            BoundFunction(commit_candidate, state),
        )
        return View(*functions, record.whitened, record.candidate_whitened, state.step_stats)

    def bind_gradient(self, workspace: Workspace) -> BoundFunction:
        return BoundFunction(_compute_gradient, workspace.view(self).enter.record)


class HyperparameterSpace(Space):
    """The hyperparameters, given the whitened variables. A search requires an `expansion`."""

    whole, approximates_marginal = False, True
    cost = 4
    """A gradient, a factorisation and a density."""

    def __init__(self, whitened_space: WhitenedSpace, expansion: Expansion | None = None) -> None:
        super().__init__(whitened_space.hyper, whitened_space.hyper.size)
        self._whitened_space = whitened_space
        if expansion:
            self._conditional = CoupledConditional(whitened_space.block, self.block, expansion)

    def __str__(self) -> str:
        return f"{self.block}, jointly with the latent variables"

    def fit_conditional(self, values: np.ndarray) -> GaussianFit:
        """Return the latent variables' conditional at each row of hyperparameters."""
        return self._conditional.fit(self.block.embed(values, self.block.target.origin))

    def log_marginal(self, values: np.ndarray, whitened: np.ndarray | None = None) -> np.ndarray:
        """Return the log density of rows at `whitened`: at zero, the Laplace approximation."""
        fit = self.fit_conditional(values)
        points = fit.unwhiten(np.zeros(1) if whitened is None else whitened)
        results = self.block.target.evaluate_or_neg_inf(points) + fit.log_jacobians
        return np.where(results < np.inf, results, -np.inf)

    def create_search_problem(self, position: np.ndarray) -> SearchProblem:
        problem = super().create_search_problem(position)
        return replace(
            problem,
            log_density=self.log_marginal,
            seconds_per_evaluation=problem.seconds_per_evaluation * self.cost,
            relative_cost=self.cost,
            sign_flips=np.empty((0, self.size)),
        )

    def complete_position(
        self, values: np.ndarray, position: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        return self.fit_conditional(values[None]).draw(rng)[0]

    def view(self, workspace: Workspace) -> View:
        record = workspace.view(self._whitened_space).enter.record
        enter = BoundFunction(_enter_hyper, record)
        evaluate = BoundFunction(_evaluate_hyper, record)
        commit, step_stats = BoundFunction(_commit_hyper, record), workspace.state.step_stats
        return View(enter, evaluate, commit, record.hyper, record.candidate_hyper, step_stats)


class _WhitenedRecord(NamedTuple):
    state: State
    density: Density
    fitter: BoundFunction
    first: CoupledFit
    second: CoupledFit
    swapped: Indices
    """1 if `second` is the fit at the chain's position, 0 if `first` is."""
    whitened: Vector
    candidate_whitened: Vector
    hyper: Vector
    candidate_hyper: Vector


@jit_internal(borrows=True)
def _enter(handle: int) -> float:
    self = unpack_record(_WhitenedRecord, handle)
    state, current, is_cached = self.state, self.second if self.swapped[0] else self.first, True
    for axis, column in enumerate(unpack_record(CoupledFitter, self.fitter).hyper):
        self.hyper[axis] = state.position[column]
        is_cached &= self.hyper[axis] == current.hyper[axis]
    copy_vector(state.position, state.candidate[0])
    if not is_cached:
        compute_coupled_fit(self.fitter, state.candidate[0], current)
    whiten_latent(self.fitter, current, state.position, self.whitened)
    return state.log_density[0]


@jit_internal(borrows=True)
def _evaluate(handle: int, known_log_density: float) -> float:
    self = unpack_record(_WhitenedRecord, handle)
    current = self.second if self.swapped[0] else self.first
    unwhiten_latent(self.fitter, current, self.candidate_whitened, self.state.candidate[0])
    return evaluate_candidate(self.density, self.state, UNEVALUATED)


@jit_internal(borrows=True)
def _compute_gradient(handle: int, out: Vector) -> float:
    self = unpack_record(_WhitenedRecord, handle)
    current = self.second if self.swapped[0] else self.first
    fitter = unpack_record(CoupledFitter, self.fitter)
    unwhiten_latent(self.fitter, current, self.candidate_whitened, self.state.candidate[0])
    call_routine_into(fitter.gradient, self.state.candidate[0], fitter.gradient_values)
    for i in range(len(out)):
        out[i] = fitter.gradient_values[fitter.latent[i]]
    solve_transposed(current.root, out)
    return 0.0


@jit_internal(borrows=True)
def _enter_hyper(handle: int) -> float:
    self = unpack_record(_WhitenedRecord, handle)
    log_density = _enter(handle)
    return log_density + (self.second if self.swapped[0] else self.first).log_volume[0]


@jit_internal(borrows=True)
def _evaluate_hyper(handle: int, known_log_density: float) -> float:
    self = unpack_record(_WhitenedRecord, handle)
    point, candidate = self.state.candidate[0], self.first if self.swapped[0] else self.second
    for axis, column in enumerate(unpack_record(CoupledFitter, self.fitter).hyper):
        point[column] = self.candidate_hyper[axis]
    compute_coupled_fit(self.fitter, point, candidate)
    unwhiten_latent(self.fitter, candidate, self.whitened, point)
    return evaluate_candidate(self.density, self.state, UNEVALUATED) + candidate.log_volume[0]


@jit_internal(borrows=True)
def _commit_hyper(handle: int) -> float:
    self = unpack_record(_WhitenedRecord, handle)
    self.swapped[0] ^= 1
    copy_vector(self.state.candidate[0], self.state.position)
    self.state.log_density[0] = self.state.log_density[1]
    return 0.0
