"""Convolutions. With floats they keep their windows. With integers all but the depthwise ones are matrix products."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

import onnx_ir as ir

from workbench._arithmetic import ceil_div
from workbench.graph._layers import why_not_constant
from workbench.graph._nodes import attributes, is_op
from workbench.graph._permutations import Perm, identity, inverse, to_first, to_last
from workbench.graph._quantisation import has_integer_form, is_small_window, patch_axes
from workbench.graph._window import Axis, spread_axes, window_axes
from workbench.lower._contract import convolve, is_whole_constant, multiply, multiply_integers, noting
from workbench.lower._formula import Expr
from workbench.lower._fusion import Fusion, V, memory_order
from workbench.lower._operands import Elements, Operand, Quantised, UnsupportedError, require
from workbench.lower._view import Mode, View
from workbench.lower.operators._moving import padded
from workbench.lower.operators._quantising import quantised, with_parameters
from workbench.lower.operators._table import floats, lowers
from workbench.lower.operators._windows import as_image, as_window, checked_axes, like

Product = Callable[[V, V], Elements]
_FEW_CHANNELS = 4  # a picture's stay in their planes, where a row of a window fills a word as well as they would


@lowers("Conv", "ConvTranspose")
def _conv(f: Fusion, node: ir.Node, x: Operand, w: Operand, bias: Operand | None = None) -> Elements:
    floats(x, w, bias)
    if not has_integer_form(node) and not (is_op(node, "Conv") and patch_axes(node, x.shape, w.shape)):
        y = _in_floats(f, node, x, w)
    else:
        y = (_gathering if is_op(node, "Conv") else _spreading)(f, node, functools.partial(multiply, f), x, w)
    require(bias is None or bias.shape == y.shape[-1:], "its bias is not one number for each channel")
    return _channels_first(f, f.map(Expr.__add__, y, bias) if bias else y)


@lowers("ConvInteger")
def _conv_integer(
    f: Fusion, node: ir.Node, x: Operand, w: Operand, zero_x: Operand | None = None, zero_w: Operand | None = None
) -> Elements:
    return _channels_first(f, _integer_sums(f, node, x, zero_x, w, zero_w))


@lowers("QLinearConv")
def _qlinear_conv(f: Fusion, node: ir.Node, *inputs: Operand) -> Elements:
    x, scale_x, zero_x, w, scale_w, zero_w, scale, zero, *bias = inputs
    floats(scale_x, scale_w)
    require({math.prod(each.shape) for each in (scale_x, scale, zero)} == {1}, "an activation has more than one scale")
    require({each.shape for each in bias} <= {w.shape[:1]}, "its bias is not one number for each channel")
    require(scale_w.shape in ((), (1,), w.shape[:1]), "its scale or zero point does not fit its axis")
    parts = f.reshape(scale_x, ()), scale_w, _integer_sums(f, node, x, zero_x, w, zero_w), *bias
    y = f.map(lambda a, b, total, *bias: sum(bias, total).to("float32") * (a * b), *parts)
    return _channels_first(f, quantised(f, y, f.reshape(scale, ()), f.reshape(zero, ()), zero.dtype))


def _integer_sums(
    f: Fusion, node: ir.Node, x: Operand, zero_x: Operand | None, w: Operand, zero_w: Operand | None
) -> Elements:
    require(zero_x is None or math.prod(zero_x.shape) == 1, "its input has more than one zero point")
    image, weight = with_parameters(f, x, None, zero_x, 0), with_parameters(f, w, None, zero_w, 0)
    return _gathering(f, node, functools.partial(multiply_integers, f), image, weight)


def _in_floats(f: Fusion, node: ir.Node, x: Operand, w: Operand) -> Elements:
    """This and those below give [image, position..., channel]."""
    require(len(x.shape) == len(w.shape) in (3, 4), "the kernels convolve in one or two dimensions")
    if not is_whole_constant(w):
        raise UnsupportedError(why_not_constant(node, 1))
    groups, spreads = node.attributes.get_int("group", 1), is_op(node, "ConvTranspose")
    require(groups == 1 or not spreads, "the kernel for ConvTranspose has no groups")
    w = f.transpose(w, (1, 0, *range(2, len(w.shape)))) if spreads else w
    _check_fit(x, w, groups)
    axes = checked_axes(spread_axes if spreads else window_axes, x.shape[2:], w.shape[2:], attributes(node))
    return _on_windows(f, x, w, axes, groups)


def _on_windows(f: Fusion, x: Operand, w: Operand, axes: Sequence[Axis], groups: int) -> Elements:
    w = f.transpose(f.reshape(w, (groups, w.shape[0] // groups, math.prod(w.shape[1:]))), (0, 2, 1))
    return like(f, convolve(f, as_image(f, x), w, as_window(axes)), x)


def _gathering(f: Fusion, node: ir.Node, product: Product[V], x: V, w: V) -> Elements:
    """Each window is a row of a matrix. That matrix is only a view, in which the rows may overlap."""
    (images, channels), groups, rank = x.shape[:2], node.attributes.get_int("group", 1), len(x.shape)
    _check_fit(x, w, groups)
    axes = checked_axes(window_axes, x.shape[2:], w.shape[2:], attributes(node))
    apart = patch_axes(node, x.shape, w.shape)
    is_depthwise = not apart and groups == channels == w.shape[0] and is_small_window(axes)
    if is_depthwise and isinstance(x, Quantised) and isinstance(w, Quantised) and is_whole_constant(w.numbers):
        return _on_windows(f, x, w, axes, groups)
    last = x.parts[0].view.is_dense_along(1) or (not apart and channels > _FEW_CHANNELS)
    inner = [*range(2, rank), 1] if last else [*range(1, rank)]  # a window's numbers go in the order in which they lie
    x = _side_by_side(f, x, axes) if apart else _overlapping(f, x, axes, (0, *inner))

    sizes, depth, each = [axis.outputs for axis in axes], math.prod(w.shape[1:]), w.shape[0] // groups
    x = f.reshape(x, (images, groups, channels // groups, *x.shape[2:]))
    x = f.transpose(x, (1, 0, *range(3, 2 * rank - 1, 2), *(2 * axis for axis in inner)))
    w = f.transpose(f.reshape(w, (groups, each, *w.shape[1:])), (0, *(axis + 1 for axis in inner), 1))
    y = product(f.reshape(x, (groups, images * math.prod(sizes), depth)), f.reshape(w, (groups, depth, each)))
    if last and not apart:
        noting(y, padded=tuple(axes))  # a kernel may leave out the taps that read it
    return f.reshape(f.transpose(y, (1, 0, 2)), (images, *sizes, groups * each))


def _side_by_side(f: Fusion, x: V, axes: Sequence[Axis]) -> V:
    """As [image, channel, output, tap, output, tap...]."""
    for place, axis in enumerate(axes, 2):
        reach = range(0, axis.extent, axis.stride) if axis.taps == 1 else range(axis.outputs * axis.taps)
        x = f.slice(x, place, reach) if len(reach) < axis.extent else x
    return f.reshape(x, (*x.shape[:2], *(n for axis in axes for n in (axis.outputs, axis.taps))))


def _overlapping(f: Fusion, x: V, axes: Sequence[Axis], order: Perm) -> V:
    """The same, from a padded copy whose axes lie in this order. Integers are padded with their zero point."""
    x = f.plain(x) if isinstance(x, Quantised) and not x.is_uniform else x  # type: ignore[assignment]
    numbers, zero = x.parts[0], x.zero if isinstance(x, Quantised) else None
    pads = [(0, 0), (0, 0), *((axis.before, axis.after) for axis in axes)]
    if any(map(any, pads)) or not numbers.view.is_strided or memory_order([numbers]) != tuple(order):
        numbers = padded(f, numbers, pads, f.first(zero) if zero else Elements.number(0, numbers.dtype), order)
    else:
        why = "is a convolution, which reads its windows from memory"
        numbers = f.transpose(f.as_matrix(f.transpose(numbers, order), why), inverse(order))
    view, modes = numbers.view, list[tuple[Mode, ...]]()
    for place, axis in enumerate(axes, 2):
        steps = (axis.outputs, axis.stride), (axis.taps, axis.dilation)
        modes += [(Mode(size, step * view.step(place)),) * (size > 1) for size, step in steps]
    windows = numbers.seen(View((*view.axes[:2], *modes), view.offset))
    return x.each(lambda part: windows if part is x.parts[0] else f.broadcast(f.first(part), windows.shape))  # type: ignore[return-value]


def _spreading(f: Fusion, node: ir.Node, product: Product[V], x: V, w: V) -> Elements:
    """Each pixel times the weight is a patch of the result. Where patches overlap they are added, a shift at a time."""
    (images, channels, *sides), outputs, rank = x.shape, w.shape[1], len(x.shape)
    require(w.shape[0] == channels, "its weight does not fit its input")
    axes = checked_axes(spread_axes, sides, w.shape[2:], attributes(node))
    rows = f.reshape(f.transpose(x, to_last(rank)), (images * math.prod(sides), channels))
    columns = f.reshape(f.transpose(w, to_last(rank)), (channels, math.prod(w.shape[1:])))
    patches = f.reshape(product(rows, columns), (images, *sides, *w.shape[2:], outputs))

    # In cells of one stride: so many in a patch, and so many that the result reaches into.
    spans = [ceil_div(axis.taps, axis.stride) for axis in axes]
    cells = [ceil_div(axis.before + axis.outputs, axis.stride) for axis in axes]
    pads = [(n - 1, max(count - axis.extent, 0)) for axis, n, count in zip(axes, spans, cells, strict=True)]
    pads = [(0, 0), *pads, *((0, -axis.taps % axis.stride) for axis in axes), (0, 0)]
    patches = padded(f, patches, pads, Elements.number(0), identity(len(pads))) if any(map(any, pads)) else patches

    def shifted(shifts: Sequence[int]) -> Elements:
        part = patches
        for at, (axis, span, count, shift) in enumerate(zip(axes, spans, cells, shifts, strict=True), 1):
            part = f.slice(part, at, range(span - 1 - shift, span - 1 - shift + count))
            part = f.slice(part, at + len(axes), range(shift * axis.stride, (shift + 1) * axis.stride))
        return f.transpose(part, (0, *(at + n for at in range(1, rank - 1) for n in (0, len(axes))), 2 * rank - 3))

    parts = [shifted(shifts) for shifts in itertools.product(*map(range, spans))]
    y = f.map(lambda *terms: functools.reduce(operator.add, terms), *parts)
    y = f.reshape(y, (images, *(count * axis.stride for axis, count in zip(axes, cells, strict=True)), outputs))
    for at, axis in enumerate(axes, 1):
        y = f.slice(y, at, range(axis.before, axis.before + axis.outputs))
    return y


def _check_fit(x: Operand, w: Operand, groups: int) -> None:
    fits = len(x.shape) == len(w.shape) > 2 and groups > 0 and x.shape[1] == groups * w.shape[1]
    require(fits and w.shape[0] % groups == 0, "its weight does not fit its input")


def _channels_first(f: Fusion, y: Elements) -> Elements:
    return f.transpose(y, to_first(len(y.shape)))
