"""Into integers and out of them."""

from __future__ import annotations

import functools
import math

import onnx_ir as ir
from onnx_ir import DataType

from workbench._arithmetic import ceil_div
from workbench.graph._quantisation import BYTES, NARROW, bounds_of
from workbench.lower._formula import Expr
from workbench.lower._fusion import Fusion
from workbench.lower._operands import Elements, Operand, Quantised, common_shape, require
from workbench.lower._view import Shape
from workbench.lower.operators._table import axis_of, floats, lowers

_QUANTISED = (*NARROW, DataType.INT16, DataType.UINT16)
_DEEPEST = 4  # terms that a factor passes through


def _spread(f: Fusion, parameter: Operand, shape: Shape, axis: int, block: int = 0) -> Elements:
    """A scale or a zero point, for each element."""
    tensor = f.plain(parameter)
    if math.prod(tensor.shape) == 1:
        return f.broadcast(f.reshape(tensor, ()), shape)
    axis = axis_of(axis, len(shape))
    before, size, after = shape[:axis], shape[axis], shape[axis + 1 :]
    if not block:
        require(tensor.shape == (size,), "its scale or zero point does not fit its axis")
        return f.broadcast(f.reshape(tensor, (size, *[1] * len(after))), shape)
    blocks = ceil_div(size, max(block, 1))
    require(block > 0 and tensor.shape == (*before, blocks, *after), "its scale or zero point does not fit its blocks")
    block = min(block, size)
    repeated = f.broadcast(f.reshape(tensor, (*before, blocks, 1, *after)), (*before, blocks, block, *after))
    whole = f.reshape(repeated, (*before, blocks * block, *after))
    return f.slice(whole, axis, range(size)) if size % block else whole


def _parameters(f: Fusion, node: ir.Node, shape: Shape, *given: Operand | None) -> list[Elements | None]:
    axis, block = node.attributes.get_int("axis", 1), node.attributes.get_int("block_size", 0)
    return [_spread(f, each, shape, axis, block) if each else None for each in given]


def _saturated(x: Expr, low: Expr | int, high: Expr | int) -> Expr:
    """The nearest integer within these small whole bounds. A NaN gives `low`."""
    return x.like(low).at_least(x).at_most(high).nearest()


def _times(x: Expr, factor: Expr) -> Expr:
    """With the factor moved into the scales, where it is applied once for each channel. So requantising a sum and its
    bias is one multiply-add. It rounds otherwise than dividing would, but so does any way to add up a product."""

    def terms(x: Expr, factor: Expr, depth: int) -> list[tuple[Expr, Expr]]:
        if depth and x.op == "+":
            return [term for operand in x.operands for term in terms(operand, factor, depth - 1)]
        if depth and x.op == "*" and not x.formula.follows_integer_sums(scale := x.operands[1]):
            return terms(x.operands[0], scale * factor, depth - 1)
        return [(x, factor)]

    (first, own), *others = sorted(terms(x, factor, _DEEPEST), key=lambda term: x.formula.follows_integer_sums(term[0]))
    return functools.reduce(lambda total, term: term[0].times_plus(term[1], total), others, first * own)


def quantised(f: Fusion, x: Operand, scale: Operand, zero: Operand | None, dtype: DataType) -> Elements:
    floats(x, scale)
    require(dtype in _QUANTISED and (zero is None or zero.dtype == dtype), "there is no kernel for its type")
    low, high = bounds_of(dtype)

    def quantise(x: Expr, scale: Expr, zero: Expr) -> Expr:
        steps = _times(x, 1 / scale) if x.formula.follows_integer_sums(x) else x / scale
        if dtype.is_signed():
            return _saturated(steps, (low - zero).to("float32"), (high - zero).to("float32")) + zero
        return (steps.at_most((high - zero).to("float32")).nearest() + zero).at_least(0)

    return f.map(quantise, x, scale, zero or Elements.number(0, dtype), dtype=dtype)


@lowers("QuantizeLinear")
def _quantize(f: Fusion, node: ir.Node, x: Operand, scale: Operand, zero: Operand | None = None) -> Elements:
    require(node.attributes.get_int("precision", 0) in (0, DataType.FLOAT), "it divides in another precision")
    scales, zeros = _parameters(f, node, x.shape, scale, zero)
    assert scales is not None
    return quantised(f, x, scales, zeros, node.outputs[0].dtype or DataType.UNDEFINED)


@lowers("DequantizeLinear")
def _dequantize(f: Fusion, node: ir.Node, x: Operand, scale: Operand, zero: Operand | None = None) -> Quantised:
    floats(scale)
    require(
        x.dtype in (*_QUANTISED, DataType.INT32) and x.dtype == (zero or x).dtype, "there is no kernel for its type"
    )
    return Quantised(f.plain(x), *_parameters(f, node, x.shape, scale, zero))


@lowers("DynamicQuantizeLinear")
def _quantize_dynamically(f: Fusion, _: ir.Node, x: Operand) -> list[Elements]:
    floats(x)
    rows = f.in_rows(f.reshape(x, x.shape or (1,)))  # first each row, so that threads can share the work
    ends = [(op, f.reduce(op, rows)) for op in ("min", "max")]
    ends = [(op, f.reshape(each, (math.prod(each.shape),))) for op, each in ends]
    low, high = (f.reshape(f.reduce(op, each), ()) for op, each in ends)

    def step(low: Expr, high: Expr) -> Expr:
        span = high.at_least(0) - low.at_most(0)
        return span.like(1).where(span.equals(0), span / 255)

    scale = f.map(step, low, high)
    zero = f.map(lambda low, scale: _saturated(0 - low.at_most(0) / scale, 0, 255), low, scale, dtype=DataType.UINT8)
    return [quantised(f, x, scale, zero, DataType.UINT8), scale, zero]


def with_parameters(f: Fusion, x: Operand, scale: Operand | None, zero: Operand | None, axis: int) -> Quantised:
    """An operand of an integer operator, whose parameters may run along its rows or its columns."""
    floats(scale)
    require(x.dtype in BYTES and x.dtype == (zero or x).dtype, "its operands are not bytes")

    def spread(given: Operand) -> Elements:
        if len(given.shape) <= 1:
            return _spread(f, given, x.shape, axis)
        require(common_shape(given.shape, x.shape) == x.shape, "its scale or zero point does not fit its operand")
        return f.broadcast(f.plain(given), x.shape)

    return Quantised(f.plain(x), spread(scale) if scale else None, spread(zero) if zero else None)
