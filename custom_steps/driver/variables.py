"""Selection of the variables of a result, and their computation from a run's raw draws."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pytensor.graph import ancestors

from custom_steps.driver.run import Run
from custom_steps.runtime.loop import STATISTICS
from custom_steps.target import Target, Variable
from custom_steps.target.caching import OwnerCache
from custom_steps.target.graphs import Graph

_POINTWISE_TERMS: OwnerCache[list[Graph]] = OwnerCache()

type Arrays = dict[str, np.ndarray]

_MAX_MONITORED_COLUMNS = 200
"""Columns stored of a free variable that the result omits, for the convergence check."""
_MAX_SMALL_SIZE = 50
"""A Deterministic with at most this many elements is always checked for convergence."""
_ITEM_BYTES = 8


@dataclass(frozen=True)
class ResultOptions:
    """The variables and groups that a result holds."""

    target: Target
    names: list[str]
    thin: int
    log_likelihood: bool
    example: Mapping[str, Arrays]
    """One draw of the posterior and the log likelihood, by group, with shape (1, 1, ...)."""

    @classmethod
    def from_arguments(
        cls,
        target: Target,
        var_names: Sequence[str] | None,
        thin: int,
        log_likelihood: bool,
        start: np.ndarray,
    ) -> ResultOptions:
        """Validate `var_names` and evaluate them once, so that errors surface before sampling."""
        available = list(target.expressions)
        requested = [var_names] if isinstance(var_names, str) else var_names or available
        names = list(dict.fromkeys(getattr(key, "name", key) for key in requested))
        if unknown := [name for name in names if name not in available]:
            raise ValueError(f"var_names has {unknown}, but the model has only {available}")

        def evaluate_example(point: np.ndarray) -> dict[str, Arrays]:
            groups = {"posterior": _split_chains(target.constrain(point[None], names), 1)}
            if log_likelihood:
                groups["log_likelihood"] = compute_log_likelihood(target, point[None, None])
            return groups

        try:
            example = evaluate_example(target.origin)
        except Exception:  # The model need only be defined at the start, which initvals may set.
            example = evaluate_example(start)
        return cls(target, names, int(thin), bool(log_likelihood), example)

    @property
    def monitored_names(self) -> list[str]:
        """The names that are checked for convergence: all but the large Deterministics."""
        free_names = {variable.name for variable in self.target.variables}
        max_size = max(_MAX_SMALL_SIZE, self.target.size)
        example = self.example["posterior"]
        return [name for name in self.names if name in free_names or example[name].size <= max_size]

    def get_required_variables(self) -> list[Variable]:
        """Return the free variables from which the result is computed."""
        if self.log_likelihood or len(self.names) == len(self.target.expressions):
            return list(self.target.variables)
        inputs = set(ancestors([self.target.expressions[name] for name in self.names]))
        return [variable for variable in self.target.variables if variable.value in inputs]

    def get_columns(self) -> np.ndarray:
        """Return the columns to store: all of a required variable's, a subset of any other's."""
        required, stored = set(self.get_required_variables()), []
        for variable in self.target.variables:
            columns = np.arange(variable.columns.start, variable.columns.stop)
            stride = 1 if variable in required else 1 + len(columns) // _MAX_MONITORED_COLUMNS
            stored.append(columns[::stride])
        return np.concatenate(stored)

    def count_sampling_bytes(self) -> int:
        """Count the bytes per draw that sampling and the convergence checks need."""
        views = {v.name for v in self.target.variables if not (v.transformed or v.discrete)}
        example = self.example["posterior"]
        derived = sum(example[name].size for name in self.monitored_names if name not in views)
        return _ITEM_BYTES * (len(self.get_columns()) + len(STATISTICS) + derived)

    def count_deferred_bytes(self) -> dict[str | None, int]:
        """Count the bytes per draw of each large Deterministic, and (None) the log likelihood.

        These are computed once, after sampling.
        """
        large = set(self.names) - set(self.monitored_names)
        counts: dict[str | None, int] = {
            name: array.nbytes for name, array in self.example["posterior"].items() if name in large
        }
        if self.log_likelihood:
            counts[None] = sum(array.nbytes for array in self.example["log_likelihood"].values())
        return counts

    def omit(self, names: Sequence[str | None]) -> ResultOptions:
        """Return options without `names`, where None stands for the log likelihood.

        The free variables from which they can be computed later are added.
        """
        required = [variable.name for variable in self.get_required_variables()]
        kept = [name for name in dict.fromkeys([*required, *self.names]) if name not in names]
        return replace(self, names=kept, log_likelihood=self.log_likelihood and None not in names)


def compute_variables(run: Run, names: Sequence[str]) -> Arrays:
    """Return variables on the constrained scale, with shape (chains, draws, ...)."""
    target, points = run.job.sampler.target, run.points.reshape(-1, len(run.columns))
    if len(run.columns) == target.size:
        return _split_chains(target.constrain(points, names, run.get_seed), len(run.points))
    results: Arrays = {}
    buffer = np.tile(target.origin, (min(len(points), run.max_full_rows), 1))
    for start in range(0, len(points), len(buffer)):
        chunk = buffer[: len(points) - start]
        chunk[:, run.columns] = points[start : start + len(chunk)]

        def get_seed(row: int, start: int = start) -> Any:
            return run.get_seed(start + row)

        for name, values in target.constrain(chunk, names, get_seed).items():
            if name not in results:
                results[name] = np.empty((len(points), *values.shape[1:]), values.dtype)
            results[name][start : start + len(chunk)] = values
    return _split_chains(results, len(run.points))


def compute_log_likelihood(target: Target, points: np.ndarray) -> Arrays:
    """Return the pointwise log likelihood at `points`, which have shape (chains, draws, size)."""
    model = target.model
    if not model.observed_RVs:
        return {}
    terms = _POINTWISE_TERMS.get_or_build(
        target, None, lambda: model.logp(model.observed_RVs, sum=False)
    )
    values = target.evaluate(terms, points.reshape(-1, target.size))
    names = [rv.name for rv in model.observed_RVs]
    return _split_chains(dict(zip(names, values, strict=True)), len(points))


def _split_chains(arrays: Arrays, chain_count: int) -> Arrays:
    return {
        name: array.reshape(chain_count, len(array) // chain_count, *array.shape[1:])
        for name, array in arrays.items()
    }
