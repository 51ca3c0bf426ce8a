"""The products that go to the tensor cores: integer ones, and those with a DequantizeLinear before each operand."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir
from torch import Tensor

from workbench.backends.cuda._kernels import Operand, packed, product
from workbench.graph._nodes import constant, is_op, operand, required, static_shape
from workbench.graph._permutations import last_two_swapped, perm_of
from workbench.graph._quantisation import NARROW, NIBBLES, check_sum, longest_sum, patch_axes

Live = Mapping[ir.Value, Tensor]


@dataclass(frozen=True)
class Factor:
    numbers: ir.Value
    scale: ir.Value | None
    zero: ir.Value | None
    transposed: bool = False
    axis: int = -1  # that its parameters run along
    block: int = 0

    @property
    def parameters(self) -> list[ir.Value]:
        return [value for value in (self.scale, self.zero) if value]

    @property
    def is_uniform(self) -> bool:
        return all(math.prod(_shape(value)) == 1 for value in self.parameters)

    @property
    def kind(self) -> tuple[ir.DataType, bool]:
        return self.numbers.dtype or ir.DataType.UNDEFINED, self.zero is not None

    def operand(self, live: Live, is_weight: bool = False) -> Operand:
        """A convolution's weight is a matrix too."""

        def arranged(x: Tensor) -> Tensor:
            x = x.flatten(1) if is_weight else x
            return x.mT if self.transposed else x

        def parameter(value: ir.Value | None) -> Tensor | None:
            if value is None:
                return None
            return arranged(live[value]) if self.block and not self.is_uniform else live[value].reshape(1, -1)

        return Operand(arranged(live[self.numbers]), parameter(self.scale), parameter(self.zero))


@dataclass(frozen=True)
class IntegerProduct:
    node: ir.Node
    left: Factor
    right: Factor

    @classmethod
    def of(cls, node: ir.Node) -> IntegerProduct | None:
        if not is_op(node, "Conv", "Gemm", "MatMul", "MatMulInteger"):
            return None
        left, right = _factor(node, 0), _factor(node, 1)
        if not left or not right or not left.is_uniform or not (found := cls(node, left, right))._fits():
            return None
        if is_op(node, "MatMulInteger"):
            check_sum(node.name or "", found._depth, left.kind, right.kind)
        return found if (found._group or found._depth) <= longest_sum(left.kind, right.kind) else None

    @property
    def weight(self) -> list[ir.Value]:
        """The right operand's values, if all are constants. They are then prepared once, at collection."""
        values = [self.right.numbers, *self.right.parameters]
        return values if all(map(constant, values)) else []

    @property
    def reads(self) -> list[ir.Value]:
        right = [] if self.weight else [self.right.numbers, *self.right.parameters]
        bias = None if is_op(self.node, "MatMulInteger") else operand(self.node, 2)
        return [self.left.numbers, *self.left.parameters, *right, *([bias] if bias else [])]

    def bind(self, constants: Live) -> Callable[[Live], Tensor]:
        node, is_conv, ready = self.node, is_op(self.node, "Conv"), None
        if self.weight:
            ready = self.right.operand(constants, is_conv)
            nibbles = self.right.numbers.dtype in NIBBLES and ready.numbers.ndim == 2
            numbers = packed(ready.numbers) if nibbles else ready.numbers.mT.contiguous().mT
            ready = replace(ready, numbers=numbers, nibbles=nibbles)
        alpha, beta = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
        bias = None if is_op(node, "MatMulInteger") or not beta else operand(node, 2)

        def run(live: Live) -> Tensor:
            a = self.left.operand(live)
            a = replace(a, numbers=a.numbers.movedim(1, -1)) if is_conv else a
            y = product(a, ready or self.right.operand(live, is_conv), self._group)
            y = y if alpha == 1 else y * alpha
            y = y.add(live[bias], alpha=beta) if bias else y
            return y.movedim(-1, 1) if is_conv else y

        return run

    @property
    def _depth(self) -> int:
        return _shape(self.node.inputs[0])[1 if is_op(self.node, "Conv") else -1 - self.left.transposed]

    @property
    def _group(self) -> int | None:
        return None if self.right.is_uniform else self.right.block or None

    def _fits(self) -> bool:
        """The kernel checks nothing."""
        right, a, b = self.right, _shape(self.left.numbers), list(_shape(self.right.numbers))
        if is_op(self.node, "Conv"):
            axes = patch_axes(self.node, a, b)
            if not axes or any(axis.stride > 1 for axis in axes):
                return False
            b = b[:2]
        if min(len(a), len(b)) < 2 or b[inner := len(b) - 2 + right.transposed] != self._depth:
            return False
        if right.is_uniform:
            return True
        across, axis = 2 * len(b) - 3 - inner, right.axis % len(_shape(right.numbers))
        if not right.block:
            return axis == across and all(_shape(value) == (b[across],) for value in right.parameters)
        b[inner] = -(-b[inner] // right.block)
        whole_bytes = right.block > 0 and right.block % 2 == 0
        return whole_bytes and axis == inner < len(b) == 2 and all([*_shape(v)[:2]] == b for v in right.parameters)


def _factor(node: ir.Node, position: int) -> Factor | None:
    value = required(node, position)
    transposed = bool(node.attributes.get_int(f"trans{'AB'[position]}", 0)) or (position == 1 and is_op(node, "Conv"))
    if is_op(node, "MatMulInteger"):
        return Factor(value, None, operand(node, 2 + position))
    source = value.producer()
    if source and is_op(source, "Reshape") and _shape(required(source, 0)) == _shape(value):
        source = required(source, 0).producer()
    swaps = source and is_op(source, "Transpose") and perm_of(source) == last_two_swapped(len(_shape(value)))
    if source and swaps and not is_op(node, "Conv"):
        source, transposed = required(source, 0).producer(), not transposed
    if source is None or not is_op(source, "DequantizeLinear") or value.dtype != ir.DataType.FLOAT:
        return None
    numbers, given = required(source, 0), source.attributes
    found = Factor(
        numbers,
        source.inputs[1],
        operand(source, 2),
        transposed,
        given.get_int("axis", 1),
        given.get_int("block_size", 0),
    )
    return found if numbers.dtype in NARROW else None


def _shape(value: ir.Value | None) -> tuple[int, ...]:
    return static_shape(value) or ()
