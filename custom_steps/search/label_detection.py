"""Recognising the components of a mixture, by evaluating the model's terms at a few points.

The test is numerical. It selects kernels that are exact for any density, so an error costs only
efficiency.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, combinations, islice
from typing import NamedTuple

import numpy as np

from custom_steps.analysis.multimodality import has_mixture
from custom_steps.search.symmetries import LabelSymmetry, is_permutable, iter_adjacent_swaps
from custom_steps.target import Target, Variable
from custom_steps.target.block import Block
from custom_steps.target.caching import OwnerCache
from custom_steps.target.graphs import Graph, find_dependents

_TERM_SUMS: OwnerCache[list[Graph]] = OwnerCache()


@dataclass(frozen=True)
class LabelDetectionOptions:
    """The settings of `find_label_symmetry`."""

    point_count: int = 3
    jitter: float = 0.5
    max_subsets: int = 64
    """Of the axes of one length, some of which may have that length by coincidence."""
    removal_shifts: tuple[float, ...] = (1e8, -1e8, 30, -30)
    """One of these, added to a component's key, must take the component out of the mixture."""
    tolerance: float = 1e-9


_DEFAULT_OPTIONS = LabelDetectionOptions()


class DetectedSymmetry(NamedTuple):
    """A symmetry of every term but the priors of the variables that it permutes."""

    symmetry: LabelSymmetry
    is_exact: bool
    """Whether those priors are invariant too."""
    swap_log_ratio: float
    """The largest log prior ratio of a swap of adjacent components, near the initial point."""


@np.errstate(all="ignore")
def find_label_symmetry(
    target: Target,
    variables: Sequence[Variable],
    min_count: int,
    options: LabelDetectionOptions = _DEFAULT_OPTIONS,
) -> DetectedSymmetry | None:
    """Return the symmetry of the mixture in `variables` with the most components, if any."""
    permutable = [variable for variable in variables if is_permutable(variable)]
    continuous = [variable for variable in permutable if not variable.discrete]
    counts = {length for variable in continuous for length in variable.shape if length >= min_count}
    if target.calls_python or not counts:
        return None
    is_mixture = has_mixture(target, continuous)
    for count in sorted(counts, reverse=True):
        labels = [v for v in variables if v.discrete and (target.period[v.columns] == count).all()]
        if labels or is_mixture:
            full = replace(LabelSymmetry.from_count(permutable, count), labels=tuple(labels))
            for symmetry in islice(_iter_subsets(full), options.max_subsets):
                if symmetry.key_variables and (found := _test_symmetry(target, symmetry, options)):
                    return found
    return None


def _iter_subsets(full: LabelSymmetry) -> Iterator[LabelSymmetry]:
    """Yield `full` restricted to each subset of its axes and labels, the largest first."""
    items = [*full.axes, *full.labels]
    for subset in chain.from_iterable(combinations(items, n) for n in range(len(items), 0, -1)):
        axes = tuple(axis for axis in full.axes if axis in subset)
        yield LabelSymmetry(full.count, axes, tuple(v for v in full.labels if v in subset))


def _test_symmetry(
    target: Target, symmetry: LabelSymmetry, options: LabelDetectionOptions
) -> DetectedSymmetry | None:
    count, table = symmetry.count, symmetry.create_table(Block(target, target.variables))
    is_prior = np.zeros(len(target.terms), bool)
    is_prior[[target.variables.index(variable) for variable, _ in symmetry.axes]] = True
    dependents = find_dependents(target.terms, [v.value for v in symmetry.key_variables])
    if all(is_prior[index] for index, term in enumerate(target.terms) if term in dependents):
        return None
    sums = _TERM_SUMS.get_or_build(target, None, lambda: [term.sum() for term in target.terms])

    def evaluate_terms(points: np.ndarray) -> np.ndarray:
        return np.column_stack(target.evaluate(sums, points))

    def find_equal_terms(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        is_close = np.isclose(first, second, options.tolerance, options.tolerance)
        return (is_close & np.isfinite(first)).all(axis=0)

    rng = np.random.default_rng(0)
    noise = rng.normal(0, options.jitter, (options.point_count, target.size))
    points = target.origin + np.where(target.discrete, 0, noise)
    # No label refers to component 0, so that it can be removed.
    labels = rng.integers(1, count, (len(points), len(table.label_columns)))
    points[:, table.label_columns] = table.first_labels + labels
    terms, swaps = evaluate_terms(points), list(iter_adjacent_swaps(count))
    is_dependent = np.array([term in dependents for term in target.terms])
    if not np.ptp(terms[:, is_dependent & ~is_prior], axis=0).any():
        return None  # A constant likelihood would pass every test below.
    # One swap and one cycle generate all permutations.
    is_invariant = np.ones_like(is_prior)
    for permutation in (swaps[0], np.roll(np.arange(count), 1)):
        is_invariant &= find_equal_terms(terms, evaluate_terms(table.permute(points, permutation)))
        if not is_invariant[~is_prior].all():
            return None
    # Exchangeable coordinates of one mode are invariant too, but the density vanishes if any of
    # them diverges. A mixture's likelihood instead tends to that of the other components.
    step = np.isin(np.arange(target.size), table.key_columns[: len(table.key_weights)])
    if not any(
        find_equal_terms(*(evaluate_terms(points + k * shift * step) for k in (1, 2)))[
            ~is_prior
        ].all()
        for shift in options.removal_shifts
    ):
        return None
    swapped = evaluate_terms(np.vstack([table.permute(points, swap) for swap in swaps]))
    log_ratios = (swapped.reshape(len(swaps), *terms.shape) - terms).sum(axis=2)
    return DetectedSymmetry(
        symmetry, bool(is_invariant.all()), float(np.median(log_ratios, axis=1).max())
    )
