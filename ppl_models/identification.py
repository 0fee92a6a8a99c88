"""Find coefficients that the data cannot pin down: collinear columns and separated outcomes."""

import numpy as np
from scipy import special

from ppl_models.design import Design
from ppl_models.families import GAUSSIAN, LOGISTIC

SAMPLE_ROWS = 20_000


def identification_notes(design: Design) -> list[str]:
    """Describe which columns are collinear, and which separate the outcomes.

    Such a model still has a proper posterior, but in some direction it is set by the prior.
    """
    if not design.names:
        return []
    X, names = design.X, np.array(design.names)
    constant = np.ptp(X, axis=0) == 0
    # Centring keeps a predictor far from 0, such as a year, from passing for the intercept.
    scaled = X - X.mean(axis=0) * ~constant * X[0, constant].any()
    size = np.sqrt(np.einsum("ij,ij->j", scaled, scaled) / len(X))
    scaled /= size + (size == 0)
    notes = []
    variances, directions = np.linalg.eigh(scaled.T @ scaled / len(X))
    if (collinear := np.linalg.norm(directions[:, variances < 1e-4], axis=1) > 0.01).any():
        notes.append(
            f"Collinear columns: {', '.join(names[collinear])}. The data say little or nothing "
            "about their separate effects, which depend on the prior."
        )
    for term in design.groups:
        own = [columns for used, columns in design.terms if used == set(term.columns)]
        if "Intercept" in term.effects.names and sum(map(len, own)) >= len(term.levels) - 1:
            notes.append(
                f"{term.grouping} is both a predictor and a grouping, so the data cannot tell its "
                "coefficients from its groups' effects. Keep one of the two."
            )
        if design.family == GAUSSIAN and len(term.levels) == len(X):
            notes.append(
                f"Each group of {term.grouping} has one row, so the data cannot tell its effects "
                "from the residuals."
            )
    if design.family == GAUSSIAN:
        return notes
    # A count bounds its linear predictor from above, and unless it is 0, from below too.
    bounded_above = design.y < design.trials if design.family == LOGISTIC else np.ones(len(X), bool)
    signed = np.concatenate([scaled[design.y > 0], -scaled[bounded_above]])
    if not (design.y.any() and bounded_above.any()):
        notes.append(
            f"Separated data: {design.outcome} is the same in every row, so the coefficients "
            "depend on the prior."
        )
    elif not _has_overlap(signed) and (direction := _find_separating_direction(signed)) is not None:
        weight = np.abs(direction) * ~constant
        notes.append(
            f"Separated data: {', '.join(names[weight > 0.2 * weight.max()])} can predict "
            f"{design.outcome} perfectly in some or all rows. Only the prior limits the size of "
            "that effect."
        )
    return notes


def _has_overlap(signed: np.ndarray) -> bool:
    """Rule separation out from a part of a long table: more rows cannot bring it back."""
    if len(signed) < 2 * SAMPLE_ROWS:
        return False
    part = signed[:: len(signed) // SAMPLE_ROWS]
    return np.linalg.matrix_rank(part) == part.shape[1] and _find_separating_direction(part) is None


def _find_separating_direction(signed: np.ndarray) -> np.ndarray | None:
    """Find coefficients that put no row on the wrong side and some on the right side.

    They exist exactly when the likelihood has no maximum (Albert and Anderson, 1984). Newton's
    method then runs off along them; otherwise its steps shrink to nothing.
    """
    coefficients, margins = np.zeros(signed.shape[1]), np.zeros(len(signed))
    for _ in range(100):
        miss = special.expit(-margins)
        weighted = signed * np.sqrt(miss * (1 - miss))[:, None]
        step = np.linalg.lstsq(weighted.T @ weighted, miss @ signed)[0]
        gain = signed @ step
        coefficients += step
        margins += gain
        if np.abs(gain).max() < 1e-3:
            break
        if margins.min() > 0:
            return coefficients
        if gain.min() > -1e-7 * gain.max():
            return step
    return None
