"""Write api.md from the docstrings of the public names."""

import inspect
import re
from importlib import import_module
from pathlib import Path

MODULES = ("custom_steps", "validation", "validation.plots", "ppl_models")
PAGE = Path(__file__).with_name("api.md")


def format_signature(member: object) -> str:
    """Return the parameters and their defaults. The docstrings say what they take."""
    if isinstance(member, type) and issubclass(member, Warning):
        return ""
    full = inspect.signature(member.__init__ if isinstance(member, type) else member)
    parameters = [parameter for parameter in full.parameters.values() if parameter.name != "self"]
    return str(
        inspect.Signature(
            [parameter.replace(annotation=parameter.empty) for parameter in parameters]
        )
    )


def convert_to_markdown(docstring: str) -> str:
    """Turn the sections of a NumPy docstring into bold headings and lists."""
    text = re.sub(r"^(\w[\w ]*)\n-{3,}$", r"**\1**\n", docstring, flags=re.MULTILINE)
    text = re.sub(r"^(\S.*)\n {4}(?=\S)", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"^(\w+ : .*)$", r"- `\1`", text, flags=re.MULTILINE).replace("``", "`")


def build_page() -> str:
    parts = ["# API reference", "`docs/build_api.py` writes this page from the docstrings."]
    for module in map(import_module, MODULES):
        parts.append(f"## `{module.__name__}`")
        for name in sorted(module.__all__, key=str.lower):
            if callable(member := getattr(module, name)):
                parts += [f"### `{name}`", f"```text\n{name}{format_signature(member)}\n```"]
                parts.append(convert_to_markdown(inspect.getdoc(member) or ""))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(build_page(), encoding="utf-8")
