"""Reading a result's draws, and checking that they are from the model's posterior."""

from collections.abc import Mapping
from itertools import product

import numpy as np
import xarray as xr

from custom_steps.toolkit import (
    MixingSummary,
    Target,
    Variable,
    accept,
    align_array,
    get_dims,
    get_sampler_warnings,
    get_unconstrained_dims,
    log_uniforms,
    read_variable,
)

from .posterior import Posterior
from .rounding import resample_rounded_draws

MIN_DRAWS = 100
MIN_ESS = 200
_FLOAT32_TOLERANCE = 1e-6
# The log evidence is biased by about the fraction of the posterior that the draws miss.
MAX_DIVERGENT_FRACTION = 0.01


def read_unconstrained_draws(
    idata: xr.DataTree, target: Target, rng: np.random.Generator
) -> np.ndarray:
    """Return the draws on the unconstrained scale, with shape (chains, draws, size)."""
    group = idata["posterior"].to_dataset()
    values = {
        variable.name: _read_variable(group, target, variable.name, variable.shape)
        for variable in target.variables
    }
    chain_count, draw_count = group.sizes["chain"], group.sizes["draw"]
    if chain_count * draw_count < MIN_DRAWS or draw_count < 12:
        raise ValueError(
            f"Too few draws for an evidence: {chain_count} chain(s) of {draw_count}. This model "
            f"needs at least {MIN_DRAWS} in all and 12 per chain; thousands are better."
        )
    points = target.unconstrain(values)
    restored = _restore_unconstrained(idata, target, values, points)
    for variable in target.variables:
        if not np.isfinite(points[:, variable.columns]).all():
            raise ValueError(
                f"The draws do not belong to this model: some of {variable.name!r} are NaN or "
                "outside its support."
            )
    points = resample_rounded_draws(
        target, [variable for variable in target.variables if variable not in restored], points, rng
    )
    for variable in target.variables:
        if not variable.discrete and not np.ptp(points[:, variable.columns], axis=0).all():
            raise ValueError(
                f"Too few distinct draws for an evidence: {variable.name!r} never moved. "
                "Sample again with a better proposal."
            )
    return points.reshape(chain_count, draw_count, -1)


def _restore_unconstrained(
    idata: xr.DataTree, target: Target, values: Mapping[str, np.ndarray], points: np.ndarray
) -> list[Variable]:
    """Overwrite `points` with the saved unconstrained draws; return the variables that have them.

    The backward transform can round a draw onto a bound, whereas the saved draws are exact.
    """
    posterior, restored = idata["posterior"].to_dataset(), []
    groups = [posterior]
    if "unconstrained_posterior" in idata.children:
        group = idata["unconstrained_posterior"].to_dataset()
        labels = {axis: posterior[axis] for axis in ("chain", "draw")}
        if all(axis in group.indexes and group.indexes[axis].is_unique for axis in labels):
            groups.append(group.reindex(labels))
    for variable, group in product(target.variables, groups):
        key = (
            variable.value_name
            if group is posterior or variable.value_name in group
            else variable.name
        )
        if variable.transformed and key in group:
            dims = get_dims(target.model, variable.name, len(variable.shape))
            dims = get_unconstrained_dims(variable.name, variable.value_shape, dims, variable.shape)
            saved = align_array(group[key], dims, target.model.coords)
            if saved.shape[2:] != variable.value_shape:
                continue
            candidate = points.copy()
            candidate[:, variable.columns] = saved.reshape(len(points), -1)
            # The posterior may have been edited since, or sampled under other bounds.
            constrained = target.constrain(candidate, [variable.name])[variable.name]
            tolerance = _FLOAT32_TOLERANCE * np.ptp(values[variable.name], axis=0).min()
            if np.allclose(constrained, values[variable.name], _FLOAT32_TOLERANCE, tolerance):
                points[:] = candidate
                restored.append(variable)
    return restored


def _read_variable(
    group: xr.Dataset, target: Target, name: str, shape: tuple[int, ...]
) -> np.ndarray:
    if name not in group:
        raise ValueError(
            f"The draws do not belong to this model: they have no variable {name!r}. "
            "If it was left out with var_names, sample again with it."
        )
    values = read_variable(group[name], target.model, name)
    if values.shape[2:] != tuple(shape):
        raise ValueError(
            f"The draws do not belong to this model: {name!r} has shape {values.shape[2:]} "
            f"in them and {tuple(shape)} in the model."
        )
    return values.reshape(values.shape[0] * values.shape[1], *shape)


def list_recorded_warnings(idata: xr.DataTree) -> list[str]:
    """Return the sampler's warnings, as clauses."""
    warnings = get_sampler_warnings(idata, MAX_DIVERGENT_FRACTION)
    return [warning[0].lower() + warning[1:].rstrip(".") for warning in warnings]


def check_draws(idata: xr.DataTree, posterior: Posterior) -> list[str]:
    """Return warnings about the draws; raise if they converged to a different distribution."""
    if warnings := list_recorded_warnings(idata) + _check_convergence(posterior):
        return warnings
    drift = _compute_drift_z_score(posterior)
    finding = f"a Metropolis-Hastings step on the model shifts them by {drift:.0f} standard errors"
    if drift > 6:
        raise ValueError(
            f"The draws do not belong to this model: {finding}. They come from other priors or "
            "data, or from an approximate or faulty sampler."
        )
    return [f"the draws may not be from this model: {finding}"] if drift > 4.5 else []


def _check_convergence(posterior: Posterior) -> list[str]:
    names = map(repr, posterior.names)
    # The log density comes last. It needs no minimum ESS, and has no R-hat if constant.
    ess = np.append(posterior.ess[:-1], np.fmax(posterior.ess[-1], MIN_ESS))
    mixing = MixingSummary(
        [*names, "the log density"], ess, posterior.rhat, len(posterior.draws), MIN_ESS
    )
    failures = mixing.describe_failures()
    return [f"the chains have not converged: {failures}; sample for longer"] if failures else []


def _compute_drift_z_score(posterior: Posterior) -> float:
    """Return the largest sign-test z-score of one independence Metropolis-Hastings step.

    By detailed balance, accepted moves from the true posterior increase any function as often as
    they decrease it. The functions tested are the whitened coordinates, the proposal's log density
    and the log weight.
    """
    log_ratio = posterior.proposal_log_weights - posterior.log_weights
    accepted = accept(log_ratio, log_uniforms(posterior.rng, log_ratio.shape))
    current, proposed = posterior.draws, posterior.proposals
    log_proposal_change = posterior.evaluate_log_proposal(proposed) - (
        posterior.log_density - posterior.log_weights
    )
    steps = (proposed - current)[accepted] @ posterior.fits[0].inverses[0].T
    changes = np.column_stack([steps, log_proposal_change[accepted], log_ratio[accepted]])
    variance = max(len(changes), 1) * max(log_ratio.size / np.nanmin(posterior.ess), 1)
    return float(np.abs(np.sign(changes).sum(axis=0)).max() / np.sqrt(variance))
