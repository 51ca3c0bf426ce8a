"""Operators that move elements. Most only change a view."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import onnx_ir as ir
from onnx_ir import DataType

from workbench.graph._permutations import Perm, inverse, perm_of, permute
from workbench.graph._sizes import Span, is_symbolic
from workbench.graph._sizing import shape_of, span_of
from workbench.lower._fusion import Fusion, memory_order
from workbench.lower._operands import Elements, Operand, common_shape, require
from workbench.lower._view import Mode, View
from workbench.lower.operators._table import MOST_OPERANDS, axis_of, declared_shape, known, lowers, opset_of

RESHAPING_OPS = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
PICKS = "picks its elements from memory"


@lowers(*RESHAPING_OPS)
def _reshape(f: Fusion, node: ir.Node, x: Operand, _: Operand | None = None) -> Operand:
    require(math.prod(declared_shape(node)) == math.prod(x.shape), "it changes the number of elements")
    return f.reshape(x, declared_shape(node))


@lowers("Transpose")
def _transpose(f: Fusion, node: ir.Node, x: Operand) -> Operand:
    require(sorted(perm := perm_of(node) or ()) == list(range(len(x.shape))), "its perm does not fit its operand")
    return f.transpose(x, perm)


@lowers("Expand")
def _expand(f: Fusion, node: ir.Node, x: Operand, _: Operand) -> Operand:
    return f.broadcast(x, common_shape(x.shape, declared_shape(node)))


@lowers("Tile")
def _tile(f: Fusion, node: ir.Node, x: Operand, *_: Operand) -> Operand:
    require(len(repeats := known(node, "repeats", 1)) == len(x.shape) and opset_of(node) >= 6, "it has no repeats")
    pairs = list(zip(repeats, x.shape, strict=True))
    require(all(repeats), "its result is empty")
    apart = f.reshape(x, [n for _, size in pairs for n in (1, size)])
    return f.reshape(f.broadcast(apart, tuple(itertools.chain(*pairs))), [times * size for times, size in pairs])


@lowers("Slice")
def _slice(f: Fusion, node: ir.Node, x: Operand, *_: Operand) -> Operand:
    starts, ends = known(node, "starts", 1), known(node, "ends", 2)
    axes, steps = known(node, "axes", 3, range(len(starts))), known(node, "steps", 4, [1] * len(starts))
    require(len(starts) == len(ends) == len(axes) == len(steps) and all(steps), "its bounds are invalid")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = x.shape[axis := axis_of(axis, len(x.shape))]
        require(len(shape := declared_shape(node)) == len(x.shape), "its result is not as inferred")
        kept = span_of(size, start, end, step)
        require(kept.length, "its result is empty")
        x = f.slice(x, axis, kept._replace(length=shape[axis]) if is_symbolic(kept.length) else kept)
    return x


@lowers("Split")
def _split(f: Fusion, node: ir.Node, x: Operand, _: Operand | None = None) -> list[Operand]:
    axis, shapes = axis_of(node.attributes.get_int("axis", 0), len(x.shape)), [shape_of(v) for v in node.outputs]
    sizes = [shape[axis] if shape and len(shape) == len(x.shape) else 0 for shape in shapes]
    require(all(sizes) and sum(sizes) == x.shape[axis], "its parts do not add up")
    return [f.slice(x, axis, kept) for kept in _ranges(sizes)]


def _ranges(sizes: Sequence[int]) -> Iterator[Span]:
    return map(Span, itertools.accumulate(sizes, initial=0), sizes)


def _joined(f: Fusion, parts: Sequence[Operand], axis: int) -> Elements:
    """Each part's own group writes it in its place."""
    sizes, first, plain = [part.shape[axis] for part in parts], parts[0], [f.plain(part) for part in parts]
    shape, order = (*first.shape[:axis], sum(sizes), *first.shape[axis + 1 :]), memory_order(plain)
    result = f.transpose(f.buffer(permute(shape, order), first.dtype), inverse(order))
    for part, kept in zip(plain, _ranges(sizes), strict=True):
        place = f.slice(result, axis, kept)
        require((part.shape, part.dtype) == (place.shape, place.dtype), "its operands do not fit together")
        f.write(part, place, "has it written in its place among the others")
    return result


@lowers("Concat")
def _concat(f: Fusion, node: ir.Node, *parts: Operand) -> Elements:
    require(len(parts) <= MOST_OPERANDS and len({len(part.shape) for part in parts}) == 1, "it has too many operands")
    return _joined(f, parts, axis_of(node.attributes.get_int("axis", 1), len(parts[0].shape)))


@lowers("Pad")
def _pad(
    f: Fusion, node: ir.Node, x: Operand, _: Operand | None = None, fill: Operand | None = None, *__: Operand
) -> Operand:
    pads, axes = known(node, "pads", 1), known(node, "axes", 3, range(len(x.shape)))
    require(node.attributes.get_string("mode", "constant") == "constant", "the kernel pads with a constant only")
    fill = fill or Elements.number(node.attributes.get_float("value", 0.0), x.dtype)
    require(len(pads) == 2 * len(axes) and min(pads, default=0) >= 0 and math.prod(fill.shape) == 1, "it crops")
    amounts = {axis_of(axis, len(x.shape)): ends for axis, *ends in zip(axes, pads, pads[len(axes) :], strict=False)}
    if not any(pads):
        return x
    x = f.plain(x)
    return padded(f, x, [amounts.get(at, (0, 0)) for at in range(len(x.shape))], f.reshape(fill, ()), memory_order([x]))


def padded(f: Fusion, x: Elements, pads: Sequence[Sequence[int]], fill: Operand, order: Perm) -> Elements:
    """In a buffer whose axes lie in this order. The group that computes `x` writes it there, and others the margins."""
    require(fill.dtype == x.dtype, "its operands do not fit together")
    shape, why = [size + sum(ends) for size, ends in zip(x.shape, pads, strict=True)], "has it written inside padding"
    inside = whole = f.transpose(f.buffer(permute(shape, order), x.dtype), inverse(order))
    margins = list[Elements]()
    for axis in order:
        (before, after), far, step = pads[axis], pads[axis][0] + x.shape[axis], inside.view.step(axis)
        own = [f.slice(inside, axis, kept) for kept in (Span(0, before), Span(far, after)) if kept.length]
        if before == after > 0:  # then one view has both
            axes = list(own[0].view.axes)
            axes[axis] = Mode(2, far * step), *axes[axis]
            own = [own[0].seen(View(tuple(axes), own[0].view.offset))]
        margins, inside = margins + own, f.slice(inside, axis, Span(before, x.shape[axis]))
    f.write(x, inside, why)
    touched = f.touched
    for margin in margins:
        margin = f.transpose(margin, order)
        f.write(f.broadcast(fill, margin.shape), margin, why)
    f.touched = touched
    return whole


@lowers("Gather", "GatherND")
def _gather(f: Fusion, node: ir.Node, data: Operand, indices: Elements) -> Operand:
    require(indices.dtype in (DataType.INT32, DataType.INT64), "its indices are not integers")
    if node.op_type == "Gather":
        axis, parts = axis_of(node.attributes.get_int("axis", 0), len(data.shape)), [indices]
    else:
        require(not node.attributes.get_int("batch_dims", 0), "it has batch_dims")
        require(indices.shape and indices.shape[-1] <= len(data.shape), "its indices do not fit its data")
        axis, places = 0, range(indices.shape[-1])
        parts = [f.reshape(f.slice(indices, -1, range(at, at + 1)), indices.shape[:-1]) for at in places]
    f.checked(indices, data.shape[axis : axis + len(parts)])
    return data.each(lambda part: _gathered(f, f.stored(part, PICKS), axis, parts))


def _gathered(f: Fusion, table: Elements, axis: int, indices: Sequence[Elements]) -> Elements:
    """With indices for each of a run of axes from this one on."""
    picked = slice(axis, axis + len(indices))
    table = table if all(len(modes) <= 1 for modes in table.view.axes[picked]) else f.copied(table, PICKS)
    before, after, count = table.view.axes[:axis], table.view.axes[picked.stop :], indices[0].shape
    shape = *table.shape[:axis], *count, *table.shape[picked.stop :]
    first = table.seen(View((*before, *[()] * len(count), *after), table.view.offset).broadcast(shape))
    axes = zip(indices, table.view.axes[picked], strict=True)
    if not (moving := [(own, *modes[0]) for own, modes in axes if modes and modes[0].stride]):
        return first
    group = f.start(shape)
    offsets = []
    for own, size, stride in moving:
        at = f.load(group, f.broadcast(f.reshape(own, (*count, *[1] * len(after))), shape), PICKS).to("int64")
        offsets.append((at + size).where(at < 0, at).clamp(0, size - 1) * stride)  # another thread may change them
    return Elements.of(group, f.load(group, first, PICKS, sum(offsets[1:], offsets[0])), table.dtype)
