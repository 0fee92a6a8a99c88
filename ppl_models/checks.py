"""Checks on the numbers that users hand to a model."""

import numpy as np
from numpy.typing import ArrayLike


def check_finite(name: str, values: ArrayLike) -> np.ndarray:
    """Return the values as floats, refusing text, NaN and infinities."""
    try:
        array = np.asarray(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold only numbers: {error}") from None
    require(np.isfinite(array), array, f"{name} must be finite, with no NaN or missing value")
    return array


def check_positive(name: str, values: ArrayLike) -> np.ndarray:
    """Return the values as floats, refusing any that is not above 0."""
    array = check_finite(name, values)
    require(array > 0, array, f"{name} must be positive")
    return array


def check_beta_shapes(alpha: float, beta: float) -> None:
    """Refuse parameters that no Beta distribution has."""
    if check_positive("alpha", alpha).ndim or check_positive("beta", beta).ndim:
        raise ValueError("alpha and beta must each be one number")


def check_count(name: str, value: ArrayLike) -> int:
    """Return one whole number that is not negative."""
    array = check_counts(name, value)
    if array.ndim:
        raise ValueError(f"{name} must be one count; pass a 0/1 sequence as outcomes=")
    return int(array)


def check_counts(name: str, values: ArrayLike) -> np.ndarray:
    """Return whole numbers that are not negative."""
    array = check_finite(name, values)
    require(array >= 0, array, f"{name} must not be negative")
    require(array % 1 == 0, array, f"{name} must be a whole number, not a fraction")
    require(array <= 2**53, array, f"{name} must be at most 2**53, to be held exactly")
    return array.astype(np.int64)


def check_binary(name: str, values: ArrayLike) -> np.ndarray:
    """Return a vector of outcomes as integers, refusing anything but 0 and 1."""
    array = check_finite(name, values)
    if array.ndim != 1:
        raise ValueError(f"{name} must be a sequence of 0 and 1, but has shape {array.shape}")
    require((array == 0) | (array == 1), array, f"{name} must hold only 0 and 1")
    return array.astype(np.int64)


def broadcast_to_columns(name: str, values: ArrayLike, columns: int) -> np.ndarray:
    """Return one finite number for each column, from one number or from as many as columns."""
    array = check_finite(name, values)
    if array.shape not in [(), (columns,)]:
        raise ValueError(
            f"{name} must be one number or one for each of the {columns} columns, "
            f"but has shape {array.shape}"
        )
    return np.full(columns, array)


def require(holds: np.ndarray, array: np.ndarray, rule: str) -> None:
    """Name the first value that breaks a rule."""
    if not holds.all():
        index = np.unravel_index(holds.argmin(), holds.shape)
        location = f" at index {', '.join(map(str, index))}" if index else ""
        raise ValueError(f"{rule}: found {array[index]:.15g}{location}")
