"""A recursive-descent parser from the text of a hypothesis to graphs. No text is evaluated.

hypothesis = chain {("&" | "and" | ",") chain}
chain      = sum relation sum {relation sum}
sum        = product {("+" | "-") product}
product    = unary {("*" | "/") unary}
unary      = ("+" | "-") unary | atom [("**" | "^") unary]
atom       = number | name ["[" label {"," label} "]"] | [function] "(" sum ")"
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import pytensor.tensor as pt

from custom_steps.toolkit import Graph, Target

from ..prior.distributions import is_distribution
from ..prior.traversal import build_dependency_test

MAX_LENGTH = 1000
MAX_DEPTH = 30
MAX_COMPARISONS = 20
FUNCTIONS = {"abs": pt.abs, "exp": pt.exp, "log": pt.log, "sqrt": pt.sqrt}
_NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_SYMBOLS = str.maketrans({"\N{MINUS SIGN}": "-", "≤": "<=", "≥": ">="})


@dataclass(frozen=True, eq=False)
class Comparison:
    """The statement that a float64 scalar `margin` is ``">"``, ``">="`` or ``"=="`` zero."""

    margin: Graph
    relation: str
    is_integer: bool


def parse_hypothesis(text: str, target: Target) -> tuple[list[Comparison], tuple[object, ...]]:
    """Return the comparisons that `text` conjoins, and the elements that its names resolve to."""
    if not isinstance(text, str):
        raise TypeError(f'A hypothesis is a str such as "delta > 0", not {type(text).__name__}.')
    if len(text) > MAX_LENGTH:
        raise ValueError(f"A hypothesis has at most {MAX_LENGTH} characters, got {len(text):,}.")
    parser = _Parser(text, target)
    return parser.parse_conjunction(), tuple(parser.references)


class _Parser:
    def __init__(self, text: str, target: Target) -> None:
        self._text, self._position, self._depth = text.translate(_SYMBOLS), 0, 0
        self._target, self._model = target, target.model
        self.references: list[tuple[str, tuple[int, ...]]] = []
        # A vector's label can stand alone, as "age" for "beta[age]". Deterministics have priority.
        self._vectors_by_label: dict[str, list[str]] = {}
        for variables in (self._model.free_RVs, self._model.deterministics):
            vectors = defaultdict(list)
            for variable in variables:
                for label in self._get_labels(variable.name, 0) if variable.ndim == 1 else ():
                    vectors[label].append(variable.name)
            self._vectors_by_label |= vectors
        model_rvs, free_rvs = set(self._model.basic_RVs), set(self._model.free_RVs)
        self._reads_free_rv = build_dependency_test(free_rvs.__contains__, model_rvs)
        self._reads_noise = build_dependency_test(
            lambda variable: is_distribution(variable) and variable not in model_rvs, model_rvs
        )

    def parse_conjunction(self) -> list[Comparison]:
        comparisons = self._parse_chain()
        while self._accept("&&", "&", "and", ","):
            comparisons += self._parse_chain()
        if self._get_remainder():
            self._fail("expected a comparison, '&' or the end")
        if len(comparisons) > MAX_COMPARISONS:
            self._fail(f"it has more than {MAX_COMPARISONS} comparisons")
        return comparisons

    def _parse_chain(self) -> list[Comparison]:
        left, comparisons = self._parse_sum(), []
        while relation := self._accept("<=", ">=", "==", "<", ">", "="):
            right = self._parse_sum()
            comparisons.append(self._build_comparison(left, relation, right))
            left = right
        if not comparisons:
            self._fail("expected one of <, <=, >, >= and ==")
        return comparisons

    def _build_comparison(self, left: Graph, relation: str, right: Graph) -> Comparison:
        difference = right - left if "<" in relation else left - right
        if not self._reads_free_rv(difference):
            self._fail("a comparison reads no free variable")
        relation = "==" if relation == "=" else relation.replace("<", ">")
        margin, is_integer = difference.astype("float64"), difference.dtype == "int64"
        if is_integer and relation != "==":  # Move the boundary between two integers.
            margin += 0.5 if relation == ">=" else -0.5
        return Comparison(margin, relation, is_integer)

    def _parse_sum(self) -> Graph:
        result = self._parse_product()
        while operator := self._accept("+", "-"):
            operand = self._parse_product()
            result = result + operand if operator == "+" else result - operand
        return result

    def _parse_product(self) -> Graph:
        result = self._parse_unary()
        while operator := self._accept("*", "/"):
            operand = self._parse_unary()
            result = result * operand if operator == "*" else result / operand
        return result

    def _parse_unary(self) -> Graph:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            self._fail(f"it is nested more than {MAX_DEPTH} levels deep")
        if sign := self._accept("+", "-"):
            result = self._parse_unary() if sign == "+" else -self._parse_unary()
        else:
            result = self._parse_atom()
            if self._accept("**", "^"):
                result = result.astype("float64") ** self._parse_unary()
        self._depth -= 1
        return result

    def _parse_atom(self) -> Graph:
        remainder = self._get_remainder()
        names = [*self._target.expressions, *self._vectors_by_label]
        name = max((name for name in names if _starts_with(remainder, name)), key=len, default="")
        number = _NUMBER.match(remainder)
        if number and number.end() >= len(name):
            self._position += number.end()
            if not np.isfinite(value := float(number[0])):
                self._fail(f"{number[0]} is not finite")
            is_integer = value.is_integer() and value < 2**31
            return pt.constant(value, dtype="int64" if is_integer else "float64")
        call = re.match(rf"({'|'.join(FUNCTIONS)})?\s*\(", remainder)
        if call and call.end() > len(name):
            self._position += call.end()
            result = self._parse_sum()
            if not self._accept(")"):
                self._fail("expected ')'")
            return FUNCTIONS[call[1]](result) if call[1] else result
        if not name:
            self._fail(f"expected a number or one of {_abbreviate(names)}")
        self._position += len(name)
        return self._parse_reference(name)

    def _parse_reference(self, name: str) -> Graph:
        is_variable, has_subscript = name in self._target.expressions, self._accept("[")
        if has_subscript and is_variable:
            indices = self._parse_subscript(name)
        elif has_subscript:
            self._fail(f"{name!r} is a label, which takes no subscript")
        elif is_variable and not self._model[name].ndim:
            indices = ()
        elif len(vectors := self._vectors_by_label.get(name, [])) == 1:
            name, indices = vectors[0], (self._get_labels(vectors[0], 0).index(name),)
        elif vectors:
            self._fail(f"{name!r} labels each of {vectors}: write {vectors[0]}[{name}]")
        else:
            self._fail(f"{name!r} has shape {self._get_shape(name)}: select one element with [...]")
        variable = self._model[name]
        if self._reads_noise(variable):
            self._fail(f"{name!r} is random given the free variables")
        self.references.append((name, indices))
        element = variable[indices] if indices else variable
        return element.astype("float64" if variable.dtype.startswith("float") else "int64")

    def _parse_subscript(self, name: str) -> tuple[int, ...]:
        shape, indices = self._get_shape(name), []
        if not shape:
            self._fail(f"{name!r} is a scalar, which takes no subscript")
        for axis, length in enumerate(shape):
            indices.append(self._parse_index(name, axis, length))
            if not self._accept("]" if axis == len(shape) - 1 else ","):
                self._fail(f"{name!r} takes {len(shape)} index(es), separated by ',', and then ']'")
        return tuple(indices)

    def _parse_index(self, name: str, axis: int, length: int) -> int:
        labels, remainder = self._get_labels(name, axis), self._get_remainder()
        matches = [
            (len(token), index)
            for index, label in enumerate(labels)
            for token in (label, f"'{label}'", f'"{label}"')
            if remainder.startswith(token) and remainder[len(token) :].lstrip()[:1] in (",", "]")
        ]
        if matches:
            token_length, index = max(matches)
            self._position += token_length
            return index
        # A number is a position only where it cannot be mistaken for a label.
        position = re.match(r"-?\d+", remainder, re.ASCII)
        has_numeric_labels = any(label.lstrip("-").isdigit() for label in labels)
        if position and not has_numeric_labels and -length <= int(position[0]) < length:
            self._position += position.end()
            return int(position[0]) % length
        expected = f"one of {_abbreviate(labels)}" if labels else f"from 0 to {length - 1}"
        self._fail(f"the index of axis {axis} of {name!r} must be {expected}")

    def _get_shape(self, name: str) -> tuple[int, ...]:
        return self._target.constrain(self._target.origin[None], [name])[name].shape[1:]

    def _get_labels(self, name: str, axis: int) -> list[str]:
        dims = self._model.named_vars_to_dims.get(name, ())
        labels = self._model.coords.get(dims[axis]) if axis < len(dims) else None
        return [str(label).translate(_SYMBOLS) for label in (() if labels is None else labels)]

    def _get_remainder(self) -> str:
        remainder = self._text[self._position :].lstrip()
        self._position = len(self._text) - len(remainder)
        return remainder

    def _accept(self, *tokens: str) -> str:
        """Consume and return the first of `tokens` that comes next, or return the empty string."""
        remainder = self._get_remainder()
        token = next((token for token in tokens if _starts_with(remainder, token)), "")
        self._position += len(token)
        return token

    def _fail(self, problem: str) -> NoReturn:
        remainder = self._get_remainder()
        location = f"at {remainder[:20]!r}" if remainder else "at its end"
        raise ValueError(f"Cannot parse the hypothesis {self._text!r} {location}: {problem}.")


def _starts_with(text: str, token: str) -> bool:
    """Return whether `text` starts with `token`, other than as part of a longer word."""
    boundary = text[len(token) - 1 : len(token) + 1]
    return bool(token) and text.startswith(token) and not re.fullmatch(r"\w\w", boundary)


def _abbreviate(names: list[str]) -> str:
    return ", ".join(map(repr, names[:12])) + (", ..." if len(names) > 12 else "")
