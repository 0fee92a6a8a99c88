"""Conversion of Bambi models to PyMC models whose results match those of Bambi's ``fit``.

Bambi samples the intercept of centred predictors, and shifts it after sampling. Here that variable
is named ``Intercept_centered``, and ``Intercept`` is a Deterministic, so results need no shift.
"""

import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

_CENTERED_NAME = "{}_centered"
_CONVERTED_ATTRIBUTE = "_hastings_from_bambi"


def get_pymc_model(model: Any) -> Any:
    """Return the converted PyMC model of a Bambi model, or any other `model` as is."""
    if not _is_bambi_model(model):
        return model
    get_inner_model(model)
    # Bambi creates a new backend whenever the model changes.
    backend_attributes = vars(model.backend)
    if "_hastings_model" not in backend_attributes:
        backend_attributes["_hastings_model"] = _convert_model(model)
    return backend_attributes["_hastings_model"]


def get_inner_model(model: Any) -> Any:
    """Return the PyMC model that a Bambi model's ``fit`` samples, or any other `model` as is."""
    if not _is_bambi_model(model):
        return model
    if not model.built:
        model.build()
    return model.backend.model


def transpose_for_bambi(posterior: xr.Dataset, model: pm.Model) -> xr.Dataset:
    """Order the axes as Bambi's ``fit`` does, if `model` is from `get_pymc_model`.

    Bambi's ``predict`` reads axes by position: the model's coords in order, with factors last.
    """
    if not vars(model).get(_CONVERTED_ATTRIBUTE):
        return posterior
    dims = [dim for dim in model.coords if dim in posterior.dims]
    dims.sort(key=lambda dim: dim.endswith("__factor_dim"))
    return posterior.transpose("chain", "draw", ..., *dims)


def restore_free_variables(idata: Any, model: Any) -> Any:
    """Return a result of Bambi's ``fit`` with the free variables that it dropped or shifted."""
    if not (
        _is_bambi_model(model) and isinstance(idata, xr.DataTree) and "posterior" in idata.children
    ):
        return idata
    pymc_model, posterior = get_pymc_model(model), idata["posterior"].to_dataset()
    is_uncentered = posterior.attrs.get("modeling_interface") == "bambi"
    for name, means in _iter_centered_intercepts(model.backend):
        if _CENTERED_NAME.format(name) not in posterior and {name, *means} <= set(posterior):
            centered = posterior[name].copy()
            for term, mean in means.items() if is_uncentered else ():
                term_dims = [dim for dim in posterior[term].dims if dim not in centered.dims]
                labels = {dim: list(pymc_model.coords[dim]) for dim in term_dims}
                weights = xr.DataArray(mean if term_dims else mean[0], labels, term_dims)
                centered = centered + (posterior[term] * weights).sum(term_dims)
            posterior[_CENTERED_NAME.format(name)] = centered
    for rv in pymc_model.free_RVs:
        effect = rv.name.removesuffix("_offset")
        if rv.name not in posterior and effect != rv.name and effect in posterior:
            # Bambi writes a group's effect as offset * sigma.
            (product,) = pymc_model[effect].owner.inputs
            sigma = next(factor for factor in product.owner.inputs if factor is not rv)
            while sigma.name is None:
                sigma = sigma.owner.inputs[0]
            if sigma.name in posterior:
                posterior[rv.name] = posterior[effect] / posterior[sigma.name]
    restored = idata.copy()
    restored["posterior"].dataset = posterior
    return restored


def warn_if_inner_model(model: Any) -> None:
    """Warn if `model` is Bambi's inner model, whose predictors may have been centred."""
    model = pm.modelcontext(model)
    is_inner = "__obs__" in getattr(model, "coords", ()) and len(model.free_RVs) > 1
    if is_inner and "Intercept" in (rv.name for rv in model.free_RVs):
        warnings.warn(
            "This is the inner model of a Bambi model. Unless center_predictors is False, its "
            "Intercept is that of centred predictors, and Bambi's predict is wrong on the result. "
            "Pass the Bambi model itself as model=.",
            stacklevel=3,
        )


def _is_bambi_model(model: Any) -> bool:
    # Bambi is optional. If it has not been imported, none of its models exists.
    return isinstance(model, getattr(sys.modules.get("bambi"), "Model", ()))


def _convert_model(spec: Any) -> pm.Model:
    backend = type(spec.backend)()
    backend.build(spec)
    model = backend.model
    vars(model)[_CONVERTED_ATTRIBUTE] = True
    # As in Bambi's results, the likelihood's per-row parameters are omitted.
    for deterministic in list(model.deterministics):
        if "__obs__" in model.named_vars_to_dims.get(deterministic.name, ()):
            model.deterministics.remove(deterministic)
    for name, means in _iter_centered_intercepts(backend):
        centered, dims = model[name], model.named_vars_to_dims.get(name)
        _rename_variable(model, name, _CENTERED_NAME.format(name))
        shift: Any = sum(
            pt.dot(mean, model[term].reshape((len(mean), -1))) for term, mean in means.items()
        )
        pm.Deterministic(name, centered - shift.reshape(centered.shape), model=model, dims=dims)
    return model


def _rename_variable(model: pm.Model, old: str, new: str) -> None:
    rv = model.named_vars[new] = model.named_vars.pop(old)
    value = model.rvs_to_values[rv]
    rv.name, value.name = new, value.name.replace(old, new, 1)
    if old in model.named_vars_to_dims:
        model.named_vars_to_dims[new] = model.named_vars_to_dims.pop(old)


def _iter_centered_intercepts(backend: Any) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
    """Yield each centred intercept's name, and the column means of its component's terms."""
    for compiled_component in backend.distributional_components.values():
        if compiled_component.design_matrix_without_intercept is not None:
            intercept, terms = (
                compiled_component.component.intercept_term,
                compiled_component.component.common_terms.values(),
            )
            means = {t.alias or t.name: np.atleast_1d(np.mean(t.data, axis=0)) for t in terms}
            yield intercept.alias or intercept.name, means
