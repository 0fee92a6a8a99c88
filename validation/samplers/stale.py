"""Detect a kernel that uses stale data, and give kernels access to the current data."""

import warnings
from dataclasses import replace
from math import ceil

import numpy as np
import pymc as pm

import custom_steps as cs
from custom_steps.toolkit import MixingSummary, get_data, get_plain_model

from .sequential import SamplerCheck
from .simulation import Joint
from .workers import Workers

_PAIRS = 60
_CHAINS = 4
_PILOT_DRAWS = 2000
_MAX_THINNING = 200


def observed(model: pm.Model, name: str) -> np.ndarray:
    """Return the data of an observed variable as they are now.

    A step that calls this each time it needs them works in `pm.sample`, follows `pm.set_data`,
    and sees each replicate's data in `check_sampler` and `calibrate`.
    """
    if (rv := model.named_vars.get(name)) is None or rv not in model.observed_RVs:
        names = [observed_rv.name for observed_rv in model.observed_RVs]
        raise ValueError(f"The model has no observed variable {name!r}, only {names}.")
    graph = model.rvs_to_values[rv]
    return np.array(get_data(graph) if graph.owner is None else graph.eval())


def follows_data(workers: Workers, joint: Joint, rng: np.random.Generator) -> bool:
    """Return whether the workers' kernel is seen to use each run's own data."""
    pairs = joint.draw(rng, 2 * _PAIRS).reshape(_PAIRS, 2, -1)
    # The same parameters under other data, unless those data rule them out.
    crossed = np.hstack([pairs[:, 0, : joint.dimension], pairs[:, 1, joint.dimension :]])
    pairs[:, 1] = np.where(np.isfinite(joint.log_density(crossed))[:, None], crossed, pairs[:, 0])
    return workers.map("follows_data", [pairs], "checking that the data are read")[0]


def explain_failure(
    failure: SamplerCheck, retest: SamplerCheck | None, remedy: str
) -> SamplerCheck:
    """Weigh a failure on simulated data against the test on the model's own, if there is one."""
    if retest is not None and retest.verdict == "fail":
        reason = (
            f"{failure.reason} Stale data do not explain it: on the model's original data, "
            f"{retest.reason}"
        )
        return replace(failure, reason=reason)
    is_correct = retest is not None and retest.verdict == "pass"
    reason = (
        "the kernel seems to use stale data, and not those that are simulated for each run. "
        + ("It passes on the model's original data. " if is_correct else "")
        + remedy
    )
    return replace(retest or failure, verdict="inconclusive", reason=reason)


class ObservedPosterior(Joint):
    """The posterior for a model's own data, drawn by thinning the default sampler's chains.

    That is near enough to exact for telling a wrong kernel from one that reads stale data.
    """

    def __init__(self, model: pm.Model) -> None:
        super().__init__(model)
        self._data = {
            variable.name: observed(get_plain_model(model), variable.name) for variable in self.data
        }
        draws = self._sample(_PILOT_DRAWS, 1, np.random.default_rng(0))
        mixing = MixingSummary.from_draws(draws, set(draws), _CHAINS * _PILOT_DRAWS)
        # Draws two autocorrelation times apart are all but independent.
        self._thin = ceil(2 * _CHAINS * _PILOT_DRAWS / np.clip(mixing.min_ess, 1, 1e6))
        self.is_tractable = self._thin <= _MAX_THINNING

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        draws = self._sample(ceil(count / _CHAINS), self._thin, rng)
        values = {name: np.concatenate(chains) for name, chains in draws.items()}
        total = len(next(iter(values.values())))
        values |= {name: np.broadcast_to(x, (total, *x.shape)) for name, x in self._data.items()}
        return rng.permutation(self.unconstrain(values))[:count]

    def _sample(self, draws: int, thin: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        names = [variable.name for variable in self.parameters]
        with warnings.catch_warnings(action="ignore", category=cs.DensityWarning):
            idata = cs.sample(
                draws,
                model=self.original,
                chains=_CHAINS,
                cores=1,
                thin=thin,
                var_names=names,
                random_seed=rng,
                quiet=True,
                compute_convergence_checks=False,
            )
        return {name: idata["posterior"][name].to_numpy() for name in names}
