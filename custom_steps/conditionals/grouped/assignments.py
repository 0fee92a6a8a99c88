"""The probable values of the discrete variables above the groups, with the groups integrated out.

Each assignment gets a Laplace approximation of the shared parameters' marginal, as each model does
in the automatic reversible jump sampler of Green (2003).
"""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from custom_steps.approximations.laplace import fit_laplace
from custom_steps.conditionals.grouped.conditional import GroupConditional


@dataclass(frozen=True)
class AssignmentOptions:
    """The limits of the best-first search."""

    max_assignments: int = 16
    max_values: int = 200
    """The number of values of one element that are compared."""
    max_log_ratio: float = 12.0
    """A value that is less probable than this at fixed shared parameters is not fitted."""
    max_unscreened_values: int = 8
    """With so few values, all are fitted: each may be a model with parameters of its own."""


_OPTIONS = AssignmentOptions()


class AssignmentFit(NamedTuple):
    """A normal approximation of the transformed shared parameters, at one assignment."""

    position: np.ndarray
    """The assignment, the centre and the effects' conditional means."""
    centre: np.ndarray
    factor: np.ndarray
    log_mass: float


@np.errstate(all="ignore")
def fit_assignments(
    conditional: GroupConditional, position: np.ndarray, rng: np.random.Generator
) -> list[AssignmentFit]:
    """Return fits at the most probable assignments, in order, by a search from `position`."""
    columns = conditional.discrete_columns
    supports = [_list_values(conditional, position, column) for column in columns]
    priorities = {tuple(position[columns]): np.inf}
    if np.prod(list(map(len, supports)), dtype=float) <= _OPTIONS.max_assignments:
        priorities |= dict.fromkeys(product(*supports), np.inf)
    visited, fits = set[tuple[float, ...]](), list[AssignmentFit]()
    while priorities and len(visited) < 2 * _OPTIONS.max_assignments:
        assignment = max(priorities, key=priorities.__getitem__)
        del priorities[assignment]
        visited.add(assignment)
        start = (fits[0].position if fits else position).copy()
        start[columns] = assignment
        if (fit := _fit_assignment(conditional, start, rng)) is None:
            continue
        fits = sorted([*fits, fit], key=lambda fit: -fit.log_mass)
        if fits[0] is fit:
            priorities = {key: value for key, value in priorities.items() if value == np.inf}
            neighbours = _score_neighbours(conditional, fit.position)
            priorities |= {key: value for key, value in neighbours.items() if key not in visited}
    return fits[: _OPTIONS.max_assignments]


def _list_values(conditional: GroupConditional, position: np.ndarray, column: int) -> np.ndarray:
    """Return all values of an element, or as many as allowed, densest near its current one."""
    lower, count = conditional.terms.target.lower[column], conditional.terms.target.period[column]
    if 0 < count <= _OPTIONS.max_values:
        return lower + np.arange(count)
    reach = count or _OPTIONS.max_values + 2 * abs(position[column])
    steps = np.rint(np.geomspace(1, reach, _OPTIONS.max_values // 2))
    values = np.unique(position[column] + np.concatenate([-steps, [0], steps]))
    return values[(values >= lower) & (values < lower + count)] if count else values


def _score_neighbours(
    conditional: GroupConditional, position: np.ndarray
) -> dict[tuple[float, ...], float]:
    """Return the log probability ratio of each change of one element, if it is not negligible."""
    scores, (fit, log_marginal) = {}, conditional.fit_from_scratch(position)
    for column in conditional.discrete_columns:
        values = _list_values(conditional, position, column)
        solver = conditional.bind_newton()
        for value in values:
            point = position.copy()
            point[column] = value
            score = np.inf
            if len(values) > _OPTIONS.max_unscreened_values:
                score = conditional.refine(point[None], fit, solver)[1][0] - log_marginal
            if score > -_OPTIONS.max_log_ratio:
                scores[tuple(point[conditional.discrete_columns])] = score
    return scores


def _fit_assignment(
    conditional: GroupConditional, position: np.ndarray, rng: np.random.Generator
) -> AssignmentFit | None:
    log_density = conditional.create_marginal_density(position)
    (centre,) = conditional.get_shared(position[None])
    factor, (log_mass,) = np.eye(len(centre)), log_density(centre[None])
    if log_mass == -np.inf:
        return None
    if len(centre):
        laplace = fit_laplace(log_density, centre, factor, rng)
        centre, factor, log_mass = laplace.centres[0], laplace.bases[0], laplace.log_masses[0]
    (position,) = conditional.embed_shared(centre[None], position)
    position = conditional.move_to_conditional_means(position)
    return AssignmentFit(position, centre, factor, log_mass) if log_mass > -np.inf else None
