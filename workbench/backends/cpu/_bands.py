"""Fusing a block of layers over bands of rows, so that what lies between them never leaves the cache.

A block is two convolutions and then a pointwise one, such as expand, depthwise and project. The first two treat a band
as a small image, with their usual padding. That spoils the rows at a cut, so a band has a few to spare, and the last
layer skips those. At the top and the bottom of the image the band moves inward instead of shrinking. So every band has
the same height, and the same three kernels serve for all. Each thread takes whole bands, in buffers of its own.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from workbench.backends.cpu._kernels.kernel import Kernel, Weighted
from workbench.backends.cpu._kernels.sparse_window import SparseWindow
from workbench.backends.cpu._layout import LINE, Layout, Pixels
from workbench.backends.cpu._operation import Operation, Place
from workbench.graph._window import Axis, Spread

_NEAR_BYTES = 900 * 2**10  # most of a second-level cache
_WORTH = 2  # what lies between a block's layers must be so many times that
_MOST_REPEATED = 1.45  # of the first two layers' work


Fresh = Callable[[str, str], Place]  # a new buffer, from a name and a suffix


def in_bands(operations: Sequence[Operation], fresh: Fresh) -> Iterator[Operation]:
    uses = Counter(place.buffer for op in operations for place in (op.source, op.result, op.residual) if place)
    index = 0
    while index < len(operations):
        block = operations[index : index + 3]
        bands = _choose(block) if _is_block(block, uses) else None
        yield from bands.calls(block, fresh) if bands else block[:1]
        index += len(block) if bands else 1


@dataclass(frozen=True)
class _Bands:
    """In rows of the block's result."""

    height: int  # of the whole
    rows: int  # that a band gives
    above: int  # that it has to spare
    below: int

    @property
    def span(self) -> int:
        return self.above + self.rows + self.below

    @property
    def firsts(self) -> list[int]:
        """The last band overlaps the one before it."""
        return [min(first, self.height - self.rows) for first in range(0, self.height, self.rows)]

    @property
    def repeated(self) -> float:
        return len(self.firsts) * self.span / self.height

    def suit(self, threads: int) -> bool:
        """Each has as many bands, and the two that overlap go to the same one."""
        each, left = divmod(len(self.firsts), threads)
        return not left and (each > 1 or self.height % self.rows == 0)

    def calls(self, block: Sequence[Operation], fresh: Fresh) -> Iterator[Operation]:
        threads, resized = block[0].kernel.threads, self.operations(block)
        each, shares = len(self.firsts) // threads, []
        for thread in range(threads):
            inner = [fresh(op.result.buffer, f"thread {thread}") if thread else op.result for op in block[:2]]
            firsts = self.firsts[thread * each :][:each]
            shares.append([op for first in firsts for op in self._band(resized, first, *inner)])
        return (replace(own, others=tuple(others)) for own, *others in zip(*shares, strict=True))

    def _band(self, block: Sequence[Operation], first: int, one: Place, two: Place) -> Iterator[Operation]:
        (head, middle, tail), top = block, min(max(first - self.above, 0), self.height - self.span)
        yield replace(head, source=_down(head.source, head.kernel.source, top * _scales(block)[0]), result=one)
        yield replace(middle, source=one, result=two)
        yield replace(
            tail,
            source=_down(two, tail.kernel.source, first - top),
            result=_down(tail.result, tail.kernel.result, first),
            residual=tail.residual and _down(tail.residual, tail.kernel.result, first),
        )

    def operations(self, block: Sequence[Operation]) -> list[Operation]:
        """With kernels for one band."""
        whole = [op.kernel.source for op in block]
        source, *inner = (
            replace(layout, height=layout.height - (self.height - self.span) * scale)
            for layout, scale in zip(whole, _scales(block), strict=True)
        )
        sources = whole[0].band(source.height), inner[0], inner[1].band(self.rows)
        results = *inner, block[2].kernel.result.band(self.rows)
        return list(map(_resized, block, sources, results))


def _is_block(block: Sequence[Operation], uses: Counter[str]) -> bool:
    if sum(isinstance(op.kernel, Weighted) and not isinstance(op.kernel, SparseWindow) for op in block) < 3:
        return False
    axes, last = [_vertical(op.kernel) for op in block], block[2].kernel
    if last.source.images > 1 or axes[2] != Axis(last.result.height, 1) or any(isinstance(a, Spread) for a in axes):
        return False
    return all(
        (op.result, op.kernel.result, op.residual) == (after.source, after.kernel.source, None)
        and not op.result.outside
        and uses[op.result.buffer] == 2
        for op, after in itertools.pairwise(block)
    )


def _choose(block: Sequence[Operation]) -> _Bands | None:
    """Of the bands that fit in the cache, those that repeat the least work."""
    last, scales = block[2].kernel, _scales(block)
    height, threads = last.result.height, last.threads
    row_bytes = sum(op.kernel.source.nbytes for op in block[1:]) / height
    if row_bytes * height < _WORTH * _NEAR_BYTES:
        return None

    first, final, above, below = 0, height - 1, 0, 0  # the rows that the result's first and final rows reach
    for op, scale in zip(block[::-1], scales[::-1], strict=True):
        axis = _vertical(op.kernel)
        first, final = first * axis.stride + axis.offsets[0], final * axis.stride + axis.offsets[-1]
        above, below = max(above, -(first // scale)), max(below, -((axis.extent - 1 - final) // scale))

    # A kernel on planes stores whole vectors, and loads them fastest from the start of a line.
    on_planes = any(not isinstance(layout, Pixels) for layout in (last.source, last.result))
    step = LINE // math.gcd(LINE, last.result.width) if on_planes else 1
    above += -above % step
    most = min(int(_NEAR_BYTES / row_bytes), height - 1) - above - below
    options = [_Bands(height, rows, above, below) for rows in range(step, most + 1, step)]
    options = [bands for bands in options if bands.suit(threads)]
    best = min(options, key=lambda bands: bands.repeated, default=None)
    if best is None or best.repeated > _MOST_REPEATED:
        return None
    return best if all(op.kernel.fits and op.kernel.source.height > 0 for op in best.operations(block)) else None


def _vertical(kernel: Kernel) -> Axis:
    return getattr(kernel, "vertical", Axis(kernel.source.height, 1))


def _scales(block: Sequence[Operation]) -> list[int]:
    """How many rows of each layer's source go to one of the block's result."""
    return [math.prod(_vertical(op.kernel).stride for op in block[index:]) for index in range(len(block))]


def _resized(op: Operation, source: Layout, result: Layout) -> Operation:
    fields: dict[str, Any] = {"source": source, "result": result, "threads": 1}
    if hasattr(op.kernel, "vertical"):
        fields["vertical"] = replace(_vertical(op.kernel), extent=source.height)
    kernel = replace(op.kernel, **fields)
    assert op.weights is not None
    assert isinstance(kernel, Weighted)
    return replace(op, kernel=kernel, weights=replace(op.weights, kernel=kernel))


def _down(place: Place, layout: Layout, rows: int) -> Place:
    return replace(place, offset=place.offset + 4 * rows * layout.width * layout.pixel_step)
