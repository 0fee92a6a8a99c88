"""The convergence criteria that `sample`, the diagnostics and the evidence share."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import xarray as xr
from scipy.special import chdtri

from custom_steps.diagnostics import compute_ess_and_rhat
from custom_steps.screening import mixing_scores

MAX_RHAT = 1.01
"""The bound that Vehtari et al. (2021) recommend, together with an ESS of 100 per chain."""
FALSE_ALARM_RATE = 0.002
"""The probability that one test, over all quantities, rejects a converged run."""
LOG_WEIGHT_STATISTIC, LOG_WEIGHT_ERROR_ATTRIBUTE = "log_weight", "log_weight_error"
"""A surrogate run's log importance weights, and the error of the constant that normalises them."""
_SCREENED_DRAWS = 500
_MAX_LISTED = 8
_MAX_EXAMINED, _MIN_SCREENED_DRAWS = 6, 200
"""With more scalars and at least this many draws, only the worst are diagnosed in full."""
_UNEXAMINED_MARGIN = 1.15
"""An ESS estimate has an error of about 7%, so an unexamined element's may be lower."""


@dataclass(frozen=True, eq=False)
class MixingSummary:
    """The ESS and R-hat of each scalar of a run, and the target ESS.

    Scalars of one variable may share a name. Unexamined scalars have an ESS of inf.
    """

    names: Sequence[str]
    ess: np.ndarray
    rhat: np.ndarray
    chains: int
    target_ess: float

    @classmethod
    def from_draws(
        cls,
        draws: Mapping[str, np.ndarray],
        free_names: set[str],
        target_ess: float,
        per_variable: bool = True,
    ) -> MixingSummary:
        """Diagnose `draws` of shape (chains, draws, ...), exactly wherever they fail the criteria.

        Among many scalars, only those with the worst screening scores are examined: the worst
        overall and, if those fail and `per_variable` is set, the worst of each variable.
        """
        arrays = {name: _select_varying_elements(array) for name, array in draws.items()}
        counts = [array.shape[-1] for array in arrays.values()]
        examined = [np.arange(count) for count in counts]
        if (
            sum(counts) > _MAX_EXAMINED
            and min(array.shape[1] for array in arrays.values()) >= _MIN_SCREENED_DRAWS
        ):
            scores = [
                mixing_scores(array[:, :: _get_thinning_stride(array, target_ess)])
                for array in arrays.values()
                if array.size
            ]
            worst, starts = np.unique(np.hstack(scores).argmax(axis=1)), np.cumsum([0, *counts])
            examined = [worst[(a <= worst) & (worst < b)] - a for a, b in pairwise(starts)]
            summary = cls._from_examined(draws, free_names, target_ess, arrays, examined)
            if not (per_variable and summary.describe_failures()):
                return summary
            remaining = iter(scores)
            examined = [
                np.unique(next(remaining).argmax(axis=1)) if n else np.arange(0) for n in counts
            ]
        return cls._from_examined(draws, free_names, target_ess, arrays, examined)

    @classmethod
    def _from_examined(
        cls,
        draws: Mapping[str, np.ndarray],
        free_names: set[str],
        target_ess: float,
        arrays: Mapping[str, np.ndarray],
        examined: Sequence[np.ndarray],
    ) -> MixingSummary:
        results = {}
        for (name, values), indices in zip(arrays.items(), examined, strict=True):
            unexamined = np.tile([[np.inf], [np.inf], [1]], values.shape[-1] - len(indices))
            results[name] = np.hstack(
                [_compute_diagnostics(values[..., indices], target_ess), unexamined]
            )
            # A constant continuous free variable has not converged.
            if (
                not values.size
                and name in free_names
                and draws[name].size
                and draws[name].dtype.kind == "f"
            ):
                results[name] = np.full((3, 1), np.nan)
        names = [name for name, diagnostics in results.items() for _ in diagnostics.T]
        bulk, tail, rhat = np.hstack(list(results.values()))
        return cls(names, np.minimum(bulk, tail), rhat, len(next(iter(draws.values()))), target_ess)

    @property
    def min_ess(self) -> float:
        """The smallest ESS, where one that cannot be computed counts as zero."""
        return float(np.where(np.isnan(self.ess), 0, self.ess).min(initial=np.inf))

    @property
    def rhat_limit(self) -> float:
        """The largest R-hat that Monte Carlo error explains, but at least `MAX_RHAT`.

        The variance between m half-chains, in units of that within, is about m / ESS times a
        chi-squared variable over its m - 1 degrees of freedom.
        """
        half_chain_count = 2 * self.chains
        between = chdtri(half_chain_count - 1, FALSE_ALARM_RATE / max(1, len(self.ess))) / (
            half_chain_count - 1
        )
        # Chains that disagree have a low ESS, which must not raise the limit.
        ess = max(self.min_ess, np.clip(self.target_ess, 50 * self.chains, 100 * self.chains))
        return max(MAX_RHAT, float(np.sqrt(1 + between * half_chain_count / ess)))

    @property
    def low_ess(self) -> np.ndarray:
        """A mask of the scalars whose ESS is below `target_ess`."""
        return ~(self.ess >= self.target_ess)

    @property
    def high_rhat(self) -> np.ndarray:
        """A mask of the scalars whose R-hat exceeds `rhat_limit`."""
        return self.rhat > self.rhat_limit

    @property
    def converged(self) -> bool:
        """Whether an adaptive run may stop. R-hat must then be below `MAX_RHAT` itself."""
        margin = _UNEXAMINED_MARGIN if np.isinf(self.ess).any() else 1
        return bool(((self.ess >= margin * self.target_ess) & (self.rhat < MAX_RHAT)).all())

    def describe_failures(self) -> str | None:
        """List the unconverged variables, worst first, with their ESS and R-hat."""
        names, ess = np.array(self.names, str), np.nan_to_num(self.ess)
        rhat = np.nan_to_num(self.rhat, nan=np.inf, posinf=np.inf)
        failing_indices = sorted(np.flatnonzero(self.low_ess | self.high_rhat), key=ess.__getitem__)
        if not (failing := list(dict.fromkeys(names[failing_indices]))):
            return None
        listed = ", ".join(
            f"{name} (ESS {ess[names == name].min():.0f}, R-hat {rhat[names == name].max():.3f})"
            for name in failing[:_MAX_LISTED]
        )
        more = f" and {len(failing) - _MAX_LISTED} more" if failing[_MAX_LISTED:] else ""
        return (
            f"{listed}{more}, against an ESS of at least {self.target_ess:.0f} and an R-hat under "
            f"{self.rhat_limit:.3f}"
        )

    def get_warning(self) -> str | None:
        """Return a warning that names the unconverged variables and remedies, or None."""
        return (failures := self.describe_failures()) and (
            f"The chains have not converged: {failures}. Try more draws or tuning, another "
            "proposal, or a non-centred form of a hierarchical model."
        )


@np.errstate(invalid="ignore")  # A draw may have overflowed to inf.
def _select_varying_elements(array: np.ndarray) -> np.ndarray:
    """Flatten the elements, and drop constant ones, such as a correlation matrix's diagonal."""
    values = array.reshape(*array.shape[:2], -1)
    # About 20 draws of one chain decide most elements.
    varying = (
        np.isfinite(values).all(axis=(0, 1))
        if values.dtype.kind == "f"
        else np.ones(values.shape[-1], bool)
    )
    varying &= (
        np.abs(np.diff(values[0, :: 1 + values.shape[1] // 20].astype(float), axis=0))
        > 1e-14 * np.abs(values[0, 0])
    ).any(axis=0)
    uncertain = values[..., ~varying].astype(float)
    value_range = uncertain.max(0).max(0) - uncertain.min(0).min(0)  # a third of the time of np.ptp
    varying[~varying] = value_range > 1e-14 * np.abs(uncertain[0, 0])
    return values if varying.all() else values[..., varying]


def _get_thinning_stride(values: np.ndarray, target_ess: float) -> int:
    """Return a stride for a first check. Thinning cannot raise the ESS, so a pass is final."""
    return max(1, values.shape[1] // max(_SCREENED_DRAWS, int(4 * target_ess / len(values))))


def _compute_diagnostics(values: np.ndarray, target_ess: float) -> np.ndarray:
    """Return the bulk ESS, tail ESS and R-hat, in three rows."""
    if not values.size:
        return np.empty((3, 0))
    stride = _get_thinning_stride(values, target_ess)
    diagnostics = np.array(compute_ess_and_rhat(values[:, ::stride]))
    uncertain = ~((diagnostics[:2].min(axis=0) >= 1.25 * target_ess) & (diagnostics[2] < MAX_RHAT))
    if stride > 1 and uncertain.any():
        diagnostics[:, uncertain] = compute_ess_and_rhat(values[..., uncertain])
    return diagnostics


def get_statistic(idata: Any, *names: str) -> np.ndarray | None:
    """Collect a statistic, under any of its names, from all the steps that recorded it.

    PyMC gives several steps' values either an extra axis or prefixes such as ``sampler_0__``.

    Returns
    -------
    Floats of shape (chains, draws, steps), or None if no step recorded it.
    """
    arrays = [
        array.transpose("chain", "draw", ...).to_numpy()
        for key, array in _get_sample_stats(idata).items()
        if re.sub(r"^sampler_\d+__", "", str(key)) in names and {"chain", "draw"} <= {*array.dims}
    ]
    arrays = [array.reshape(*array.shape[:2], -1) for array in arrays if array.size]
    return np.dstack(arrays).astype(float) if arrays else None


def get_sampler_warnings(idata: Any, max_divergent_fraction: float = 0.0) -> list[str]:
    """Return the sampler's recorded warnings, which the draws alone may not reveal.

    Divergences are tolerated in up to `max_divergent_fraction` of the draws.
    """
    messages = []
    if warning := _get_sample_stats(idata).attrs.get("warnings"):
        messages.append(f"The sampler warned: {warning}")
    if (diverging := get_statistic(idata, "diverging")) is not None:
        diverged = (diverging > 0).any(axis=-1)
        if diverged.mean() > max_divergent_fraction:
            messages.append(
                f"Divergent transitions ({diverged.sum():,}) may have biased the draws."
            )
    return messages


def _get_sample_stats(idata: Any) -> xr.Dataset:
    has_stats = isinstance(idata, xr.DataTree) and "sample_stats" in idata.children
    return idata["sample_stats"].to_dataset() if has_stats else xr.Dataset()
