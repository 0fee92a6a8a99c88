"""What a run on new data takes from an earlier result: its route, tuning and last positions."""

import logging
from dataclasses import dataclass, field

import numpy as np
import xarray as xr

from custom_steps.adaptation.joint import CompositeParameters
from custom_steps.driver import checkpoint
from custom_steps.sampler import Sampler
from custom_steps.starts import Starts


@dataclass(frozen=True)
class WarmStart:
    """The reusable state of an earlier run. The default has none, as for a first run."""

    positions: list[np.ndarray] = field(default_factory=list)
    parameters: CompositeParameters | None = None
    """None if the new data, or a new release, lead to other kernels."""
    steps_per_ess: float | None = None

    @classmethod
    def from_result(cls, idata: xr.DataTree | None, sampler: Sampler) -> WarmStart:
        """Read `idata`. Raise unless it has the variables and the proposal of `sampler`."""
        if idata is None:
            return cls()
        if not isinstance(idata, xr.DataTree):
            raise TypeError(
                f"warm_start must be a result of `sample` or `load`, not {type(idata).__name__}"
            )
        if checkpoint.GROUP not in idata.children:
            raise ValueError(
                f"warm_start has no {checkpoint.GROUP} group: only a result of `sample` has one"
            )
        layout = checkpoint.decode_layout(idata)
        positions = [chain["position"] for chain in layout["chains"]]
        if layout["proposal"] != sampler.description and not checkpoint.has_surrogate(layout):
            raise ValueError(
                f"warm_start is of another model or proposal: it has [{layout['proposal']}], and "
                f"this run has [{sampler.description}]"
            )
        if len(positions[0]) != sampler.target.size:
            raise ValueError(
                f"warm_start is of another model: its free variables have {len(positions[0])} "
                f"coordinates, and this model's have {sampler.target.size}"
            )
        if not checkpoint.has_same_kernels(sampler, layout):
            logging.getLogger("pymc.hastings").info(
                "warm_start has other kernels than this run, so only its positions are reused."
            )
            return cls(positions)
        parameters = sampler.kernel.restore(layout["chains"][0]["parameters"])
        return cls(positions, parameters, layout["settings"].get("steps_per_ess"))

    @property
    def rejections(self) -> dict[int, str]:
        """The reason to skip each candidate that precedes the earlier run's, by index."""
        selected = np.flatnonzero(self.parameters.weights)[0] if self.parameters else 0
        return dict.fromkeys(range(selected), "the run in warm_start rejected it")

    def replace_starts(self, sampler: Sampler, starts: Starts) -> Starts:
        """Start the unpinned chains at the earlier positions that still have positive density."""
        points = starts.points.copy()
        for chain in np.flatnonzero(~starts.pinned) if self.positions else ():
            position = self.positions[chain % len(self.positions)]
            if sampler.target.evaluate_or_neg_inf(position[None])[0] > -np.inf:
                points[chain] = position
        return Starts(points, starts.pinned)
