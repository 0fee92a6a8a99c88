"""The Python code inside a formula: the columns that it reads, and how it reads them."""

import ast
from collections.abc import Iterator

import numpy as np
from formulaic.parser.types import Factor
from formulaic.transforms import TRANSFORMS
from formulaic.utils.code import sanitize_variable_names

# Formulaic's own exp10(x) is x to the tenth.
FUNCTIONS = {**TRANSFORMS, "exp10": lambda x: 10.0**x, "sqrt": np.sqrt}
# Beside NumPy's ufuncs, the calls whose value in one row does not depend on the other rows.
ROW_WISE = {"I", "C", "Q", "Treatment", "treatment", "exp10", "isin", "map", "where", "astype"}


class Expression:
    """One factor of a formula, such as ``age`` or ``I(status == "dead")``."""

    def __init__(self, factor: Factor) -> None:
        self.text = factor.expr
        self._aliases: dict[str, str] = {}
        self.tree: ast.expr = ast.Name(factor.expr)
        if factor.eval_method is not Factor.EvalMethod.LOOKUP:
            code = sanitize_variable_names(factor.expr, {}, self._aliases)
            self.tree = ast.parse(code.strip(), mode="eval").body
        self._calls = [node for node in ast.walk(self.tree) if isinstance(node, ast.Call)]

    @property
    def call(self) -> tuple[str, list[ast.expr]]:
        """The outermost function's name and its arguments; an empty name if there is none."""
        if not isinstance(self.tree, ast.Call):
            return "", []
        return ast.unparse(self.tree.func), self.tree.args

    @property
    def functions(self) -> set[str]:
        """The plain names that it calls."""
        return {call.func.id for call in self._calls if isinstance(call.func, ast.Name)}

    @property
    def columns(self) -> set[str]:
        """The columns that it reads. Formulaic's own list misses the ``x`` of ``center(x)``."""
        nodes = list(ast.walk(self.tree))
        # Besides its functions, formulaic's own names are modules, and the contrasts given to C().
        own: set[ast.AST] = {call.func for call in self._calls}
        for node in nodes:
            match node:
                case ast.Attribute(ast.Name("np" | "contr") as module):
                    own.add(module)
                case ast.Call(ast.Name("C"), [_, *contrasts], keywords):
                    given = [*contrasts, *(keyword.value for keyword in keywords)]
                    own |= {
                        argument for argument in given if self.get_column(argument) in TRANSFORMS
                    }
        return {name for node in nodes if node not in own and (name := self.get_column(node))}

    @property
    def row_wise(self) -> bool:
        """Whether each row's value is known to depend on that row alone, as a mean's does not."""
        names = {ast.unparse(call.func).rpartition(".")[2] for call in self._calls}
        return all(isinstance(getattr(np, name, None), np.ufunc) for name in names - ROW_WISE)

    def get_column(self, node: ast.AST) -> str | None:
        """Return the column that a node is, if it is one."""
        match node:
            case ast.Name(name):
                return self._aliases.get(name, name)
            case ast.Call(ast.Name("Q"), [ast.Constant(str(name))]):
                return name
        return None

    def iterate_comparisons(self) -> Iterator[tuple[str, list[object]]]:
        """Yield each column whose cells are looked for among constants, with those constants."""
        for node in ast.walk(self.tree):
            match node:
                case ast.Compare(left, [ast.Eq() | ast.NotEq()], [right]):
                    pairs = [(left, right), (right, left)]
                case ast.Call(ast.Attribute(left, "isin" | "map" | "eq" | "ne"), [right]):
                    pairs = [(left, right)]
                case _:
                    continue
            for subject, other in pairs:
                items = getattr(other, "elts", getattr(other, "keys", [other]))
                constants = [item.value for item in items if isinstance(item, ast.Constant)]
                if (name := self.get_column(subject)) and constants:
                    yield name, list(constants)
