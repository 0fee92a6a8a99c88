"""Continuing a result that may have been sliced, reordered or extended since it was sampled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr
from scipy.optimize import linear_sum_assignment

from custom_steps.alignment import SAMPLE_DIMS, align_array, read_variable
from custom_steps.chain import ChainState
from custom_steps.driver.checkpoint import GROUP as STATE_GROUP
from custom_steps.driver.tree import Groups
from custom_steps.driver.variables import Arrays
from custom_steps.errors import warn_at_caller
from custom_steps.runtime.state import State
from custom_steps.storage import UNCONSTRAINED_GROUP, upgrade_format
from custom_steps.target import Target

_SAMPLED_GROUPS = ("posterior", UNCONSTRAINED_GROUP, "sample_stats", "log_likelihood")
_RUN_ATTRIBUTES = ("nan_densities",)
"""Attributes of `sample_stats` that a resumed run determines anew."""


@dataclass(frozen=True)
class PreviousResult:
    """The result that a run continues."""

    tree: xr.DataTree
    groups: Groups
    """Its sampled groups, all restricted to the chains and draws of its posterior."""

    @classmethod
    def from_tree(cls, idata: xr.DataTree) -> PreviousResult:
        """Validate the chain and draw labels of `idata`."""
        for name in (STATE_GROUP, "posterior"):
            if name not in getattr(idata, "children", ()):
                raise ValueError(
                    f"This result has no {name} group: only a result of `sample` can be resumed"
                )
        tree = upgrade_format(idata)
        groups = {
            name: _restore_sample_dims(tree[name].to_dataset())
            for name in _SAMPLED_GROUPS
            if name in tree.children
        }
        labels = {dim: groups["posterior"].indexes[dim] for dim in SAMPLE_DIMS}
        for dim, index in labels.items():
            if index.empty or not index.is_unique or (dim == "draw" and index.dtype.kind != "i"):
                raise ValueError(
                    f"The posterior's {dim} labels must be one or more distinct integers"
                )
        fill_value = {"diverging": False}
        aligned = {k: g.reindex(labels, fill_value=fill_value) for k, g in groups.items()}
        return cls(tree, aligned)

    @property
    def chain_labels(self) -> np.ndarray:
        return self.groups["posterior"]["chain"].to_numpy()

    def get_names(self, target: Target) -> list[str]:
        """Return the posterior's variables that the model defines."""
        names = [str(name) for name in self.groups["posterior"] if name in target.expressions]
        if not names:
            raise ValueError("The posterior has none of the model's variables")
        return names

    def has_log_likelihood(self, target: Target) -> bool:
        """Return whether the result has the log likelihood of any observed variable."""
        group = self.groups.get("log_likelihood", ())
        return any(rv.name in group for rv in target.model.observed_RVs)

    def select_chains(
        self, target: Target, chains: Sequence[ChainState], labels: Sequence[object] | None
    ) -> list[ChainState]:
        """Return the state that continues each chain of the posterior from its last draw.

        A chain is matched to one of the saved `chains` by its last draw or, failing that, by
        `labels`, which files before format version 3 lack.
        """
        selected_labels = self.chain_labels.tolist()
        if len(selected_labels) > len(chains):
            raise ValueError(
                f"The posterior has {len(selected_labels)} chains, but {STATE_GROUP} has "
                f"{len(chains)}. Resume each run before combining them."
            )
        if labels is None:
            is_complete = len(selected_labels) == len(chains)
            labels = sorted(selected_labels) if is_complete else range(len(chains))
        last_draws = self._read_last_draws("posterior", target)
        saved = target.constrain(np.array([c.state.position for c in chains]), list(last_draws))
        same_label = np.array([[a == b for b in labels] for a in selected_labels])
        same_draw = np.ones_like(same_label)
        for name, values in last_draws.items():
            close = np.isclose(values[:, None], saved[name], rtol=1e-9, atol=0)
            same_draw &= close.reshape(*same_label.shape, -1).all(axis=-1)
        # Equal discrete values may be a coincidence, so they do not override the label.
        is_conclusive = any(values.dtype.kind == "f" for values in last_draws.values())
        identified = same_draw & is_conclusive
        selected = []
        for row, column in zip(*linear_sum_assignment(-2 * identified - same_label), strict=True):
            chain = chains[column]
            has_all_variables = len(last_draws) == len(target.variables)
            if has_all_variables and not same_draw[row, column]:
                chain = self._move_to_last_draw(target, chain, last_draws, row)
            elif not (has_all_variables or identified[row, column] or same_label[row, column]):
                raise ValueError(
                    f"Chain {selected_labels[row]!r} matches no chain of {STATE_GROUP}, by its "
                    "label or its last draw. Resume the result before relabelling its chains."
                )
            selected.append(chain)
        return selected

    def read_positions(self, target: Target, max_count: int) -> np.ndarray:
        """Return about `max_count` of the draws at most, or none if a variable is not stored."""
        posterior = self.groups["posterior"]
        if not all(variable.name in posterior for variable in target.variables):
            return np.empty((0, target.size))
        stride = 1 + posterior.sizes["chain"] * posterior.sizes["draw"] // max_count
        posterior = posterior.isel(draw=slice(None, None, stride))
        positions = target.unconstrain(
            {
                v.name: np.concatenate(read_variable(posterior[v.name], target.model, v.name))
                for v in target.variables
            }
        )
        return positions[np.isfinite(positions).all(axis=1)]

    def _read_last_draws(self, group_name: str, target: Target) -> Arrays:
        group = self.groups.get(group_name, xr.Dataset())
        return {
            v.name: read_variable(group[v.name].isel(draw=-1), target.model, v.name)
            for v in target.variables
            if v.name in group
        }

    def _move_to_last_draw(
        self, target: Target, chain: ChainState, last_draws: Arrays, row: int
    ) -> ChainState:
        """Keep the tuning and the step count of `chain`, so that no random number is reused."""
        (position,) = target.unconstrain({k: v[row : row + 1] for k, v in last_draws.items()})
        unconstrained = self._read_last_draws(UNCONSTRAINED_GROUP, target)
        for variable in target.variables:
            if variable.name in unconstrained:
                exact = unconstrained[variable.name][row].ravel()
                np.copyto(position[variable.columns], exact, where=np.isfinite(exact))
        (log_density,) = target.log_density(position[None])
        if not np.isfinite(log_density):
            raise ValueError(
                f"The last draw of chain {self.chain_labels[row]} has log density {log_density}"
            )
        return replace(chain, state=State.from_position(position, log_density), memories=[])

    def check_extensible(self, example: Groups, statistics: Sequence[str]) -> None:
        """Raise if the shapes differ from `example`'s, and warn of what cannot be extended."""
        dropped = []
        for name, group in self.groups.items():
            for key, array in group.items():
                if key in example.get(name, ()):
                    _align_with(array, example[name][key])
                elif "draw" in array.dims and key not in statistics:
                    dropped.append(f"{name}[{key!r}]")
        if dropped:
            warn_at_caller(
                f"The resumed result omits {', '.join(dropped)}, which the model cannot compute "
                "for the new draws. The result that was passed is unchanged.",
                UserWarning,
            )
        stale = [
            name
            for name, node in self.tree.children.items()
            if name not in self.groups and "draw" in node.dims and "prior" not in name
        ]
        if stale:
            warn_at_caller(
                f"The groups {stale} are kept as they are, and cover only the previous draws.",
                UserWarning,
            )

    def extend(self, groups: Groups) -> xr.DataTree:
        """Return a copy of the result with the draws of `groups` appended."""
        tree = self.tree.copy()
        first_label = int(self.groups["posterior"]["draw"].max()) + 1
        for name, group in groups.items():
            if name in _SAMPLED_GROUPS:
                group = group.assign_coords(draw=group["draw"] + first_label)
                if name in self.groups:
                    group = _concatenate(self.groups[name].sel(chain=group["chain"]), group)
            elif name != STATE_GROUP and name in tree.children:
                continue  # The data are unchanged, and the user may have added to them.
            if name in tree.children:
                tree[name].dataset = group
            else:
                tree[name] = xr.DataTree(group)
        return tree


def _restore_sample_dims(group: xr.Dataset) -> xr.Dataset:
    """Undo the selection of a single chain or draw by a scalar, which drops the dimension."""
    for dim in SAMPLE_DIMS:
        if dim not in group.dims:
            group = group.expand_dims(dim)
        if dim not in group.indexes:
            group = group.assign_coords({dim: np.arange(group.sizes[dim])})
    return group


def _align_with(array: xr.DataArray, template: xr.DataArray) -> np.ndarray:
    values = align_array(array, template.dims[2:], template.indexes)
    if values.shape[2:] != template.shape[2:]:
        raise ValueError(
            f"{array.name} has shape {values.shape[2:]} in the result and {template.shape[2:]} in "
            "the model. Only chains and draws may be selected before resuming."
        )
    return values


def _concatenate(previous: xr.Dataset, group: xr.Dataset) -> xr.Dataset:
    """Append `group` to `previous` along the draws, for the variables that both have."""
    if "diverging" in group and "diverging" not in previous and group["diverging"].any():
        # Format version 1 has no such statistic.
        shape = [previous.sizes[dim] for dim in SAMPLE_DIMS]
        previous = previous.assign(diverging=(SAMPLE_DIMS, np.zeros(shape, bool)))
    variables: Mapping[object, object] = {
        name: (
            array.dims,
            np.concatenate([_align_with(previous[name], array), array.to_numpy()], axis=1),
            previous[name].attrs,
        )
        for name, array in group.items()
        if name in previous
    }
    coords = {**group.coords, "draw": np.append(previous["draw"], group["draw"])}
    attrs = {k: v for k, v in previous.attrs.items() if k not in _RUN_ATTRIBUTES} | group.attrs
    for name in ("sampling_time", "evaluations", "replayed_evaluations"):
        if name in group.attrs:
            attrs[name] += previous.attrs.get(name, 0)
    result = xr.Dataset(variables, coords, attrs)
    # Variables and coordinates that the user added and that do not vary by draw.
    static = previous.drop_dims("draw")
    added = set(static.variables) - set(result.variables)
    return result.merge(static, join="left", compat="override") if added else result
