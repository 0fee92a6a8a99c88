"""The plain form of a model: the same model without the named dimensions of `pymc.dims`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pymc as pm
from pytensor.graph import FunctionGraph, Variable, ancestors
from pytensor.xtensor.basic import xtensor_from_tensor

from custom_steps.bambi_models import get_pymc_model
from custom_steps.internals import share_coords
from custom_steps.target.graphs import PYTENSOR_LOCK, Graph
from custom_steps.target.lowering import drop_dims, has_dims, lower_distribution, lower_graph

if TYPE_CHECKING:
    from custom_steps.target.target import Target


def get_plain_model(model: pm.Model) -> pm.Model:
    """Return `model` if its graphs have no named dimensions, and otherwise its lowered copy.

    The copy has the same names, axes, coordinates and unconstrained scale, and shares the data.
    """
    model = get_original_model(get_pymc_model(model))
    with PYTENSOR_LOCK:
        cache = get_model_cache(model)
        if cache.plain_model is None:
            uses_dims = any(map(has_dims, ancestors(model.named_vars.values())))
            cache.plain_model = _lower_model(model) if uses_dims else model
        return cache.plain_model


def get_original_model(model: pm.Model) -> pm.Model:
    """Return the user's model, whose value variables `pm.sample` uses."""
    return model.original if isinstance(model, _LoweredModel) else model


class ModelCache:
    """The objects built from one model. It is emptied when the model is copied or pickled."""

    def __init__(self, components: Sequence[object] = ()) -> None:
        self.components = components
        self.plain_model: pm.Model | None = None
        self.target: Target | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelCache, ()


def get_model_cache(model: pm.Model) -> ModelCache:
    """Return the cache of `model`, which is replaced when the model's components change."""
    components = [model, *model.basic_RVs, *model.potentials, *model.deterministics]
    components += [*model.rvs_to_transforms.values(), *model.rvs_to_initial_values.values()]
    cache = vars(model).get("_hastings_cache", ModelCache())
    if list(map(id, cache.components)) != list(map(id, components)):
        cache = vars(model)["_hastings_cache"] = ModelCache(components)
    return cache


class _LoweredModel(pm.Model):
    def __init__(self, original: pm.Model) -> None:
        super().__init__(check_bounds=original.check_bounds, model=None)
        self.original = original
        share_coords(original, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return get_plain_model, (self.original,)


def _lower_model(model: pm.Model) -> pm.Model:
    plain, transforms = _lower_graphs(model)
    lowered_model = _LoweredModel(model)

    def register_variable(old: Graph, new: Graph, collection: list[Graph]) -> None:
        new.name = old.name
        collection.append(new)
        lowered_model.named_vars[old.name] = new

    for rv in model.basic_RVs:
        value, is_free = model.rvs_to_values[rv], rv in model.free_RVs
        register_variable(
            rv, plain[rv], lowered_model.free_RVs if is_free else lowered_model.observed_RVs
        )
        value = drop_dims(value).type(value.name) if is_free else plain[value]
        lowered_model.create_value_var(
            plain[rv], transform=transforms[rv], default_transform=None, value_var=value
        )
        if is_free:
            initval = model.rvs_to_initial_values[rv]
            initval = plain[initval] if isinstance(initval, Variable) else initval
            lowered_model.rvs_to_initial_values[plain[rv]] = initval
        else:
            plain[rv].tag.observations = value
    for variable in model.data_vars:
        register_variable(variable, plain[variable], lowered_model.data_vars)
    # A lowered expression may be another named variable, so each gets its own node.
    for variable in model.potentials:
        register_variable(variable, plain[variable].copy(), lowered_model.potentials)
    for variable in model.deterministics:
        register_variable(variable, plain[variable].copy(), lowered_model.deterministics)
    lowered_model.named_vars_to_dims.update(model.named_vars_to_dims)
    return lowered_model


def _lower_graphs(model: pm.Model) -> tuple[dict[Graph, Graph], dict[Graph, Any]]:
    """Lower all graphs of `model` together, so that they keep their shared subgraphs."""
    originals = [*model.basic_RVs, *model.potentials, *model.deterministics, *model.data_vars]
    originals += [model.rvs_to_values[rv] for rv in model.observed_RVs]
    originals += [v for v in model.rvs_to_initial_values.values() if isinstance(v, Variable)]
    graphs = FunctionGraph(outputs=list(map(drop_dims, originals)), copy_inputs=False)
    transforms = dict(model.rvs_to_transforms)
    for index, rv in enumerate(model.basic_RVs):
        if has_dims(rv):
            (copy,) = graphs.outputs[index].owner.inputs
            plain, transforms[rv] = lower_distribution(
                copy, model.rvs_to_values[rv], transforms[rv]
            )
            graphs.replace(copy, xtensor_from_tensor(plain, rv.dims), import_missing=True)
            graphs.add_output(plain)
    lower_graph(graphs)
    lowered = dict(zip(originals, graphs.outputs, strict=False))
    named_rvs = filter(has_dims, model.basic_RVs)
    lowered.update(zip(named_rvs, graphs.outputs[len(originals) :], strict=True))
    return lowered, transforms
