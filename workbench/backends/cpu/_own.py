"""The kernels that a user has defined."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import onnx_ir as ir

from workbench._errors import WorkbenchError
from workbench.graph._nodes import static_shape
from workbench.graph._sizes import UnknownSizeError, is_symbolic
from workbench.graph._sizing import shape_of

Function = Callable[..., None]
_DEFINED: dict[tuple[str, str], Definition] = {}


@dataclass(frozen=True)
class Definition:
    name: str
    operator: tuple[str, str]  # its domain and its type
    function: Function = field(repr=False)
    when: Callable[[ir.Node], object] = field(repr=False)

    def remove(self) -> None:
        """Functions that are already compiled keep it."""
        if _DEFINED.get(self.operator) is self:
            del _DEFINED[self.operator]


def define(
    op_type: str, *, domain: str = "", when: Callable[[ir.Node], object] = lambda node: True
) -> Callable[[Function], Definition]:
    """Make `function(b, result, *inputs, **attributes)` the CPU's kernel for an operator, from the next compile on.

    when: says which nodes it is for. The others are compiled as they would be without it.
    """
    if not isinstance(op_type, str) or not isinstance(domain, str) or not callable(when):
        raise WorkbenchError('Name the operator, as in @wb.kernels.define("Softsign"). `when` is a function of a node.')

    def register(function: Function) -> Definition:
        if not callable(function):
            raise WorkbenchError(f"A kernel is a function of (b, result, *inputs), not {function!r}.")
        operator = "" if domain == "ai.onnx" else domain, op_type
        _DEFINED[operator] = Definition(getattr(function, "__name__", "own"), operator, function, when)
        return _DEFINED[operator]

    return register


def defined_now() -> Callable[[ir.Node], Definition | None]:
    """Later definitions do not change its answers."""
    defined = dict(_DEFINED)

    def find(node: ir.Node) -> Definition | None:
        if (found := defined.get((node.domain, node.op_type))) is None:
            return None
        if any(is_symbolic(*shape_of(value) or ()) for value in (*node.inputs, *node.outputs)):
            raise UnknownSizeError(f"your kernel '{found.name}' needs fixed sizes")
        try:
            wanted = found.when(node)
        except Exception as error:
            raise WorkbenchError(
                f"The `when` of your kernel '{found.name}' failed at '{node.name}': {error!r}"
            ) from error
        if wanted and node.domain and static_shape(node.outputs[0]) is None:
            raise WorkbenchError(
                f"Your kernel '{found.name}' needs the shape of what '{node.name}' gives. "
                "Tell ONNX how to infer it, with onnx.defs.register_schema."
            )
        return found if wanted else None

    return find
