"""Validation of models whose evidence is undefined, or not computable from PyMC's density."""

from collections.abc import Collection, Iterator, Mapping

import pymc as pm
from pymc.data import MinibatchOp
from pymc.distributions.distribution import PartialObservedRV
from pymc.distributions.multivariate import CARRV, ICARRV
from pymc.distributions.simulator import SimulatorRV
from pymc.distributions.transforms import ChainedTransform, CircularTransform
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable

from custom_steps.toolkit import Graph, inspection

from .distributions import IMPROPER_OPS, iter_components
from .traversal import iter_unvisited

POINT_MASS_MESSAGE = (
    "has a point mass, which samplers and integrals over its density miss. Give it a continuous "
    "prior and apply the limit in a pm.Deterministic, or compare the cases as separate models"
)
IMPROPER_PRIOR_MESSAGE = (
    "has an improper prior, so the evidence is undefined. Give it a proper prior, "
    "or name it in shared_improper if every compared model has it"
)
MESSAGES_BY_UNSUPPORTED_OPS = {
    (CARRV, ICARRV): "is a CAR or ICAR variable, whose normalising constant PyMC leaves out. "
    "Write it as pm.MvNormal with a proper precision matrix",
    (MinibatchRandomVariable,): "has a likelihood scaled by total_size. Observe all the data, "
    "without total_size or pm.Minibatch",
    (SimulatorRV,): "is a Simulator, whose likelihood is random and unnormalised. Write the "
    "likelihood as a distribution",
}


def get_prior_potentials(model: pm.Model, roles: str | Mapping[str, str] | None) -> list[Graph]:
    """Return the Potentials with the role "prior"; with observed variables, `roles` is needed."""
    names = [potential.name for potential in model.potentials]
    if roles is None and not model.observed_RVs:
        roles = "likelihood"
    roles_by_name = dict.fromkeys(names, roles) if isinstance(roles, str) else dict(roles or {})
    if unknown := [name for name in roles_by_name if name not in names]:
        raise ValueError(f"potentials names {unknown}, but the model's Potentials are {names}.")
    if unassigned := [
        name for name in names if roles_by_name.get(name) not in ("prior", "likelihood")
    ]:
        raise ValueError(
            f"The Potentials {unassigned} could be part of the prior or of the likelihood, and the "
            f"evidence depends on which. Pass each role: potentials={{{unassigned[0]!r}: 'prior'}} "
            "or 'likelihood'."
        )
    return [potential for potential in model.potentials if roles_by_name[potential.name] == "prior"]


def require_evidence(
    model: pm.Model, potentials: list[Graph], improper_rvs: Collection[Graph] = ()
) -> None:
    """Raise a ValueError naming the variable and a remedy if the evidence is not computable."""
    if not model.free_RVs:
        raise ValueError("The model has no free variable: its log evidence is its log density.")
    # A Flat variable may be proper through a density in a prior Potential.
    exempt = {*improper_rvs, *ancestors(potentials, blockers=model.basic_RVs)}
    model_rvs, free_rvs, visited = set(model.basic_RVs), set(model.free_RVs), set(model.basic_RVs)
    for variable in model.basic_RVs + model.potentials:
        for message in _iter_error_messages(
            model, variable, variable in free_rvs, model_rvs, visited
        ):
            if message != IMPROPER_PRIOR_MESSAGE or variable not in exempt:
                raise ValueError(f"No evidence can be computed: {variable.name!r} {message}.")


def _iter_error_messages(
    model: pm.Model, variable: Graph, is_free: bool, model_rvs: set[Graph], visited: set[Graph]
) -> Iterator[str]:
    transform = model.rvs_to_transforms.get(variable)
    if not is_free and transform is not None:
        yield "is observed and has a transform, which PyMC applies to the data. Remove it"
    if isinstance(transform, ChainedTransform) and any(
        isinstance(step, CircularTransform) for step in transform.transform_list
    ):
        yield "chains a circular transform with another, so it has no one period. Use one of them"
    if isinstance(
        inspection.get_core_op(variable), PartialObservedRV
    ) and inspection.has_joint_constraint(variable.owner.inputs[0]):
        yield (
            "has imputed entries that lose the constraint tying them to the observed ones. "
            "Leave out the incomplete rows, or merge the missing categories"
        )
    is_composite = not isinstance(inspection.get_core_op(variable), RandomVariable)
    if is_free and is_composite and inspection.has_point_mass(variable, model):
        yield POINT_MASS_MESSAGE
    is_rv = variable in model_rvs
    roots = [*variable.owner.inputs, model.rvs_to_values[variable]] if is_rv else [variable]
    for ancestor in iter_unvisited(roots, visited):
        if isinstance(inspection.get_core_op(ancestor), MinibatchOp):
            yield "uses pm.Minibatch, which makes its density random. Use all the data"
    for component in iter_components(variable, model_rvs) if is_rv else ():
        if is_free and inspection.is_drawn_from(component, IMPROPER_OPS):
            yield IMPROPER_PRIOR_MESSAGE
        for op_types, message in MESSAGES_BY_UNSUPPORTED_OPS.items():
            if inspection.is_drawn_from(component, op_types):
                yield message
