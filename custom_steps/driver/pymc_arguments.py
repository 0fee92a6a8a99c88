"""Validation of the arguments of `pm.sample` that `sample` does not declare."""

import inspect
from collections.abc import Mapping
from typing import Any

import pymc as pm

_DEFAULT_REMEDY = "Use pm.sample(step=cs.MetropolisHastings(), ...), which accepts it."
_REMEDIES = {
    "step": "Choose a kernel with proposal=, or give pm.sample cs.MetropolisHastings as a step.",
    "mp_ctx": "Pass executor=ProcessPoolExecutor(mp_context=...).",
    "init": "Start points are chosen by a search. Pass initvals= to set them.",
    "blas_cores": "Each chain uses one BLAS thread. Set cores= instead.",
    "nuts": "It is a setting of NUTS. Omit it, or pass target_accept= directly.",
    "nuts_sampler": "Omit it, or call pm.sample for NUTS.",
}


def parse_pymc_arguments(arguments: Mapping[str, Any]) -> bool:
    """Raise for unsupported `arguments`; return whether they request the log likelihood."""
    defaults = {k: p.default for k, p in inspect.signature(pm.sample).parameters.items()}
    for name, value in arguments.items():
        if name not in defaults and name not in _REMEDIES:
            raise TypeError(f"sample() got an unexpected keyword argument {name!r}")
        is_default = isinstance(value, str | int | None) and value == defaults.get(name, ...)
        if name != "idata_kwargs" and not is_default:
            raise ValueError(
                f"cs.sample does not support {name}. {_REMEDIES.get(name, _DEFAULT_REMEDY)}"
            )
    options = dict(arguments.get("idata_kwargs") or {})
    log_likelihood = options.pop("log_likelihood", False)
    if not isinstance(log_likelihood, bool):
        raise ValueError(
            "idata_kwargs['log_likelihood'] must be True or False. For a subset of the variables, "
            "call pm.compute_log_likelihood(idata, var_names=...) afterwards."
        )
    if unsupported := [name for name, value in options.items() if value]:
        raise ValueError(
            f"cs.sample does not support {unsupported} in idata_kwargs. {_DEFAULT_REMEDY}"
        )
    return log_likelihood
