"""The tests that compare a kernel's short runs with the joint distribution."""

import numpy as np
import pandas as pd
from scipy import special, stats

GRID = np.arange(1, 40) / 40
"""Where ECDFs are compared with their bands, and drawn."""

_TAIL = 0.02
# What each score measures: the prefix of its name, and the words for too small and too large.
_ASPECTS = [
    ("", "too low", "too high"),
    ("spread of ", "too narrow", "too wide"),
    ("lower tail of ", "too light", "too heavy"),
    ("upper tail of ", "too light", "too heavy"),
]
_STAKES = 0.95 * 2.0 ** -np.arange(7)


def compute_percentiles(values: np.ndarray, pilot: np.ndarray) -> np.ndarray:
    """Map quantities (last axis) to their mid-ranks, from 0 to 1, in a sorted pilot sample."""
    ranks = [
        np.searchsorted(known, column, "left") + np.searchsorted(known, column, "right")
        for known, column in zip(pilot.T, np.moveaxis(values, -1, 0), strict=True)
    ]
    return np.stack(ranks, axis=-1) / (2 * len(pilot))


def compute_mean_scores(levels: np.ndarray) -> np.ndarray:
    """Average each aspect of percentiles: (runs, states, quantities) to (runs, 4, quantities)."""
    scores = levels, np.abs(2 * levels - 1), levels < _TAIL, levels > 1 - _TAIL
    return np.stack([score.mean(axis=1) for score in scores], axis=1)


def compute_random_ranks(
    value: np.ndarray, others: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Rank a value among others (second-last axis), spread over (0, 1) with ties broken at random.

    The result is exactly uniform if the value's index among them is.
    """
    value = value[..., None, :]
    below, tied = (others < value).sum(axis=-2), (others == value).sum(axis=-2)
    return (below + rng.random(below.shape) * (tied + 1)) / (others.shape[-2] + 1)


def run_zero_mean_test(differences: np.ndarray, names: list[str], test: str) -> pd.DataFrame:
    """Test that independent differences of scores, each within [-1, 1], have mean zero.

    Whatever their distribution, a product of ``1 + stake * difference`` then has mean one, so by
    Markov's inequality its reciprocal is a p-value. ``approximate_p`` is the sharper normal
    approximation.
    """
    differences = differences.round(12)  # or the rounding of a constant run's mean would be a trend
    stakes = np.concatenate([_STAKES, -_STAKES])
    log_wealth = [np.log1p(stake * differences).sum(axis=0) for stake in stakes]
    log_p = np.log(len(stakes)) - special.logsumexp(log_wealth, axis=0)
    norm = np.sqrt(np.square(differences).sum(axis=0))
    z = differences.sum(axis=0) / np.where(norm > 0, norm, 1)
    return _tabulate_findings(
        names, test, z > 0, np.exp(np.minimum(log_p, 0)), 2 * special.ndtr(-abs(z))
    )


def run_two_sample_test(ends: np.ndarray, reference: np.ndarray, names: list[str]) -> pd.DataFrame:
    """Compare the runs' last states with fresh draws. Ties only make the test conservative."""
    result = stats.ks_2samp(ends, reference, axis=0, method="asymp")
    p_value = result.pvalue[None]
    return _tabulate_findings(
        names, "two-sample", result.statistic_sign[None] < 0, p_value, p_value
    )


def run_rank_test(ranks: np.ndarray, names: list[str]) -> pd.DataFrame:
    """Test that the truth's ranks among a sampler's draws, and their spread, are uniform."""
    # The count under each point is binomial. Bonferroni's bound makes the band simultaneous.
    count, below = len(ranks), (stack_with_spread(ranks)[..., None] < GRID).sum(axis=0)
    few, many = stats.binom.cdf(below, count, GRID), stats.binom.sf(below - 1, count, GRID)
    few, many = few.min(axis=-1), many.min(axis=-1)
    p_value = np.minimum(2 * len(GRID) * np.minimum(few, many), 1)
    # Draws that are too high leave the truth low ranks; too wide, central ones.
    return _tabulate_findings(names, "rank", many < few, p_value, p_value)


def stack_with_spread(levels: np.ndarray) -> np.ndarray:
    """Stack values that should be uniform with their distance from the middle, uniform too."""
    return np.stack([levels, np.abs(2 * levels - 1)], axis=1)


def summarise_findings(findings: list[pd.DataFrame], analyses: int = 1) -> pd.DataFrame:
    """Keep each quantity's strongest finding, with Bonferroni's correction for all the tests."""
    table = pd.concat(findings, ignore_index=True)
    table["p_value"] *= len(table) * analyses
    table["approximate_p"] = min(table["approximate_p"].min() * len(table), 1)
    table = table.sort_values("p_value", kind="stable").drop_duplicates("quantity")
    return table.assign(p_value=table["p_value"].clip(upper=1)).reset_index(drop=True)


def describe_findings(findings: pd.DataFrame) -> str:
    """Put the three strongest findings into words."""
    return "; ".join(
        f"{row.quantity} is {row.direction} ({row.test} test)"
        for row in findings.head(3).itertuples()
    )


def _tabulate_findings(
    names: list[str], test: str, large: np.ndarray, p_value: np.ndarray, approximate_p: np.ndarray
) -> pd.DataFrame:
    """Label arrays of shape (aspects, quantities)."""
    rows = []
    for (aspect, column), p in np.ndenumerate(p_value):
        prefix, *directions = _ASPECTS[aspect]
        direction = directions[int(large[aspect, column])]
        fields = direction, test, p, approximate_p[aspect, column], aspect, column
        rows.append((prefix + names[column], *fields))
    columns = ["quantity", "direction", "test", "p_value", "approximate_p", "aspect", "column"]
    return pd.DataFrame(rows, columns=columns)
