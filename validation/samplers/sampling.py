"""Call a user's sampling function."""

from annotationlib import Format
from collections.abc import Callable
from inspect import signature
from typing import Any

import pymc as pm

SamplingFunction = Callable[..., Any]
"""Takes a model and a seed, and returns an ArviZ result."""


def call_sampler(sample: SamplingFunction, model: pm.Model, seed: int) -> Any:
    """Sample in the model's context, by keyword if the function has PyMC's names for the two."""
    # An annotation may name what is imported only for a type checker.
    names = signature(sample, annotation_format=Format.FORWARDREF).parameters.keys()
    with model:
        if {"model", "random_seed"} <= names:
            return sample(model=model, random_seed=seed)
        return sample(model, seed)
