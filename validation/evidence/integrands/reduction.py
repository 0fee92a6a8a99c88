"""Selecting the variables to sum out, integrate out or whiten."""

from dataclasses import replace

import numpy as np

from custom_steps.toolkit import Summation, Target, Terms, Variable, find_group_conditional

from .constrained_counts import eliminate_determined_counts
from .dequantisation import dequantise
from .group_quadrature import integrate_finest_factor
from .indicators import MAX_COEFFICIENTS, whiten_indicators
from .integrand import Integrand
from .whitened_effects import whiten_effects

_MAX_SUMMED_TERMS = 2**20
"""A sum of this size takes milliseconds, and is computed once for each draw."""
_MIN_ASSIGNMENT_LIMIT = 64
"""This many evaluations per draw are allowed for any data size, as in the quadrature."""


def find_summation(target: Target) -> Summation | None:
    """Return a variable elimination of as many discrete variables as the cost limit allows."""
    discrete = [variable for variable in target.variables if variable.discrete]
    if not discrete:
        return None
    if target.discrete.all() and (complete := Summation.from_variables(target, discrete)):
        return complete
    max_assignments = max(
        _MAX_SUMMED_TERMS // Terms.from_target(target).count, _MIN_ASSIGNMENT_LIMIT
    )
    best = None
    summed: list[Variable] = []
    for variable in sorted(discrete, key=lambda variable: -variable.size):
        if candidate := Summation.from_variables(
            target, [*summed, variable], min(max_assignments, 2**12)
        ):
            best = candidate
            summed.append(variable)
    return best


def build_integrand(target: Target, points: np.ndarray, rng: np.random.Generator) -> Integrand:
    """Return the most reduced integrand of `target`, given `points` of all its coordinates."""
    integrand = Integrand(points, np.arange(target.size), target.log_density)
    continuous = [variable for variable in target.variables if not variable.discrete]
    conditional, warnings = find_group_conditional(target, continuous), list[str]()
    if conditional and len(conditional.discrete_columns) == target.discrete.sum():
        marginal, warnings = integrate_finest_factor(conditional, points, rng)
        if marginal or not target.discrete.any():
            integrand = whiten_effects(marginal or integrand, conditional, points)
    if target.discrete[integrand.columns].any():
        integrand = _remove_discrete(integrand, target, rng)
    return replace(integrand, correction=integrand.correction.with_warnings(*warnings))


def _remove_discrete(integrand: Integrand, target: Target, rng: np.random.Generator) -> Integrand:
    points = integrand.draws
    if summation := find_summation(target):
        integrand = Integrand.from_marginal(
            summation.columns, points, summation.bind().log_marginal
        )
        integrand = integrand.thin(summation.plan.assignment_count)
    if target.discrete[integrand.columns].any():
        integrand = eliminate_determined_counts(integrand, target)
    is_discrete = target.discrete[integrand.columns]
    if not is_discrete.any():
        return integrand
    periods = target.period[integrand.columns]
    if (periods == 2 * is_discrete).all() and (~is_discrete).sum() <= MAX_COEFFICIENTS:
        return whiten_indicators(
            integrand, is_discrete, target.lower[integrand.columns[is_discrete]], rng
        )
    return dequantise(integrand, target, rng)
