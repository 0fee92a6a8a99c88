"""The description of a density that the search needs, for a model or a marginal of it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from custom_steps.analysis.structure import ModelStructure
from custom_steps.approximations.laplace import LaplaceFits, LogDensity
from custom_steps.search.symmetries import PermutationTable, PointMap, list_label_swaps
from custom_steps.target.block import Block
from custom_steps.target.caching import OwnerCache
from custom_steps.target.graphs import Graph

_LOG_PRIORS: OwnerCache[Graph] = OwnerCache()
_STEP = 1e-5  # In standard deviations.


@dataclass(frozen=True)
class ReferenceDistribution:
    """The distribution from which a search starts: the prior, or else a broad one."""

    draw: Callable[[np.random.Generator, int], np.ndarray]
    """Returns rows, possibly fewer than requested, or none."""
    log_density: LogDensity


@dataclass(frozen=True)
class SearchProblem:
    """A log density of continuous coordinates."""

    size: int
    log_density: LogDensity
    """Returns -inf wherever the density is undefined."""
    seconds_per_evaluation: float
    """An estimate from the graph. A measurement would make the draws depend on the clock."""
    prior: ReferenceDistribution | None = None
    may_be_multimodal: bool = False
    """Whether the graph has a mixture or a periodic function."""
    calls_python: bool = False
    """Whether it runs the user's code, which is evaluated only at points plausible a priori."""
    is_full_posterior: bool = True
    """False for an approximation, or a posterior conditional on other variables."""
    list_label_swaps: Callable[[], list[PointMap]] = list
    """Returns linear maps of the coordinates under which the likelihood may be invariant."""
    relative_cost: float = 1.0
    """The cost of one row, in evaluations of the chain."""
    sign_flips: np.ndarray | None = None
    """Rows of signs that may map a mode to another. Given only for an approximate density, which is
    too inaccurate far from the mass for gradient ascent to start there."""
    symmetry: PermutationTable | None = None
    """Given if the support has only one representative of each orbit: the sorted one."""

    def extend_to_orbits(self, log_density: LogDensity) -> LogDensity:
        """Return `log_density` at each row's representative, so that ascent meets no boundary."""
        table = self.symmetry
        return (lambda points: log_density(table.sort(points))) if table else log_density

    def select_representatives(self, fits: LaplaceFits) -> LaplaceFits:
        """Map `fits` to a density from `extend_to_orbits` back into the support."""
        if self.symmetry is None or not len(fits.centres):
            return fits
        select = self.symmetry.sort
        # The map is linear near each centre, so a difference gives its action on the basis.
        centres, displaced = select(fits.centres), fits.centres[:, None] + _STEP * fits.bases.mT
        displaced = select(displaced.reshape(-1, self.size)).reshape(displaced.shape)
        bases = (displaced - centres[:, None]).mT / _STEP
        is_tied = ~np.isclose(
            np.linalg.slogdet(bases)[1], np.linalg.slogdet(fits.bases)[1], 0, 0.01
        )
        bases[is_tied] = fits.bases[is_tied]
        return fits._replace(centres=centres, bases=bases, modes=select(fits.modes))


def create_block_problem(block: Block, position: np.ndarray) -> SearchProblem:
    """Describe the density of `block`, with the other variables fixed as in `position`."""
    structure = ModelStructure.from_target(block.target)
    return SearchProblem(
        block.size,
        partial(block.log_density, position=position),
        structure.cost.estimate_seconds(),
        create_block_prior(block, position),
        structure.may_be_multimodal,
        block.target.calls_python,
        block.covers_target,
        partial(list_label_swaps, block),
    )


def create_block_prior(block: Block, position: np.ndarray) -> ReferenceDistribution:
    """Return the prior of `block`, with the other variables fixed as in `position`."""
    target, variables = block.target, block.variables

    def build_log_prior() -> Graph:
        return sum(target.terms[target.variables.index(variable)].sum() for variable in variables)

    def log_density(values: np.ndarray) -> np.ndarray:
        total = _LOG_PRIORS.get_or_build(target, tuple(variables), build_log_prior)
        (results,) = target.evaluate([total], block.embed(values, position))
        return np.where(results < np.inf, results, -np.inf)

    return ReferenceDistribution(
        partial(target.draw_prior, variables=variables, point=position), log_density
    )
