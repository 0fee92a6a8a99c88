"""Weakly informative priors for a regression, which do not depend on the predictors' units."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ppl_models import checks
from ppl_models.design import Design
from ppl_models.encoding import Matrix
from ppl_models.families import GAUSSIAN

type Setting = float | Mapping[str, float] | None

PRIOR_SCALE = 2.5
# Above 1, so that the few groups of a small study do not settle on a correlation of 1 or -1.
LKJ_ETA = 2.0


@dataclass(frozen=True, eq=False)
class ScaledPrior:
    """A normal prior on the coefficients: ``beta = mean + factor @ z`` for standard normal ``z``.

    Attributes
    ----------
    mean, factor
        In the coefficients' original units.
    group_factors
        For each group term, the matrix that turns standardised effects into effects in original
        units. The standardised effects' sds are HalfNormal(1), so its diagonal holds the scales.
    lkj_eta
        The shape of the LKJ prior on the standardised effects' correlations.
    unit
        The unit of the default priors: 1 or, in the gaussian family, the outcome's sd, which is
        also the half-normal scale of ``sigma``.
    """

    mean: np.ndarray
    factor: np.ndarray
    group_factors: list[np.ndarray] = field(default_factory=list)
    lkj_eta: float = LKJ_ETA
    unit: float = 1.0

    @property
    def sd(self) -> np.ndarray:
        """Each coefficient's prior standard deviation."""
        return np.linalg.norm(self.factor, axis=1)


def scaled_prior(
    design: Design,
    prior_mean: Setting = None,
    prior_sd: Setting = None,
    *,
    prior_scale: float = PRIOR_SCALE,
    prior_group_sd: Setting = None,
    lkj_eta: float = LKJ_ETA,
) -> ScaledPrior:
    """Return weakly informative priors that are invariant to a predictor's scale and origin.

    Each column is first residualised on the lower-order terms that it contains: a predictor on the
    intercept, which centres it, and ``x:z`` on the intercept, ``x`` and ``z``. The effects of
    these adjusted columns are independent normals. In the gaussian family they are scaled by the
    outcome's sd. In it and the count families, the average row is centred on the mean outcome.

    Parameters
    ----------
    design
        The result of `design_matrix`.
    prior_mean, prior_sd
        One number for all coefficients, or ``{name: number}`` for some, in their original units.
        A coefficient named in either gets that normal prior, independent of the others.
    prior_scale
        The prior sd of the change in the linear predictor over one sd of an adjusted column, and of
        its value in the average row. It is also the half-normal scale of their sds between groups.
    prior_group_sd
        The half-normal scale of the sds between groups, in original units: one number for all,
        or some by name, as in ``{"1|site": 0.5, "x|site": 0.1}``.
    lkj_eta
        The shape of the LKJ prior on a group term's correlations: 1 is flat, more favours 0.
    """
    scale, shares = (
        checks.check_positive("prior_scale", prior_scale),
        design.trials / design.trials.sum(),
    )
    means = _index_settings("prior_mean", prior_mean, design.names)
    sds = _index_settings("prior_sd", prior_sd, design.names)
    for sd in sds.values():
        checks.check_positive("prior_sd", sd)
    intercepts = _find_intercept_columns(design.predictors)
    location, unit = design.family.compute_prior_scaling(design.y, design.offset, bool(intercepts))
    if design.family == GAUSSIAN:
        _check_residuals(design, location, unit)
    scale = scale * unit
    locations = np.zeros(len(design.names))
    locations[intercepts] = location
    mean, factor = _to_original_units(
        *_orthogonalize_columns(design.predictors, shares), scale, locations, means, sds
    )

    names = [name for term in design.groups for name in term.names]
    if prior_group_sd is not None and not names:
        raise ValueError("A prior for the groups' sd needs a group term, such as (1 | site).")
    group_sds = _index_settings("prior_group_sd", prior_group_sd, names, "group effects")
    for sd in group_sds.values():
        checks.check_positive("prior_group_sd", sd)
    group_factors = []
    for term in design.groups:
        own = {
            term.names.index(names[i]): sd for i, sd in group_sds.items() if names[i] in term.names
        }
        # Centring would correlate effects that the formula declares independent.
        adjusted = _orthogonalize_columns(term.effects, shares, centre=term.correlated)
        group_factors.append(
            _to_original_units(*adjusted, scale, np.zeros(len(term.names)), {}, own)[1]
        )
    return ScaledPrior(
        mean, factor, group_factors, float(checks.check_positive("lkj_eta", lkj_eta)), float(unit)
    )


def _sums_to_one(matrix: Matrix, columns: list[int]) -> bool:
    """Return whether the `columns` are the intercept, or a full set of dummies that replaces it."""
    return bool((matrix.X[:, columns].sum(axis=1) == 1).all())


def _find_intercept_columns(matrix: Matrix) -> list[int]:
    return next((columns for _, columns in matrix.terms if _sums_to_one(matrix, columns)), [])


def _check_residuals(design: Design, location: float, unit: float) -> None:
    """Reject a gaussian outcome with no residual variation: ``sigma`` then has no posterior."""
    if unit <= 1e-14 * abs(location):
        raise ValueError(f"The outcome {design.outcome} is constant, so it has no sd to estimate.")
    target = (design.y - design.offset - location) / unit
    X = design.X / np.fmax(np.linalg.norm(design.X, axis=0), np.finfo(float).tiny)
    coefficients, _, rank, _ = np.linalg.lstsq(X, target)
    if rank < len(target) and np.abs(target - X @ coefficients).max() < 1e-10:
        raise ValueError(
            f"The predictors determine the outcome {design.outcome} exactly, so it has no residual "
            "sd to estimate. Leave out the predictors that it was computed from."
        )


def _to_original_units(
    mixing: np.ndarray,
    spread: np.ndarray,
    scale: np.ndarray,
    locations: np.ndarray,
    means: dict[int, np.ndarray],
    sds: dict[int, np.ndarray],
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and factor of effects that are independent once adjusted, or as chosen."""
    mean, sd = locations.copy(), scale / spread
    mean[list(sds)] = 0
    mean[list(means)], sd[list(sds)] = list(means.values()), list(sds.values())
    chosen = [*means, *sds]
    mixing[chosen] = np.eye(len(sd))[chosen]
    unmixing = np.linalg.inv(mixing)
    return unmixing @ mean, unmixing * sd


def _orthogonalize_columns(
    matrix: Matrix, shares: np.ndarray, centre: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Write ``X = adjusted @ mixing``; return `mixing` and the adjusted columns' sizes.

    Each row counts by its share of the trials.
    """
    adjusted = np.array(matrix.X, order="F")
    mixing, spread = np.eye(len(matrix.names)), np.ones(len(matrix.names))
    roots = np.sqrt(shares)[:, None]
    earlier: list[tuple[frozenset[str], list[int]]] = []
    terms = [
        (frozenset() if _sums_to_one(matrix, columns) else variables, columns)
        for variables, columns in matrix.terms
    ]
    for variables, columns in sorted(terms, key=lambda term: len(term[0])):
        lower = [column for used, block in earlier if used <= variables for column in block]
        basis, block = adjusted[:, lower] / spread[lower], adjusted[:, columns]
        weights = np.linalg.lstsq(basis * roots, block * roots)[0]
        residual = block - basis @ weights
        whole, left = (np.sqrt(shares @ part**2) for part in (block, residual))
        # A column that the lower terms explain entirely is scaled as it stands.
        distinct = left > 1e-12 * whole
        adjusted[:, columns] = np.where(distinct, residual, block)
        mixing[np.ix_(lower, columns)] = distinct * weights / spread[lower, None]
        spread[columns] = np.where(distinct, left, whole + (whole == 0))
        if centre:
            earlier.append((variables, columns))
    return mixing, spread


def _index_settings(
    argument: str, setting: Setting, names: list[str], kind: str = "coefficients"
) -> dict[int, np.ndarray]:
    if setting is None:
        return {}
    if not isinstance(setting, Mapping):
        return dict(enumerate(checks.broadcast_to_columns(argument, setting, len(names))))
    if unknown := [name for name in setting if name not in names]:
        raise ValueError(f"{argument} names {unknown}, but the {kind} are {names}")
    return {
        names.index(name): checks.check_finite(argument, value) for name, value in setting.items()
    }
