"""The samplers' warnings, and the checks that their arguments share."""

import warnings
from numbers import Integral, Real
from pathlib import Path


class ConvergenceWarning(UserWarning):
    """The draws may not represent the posterior."""


class DensityWarning(UserWarning):
    """The model's log density was NaN at some candidates."""


class InterruptWarning(UserWarning):
    """Sampling was interrupted, and the result holds fewer draws than were requested."""


def warn_at_caller(message: str, category: type[Warning]) -> None:
    """Issue a warning that is attributed to the first stack frame outside this package."""
    warnings.warn(message, category, skip_file_prefixes=(str(Path(__file__).parent),))


def check_counts(minimum: int, **counts: object) -> None:
    """Raise unless each named argument is None or an integer of at least `minimum`."""
    for name, count in counts.items():
        is_integer = isinstance(count, Integral) and not isinstance(count, bool)
        if count is not None and not (is_integer and int(count) >= minimum):  # type: ignore[call-overload]
            raise ValueError(f"{name} must be an integer of at least {minimum}, not {count!r}")


def check_target_accept(target_accept: object) -> None:
    """Raise a ValueError unless `target_accept` is None or a number between 0 and 1."""
    if target_accept is not None and not (
        isinstance(target_accept, Real) and 0 < float(target_accept) < 1
    ):
        raise ValueError(f"target_accept must be between 0 and 1, not {target_accept!r}")
