"""A group-sequential test of one kernel on one distribution."""

from dataclasses import dataclass, replace

import numpy as np

from validation.results import Verdict

from .outcome import Outcome
from .quantities import Quantities
from .runner import KernelProfile
from .statistics import describe_findings
from .trial import Settings, Trial
from .workers import Workers

# At each analysis: the runs so far, as a multiple of `replicates`, and the approximate p-value
# under which a fault is suspected and the test goes on. It is about what a fault that the last
# analysis can just prove would show by then. Stopping sooner never adds a false alarm.
_ANALYSES = {1 / 32: 1.0, 1 / 4: 0.25, 1: 0.25, 2: 0.05, 4: 0.002, 8: 1e-6}
# The mean squared jump is about 0.5 for independent draws. A fault's z-score grows as the root
# of its sum.
_MIN_JUMP = 0.05
WORST_FIRST: tuple[Verdict, ...] = ("fail", "inconclusive", "pass")


@dataclass(frozen=True, repr=False, eq=False)
class SamplerCheck(Outcome):
    """The result of `check_sampler` and `check_kernel`. `findings` names the problems too."""

    movement: float
    """The minimum mean squared jump of any coordinate in a run: about 0.5 for independent draws."""


def run_kernel_check(
    workers: Workers, quantities: Quantities, settings: Settings, rng: np.random.Generator
) -> SamplerCheck:
    """Test the kernel that the workers hold on one model."""
    trial = Trial(quantities, workers, settings, rng)
    pilot = trial.run_pilot()
    profile, replicates = pilot.profile, pilot.replicates
    # Half the level is kept for the longer runs. The last attempt can only clear the step.
    check = _run_sequential_test(trial, profile, replicates, settings.level / 2)
    stalled = check.verdict == "inconclusive" and check.movement < _MIN_JUMP
    if stalled and pilot.jump_where_tuned > 4 * _MIN_JUMP:
        # The step is only slow on data that it was not tuned for, which longer runs make up for.
        trial = Trial(quantities, workers, replace(settings, steps=8 * settings.steps), rng)
        check = _run_sequential_test(trial, profile, max(replicates // 4, 100), settings.level / 2)
    if profile.reset != "nothing" and check.verdict != "pass":
        # What the step remembers may be a slow adaptation and not a cache. That is harmless in a
        # long chain but not in its first steps, so the step is judged in a long one as well.
        trial = Trial(quantities, workers, settings, rng)
        without_reset = replace(profile, reset="nothing")
        long_chain_check = _run_sequential_test(
            trial, without_reset, replicates, settings.level / 2
        )
        if WORST_FIRST.index(long_chain_check.verdict) > WORST_FIRST.index(check.verdict):
            check, profile = long_chain_check, without_reset
    if profile.has_hidden_state and check.verdict == "fail":
        reason = (
            "the step keeps state that cannot be reset, so its runs are not independent. Clear "
            "that state in `setup_chain`, or declare it in `sampling_state`."
        )
        return replace(check, verdict="inconclusive", reason=reason)
    if pilot.confined and check.verdict == "pass":
        reason = (
            "the kernel leaves the posterior invariant, but its moves are confined to a subspace "
            "or a lattice, so the chain is reducible."
        )
        return replace(check, verdict="inconclusive", reason=reason)
    if profile.reset != "nothing" and check.verdict != "fail":
        note = (
            "The step depends on earlier states, so each run began a new chain, with no tuning "
            "steps."
        )
        return replace(check, reason=f"{check.reason} {note}")
    return check


def _run_sequential_test(
    trial: Trial, profile: KernelProfile, replicates: int, level: float
) -> SamplerCheck:
    verdict: Verdict = "inconclusive"
    reason = "the runs moved too little. Raise `steps`."
    for multiple, continuation_level in _ANALYSES.items():
        trial.extend(max(100, int(multiple * replicates)), profile)
        findings = trial.compute_findings(len(_ANALYSES))
        slowest, jump = trial.find_slowest_coordinate()
        if len(significant := findings[findings["p_value"] <= level]):
            verdict, reason = "fail", f"{describe_findings(significant)}."
            if (significant["test"] == "rank").all():
                reason += " A kernel that is correct but not reversible also fails the rank test."
            break
        if findings["approximate_p"].min() <= continuation_level:
            reason = f"a fault is suspected but not proved: {describe_findings(findings[:1])}."
            reason += " Raise `replicates`."
        elif jump < _MIN_JUMP:
            reason = (
                f"the kernel hardly moves {slowest} (mean squared jump {jump:.2g}, under "
                f"{_MIN_JUMP}), so the test has no power. Check that it samples this variable, "
                "raise `steps` or `tune`, or use narrower priors or less data."
            )
            break
        elif multiple >= 1 and trial.runs * jump >= 0.3 * min(replicates, 1000):
            verdict, reason = "pass", "no fault was found."
            break
    curves = trial.compute_uniforms(findings)
    return SamplerCheck(verdict, reason, level, trial.runs, findings, curves, 0.01, jump)
