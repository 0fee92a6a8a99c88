"""The names under which a formula's model, and so its result, holds variables and data."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ppl_models.design import Design
from ppl_models.encoding import Matrix
from ppl_models.families import FAMILIES, LOGISTIC, Family
from ppl_models.group_terms import GroupTerm

# Each is a variable and its dimension.
SD = ("group_sd", "group_effect")
CORRELATION = ("group_correlation", "group_effect_pair")
# Data whose one label is the name of the family. A result without them is logistic.
FAMILY = ("family_indicator", "family")


def get_family(idata: Any) -> Family:
    """Return the family that a regression's result records."""
    (name, dim), data = FAMILY, idata.children.get("constant_data", ())
    return FAMILIES[str(data[name][dim].item())] if name in data else LOGISTIC


def get_levels_name(grouping: str) -> str:
    """Name the dimension of a grouping's effects."""
    return f"{grouping}_level"


def get_index_name(levels: str) -> str:
    """Name the data that give each row's index along that dimension."""
    return f"{levels}_index"


def get_slope_name(effect: str) -> str:
    """Name the data that multiply an effect. An intercept has none."""
    return f"{effect}_predictor"


def get_pair_name(first: str, second: str) -> str:
    """Label the correlation of two effects."""
    return f"{first}, {second}"


def build_row_data(
    design: Design,
    values: Callable[[Matrix], np.ndarray],
    groups: Callable[[GroupTerm], np.ndarray],
) -> dict[str, np.ndarray]:
    """Return the linear predictor's data, from each matrix's values and each term's index."""
    data = {"X": values(design.predictors)} if design.names else {}
    if design.offsets:
        data["offset"] = values(design.offsets).sum(axis=1)
    for term in design.groups:
        data[get_index_name(get_levels_name(term.grouping))] = groups(term)
        columns = zip(term.names, term.effects.names, values(term.effects).T, strict=True)
        data |= {
            get_slope_name(name): column.copy()
            for name, own, column in columns
            if own != "Intercept"
        }
    return data
