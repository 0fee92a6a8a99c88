"""Blocks: subsets of a model's variables that are updated together."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pytensor.tensor as pt

from custom_steps.target.batches import BatchFunction
from custom_steps.target.caching import OwnerCache
from custom_steps.target.coordinates import Variable
from custom_steps.target.graphs import CompiledGraph, Graph, replace_variables
from custom_steps.target.target import Target

_MAPS: OwnerCache[tuple[CompiledGraph, CompiledGraph]] = OwnerCache()


class Block:
    """`variables`, flattened in the given order, on the unconstrained or constrained scale."""

    def __init__(self, target: Target, variables: Sequence[Variable]) -> None:
        self.target = target
        self.variables = tuple(variables)
        self.columns = np.concatenate([np.arange(target.size)[v.columns] for v in variables])
        self.size = len(self.columns)
        self.covers_target = self.size == target.size
        self.transformed = any(variable.transformed for variable in variables)

    def __str__(self) -> str:
        return ", ".join(variable.name for variable in self.variables)

    def count_elements(self, constrained: bool) -> int:
        """Return the element count. A simplex has one more on the constrained scale."""
        return sum(variable.size for variable in self.variables) if constrained else self.size

    def get_discrete_mask(self, constrained: bool) -> np.ndarray:
        """Return a mask of the integer elements."""
        lengths = [
            Block(self.target, [variable]).count_elements(constrained)
            for variable in self.variables
        ]
        return np.repeat([variable.discrete for variable in self.variables], lengths)

    def embed(self, values: np.ndarray, position: np.ndarray) -> np.ndarray:
        """Return full points with `values` in this block's columns and `position` in the others."""
        points = np.empty((len(values), self.target.size))
        points[:] = position
        points[:, self.columns] = values
        return points

    def log_density(self, values: np.ndarray, position: np.ndarray) -> np.ndarray:
        """Apply `Target.evaluate_or_neg_inf` to rows of this block's coordinates."""
        return self.target.evaluate_or_neg_inf(self.embed(values, position))

    def get_constrained_values(self, points: np.ndarray) -> np.ndarray:
        """Return this block's values on the constrained scale at each row of `points`."""
        values = self.target.constrain(points, [variable.name for variable in self.variables])
        return np.hstack([x.reshape(len(points), -1) for x in values.values()], dtype=float)

    @cached_property
    def maps(self) -> tuple[CompiledGraph, CompiledGraph]:
        """The maps to the constrained scale and back. The first output is the log Jacobian."""
        return _MAPS.get_or_build(self.target, self.variables, self._compile_maps)

    def _compile_maps(self) -> tuple[CompiledGraph, CompiledGraph]:
        target, vector = self.target, pt.dvector("vector")
        constrained = [target.expressions[variable.name] for variable in self.variables]
        to_constrained = target.substitute_vector(
            [self._build_log_jacobian(), *constrained], vector
        )

        # The inverse map's input is the candidate followed by the full position.
        inputs = {variable: variable.rv.type() for variable in self.variables}
        values = target.build_value_graphs(inputs)
        (log_jacobian,) = replace_variables([self._build_log_jacobian()], values)
        to_unconstrained = [log_jacobian, *(values[variable.value] for variable in self.variables)]
        to_unconstrained = target.substitute_vector(
            to_unconstrained, vector[self.count_elements(constrained=True) :]
        )
        shapes = [variable.shape for variable in self.variables]
        to_unconstrained = replace_variables(
            to_unconstrained, BatchFunction.split(vector, list(inputs.values()), shapes)
        )
        return CompiledGraph(vector, to_constrained), CompiledGraph(vector, to_unconstrained)

    def _build_log_jacobian(self) -> Graph:
        terms = [
            variable.transform.log_jac_det(variable.value, *variable.rv.owner.inputs).sum()
            for variable in self.variables
            if variable.transformed
        ]
        return self.target.model.replace_rvs_by_values([pt.add(0.0, *terms)])[0]
