"""Chain start points: `initvals`, or else PyMC's jittered initial point, at positive density."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from pytensor.graph import Variable as Symbol

from custom_steps.sampler import find_variables
from custom_steps.search.feasible import count_invalid_terms, find_feasible_point
from custom_steps.target import Target, Variable
from custom_steps.target.forward import make_initial_point_function
from custom_steps.target.graphs import NumpyFunction, find_dependents

Initvals = Mapping[Any, Any] | Sequence[Mapping[Any, Any] | None] | None

# The scale decreases to zero over the attempts, for models whose support is narrow.
_JITTER_SCALES = [*[1.0] * 5, *0.5 ** np.arange(1, 11), 0.0]


class Starts(NamedTuple):
    """A point of positive density for each chain."""

    points: np.ndarray
    pinned: np.ndarray
    """Mask of the chains that have `initvals`, whose starts a mode search must not replace."""


def create_starts(
    target: Target, initvals: Initvals, rngs: Sequence[np.random.Generator]
) -> Starts:
    """Return PyMC's initial point for each of `rngs`, jittered except where `initvals` sets it."""
    chain_initvals = initvals if isinstance(initvals, Sequence) else [initvals] * len(rngs)
    if len(chain_initvals) != len(rngs):
        raise ValueError(f"initvals has {len(chain_initvals)} entries for {len(rngs)} chains")
    point_functions: dict[int, Any] = {id(None): target.initial_point}
    starts: list[np.ndarray] = []
    for overrides, rng in zip(chain_initvals, rngs, strict=True):
        fixed = find_variables(target, list(overrides or {}))
        if id(overrides) not in point_functions:
            point_functions[id(overrides)] = _make_initial_point_function(target, overrides or {})
        centre = target.ravel(point_functions[id(overrides)](rng.integers(2**30)))
        free = [variable for variable in target.variables if variable not in fixed]
        jitter_mask = np.zeros(target.size, bool)
        for variable in free:
            jitter_mask[variable.columns] = not variable.discrete
        for jitter_scale in _JITTER_SCALES:
            start = centre + jitter_scale * jitter_mask * rng.uniform(-1, 1, target.size)
            start = _restore_fixed_values(target, fixed, centre, start)
            if np.isfinite(target.log_density(start[None])[0]):
                break
        else:
            start = centre + jitter_mask * rng.uniform(-1, 1, target.size)
            start = find_feasible_point(target, start, free, rng)
            start = _restore_fixed_values(target, fixed, centre, start)
            # Without jitter, the error message shows the values that the user knows.
            start = start if np.isfinite(target.log_density(start[None])[0]) else centre
            check_start(target, start)
        starts.append(start)
    return Starts(np.array(starts), np.array([bool(overrides) for overrides in chain_initvals]))


def create_step_start(
    target: Target, point: np.ndarray, sampled: Sequence[Variable], rng: np.random.Generator
) -> Starts:
    """Return the start of a step method's chain, from the `point` that `pm.sample` passes.

    A step does not receive `initvals`, so any value other than PyMC's default is treated as one.
    """
    finite_point = np.nan_to_num(point, posinf=0, neginf=0)
    free = [v for v in sampled if np.allclose(finite_point[v.columns], target.origin[v.columns])]
    if not np.isfinite(target.log_density(point[None])[0]):
        point = find_feasible_point(target, point, free, rng)
    check_start(target, point)
    return Starts(point[None], np.array([len(free) < len(sampled)]))


def _restore_fixed_values(
    target: Target, fixed: Sequence[Variable], original: np.ndarray, moved: np.ndarray
) -> np.ndarray:
    """Return `moved`, with the constrained values that the `fixed` variables have in `original`.

    They differ where the bounds of a fixed variable depend on a jittered one.
    """
    names = [variable.name for variable in fixed if variable.transformed]
    if not names or np.array_equal(original, moved, equal_nan=True):
        return moved
    constrained = target.constrain(
        np.array([original, moved]), [variable.name for variable in target.variables]
    )
    if all(np.array_equal(*constrained[name]) for name in names):
        return moved
    values = {name: rows[:1] if name in names else rows[1:] for name, rows in constrained.items()}
    return target.unconstrain(values)[0]


def _make_initial_point_function(target: Target, overrides: Mapping[Any, Any]) -> Any:
    validated_overrides = {}
    for key, value in overrides.items():
        (variable,) = find_variables(target, key)
        name = getattr(key, "name", key)
        shape = variable.shape if name == variable.name else variable.value_shape
        if isinstance(value, Symbol):
            if find_dependents([value], target.model.basic_RVs).issuperset([value]):
                raise ValueError(f"initvals makes {name} depend on a random variable")
            (value,) = NumpyFunction([], [value])()
        if not isinstance(value, str):
            if np.shape(value) not in ((), shape):
                raise ValueError(f"initvals gives {name} the shape {np.shape(value)}, not {shape}")
            if variable.discrete and np.any(np.mod(value, 1)):
                raise ValueError(f"initvals gives the discrete variable {name} a non-integer value")
            value = np.broadcast_to(value, shape).astype(variable.value.dtype)
        validated_overrides[name] = value
    return make_initial_point_function(target.model, validated_overrides)


def check_start(target: Target, start: np.ndarray) -> float:
    """Return the log density at `start`, or raise a ValueError naming the non-finite terms."""
    value = target.log_density(start[None])[0]
    if np.isfinite(value):
        return float(value)
    model = target.model
    invalid_names = [
        variable.name
        for variable in target.variables
        if not np.isfinite(start[variable.columns]).all()
    ]
    if not invalid_names:
        (counts,) = count_invalid_terms(target, start[None])
        named_counts = zip((*model.basic_RVs, *model.potentials), counts, strict=True)
        invalid_names = [part.name for part, count in named_counts if count]
    description = {-np.inf: "zero density", np.inf: "a log density of +inf"}.get(
        value, "a NaN density"
    )
    raise ValueError(
        f"The start has {description}: {target.format_point(start)}. The cause is in "
        f"{', '.join(invalid_names) or 'the range of a variable'}. Check the data, or pass "
        "initvals inside the support."
    )
