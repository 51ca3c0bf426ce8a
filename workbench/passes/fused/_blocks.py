"""Weights that are quantised in blocks. They stay integers, behind a DequantizeLinear."""

from __future__ import annotations

import math

import numpy as np
from onnx_ir import DataType, Value

from workbench._arithmetic import ceil_div
from workbench.constants._recipe import Recipe, elementwise, literal
from workbench.graph._nodes import constant, is_op, static_shape
from workbench.graph._quantisation import NIBBLES
from workbench.passes.fused._table import expands
from workbench.passes.fused._writer import NotCoveredError, Writer, require

_BLOCKS_OPSET = 21
_TYPES = {4: (DataType.UINT4, DataType.INT4), 8: (DataType.UINT8, DataType.INT8)}  # by bits, and whether it is signed


@expands("MatMulNBits", opset=_BLOCKS_OPSET, weight_prepacked=0)
def _matmul(
    w: Writer,
    x: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None,
    groups: Value | None,
    bias: Value | None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # it allows rounding the activations, and never demands it
) -> Value:
    require(groups is None, "g_idx is not covered")
    require(min(K, N, block_size) > 0)
    blocks = ceil_div(K, block_size)

    def columns(value: Value, count: int) -> Recipe:
        """The operator has a row for each output, where MatMul has a column."""
        return _shaped(_weight(value), N, count).transpose(1, 0)

    numbers = _unpacked(columns(packed, blocks * block_size * bits // 8), bits, 0, K, centred=zeros is None)
    require(not zeros or zeros.dtype == DataType.UINT8, "its zero points are not integers")
    zero = _unpacked(columns(zeros, ceil_div(blocks * bits, 8)), bits, 0, blocks) if zeros else None
    weight = _dequantised(w, numbers, columns(scales, blocks), zero, 0, block_size)
    # Without the Reshape, ONNX Runtime's optimiser would fuse the two again, and round the activations to int8.
    return w.plus(w("MatMul", x, w("Reshape", weight, [K, N])), bias)


@expands("GatherBlockQuantized", opset=_BLOCKS_OPSET)
def _gather(
    w: Writer,
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    numbers, scale, zero = _weight(table), _weight(scales), _weight(zeros) if zeros else None
    count = len(numbers.shape)
    require(numbers.dtype in (*NIBBLES, DataType.UINT8), "its table does not hold integers")
    require(-count <= quantize_axis < count == len(scale.shape) and block_size > 0)
    axis = quantize_axis % count
    if numbers.dtype == DataType.UINT8:
        require(axis == count - 1, "its blocks do not run along the axis that is packed")
        numbers = _unpacked(numbers, bits, axis, None, centred=zero is None)
        zero = zero and _unpacked(
            _shaped(zero, *scale.shape[:-1], ceil_div(scale.shape[-1] * bits, 8)), bits, axis, scale.shape[-1]
        )
    return w("Gather", _dequantised(w, numbers, scale, zero, axis, block_size), indices, axis=gather_axis)


def _dequantised(w: Writer, numbers: Recipe, scale: Recipe, zero: Recipe | None, axis: int, block: int) -> Value:
    blocks = tuple(ceil_div(size, block) if at == axis else size for at, size in enumerate(numbers.shape))
    require(scale.shape == blocks and (zero is None or zero.shape == blocks))
    parts = {"quantised": numbers, "scale": scale, "zero": zero}
    operands = [w.value(recipe, name) for name, recipe in parts.items() if recipe]
    return w("DequantizeLinear", *operands, axis=axis, block_size=block)


def _weight(value: Value) -> Recipe:
    """An embedding that is tied to the model's head reads the head's weight through a Reshape."""
    if recipe := constant(value):
        return recipe
    node, shape = value.producer(), static_shape(value)
    if node and is_op(node, "Reshape") and shape and (recipe := constant(node.inputs[0])):
        return _shaped(recipe, *shape)
    raise NotCoveredError(f"'{value.name}' is not a constant")


def _shaped(recipe: Recipe, *shape: int) -> Recipe:
    require(math.prod(recipe.shape) == math.prod(shape))
    return recipe.reshape(*shape)


def _unpacked(packed: Recipe, bits: int, axis: int, count: int | None, centred: bool = False) -> Recipe:
    """The first `count` numbers along an axis of bytes, whose low bits come first.

    Without zero points, the middle of the range stands for 0. `centred` subtracts that, and gives signed numbers.
    """
    require(bits in _TYPES, f"weights of {bits} bits are not covered")
    require(packed.dtype == DataType.UINT8)
    before, size, after = packed.shape[:axis], packed.shape[axis] * 8 // bits, packed.shape[axis + 1 :]
    require((count or 0) <= size)
    if bits == 4:
        shifts = literal([0, 4], np.uint8).reshape(2, *[1] * len(after))
        halves = elementwise(
            "BitShift", [packed.reshape(*before, size // 2, 1, *after), shifts], {"direction": "RIGHT"}
        )
        packed = halves.reshape(*before, size, *after)
    numbers = packed - literal(2 ** (bits - 1), np.uint8) if centred else packed  # it wraps round
    return numbers.cast(_TYPES[bits][centred]).slice(axis, range(count or size))  # the cast keeps the low bits
