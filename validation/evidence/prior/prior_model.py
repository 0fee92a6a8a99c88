"""Part of a prior as a model of its own, which MCMC can sample where forward draws cannot."""

import numpy as np
import pymc as pm

from custom_steps.toolkit import Graph, OwnerCache, Target, Variable, replace_variables

from .factors import PriorFactors

_PRIOR_MODELS: OwnerCache[pm.Model] = OwnerCache()


def get_prior_model(factors: PriorFactors, penalty: Graph | None = None) -> pm.Model:
    """Return a model of the unconstrained `factors`, with `penalty` added to its log density."""
    target = factors.target
    key = (
        "prior model",
        *factors.cache_key,
        penalty,
        target.lower.tobytes(),
        target.period.tobytes(),
    )
    return _PRIOR_MODELS.get_or_build(target, key, lambda: _build_prior_model(factors, penalty))


def _build_prior_model(factors: PriorFactors, penalty: Graph | None) -> pm.Model:
    source = factors.target.model
    log_weight = factors.log_weight if penalty is None else factors.log_weight + penalty
    terms = [
        source.logp([variable.rv for variable in factors.variables]),
        *source.replace_rvs_by_values([log_weight]),
    ]
    with pm.Model(model=None) as model:
        flat_variables = {
            variable.value: _add_flat_variable(factors.target, variable)
            for variable in factors.variables
        }
        pm.Potential("log prior", sum(replace_variables(terms, flat_variables)))
    return model


def _add_flat_variable(target: Target, variable: Variable) -> Graph:
    """Add a variable with unit density over the range of `variable` to the model in context."""
    name, shape = variable.name, variable.value_shape
    if not variable.discrete:
        circular = pm.distributions.transforms.circular if variable.circular else None
        return pm.Flat(name, shape=shape, default_transform=circular)
    lower, count = (
        array[variable.columns].reshape(shape) for array in (target.lower, target.period)
    )
    if not count.all():
        raise ValueError(
            f"No evidence can be computed: {name!r} is an unbounded discrete variable whose prior "
            "is not known to sum to one. Give it bounds, or one of PyMC's own distributions."
        )
    pm.Potential(f"{name} count", pm.math.constant(np.log(count).sum()))
    return pm.DiscreteUniform(name, lower, lower + count - 1, shape=shape).astype(
        variable.value.dtype
    )
