"""Run a kernel written in JAX: compiled once, and vectorised over the runs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .function_runner import KernelFunction, validate_next_state
from .runner import Batch, Runner
from .testbed import Testbed

_BATCH_SIZE = 128
"""Runs go in sets of one size, since JAX compiles again for each shape."""


class TracedLogDensity:
    """One replicate's log posterior, which JAX can trace and differentiate."""

    def __init__(self, row_log_density: Callable[[Any], Any], data: Any) -> None:
        self._row_log_density, self._data = row_log_density, data

    def __call__(self, x: Any) -> Any:
        return self._row_log_density(jnp.concatenate([jnp.ravel(x), self._data]))

    def gradient(self, x: Any) -> Any:
        """Evaluate the gradient."""
        return jax.grad(self)(x)


class JaxRunner(Runner):
    """A pure function that takes one step, given a key."""

    def __init__(self, step: KernelFunction, testbed: Testbed) -> None:
        self.dimension = dimension = testbed.dimension
        row_log_density = testbed.traced_log_density()

        def advance(x: Any, data: Any, seed: Any) -> Any:
            moved = step(TracedLogDensity(row_log_density, data), x, jax.random.key(seed))
            return validate_next_state(moved, dimension, jnp)

        self._advance = jax.jit(jax.vmap(advance))

    def initialise(self, rng: np.random.Generator, rewind: bool = True) -> None:
        self._rng = rng

    def run_chain(self, start: np.ndarray, states: np.ndarray) -> int:
        states[:] = self._simulate_paths(start[None], len(states))[0]
        return len(states)

    def run_chains(self, batch: Batch, states: np.ndarray, rng: np.random.Generator) -> None:
        _, arms, steps, _ = states.shape
        paths = self._simulate_paths(np.repeat(batch.starts, arms, axis=0), steps).reshape(
            states.shape
        )
        np.copyto(states, paths, where=(np.arange(steps) < batch.lengths[..., None])[..., None])

    def _simulate_paths(self, starts: np.ndarray, steps: int) -> np.ndarray:
        rows = np.resize(starts, (-(-len(starts) // _BATCH_SIZE) * _BATCH_SIZE, starts.shape[1]))
        paths = np.empty((len(rows), steps, self.dimension))
        # Single precision would round distinct states onto one value.
        with jax.enable_x64(True):
            for part in (
                slice(first, first + _BATCH_SIZE) for first in range(0, len(rows), _BATCH_SIZE)
            ):
                x, data = np.hsplit(rows[part], [self.dimension])
                for index, seeds in enumerate(self._rng.integers(2**63, size=(steps, _BATCH_SIZE))):
                    x = paths[part, index] = np.asarray(self._advance(x, data, seeds))
        return paths[: len(starts)]


def make_traceable(
    log_density: Callable[[np.ndarray], np.ndarray], gradient: Callable[[np.ndarray], np.ndarray]
) -> Callable[[Any], Any]:
    """Let JAX call NumPy functions of a matrix of rows, as a differentiable function of one row."""

    def call(function: Callable[[np.ndarray], np.ndarray], shape: tuple[int, ...], row: Any) -> Any:
        def evaluate_on_host(rows: Any) -> np.ndarray:
            flat = np.asarray(rows).view(float).reshape(-1, row.size)
            return function(flat).reshape(*rows.shape[:-2], *shape, 1).view(np.uint32)

        # JAX's own threads are outside `enable_x64`, so doubles travel as pairs of integers.
        bits = jax.lax.bitcast_convert_type(row, jnp.uint32)
        result = jax.ShapeDtypeStruct((*shape, 2), jnp.uint32)
        bits = jax.pure_callback(evaluate_on_host, result, bits, vmap_method="expand_dims")
        return jax.lax.bitcast_convert_type(bits, jnp.float64)

    value = jax.custom_jvp(lambda row: call(log_density, (), row))
    value.defjvps(lambda tangent, _, row: call(gradient, row.shape, row) @ tangent)
    return value
