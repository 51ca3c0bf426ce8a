"""The one way to a contraction. It decides whether quantised operands go in as their integers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from onnx_ir import DataType

from workbench.graph._quantisation import NARROW, check_sum, longest_sum
from workbench.graph._sizes import common_divisor, is_symbolic
from workbench.lower._draft import Draft
from workbench.lower._fusion import Fusion
from workbench.lower._operands import Computed, Elements, Operand, Quantised, common_shape, require
from workbench.lower._places import Slot
from workbench.lower._program import Contraction, Weight, Window
from workbench.lower._view import View

_FEWEST_IN_A_GROUP = 8
_WHY = "is a contraction, which reads its operands from memory"


def multiply(f: Fusion, a: Operand, b: Operand) -> Elements:
    """Of matrices, or batches of them. It is in integers if the scales can be taken out of the sums."""
    _check_shapes(a, b)
    if not isinstance(b, Quantised) or b.numbers.dtype not in NARROW or (group := _group_of(b, -2)) is None:
        return _sums(f, Quantised(f.plain(a)), Quantised(f.plain(b)))
    assert b.scale is not None
    grouped = group != b.shape[-2]
    scales = [] if grouped else [f.slice(b.scale, -2, range(1))]
    if isinstance(a, Quantised) and a.scale and _group_of(a, -1) == a.shape[-1] and _fits(f, a, b, group):
        scales.append(f.slice(a.scale, -1, range(1)))
    else:
        a = Quantised(f.plain(a))
    total = _sums(f, a, Quantised(b.numbers, b.scale if grouped else None, b.zero), group if grouped else None)
    return _scaled(f, total, scales)


def multiply_integers(f: Fusion, a: Quantised, b: Quantised) -> Elements:
    _check_shapes(a, b)
    depth = a.shape[-1]
    require(_group_of(a, -1) == _group_of(b, -2) == depth, "its zero points change along the inner axis")
    if not f.holds_at_most(depth, longest_sum(a.kind, b.kind)):
        check_sum(f.node, depth, a.kind, b.kind)
    return _sums(f, a, b)


def convolve(f: Fusion, image: Operand, weight: Operand, window: Window) -> Elements:
    """In the axes that `Contraction` gives them, to [image, y, x, channel]. A depthwise one may be in integers."""
    b = weight if isinstance(weight, Quantised) else Quantised(weight)
    a = image if isinstance(image, Quantised) and b is weight else Quantised(f.plain(image))
    source, channels = f.as_matrix(a.numbers, _WHY), image.shape[-1]
    numbers = Quantised(b.numbers, None, b.zero and f.stored(b.zero, _WHY))
    shape = source.shape[0], window[0].outputs, window[1].outputs, weight.shape[0] * weight.shape[2]

    def by_channel(x: Elements) -> Elements:
        return x.seen(View(x.view.axes[-1:], x.view.offset))

    zero = a.zero and f.broadcast(
        f.stored(by_channel(a.zero), _WHY), (shape[0], math.prod(source.shape[1:3]), channels)
    )
    group = f.start(shape, (shape[0], shape[1] * shape[2], shape[3]))
    anchor = Contraction(
        f.operand(group, source),
        _weight(f, group, numbers, widened=True),
        f.operand(group, zero) if zero else None,
        window,
    )
    total = f.anchored(group, anchor, DataType.INT32 if b is weight else DataType.FLOAT)
    if not a.scale or not b.scale:
        return total
    return _scaled(f, total, [f.reshape(f.slice(b.scale, 1, range(1)), shape[-1:]), by_channel(a.scale)])


def _scaled(f: Fusion, total: Elements, scales: Sequence[Elements]) -> Elements:
    return f.map(lambda x, *s: x.to("float32") * math.prod(s[1:], start=s[0]), total, *scales) if scales else total


def noting(sums: Elements, **facts: Any) -> Elements:
    """Of the source of a product that has just been made, for a backend to choose its kernel by."""
    assert isinstance(sums.source, Computed)
    if isinstance(anchor := sums.source.group.anchor, Contraction):
        sums.source.group.anchor = replace(anchor, **facts)
    return sums


def is_whole_constant(x: Operand) -> bool:
    return isinstance(x, Elements) and isinstance(x.source, Slot) and x.view.covers(x.source.size)


def _sums(f: Fusion, a: Quantised, b: Quantised, group: int | None = None) -> Elements:
    (rows, depth), columns, batch = a.shape[-2:], b.shape[-1], common_shape(a.shape[:-2], b.shape[:-2])
    b = f.broadcast(b.each(lambda part: f.stored(part, _WHY)), (*batch, depth, columns))
    b = f.reshape(b, (math.prod(batch), depth, columns))
    if (sharing := _sharing(b)) != 1:  # those are only more rows, as the heads are that have the same keys
        b = f.reshape(b, (b.shape[0] // sharing, sharing, depth, columns))
        b = f.reshape(f.slice(b, 1, range(1)), (b.shape[0], depth, columns))
    frame = b.shape[0], rows * sharing, columns

    def by_row(x: Elements) -> Elements:
        return f.reshape(f.broadcast(x, (*batch, rows, x.shape[-1])), (*frame[:2], x.shape[-1]))

    numbers = f.as_matrix(a.numbers, _WHY)
    source, zero = by_row(numbers), a.zero and by_row(f.stored(f.slice(a.zero, -1, range(1)), _WHY))
    own = f.start((*batch, rows, columns), frame)
    anchor = Contraction(f.operand(own, source), _weight(f, own, b, group), f.operand(own, zero) if zero else None)
    return f.anchored(own, anchor, DataType.FLOAT if b.scale or source.dtype == DataType.FLOAT else DataType.INT32)


def _sharing(b: Quantised) -> int:
    """How many neighbours in the batch are the same matrix."""
    last = [part.view.axes[0][-1] for part in b.parts if part.view.axes[0]]
    return common_divisor(*(1 if stride else size for size, stride in last)) if last else 1


def _weight(f: Fusion, own: Draft, b: Quantised, group: int | None = None, widened: bool = False) -> Weight:
    scale, zero = (f.operand(own, part) if part else None for part in (b.scale, b.zero))
    weight = Weight(f.operand(own, b.numbers, widened), scale, zero, group, is_whole_constant(b.numbers))
    if weight.constant and b.scale and (each := weight.by_group(b.scale.view)):
        return replace(weight, constant_scale=is_whole_constant(b.scale.seen(each)))
    return weight


def _check_shapes(a: Operand, b: Operand) -> None:
    require(a.shape[-1] == b.shape[-2], "its operands' shapes do not fit together")
    common_shape(a.shape[:-2], b.shape[:-2])


def _fits(f: Fusion, a: Quantised, b: Quantised, group: int) -> bool:
    return a.numbers.dtype in NARROW and f.holds_at_most(group, longest_sum(a.kind, b.kind))


def _group_of(value: Quantised, inner: int) -> int | None:
    """How far along the inner axis its scale and zero point hold, if that is far enough to be worth a sum."""
    views = [part.view for part in value.parts[1:] if part.view.varies_along(inner)]
    if not views:
        return value.shape[inner]
    group = common_divisor(value.shape[inner], *(1 if (m := view.axes[inner][-1]).stride else m.size for view in views))
    return group if not is_symbolic(group) and group >= _FEWEST_IN_A_GROUP and group % 4 == 0 else None
