"""The estimators, one to a file. The file ``some_name.py`` is ``method="some-name"``.

Each defines ``estimate(posterior: Posterior) -> Estimate``: the log integral of the posterior's
unnormalised density. The caller validates the draws and normalises the prior.
"""

import pkgutil
from collections.abc import Callable
from importlib import import_module

from ..averages import Estimate
from ..posterior import Posterior

METHODS = tuple(module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__))


def get_estimator(method: str) -> Callable[[Posterior], Estimate]:
    """Return the `estimate` function of the estimator named `method`."""
    if method not in METHODS:
        raise ValueError(f"Unknown method {method!r}: choose from {', '.join(METHODS)}.")
    return import_module(f"{__name__}.{method.replace('-', '_')}").estimate
