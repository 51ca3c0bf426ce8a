"""From nodes to fused groups. Whether a node is supported is found by lowering it alone, so the two cannot disagree."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir import DataType

from workbench.backends._packing import Plain, Slot
from workbench.backends.cpu._target import Target
from workbench.backends.cpu.tensor import _product_operators  # noqa: F401  # it adds to OPERATORS
from workbench.backends.cpu.tensor._elementwise import CASTS
from workbench.backends.cpu.tensor._fusion import Fusion
from workbench.backends.cpu.tensor._group import Group
from workbench.backends.cpu.tensor._operators import OPERATORS, RESHAPING_OPS
from workbench.backends.cpu.tensor._panels import Widened
from workbench.backends.cpu.tensor._scope import element_bytes
from workbench.backends.cpu.tensor._tensors import Block, Computed, Tensor, UnsupportedError, Value, require
from workbench.backends.cpu.tensor._view import View
from workbench.graph._dim_order import declared_order
from workbench.graph._nodes import constant, is_op, is_used, name_of, static_shape
from workbench.graph._permutations import identity, inverse, permute
from workbench.graph._quantisation import NIBBLES

_MOST_ELEMENTS = 2**34


def refusal(node: ir.Node, target: Target) -> str | None:
    if not is_op(node, *OPERATORS):
        return f"there is no kernel for {node.op_type}"
    try:
        Lowering(target).add(node)
    except UnsupportedError as error:
        return str(error)
    return None


class Lowering:
    def __init__(self, target: Target) -> None:
        self._fusion = Fusion(target)
        self._values: dict[ir.Value, Value] = {}
        self._unplaced: dict[ir.Value, list[str]] = {}  # the nodes behind a value that have made no work so far

    def add(self, node: ir.Node) -> None:
        self._fusion.touched, earlier = None, len(self._fusion.groups)
        inputs = [value and self._value(value) for value in node.inputs]
        while inputs and inputs[-1] is None:
            inputs.pop()
        lowered = OPERATORS[node.op_type](self._fusion, node, *inputs)
        results = lowered if isinstance(lowered, Sequence) else [lowered]
        require(not any(map(is_used, node.outputs[len(results) :])), "the kernel gives only its first result")
        for value, result in zip(node.outputs, results, strict=False):
            _check(value)
            require(
                result.dtype in (*CASTS, *NIBBLES) or is_op(node, *RESHAPING_OPS), "there is no kernel for its type"
            )
            require((result.shape, result.dtype) == (static_shape(value), value.dtype), "its result is not as inferred")
            self._values[value] = result
        self._place(node, results[0])
        for group in self._fusion.groups[earlier:]:
            group.name = name_of(node)

    def finish(self, outputs: Sequence[ir.Value]) -> list[Group]:
        """The groups that store anything, in running order."""
        for value in outputs:
            self._fusion.touched = None
            self._fusion.write(self._values[value], _outside(value))
            if group := self._fusion.touched:
                group.name, group.nodes = name_of(value), group.nodes + self._unplaced.pop(value, [])
        return sorted((group for group in self._fusion.groups if group.stores), key=lambda group: group.turn)

    def _value(self, value: ir.Value) -> Value:
        if value not in self._values:
            _check(value)
            if constant(value):
                slot = Slot.of(value)
                packing = Widened(slot) if slot.dtype in NIBBLES else Plain(slot)
                self._values[value] = Tensor(packing, View.contiguous(slot.shape), slot.dtype)
            else:
                self._values[value] = _outside(value)
        return self._values[value]

    def _place(self, node: ir.Node, result: Value) -> None:
        """For the report, each node is listed with one group."""
        names = [name for value in node.inputs if value for name in self._unplaced.pop(value, [])] + [name_of(node)]
        source = result.source if isinstance(result, Tensor) else None
        if group := source.group if isinstance(source, Computed) else self._fusion.touched:
            group.nodes += names
        else:
            self._unplaced[node.outputs[0]] = names


def _check(value: ir.Value) -> None:
    shape = static_shape(value)
    require(shape is not None and value.dtype is not None, "its shapes are not static")
    require(
        0 < math.prod(shape or ()) <= _MOST_ELEMENTS, "the kernels take no empty tensor, nor one past 2^34 elements"
    )
    require(value.dtype in (*CASTS, *NIBBLES, DataType.INT64), "there is no kernel for its type")
    passes = value.is_graph_input() or value.is_graph_output()
    require(value.dtype not in NIBBLES or not passes, "a 4-bit tensor cannot be an input or an output")


def _outside(value: ir.Value) -> Tensor:
    """A caller's array, or one that passes between stages."""
    shape, dtype = static_shape(value) or (), value.dtype or DataType.UNDEFINED
    order = declared_order(value) or identity(len(shape))
    view = View.contiguous(permute(shape, order)).transposed(inverse(order))
    return Tensor(Block(name_of(value), math.prod(shape) * element_bytes(dtype), outside=True), view, dtype)
