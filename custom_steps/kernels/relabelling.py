"""Label switching: moves between the labellings of a mixture, and a space with only one of them.

`Relabelling` is the permutation sampler (Frühwirth-Schnatter 2001) with a Metropolis-Hastings
correction, so it is exact even if the prior tells the components apart. Other kernels move in a
`SortedSpace`, in which each orbit of K! modes is one mode.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from custom_steps.adaptation.base import Parameters
from custom_steps.internals import Indices, Vector, call_bound, jit_internal, unpack_record
from custom_steps.internals.routines import BoundFunction
from custom_steps.kernels.kernel import Kernel
from custom_steps.runtime.acceptance import accept, log_uniforms
from custom_steps.runtime.state import UNEVALUATED
from custom_steps.search.problem import ReferenceDistribution, SearchProblem
from custom_steps.search.symmetries import LabelSymmetry, PermutationTable
from custom_steps.spaces.space import Space, View, Workspace
from custom_steps.spaces.unconstrained import Unconstrained
from custom_steps.target import Target
from custom_steps.target.block import Block


class Relabelling(Kernel):
    """Each step makes these moves, whose proposals are symmetric and preserve volume.

    1. A uniformly random permutation, which is always accepted if the symmetry is exact.
    2. Unless it `is_exact`, several random transpositions.
    3. An exchange of only the sort keys of two components that are adjacent in that order. This
       lets two components pass each other, which no move in a `SortedSpace` can.

    Its random inputs are the permutations, a log uniform for each move, and the rank for move 3.
    """

    name = "relabelling"

    def __init__(self, target: Target, symmetry: LabelSymmetry, is_exact: bool) -> None:
        super().__init__(Unconstrained(Block(target, symmetry.variables)))
        self._count, self._table = symmetry.count, symmetry.create_table(self.space.block)
        self._move_count = 1 if is_exact else 1 + symmetry.count // 2
        self.random_input_width = self._move_count * (symmetry.count + 1) + 2

    def draw_random_inputs(
        self, parameters: Parameters, rng: np.random.Generator, out: np.ndarray
    ) -> None:
        count, shape = self._count, (len(out), self._move_count)
        permutations = np.tile(np.arange(count), (*shape, 1))
        first = rng.integers(count, size=(*shape, 1))
        second = (first + rng.integers(1, count, size=first.shape)) % count
        np.put_along_axis(permutations, first, second, axis=2)
        np.put_along_axis(permutations, second, first, axis=2)
        permutations[:, 0] = rng.permuted(permutations[:, 0], axis=1)
        moves = np.concatenate([permutations, log_uniforms(rng, (*shape, 1))], axis=2)
        out[:, :-2] = moves.reshape(len(out), -1)
        out[:, -2] = rng.integers(count - 1, size=len(out))
        out[:, -1] = log_uniforms(rng, len(out))

    def bind(self, parameters: Parameters, workspace: Workspace) -> BoundFunction:
        record = _create_record(workspace.view(self.space), self._table, self._count, 0)
        return BoundFunction(_transition, record)

    def estimate_cost(self, parameters: Parameters) -> float:
        return self._move_count + 1

    def remove_symmetry(self, positions: np.ndarray) -> np.ndarray:
        columns, positions = self.space.block.columns, positions.copy()
        positions[:, columns] = self._table.sort(positions[:, columns])
        return positions


class SortedSpace(Space):
    """The coordinates of `base`, with the components sorted by their keys.

    A move keeps the permutation that sorts the chain's position, so a candidate whose keys are not
    in order has zero density. The density is evaluated under the chain's own labelling.
    """

    def __init__(self, base: Space, symmetry: LabelSymmetry, is_exact: bool) -> None:
        super().__init__(base.block, base.size)
        self._base, self._count = base, symmetry.count
        self._table = symmetry.create_table(base.block)
        self.whole, self.evaluation_cost = base.whole and is_exact, base.evaluation_cost

    def __str__(self) -> str:
        return f"{self._base}, with the components sorted"

    def get_coordinates(self, positions: np.ndarray) -> np.ndarray:
        return self._table.sort(self._base.get_coordinates(positions))

    def create_search_problem(self, position: np.ndarray) -> SearchProblem:
        problem, table = self._base.create_search_problem(position), self._table
        labelling, prior = self._get_labelling(position), problem.prior

        def evaluate_sorted(values: np.ndarray) -> np.ndarray:
            is_sorted = (table.get_sort_orders(values) == np.arange(self._count)).all(axis=1)
            log_densities = np.full(len(values), -np.inf)
            if is_sorted.any():
                rows = table.permute(values[is_sorted], labelling)
                log_densities[is_sorted] = problem.log_density(rows)
            return log_densities

        log_orbit_size = np.log(np.arange(1, self._count + 1)).sum()
        return replace(
            problem,
            log_density=evaluate_sorted,
            prior=prior
            and ReferenceDistribution(
                lambda rng, count: table.sort(prior.draw(rng, count)),
                lambda values: prior.log_density(table.permute(values, labelling)) + log_orbit_size,
            ),
            is_full_posterior=problem.is_full_posterior and self.whole,
            list_label_swaps=list,
            symmetry=table,
        )

    def complete_position(
        self, values: np.ndarray, position: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        (labelled,) = self._table.permute(values[None], self._get_labelling(position))
        return self._base.complete_position(labelled, position, rng)

    def view(self, workspace: Workspace) -> View:
        base = workspace.view(self._base)
        record = _create_record(base, self._table, self._count, self.size)
        functions = BoundFunction(_enter, record), BoundFunction(_evaluate, record), base.commit
        return View(*functions, record.current, record.candidate, base.step_stats)

    def _get_labelling(self, position: np.ndarray) -> np.ndarray:
        """Return the permutation that maps sorted components to their labels in `position`."""
        return self._table.get_sort_orders(self._base.get_coordinates(position[None]))[0].argsort()


class _Record(NamedTuple):
    base: View
    table: PermutationTable
    permutation: Indices
    inverse: Indices
    keys: Vector
    elements: Vector
    current: Vector
    candidate: Vector


def _create_record(base: View, table: PermutationTable, count: int, size: int) -> _Record:
    permutations, points = np.zeros((2, count), np.int64), np.empty((2, size))
    buffers = np.empty(count), np.empty(len(table.columns))
    return _Record(base, table, permutations[0], permutations[1], *buffers, *points)


@jit_internal(borrows=True)
def _permute(
    handle: int, permutation: Indices, inverse: Indices, point: Vector, out: Vector
) -> None:
    """Do what `PermutationTable.permute` does, for one `point`."""
    record = unpack_record(_Record, handle)
    table, elements, count = record.table, record.elements, len(record.elements)
    for column in range(len(point)):
        out[column] = point[column]
    for element in range(count):
        column = table.columns[element]
        elements[element] = point[column] if column >= 0 else 0.0
        for other in range(element + min(column, 0), element):
            elements[element] -= elements[other]
    for element in range(count):
        source = element
        for entry in (element, count + element):
            index = table.indices[entry]
            source += (permutation[index] - index) * table.strides[entry]
        if table.columns[element] >= 0:
            out[table.columns[element]] = elements[source]
    for entry in range(len(table.label_columns)):
        column, first = table.label_columns[entry], table.first_labels[entry]
        out[column] = first + inverse[int(out[column] - first)]


@jit_internal(borrows=True)
def _compute_keys(handle: int, point: Vector) -> None:
    record = unpack_record(_Record, handle)
    columns, weights = record.table.key_columns, record.table.key_weights
    for component in range(len(record.keys)):
        record.keys[component] = 0.0
        for entry in range(len(weights)):
            column = columns[component * len(weights) + entry]
            record.keys[component] += weights[entry] * point[column]


@jit_internal(borrows=True)
def _sort_components(handle: int) -> None:
    """Set the permutation, and its inverse, to the stable sort order of the current point."""
    record = unpack_record(_Record, handle)
    _compute_keys(handle, record.base.current)
    keys = record.keys
    for component in range(len(keys)):
        rank = 0
        for other in range(len(keys)):
            is_tied = keys[other] == keys[component] and other < component
            rank += keys[other] < keys[component] or is_tied
        record.permutation[rank], record.inverse[component] = component, rank


@jit_internal(borrows=True)
def _enter(handle: int) -> float:
    record = unpack_record(_Record, handle)
    log_density = call_bound(record.base.enter, ())
    _sort_components(handle)
    _permute(handle, record.permutation, record.inverse, record.base.current, record.current)
    return log_density


@jit_internal(borrows=True)
def _evaluate(handle: int, known_log_density: float) -> float:
    record = unpack_record(_Record, handle)
    _compute_keys(handle, record.candidate)
    for component in range(1, len(record.keys)):
        if not record.keys[component - 1] < record.keys[component]:
            return -np.inf
    _permute(handle, record.inverse, record.permutation, record.candidate, record.base.candidate)
    return call_bound(record.base.evaluate, (UNEVALUATED,))


@jit_internal(borrows=True)
def _try_candidate(handle: int, log_density: float, log_uniform: float) -> bool:
    """Accept or reject the candidate. Counting it would inflate the acceptance rate."""
    view = unpack_record(_Record, handle).base
    accepted = accept(call_bound(view.evaluate, (UNEVALUATED,)) - log_density, log_uniform)
    if accepted:
        call_bound(view.commit, ())
    return accepted


@jit_internal(borrows=True)
def _transition(handle: int, random_inputs: Vector, info: Vector) -> float:
    view, table, permutation, inverse, keys, _, _, _ = unpack_record(_Record, handle)
    count, width = len(permutation), len(table.key_weights)
    for start in range(0, len(random_inputs) - 2, count + 1):
        log_density = call_bound(view.enter, ())
        for component in range(count):
            permutation[component] = int(random_inputs[start + component])
            inverse[permutation[component]] = component
        _permute(handle, permutation, inverse, view.current, view.candidate)
        info[0] = _try_candidate(handle, log_density, random_inputs[start + count])

    log_density, rank = call_bound(view.enter, ()), int(random_inputs[-2])
    _sort_components(handle)
    lower, upper = permutation[rank], permutation[rank + 1]
    for column in range(len(view.current)):
        view.candidate[column] = view.current[column]
    for entry in range(width):  # A reflection in the plane on which the two keys are equal.
        shift = (keys[upper] - keys[lower]) * table.key_weights[entry]
        view.candidate[table.key_columns[lower * width + entry]] += shift
        view.candidate[table.key_columns[upper * width + entry]] -= shift
    _try_candidate(handle, log_density, random_inputs[-1])
    return 0.0
