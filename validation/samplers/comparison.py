"""Compare several samplers on one model, with each other and with the exact posterior."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pymc as pm
from scipy import stats

from custom_steps.toolkit import compute_mean_ess
from validation.diagnostics import draws
from validation.diagnostics.exact import (
    FALSE_ALARM_RATE,
    PROBABILITIES,
    compare_to_exact,
    pair_with_exact,
)
from validation.diagnostics.verdict import convergence
from validation.results import Verdict

from .outcome import VerdictResult
from .sampling import call_sampler

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MIN_ESS = 200
_STATISTICS = ["mean", "sd", *(f"{100 * p:g}% quantile" for p in PROBABILITIES)]


@dataclass(frozen=True, repr=False, eq=False)
class SamplerComparison(VerdictResult):
    """The result of `compare_samplers`.

    Attributes
    ----------
    table
        A row for each sampler: the largest z-score against the exact answer
        (``z_exact``, if one was given) and from any other sampler (``z_others``), the smallest
        bulk ``ess``, ``ess_per_second``, ``acceptance`` and the verdict of ``convergence``.
    runs
        Each sampler's ArviZ result.
    """

    table: pd.DataFrame
    runs: dict[str, Any]
    _draws: dict[str, dict[str, draws.Quantity]]
    _exact: dict[str, Any]

    def details(self) -> pd.DataFrame:
        digits = {"z_exact": 1, "z_others": 1, "ess": 0, "ess_per_second": 0, "acceptance": 3}
        return self.table.round(digits)

    def plot(self) -> Figure:
        """Overlay the samplers' histograms and the exact density, a panel for each quantity."""
        from .figures import plot_histograms

        return plot_histograms(self._draws, self._exact)


def compare_samplers(
    samplers: Mapping[str, Any],
    model: pm.Model | None = None,
    *,
    exact: Mapping[str, Any] | None = None,
    var_names: draws.Names = None,
    random_seed: int | np.random.Generator | None = None,
) -> SamplerComparison:
    """Test whether samplers agree on each quantity's mean, sd and five quantiles.

    Parameters
    ----------
    samplers
        By name, a finished ArviZ result, or a function ``sample(model, random_seed)`` as in
        `calibrate`. Functions are run one after another, so that their times compare.
    model
        The model for the functions; by default the one in context.
    exact
        Frozen SciPy distributions by variable, as in `compare_to_exact`.
    var_names
        The variables to compare; by default those that every run has.
    random_seed
        Gives each function a seed of its own.
    """
    if not isinstance(samplers, Mapping) or len(samplers) < (1 if exact else 2):
        raise ValueError("samplers must be a dict of two or more samplers, or one with `exact`.")
    rng = np.random.default_rng(random_seed)
    runs, seconds = {}, {}
    for name, sampler in samplers.items():
        runs[name], elapsed = sampler, np.nan
        if callable(sampler):
            start_time = time.perf_counter()
            runs[name] = call_sampler(sampler, pm.modelcontext(model), int(rng.integers(2**31)))
            elapsed = time.perf_counter() - start_time
        seconds[name] = draws.get_posterior(runs[name]).attrs.get("sampling_time", elapsed)
    names = var_names or _find_shared_variables(runs)
    scalars = _align_draws(runs, names)
    differences = pd.DataFrame(
        [difference for by_run in scalars.values() for difference in _compute_differences(by_run)],
        columns=["first", "second", "what", "z", "ess"],
    )

    faults, warnings = [], []
    rows: dict[str, dict[str, Any]] = {}
    for name, run in runs.items():
        row = rows[name] = {}
        diagnosis = convergence(run, names, model=model, min_ess=_MIN_ESS)
        if diagnosis.verdict != "pass":
            warnings.append(f"{name}: {diagnosis.reason}")
        if exact:
            against = compare_to_exact(run, exact, min_ess=_MIN_ESS)
            row["z_exact"] = against.table["z"].abs().max()
            if against.verdict == "fail":
                faults.append(f"{name} disagrees with the exact answer. {against.reason}")
            elif against.verdict != "pass" and diagnosis.verdict == "pass":
                warnings.append(f"{name}: {against.reason}")
        row["z_others"] = differences["z"][
            (differences["first"] == name) | (differences["second"] == name)
        ].max()
        row["ess"] = diagnosis.table["ess_bulk"].min()
        row["ess_per_second"] = row["ess"] / seconds[name]
        row["acceptance"] = (
            np.nan if diagnosis.acceptance_rate is None else diagnosis.acceptance_rate
        )
        row["convergence"] = diagnosis.verdict

    mixed = differences[differences["ess"] >= _MIN_ESS].sort_values("z", ascending=False)
    # Student's t, as in `compare_to_exact`: the errors are themselves estimated.
    limit = stats.t.isf(
        FALSE_ALARM_RATE / 2 / max(len(differences), 1), mixed["ess"].to_numpy(float) / 5
    )
    for difference in mixed[mixed["z"] > limit].drop_duplicates(["first", "second"]).itertuples():
        faults.append(
            f"{difference.first} and {difference.second} differ in the {difference.what} by "
            f"{difference.z:.1f} Monte Carlo errors."
        )
    if len(mixed) < len(differences) and not warnings:
        warnings.append(f"Some statistics have under {_MIN_ESS} effective draws. Run longer.")
    verdict: Verdict = "fail" if faults else "inconclusive" if warnings else "pass"
    reason = "\n".join(faults + warnings) or "the draws agree within Monte Carlo error."
    known = pair_with_exact(draws.get_posterior(next(iter(runs.values()))), exact or {})
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("sampler")
    densities = {scalar.label: distribution for scalar, distribution in known.items()}
    return SamplerComparison(verdict, reason, table, runs, scalars, densities)


def _find_shared_variables(runs: Mapping[str, Any]) -> list[str]:
    first, *others = (draws.get_posterior(run) for run in runs.values())
    if names := [str(name) for name in first if all(name in other for other in others)]:
        return names
    raise ValueError("The runs have no variable in common.")


def _align_draws(
    runs: Mapping[str, Any], names: draws.Names
) -> dict[str, dict[str, draws.Quantity]]:
    """Index the draws by quantity, and then by sampler."""
    scalars: dict[str, dict[str, draws.Quantity]] = {}
    first = draws.get_posterior(next(iter(runs.values())), names)
    for name, run in runs.items():
        for scalar in draws.split_quantities(
            draws.transpose_like(draws.get_posterior(run, names), first)
        ):
            if not scalar.finite:
                raise ValueError(f"{name} has NaN or infinite draws of {scalar.label}.")
            scalars.setdefault(scalar.label, {})[name] = scalar
    if unmatched := [label for label, by_run in scalars.items() if len(by_run) < len(runs)]:
        raise ValueError(f"Only some of the runs have {draws.format_labels(unmatched)}.")
    return scalars


def _compute_differences(
    by_run: Mapping[str, draws.Quantity],
) -> list[tuple[str, str, str, float, float]]:
    """Return each pair's difference in each statistic of one quantity, in Monte Carlo errors."""
    all_draws = np.concatenate([scalar.values for scalar in by_run.values()], axis=None)
    if draws.is_constant(all_draws):
        return []
    points = np.quantile(all_draws, PROBABILITIES)
    means, variances, sizes = {}, {}, {}
    for name, scalar in by_run.items():
        # Each statistic is compared through an expectation: a quantile by the mass below it.
        centred = (scalar.values - all_draws.mean()) / all_draws.std()
        functions = np.array([centred, centred**2, *(scalar.values <= x for x in points)])
        means[name], variances[name] = functions.mean(axis=(1, 2)), functions.var(axis=(1, 2))
        sizes[name] = 1.0 if scalar.constant else min(map(compute_mean_ess, functions))
    differences = []
    for first, second in combinations(by_run, 2):
        # If both are right the variances are equal, and the larger guards against unseen tails.
        variance = np.maximum(variances[first], variances[second]) + np.finfo(float).eps
        z = np.abs(means[first] - means[second])
        z /= np.sqrt(variance * (1 / sizes[first] + 1 / sizes[second]))
        ess, label = min(sizes[first], sizes[second]), by_run[first].label
        differences += [
            (first, second, f"{_STATISTICS[i]} of {label}", x, ess) for i, x in enumerate(z)
        ]
    return differences
