"""Any channels-first convolution, a row of the result at a time: a stem, or a depthwise layer with a stride."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable

import numpy as np

from workbench._arithmetic import ceil_div, power_of_two
from workbench.backends._packing import Packing
from workbench.backends.cpu._layout import LINE
from workbench.backends.cpu.kernels.call import Call
from workbench.backends.cpu.kernels.kernel import ChannelsFirst, Tile, Windowed, source_of, window_of
from workbench.backends.cpu.kernels.panels import DenseWeight, Panels
from workbench.loops._ir import Index, Pointer, Value
from workbench.lower._formula import ROW
from workbench.lower._places import Slot
from workbench.lower._program import Group


class Window(ChannelsFirst, Windowed):
    """Vectors run along a row. A row of padding is read from a line of zeros; columns of padding are cleared by
    the shuffle that picks a tap's pixels, so only the tiles at the ends of a row have code of their own."""

    name = "window"

    @classmethod
    def can_read(cls, group: Group, in_arena: bool) -> bool:
        """Its loads stay within a row that is long enough for one, so it may read a caller's picture where it is."""
        view, across = group.view(source_of(group)), window_of(group)[1]
        rows = view.is_strided and view.is_dense_along(2)
        return rows and (in_arena or across.extent >= LINE * across.stride)

    @property
    def lanes(self) -> int:
        return min(self.target.lanes, power_of_two(self.across.outputs))

    @property
    def overreach(self) -> int:
        return 2 * self.across.span + (self.lanes + 1) * self.across.stride

    def proposal(self) -> Tile:
        roomy, most = self.target.registers >= 32, self.largest_tile()
        lines = min(8 if roomy else 4, most.lines)
        return Tile(lines, min(4 if lines == 1 else 3 if roomy else 2, most.vectors))

    def largest_tile(self) -> Tile:
        return Tile(self.channels // self.groups, ceil_div(self.across.outputs, self.lanes))

    @functools.cached_property
    def panels(self) -> Panels:
        return Panels(self.depth, self.channels // self.groups, self.tile.lines)

    @property
    def blocks(self) -> int:
        return self.groups * self.panels.count

    @property
    def rows(self) -> int:
        return self.source.images * self.down.outputs

    @property
    def splits_pixels(self) -> bool:
        return super().splits_pixels and self.rows > 1

    @property
    def tasks(self) -> int:
        return self.rows if self.splits_pixels else self.blocks

    @property
    def cycles(self) -> float:
        picking, lines = 2.5 if self.across.stride > 1 else 1, self.tile.lines  # for each tap of each block
        each = self.depth * (0.62 * lines + picking) + 2 * lines
        return self.rows * self.largest_tile().vectors * self.blocks * each

    def packing(self, slot: Slot, zeros: float | None) -> Packing:
        return DenseWeight(slot, self.group.view(self.weight.numbers), self.panels)

    def emit(self, call: Call) -> None:
        b, source, width, lanes = call.b, self.source, self.across.outputs, self.lanes
        padding = b.table(np.zeros(source.width + 2 * self.overreach), "padding") + self.overreach
        step = self.tile.vectors * lanes
        inner = [x for x in range(0, width, step) if self._is_inner(x, x + step - 1)]
        edges = sorted(set(range(0, width, step)) - set(inner))

        for block in b.range(*call.share(self.blocks, not self.splits_pixels), name="block"):
            group = block // self.panels.count
            channel = group * self.panels.columns + self.panels.column(b, block % self.panels.count)
            weights = call.operands[self.weight.numbers] + block * (self.tile.lines * self.depth)
            biases = [call.bias((0, 0, channel + line), ROW, lanes) for line in range(self.tile.lines)]
            for row in b.range(*call.share(self.rows, self.splits_pixels), name="row"):
                image, y = (row // self.down.outputs, row % self.down.outputs) if source.images > 1 else (0, row)
                planes = call.address(source_of(self.group), (image, 0, 0, group * (source.channels // self.groups)))
                looped: Iterable[Index] = b.range(inner[0], inner[-1] + 1, step, "x") if inner else []
                for x in itertools.chain(looped, edges):
                    left = width - x if isinstance(x, int) else step
                    sums = self._tile(call, weights, biases, planes, padding, y, x)
                    sums = [[each.resized(min(lanes, left - v * lanes)) for v, each in enumerate(own)] for own in sums]
                    call.finish_columns(sums, row * width + x, channel)

    def _tile(
        self, call: Call, weights: Pointer, biases: list[Value], planes: Pointer, padding: Pointer, y: Value, x: Index
    ) -> list[list[Value]]:
        """The sums for a block of channels, from column x. Only at an edge is x a plain number."""
        b, lanes, (lines, vectors), down, across = call.b, self.lanes, self.tile, self.down, self.across
        vectors = min(vectors, ceil_div(across.outputs - x, lanes)) if isinstance(x, int) else vectors
        totals = [[b.variable(bias) for _ in range(vectors)] for bias in biases]

        inputs = self.source.channels // self.groups
        for k in b.range(0, inputs, name="k"):
            small = inputs == 1 and lines * self.depth <= 25
            for i in range(down.taps) if small else b.range(0, down.taps, name="tap"):
                at = y * down.stride + i * down.dilation - down.before
                row = planes + k * self.source.channel_step + at * self.source.row_step
                row = row.where((at >= 0) & (at < down.extent), padding) + x * across.stride
                own = weights + (k * down.taps + i) * (across.taps * lines)
                for j, offset in enumerate(across.offsets):
                    pixels = [self._tap(row, x, v, offset) for v in range(vectors)]
                    for weight, line in zip(b.splats(own + j * lines, lines, lanes), totals, strict=True):
                        for total, vector in zip(line, pixels, strict=True):
                            total.add_product(weight, vector)
        return [[total.get() for total in line] for line in totals]

    def _tap(self, row: Pointer, x: Index, v: int, offset: int) -> Value:
        """The pixels that one tap sees for a vector of outputs. Taps less than a stride apart share their load."""
        axis, length = self.across, self.lanes * self.across.stride
        first = v * length + offset - offset % axis.stride  # of the load, from the tile's own column
        reads: list[int | None] = [v * length + lane * axis.stride + offset for lane in range(self.lanes)]
        if isinstance(x, int):
            own = x * axis.stride
            reads = [at if at is not None and 0 <= own + at < axis.extent else None for at in reads]
            first = min(max(first, -own), axis.extent - length - own) if length <= axis.extent else first
        return (row + first).load(length).pick([None if at is None else at - first for at in reads])

    def _is_inner(self, first: int, last: int) -> bool:
        axis = self.across
        start, stop = first * axis.stride + axis.offsets[0], (last + 1) * axis.stride + axis.offsets[-1]
        return start >= 0 and stop <= axis.extent and last < axis.outputs
