"""The `sampler_state` group of a result, from which its chains can be resumed.

It has one variable, `numbers`, and one JSON attribute, `layout`. The layout holds the settings and
each chain's label and counters, and refers to each array by its offset and shape in `numbers`.
Kernel parameters are nested lists, identified by position rather than by a name in the code. Chains
are tuned again if their kernels have changed, or if the file has format version 1.
"""

import json
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import xarray as xr

from custom_steps.chain import ChainState
from custom_steps.driver.run import Run
from custom_steps.exploration.verdict import ModeCheck
from custom_steps.planning.plan import RouteDecision, SamplerPlan
from custom_steps.planning.planner import SURROGATE_ROUTE
from custom_steps.runtime.state import State
from custom_steps.sampler import Sampler
from custom_steps.search.searcher import ModeSearcher
from custom_steps.storage import FORMAT_VERSION, VERSION_ATTRIBUTE, check_format
from custom_steps.warmup import Warmup, WarmupOptions, warm_up

GROUP = "sampler_state"
_REVISION = 3
"""Increment this whenever any kernel's parameters change their order or meaning."""

type ChainSelector = Callable[[list[ChainState], list[Any] | None], list[ChainState]]
"""Maps the saved chains and their labels (None before format version 3) to those to resume."""


def serialize_state(run: Run) -> xr.Dataset:
    """Store the tuned chains of `run` as numbers and JSON, with nothing pickled."""
    sampler = run.job.sampler
    arrays: list[np.ndarray] = []
    references: dict[int, dict[str, Any]] = {}
    end = 0

    def encode_value(value: Any) -> Any:
        nonlocal end
        if is_dataclass(value):
            return [getattr(value, field.name) for field in fields(value)]
        if id(value) not in references:  # Chains may share their parameters.
            arrays.append(value)
            references[id(value)] = {"offset": end, "shape": value.shape}
            end += value.size
        return references[id(value)]

    layout = {
        "proposal": sampler.description,
        "plan": run.plan.decisions,
        "kernels": _get_kernel_signature(sampler),
        "settings": {"thin": run.thin, "steps_per_ess": run.steps_per_ess},
        "labels": run.chain_labels.tolist(),
        "chains": [
            {
                "seed": chain.seed.tolist(),
                "rng": chain.rng.bit_generator.state,
                "tune": chain.tune,
                "steps": chain.steps,
                "position": chain.state.position,
                "log_density": float(chain.state.log_density[0]),
                "memories": chain.memories,
                "parameters": chain.parameters,
            }
            for chain in run.chains
        ],
    }
    attrs = {VERSION_ATTRIBUTE: FORMAT_VERSION, "layout": json.dumps(layout, default=encode_value)}
    numbers = np.concatenate(arrays, axis=None, dtype=float)
    return xr.Dataset({"numbers": ("number", numbers)}, attrs=attrs)


def _get_kernel_signature(sampler: Sampler) -> list[Any]:
    leaves = (kernel for kernel in sampler.kernel.iter_tree() if not kernel.children)
    return [_REVISION, *([kernel.name, kernel.random_input_width] for kernel in leaves)]


def has_surrogate(layout: dict[str, Any]) -> bool:
    """Return whether the chains of `layout` propose from a surrogate of the whole model."""
    return any(row[:2] == [SURROGATE_ROUTE, "chosen"] for row in layout.get("plan", []))


def has_same_kernels(sampler: Sampler, layout: dict[str, Any]) -> bool:
    """Return whether the parameters in `layout` are those of the kernels of `sampler`."""
    return bool(layout.get("kernels") == _get_kernel_signature(sampler))


def decode_layout(idata: xr.DataTree) -> dict[str, Any]:
    """Return the layout of `idata` with its arrays."""
    check_format(idata[GROUP])  # type: ignore[arg-type]
    numbers = np.asarray(idata[GROUP]["numbers"])

    def decode_array(entry: dict[str, Any]) -> Any:
        if entry.keys() != {"offset", "shape"}:
            return entry
        size = int(np.prod(entry["shape"]))
        return numbers[entry["offset"] : entry["offset"] + size].reshape(entry["shape"]).copy()

    return dict(json.loads(idata[GROUP].attrs["layout"], object_hook=decode_array))


def read_layout(sampler: Sampler, idata: xr.DataTree) -> dict[str, Any]:
    """Return the layout with its arrays. Raise unless it is of this model, data and proposal."""
    layout = decode_layout(idata)
    if layout["proposal"] != sampler.description:
        raise ValueError(
            f"The result was sampled with [{layout['proposal']}], not [{sampler.description}]. "
            "Pass the same model and proposal."
        )
    for saved in layout["chains"]:
        position, target = saved["position"], sampler.target
        actual = target.log_density(position[None])[0] if len(position) == target.size else np.nan
        if not np.isclose(actual, saved["log_density"], rtol=1e-10):
            raise ValueError("The result was sampled with another model, or with other data")
    return layout


def restore_chains(sampler: Sampler, layout: dict[str, Any], select: ChainSelector) -> Warmup:
    """Restore the chains of `layout` that `select` returns."""
    chains = [_restore_chain(saved) for saved in layout["chains"]]
    if not has_same_kernels(sampler, layout):
        chains = select(chains, layout.get("labels"))
        rngs = [np.random.default_rng([*chain.seed.tolist(), chain.steps]) for chain in chains]
        positions = np.array([chain.state.position for chain in chains])
        return warm_up(
            sampler, rngs, positions, np.ones(len(chains), bool), ModeSearcher(), WarmupOptions()
        )
    for chain, saved in zip(chains, layout["chains"], strict=True):
        chain.parameters = sampler.kernel.restore(saved["parameters"])
        chain.memories = saved["memories"]
    mode_check = ModeCheck(sampler.target, ModeSearcher(), is_made=False)
    decisions = (
        RouteDecision(route, status, tuple(names), reason)
        for route, status, names, reason in layout["plan"]
    )
    return Warmup(select(chains, layout.get("labels")), SamplerPlan(tuple(decisions)), mode_check)


def _restore_chain(saved: dict[str, Any]) -> ChainState:
    rng = np.random.Generator(np.random.PCG64())
    rng.bit_generator.state = saved["rng"]
    state = State.from_position(saved["position"], saved["log_density"])
    return ChainState(np.array(saved["seed"]), state, None, rng, saved["tune"], saved["steps"])
