"""Checks for sampling failures that ESS and R-hat cannot detect. Each returns a warning or None."""

from collections.abc import Iterable

import numpy as np

from custom_steps.analysis.lattice import is_determined
from custom_steps.approximations.laplace import fit_laplace
from custom_steps.audit import check_modes
from custom_steps.deadline import NO_DEADLINE, Deadline
from custom_steps.diagnostics import estimate_pareto_k
from custom_steps.driver.run import Run
from custom_steps.exploration.verdict import ModeCheck
from custom_steps.kernels.kernel import Kernel
from custom_steps.target.block import Block
from custom_steps.target.target import SATURATION_LIMIT, Target

_MAX_OPTIMISED_SIZE = 150
"""Maximising costs the square of the dimension; above this it would cost more than the run."""
_SD_DRAWS = 1000


def check_run(run: Run) -> str | None:
    """Return the warning of the first check that `run` fails."""
    checks = (
        _check_discrete_movement,
        _check_saturation,
        _check_run_for_missed_mass,
        check_importance_weights,
    )
    return next(filter(None, (check(run) for check in checks)), None)


def _check_discrete_movement(run: Run) -> str | None:
    """Warn if a discrete variable is constant although the posterior does not determine it."""
    target = run.job.sampler.target
    (chains, draws, _), first_chain = run.points.shape, run.get_full_draws()[0][0]
    points = first_chain[np.linspace(0, len(first_chain) - 1, 5).astype(int)]
    exact_blocks = [
        kernel.space.block for kernel in run.job.sampler.kernel.iter_tree() if kernel.exact
    ]
    for variable in filter(lambda variable: variable.discrete and variable.size, target.variables):
        if any(variable in block.variables for block in exact_blocks) or not run.is_fully_stored(
            variable
        ):
            continue
        constant = np.ptp(run.get_stored_draws(variable), axis=(0, 1)) == 0
        log_ratios = []
        for column in variable.columns.start + np.flatnonzero(constant):
            unit = np.arange(target.size) == column
            up, down, current = (
                target.evaluate_or_neg_inf(points + sign * unit) for sign in (1, -1, 0)
            )
            log_ratios.append((np.fmax(up, down) - current).min())
        # Either many visits to an adjacent value were expected, or no single element can change.
        max_log_ratio = max(log_ratios, default=-np.inf)
        if max_log_ratio > np.log(100 / (chains * draws)) or (
            constant.all() and max_log_ratio == -np.inf and not is_determined(target, variable)
        ):
            return (
                f"The discrete variable {variable.name} never moved, in some or all elements. A "
                "fixed step may be too small to reach the next integer. If a constraint couples "
                "it to other values, write a Proposer that updates them jointly."
            )
    return None


def _check_saturation(run: Run) -> str | None:
    """Warn if draws reach the point at which a transform rounds onto its bound."""
    target = run.job.sampler.target
    points = run.get_full_draws()[0].reshape(-1, target.size)
    for variable in filter(lambda variable: variable.transformed, target.variables):
        saturated = np.abs(points[:, variable.columns]).max(axis=0) > SATURATION_LIMIT
        for column in variable.columns.start + np.flatnonzero(saturated):
            extremes = points[[points[:, column].argmin(), points[:, column].argmax()]]
            extremes = extremes[np.abs(extremes[:, column]) > SATURATION_LIMIT]
            extremes[:, column] *= 1.1
            if np.isneginf(target.evaluate_or_neg_inf(extremes)).any():
                return (
                    f"Draws of {variable.name} come so close to a bound that PyMC's density is not "
                    "finite beyond them in floating point, so that mass is missing. Use a prior "
                    "with less mass at the bound."
                )
    return None


def check_importance_weights(run: Run) -> str | None:
    """Warn if the posterior has a region that the independence proposal seldom reaches.

    ESS and R-hat cannot detect such a region until a chain enters it. The candidates' importance
    weights detect it sooner, by the Pareto k diagnostic (Vehtari et al. 2024).
    """
    log_weights = np.concatenate([[], *(weights for chain in run.log_weights for weights in chain)])
    log_weights = log_weights[np.isfinite(log_weights)]
    if len(log_weights) < 100:
        return None
    max_weight_fraction = 1 / np.exp(log_weights - log_weights.max()).sum()
    # Nearly equal weights are harmless, whatever their Pareto k.
    if max_weight_fraction < max(0.002, 30 / len(log_weights)):
        return None
    shape = estimate_pareto_k(log_weights)
    if shape < (0.5 if max_weight_fraction > 0.01 else 0.7):
        return None
    return (
        "The independence proposal's tails are too light: its importance weights have a Pareto k "
        f"of {shape:.2f}, and one of them is {max_weight_fraction:.1%} of the total. A tail may be "
        "missing from the draws. Increase tune, or use a heavier-tailed proposal or "
        "proposal=cs.Hamiltonian()."
    )


def complete_mode_check(run: Run, has_mixed: bool) -> None:
    """Look for other modes now if warmup did not, unless the run has failed or run out of time."""
    target, searcher = run.job.sampler.target, run.mode_check.searcher
    if not run.mode_check.is_made and not run.timed_out and (has_mixed or searcher.effort > 1):
        points = run.get_all_rows()
        if len(run.columns) < target.size:  # Those rows mix draws, and may violate a constraint.
            points = np.array([chain.state.position for chain in run.chains])
        run.mode_check = check_modes(
            target, points, np.random.default_rng(run.chains[0].seed), searcher, run.check_deadline
        )


def _check_run_for_missed_mass(run: Run) -> str | None:
    points, log_densities = run.get_full_draws()
    points, kernels = points.reshape(-1, points.shape[-1]), run.get_active_kernels()
    return run.mode_check.get_warning(run.get_all_rows(), run.columns) or check_funnel_coverage(
        run.mode_check, kernels, points, log_densities.ravel(), run.check_deadline
    )


def check_funnel_coverage(
    mode_check: ModeCheck,
    kernels: Iterable[Kernel],
    points: np.ndarray,
    log_densities: np.ndarray,
    deadline: Deadline = NO_DEADLINE,
) -> str | None:
    """Warn if the draws in the rows of `points` miss the neck of a funnel."""
    target, searcher = mode_check.target, mode_check.searcher
    if any(kernel.handles_funnels for kernel in kernels):
        return None
    # SMC particles tempered from the prior have visited the neck, if it has any mass.
    full_results = [result for columns, result in searcher.results if len(columns) == target.size]
    if any(result.covers_high_density(log_densities) for result in full_results):
        return None
    return _check_funnel(target, points, log_densities, deadline)


def _check_funnel(
    target: Target, points: np.ndarray, log_densities: np.ndarray, deadline: Deadline
) -> str | None:
    """Warn if the maximum of the log density is far above every draw, as in a funnel (Neal 2003).

    A funnel's neck can hold much of the mass and be too narrow for any candidate to hit. The
    maximum of a normal log density exceeds its mean by half the dimension.
    """
    continuous = [variable for variable in target.variables if not variable.discrete]
    if not continuous or not 1 < (block := Block(target, continuous)).size <= _MAX_OPTIMISED_SIZE:
        return None
    start = points[log_densities.argmax()]
    sd = points[-_SD_DRAWS:, block.columns].std(axis=0)
    with np.errstate(all="ignore"):
        laplace = fit_laplace(
            deadline.limit(lambda values: block.log_density(values, start)),
            start[block.columns],
            np.diag(np.where(sd > 0, sd, 1)),
            np.random.default_rng(0),
        )
    (max_log_density,) = block.log_density(laplace.modes, start)
    excess = max_log_density - log_densities.mean()
    # A narrow mode beside a wide one also exceeds the mean, but its draws approach its maximum.
    if excess < target.size + 10 or max_log_density - log_densities.max() < target.size / 2:
        if deadline.expired and laplace.log_masses[0] == -np.inf:
            return "The check for a funnel was cut short by max_seconds or max_evaluations."
        return None
    return (
        f"The maximum log density exceeds the draws' mean by {excess:.0f}, which suggests that the "
        "chains did not enter the neck of a funnel. Small values of a scale may be missing from "
        "the draws. Write hierarchical models in non-centred form."
    )
