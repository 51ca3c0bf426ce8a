"""Any convolution, a row of the result at a time: the stem, and depthwise layers with a stride."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from workbench.backends.cpu._builder import Index, Int, Ptr, Var, Vec
from workbench.backends.cpu._kernels.kernel import Call, Epilogue, Weighted, blocks_of
from workbench.backends.cpu._layout import power_of_two
from workbench.graph._window import Axis


@dataclass(frozen=True)
class Convolution(Weighted):
    """Vectors run along a row. A row of padding is read from a line of zeros; columns of padding are cleared by
    the shuffle that picks a tap's pixels, so only the tiles at the ends of a row have code of their own."""

    vertical: Axis
    horizontal: Axis
    groups: int

    label = "window"

    @property
    def lanes(self) -> int:
        return min(self.target.lanes, power_of_two(self.result.width))

    @property
    def overreach(self) -> int:
        return 2 * self.horizontal.span + (self.lanes + 1) * self.horizontal.stride

    @property
    def depth(self) -> int:
        """Input channels in a group."""
        return self.source.channels // self.groups

    @property
    def rows(self) -> int:
        """Output channels in a block."""
        return min(8 if self.target.registers >= 32 else 4, self.result.channels // self.groups)

    @property
    def width(self) -> int:
        """Vectors in a tile."""
        return 4 if self.rows == 1 else 3 if self.target.registers >= 32 else 2

    @property
    def columns(self) -> int:
        return self.depth * self.vertical.taps * self.horizontal.taps

    @property
    def cycles(self) -> float:
        vectors = self.result.images * self.result.height * -(-self.result.width // self.lanes)
        picking = 2.5 if self.horizontal.stride > 1 else 1  # for each tap of each block
        return vectors * len(self.blocks()) * (self.columns * (0.62 * self.rows + picking) + 2 * self.rows)

    def blocks(self) -> np.ndarray:
        return blocks_of(self.result.channels, self.rows, self.groups)

    def emit(self, call: Call) -> None:
        b, source, result = call.b, self.source, self.result
        outputs = result.channels // self.groups
        blocks = -(-outputs // self.rows)
        padding = b.table(np.zeros(source.width + 2 * self.overreach)) + self.overreach
        epilogue = Epilogue(self, call, self.lanes)
        step = self.width * self.lanes
        inner = [x for x in range(0, result.width, step) if self._is_inner(x, x + step - 1)]
        edges = sorted(set(range(0, result.width, step)) - set(inner))

        for block in b.range(*self.share(call, self.groups * blocks, not self.splits_pixels)):
            group = block // blocks
            channel = group * outputs + b.min(block % blocks * self.rows, outputs - self.rows)
            weights = call.constants + block * (self.rows * (self.columns + 1))
            for line in b.range(*self.share(call, result.images * result.height, self.splits_pixels)):
                image, y = line // result.height, line % result.height
                planes = call.source + group * (self.depth * source.channel_step) + image * source.area
                corner = channel * result.channel_step + line * result.width
                looped: Iterable[Index] = b.range(inner[0], inner[-1] + 1, step) if inner else []
                for x in itertools.chain(looped, edges):
                    for row, sums in enumerate(self._tile(call, weights, planes, padding, y, x)):
                        for v, total in enumerate(sums):
                            count = min(self.lanes, result.width - x - v * self.lanes) if isinstance(x, int) else None
                            epilogue.store(total, corner + x + (row * result.channel_step + v * self.lanes), count)

    def _tile(self, call: Call, weights: Ptr, planes: Ptr, padding: Ptr, y: Int, x: Index) -> list[list[Vec]]:
        """The sums for a block of channels, from column x. Only at an edge is x a plain number."""
        b, lanes, rows, vertical, horizontal = call.b, self.lanes, self.rows, self.vertical, self.horizontal
        width = min(self.width, -(-(self.result.width - x) // lanes)) if isinstance(x, int) else self.width
        sums = [[Var((weights + row).splat(lanes)) for _ in range(width)] for row in range(rows)]

        small = self.depth == 1 and rows * vertical.taps * horizontal.taps <= 25
        for k in [0] if small else b.range(0, self.depth):
            for i in range(vertical.taps) if small else b.range(0, vertical.taps):
                at = y * vertical.stride + i * vertical.dilation - vertical.before
                line = planes + k * self.source.channel_step + at * self.source.width
                line = b.select((at >= 0) & (at < vertical.extent), line, padding) + x * horizontal.stride
                w = weights + (k * vertical.taps + i) * (horizontal.taps * rows) + rows
                for j, offset in enumerate(horizontal.offsets):
                    inputs = [self._tap(line, x, v, offset) for v in range(width)]
                    for row in range(rows):
                        weight = (w + j * rows + row).splat(lanes)
                        for total, vector in zip(sums[row], inputs, strict=True):
                            total.add_product(weight, vector)
        return [[total.get() for total in vectors] for vectors in sums]

    def _tap(self, line: Ptr, x: Index, v: int, offset: int) -> Vec:
        """The pixels that one tap sees for a vector of outputs. Taps less than a stride apart share their load."""
        axis, phase = self.horizontal, offset % self.horizontal.stride
        picks: list[int | None] = [lane * axis.stride + phase for lane in range(self.lanes)]
        if isinstance(x, int):
            for lane, column in enumerate(range(x + v * self.lanes, x + (v + 1) * self.lanes)):
                if column < axis.outputs and not 0 <= column * axis.stride + offset < axis.extent:
                    picks[lane] = None
        return (line + (v * self.lanes * axis.stride + offset - phase)).load(self.lanes * axis.stride).pick(picks)

    def _is_inner(self, first: int, last: int) -> bool:
        axis = self.horizontal
        inside = first * axis.stride + axis.offsets[0] >= 0 and last * axis.stride + axis.offsets[-1] < axis.extent
        return inside and last < axis.outputs
