"""Channels-last convolution of any size, transposed too: one input, times vectors of output channels."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from workbench._arithmetic import ceil_div
from workbench.backends._packing import Packing
from workbench.backends.cpu._layout import LINE
from workbench.backends.cpu.kernels.call import Call
from workbench.backends.cpu.kernels.kernel import Tile, source_of
from workbench.backends.cpu.kernels.panels import DenseWeight, Panels
from workbench.backends.cpu.kernels.sweep import Reach, Sweep, Totals, Turn
from workbench.graph._window import Spread
from workbench.loops._ir import Pointer, Value
from workbench.lower._places import Slot
from workbench.lower._program import Group
from workbench.lower._view import View

_FEW_TILES = 64


class WindowLast(Sweep):
    """It reads its source a number at a time, so any layout will do, and a caller's array can be read where it is."""

    name = "window"

    @classmethod
    def misfits(cls, group: Group, padded: set[int], in_arena: set[int]) -> list[int]:
        return [] if group.view(source := source_of(group)).is_strided else [source]

    @property
    def groups(self) -> int:
        return self.group.view(self.weight.numbers).shape[0]

    @property
    def inputs(self) -> int:
        """Channels in a group."""
        return self.source.channels // self.groups

    @functools.cached_property
    def panels(self) -> Panels:
        return Panels(self.depth, self.outputs, self.lanes, self.tile.vectors)

    def proposal(self) -> Tile:
        """Whichever leaves the fewest vectors idle."""
        count = self.largest_tile().vectors
        vectors = min((2, 3) if count > 1 else (1,), key=lambda vectors: -count % vectors)
        return Tile(self.fitted(min(14, (self.target.registers - 1) // vectors - 1)), vectors)

    def largest_tile(self) -> Tile:
        return Tile(super().largest_tile().lines, ceil_div(self.outputs, self.lanes))

    @property
    def block_size(self) -> int:
        return self.panels.width * self.depth

    @property
    def together(self) -> int:
        """On a large map the source should pass by seldom. On a small one the weights should come in bit by bit."""
        room = self.target.l2 // 4 if self.tiles > _FEW_TILES else self.target.l1 // 3
        return max(1, room // (4 * self.block_size))

    @property
    def places(self) -> int:
        """Where the whole window is applied."""
        source = self.source
        return source.images * source.height * source.width if isinstance(self.across, Spread) else self.pixels

    @property
    def cycles(self) -> float:
        each = 0.56 if self.tile.vectors > 1 else 0.9  # a lone vector needs a load for every multiply-add
        scattered = self.source.channel_step >= LINE and self.inputs > 4  # every input channel is another cache line
        vectors = self.blocks * self.tile.vectors
        return vectors * (self.depth * max(each * self.places, 2) * (1 + 0.3 * scattered) + 2 * self.pixels)

    def multiply_adds(self) -> int:
        return self.places * self.groups * self.outputs * self.depth

    def packing(self, slot: Slot, zeros: float | None) -> Packing:
        """The loop over input channels is the innermost."""
        view = self.group.view(self.weight.numbers).reshaped(
            (self.groups, self.inputs, self.depth // self.inputs, self.outputs)
        )
        assert view is not None
        group, channel, tap, column = view.axes
        return DenseWeight(slot, View((group, tap + channel, column)), self.panels)

    def add_row(self, call: Call, totals: Totals, turn: Turn, tap: Value, line: Pointer) -> None:
        b, source, width = call.b, self.source, self.panels.width
        weights = call.operands[self.weight.numbers] + turn.block * self.block_size
        if self.groups > 1:
            line += turn.block // self.panels.count * (self.inputs * source.channel_step)
        for first, count in self._alike(turn.reach):
            for j in b.range(0, count, name="j"):
                for k in b.range(0, self.inputs, name="k"):
                    word = (tap * self.across.taps + j + first) * self.inputs + k
                    vectors = [(weights + word * width + v).load(self.lanes) for v in range(0, width, self.lanes)]
                    self._fetch_ahead(weights, turn, word)
                    x = line + j * (self.across.dilation * source.pixel_step) + k * source.channel_step
                    if self.inputs <= 4:  # a picture comes from far away, so the next row of outputs' is sent for
                        (x + self.down.stride * source.row_step + j * LINE).prefetch()
                    elif source.channel_step >= LINE:  # no processor follows that many streams by itself
                        (x + (max(filter(None, turn.reach[first]), default=0) + LINE)).prefetch()
                    for offset, own in zip(turn.reach[first], totals, strict=True):
                        if offset is not None:
                            number = (x + offset * source.pixel_step).splat(self.lanes)
                            for total, vector in zip(own, vectors, strict=True):
                                total.add_product(number, vector)

    def _fetch_ahead(self, weights: Pointer, turn: Turn, word: Value) -> None:
        """On a small map each weight is used briefly, and comes from far away. So the tiles each fetch a share of
        the next blocks."""
        if self.tiles <= _FEW_TILES:
            tiles = ceil_div(self.tiles, 2) if self.splits_pixels else self.tiles
            share = ceil_div(self.panels.width, tiles)  # for each word
            ahead = weights + self.together * self.block_size + (turn.earlier % tiles * self.depth + word) * share
            for line in range(0, share, LINE):
                (ahead + line).prefetch(level=2)

    def _alike(self, reach: Reach) -> Iterator[tuple[int, int]]:
        """The first and the number of each run of taps that one loop can do."""
        first = 0
        for tap, columns in enumerate(reach):
            shifted = tuple(None if column is None else column + self.across.dilation for column in columns)
            if reach[tap + 1 : tap + 2] != (shifted,):
                if any(column is not None for column in columns):
                    yield first, tap + 1 - first
                first = tap + 1
