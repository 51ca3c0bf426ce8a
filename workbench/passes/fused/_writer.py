"""Writing the nodes that stand for a fused one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType, Value

from workbench.constants._recipe import Recipe, from_array
from workbench.graph._nodes import dims_of, is_used, rank
from workbench.graph._shapes import refine_shapes
from workbench.passes._editor import Editor

T = TypeVar("T")
Operand = Value | Recipe | float | Sequence[int] | None
MISFIT = "its operands do not fit together"
_FLOATS = (DataType.FLOAT, DataType.FLOAT16, DataType.BFLOAT16, DataType.DOUBLE)
_AXES_AS_INPUT = {"ReduceMax": 18, "ReduceMean": 18, "ReduceSum": 13, "Squeeze": 13, "Unsqueeze": 13}  # from this opset


class NotCoveredError(Exception):
    """With the reason."""


def require(condition: object, reason: str = MISFIT) -> None:
    if not condition:
        raise NotCoveredError(reason)


def float_type(node: ir.Node) -> DataType | None:
    """The one that a fused node computes in."""
    return next((x.dtype for x in (*node.inputs, *node.outputs[:1]) if x and x.dtype in _FLOATS), None)


def known(value: Value, axis: int) -> int:
    """A size that the expansion has to spell out."""
    dims = dims_of(value) or ()
    if not -len(dims) <= axis < len(dims) or not (size := dims[axis]):
        raise NotCoveredError(f"the size of '{value.name}' along axis {axis} is not known, or is 0")
    return size


def ranked(value: Value, *allowed: int) -> int:
    if (count := rank(value)) is None:
        raise NotCoveredError(f"the rank of '{value.name}' is not known")
    require(not allowed or count in allowed, f"'{value.name}' has {count} axes")
    return count


class Writer:
    """`w("Add", x, 1.0)` puts a node before the fused one, and gives its result with its type and shape inferred.

    A Python float becomes a constant of the node's float type, and integers become int64. In the end the nodes either
    take the fused one's place or are all taken back, so an expansion may decline at any point.
    """

    def __init__(self, node: ir.Node, editor: Editor, padded_cache: bool) -> None:
        self.node, self.opset, self.padded_cache = node, editor.opset, padded_cache
        self._editor, self._written = editor, list[ir.Node]()
        self._shared: dict[Hashable, Any] = editor.seen.setdefault(node.graph, {})
        self._inherited = len(self._shared)

    @property
    def dtype(self) -> DataType:
        if (dtype := float_type(self.node)) is None:
            raise NotCoveredError("its type is not known")
        return dtype

    @property
    def lowest(self) -> float:
        return float(self.dtype.min)

    def wants(self, output: int) -> bool:
        return output < len(self.node.outputs) and is_used(self.node.outputs[output])

    def __call__(self, op_type: str, *operands: Operand, name: str = "", **attributes: Any) -> Value:
        return self.write(op_type, operands, attributes, name).outputs[0]

    def write(
        self, op_type: str, operands: Sequence[Operand], attributes: dict[str, Any], name: str = "", results: int = 1
    ) -> ir.Node:
        if "axes" in attributes and self.opset >= _AXES_AS_INPUT[op_type]:
            operands = *operands, attributes.pop("axes")
        inputs, name = [None if each is None else self.value(each) for each in operands], name or op_type
        new = self._editor.insert(self.node, f"{self.node.name}/{name}", op_type, inputs, attributes, results=results)
        self._written.append(new)
        for value in filter(None, inputs):
            require(value.type, f"the type of '{value.name}' is not known")
        refine_shapes(new, self._editor.model.opset_imports)
        require(new.outputs[0].type)
        return new

    def value(self, operand: Value | Recipe | float | Sequence[int], name: str = "constant") -> Value:
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, Recipe):
            return self._editor.add_constant(self.node, f"{self.node.name}/{name}", operand)
        array = np.asarray(operand)
        array = array.astype(self.dtype.numpy() if array.dtype.kind == "f" else np.int64)
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._shared:
            self._shared[key] = self.value(from_array(array))
        return self._shared[key]

    def once(self, write: Callable[..., T], *arguments: Hashable) -> T:
        """`write(self, *arguments)`, unless an earlier layer has it. Masks and angles are the same in all."""
        if (key := (write, self.dtype, *arguments)) not in self._shared:
            self._shared[key] = write(self, *arguments)
        return self._shared[key]

    def size(self, x: Value, axis: int) -> Value:
        """As an int64 scalar."""
        dims = dims_of(x) or ()
        static = dims[axis] if axis < len(dims) else None
        return self("Gather", self("Shape", x), axis) if static is None else self.value(static)

    def cast(self, x: Value, dtype: DataType) -> Value:
        return x if x.dtype == dtype else self("Cast", x, to=int(dtype))

    def cut(self, x: Value, start: int, stop: int, axis: int = -1, step: int = 1) -> Value:
        return self("Slice", x, [start], [stop], [axis], [step])

    def plus(self, x: Value, bias: Value | None) -> Value:
        return x if bias is None else self("Add", x, bias)

    def finish(self, results: Sequence[Value | None]) -> None:
        """They take the places and the names of the node's outputs. One that nothing reads may be left out."""
        given = {at: value for at, value in enumerate(results) if value and (not at or self.wants(at))}
        for at, old in enumerate(self.node.outputs):
            require(at in given or not is_used(old), f"its output '{old.name}' is needed")
        given = {at: x if x.producer() in self._written else self("Identity", x) for at, x in given.items()}
        for at, old in enumerate(self.node.outputs):
            old.name = old.name if at in given else None  # so that the stand-in below keeps its own
        shapes = {value: value.shape for value in given.values()}
        self._editor.replace(
            self.node, *(given.get(at, given[0]) for at in range(len(self.node.outputs))), keep_names=True
        )
        for value, shape in shapes.items():  # a graph output has just been given the old one's, which is unknown
            value.shape = shape
        last = next(node for node in self._written if given[0] in node.outputs)
        last.name = self.node.name

    def take_back(self) -> None:
        for node in reversed(self._written):
            self._editor.remove(node)
        for key in list(self._shared)[self._inherited :]:
            if isinstance(value := self._shared.pop(key), Value):
                self._editor.drop_if_unused(value)
