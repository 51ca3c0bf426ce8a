"""Matrix products, the convolutions that are no more than that, and quantisation."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeVar

import onnx_ir as ir
from onnx_ir import DataType

from workbench.backends.cpu.tensor import _functions as fn
from workbench.backends.cpu.tensor._formula import Expr
from workbench.backends.cpu.tensor._fusion import Fusion
from workbench.backends.cpu.tensor._multiply import multiply, multiply_integers
from workbench.backends.cpu.tensor._operators import axis_of, floats, lowers
from workbench.backends.cpu.tensor._tensors import Quantised, Tensor, Value, common_shape, require
from workbench.backends.cpu.tensor._view import Shape
from workbench.graph._quantisation import BYTES, NARROW, bounds_of, patch_axes

V = TypeVar("V", bound=Value)
_QUANTISED = (*NARROW, DataType.INT16, DataType.UINT16)
_FEWEST_PIXELS = 64  # for vectors to run along the pixels


# Quantisation


def _spread(f: Fusion, parameter: Value, shape: Shape, axis: int, block: int = 0) -> Tensor:
    """A scale or a zero point, for each element."""
    tensor = f.plain(parameter)
    if math.prod(tensor.shape) == 1:
        return f.broadcast(f.reshape(tensor, ()), shape)
    axis = axis_of(axis, len(shape))
    before, size, after = shape[:axis], shape[axis], shape[axis + 1 :]
    if not block:
        require(tensor.shape == (size,), "its scale or zero point does not fit its axis")
        return f.broadcast(f.reshape(tensor, (size, *[1] * len(after))), shape)
    blocks = -(-size // max(block, 1))
    require(block > 0 and tensor.shape == (*before, blocks, *after), "its scale or zero point does not fit its blocks")
    block = min(block, size)
    repeated = f.broadcast(f.reshape(tensor, (*before, blocks, 1, *after)), (*before, blocks, block, *after))
    whole = f.reshape(repeated, (*before, blocks * block, *after))
    return f.slice(whole, axis, range(size)) if size % block else whole


def _parameters(f: Fusion, node: ir.Node, shape: Shape, *given: Value | None) -> list[Tensor | None]:
    axis, block = node.attributes.get_int("axis", 1), node.attributes.get_int("block_size", 0)
    return [_spread(f, each, shape, axis, block) if each else None for each in given]


def _quantised(f: Fusion, x: Value, scale: Value, zero: Value | None, dtype: DataType) -> Tensor:
    floats(x, scale)
    require(dtype in _QUANTISED and (zero is None or zero.dtype == dtype), "there is no kernel for its type")
    low, high = bounds_of(dtype)

    def quantise(x: Expr, scale: Expr, zero: Expr) -> Expr:
        return fn.saturated(x / scale, (low - zero).to_float(), (high - zero).to_float()) + zero

    return f.map(quantise, x, scale, zero or Tensor.number(0, dtype), dtype=dtype)


@lowers("QuantizeLinear")
def _quantize(f: Fusion, node: ir.Node, x: Value, scale: Value, zero: Value | None = None) -> Tensor:
    require(node.attributes.get_int("precision", 0) in (0, DataType.FLOAT), "it divides in another precision")
    scales, zeros = _parameters(f, node, x.shape, scale, zero)
    assert scales is not None
    return _quantised(f, x, scales, zeros, node.outputs[0].dtype or DataType.UNDEFINED)


@lowers("DequantizeLinear")
def _dequantize(f: Fusion, node: ir.Node, x: Value, scale: Value, zero: Value | None = None) -> Quantised:
    floats(scale)
    require(
        x.dtype in (*_QUANTISED, DataType.INT32) and x.dtype == (zero or x).dtype, "there is no kernel for its type"
    )
    return Quantised(f.plain(x), *_parameters(f, node, x.shape, scale, zero))


@lowers("DynamicQuantizeLinear")
def _quantize_dynamically(f: Fusion, _: ir.Node, x: Value) -> list[Tensor]:
    floats(x)
    rows = f.in_rows(f.reshape(x, x.shape or (1,)))  # first each row, so that threads can share the work
    ends = [(op, f.reduce(op, rows)) for op in ("at most", "at least")]
    ends = [(op, f.reshape(each, (math.prod(each.shape),))) for op, each in ends]
    low, high = (f.reshape(f.reduce(op, each), ()) for op, each in ends)

    def step(low: Expr, high: Expr) -> Expr:
        span = high.at_least(0) - low.at_most(0)
        return span.like(1).where(span.equals(0), span / 255)

    scale = f.map(step, low, high)
    zero = f.map(lambda low, scale: fn.saturated(0 - low.at_most(0) / scale, 0, 255), low, scale, dtype=DataType.UINT8)
    return [_quantised(f, x, scale, zero, DataType.UINT8), scale, zero]


def _with_parameters(f: Fusion, x: Value, scale: Value | None, zero: Value | None, axis: int) -> Quantised:
    """An operand of an integer operator, whose parameters may run along its rows or its columns."""
    floats(scale)
    require(x.dtype in BYTES and x.dtype == (zero or x).dtype, "its operands are not bytes")

    def spread(given: Value) -> Tensor:
        if len(given.shape) <= 1:
            return _spread(f, given, x.shape, axis)
        require(common_shape(given.shape, x.shape) == x.shape, "its scale or zero point does not fit its operand")
        return f.broadcast(f.plain(given), x.shape)

    return Quantised(f.plain(x), spread(scale) if scale else None, spread(zero) if zero else None)


# Products


def _matmul_by(f: Fusion, product: Callable[[V, V], Tensor], a: V, b: V) -> Tensor:
    """As NumPy treats vectors."""
    require(a.shape and b.shape, "an operand is a scalar")
    row, column = len(a.shape) == 1, len(b.shape) == 1
    y = product(f.reshape(a, (1, *a.shape)) if row else a, f.reshape(b, (*b.shape, 1)) if column else b)
    return f.reshape(y, (*y.shape[:-2], *y.shape[-2:-1] * (not row), *y.shape[-1:] * (not column)))


@lowers("MatMul")
def _matmul(f: Fusion, _: ir.Node, a: Value, b: Value) -> Tensor:
    floats(a, b)
    return _matmul_by(f, lambda x, y: multiply(f, x, y), a, b)


@lowers("MatMulInteger")
def _matmul_integer(
    f: Fusion, node: ir.Node, a: Value, b: Value, zero_a: Value | None = None, zero_b: Value | None = None
) -> Tensor:
    left, right = _with_parameters(f, a, None, zero_a, -2), _with_parameters(f, b, None, zero_b, -1)
    return _matmul_by(f, lambda x, y: multiply_integers(f, node.name or "", x, y), left, right)


@lowers("QLinearMatMul")
def _qlinear_matmul(f: Fusion, node: ir.Node, *inputs: Value) -> Tensor:
    a, scale_a, zero_a, b, scale_b, zero_b, scale, zero = inputs
    left, right = _with_parameters(f, a, scale_a, zero_a, -2), _with_parameters(f, b, scale_b, zero_b, -1)
    require(math.prod(scale.shape) == math.prod(zero.shape) == 1, "its result has more than one scale")
    return _quantised(f, _matmul(f, node, left, right), f.reshape(scale, ()), f.reshape(zero, ()), zero.dtype)


@lowers("Gemm")
def _gemm(f: Fusion, node: ir.Node, a: Value, b: Value, c: Value | None = None) -> Tensor:
    floats(a, b, c)
    require(len(a.shape) == len(b.shape) == 2, "its operands are not matrices")
    a, b = (f.transpose(x, (1, 0)) if node.attributes.get_int(f"trans{s}", 0) else x for s, x in (("A", a), ("B", b)))
    alpha, beta = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
    y = f.map(lambda y: y * alpha, multiply(f, a, b))
    return f.map(lambda y, c: y + c * beta, y, c) if c and beta else y


def _convolve_by(f: Fusion, product: Callable[[V, V], Tensor], node: ir.Node, x: V, w: V) -> Tensor:
    axes = patch_axes(node, x.shape, w.shape)
    require(axes, "its windows overlap, or it has padding or groups")
    assert axes is not None
    for place, axis in enumerate(axes, 2):
        reach = range(0, axis.extent, axis.stride) if axis.taps == 1 else range(axis.outputs * axis.taps)
        x = f.slice(x, place, reach) if len(reach) < axis.extent else x
    (images, channels), rank, sizes = x.shape[:2], 2 + 2 * len(axes), [axis.outputs for axis in axes]
    pixels, depth = math.prod(sizes), math.prod(w.shape[1:])
    x = f.reshape(x, (images, channels, *(n for axis in axes for n in (axis.outputs, axis.taps))))
    patches = f.reshape(f.transpose(x, (0, *range(2, rank, 2), *range(1, rank, 2))), (images, pixels, depth))
    w = f.reshape(w, (w.shape[0], depth))

    numbers = patches.numbers if isinstance(patches, Quantised) else patches
    in_groups = isinstance(w, Quantised) and any(part.view.varies_along(1) for part in w.parts[1:])
    if pixels >= _FEWEST_PIXELS and numbers.view.is_dense_along(1) and not in_groups:
        y = product(w, f.transpose(patches, (0, 2, 1)))
    else:
        y = f.transpose(product(patches, f.transpose(w, (1, 0))), (0, 2, 1))
    return f.reshape(y, (images, w.shape[0], *sizes))


@lowers("Conv")
def _conv(f: Fusion, node: ir.Node, x: Value, w: Value, bias: Value | None = None) -> Tensor:
    floats(x, w, bias)
    y = _convolve_by(f, lambda a, b: multiply(f, a, b), node, x, w)
    require(bias is None or bias.shape == w.shape[:1], "its bias is not one number for each channel")
    return f.map(Expr.__add__, y, f.reshape(bias, (*bias.shape, *[1] * (len(y.shape) - 2)))) if bias else y


@lowers("ConvInteger")
def _conv_integer(
    f: Fusion, node: ir.Node, x: Value, w: Value, zero_x: Value | None = None, zero_w: Value | None = None
) -> Tensor:
    require(zero_x is None or math.prod(zero_x.shape) == 1, "its input has more than one zero point")
    image, weight = _with_parameters(f, x, None, zero_x, 0), _with_parameters(f, w, None, zero_w, 0)
    return _convolve_by(f, lambda a, b: multiply_integers(f, node.name or "", a, b), node, image, weight)
