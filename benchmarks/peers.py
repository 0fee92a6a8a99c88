"""The peers, each compiled and then given as a function from a seed to its draws."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm

import custom_steps as cs
from custom_steps.target import Target

Sampler = Callable[[int], Any]


def compile_ours(model: pm.Model, draws: int, cores: int, **options: Any) -> Sampler:
    def sample(seed: int) -> Any:
        return cs.sample(
            draws, model=model, cores=cores, random_seed=seed, progressbar=False, **options
        )

    sample(0)
    return sample


def compile_nutpie_modes(model: pm.Model, draws: int, cores: int) -> list[Sampler]:
    import nutpie

    compiled = nutpie.compile_pymc_model(model)
    options = {"draws": draws, "chains": 4, "cores": cores, "progress_bar": False}
    return [
        lambda seed, mode=mode: nutpie.sample(compiled, seed=seed, adaptation=mode, **options)
        for mode in ("diag", "low_rank")
    ]


def is_low_rank_suitable(model: pm.Model) -> bool:
    """Beyond 150 parameters, nutpie's low-rank mode is far slower than its default."""
    return sum(map(np.size, model.initial_point().values())) <= 150


def compile_blackjax_walk(model: pm.Model, draws: int) -> Sampler:
    """A random walk that is handed the posterior's covariance and starts inside it."""
    import blackjax
    import jax
    from pymc.sampling.jax import get_jaxified_logp

    target = Target.from_model(model)
    posterior = compile_ours(model, 2500, 1)(1).posterior
    points = target.unconstrain(
        {name: np.concatenate(array.values) for name, array in posterior.items()}
    )
    factor = np.linalg.cholesky(np.atleast_2d(np.cov(points.T))) * 2.38 / np.sqrt(target.size)
    log_density = get_jaxified_logp(model)
    walk = blackjax.normal_random_walk(
        lambda x: log_density([x[v.columns].reshape(v.value_shape) for v in target.variables]),
        factor,
    )

    def step(state: Any, key: Any) -> tuple[Any, Any]:
        state, _ = walk.step(key, state)
        return state, state.position

    @jax.jit
    @jax.vmap
    def chains(key: Any, start: Any) -> Any:
        return jax.lax.scan(step, walk.init(start), jax.random.split(key, draws))[1]

    def sample(seed: int) -> Any:
        return np.asarray(chains(jax.random.split(jax.random.key(seed), 4), points[::2500]))

    sample(0)
    return sample


def compile_pymc_step(
    model: pm.Model, draws: int, cores: int, method: Callable[[], Any]
) -> Sampler:
    """A step method in `pm.sample`, timed by PyMC's own clock, which leaves out compiling."""
    with model:
        step = method()
    options = {"chains": 4, "cores": cores, "quiet": True, "compute_convergence_checks": False}
    pm.sample(5, tune=5, step=step, model=model, **options | {"cores": 1})
    return lambda seed: pm.sample(draws, step=step, model=model, random_seed=seed, **options)
