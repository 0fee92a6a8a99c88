"""Hypotheses as sets of values of a vector of margins."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..prior.ranges import ValueProperties

DENSITY = "~"
"""The relation of a continuous margin that equals zero, which has a density and no probability."""
_TESTS = {
    ">": np.greater,
    ">=": np.greater_equal,
    "<": np.less,
    "<=": np.less_equal,
    "==": np.equal,
}
_NEGATIONS = {">": "<=", ">=": "<"}


@dataclass(frozen=True)
class Conjunction:
    """One relation to zero for each margin. The empty relation leaves its margin free."""

    relations: tuple[str, ...]

    def select(self, *relations: str) -> np.ndarray:
        """Return a mask of the margins that have one of `relations`."""
        return np.array([relation in relations for relation in self.relations], bool)

    def contains(self, margins: np.ndarray) -> np.ndarray:
        """Return whether each row of `margins` meets every relation other than `DENSITY`."""
        mask = np.ones(margins.shape[:-1], bool)
        for index, relation in enumerate(self.relations):
            if relation in _TESTS:
                mask &= _TESTS[relation](margins[..., index], 0)
        return mask

    def evaluate_log_kernel(self, margins: np.ndarray, bandwidths: np.ndarray) -> np.ndarray:
        """Return the log indicator, times a normal density for each `DENSITY` margin."""
        selected = self.select(DENSITY)
        scales = bandwidths[selected]
        with np.errstate(over="ignore"):
            squares = np.square(margins[..., selected] / scales).sum(axis=-1)
        log_kernel = -squares / 2 - np.log(scales * np.sqrt(2 * np.pi)).sum()
        return np.where(self.contains(margins), log_kernel, -np.inf)

    def get_penalty_weights(self, scales: np.ndarray) -> np.ndarray:
        """Return the reciprocal scales that penalise negative and positive margins, in two rows."""
        equalities = "==", DENSITY
        sides = self.select(">", ">=", *equalities), self.select("<", "<=", *equalities)
        return np.array(sides) / scales

    def is_proved_empty(self, properties: Sequence[ValueProperties]) -> bool:
        """Return whether the range of some margin rules out its relation almost surely."""
        for relation, margin in zip(self.relations, properties, strict=True):
            can_tie = margin.low <= 0 <= margin.high
            if relation != DENSITY and (margin.nonzero or margin.analytic):
                can_tie = False
            is_possible = (
                not relation
                or (">" in relation and margin.high > 0)
                or ("<" in relation and margin.low < 0)
                or (relation not in "<>" and can_tie)
            )
            if not is_possible:
                return True
        return False


@dataclass(frozen=True)
class Region:
    """A named union of disjoint conjunctions."""

    name: str
    conjunctions: tuple[Conjunction, ...]

    @classmethod
    def from_relations(cls, name: str, relations: Sequence[str]) -> Region:
        return cls(name, (Conjunction(tuple(relations)),))

    @classmethod
    def from_complement(cls, name: str, relations: Sequence[str]) -> Region:
        """Return the complement of some inequalities, partitioned by the first that fails."""
        conjunctions = (
            (*relations[:index], _NEGATIONS[relation], *[""] * (len(relations) - index - 1))
            for index, relation in enumerate(relations)
        )
        return cls(name, tuple(map(Conjunction, conjunctions)))

    @property
    def has_density(self) -> bool:
        return any(DENSITY in conjunction.relations for conjunction in self.conjunctions)

    def contains(self, margins: np.ndarray) -> np.ndarray:
        """Return whether each row of `margins` meets the inequalities of some conjunction."""
        return np.any([conjunction.contains(margins) for conjunction in self.conjunctions], axis=0)


def estimate_scales(margins: np.ndarray) -> np.ndarray:
    """Return a robust, positive standard deviation of each column of `margins`."""
    lower, upper = np.quantile(margins, [0.25, 0.75], axis=0)
    deviation = np.abs(margins - np.median(margins, axis=0)).mean(axis=0)
    return np.where(upper > lower, (upper - lower) / 1.349, np.where(deviation > 0, deviation, 1))
