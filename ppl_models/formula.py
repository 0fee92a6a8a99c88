"""Regression from a formula, with or without groups."""

import warnings
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

from ppl_models import layout
from ppl_models.design import DataWarning, Design, design_matrix
from ppl_models.families import GAUSSIAN, LOGISTIC, POISSON, FamilyName
from ppl_models.group_terms import GroupTerm
from ppl_models.identification import identification_notes
from ppl_models.predictions import NewRows
from ppl_models.priors import LKJ_ETA, PRIOR_SCALE, ScaledPrior, Setting, scaled_prior
from ppl_models.regression import observe

# Beside the model and not in it, which would send the table to every worker.
DESIGNS: WeakKeyDictionary[pm.Model, Design] = WeakKeyDictionary()


def regression_formula(
    formula: str,
    frame: pd.DataFrame,
    prior_mean: Setting = None,
    prior_sd: Setting = None,
    *,
    family: FamilyName = "logistic",
    weights: str | None = None,
    prior_scale: float = PRIOR_SCALE,
    prior_group_sd: Setting = None,
    lkj_eta: float = LKJ_ETA,
) -> pm.Model:
    """Build a regression, with or without groups, from a formula such as ``"y ~ x + (1 | site)"``.

    The coefficients are ``beta``, named along the dimension ``coefficient``. Group terms add
    ``group_sd``, ``group_correlation`` and the effects, named like ``1|state``. The gaussian
    family adds ``sigma``, and the negative binomial ``alpha``. Dropped rows, separated data and
    collinear columns each raise a `DataWarning`. See `design_matrix` for the formula, the table,
    `family` and `weights`, and `scaled_prior` for the other arguments.
    """
    design = design_matrix(formula, frame, weights=weights, family=family)
    prior = scaled_prior(
        design,
        prior_mean,
        prior_sd,
        prior_scale=prior_scale,
        prior_group_sd=prior_group_sd,
        lkj_eta=lkj_eta,
    )
    notes = identification_notes(design)
    if design.dropped:
        notes.append(f"Dropped {design.dropped:,} of {len(frame):,} rows for missing values.")
    for note in notes:
        warnings.warn(note, DataWarning, skip_file_prefixes=(__file__.removesuffix(".py"),))
    return regression_design(design, prior)


def logistic_formula(
    formula: str,
    frame: pd.DataFrame,
    prior_mean: Setting = None,
    prior_sd: Setting = None,
    **options: Any,
) -> pm.Model:
    """Build a logistic regression: `regression_formula`, with its `options` but for ``family``."""
    return regression_formula(formula, frame, prior_mean, prior_sd, family="logistic", **options)


def logistic_design(design: Design, prior: ScaledPrior) -> pm.Model:
    """Build the model of `logistic_formula` from its parts, as `regression_design` does."""
    if design.family != LOGISTIC:
        raise ValueError(f"design has the {design.family.name} family: use regression_design")
    return regression_design(design, prior)


def regression_design(design: Design, prior: ScaledPrior) -> pm.Model:
    """Build the model of `regression_formula` from its parts.

    The free variables are in units of their priors (``z`` for the coefficients), so that sampling
    does not depend on the units of the data. ``pm.set_data({"prior_width": 2.0})``
    doubles the width of every prior without compiling anything.
    """
    arrays = layout.build_row_data(design, lambda matrix: matrix.X, lambda term: term.index)
    with pm.Model(model=None) as model:
        width = pm.Data("prior_width", 1.0)
        data = {name: pm.Data(name, values) for name, values in arrays.items()}
        eta = 0
        if design.names:
            model.add_coord("coefficient", design.names)
            z = pm.Normal("z", sigma=width, dims="coefficient")
            beta = pm.Deterministic("beta", prior.mean + prior.factor @ z, dims="coefficient")
            eta = data["X"] @ beta
        if design.offsets:
            eta += data["offset"]
        if design.groups:
            eta += _add_group_effects(design.groups, prior, width, data)
        _add_likelihood(design, eta, prior, width)
    DESIGNS[model] = design
    return model


def predict(
    idata: xr.DataTree,
    frame: pd.DataFrame,
    model: pm.Model | Design | None = None,
    *,
    random_seed: Any = None,
) -> pd.DataFrame:
    """Return the expected outcome in each row of a new table.

    A group that was not fitted draws its effects from the population of groups. A category that
    was not fitted is an error.

    Parameters
    ----------
    idata
        Draws of the model, from any sampler.
    frame
        The new table. It needs the predictors, groups and offsets, but no outcome.
    model
        The result of `regression_formula` or of `design_matrix`; by default the model in context.
    random_seed
        For the effects of new groups, and the predictive intervals.

    Returns
    -------
    pandas.DataFrame
        With the index of `frame`: the posterior mean ``probability``, and the ``lower`` and
        ``upper`` ends of its central 95% interval. In other families than the logistic, the first
        column is ``mean``, and ``predictive_lower`` and ``predictive_upper`` bound 95% of new
        outcomes. All are NaN in a row with a missing value.
    """
    model = pm.modelcontext(None) if model is None else model
    design = DESIGNS.get(model) if isinstance(model, pm.Model) else model
    if not isinstance(design, Design):
        raise TypeError(
            "predict takes, as its model, the result of regression_formula, logistic_formula "
            "or design_matrix."
        )
    return NewRows.from_frame(design, frame).predict(idata, random_seed)


def _add_likelihood(design: Design, eta: Any, prior: ScaledPrior, width: Any) -> None:
    """Add the outcome, and its family's auxiliary parameter, to the model in context."""
    family = design.family
    if family == LOGISTIC:
        return observe(eta, design.y, design.trials)
    name, dim = layout.FAMILY
    pm.modelcontext(None).add_coord(dim, [family.name])
    pm.Data(name, np.ones(1), dims=dim)
    shared = {"observed": pm.Data("outcome", design.y), "shape": eta.shape}
    if family == GAUSSIAN:
        sigma = pm.Deterministic("sigma", prior.unit * pm.HalfNormal("sigma_scale", width))
        pm.Normal("y", eta, sigma, **shared)
    elif family == POISSON:
        pm.Poisson("y", pt.exp(eta), **shared)
    else:
        # The coefficient of variation of the latent rates, which is 0 for Poisson counts.
        alpha = pm.Deterministic("alpha", pm.HalfNormal("alpha_scale", width) ** -2)
        pm.NegativeBinomial("y", mu=pt.exp(eta), alpha=alpha, **shared)


def _add_group_effects(
    terms: list[GroupTerm], prior: ScaledPrior, width: Any, data: Mapping[str, Any]
) -> Any:
    """Add the group terms to the model in context; return their part of the linear predictor."""
    model = pm.modelcontext(None)
    sds, correlations, effects = {}, {}, {}
    for term, factor in zip(terms, prior.group_factors, strict=True):
        levels = layout.get_levels_name(term.grouping)
        model.add_coord(levels, [":".join(level) for level in term.levels])
        if term.correlated and (size := len(term.names)) > 1:
            name = "+".join(term.names)
            sd = pm.HalfNormal.dist(width, shape=size)
            cholesky, *_ = pm.LKJCholeskyCov(
                f"{name}_cholesky", prior.lkj_eta, size, sd, store_in_trace=False
            )
            root = factor @ cholesky
            values = pm.Normal(f"{name}_z", shape=(len(term.levels), size)) @ root.T
            covariance = root @ root.T
            for i, name in enumerate(term.names):
                sds[name], effects[name] = pt.sqrt(covariance[i, i]), (values[:, i], levels)
                for j, other in enumerate(term.names[:i]):
                    pair = layout.get_pair_name(other, name)
                    correlations[pair] = covariance[i, j] / (sds[name] * sds[other])
        else:
            for name, scale in zip(term.names, np.diag(factor), strict=True):
                sds[name] = scale * pm.HalfNormal(f"{name}_scale", width)
                effects[name] = sds[name] * pm.Normal(f"{name}_z", dims=levels), levels
    for (name, dim), values in {layout.SD: sds, layout.CORRELATION: correlations}.items():
        if values:
            model.add_coord(dim, list(values))
            pm.Deterministic(name, pt.stack(list(values.values())), dims=dim)
    parts = []
    for name, (values, levels) in effects.items():
        by_row = pm.Deterministic(name, values, dims=levels)[data[layout.get_index_name(levels)]]
        parts.append(
            by_row * data[layout.get_slope_name(name)]
            if layout.get_slope_name(name) in data
            else by_row
        )
    return sum(parts[1:], parts[0])
