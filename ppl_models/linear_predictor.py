"""Draws of the linear predictor of any rows, from the result of a formula's model."""

from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any

import numpy as np
import xarray as xr
from scipy import special

from ppl_models import layout
from ppl_models.families import Family

# So many values of rows by draws are held at a time: 16 MB.
BLOCK_VALUES = 2_000_000


def get_group_effects(posterior: Any) -> list[str]:
    """List the variables that hold groups' effects, such as ``1|site``."""
    name, dim = layout.SD
    return list(map(str, posterior[name][dim].values)) if name in posterior else []


def thin_posterior(idata: xr.DataTree, max_draws: int) -> xr.Dataset:
    """Return the posterior, at evenly spaced draws if it has more than `max_draws` in all."""
    posterior = idata["posterior"].to_dataset()
    step = -(-posterior.sizes["chain"] * posterior.sizes["draw"] // max_draws)
    return posterior.isel(draw=slice(None, None, step))


def get_auxiliary_draws(posterior: xr.Dataset, family: Family) -> np.ndarray | None:
    """Return the draws of the family's auxiliary parameter, in the linear predictor's order."""
    if family.auxiliary is None:
        return None
    return posterior[family.auxiliary].transpose("chain", "draw").to_numpy().ravel()


def iterate_linear_predictor(
    posterior: xr.Dataset, data: Mapping[Any, Any], random_seed: Any = None
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield blocks of rows with their linear predictor, shaped rows by draws of all chains.

    `data` is as from `layout.build_row_data`. A row whose group has index -1 draws its effects from
    the population of groups.
    """

    def flatten_draws(array: xr.DataArray) -> np.ndarray:
        values = array.transpose(..., "chain", "draw").to_numpy()
        return values.reshape(*values.shape[:-2], -1)

    effects, draws = (
        get_group_effects(posterior),
        posterior.sizes["chain"] * posterior.sizes["draw"],
    )
    if "X" in data:
        X, beta = np.asarray(data["X"]), flatten_draws(posterior["beta"])
    else:
        X, beta = np.empty((len(next(iter(data.values()))), 0)), np.empty((0, draws))
    # The last row of zeros is where index -1 leads.
    padded = {
        name: np.vstack([flatten_draws(posterior[name]), np.zeros(draws)]) for name in effects
    }
    sds = dict(zip(effects, flatten_draws(posterior[layout.SD[0]]), strict=True)) if effects else {}
    correlations = {}
    if layout.CORRELATION[0] in posterior:
        name, dim = layout.CORRELATION
        correlations = dict(zip(posterior[dim].values, flatten_draws(posterior[name]), strict=True))
    # A row's new effects add up to one normal. Its quantiles, shuffled, have less noise than draws.
    rng = np.random.default_rng(random_seed)
    normal = special.ndtri((rng.permutation(draws) + 0.5) / draws)

    step = max(1, BLOCK_VALUES // draws)
    for rows in (slice(start, start + step) for start in range(0, len(X), step)):
        total, unseen = X[rows] @ beta, {}
        if "offset" in data:
            total += np.asarray(data["offset"])[rows, None]
        for name in effects:
            (levels,) = set(posterior[name].dims) - {"chain", "draw"}
            index = np.asarray(data[layout.get_index_name(str(levels))])[rows]
            slope = layout.get_slope_name(name)
            x = np.asarray(data[slope])[rows, None] if slope in data else 1.0
            total += padded[name][index] * x
            if (index < 0).any():
                unseen[name] = (index < 0)[:, None] * x * sds[name]
        if unseen:
            variance = sum(sd**2 for sd in unseen.values())
            for first, second in combinations(unseen, 2):
                correlation = correlations.get(layout.get_pair_name(first, second), 0)
                variance += 2 * correlation * unseen[first] * unseen[second]
            total += np.sqrt(np.maximum(variance, 0)) * normal
        yield rows, total
