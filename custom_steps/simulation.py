"""A model's simulators during one call: their evaluator, and whether they get a surrogate."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import numpy as np
import pymc as pm
from pymc.distributions.custom import CustomDistRV
from pytensor.compile import SharedVariable
from pytensor.graph import Constant, ancestors
from pytensor.graph.traversal import toposort

from custom_steps.adaptation.base import UnsuitedError
from custom_steps.deadline import Deadline
from custom_steps.errors import DensityWarning, check_counts, warn_at_caller
from custom_steps.planning.plan import RouteDecision, SamplerPlan
from custom_steps.planning.planner import SURROGATE_ROUTE, Auto
from custom_steps.proposals.surrogate import Surrogate
from custom_steps.surrogates.call_log import CallLog
from custom_steps.surrogates.evaluator import Evaluator
from custom_steps.surrogates.split_density import SimulatorGraph, find_simulator_nodes
from custom_steps.surrogates.tasks import Call
from custom_steps.target import Target
from custom_steps.target.block import Block
from custom_steps.target.graphs import Graph, get_data
from custom_steps.target.interception import is_python_call
from custom_steps.target.plain_form import get_plain_model


@dataclass(frozen=True)
class SimulationOptions:
    """When the default uses a surrogate."""

    min_seconds: float = 5e-4
    """For faster calls, training would take longer than the calls that it saves."""
    max_size: int = 60


class Simulation:
    """The decision on a surrogate, and the `evaluator`, which is None if calls are not recorded.

    Attributes
    ----------
    proposal
        The proposal to use without a surrogate.
    rejection
        Why a costly simulator has no surrogate.
    """

    def __init__(self, proposal: Any, options: SimulationOptions = SimulationOptions()) -> None:
        self.evaluator: Evaluator | None = None
        self.rejection: str | None = None
        self.uses_surrogate, self._options, self._stack = False, options, ExitStack()
        self._is_requested = isinstance(proposal, Surrogate) or proposal == Auto(SURROGATE_ROUTE)
        self.proposal = None if self._is_requested else proposal
        auto = Auto() if self.proposal is None else self.proposal
        self.is_allowed = isinstance(auto, Auto) and not auto.require
        self.is_allowed = self.is_allowed and SURROGATE_ROUTE not in auto.exclude
        blocks = proposal.values() if isinstance(proposal, Mapping) else ()
        self._must_record = any(isinstance(block, Surrogate) for block in blocks)

    @classmethod
    @contextmanager
    def open(
        cls,
        model: pm.Model | None,
        proposal: Any,
        checkpoint: str | os.PathLike[str] | None = None,
        max_evaluations: int | None = None,
    ) -> Iterator[Simulation]:
        """Record the calls of the model's Python Ops, until `assess` finds that to be needless."""
        check_counts(1, max_evaluations=max_evaluations)
        self = cls(proposal)
        graphs = _get_density_graphs(get_plain_model(pm.modelcontext(model)))
        nodes = list(filter(is_python_call, toposort(graphs)))
        is_limited = checkpoint is not None or max_evaluations is not None
        if is_limited and not nodes:
            raise ValueError(
                "checkpoint and max_evaluations apply to the calls of a Python Op, such as one "
                "from pytensor.wrap_py, and the model's density has none outside a scan"
            )
        self._must_record |= is_limited
        with self._stack as stack:
            if nodes and (self.is_allowed or self._must_record):
                self.evaluator = evaluator = Evaluator(nodes)
                evaluator.limit = max_evaluations or np.inf
                stack.enter_context(evaluator.activate())
                if checkpoint is not None:
                    log = CallLog(checkpoint)
                    stack.callback(log.close)
                    _check_log(log, evaluator, graphs)
                    evaluator.log = log
            yield self

    def get_seed(self, random_seed: Any) -> Any:
        """Return `random_seed` or, in place of None, the checkpoint's own seed."""
        if random_seed is None and self.evaluator and self.evaluator.log:
            return self.evaluator.log.set_default("seed", np.random.SeedSequence().entropy)
        return random_seed

    @property
    def is_costly(self) -> bool:
        """Whether every timed call took long enough to justify a surrogate or another process."""
        return bool(self.evaluator and self.evaluator.seconds >= self._options.min_seconds)

    def assess(self, target: Target, point: np.ndarray, decision: bool | None = None) -> None:
        """Repeat the calls at `point` to time them and compare their outputs, and then decide.

        A resumed run passes its earlier `decision` on a surrogate.
        """
        evaluator = self.evaluator
        if self._is_requested:
            Surrogate().create_kernel(Block(target, target.variables))
        if evaluator is None:
            return
        is_recorded = all(evaluator.get_index(n) is not None for n in find_simulator_nodes(target))
        if not is_recorded and (self._must_record or self._is_requested):
            raise ValueError("Create the Python Op once, outside the logp function that calls it")
        target.evaluate_or_neg_inf(point[None])
        is_required = self._is_requested or self._must_record or bool(decision)
        # The shortest of three times is robust to compilation on first use, and to other processes.
        node = evaluator.find_inconsistency() if not evaluator.replayed_count else None
        if node is None and self.is_costly and not is_required:
            node = evaluator.find_inconsistency()
        if node is not None:
            message = f"{node.op} gave two different outputs for the same inputs"
            if evaluator.log:
                raise ValueError(f"{message}, so no checkpoint can replay it. Fix its random seed.")
            warn_at_caller(
                f"{message}, so it gets no surrogate. The draws are exact only if it yields an "
                "unbiased estimate of the likelihood. Otherwise, fix its random seed.",
                DensityWarning,
            )
            self.rejection = message
        elif self.is_allowed and is_recorded and (self.is_costly or is_required):
            self.rejection = self._find_obstacle(target)
            self.uses_surrogate = self.rejection is None
        self.uses_surrogate = self.uses_surrogate if decision is None else decision
        if not (is_required or (self.is_costly and is_recorded and node is None)):
            self.release()

    def _find_obstacle(self, target: Target) -> str | None:
        if target.discrete.any():
            return "the model has discrete variables"
        if target.size > self._options.max_size and not self._is_requested:
            return f"{target.size} coordinates exceed {self._options.max_size}"
        try:
            SimulatorGraph.from_target(target)
        except UnsuitedError as error:
            return str(error)
        return None

    def release(self) -> None:
        """Stop recording calls, unless a checkpoint or a budget requires it."""
        if not self._must_record:
            self._stack.close()
            self.evaluator = None

    @contextmanager
    def reject_if_unsuited(self) -> Iterator[None]:
        """Turn an `UnsuitedError` within this context into the `rejection` of the surrogate."""
        try:
            yield
        except UnsuitedError as error:
            self.uses_surrogate, self.rejection = False, str(error)
            if not self.is_costly:
                self.release()

    def limit_deadline(self, deadline: Deadline, fraction: float) -> Deadline:
        """Return a `deadline` that also expires after `fraction` of the remaining calls."""
        return self.evaluator.limit_deadline(deadline, fraction) if self.evaluator else deadline

    def revise_plan(self, plan: SamplerPlan, target: Target) -> SamplerPlan:
        """Return `plan`, which is that of `proposal`, preceded by the decision on a surrogate."""
        names = tuple(variable.name for variable in target.variables)
        if self.uses_surrogate:
            plan = plan.revise(
                {d: ("fallback", d.reason) for d in plan.decisions if d.status == "chosen"}
            )
            decision = RouteDecision(SURROGATE_ROUTE, "chosen", names, "a Python Op is costly")
        elif self.rejection:
            decision = RouteDecision(SURROGATE_ROUTE, "rejected", names, self.rejection)
        else:
            return plan
        return SamplerPlan((decision, *plan.decisions))


def _get_density_graphs(model: pm.Model) -> list[Graph]:
    """Return graphs that hold every Op and all the data of the density."""
    custom = [rv for rv in model.basic_RVs if isinstance(rv.owner.op, CustomDistRV)]
    observations = [model.rvs_to_values[rv] for rv in model.observed_RVs]
    terms = model.logp(custom, sum=False) if custom else []
    return [*model.basic_RVs, *observations, *model.potentials, *terms]


def _check_log(log: CallLog, evaluator: Evaluator, graphs: Sequence[Graph]) -> None:
    """Raise unless `log` is new, or is of these `graphs` and of Ops that give the same outputs."""
    digest = sha256(repr([type(node.op).__name__ for node in toposort(graphs)]).encode())
    for leaf in ancestors(graphs):
        is_data = isinstance(leaf, Constant | SharedVariable)
        if is_data and isinstance(data := get_data(leaf), np.ndarray | np.generic):
            digest.update(repr(data.shape).encode() + data.tobytes())
        elif leaf.owner:
            digest.update(type(getattr(leaf.owner.op, "scalar_op", None)).__name__.encode())
    remedy = "Pass another path, or delete the file."
    if log.set_default("fingerprint", digest.hexdigest()) != digest.hexdigest():
        raise ValueError(f"checkpoint={log.path!r} is of another model or other data. {remedy}")
    for index, node in enumerate(evaluator.nodes):
        if (call := log.read_last_call(index)) and not evaluator.reproduces(
            Call(index, call[0]), call[1]
        ):
            raise ValueError(
                f"checkpoint={log.path!r} is of another model or other data: {node.op} no longer "
                f"gives the recorded outputs. {remedy}"
            )
