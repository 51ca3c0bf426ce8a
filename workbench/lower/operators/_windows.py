"""Convolutions and pools. They see an image with its channels last, which is only a view."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.graph._layers import why_not_constant
from workbench.graph._nodes import attributes, is_op, static_shape
from workbench.graph._permutations import to_first, to_last
from workbench.graph._quantisation import patch_axes
from workbench.graph._window import Axis, pool_axes, spread_axes, window_axes
from workbench.lower._contract import convolve, is_whole_constant, multiply, multiply_integers
from workbench.lower._formula import Expr
from workbench.lower._fusion import Fusion, V
from workbench.lower._operands import Elements, Operand, UnsupportedError, require
from workbench.lower._program import Pool, Window
from workbench.lower.operators._quantising import with_parameters
from workbench.lower.operators._reductions import global_average
from workbench.lower.operators._table import floats, lowers


@lowers("Conv", "ConvTranspose")
def _conv(f: Fusion, node: ir.Node, x: Operand, w: Operand, bias: Operand | None = None) -> Elements:
    floats(x, w, bias)
    if is_op(node, "Conv") and (axes := patch_axes(node, x.shape, w.shape)):
        y = _on_patches(f, lambda a, b: multiply(f, a, b), x, w, axes)
    else:
        y = _on_windows(f, node, x, w)
    require(bias is None or bias.shape == y.shape[-1:], "its bias is not one number for each channel")
    return f.transpose(f.map(Expr.__add__, y, bias) if bias else y, to_first(len(y.shape)))


@lowers("ConvInteger")
def _conv_integer(
    f: Fusion, node: ir.Node, x: Operand, w: Operand, zero_x: Operand | None = None, zero_w: Operand | None = None
) -> Elements:
    require(zero_x is None or math.prod(zero_x.shape) == 1, "its input has more than one zero point")
    require(axes := patch_axes(node, x.shape, w.shape), "its windows overlap, or it has padding or groups")
    image, weight = with_parameters(f, x, None, zero_x, 0), with_parameters(f, w, None, zero_w, 0)
    y = _on_patches(f, lambda a, b: multiply_integers(f, a, b), image, weight, axes or ())
    return f.transpose(y, to_first(len(y.shape)))


def _on_patches(f: Fusion, product: Callable[[V, V], Elements], x: V, w: V, axes: Sequence[Axis]) -> Elements:
    """Windows that lie side by side are the rows of a matrix."""
    for place, axis in enumerate(axes, 2):
        reach = range(0, axis.extent, axis.stride) if axis.taps == 1 else range(axis.outputs * axis.taps)
        x = f.slice(x, place, reach) if len(reach) < axis.extent else x
    (images, channels), rank, sizes = x.shape[:2], 2 + 2 * len(axes), [axis.outputs for axis in axes]
    depth, inner = math.prod(w.shape[1:]), list(range(1, len(w.shape)))
    if x.parts[0].view.is_dense_along(1):  # a patch's numbers go in the order in which they lie
        inner = [*inner[1:], 1]
    x = f.reshape(x, (images, channels, *(n for axis in axes for n in (axis.outputs, axis.taps))))
    x = f.transpose(x, (0, *range(2, rank, 2), *(2 * axis - 1 for axis in inner)))
    w = f.reshape(f.transpose(w, (*inner, 0)), (depth, w.shape[0]))
    return f.reshape(product(f.reshape(x, (images, math.prod(sizes), depth)), w), (images, *sizes, w.shape[1]))


def _on_windows(f: Fusion, node: ir.Node, x: Operand, w: Operand) -> Elements:
    require(len(x.shape) == len(w.shape) in (3, 4), "the kernels convolve in one or two dimensions")
    if not is_whole_constant(w):
        raise UnsupportedError(why_not_constant(node, 1))
    groups, spreads = node.attributes.get_int("group", 1), is_op(node, "ConvTranspose")
    require(groups == 1 or not spreads, "the kernel for ConvTranspose has no groups")
    w = f.transpose(f.plain(w), (1, 0, *range(2, len(w.shape)))) if spreads else f.plain(w)
    require(x.shape[1] == groups * w.shape[1] and w.shape[0] % groups == 0, "its weight does not fit its input")
    window = _window(spread_axes if spreads else window_axes, x.shape[2:], w.shape[2:], attributes(node))
    w = f.transpose(f.reshape(w, (groups, w.shape[0] // groups, math.prod(w.shape[1:]))), (0, 2, 1))
    return _like(f, convolve(f, _image(f, x), w, window), x)


@lowers("AveragePool", "MaxPool")
def _pool(f: Fusion, node: ir.Node, x: Operand) -> Elements:
    floats(x)
    given, sides, averages = attributes(node), x.shape[2:], is_op(node, "AveragePool")
    taps, automatic = tuple(given["kernel_shape"]), given.get("auto_pad", "NOTSET")
    require(set(given.get("dilations", [1])) == {1}, "the pooling kernel has no dilation")
    if averages and taps == sides and not any(given.get("pads", ())) and "SAME" not in automatic:
        return global_average(f, node, x)
    require(len(taps) == len(sides) in (1, 2), "the kernels pool in one or two dimensions")
    window, counts_padding = _window(pool_axes, sides, given), given.get("count_include_pad")

    # Runtimes differ on these.
    overhangs = window != _window(window_axes, sides, taps, given)
    counts = counts_padding or automatic != "NOTSET"
    require(not overhangs or not counts, "its last window hangs over padding that counts, or that is automatic")
    negative = "SAME" in automatic and any(axis.stride > axis.span for axis in window)
    require(not negative, "its automatic padding may be negative")
    require(all(max(axis.before, axis.after) < axis.span for axis in window), "a window lies wholly in its padding")

    image = f.as_matrix(f.plain(_image(f, x)), "is a pool, which reads its windows from memory")
    shape = x.shape[0], window[0].outputs, window[1].outputs, x.shape[1]
    group = f.start(shape, (shape[0], shape[1] * shape[2], shape[3]))
    y = f.anchored(group, Pool(f.operand(group, image), window, "+" if averages else "max"))
    if averages:
        shares = 1 / np.multiply.outer(*(_taps_that_count(axis, bool(counts_padding)) for axis in window))[..., None]
        y = f.map(Expr.__mul__, y, Elements.table(f.node, shares) if np.ptp(shares) else Elements.number(shares.max()))
    return f.transpose(_like(f, y, x), to_first(len(x.shape)))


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


def _window(axes: Callable[..., Sequence[Axis]], *arguments: Any) -> Window:
    try:
        down, across = (Axis(1, 1), *axes(*arguments))[-2:]
    except ValueError as error:
        raise UnsupportedError(str(error)) from None
    return down, across


def _image(f: Fusion, x: Operand) -> Operand:
    images, channels, *sides = x.shape
    return f.reshape(f.transpose(x, to_last(len(x.shape))), (images, *(1, *sides)[-2:], channels))


def _like(f: Fusion, y: Elements, x: Operand) -> Elements:
    """With as many axes."""
    return f.reshape(y, (y.shape[0], *y.shape[1 - len(x.shape) :]))
