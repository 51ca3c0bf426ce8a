"""One group in PyTorch, on operands that are tensors. It works a term at a time, so only the Program fuses."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from onnx_ir import DataType
from torch import Tensor
from torch.nn import functional

from workbench.backends.cuda._kernels import Factor, packed, product
from workbench.graph._quantisation import NIBBLES
from workbench.graph._window import Spread
from workbench.lower._formula import ANCHOR, CONSTANT, COUNT, LOAD, REDUCE
from workbench.lower._program import Access, Contraction, Group, Pool, Scan, Window

_ELEMENTS = {"float32": torch.float32, "int32": torch.int32, "int64": torch.int64, "bool": torch.bool}
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {"+": torch.sum, "max": torch.amax, "min": torch.amin}
_OPS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in "abs cos erf exp floor log log1p round sigmoid sin sqrt tanh".split()},
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "negate": operator.neg},
    **{"&": operator.and_, "|": operator.or_, "^": operator.xor, "<<": operator.lshift, ">>": operator.rshift},
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq, "!=": operator.ne},
    "convert": lambda x: x,
    "exp_of_negative": torch.exp,
    "max": lambda x, y: torch.where(y > x, y, x),
    "min": lambda x, y: torch.where(y < x, y, x),
    "multiply-add": lambda x, y, z: x * y + z,
    "nearest": lambda x: x.nan_to_num(-(2.0**22)).clamp(min=-(2.0**22)).round(),
    "round_to_bfloat16": Tensor.bfloat16,
    "round_to_float16": Tensor.half,
    "where": lambda x, condition, y: torch.where(condition, x, y),
}


def is_on_tensor_cores(group: Group) -> bool:
    return group.multiplies_integers and not group.window


def ready_weight(group: Group, memory: Tensor) -> Tensor:
    """A constant one for the tensor cores: dense along its inner axis, and with 4-bit numbers two to a byte."""
    assert isinstance(group.anchor, Contraction)
    numbers = _read(memory, access := group.operands[group.anchor.weight.numbers])
    return packed(numbers) if access.dtype in NIBBLES else numbers.mT.contiguous().mT


def in_float32(memory: Tensor, dtype: DataType) -> Tensor:
    return _typed(memory, dtype).float().view(torch.uint8)


def run(group: Group, memory: Sequence[Tensor]) -> None:
    """Each operand's memory is a vector of bytes, or else a `ready_weight`."""
    values: dict[int, Tensor] = {}
    last_use = {operand: index for index in group.live for operand in group.terms[index].operands}
    for index in group.live:
        term = group.terms[index]
        operands = [values[each] for each in term.operands]
        if term.op == ANCHOR:
            value = _anchor(group, memory).reshape(group.frame)
        elif term.op == CONSTANT:
            number = float(np.float32(term.data)) if term.element == "float32" else int(term.data)
            value = torch.full((), number, dtype=_ELEMENTS[term.element], device=memory[0].device)
        elif term.op == COUNT:
            value = torch.arange(group.frame[-1], device=memory[0].device)
        elif term.op == LOAD:
            value = _read(memory[term.data], group.operands[term.data], next(iter(operands), None), narrow=True)
        elif term.op == REDUCE:
            value = _REDUCTIONS[term.data](operands[0].expand(group.frame), -1, keepdim=True)
        else:
            value = _OPS[term.op](*operands)
        values[index] = value.to(_ELEMENTS[term.element])
        for operand in (store.operand for store in group.stores if store.term == index):
            place = _strided(memory[operand], access := group.operands[operand])
            place.copy_(values[index].expand(access.view.shape).reshape(place.shape))
        values = {at: each for at, each in values.items() if last_use.get(at, 0) > index}


def _typed(memory: Tensor, dtype: DataType) -> Tensor:
    return memory.view(getattr(torch, dtype.numpy().name.replace("int4", "int8")))


def _strided(memory: Tensor, access: Access) -> Tensor:
    """With an axis for each mode. PyTorch has no negative strides, so one that has any is a copy."""
    modes = access.view.modes
    lowest = access.view.offset + sum((size - 1) * stride for size, stride in modes if stride < 0)
    seen = _typed(memory, access.dtype).as_strided([m.size for m in modes], [abs(m.stride) for m in modes], lowest)
    return seen.flip(back) if (back := [at for at, mode in enumerate(modes) if mode.stride < 0]) else seen


def _read(memory: Tensor, access: Access, beyond: Tensor | None = None, narrow: bool = False) -> Tensor:
    """If `narrow`, an axis that it does not vary along has one element."""
    view = access.view
    for axis in range(len(view.axes)) if narrow else ():
        view = view if view.varies_along(axis) else view.sliced(axis, range(1)) or view
    if beyond is None:
        return _strided(memory, Access(access.dtype, view)).reshape(view.shape)
    offsets = torch.full((), view.offset, device=memory.device)
    for size, stride in view.modes:
        offsets = offsets[..., None] + stride * torch.arange(size, device=memory.device)
    return _typed(memory, access.dtype)[offsets.reshape(view.shape) + beyond]


def _anchor(group: Group, memory: Sequence[Tensor]) -> Tensor:
    def read(operand: int) -> Tensor:
        return _read(memory[operand], group.operands[operand])

    def less_zero(operand: int, zero: int | None, place: Any = (0, 0)) -> Tensor:
        """For a window. Integers become float64, in which their sums are exact."""
        numbers = read(operand)
        if numbers.is_floating_point():
            return numbers.float()
        return numbers.double() - (0 if zero is None else read(zero)[place])

    anchor = group.anchor
    if isinstance(anchor, Scan):
        sums = (x := read(anchor.source)).cumsum(-1, dtype=torch.float32 if x.is_floating_point() else x.dtype)
        return functional.pad(sums, (1, -1)) if anchor.exclusive else sums
    if isinstance(anchor, Pool):
        sign = 1 if anchor.scale is None else torch.where(read(anchor.scale)[0, 0, 0] < 0, -1, 1)
        image = _padded(
            less_zero(anchor.source, anchor.zero) * sign, anchor.window, 0 if anchor.op == "+" else -math.inf
        )
        sizes = [axis.taps for axis in anchor.window], [axis.stride for axis in anchor.window]
        if anchor.op == "+":
            return functional.avg_pool2d(image, *sizes, divisor_override=1).movedim(1, -1) * sign
        return functional.max_pool2d(image, *sizes).movedim(1, -1) * sign
    assert isinstance(anchor, Contraction)
    source, weight = read(anchor.source), anchor.weight
    scale, zero = (None if at is None else read(at) for at in (weight.scale, weight.zero))
    if anchor.window:
        return _convolve(
            less_zero(anchor.source, anchor.zero), less_zero(weight.numbers, weight.zero, ...), anchor.window
        ).movedim(1, -1)
    if not is_on_tensor_cores(group):
        numbers = read(weight.numbers).float()
        numbers = numbers if zero is None else numbers - zero
        return source @ (numbers if scale is None else numbers * scale.float())
    length = weight.group or source.shape[-1]
    scale, zero = (
        None if each is None else each[:, ::length] for each in (scale if scale is None else scale.float(), zero)
    )
    nibbles = weight.constant and group.operands[weight.numbers].dtype in NIBBLES
    right = Factor(memory[weight.numbers] if weight.constant else read(weight.numbers), scale, zero, nibbles)
    return product(Factor(source, zero=None if anchor.zero is None else read(anchor.zero)), right, length)


def _padded(image: Tensor, window: Window, fill: float) -> Tensor:
    """And channels first, as PyTorch sees them."""
    return functional.pad(image.movedim(-1, 1), _margins(window), value=fill)


def _margins(window: Window) -> list[int]:
    return [amount for axis in reversed(window) for amount in (axis.before, axis.after)]


def _convolve(image: Tensor, weight: Tensor, window: Window) -> Tensor:
    groups, (down, across) = len(weight), window
    kernel = weight.mT.reshape(groups * weight.shape[2], -1, down.taps, across.taps)
    strides, dilations = (down.stride, across.stride), (down.dilation, across.dilation)
    if not isinstance(across, Spread):
        return functional.conv2d(_padded(image, window, 0), kernel, None, strides, 0, dilations, groups)
    whole = functional.conv_transpose2d(image.movedim(-1, 1), kernel.transpose(0, 1), None, strides, dilation=dilations)
    return functional.pad(whole, [-amount for amount in _margins(window)])
