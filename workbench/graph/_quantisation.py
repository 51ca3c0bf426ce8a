"""Integer types, and what the passes, the quantiser and the kernels must agree on about them."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir import DataType

from workbench._errors import WorkbenchError
from workbench.graph._nodes import attributes
from workbench.graph._window import Axis, window_axes

BYTES, NIBBLES = (DataType.INT8, DataType.UINT8), (DataType.INT4, DataType.UINT4)
NARROW = (*BYTES, *NIBBLES)


def bounds_of(dtype: DataType) -> tuple[int, int]:
    low = -(2 ** (dtype.bitwidth - 1)) if dtype.is_signed() else 0
    return low, low + 2**dtype.bitwidth - 1


def longest_sum(*operands: tuple[DataType, bool]) -> int:
    """How many products always fit in int32, given each operand's type and whether it has a zero point."""
    largest = 1
    for dtype, has_zero in operands:
        low, high = bounds_of(dtype)
        largest *= high - low if has_zero else max(-low, high)
    return (2**31 - 1) // largest


def check_sum(
    name: str, depth: int, *operands: tuple[DataType, bool], advice: str = "Split it along that axis"
) -> None:
    if depth > (most := longest_sum(*operands)):
        raise WorkbenchError(
            f"'{name}' adds up {depth:,} products, which can overflow int32: the limit is {most:,}. {advice}."
        )


def patch_axes(node: ir.Node, source: Sequence[int], weight: Sequence[int]) -> tuple[Axis, ...] | None:
    """Those of a convolution that is a matrix product: its windows are single pixels, or patches side by side."""
    if not 3 <= len(source) == len(weight) or source[1] != weight[1] or node.attributes.get_int("group", 1) != 1:
        return None
    try:
        axes = window_axes(source[2:], weight[2:], attributes(node))
    except ValueError:
        return None
    apart = all(a.taps == 1 or a.taps == a.span == a.stride for a in axes)
    return axes if apart and not any(a.before or a.after for a in axes) else None
