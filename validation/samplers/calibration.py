"""Simulation-based calibration of a whole sampling function."""

from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial

import numpy as np
import pymc as pm

from custom_steps.toolkit import check_counts, compute_ess_and_rhat, get_sampler_warnings
from validation.diagnostics import draws
from validation.results import Verdict

from . import statistics
from .outcome import Outcome, check_level
from .quantities import Quantities, UserQuantities
from .sampling import SamplingFunction, call_sampler
from .simulation import Joint, Replica
from .workers import Workers

_MAX_DRAWS = 100
_MIN_DRAWS = 10
_MAX_BAD_FRACTION = 0.1


@dataclass(frozen=True, repr=False, eq=False)
class Calibration(Outcome):
    """The result of `calibrate`."""

    draws: np.ndarray
    """How many draws each replicate had left after thinning."""


def calibrate(
    sample: SamplingFunction,
    model: pm.Model | None = None,
    *,
    replicates: int = 200,
    quantities: UserQuantities | None = None,
    level: float = 1e-3,
    random_seed: int | np.random.Generator | None = None,
    executor: Executor | None = None,
    progressbar: bool = True,
) -> Calibration:
    """Test a sampling function, its start and tuning included, on simulated data sets.

    The parameters that generated each data set must rank uniformly among the draws. So must the log
    likelihood, which exposes a sampler that returns the prior.

    Parameters
    ----------
    sample
        ``sample(model, random_seed)`` returns an ArviZ result with every free variable. It is
        given one copy of the model throughout, with new data each time. `cs.sample`, `pm.sample`
        and partials of them fit.
    model
        A model that can be simulated; by default the one in context.
    replicates
        The number of data sets.
    level
        The chance of failing a sampler whose thinned draws are exact and independent, at most.
    quantities, random_seed, executor, progressbar
        As in `check_sampler`.

    References
    ----------
    Talts et al. (2018), Validating Bayesian inference algorithms with simulation-based
    calibration, arXiv:1804.06788.
    """
    check_counts(20, replicates=replicates)
    check_level(level)
    model = pm.modelcontext(model)
    joint = Joint(model)
    measured = Quantities(joint, quantities)
    rng = np.random.default_rng(random_seed)
    seeds = rng.integers(2**31, size=replicates).tolist()
    jobs = list(zip(joint.draw(rng, replicates), seeds, strict=True))
    build = partial(_Replicate, sample, joint, quantities)
    workers = Workers(build, executor, "calibrate" if progressbar else None)
    results = workers.map("compute_ranks", jobs, f"{replicates:,} replicates")
    ranks, kept, has_warnings = map(np.array, zip(*results, strict=True))

    findings = statistics.summarise_findings([statistics.run_rank_test(ranks, measured.names)])
    shown = findings.head(6)
    uniforms = statistics.stack_with_spread(ranks)
    curves = {row.quantity: uniforms[:, row.aspect, row.column] for row in shown.itertuples()}
    verdict: Verdict = "inconclusive"
    if len(significant := findings[findings["p_value"] <= level]):
        verdict, reason = "fail", f"in the draws, {statistics.describe_findings(significant)}."
    elif (short := np.mean(kept < _MIN_DRAWS)) > _MAX_BAD_FRACTION:
        reason = (
            f"{short:.0%} of the runs have under {_MIN_DRAWS} independent draws. Run them longer."
        )
    elif has_warnings.mean() > _MAX_BAD_FRACTION:
        reason = (
            f"the sampler reported a warning or a divergence in {has_warnings.mean():.0%} of the "
            "runs."
        )
    else:
        verdict, reason = "pass", "the ranks are uniform."
    table = findings[["quantity", "direction", "test", "p_value"]]
    return Calibration(verdict, reason, level, replicates, table, curves, level / len(table), kept)


class _Replicate:
    """One copy of the model, sampled with one data set after another."""

    def __init__(
        self, sample: SamplingFunction, joint: Joint, extra: UserQuantities | None
    ) -> None:
        self._sample, self._joint, self._replica = sample, joint, Replica(joint.original)
        self._quantities = Quantities(joint, extra)

    def compute_ranks(self, job: tuple[np.ndarray, int]) -> tuple[np.ndarray, int, bool]:
        """Return the truth's ranks, the thinned draw count, and whether the sampler warned."""
        (truth, seed), joint = job, self._joint
        self._replica.set_data(truth)
        idata = call_sampler(self._sample, self._replica.model, seed)
        posterior = draws.get_posterior(idata, [variable.name for variable in joint.parameters])
        chains, length = posterior.sizes["chain"], posterior.sizes["draw"]
        count = chains * length
        values = {
            name: np.broadcast_to(value, (count, *value.shape[1:]))
            for name, value in joint.constrain(truth[None], [v.name for v in joint.data]).items()
        }
        for variable in joint.parameters:
            samples = posterior[variable.name].values
            if samples.shape[2:] != variable.shape or not np.isfinite(samples).all():
                raise ValueError(
                    f"The draws of {variable.name} must be finite, of shape {variable.shape}."
                )
            values[variable.name] = samples.reshape(count, *variable.shape)
        rows = joint.unconstrain(values)

        # Draws one autocorrelation time apart are still a little correlated, so twice that is used.
        samples = np.hstack(
            [values[variable.name].reshape(count, -1) for variable in joint.parameters]
        )
        ess = np.fmin.reduce(
            compute_ess_and_rhat(samples.reshape(chains, length, -1))[:2], axis=None
        )
        kept = int(np.clip(np.nan_to_num(ess / 2), 1, min(_MAX_DRAWS, count)))
        thinned = rows[np.linspace(count - 1, 0, kept).astype(int)]
        quantity_values = self._quantities(np.vstack([truth, thinned]))
        ranks = statistics.compute_random_ranks(
            quantity_values[0], quantity_values[1:], np.random.default_rng([seed, 1])
        )
        return ranks, kept, bool(get_sampler_warnings(idata))
