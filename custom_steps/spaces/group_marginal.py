"""The shared parameters of a multilevel model, updated jointly with the effects."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from custom_steps.approximations.laplace import LogDensity
from custom_steps.conditionals.grouped.binding import GroupBinding
from custom_steps.conditionals.grouped.cache import (
    commit_joint_candidate,
    enter_whitened,
    evaluate_joint_candidate,
    propose_shared_parameters,
    read_shared_parameters,
)
from custom_steps.conditionals.grouped.conditional import GroupConditional
from custom_steps.conditionals.grouped.covariance_transform import transform_rows
from custom_steps.conditionals.grouped.mixture import fit_mixture
from custom_steps.internals import Vector, jit_internal, unpack_record
from custom_steps.internals.routines import BoundFunction
from custom_steps.search.problem import ReferenceDistribution, SearchProblem, create_block_prior
from custom_steps.search.symmetries import list_sign_flips
from custom_steps.spaces.group_mixture import create_mixture_view
from custom_steps.spaces.space import Space, View, Workspace
from custom_steps.target.block import Block


class GroupMarginalSpace(Space):
    """Each effect keeps its whitened value z under the conditional fit while the parameters move.

    The density gains the Jacobian, which is the product of the fit's scales. With an exact fit it
    is the parameters' marginal density, in any parametrisation of the model (the dynamic rescaling
    of Kleppe 2019). Covariance matrices use the coordinates of `covariance_transform`.
    """

    whole = False

    def __init__(
        self, block: Block, conditional: GroupConditional, mixture: BoundFunction | None = None
    ) -> None:
        super().__init__(block, block.size)
        self._conditional, self._mixture = conditional, mixture
        self.approximates_marginal = self.size + conditional.layout.size == block.target.size

    def with_mixture(self, mixture: BoundFunction) -> GroupMarginalSpace:
        """Return a space whose search problem sums over the groups' modes in `mixture`."""
        return GroupMarginalSpace(self.block, self._conditional, mixture)

    @property
    def cost(self) -> int:  # type: ignore[override]
        fit_count = 1 if self._mixture is None else len(self._mixture.record.fit_handles)
        return fit_count * self._conditional.evaluations_per_fit

    def __str__(self) -> str:
        return f"{self.block}, jointly with the groups"

    def create_search_problem(self, position: np.ndarray) -> SearchProblem:
        problem, cost = super().create_search_problem(position), self.cost
        prior = create_block_prior(self.block, position)
        conditional, pairs = self._conditional, self._conditional.transform_pairs
        # A loading and its effects can change sign together.
        variable_indices = np.repeat(
            np.arange(len(self.block.variables)),
            [Block(self.block.target, [v]).size for v in self.block.variables],
        )
        return replace(
            problem,
            log_density=self._create_marginal_density(position),
            prior=ReferenceDistribution(
                lambda rng, count: transform_rows(pairs, prior.draw(rng, count))[0],
                conditional.transform_density(prior.log_density),
            ),
            seconds_per_evaluation=problem.seconds_per_evaluation * cost,
            relative_cost=cost,
            is_full_posterior=False,
            sign_flips=list_sign_flips(variable_indices.tolist()),
        )

    def _create_marginal_density(self, position: np.ndarray) -> LogDensity:
        if (mixture := self._mixture) is None:
            return self._conditional.create_marginal_density(position)

        def log_density(values: np.ndarray) -> np.ndarray:
            results = np.full(len(values), -np.inf)
            for row in np.flatnonzero(np.isfinite(values).all(axis=1)):
                results[row] = fit_mixture(mixture, self.block.embed(values[[row]], position)[0])[1]
            return results

        return self._conditional.transform_density(log_density)

    def get_coordinates(self, positions: np.ndarray) -> np.ndarray:
        return self._conditional.get_shared(positions)

    def complete_position(
        self, values: np.ndarray, position: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        (position,) = self._conditional.embed_shared(values[None], position)
        if self._mixture is None:
            return self._conditional.move_to_conditional_means(position)
        (fits, _, weights), _ = fit_mixture(self._mixture, position)
        widths = np.diff(self._mixture.record.effect_starts)
        components = weights[:, :-1].argmax(axis=0).repeat(widths)
        position[self._conditional.layout.pattern.columns] = fits[
            components, range(len(components))
        ]
        return position

    def view(self, workspace: Workspace) -> View:
        binding = workspace.get_binding(self._conditional, GroupBinding)
        if binding.mixture_cache is not None:
            return create_mixture_view(binding.cache, binding.mixture_cache, workspace)
        current, candidate = np.empty((2, self.size))
        record = _MarginalRecord(binding.cache, current, candidate)
        enter, evaluate, commit = (BoundFunction(f, record) for f in (_enter, _evaluate, _commit))
        return View(enter, evaluate, commit, current, candidate, workspace.state.step_stats)


class _MarginalRecord(NamedTuple):
    cache: BoundFunction
    current: Vector
    candidate: Vector


@jit_internal(borrows=True)
def _enter(handle: int) -> float:
    cache, current, _ = unpack_record(_MarginalRecord, handle)
    return read_shared_parameters(cache, current) + enter_whitened(cache)


@jit_internal(borrows=True)
def _evaluate(handle: int, known_log_density: float) -> float:
    cache, _, candidate = unpack_record(_MarginalRecord, handle)
    log_jacobian = propose_shared_parameters(cache, candidate)
    return log_jacobian + evaluate_joint_candidate(cache) if log_jacobian > -np.inf else -np.inf


@jit_internal(borrows=True)
def _commit(handle: int) -> float:
    commit_joint_candidate(unpack_record(_MarginalRecord, handle).cache)
    return 0.0
