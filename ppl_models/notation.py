"""Formulas: formulaic's, with lme4's group terms, counts as the outcome, and offsets."""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from formulaic import Formula, SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.parser.algos import tokenize
from formulaic.parser.types import Factor, Term, Token

from ppl_models.expressions import FUNCTIONS, Expression

COUNTS = {"cbind": "failures", "p": "trials", "prop": "trials", "proportion": "trials"}
COUNTS_SPELLING = "Write counts as cbind(successes, failures) or p(successes, trials)."
GROUP_SPELLING = "Write groups like (1 | site), (1 + x | site), (1 | a) + (1 | b) or (1 | a/b)."
RESPELLINGS = dict.fromkeys(["factor", "as_factor"], "Write categories as C(x).")
RESPELLINGS |= dict.fromkeys([*COUNTS, "c", "rbind", "bind"], COUNTS_SPELLING)
RESPELLINGS |= dict.fromkeys(["offset", "offsets"], "Write an offset as its own term: + offset(x).")
# Stands for a group term while formulaic reads the rest.
PLACEHOLDER = "\0{}"


@dataclass(frozen=True)
class GroupNotation:
    """``(effects | columns)``, of which ``(1 | a/b)`` has two."""

    effects: SimpleFormula
    columns: tuple[str, ...]
    correlated: bool


@dataclass(frozen=True)
class Use:
    """How formulas use a column of the table.

    Attributes
    ----------
    outcome
        It is the outcome, as it stands.
    categorical
        It names groups, or stands somewhere inside ``C()``.
    group
        It names groups.
    only_labels
        It does nothing but name groups or categories.
    texts
        The texts that its cells are compared with.
    computed
        Python code reads its values, as in ``log(x)``.
    """

    outcome: bool = False
    categorical: bool = False
    group: bool = False
    only_labels: bool = False
    texts: frozenset[str] = frozenset()
    computed: bool = False

    @property
    def is_id(self) -> bool:
        """Whether it names groups, and is not used as a number."""
        return self.group and self.only_labels

    def __or__(self, other: Use) -> Use:
        return Use(
            self.outcome or other.outcome,
            self.categorical or other.categorical,
            self.group or other.group,
            self.only_labels and other.only_labels,
            self.texts | other.texts,
            self.computed or other.computed,
        )


@dataclass(frozen=True)
class Notation:
    """A formula's parts.

    Attributes
    ----------
    outcome
        The left side, as written.
    response
        Evaluates to the outcomes, or to the successes and the second count.
    second_count
        ``"failures"``, ``"trials"``, or None for one outcome a row.
    """

    outcome: str
    response: Factor
    second_count: str | None
    predictors: SimpleFormula
    offsets: SimpleFormula
    groups: list[GroupNotation]

    def get_expressions(self, outcome: bool = True) -> list[Expression]:
        """List what is evaluated on the table, with or without the outcome."""
        parts = [self.predictors, self.offsets, *(group.effects for group in self.groups)]
        factors = [factor for part in parts for term in part for factor in term.factors]
        return list(map(Expression, [self.response] * outcome + factors))

    def iterate_uses(self, outcome: bool = True) -> Iterator[tuple[str, Use]]:
        """Yield each use of a column, with or without the outcome's."""
        for expression in self.get_expressions(outcome):
            function, arguments = expression.call
            category = (
                expression.get_column(arguments[0]) if function == "C" and arguments else None
            )
            for name in sorted(expression.columns):
                found = [
                    c
                    for column, cs in expression.iterate_comparisons()
                    if column == name
                    for c in cs
                ]
                texts = frozenset(text for text in found if isinstance(text, str))
                labels = name == category or bool(texts)
                computed = name not in (category, expression.get_column(expression.tree))
                is_outcome = name == self.outcome
                yield name, Use(is_outcome, function == "C", False, labels, texts, computed)
        for group in self.groups:
            for name in group.columns:
                yield name, Use(categorical=True, group=True, only_labels=True)


def merge_uses(uses: Iterable[tuple[str, Use]]) -> dict[str, Use]:
    """Gather each column's uses into one."""
    columns: dict[str, Use] = {}
    for name, use in uses:
        columns[name] = columns.get(name, use) | use
    return columns


def parse(formula: str, columns: Sequence[str] = ()) -> Notation:
    """Split a formula into its parts. A dot stands for the `columns` that have no other role."""
    with translate_formula_errors(formula):
        bare = _parse_formula(formula, [])
        roles = [bare.response, *(term.factors[0] for term in bare.offsets)]
        taken = {name for factor in roles for name in Expression(factor).columns}
        taken |= {name for group in bare.groups for name in group.columns}
        notation = _parse_formula(formula, [name for name in columns if name not in taken])
        for expression in notation.get_expressions():
            for name in sorted(expression.functions - FUNCTIONS.keys()):
                if spelling := RESPELLINGS.get(name.lower()):
                    raise ValueError(f"The formula cannot use {name}() there. {spelling}")
    return notation


@contextmanager
def translate_formula_errors(formula: str) -> Iterator[None]:
    """Turn what formulaic and Python raise about a formula into a ValueError that names it."""
    try:
        yield
    except (FormulaicError, SyntaxError, TypeError) as error:
        cause = re.sub(r"`\0\d+`", "a group term", str(error).partition("\n")[0].rstrip("."))
        spellings = {
            r"\||~.*\(\s*1\s*[,\\]": GROUP_SPELLING,
            r"(\bcbind\b|^\s*p?\(.*~)": COUNTS_SPELLING,
            r"\bas\.factor\b": RESPELLINGS["factor"],
            r"\boffset\b": RESPELLINGS["offset"],
            r"\([^)]*\^": "Inside a function, write a power as x**2.",
        }
        hints = [hint for pattern, hint in spellings.items() if re.search(pattern, formula)]
        hints = hints or ["A column name with spaces or symbols goes in `backticks`."]
        raise ValueError(
            f"Cannot use the formula {formula!r}: {cause}. {' '.join(hints)}"
        ) from error


def _parse_formula(formula: str, columns: Sequence[str]) -> Notation:
    rest, bars = _extract_groups(formula)
    parsed: Any = Formula(rest, _context={"__formulaic_variables_available__": columns})
    left, right = getattr(parsed, "lhs", None), getattr(parsed, "rhs", None)
    if not (isinstance(left, SimpleFormula) and isinstance(right, SimpleFormula)):
        raise ValueError(f"The formula must read 'outcome ~ predictors', not {formula!r}")
    if len(left) != 1 or left[0].degree != 1 or left[0].factors[0].expr in bars:
        raise ValueError(f"The formula {formula!r} needs one outcome. {COUNTS_SPELLING}")
    outcome = left[0].factors[0]
    predictors, offsets, groups = [], [], []
    for term in right:
        if outcome in term.factors:
            raise ValueError(f"The outcome {outcome.expr} cannot also be a predictor")
        first = term.factors[0]
        if any(factor.expr in bars for factor in term.factors):
            if len(term.factors) > 1:
                raise ValueError(f"A group term is added with +, on its own. {GROUP_SPELLING}")
            if outcome.expr in _get_inputs(bars[first.expr]):
                raise ValueError(f"The outcome {outcome.expr} cannot also be in a group term")
            groups.append(bars[first.expr])
        elif len(term.factors) == 1 and (call := Expression(first).call)[0] == "offset":
            if len(call[1]) != 1 or not Expression(first).columns:
                raise ValueError(f"{first.expr} needs one column, as in offset(log(x)).")
            offsets.append(Term([_rename_call(first, "I")]))
        else:
            predictors.append(term)
    if any(rest.count(f"`{name}`") == 1 and group not in groups for name, group in bars.items()):
        raise ValueError(
            f"The formula {formula!r} subtracts a group term that it does not contain. "
            "A group term is added with +."
        )
    response, second_count = _parse_response(outcome)
    parts = SimpleFormula(predictors), SimpleFormula(offsets)
    return Notation(outcome.expr, response, second_count, *parts, groups)


def _get_inputs(group: GroupNotation) -> list[str]:
    return [*group.columns, *(factor.expr for term in group.effects for factor in term.factors)]


def _parse_response(outcome: Factor) -> tuple[Factor, str | None]:
    function, arguments = Expression(outcome).call
    if function not in COUNTS:
        return outcome, None
    if len(arguments) != 2 or any(isinstance(argument, ast.Starred) for argument in arguments):
        raise ValueError(f"{outcome.expr} needs two counts. {COUNTS_SPELLING}")
    return _rename_call(outcome, "np.broadcast_arrays"), COUNTS[function]


def _rename_call(call: Factor, function: str) -> Factor:
    """Call another function, which a column named ``p`` or ``offset`` cannot hide."""
    return Factor(function + call.expr[call.expr.index("(") :], eval_method="python")


def _extract_groups(formula: str) -> tuple[str, dict[str, GroupNotation]]:
    """Replace the group terms by placeholders, and return the terms by their placeholders.

    Equal terms share a placeholder, so that formulaic merges and subtracts them.
    """
    tokens: list[Any] = list(tokenize(formula))
    groups: dict[str, GroupNotation] = {}
    placeholders: dict[tuple, str] = {}
    opened: list[int] = []
    rest, copied, bar = "", 0, None
    for index, token in enumerate(tokens):
        if token.token.startswith("offset(") and tokens[index - 1].token.endswith("-"):
            raise ValueError("An offset is always added. To subtract x, write + offset(-x).")
        if token.kind is Token.Kind.OPERATOR and "|" in token.token:
            if "~" in (later.token for later in tokens[index:]):
                raise ValueError(f"The outcome of a formula takes no bar. {COUNTS_SPELLING}")
            if not opened or bar or token.token not in ("|", "||"):
                raise ValueError(f"Cannot read the bar in {formula!r}. {GROUP_SPELLING}")
            bar = index, len(opened)
        elif token.kind is Token.Kind.CONTEXT and token.token == "(":
            opened.append(token.source_start)
        elif token.kind is Token.Kind.CONTEXT and opened:
            start = opened.pop()
            if bar and len(opened) < bar[1]:
                mark, names = tokens[bar[0]], []
                effects = formula[start + 1 : mark.source_start]
                text = formula[start : token.source_end + 1]
                for group in _parse_groups(
                    text, effects, tokens[bar[0] + 1 : index], mark.token == "|"
                ):
                    key = frozenset(group.effects), frozenset(group.columns), group.correlated
                    name = placeholders.setdefault(key, PLACEHOLDER.format(len(placeholders)))
                    groups.setdefault(name, group)
                    names.append(f"`{name}`")
                terms = names[0] if len(names) == 1 else f"({' + '.join(names)})"
                rest += f"{formula[copied:start]} {terms} "
                copied, bar = token.source_end + 1, None
    if bar:
        raise ValueError(f"A parenthesis is not closed in {formula!r}. {GROUP_SPELLING}")
    return rest + formula[copied:], groups


def _parse_groups(
    text: str, effects: str, tokens: list[Token], correlated: bool
) -> list[GroupNotation]:
    terms = Formula(effects)
    names = list(map(_get_grouping_column, tokens[::2]))
    joints = [token.token for token in tokens[1::2]] + ["/"]
    readable = len(names) == len(joints) and all(names) and set(joints) <= {":", "/"}
    if not (readable and effects.strip() and isinstance(terms, SimpleFormula) and terms):
        raise ValueError(f"Cannot read the group term {text} of the formula. {GROUP_SPELLING}")
    ends = [end for end, joint in enumerate(joints, 1) if joint == "/"]
    return [GroupNotation(terms, tuple(names[:end]), correlated) for end in ends]


def _get_grouping_column(token: Token) -> str:
    if token.kind not in (Token.Kind.NAME, Token.Kind.PYTHON):
        return ""
    expression = Expression(token.to_factor())
    function, arguments = expression.call
    wrapped = function in ("C", "factor") and len(arguments) == 1
    return expression.get_column(arguments[0] if wrapped else expression.tree) or ""
