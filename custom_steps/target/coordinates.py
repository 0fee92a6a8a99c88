"""The flat, unconstrained vector of a model's free variables, and the maps to and from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc import Model
from pymc.distributions.multivariate import DirichletMultinomialRV
from pymc.logprob.transforms import CircularTransform
from pytensor.tensor.random.basic import MultinomialRV

from custom_steps.target.batches import BatchFunction, SeedFunction
from custom_steps.target.caching import cache_on_owner
from custom_steps.target.graphs import Graph, replace_variables


@dataclass(frozen=True, eq=False)
class Variable:
    """A free variable and its columns in the flat vector."""

    rv: Graph
    value: Graph
    transform: Any
    shape: tuple[int, ...]
    """The shape on the constrained scale."""
    value_shape: tuple[int, ...]
    columns: slice

    @property
    def name(self) -> str:
        return self.rv.name

    @property
    def value_name(self) -> str:
        return self.value.name

    @property
    def op(self) -> Any:
        """The distribution's Op."""
        return self.rv.owner.op

    @property
    def size(self) -> int:
        """The number of elements on the constrained scale."""
        return prod(self.shape)

    @property
    def discrete(self) -> bool:
        return not self.value.dtype.startswith("float")

    @property
    def is_multinomial(self) -> bool:
        """Whether the counts along the last axis sum to the distribution's `n`."""
        return isinstance(self.op, MultinomialRV | DirichletMultinomialRV)

    @property
    def circular(self) -> bool:
        return isinstance(self.transform, CircularTransform)

    @property
    def transformed(self) -> bool:
        """Whether the two scales differ. Within one period, they do not for an angle."""
        return self.transform is not None and not self.circular

    @property
    def has_dependent_elements(self) -> bool:
        """Whether some elements determine the others, as in a simplex."""
        return self.size != prod(self.value_shape)


class Coordinates:
    """The free variables of a model, concatenated in one vector."""

    def __init__(self, model: Model, point: Mapping[str, np.ndarray]) -> None:
        self.model = model
        constrained = model.replace_rvs_by_values([*model.free_RVs, *model.deterministics])
        names = [variable.name for variable in (*model.free_RVs, *model.deterministics)]
        self.expressions: dict[str, Graph] = dict(zip(names, constrained, strict=True))
        """Free variables and Deterministics as functions of the value variables."""
        values = [model.rvs_to_values[rv] for rv in model.free_RVs]
        shapes = [np.shape(point[value.name]) for value in values]
        self._to_constrained = BatchFunction(values, shapes, constrained[: len(values)])
        self.origin = np.concatenate([np.ravel(point[value.name]) for value in values], dtype=float)
        self._interior = self._to_constrained(self.origin[None])
        variables, end = [], 0
        for rv, value, shape, constrained_value in zip(
            model.free_RVs, values, shapes, self._interior, strict=True
        ):
            columns = slice(end, end := end + prod(shape))
            transform = model.rvs_to_transforms[rv]
            variables.append(
                Variable(rv, value, transform, constrained_value.shape[1:], shape, columns)
            )
        self.variables = tuple(variables)
        self.size = end
        self._value_names = [variable.value_name for variable in variables]
        self._angle_columns = [variable.columns for variable in variables if variable.circular]

    def ravel(self, point: Mapping[str, np.ndarray]) -> np.ndarray:
        """Flatten a PyMC point by name, regardless of the order of its keys."""
        flat = np.concatenate([point[name] for name in self._value_names], None, dtype=float)
        return self._wrap_angles(flat)

    def _wrap_angles(self, points: np.ndarray) -> np.ndarray:
        """Wrap the angles in `points` into [-pi, pi), in place."""
        for columns in self._angle_columns:
            period_count = np.floor((points[..., columns] + np.pi) / (2 * np.pi))
            points[..., columns] -= 2 * np.pi * period_count
        return points

    def substitute_vector(self, expressions: Sequence[Graph], vector: Graph) -> list[Graph]:
        """Rewrite expressions of the value variables as expressions of the flat vector."""
        values = [variable.value for variable in self.variables]
        shapes = [variable.value_shape for variable in self.variables]
        return replace_variables(expressions, BatchFunction.split(vector, values, shapes))

    def evaluate(
        self, expressions: Sequence[Graph], points: np.ndarray, get_seed: SeedFunction = int
    ) -> list[np.ndarray]:
        """Evaluate expressions of the value variables at each row of `points`."""
        return self._build_batch_function(*expressions)(points, get_seed)

    @cache_on_owner
    def _build_batch_function(self, *expressions: Graph) -> BatchFunction:
        values = [variable.value for variable in self.variables]
        shapes = [variable.value_shape for variable in self.variables]
        return BatchFunction(values, shapes, list(expressions))

    def constrain(
        self, points: np.ndarray, names: Sequence[str] | None = None, get_seed: SeedFunction = int
    ) -> dict[str, np.ndarray]:
        """Return the constrained free variables and Deterministics at each row of `points`."""
        names = list(self.expressions if names is None else names)
        results = {
            variable.name: points[:, variable.columns]
            .reshape(len(points), *variable.shape)
            .astype(variable.value.dtype, copy=False)
            for variable in self.variables
            if variable.name in names and not variable.transformed
        }
        if remaining := [name for name in names if name not in results]:
            values = self.evaluate([self.expressions[name] for name in remaining], points, get_seed)
            results.update(zip(remaining, values, strict=True))
        return {name: results[name] for name in names}

    def unconstrain(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """Convert draws of every free variable, shaped (n, *shape), to rows of the flat vector.

        A value that was rounded onto a bound becomes finite, and one beyond the bound becomes NaN.
        """
        count = len(values[self.variables[0].name])
        constrained = np.hstack(
            [np.reshape(values[v.name], (count, v.size)) for v in self.variables]
        )
        constrained = constrained.astype(float)
        if not any(variable.transformed for variable in self.variables):
            return self._wrap_angles(constrained)
        points = self._to_unconstrained(constrained)[0]
        if (rounded := np.isinf(points).any(axis=1)).any():
            interior = np.concatenate(self._interior, axis=None)
            points[rounded] = self._to_unconstrained(nudge_towards(constrained[rounded], interior))[
                0
            ]
        return self._wrap_angles(np.where(np.isfinite(points), points, np.nan))

    @cached_property
    def _to_unconstrained(self) -> BatchFunction:
        constrained = {variable: variable.rv.type() for variable in self.variables}
        values = self.build_value_graphs(constrained)
        flat = pt.concatenate([values[variable.value].ravel() for variable in self.variables])
        return BatchFunction(
            list(constrained.values()), [variable.shape for variable in constrained], [flat]
        )

    def build_value_graphs(self, constrained: Mapping[Variable, Graph]) -> dict[Graph, Graph]:
        """Return the value variables as functions of the `constrained` values.

        A transform may depend on other variables, through a random bound. Variables that are not
        in `constrained` keep their unconstrained values. An entry may depend on earlier RVs.
        """
        substitutions = {rv: self.model.rvs_to_values[rv] for rv in self.model.observed_RVs}
        values = {}
        for variable in self.variables:
            inputs = variable.rv.owner.inputs
            if variable in constrained:
                value = constrained_value = constrained[variable]
                if variable.transformed:
                    value = variable.transform.forward(constrained_value, *inputs)
                if variable.has_dependent_elements:
                    # `forward` would map a point off the simplex onto it without an error.
                    round_trip = variable.transform.backward(value, *inputs)
                    error = abs(round_trip - constrained_value).max()
                    is_outside = error > 1e-6 * (1 + abs(round_trip).max())
                    value = pt.where(is_outside, np.nan, value)
                values[variable.value], constrained_value = replace_variables(
                    [value, constrained_value], substitutions
                )
            elif variable.transformed:
                (constrained_value,) = replace_variables(
                    [variable.transform.backward(variable.value, *inputs)], substitutions
                )
            else:
                constrained_value = variable.value
            substitutions[variable.rv] = constrained_value
        return values

    def format_point(self, point: np.ndarray) -> str:
        """Format `point` on the constrained scale, for a message."""
        values = self._to_constrained(point[None])
        return ", ".join(
            f"{variable.name}={np.array2string(value[0], separator=', ', threshold=20)}"
            for variable, value in zip(self.variables, values, strict=True)
        )


def nudge_towards(values: np.ndarray, destination: np.ndarray) -> np.ndarray:
    """Move `values` towards `destination` by the smallest step that is not rounded away."""
    step = np.maximum(np.spacing(np.abs(values)), 1e-300)
    return values + np.sign(destination - values) * step
