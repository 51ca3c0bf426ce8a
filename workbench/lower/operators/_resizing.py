"""Resize. Each pixel of the result is one of the source, or a blend of four. Tables say which."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from workbench.graph._permutations import Perm, inverse, permute
from workbench.graph._resize import Sampling, scales_of
from workbench.lower._formula import Expr
from workbench.lower._fusion import Fusion
from workbench.lower._operands import Elements, Operand, require
from workbench.lower._view import View
from workbench.lower.operators._moving import PICKS
from workbench.lower.operators._table import floats, lowers

_FEW_CHANNELS, _LONG_SIDE = 4, 32


@lowers("Resize")
def _resize(f: Fusion, node: ir.Node, x: Operand, *_: Operand | None) -> Elements:
    floats(x)
    scales, sampling = scales_of(node) or [], Sampling.of(node)
    kept = [axis for axis, scale in enumerate(scales) if scale == 1]
    require(len(x.shape) == len(scales) == 4 and len(kept) >= 2, "the kernel for Resize is for two axes of four")
    require(sampling, "the kernel for Resize takes the nearest pixel or interpolates linearly")
    assert sampling is not None
    sizes = [sampling.outputs(size, scale) for size, scale in zip(x.shape, scales, strict=True)]
    require(all(sizes), "the kernel for Resize enlarges by whole factors, or interpolates to a whole size")
    batch, channel = kept[0], 1 if 1 in kept[1:] else kept[-1]  # a pass may have moved a Transpose across it
    down, across = (axis for axis in range(4) if axis not in (batch, channel))
    require(math.prod(map(max, x.shape, sizes)) // x.shape[batch] < 2**31, "its image has 2^31 elements or more")
    if sampling.rounding or x.shape[channel] > _FEW_CHANNELS or min(sizes[down], x.shape[across]) < _LONG_SIDE:
        return _sampled(f, x, sizes, (batch, down, across, channel), sampling)
    # The channels of a picture would leave the vectors nearly empty. So each side in turn fills them for the other.
    halfway = [sizes[axis] if axis == down else size for axis, size in enumerate(x.shape)]
    x = _sampled(f, x, halfway, (batch, channel, down, across), sampling)
    return _sampled(f, x, sizes, (batch, channel, across, down), sampling)


def _sampled(f: Fusion, x: Operand, sizes: Sequence[int], order: Perm, sampling: Sampling) -> Elements:
    """The two axes in the middle of this order may change, and vectors run along the last."""
    if not (changed := [axis for axis in (1, 2) if sizes[order[axis]] != x.shape[order[axis]]]):
        return f.plain(x)
    image = f.as_matrix(f.transpose(f.plain(x), order), PICKS)
    image = image if image.view.is_strided and image.view.is_dense_along(-1) else f.copied(image, PICKS)
    shape, axes = tuple(permute(sizes, order)), image.view.axes
    still = tuple(() if axis in changed else modes for axis, modes in enumerate(axes))
    first, group = image.seen(View(still, image.view.offset).broadcast(shape)), f.start(shape)

    def taps(axis: int) -> Iterator[list[Expr]]:
        """Each one's offset and its weight."""
        inputs, weights = sampling.sources(image.shape[axis], shape[axis])
        for tap in zip(inputs.T * image.view.step(axis), weights.T, strict=True):
            tables = (Elements.table(f.node, each.reshape(-1, *[1] * (3 - axis))) for each in tap)
            yield [f.load(group, f.broadcast(table, shape), "") for table in tables]

    def corner(*own: list[Expr]) -> tuple[Expr, Expr]:
        offsets, weights = zip(*own, strict=True)
        return f.load(group, first, "", functools.reduce(operator.add, offsets)), functools.reduce(
            operator.mul, weights
        )

    (total, weight), *others = itertools.starmap(corner, itertools.product(*map(taps, changed)))
    total = total * weight if others else total
    for pixel, weight in others:
        total = pixel.times_plus(weight, total)
    return f.transpose(Elements.of(group, total, x.dtype), inverse(order))
