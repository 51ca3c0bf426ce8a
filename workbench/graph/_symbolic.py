"""Following sizes through a graph: the shape of each value, and the elements of those that are computed from shapes.

ONNX's inference stops at a size that is neither a number nor a name. Here such a size is a polynomial, or an unknown
that stands for how it was computed, so that sizes which are computed alike are equal.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from workbench.graph._disputes import runs_backward_to_the_start
from workbench.graph._nodes import BROADCASTING_OPS, argument, attributes, constant, is_op, name_of, operand, subgraphs
from workbench.graph._shapes import infer_node, is_settled, trusted_names
from workbench.graph._sizes import Polynomial, Size, Unknown, alone, is_natural, quotient

Sizes = tuple[Size, ...]
_FOLLOWED_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)
_MOST_ELEMENTS, END = 64, 2**31 - 1
_INVALID = (ValueError, LookupError, TypeError, OverflowError)  # such a node teaches nothing
_WINDOW_OPS = ("AveragePool", "Conv", "ConvTranspose", "MaxPool")


class Facts:
    """Show it the nodes of one graph in order."""

    def __init__(self, graph: ir.Graph, opset: int) -> None:
        self._opset, self._names = opset, trusted_names(graph)
        self.shapes: dict[ir.Value, Sizes | None] = {}
        self.elements: dict[ir.Value, np.ndarray | None] = {}  # arrays of Size
        self._unknowns: dict[Hashable, Polynomial] = {}
        self._members: dict[Size, frozenset[Size]] = {}  # of the unknowns that stand for a broadcast

    def shape(self, value: ir.Value | None) -> Sizes | None:
        if value is not None and value not in self.shapes:
            self.shapes[value] = self._declared(value)
        return None if value is None else self.shapes[value]

    def content(self, value: ir.Value | None) -> np.ndarray | None:
        if value is not None and value not in self.elements:
            recipe = constant(value)
            small = recipe and recipe.is_at_hand and recipe.dtype in _FOLLOWED_TYPES
            self.elements[value] = recipe.evaluate().astype(np.int64).astype(object) if recipe and small else None
        return None if value is None else self.elements[value]

    def is_computed(self, value: ir.Value | None) -> bool:
        """Whether its elements have been followed, and it is no constant."""
        return value is not None and self.elements.get(value) is not None and constant(value) is None

    def visit(self, node: ir.Node) -> None:
        if node.domain or not node.outputs or any(subgraphs(node)):
            return
        if self.follow(node) is None and not self._is_settled(node):
            with contextlib.suppress(*_INVALID):
                own = self._shape_of(node)
                self.shapes |= self._inferred(node) if own is None else {node.outputs[0]: tuple(own)}

    def follow(self, node: ir.Node) -> np.ndarray | None:
        """The elements of a standard node's result, where they can be told. Unlike `visit`, it infers no shape."""
        with contextlib.suppress(*_INVALID):
            if (content := self._content_of(node)) is not None and np.size(content) <= _MOST_ELEMENTS:
                result = node.outputs[0]
                self.elements[result], self.shapes[result] = np.asarray(content, object), np.shape(content)
                return self.elements[result]
        return None

    def _is_settled(self, node: ir.Node) -> bool:
        return all(is_settled(value, self._names) for value in node.outputs if value.name)

    def _is_size(self, size: Size) -> bool:
        return is_natural(size)

    def _unknown(self, *key: Hashable) -> Polynomial:
        return self._unknowns.setdefault(key, alone(Unknown(f"?{len(self._unknowns)}")))

    def _declared(self, value: ir.Value) -> Sizes | None:
        if value.shape is None or not isinstance(value.type, ir.TensorType | None):
            return None
        names = [
            str(dim) if isinstance(dim, ir.SymbolicDim) and dim.value in self._names else None for dim in value.shape
        ]
        return tuple(
            dim if isinstance(dim, int) and dim >= 0 else self._unknown(names[axis] or (value, axis))
            for axis, dim in enumerate(value.shape)
        )

    # Elements

    def _content_of(self, node: ir.Node) -> Any:
        given = attributes(node)
        if is_op(node, "Shape", "Size"):
            if (shape := self.shape(node.inputs[0])) is None:
                return None
            return (
                math.prod(shape)
                if is_op(node, "Size")
                else np.array(shape[given.get("start") : given.get("end")], object)
            )
        operands: list[Any] = [self.content(value) for value in node.inputs if value]
        if not operands or any(each is None for each in operands) or is_op(node, "ConstantOfShape", "Expand", "Range"):
            return None
        x, *others = operands
        match node.op_type:
            case "Cast":
                return self._as_type(x, given["to"])
            case "Identity":
                return x
            case "Gather":
                return np.take(x, others[0].astype(np.int64), given.get("axis", 0))
            case "Concat":
                return np.concatenate(operands, given["axis"])
            case "Unsqueeze":
                return np.expand_dims(x, tuple(self._integers(node, "axes", 1)))
            case "Squeeze":
                return np.squeeze(x, tuple(self._integers(node, "axes", 1, ())) or None)
            case "Reshape":
                return x.reshape(others[0].astype(np.int64)) if all(others[0]) else None
            case "Slice" if x.ndim == 1:
                ((_, start, end, step),) = self._bounds(node)
                return x[max(start, -len(x)) : end : step]
            case "Add" | "Sub" | "Mul":
                result = getattr(np, {"Add": "add", "Sub": "subtract", "Mul": "multiply"}[node.op_type])(*operands)
                may_wrap = any(isinstance(n, int) and abs(n) > END for n in np.ravel(result))
                return None if may_wrap else self._as_type(result, node.outputs[0].dtype)
            case "Div":
                return np.frompyfunc(self._divided, 2, 1)(*operands)
            case "Equal":
                return np.frompyfunc(_equal, 2, 1)(*operands)
            case "Where":
                return np.where(x.astype(np.int64), *others)
        return None

    def _as_type(self, content: Any, dtype: int | None) -> Any:
        if dtype == ir.DataType.INT32:
            return np.frompyfunc(self._wrapped, 1, 1)(content)
        return content if dtype == ir.DataType.INT64 else None

    def _wrapped(self, size: Size) -> Size:
        """In 32 bits, a size that is not known to fit may be any number, even a negative one."""
        fits = isinstance(size, int) and abs(size) <= END
        return size if fits else self._unknown("wrapped", size) - self._unknown("wrapped below", size)

    def _divided(self, size: Size, divisor: Size) -> Size:
        if not (is_natural(size) and is_natural(divisor) and divisor):
            raise ValueError
        exact = size // divisor if isinstance(size, int) and isinstance(divisor, int) else quotient(size, divisor)
        return self._unknown("//", size, divisor) if exact is None else exact

    def _integers(self, node: ir.Node, name: str, index: int, default: Any = None) -> list[Any]:
        """Raises TypeError for an argument that is not known."""
        given: Any = argument(node, name, index, default)
        given = self.content(operand(node, index)) if given is None else given
        return list(given.ravel().tolist() if isinstance(given, np.ndarray) else given)

    def _bounds(self, node: ir.Node) -> list[tuple[Any, ...]]:
        starts, ends = self._integers(node, "starts", 1), self._integers(node, "ends", 2)
        axes, steps = (
            self._integers(node, "axes", 3, range(len(starts))),
            self._integers(node, "steps", 4, [1] * len(starts)),
        )
        if any(map(runs_backward_to_the_start, ends, steps)):
            raise ValueError
        return list(zip(axes, starts, ends, steps, strict=True))

    # Shapes

    def _shape_of(self, node: ir.Node) -> Sequence[Size] | None:
        """For the operators that ONNX's inference is weak on."""
        source = self.shape(node.inputs[0]) if node.inputs else None
        target = self.content(node.inputs[-1]) if node.inputs else None
        if is_op(node, *BROADCASTING_OPS) and self._opset >= 7:
            return self._broadcast([self.shape(value) for value in node.inputs])
        if is_op(node, "ConstantOfShape", "Expand") and target is not None and all(map(self._is_size, target)):
            return self._broadcast([source, tuple(target)]) if is_op(node, "Expand") else tuple(target)
        if is_op(node, "Reshape") and target is not None:
            return self._reshaped(node, source, list(target))
        if is_op(node, "Range"):
            start, limit, step = (None if (each := self.content(v)) is None else each.item() for v in node.inputs)
            count = None if step != 1 or start is None or limit is None else limit - start
            return [count] if count is not None and self._is_size(count) else None
        if is_op(node, "Slice") and source is not None:
            return self._sliced(node, list(source))
        if is_op(node, "Concat") and source is not None and all(shapes := [self.shape(value) for value in node.inputs]):
            return self._joined(list(filter(None, shapes)), node.attributes["axis"].value)
        return None

    def _joined(self, shapes: Sequence[Sizes], axis: int) -> list[Size]:
        """ONNX Runtime lets an empty operand have any sizes. So it is not known that the others are the first's."""
        joined: list[Size] = []
        for sizes in zip(*shapes, strict=True):
            fixed = [size for size in sizes if isinstance(size, int)]
            joined.append(sizes[0] if len(set(sizes)) == 1 else max(fixed, default=self._unknown("joined", sizes)))
        joined[axis] = sum(shape[axis] for shape in shapes)
        return joined

    def _broadcast(self, shapes: Sequence[Sizes | None]) -> Sizes | None:
        if any(shape is None for shape in shapes):
            return None
        result: list[Size] = []
        for sizes in itertools.zip_longest(*(reversed(shape or ()) for shape in shapes), fillvalue=1):
            members = frozenset().union(*(self._members.get(size, {size}) for size in sizes)) - {1}
            if (known := next((size for size in members if isinstance(size, int)), None)) is None and len(members) > 1:
                self._members[known := self._unknown("broadcast", members)] = members  # type: ignore[assignment]
            result.append(next(iter(members), 1) if known is None else known)
        return tuple(reversed(result))

    def _reshaped(self, node: ir.Node, source: Sizes | None, target: list[Size]) -> list[Size] | None:
        if not all(size == -1 or self._is_size(size) for size in target):
            return None
        for axis, size in enumerate(target):
            if size == 0 and not node.attributes.get_int("allowzero", 0):
                target[axis] = source[axis] if source else self._unknown(node, axis)
        if -1 in target:
            total, rest = (
                math.prod(source) if source is not None else self._unknown(node),
                math.prod(n for n in target if n != -1),
            )
            target[target.index(-1)] = self._divided(total, rest)
        return target

    def _sliced(self, node: ir.Node, shape: list[Size]) -> list[Size]:
        for axis, start, end, step in self._bounds(node):
            size = shape[axis]
            if all(isinstance(each, int) for each in (size, start, end, step)):
                shape[axis] = len(range(size)[max(start, -size) : end : step])
            elif (start, step) != (0, 1) or not (end == size or (isinstance(end, int) and end >= END)):
                shape[axis] = self._unknown("slice", size, start, end, step)
        return shape

    def _inferred(self, node: ir.Node) -> dict[ir.Value, Sizes | None]:
        """By ONNX, with a name for each size."""
        inputs, names = [value for value in node.inputs if value], dict[Size, str]()

        def type_of(value: ir.Value) -> onnx.TypeProto:
            if not isinstance(value.type, ir.TensorType):
                raise TypeError
            shape = self.shape(value)
            dims = [n if isinstance(n, int) else names.setdefault(n, f"size{len(names)}") for n in shape or ()]
            return onnx.helper.make_tensor_type_proto(value.type.dtype, None if shape is None else dims)

        found = infer_node(node, {name_of(value): type_of(value) for value in inputs}, self._opset)
        sizes = {name: size for size, name in names.items()}

        def size_of(value: ir.Value, axis: int, dim: onnx.TensorShapeProto.Dimension) -> Size:
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                return dim.dim_value
            return sizes.get(dim.dim_param) or self._slid(node, axis) or self._unknown(value, axis)

        return {
            value: tuple(size_of(value, axis, dim) for axis, dim in enumerate(proto.tensor_type.shape.dim))
            for value, proto in found.items()
            if proto.tensor_type.HasField("shape")
        }

    def _slid(self, node: ir.Node, axis: int) -> Size | None:
        """Of a window along an axis of unknown size."""
        if not is_op(node, *_WINDOW_OPS) or not (source := self.shape(node.inputs[0])):
            return None
        given, count, at = attributes(node), len(source) - 2, axis - 2
        taps = given.get("kernel_shape") or (self.shape(operand(node, 1)) or ())[2:]
        if (
            axis < 2
            or len(taps) != count
            or given.get("auto_pad", "NOTSET") != "NOTSET"
            or is_op(node, "ConvTranspose")
        ):
            return None
        stride, dilation = (given.get(name, [1] * count)[at] for name in ("strides", "dilations"))
        growth = sum(given.get("pads", [0] * 2 * count)[at::count]) - (taps[at] - 1) * dilation
        return (
            source[axis]
            if (stride, growth) == (1, 0)
            else self._unknown("window", source[axis], growth, stride, given.get("ceil_mode") and node)
        )


def _equal(a: Size, b: Size) -> int:
    """Raises ValueError if there is no telling."""
    if isinstance(difference := a - b, int):
        return int(difference == 0)
    if is_natural(difference - 1) or is_natural(-1 - difference):
        return 0
    raise ValueError
