"""The user's own proposal, as a pair of functions."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numba
import numpy as np
from numba.core.errors import NumbaError

from custom_steps.internals import GENERATOR, VECTOR, get_function_address, is_jitted
from custom_steps.internals.routines import Routine
from custom_steps.kernels.general import SYMMETRIC, General
from custom_steps.kernels.kernel import Kernel
from custom_steps.proposals.proposal import Proposal
from custom_steps.spaces.constrained import Constrained, Units, check_units, create_space
from custom_steps.target.block import Block
from custom_steps.target.caching import OwnerCache

_JITTED_KERNELS: OwnerCache[UserKernel] = OwnerCache()


@dataclass(frozen=True, repr=False)
class Proposer(Proposal):
    """Propose with your own functions. Those compiled with ``numba.njit`` run at full speed.

    Parameters
    ----------
    propose
        ``propose(x, rng)`` returns a candidate, drawn with the NumPy generator `rng`. `x` is a
        flat array of the variables, in their order.
    log_trans_prob
        ``log_trans_prob(x, y)`` is log q(y | x), the log density of proposing `y` from `x`, up to
        a constant. If it returns one term for each element, they are summed.
    symmetric
        Declares that q(y | x) = q(x | y), in place of `log_trans_prob`.
    space
        Whether the functions work on the "constrained" scale, or "unconstrained".
    """

    propose: Callable[[np.ndarray, np.random.Generator], Any]
    log_trans_prob: Callable[[np.ndarray, np.ndarray], Any] | None = None
    _: KW_ONLY
    symmetric: bool = False
    space: Units = "constrained"

    def __post_init__(self) -> None:
        check_units(self.space)
        if self.symmetric == (self.log_trans_prob is not None):
            raise ValueError(
                "Proposer needs either log_trans_prob or, if q(y | x) = q(x | y), symmetric=True, "
                "but not both"
            )
        for function in filter(
            lambda function: function is not None, (self.propose, self.log_trans_prob)
        ):
            if not callable(function):
                raise TypeError(f"Proposer takes functions, not {function!r}")

    def __repr__(self) -> str:
        density = "symmetric=True" if self.symmetric else _get_name(self.log_trans_prob)
        return f"Proposer({_get_name(self.propose)}, {density}, space={self.space!r})"

    def create_kernel(self, block: Block) -> Kernel:
        if is_jitted(self.propose) or is_jitted(self.log_trans_prob):
            key = (self.propose, self.log_trans_prob, self.space, *block.variables)
            return _JITTED_KERNELS.get_or_build(block.target, key, lambda: UserKernel(block, self))
        return UserKernel(block, self)


class UserKernel(General):
    """The user's functions, wrapped in checks that are compiled if the functions are."""

    name = "your proposal"

    def __init__(self, block: Block, proposer: Proposer) -> None:
        super().__init__(create_space(block, proposer.space))
        self._draw = _wrap_draw(
            proposer.propose, block.get_discrete_mask(isinstance(self.space, Constrained))
        )
        if is_jitted(proposer.propose):
            self._draw = numba.njit(self._draw)
            self.compiled_draw = _compile_wrapper(self._draw, proposer.propose, (VECTOR, GENERATOR))
        self.calls_python = not self.compiled_draw
        self._density = SYMMETRIC
        if (function := proposer.log_trans_prob) is not None:
            density = _wrap_density(function, proposer.propose, self.space.size)
            if is_jitted(function):
                density = numba.njit(density)
                self._density = Routine(_compile_wrapper(density, function), owner=density)
            else:
                self.calls_python = True
                self._density = Routine.from_python(lambda x: density(x, None, None)[0])

    def get_routines(self, rng: np.random.Generator) -> tuple[Routine, Routine]:
        if self.compiled_draw:
            return Routine(0), self._density
        current = slice(self.space.size, 2 * self.space.size)
        return Routine.from_python(lambda x: self._draw(x[current], rng)[0]), self._density


def _get_name(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _compile_wrapper(wrapper: Any, function: Any, *arguments: Any) -> int:
    try:
        return get_function_address(wrapper, *arguments)
    except NumbaError as error:
        raise TypeError(
            f"numba cannot compile {_get_name(function)} for flat float arrays, or it returns "
            "neither a number nor an array. Without numba.njit it can use any Python."
        ) from error


def _wrap_draw(propose: Any, discrete: np.ndarray) -> Any:
    length = len(discrete)
    prefix = f"The proposal function {_get_name(propose)} returned"
    shape_message = f"{prefix} the wrong shape: a candidate is a flat array of length {length}"
    nan_message = f"{prefix} NaN"
    fraction_message = f"{prefix} a non-integer for a discrete variable"

    def draw(current: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray]:
        # The copy protects the chain from a function that modifies its argument.
        result = np.asarray(propose(current.copy(), rng), np.float64)
        if result.size != length or result.ndim > 1:
            raise ValueError(shape_message)
        candidate = result.ravel()
        for index in range(length):
            if candidate[index] != candidate[index]:
                raise ValueError(nan_message)
            if discrete[index] and candidate[index] != np.floor(candidate[index]):
                raise ValueError(fraction_message)
        return (candidate,)

    return draw


def _wrap_density(log_trans_prob: Any, propose: Any, length: int) -> Any:
    prefix = f"The proposal density {_get_name(log_trans_prob)}"
    shape_message = (
        f"{prefix} returned the wrong shape: expected one number, or one for each element"
    )
    nan_message = f"{prefix} returned NaN or +inf"
    support_message = (
        f"{prefix} returned -inf for a candidate from {_get_name(propose)}. log_trans_prob(x, y) "
        "must be the log density of proposing y from x."
    )

    def density(vector: np.ndarray, floats: Any, ints: Any) -> tuple[np.ndarray]:
        destination, origin = vector[:length].copy(), vector[length : 2 * length].copy()
        terms = np.asarray(log_trans_prob(origin, destination), np.float64)
        if terms.size not in (1, length):
            raise ValueError(shape_message)
        total = terms.sum()
        if not total < np.inf:
            raise ValueError(nan_message)
        if total == -np.inf and vector[-1]:
            raise ValueError(support_message)
        return (np.full(1, total),)

    return density
