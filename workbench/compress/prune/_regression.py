"""A layer as a regression: rows of its inputs, and the results that it should give for them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench._errors import WorkbenchError
from workbench.compress._frontier import Values
from workbench.compress._samples import finite
from workbench.graph._layers import Layer
from workbench.graph._nodes import argument, attributes, constant, is_op, name_of, only_reader, operand, required
from workbench.graph._window import window_axes

_MOST_BYTES = 2**29
_FEWEST_ROWS, _ROWS_AN_INPUT = 10_000, 80
_UNSEEN = 6.0
_OPEN = -math.inf, math.inf


@dataclass(frozen=True)
class Regression:
    x: np.ndarray  # [sample, input channel and tap], from the pruned network
    y: np.ndarray  # [sample, output channel]
    # Any result between these will do as well as y. They differ from it where the activation after the layer is flat.
    least: np.ndarray
    most: np.ndarray


def expected_spread(x: np.ndarray) -> np.ndarray:
    """Of each centred input. One that is quiet on the samples may be the one that tells a class that they lack, so
    each is taken to have a share of the average too."""
    spread = np.sqrt(np.einsum("ij,ij->j", x, x) / len(x))
    return np.hypot(spread, _UNSEEN * spread.mean()) + np.float32(1e-20)


def own_bias(layer: Layer) -> np.ndarray | None:
    """One number for each channel, if the layer has that or can be given it."""
    node, given = layer.node, operand(layer.node, 2)
    if is_op(node, "MatMul") or node.attributes.get_float("beta", 1.0) != 1:
        return None
    if given is None:
        return np.zeros(layer.channels, np.float32)
    fits = (recipe := constant(given)) is not None and recipe.shape in ((layer.channels,), (1, layer.channels))
    return recipe.evaluate().reshape(-1) if recipe and fits else None


def patches(layer: Layer, x: np.ndarray, rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """What the layer multiplies at up to `count` random places of its result, and those places."""
    node = layer.node
    if not is_op(node, "Conv"):
        rows = (x.T if node.attributes.get_int("transA", 0) else x).reshape(
            -1, layer.weight.shape[1 - layer.output_axis]
        )
        places = _some(len(rows), count, rng)
        return rows[places] * np.float32(node.attributes.get_float("alpha", 1.0)), places
    axes = window_axes(x.shape[2:], layer.weight.shape[2:], attributes(node))
    places = _some(len(x) * math.prod(axis.outputs for axis in axes), count, rng)
    image, *pixel = np.unravel_index(places, (len(x), *(axis.outputs for axis in axes)))
    if any(axis.before or axis.after for axis in axes):
        x = np.pad(x, [(0, 0), (0, 0), *((axis.before, axis.after) for axis in axes)])
    windows = np.lib.stride_tricks.sliding_window_view(x, [a.span for a in axes], tuple(range(2, x.ndim)))
    corners = (at * axis.stride for at, axis in zip(pixel, axes, strict=True))
    taps = (slice(None, None, axis.dilation) for axis in axes)
    index: Any = (image, slice(None), *corners, *taps)
    return windows[index].reshape(len(places), x.shape[1] * math.prod(layer.weight.shape[2:])), places


def gather(layer: Layer, weight: np.ndarray, pairs: Sequence[tuple[Values, ...]]) -> Regression:
    """The pruned network's inputs, and the dense network's results, less what a residual will add wrongly.

    So each layer also makes up for the errors of those before it.
    """
    groups, bias = layer.node.attributes.get_int("group", 1), own_bias(layer)
    matrix, source = weight.reshape(groups, layer.channels // groups, -1), name_of(required(layer.node, 0))
    skip, low, high = _epilogue(layer, pairs[0][0]) if bias is not None else (None, *_OPEN)
    width = groups * matrix.shape[2]
    most = min(max(_FEWEST_ROWS, _ROWS_AN_INPUT * matrix.shape[2]), _MOST_BYTES // (4 * (width + 6 * layer.channels)))
    count = max(1, most // len(pairs))
    x, y, added = (np.empty((count * len(pairs), n), np.float32) for n in (width, layer.channels, layer.channels))
    end = 0
    for index, (dense, pruned) in enumerate(pairs):
        (theirs, places), (ours, _) = (
            patches(layer, finite(values[source]), np.random.default_rng(index), count) for values in (dense, pruned)
        )
        if not len(places) or len(ours) != len(theirs):  # a size that depends on the data may have changed
            continue
        rows = slice(end, end := end + len(places))
        x[rows] = ours
        y[rows] = (
            (theirs.reshape(len(places), groups, -1).swapaxes(0, 1) @ matrix.mT).swapaxes(0, 1).reshape(-1, y.shape[1])
        )
        if skip:
            shape = _result_shape(layer, dense[source])
            added[rows] = _at(finite(pruned[skip]), shape, places)
            y[rows] += _at(finite(dense[skip]), shape, places) - added[rows]
    x, y, shift = x[:end], y[:end], added[:end] if skip else 0
    if not end or not np.isfinite(x.sum() + y.sum()):
        raise WorkbenchError(f"On the calibration samples, '{source}' is empty, or holds NaN or infinity.")
    y += 0 if bias is None else bias
    if (low, high) == _OPEN:
        return Regression(x, y, y, y)
    floor, ceiling = np.float32(low) - shift, np.float32(high) - shift
    least = np.where(y <= floor, -np.inf, np.minimum(y, ceiling))
    return Regression(x, y, least, np.where(y >= ceiling, np.inf, np.maximum(y, floor)))


def _epilogue(layer: Layer, live: Values) -> tuple[str | None, float, float]:
    """The residual that is added to the layer's result, if it is ready, and the bounds of the activation after."""
    result, skip = layer.node.outputs[0], None
    reader = only_reader(result)
    if reader and is_op(reader, "Add"):
        other = required(reader, int(reader.inputs[0] is result))
        if other.name not in live or not _same_shape(other, result):
            return None, *_OPEN
        skip, reader = name_of(other), only_reader(reader.outputs[0])
    if reader is None or not is_op(reader, "Relu", "Clip"):
        return skip, *_OPEN
    if is_op(reader, "Relu"):
        return skip, 0, math.inf
    low, high = argument(reader, "min", 1, -math.inf), argument(reader, "max", 2, math.inf)
    return (skip, *_OPEN) if low is None or high is None else (skip, np.asarray(low).item(), np.asarray(high).item())


def _same_shape(a: ir.Value, b: ir.Value) -> bool:
    """A size that is not static is taken to match another such."""
    if a.shape is None or b.shape is None:
        return False
    return [d if isinstance(d, int) else None for d in a.shape] == [d if isinstance(d, int) else None for d in b.shape]


def _result_shape(layer: Layer, x: np.ndarray) -> tuple[int, ...]:
    if not is_op(layer.node, "Conv"):
        return x.shape[layer.node.attributes.get_int("transA", 0)], layer.channels
    axes = window_axes(x.shape[2:], layer.weight.shape[2:], attributes(layer.node))
    return len(x), layer.channels, *(axis.outputs for axis in axes)


def _at(residual: np.ndarray, shape: tuple[int, ...], places: np.ndarray) -> np.ndarray:
    """One that is smaller than the result is spread over it, and of a larger one the first part stands for all."""
    pixels = np.broadcast_to(residual[tuple(map(slice, shape))], shape).reshape(*shape[:2], -1)
    return pixels[places // pixels.shape[2], :, places % pixels.shape[2]]


def _some(total: int, count: int, rng: np.random.Generator) -> np.ndarray:
    return np.arange(total) if total <= count else np.sort(rng.choice(total, count, replace=False))
