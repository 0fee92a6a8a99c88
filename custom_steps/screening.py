"""Scoring how badly each of many scalars mixes, at a fraction of the cost of its ESS."""

import numpy as np

_CHUNK_ELEMENTS = 2**17
_TAIL, _CLIP = 1.6, 3.0
"""In standard deviations: about the 5% quantile, and where values start to act as ranks."""
_SHORT_BATCH, _BATCHES_PER_HALF = 10, 10


def mixing_scores(values: np.ndarray) -> np.ndarray:
    """Give a column of scores for each element, which are higher the worse it mixes.

    They are variances of batch means, of the values and of their tails. Short batches show
    stickiness, long ones slow drift, and halves of chains what R-hat does.

    Parameters
    ----------
    values
        Draws of shape (chains, draws, elements), at least 200 to a chain.
    """
    chains, draws, count = values.shape
    shorts = draws // (2 * _BATCHES_PER_HALF * _SHORT_BATCH)
    used = values[:, draws - 2 * _BATCHES_PER_HALF * shorts * _SHORT_BATCH :]
    width = max(16, _CHUNK_ELEMENTS // (chains * draws))
    return np.hstack([_scores(used[..., at : at + width], shorts) for at in range(0, count, width)])


@np.errstate(all="ignore")
def _scores(values: np.ndarray, shorts: int) -> np.ndarray:
    count = values.shape[-1]
    centred = (values - values[0].mean(axis=0)).reshape(-1, count)
    standard = (centred / np.sqrt(np.einsum("ij,ij->j", centred, centred) / len(centred))).astype(
        np.float32
    )
    series = standard.clip(-_CLIP, _CLIP), standard > _TAIL, standard < -_TAIL
    scores = []
    for each in (each.astype(np.float32, copy=False) for each in series):
        variance = np.einsum("ij,ij->j", each, each) / len(each) - each.mean(axis=0) ** 2
        scales = []
        for batch in (_SHORT_BATCH, shorts, _BATCHES_PER_HALF):
            each = np.einsum("ijk->ik", each.reshape(-1, batch, count))
            scales.append(each.var(axis=0) / (variance + 1e-6))
        scores.append(scales)
    bulk, upper, lower = np.array(scores)
    return np.vstack([bulk, np.maximum(upper, lower)])
