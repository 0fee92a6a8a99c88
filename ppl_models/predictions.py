"""Predictions for new rows."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ppl_models import layout
from ppl_models.design import DataWarning, Design, select_complete_rows
from ppl_models.encoding import encode_new
from ppl_models.families import LOGISTIC
from ppl_models.linear_predictor import (
    get_auxiliary_draws,
    get_group_effects,
    iterate_linear_predictor,
    thin_posterior,
)
from ppl_models.notation import merge_uses, translate_formula_errors

# More would slow a long table down, and hardly move the ends of its intervals.
MAX_DRAWS = 10_000
INTERVAL = (0.025, 0.975)


@dataclass(frozen=True, eq=False)
class NewRows:
    """A new table, checked and encoded, which needs no draws yet."""

    design: Design
    index: pd.Index
    complete: np.ndarray
    data: dict[str, np.ndarray]

    @classmethod
    def from_frame(cls, design: Design, frame: pd.DataFrame) -> NewRows:
        """Encode the table as the fitted one was."""
        frame, uses = pd.DataFrame(frame), merge_uses(design.notation.iterate_uses(outcome=False))
        rows = select_complete_rows(frame, uses)
        if not len(rows):
            raise ValueError(f"No new row has a value in each of {sorted(uses)}.")
        complete = frame[list(uses)].notna().all(axis=1).to_numpy()
        if not complete.all():
            warnings.warn(
                f"{np.sum(~complete):,} of {len(frame):,} new rows have a missing value, and so no "
                f"prediction. The first is row {frame.index[complete.argmin()]}.",
                DataWarning,
                stacklevel=3,
            )
        for name, use in uses.items():
            then, now = (pd.api.types.is_numeric_dtype(t[name]) for t in (design.frame, rows))
            if then and not now and not use.only_labels:
                raise ValueError(f"Column {name!r} held numbers in the fitted table, but not here.")
            if now and not then:
                rows[name] = rows[name].astype(object).astype("category")
        for term in design.groups:
            if pair := term.find_similar_level(rows):
                warnings.warn(
                    f"{term.grouping} {pair[0]!r} is predicted as a new group, not as the fitted "
                    f"{pair[1]!r}: ids are compared as text, with their leading zeros.",
                    DataWarning,
                    stacklevel=3,
                )
        with translate_formula_errors(design.formula):
            data = layout.build_row_data(
                design,
                lambda matrix: encode_new(matrix, design.frame, rows),
                lambda term: term.get_group_index(rows),
            )
        return cls(design, frame.index, complete, data)

    def predict(self, idata: xr.DataTree, random_seed: Any = None) -> pd.DataFrame:
        """Return the table that `predict` describes."""
        posterior = thin_posterior(idata, MAX_DRAWS)
        self._check_posterior(posterior)
        if "constant_data" in idata.children and layout.get_family(idata) != self.design.family:
            raise ValueError(f"The draws are not those of the {self.design.family.name} family.")
        family, rng = self.design.family, np.random.default_rng(random_seed)
        columns = ["probability", "lower", "upper"]
        if family != LOGISTIC:
            columns = ["mean", "lower", "upper", "predictive_lower", "predictive_upper"]
        summaries = np.empty((self.complete.sum(), len(columns)))
        for rows, eta in iterate_linear_predictor(posterior, self.data, rng):
            mean = family.compute_mean(eta)
            summaries[rows, 0] = mean.mean(axis=1)
            summaries[rows, 1:3] = np.quantile(mean, INTERVAL, axis=1).T
            if family != LOGISTIC:
                outcomes = family.simulate(rng, eta, get_auxiliary_draws(posterior, family))
                summaries[rows, 3:] = np.quantile(outcomes, INTERVAL, 1, method="inverted_cdf").T
        table = np.full((len(self.index), len(columns)), np.nan)
        table[self.complete] = summaries
        return pd.DataFrame(table, self.index, columns)

    def count_new_group_rows(self) -> dict[str, int]:
        """Count, for each grouping, the rows whose group was not fitted."""
        names = [term.grouping for term in self.design.groups]
        return {
            n: int(np.sum(self.data[layout.get_index_name(layout.get_levels_name(n))] < 0))
            for n in names
        }

    def _check_posterior(self, posterior: xr.Dataset) -> None:
        terms = self.design.groups
        labels = {"coefficient": self.design.names} if self.design.names else {}
        labels |= {layout.get_levels_name(t.grouping): list(map(":".join, t.levels)) for t in terms}
        effects = [name for term in terms for name in term.names]
        auxiliary = filter(None, [self.design.family.auxiliary])
        if not (
            all(name in posterior for name in [*effects, *labels, *auxiliary])
            and ("beta" in posterior) == bool(self.design.names)
            and get_group_effects(posterior) == effects
            and all(list(posterior[dim].values) == names for dim, names in labels.items())
        ):
            raise ValueError(
                f"The draws are not those of {self.design.formula!r} on this table, or some of "
                "its variables were left out."
            )
