"""The operators that run in PyTorch. A 4-bit tensor takes a byte for each number."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from workbench.backends import _torch_ops
from workbench.backends._torch_ops import Given
from workbench.graph._nodes import attributes, static_shape
from workbench.graph._quantisation import bounds_of

TYPES: dict[ir.DataType | None, torch.dtype] = {
    ir.DataType.BOOL: torch.bool,
    ir.DataType.FLOAT: torch.float32,
    ir.DataType.FLOAT16: torch.float16,
    ir.DataType.INT4: torch.int8,
    ir.DataType.INT8: torch.int8,
    ir.DataType.INT32: torch.int32,
    ir.DataType.INT64: torch.int64,
    ir.DataType.UINT4: torch.uint8,
    ir.DataType.UINT8: torch.uint8,
}


def _spread(given: Given, parameter: Tensor, x: Tensor) -> Tensor:
    if parameter.numel() == 1:
        return parameter.reshape(())
    axis = given.get("axis", 1) % x.ndim
    if block := given.get("block_size"):
        return parameter.repeat_interleave(min(block, x.shape[axis]), axis).narrow(axis, 0, x.shape[axis])
    return parameter.reshape(-1, *[1] * (x.ndim - 1 - axis))


def _quantize(given: Given, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    steps = torch.round(x.float() / _spread(given, scale, x)) + (0 if zero is None else _spread(given, zero, x))
    return steps.clamp(*bounds_of(given["result"].dtype)).to(TYPES[given["result"].dtype])


def _dequantize(given: Given, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    return (x.int() - (0 if zero is None else _spread(given, zero, x))).to(scale.dtype) * _spread(given, scale, x)


def _quantize_dynamically(_: Given, x: Tensor) -> Sequence[Tensor]:
    low, high = x.min().clamp(max=0), x.max().clamp(min=0)
    scale = torch.where(high == low, 1, (high - low) / 255)
    zero = torch.round(-low / scale).clamp(0, 255)
    return (torch.round(x / scale) + zero).clamp(0, 255).byte(), scale, zero.byte()


def _clip(given: Given, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    for side, bound in ((torch.clamp_min, given.get("min", low)), (torch.clamp_max, given.get("max", high))):
        x = x if bound is None else side(x, bound)
    return x


def _gather(given: Given, x: Tensor, indices: Tensor) -> Tensor:
    size = x.shape[axis := given.get("axis", 0) % x.ndim]
    if not x.is_meta and ((indices < -size) | (indices >= size)).any():  # on a GPU it would end the process's context
        raise IndexError(f"an index is out of range for an axis of {size}")
    return x.index_select(axis, indices.reshape(-1) % size).reshape(
        (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    )


def _folding(pair: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda _, *operands: functools.reduce(pair, operands)


OPERATORS: dict[str, Callable[..., Tensor | Sequence[Tensor]]] = {
    **_torch_ops.OPERATORS,
    "Cast": lambda given, x: x.to(TYPES[ir.DataType(given["to"])]),
    "Clip": _clip,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "Gather": _gather,
    "IsNaN": lambda _, x: x.isnan(),
    "Max": _folding(torch.maximum),
    "Min": _folding(torch.minimum),
    "QuantizeLinear": _quantize,
    "Reshape": lambda given, x, _=None: x.reshape(static_shape(given["result"])),
    "Round": lambda _, x: x.round(),
}


def operator_for(node: ir.Node) -> Callable[..., Any]:
    assert node.graph is not None
    more = {"opset": node.graph.opset_imports[""], "outputs": len(node.outputs), "result": node.outputs[0]}
    return functools.partial(OPERATORS[node.op_type], attributes(node) | more)
