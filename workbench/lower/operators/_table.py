"""The table of operators, and the checks that they share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from workbench.graph._nodes import argument, operand
from workbench.graph._sizing import elements_of, shape_of
from workbench.lower._operands import Operand, require
from workbench.lower._view import Shape

Operator = Callable[..., Operand | Sequence[Operand]]  # of the fusion, the node and its inputs
OPERATORS: dict[str, Operator] = {}
NUMBERS = (DataType.FLOAT, DataType.INT32, DataType.INT64)
CASTS = (*NUMBERS, DataType.INT8, DataType.UINT8, DataType.INT16, DataType.UINT16, DataType.BOOL)
MOST_OPERANDS = 64


def lowers(*op_types: str) -> Callable[[Any], Any]:
    def register(operator: Operator) -> Operator:
        OPERATORS.update(dict.fromkeys(op_types, operator))
        return operator

    return register


def floats(*values: Operand | None) -> None:
    require(all(value is None or value.dtype == DataType.FLOAT for value in values), "the kernels are for float32")


def axis_of(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, "its axis is out of range")
    return int(axis) % rank


def opset_of(node: ir.Node) -> int:
    assert node.graph is not None
    return node.graph.opset_imports.get("", 0)


def known(node: ir.Node, name: str, index: int, default: Any = None) -> list[Any]:
    given: Any = argument(node, name, index, default)
    given = elements_of(operand(node, index)) if given is None else given
    require(given is not None, f"its '{name}' is not part of the code")
    return np.ravel(given).tolist()


def declared_shape(node: ir.Node) -> Shape:
    return shape_of(node.outputs[0]) or ()
