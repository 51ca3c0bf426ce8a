"""Pools, and what convolutions share with them. They see an image with its channels last, which is only a view."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from workbench.graph._nodes import attributes, is_op, static_shape
from workbench.graph._permutations import to_first, to_last
from workbench.graph._quantisation import BYTES
from workbench.graph._window import Axis, pool_axes, window_axes
from workbench.lower._formula import Expr
from workbench.lower._fusion import Fusion, V
from workbench.lower._operands import Elements, Operand, Quantised, UnsupportedError, require
from workbench.lower._program import Pool, Window
from workbench.lower.operators._reductions import global_average
from workbench.lower.operators._table import floats, lowers


@lowers("AveragePool", "MaxPool")
def _pool(f: Fusion, node: ir.Node, x: Operand) -> Operand:
    floats(x)
    given, sides, averages = attributes(node), x.shape[2:], is_op(node, "AveragePool")
    taps, automatic = tuple(given["kernel_shape"]), given.get("auto_pad", "NOTSET")
    require(set(given.get("dilations", [1])) == {1}, "the pooling kernel has no dilation")
    if averages and taps == sides and not any(given.get("pads", ())) and "SAME" not in automatic:
        return global_average(f, node, x)
    require(len(taps) == len(sides) in (1, 2), "the kernels pool in one or two dimensions")
    window, counts_padding = as_window(checked_axes(pool_axes, sides, given)), given.get("count_include_pad")

    # Runtimes differ on these.
    overhangs = window != as_window(checked_axes(window_axes, sides, taps, given))
    counts = counts_padding or automatic != "NOTSET"
    require(not overhangs or not counts, "its last window hangs over padding that counts, or that is automatic")
    negative = "SAME" in automatic and any(axis.stride > axis.span for axis in window)
    require(not negative, "its automatic padding may be negative")
    require(all(max(axis.before, axis.after) < axis.span for axis in window), "a window lies wholly in its padding")

    y = _pooled(f, as_image(f, x), window, "+" if averages else "max")
    if averages:
        shares = 1 / np.multiply.outer(*(_taps_that_count(axis, bool(counts_padding)) for axis in window))[..., None]
        y = f.map(Expr.__mul__, y, Elements.table(f.node, shares) if np.ptp(shares) else Elements.number(shares.max()))
    return f.transpose(like(f, y, x), to_first(len(x.shape)))


def _pooled(f: Fusion, x: Operand, window: Window, op: str) -> Operand:
    """Bytes that share one scale are pooled as they are, and their maxima stay bytes."""
    why = "is a pool, which reads its windows from memory"
    x = x if isinstance(x, Quantised) and x.numbers.dtype in BYTES and x.is_uniform else Quantised(f.plain(x))
    shape = x.shape[0], window[0].outputs, window[1].outputs, x.shape[3]
    image, frame = f.as_matrix(x.numbers, why), (shape[0], shape[1] * shape[2], shape[3])
    needed = x.zero if op == "+" else x.scale
    needed = needed and f.broadcast(f.stored(f.first(needed), why), frame)
    group = f.start(shape, frame)
    source, other = f.operand(group, image), f.operand(group, needed) if needed else None
    pool = Pool(source, window, op, zero=other) if op == "+" else Pool(source, window, op, scale=other)
    if not x.scale:
        return f.anchored(group, pool)
    scale, zero = (each and f.broadcast(f.first(each), shape) for each in (x.scale, x.zero))
    if op == "+":
        return Quantised(f.anchored(group, pool, DataType.INT32), scale)
    return Quantised(f.anchored(group, pool, x.numbers.dtype), scale, zero)


def _taps_that_count(axis: Axis, with_padding: bool) -> np.ndarray:
    first = np.arange(axis.outputs) * axis.stride - axis.before
    return np.maximum(np.minimum(first + axis.taps, axis.extent) - np.maximum(first, 0), axis.taps * with_padding)


def is_inferred_wrongly(node: ir.Node) -> bool:
    """Before opset 22 it counts a last window that starts past the end, which runtimes leave out."""
    if not is_op(node, "AveragePool", "LpPool", "MaxPool") or not node.attributes.get_int("ceil_mode", 0):
        return False
    if not (source := static_shape(node.inputs[0])) or not (result := static_shape(node.outputs[0])):
        return False
    try:
        return result[2:] != tuple(axis.outputs for axis in pool_axes(source[2:], attributes(node)))
    except ValueError:
        return False


def checked_axes(axes: Callable[..., Sequence[Axis]], *arguments: Any) -> Sequence[Axis]:
    try:
        return axes(*arguments)
    except ValueError as error:
        raise UnsupportedError(str(error)) from None


def as_window(axes: Sequence[Axis]) -> Window:
    down, across = (Axis(1, 1), *axes)[-2:]
    return down, across


def as_image(f: Fusion, x: V) -> V:
    images, channels, *sides = x.shape
    return f.reshape(f.transpose(x, to_last(len(x.shape))), (images, *(1, *sides)[-2:], channels))


def like(f: Fusion, y: V, x: Operand) -> V:
    """With as many axes."""
    return f.reshape(y, (y.shape[0], *y.shape[1 - len(x.shape) :]))
