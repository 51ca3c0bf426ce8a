"""The expansions by operator. Each is a function of a `Writer`, with inputs as positional arguments and attributes as
keywords. So its signature says what it covers, and what a later ONNX Runtime adds is declined and not overlooked."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx_ir as ir
from onnx_ir import AttributeType, Value

from workbench.graph._nodes import operand
from workbench.passes.fused._writer import NotCoveredError, Writer, require

MICROSOFT = "com.microsoft"
Results = Sequence[Value | None]
F = TypeVar("F", bound=Callable[..., Value | Results])
_KINDS = {"int": AttributeType.INT, "float": AttributeType.FLOAT, "Sequence[int]": AttributeType.INTS}


@dataclass(frozen=True)
class Expansion:
    write: Callable[..., Value | Results]
    opset: int  # the least that it can be written in
    inert: Mapping[str, Any]  # attributes that it does not take, with the value at which they change nothing

    def __call__(self, w: Writer) -> Results:
        require(w.opset >= self.opset, f"it takes opset {self.opset}, and the model has {w.opset}")
        _, *parameters = inspect.signature(self.write).parameters.values()
        inputs = self._inputs(w.node, [each for each in parameters if each.kind != each.KEYWORD_ONLY])
        given = self._attributes(w.node, {each.name: each for each in parameters if each.kind == each.KEYWORD_ONLY})
        results = self.write(w, *inputs, **given)
        return [results] if isinstance(results, Value) else results

    def _inputs(self, node: ir.Node, parameters: Sequence[inspect.Parameter]) -> list[Value | None]:
        if parameters[-1].kind == inspect.Parameter.VAR_POSITIONAL:
            return list(node.inputs)
        for value in filter(None, node.inputs[len(parameters) :]):
            raise NotCoveredError(f"its input '{value.name}' is not covered")
        for at, each in enumerate(parameters):
            require(operand(node, at) or each.annotation != "Value", f"it lacks its input {at}")
        return [operand(node, at) for at in range(len(parameters))]

    def _attributes(self, node: ir.Node, parameters: Mapping[str, inspect.Parameter]) -> dict[str, Any]:
        for name, given in node.attributes.items():
            if name in parameters:
                require(given.type == _KINDS[parameters[name].annotation], f"its {name} has the wrong type")
            else:
                is_inert = name in self.inert and self.inert[name] in (..., given.value)
                require(is_inert, f"{name}={given.value!r:.40} is not covered")
        for name, each in parameters.items():
            require(name in node.attributes or each.default is not each.empty, f"it lacks {name}")
        return {name: given.value for name, given in node.attributes.items() if name in parameters}


EXPANSIONS: dict[tuple[str, str], Expansion] = {}


def expands(op_type: str, domain: str = MICROSOFT, opset: int = 11, **inert: Any) -> Callable[[F], F]:
    """An inert attribute is given as `...` if none of its values matters."""

    def register(write: F) -> F:
        EXPANSIONS[domain, op_type] = Expansion(write, opset, inert)
        return write

    return register
