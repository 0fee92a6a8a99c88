"""Refitting the proposals to the draws of a run that mixes slowly."""

from dataclasses import replace

from custom_steps.adaptation.importance_fit import ImportanceFit
from custom_steps.driver.run import Run
from custom_steps.mixing import MixingSummary
from custom_steps.warmup import Warmup

MIN_DRAWS_PER_ESS = 25  # A run that mixes faster ends sooner than a new one would.
MAX_FITTED_DRAWS = 8000


def try_refit(run: Run, mixing: MixingSummary) -> bool:
    """Restart `run` with refitted proposals, if it mixes slowly. Return whether so.

    A chain lingers where its independence proposal is too light, so the draws show what the fit
    missed. They then count as tuning, and each chain continues from its last position.
    """
    chain_count, draw_count, column_count = run.points.shape
    sampler = run.job.sampler
    if (
        chain_count * draw_count < MIN_DRAWS_PER_ESS * mixing.min_ess
        or not run.can_restart
        or column_count < sampler.target.size
        or not any(isinstance(k.adaptation, ImportanceFit) for k in run.get_active_kernels())
    ):
        return False
    stride = 1 + (chain_count * draw_count - 1) // MAX_FITTED_DRAWS
    positions = run.points[:, ::stride].reshape(-1, column_count)
    parameters = sampler.kernel.adaptation.refit(run.chains[0].parameters, positions)
    chains = [
        replace(chain, parameters=parameters, tune=chain.steps, memories=[], batch=None)
        for chain in run.chains
    ]
    run.restart(Warmup(chains, run.plan, run.mode_check))
    return True
