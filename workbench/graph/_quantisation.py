"""Integer types, and what the passes, the quantiser and the kernels must agree on about them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir import DataType

from workbench._arithmetic import ceil_div
from workbench._errors import WorkbenchError
from workbench.graph._nodes import attributes, constant, is_op, operand, required, static_shape
from workbench.graph._window import Axis, spread_axes, window_axes

BYTES, NIBBLES = (DataType.INT8, DataType.UINT8), (DataType.INT4, DataType.UINT4)
NARROW = (*BYTES, *NIBBLES)
HALVES = (DataType.FLOAT16, DataType.BFLOAT16)
_MOST_TAPS, _MOST_SPAN, _MOST_SHIFTS = 11, 48, 16  # beyond these the unrolled code grows too long
_FEWEST_IN_A_GROUP = 4  # output channels. With two, integers took over twice as long as floats, with and without VNNI
_LONG_SUM = 256  # inputs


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


def is_small_window(axes: Sequence[Axis]) -> bool:
    """Whether the depthwise kernel for bytes takes it."""
    return len(axes) <= 2 and all(a.taps <= _MOST_TAPS and max(a.span, a.before, a.after) <= _MOST_SPAN for a in axes)


def why_no_integers(node: ir.Node) -> str | None:
    """For a convolution, whatever its operands' types. Unknown sizes are no reason."""
    weight, groups = static_shape(node.inputs[1]), node.attributes.get_int("group", 1)
    if weight is None or len(weight) < 3:
        return "its weight's shape is not known"
    try:
        axes = (window_axes if is_op(node, "Conv") else spread_axes)(
            [2**20] * len(weight[2:]), weight[2:], attributes(node)
        )
    except ValueError as error:
        return str(error)
    if is_op(node, "Conv") and groups > 1 and weight[:2] == (groups, 1):
        return None if is_small_window(axes) else "its window is too large for the integer kernel, or has three axes"
    if is_op(node, "Conv"):
        is_narrow = groups > 1 and weight[0] < _FEWEST_IN_A_GROUP * groups
        return "groups of so few channels have been measured to be slower in integers" if is_narrow else None
    shifts = math.prod(ceil_div(axis.taps, axis.stride) for axis in axes)
    fits = groups == 1 and shifts <= _MOST_SHIFTS and all(axis.dilation == 1 for axis in axes)
    return None if fits else "in integers, a ConvTranspose has no groups, no dilation and little overlap"


def has_integer_form(node: ir.Node) -> bool:
    """Whether a convolution reads bytes and constant bytes, with scales that can be taken out of its sums."""
    image, weight = (dequantising(node.inputs[at]) for at in (0, 1))
    if not image or not weight or weight is not required(node, 1).producer() or not constant(weight.inputs[0]):
        return False
    if any(
        required(each, 0).dtype not in BYTES or each.attributes.get_int("block_size", 0) for each in (image, weight)
    ):
        return False
    shape, groups = static_shape(weight.inputs[0]) or (), node.attributes.get_int("group", 1)

    def runs_along(source: ir.Node, axis: int) -> bool:
        return source.attributes.get_int("axis", 1) in (axis, axis - len(shape))

    each_alone = is_op(node, "Conv") and shape[:2] == (groups, 1) and image is required(node, 0).producer()
    fits = has_one_scale(image) or (each_alone and runs_along(image, 1))
    by_channel = runs_along(weight, int(is_op(node, "ConvTranspose")))
    return fits and (by_channel or has_one_scale(weight)) and not why_no_integers(node)


def has_one_scale(node: ir.Node) -> bool:
    """Of a QuantizeLinear or a DequantizeLinear."""
    return all(static_shape(value) in ((), (1,)) for at in (1, 2) if (value := operand(node, at)))


def dequantising(value: ir.Value | None, others: Sequence[str] = ()) -> ir.Node | None:
    """The DequantizeLinear that it comes from, by moving or picking alone, or through these other operators."""
    while value and (node := value.producer()):
        if not is_op(node, "Flatten", "MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze", *others):
            return node if is_op(node, "DequantizeLinear") else None
        value = node.inputs[0]
    return None


def words_together(inputs: int, is_window: bool) -> int:
    """Of four bytes each: how many our kernels add up in 16 bits, without VNNI, if the weights are small enough.

    Two take three quarters of the multiplications that one does, and four take five eighths.
    """
    if is_window:
        return 1 if inputs % 8 else 2
    return 1 if inputs % 16 or inputs < _LONG_SUM else 4
