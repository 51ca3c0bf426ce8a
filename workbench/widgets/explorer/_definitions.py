"""A user's pass as Python that stands alone: its source, after whatever that reads from the notebook."""

from __future__ import annotations

import ast
import contextlib
import inspect
import math
import re
import symtable
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.passes._registry import BY_NAME

IMPORTS = "import numpy as np", "import workbench as wb"  # which the script is to have
_MOST_ELEMENTS = 2**16


@dataclass(frozen=True)
class Definition:
    """As the pass stood at one time."""

    code: str
    missing: tuple[str, ...]  # the names that could not be written

    @classmethod
    def of(cls, name: str, function: Callable[..., Any]) -> Definition:
        if not (source := _source(function, decorated=False)):  # the user's own call of `define` may go by any name
            return cls(f"# Define the pass {name!r} here: its source is not at hand.", (name,))
        (writer := _Writer(function.__globals__)).write_needs(function, source)
        needs = [piece for piece in dict.fromkeys(writer.pieces) if piece not in IMPORTS]
        code = "\n".join([*needs, f"@wb.passes.define({name!r})", source])
        if needs:  # in a scope of their own, since the script and other passes may use the same names
            scope = f"define_{name.replace('-', '_')}"
            code = f"def {scope}():\n{textwrap.indent(code, '    ')}\n\n{scope}()"
        return cls(code, tuple(writer.missing))


def are_current(definitions: Mapping[str, Definition]) -> bool:
    """A user may have edited a pass since, or what it reads."""
    return definitions == {name: Definition.of(name, own) for name in definitions if (own := BY_NAME[name].own)}


class _Writer:
    def __init__(self, notebook: dict[str, Any]) -> None:
        self.pieces, self.missing = list[str](), list[str]()
        self._notebook, self._seen = notebook, dict[str, object]()

    def write_needs(self, function: Callable[..., Any], source: str) -> None:
        scope = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
        for name in _free_names(symtable.symtable(source, "pass", "exec")):
            if name not in scope:
                continue
            if inspect.ismodule(value := scope[name]):
                self.pieces += _submodules(name, value.__name__, source)
            if name not in self._seen:
                self._seen[name] = value
                self.pieces.append(self._binding(name, value))
            elif self._seen[name] is not value:
                self.missing.append(name)
                self.pieces.append(f"raise NameError(\"These functions read different values as '{name}'.\")")

    def _binding(self, name: str, value: Any) -> str:
        if inspect.ismodule(value):
            return f"import {value.__name__}" + f" as {name}" * (name != value.__name__)
        if (literal := _literal(value)) is not None:
            return f"{name} = {literal}"
        own, home = getattr(value, "__name__", ""), sys.modules.get(getattr(value, "__module__", ""))
        if inspect.isfunction(inner := inspect.unwrap(value)) and inner.__globals__ is self._notebook:
            if source := _source(inner, decorated=True):
                self.write_needs(inner, source)
                return source + f"\n{name} = {own}" * (name != own)
        elif home and vars(home) is not self._notebook and getattr(home, own, None) is value:
            return f"from {home.__name__} import {own}" + f" as {name}" * (name != own)
        self.missing.append(name)
        return (
            f"{name} = ...  # the pass reads this {type(value).__name__}, which cannot be written as code: give it here"
        )


def _source(function: Callable[..., Any], decorated: bool) -> str | None:
    with contextlib.suppress(OSError, SyntaxError):
        text = textwrap.dedent(inspect.getsource(function))
        if isinstance(found := ast.parse(text).body[0], ast.FunctionDef) and found.name == function.__name__:
            return "\n".join(text.splitlines()[0 if decorated else found.lineno - 1 :])
    return None


def _submodules(name: str, module: str, source: str) -> Iterator[str]:
    """Importing a package need not import those in it."""
    for path in re.findall(rf"\b{name}((?:\.\w+)+)", source):
        while path and module + path not in sys.modules:
            path = path.rpartition(".")[0]
        yield from [f"import {module}{path}"] * bool(path)


def _free_names(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (each.get_name() for each in table.get_symbols() if each.is_referenced() and each.is_global())
    for inner in table.get_children():
        yield from _free_names(inner)


def _literal(value: Any, depth: int = 0) -> str | None:
    """Of plain data, NumPy's included."""
    kind = type(value)
    if kind is float and not math.isfinite(value):
        return f"float('{value}')"
    if value is None or kind in (bool, int, float, str, bytes, range):
        return repr(value)
    if isinstance(value, np.dtype) and not value.names:
        return f"np.dtype({value.str!r})"
    if isinstance(value, np.generic) or kind is np.ndarray:
        numbers = value.size <= _MOST_ELEMENTS and value.dtype.kind in "biuf" and _literal(value.ravel().tolist())
        shaped = "[0]" if isinstance(value, np.generic) else f".reshape({value.shape})" * (value.ndim != 1)
        return f"np.array({numbers}, {value.dtype.name!r}){shaped}" if numbers else None
    if kind not in (list, tuple, set, frozenset, dict) or len(value) > _MOST_ELEMENTS or depth > 8:
        return None
    items = [_literal(item, depth + 1) for item in ([*value, *value.values()] if kind is dict else value)]
    if len(parts := [item for item in items if item]) < len(items):
        return None
    if kind is dict:
        return "{" + ", ".join(map("{}: {}".format, parts[: len(value)], parts[len(value) :])) + "}"
    if kind is tuple:
        return f"({', '.join(parts)}{',' * (len(parts) == 1)})"
    return f"[{', '.join(parts)}]" if kind is list else f"{kind.__name__}([{', '.join(sorted(parts))}])"
