"""What the channels-last kernels with a window share: tiles along a row, with vectors along channels."""

from __future__ import annotations

import functools
import itertools
from abc import abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from workbench._arithmetic import ceil_div, even_piece, power_of_two
from workbench.backends.cpu.kernels.call import Call
from workbench.backends.cpu.kernels.kernel import Tile, Windowed, source_of
from workbench.backends.cpu.kernels.panels import Panels
from workbench.loops._ir import Index, Pointer, Value, Variable
from workbench.lower._formula import COLUMN
from workbench.lower._program import Group

# For each tap along a row and each pixel of a tile: the column that it reads, from the tile's own, or None for padding.
Reach = tuple[tuple[int | None, ...], ...]
Totals = list[list[Variable]]  # by pixel, and by vector


class Run(NamedTuple):
    """Tiles that follow one another along a row, and have the same code."""

    x: int  # the first one's first output
    tiles: int
    reach: Reach


class Turn(NamedTuple):
    """Of one tile."""

    block: Value  # of channels: a panel of a group
    reach: Reach
    earlier: Value  # how many tiles have gone through this block before it


class Sweep(Windowed):
    """Taps in the padding are left out of the code, so only the tiles at the ends of a row have their own."""

    @classmethod
    def misfits(cls, group: Group, padded: set[int], in_arena: set[int]) -> list[int]:
        view = group.view(source := source_of(group))
        return [] if view.is_strided and view.is_dense_along(-1) else [source]

    @abstractmethod
    def add_row(self, call: Call, totals: Totals, turn: Turn, tap: Value, line: Pointer) -> None:
        """One row of the window. `line` is the tile's own column in it, at channel 0."""

    def start(self, call: Call, channel: Value) -> Value:
        return call.bias((0, 0, channel), COLUMN, self.panels.filled, aligned=False).resized(self.lanes)

    def result(self, call: Call, total: Value) -> Value:
        return total

    @property
    def groups(self) -> int:
        """A block stays within one."""
        return 1

    @property
    def outputs(self) -> int:
        """Channels in a group."""
        return self.group.frame[COLUMN] // self.groups

    @property
    def lanes(self) -> int:
        return min(self.target.lanes, power_of_two(self.outputs))

    @functools.cached_property
    def panels(self) -> Panels:
        return Panels(self.down.taps * self.across.taps, self.outputs, self.lanes, self.tile.vectors)

    @property
    def blocks(self) -> int:
        return self.groups * self.panels.count

    @property
    def together(self) -> int:
        """Blocks that a tile goes through before the next tile has its turn."""
        return self.blocks

    @property
    def pixels(self) -> int:
        return self.group.frame[0] * self.group.frame[1]

    @property
    def splits_pixels(self) -> bool:
        """Sooner than channels first: threads that split channels would share every pixel's lines."""
        return self.pixels >= 128

    @property
    def tiles(self) -> int:
        return self.source.images * self.down.outputs * sum(run.tiles for run in self.runs)

    @property
    def tasks(self) -> int:
        return self.tiles if self.splits_pixels else self.blocks

    def largest_tile(self) -> Tile:
        return Tile(ceil_div(self.across.outputs, self.across.period[0]), 1)

    def fitted(self, most: int) -> int:
        """Pixels in a tile, as even as they can be."""
        return even_piece(self.largest_tile().lines, most)

    def channel(self, call: Call, block: Value, vector: Index = 0) -> Value:
        group, panel = (block // self.panels.count, block % self.panels.count) if self.groups > 1 else (0, block)
        return self.panels.column(call.b, panel, vector) + group * self.outputs

    @functools.cached_property
    def runs(self) -> list[Run]:
        return list(self._runs())

    def _runs(self) -> Iterator[Run]:
        axis, (period, advance), length = self.across, self.across.period, self.tile.lines

        def reach(xs: range) -> Reach:
            own = xs.start // period * advance
            rows = ([axis.position(x, tap) for x in xs] for tap in range(axis.taps))
            return tuple(tuple(p - own if p is not None and 0 <= p < axis.extent else None for p in r) for r in rows)

        for phase in range(min(period, axis.outputs)):
            row = range(phase, axis.outputs, period)
            tiles = [row[first : first + length] for first in range(0, len(row), length)]
            # Away from the ends all are alike, and a row can be very long.
            edge = (axis.span + max(axis.before, axis.after)) // length + 3
            middle = reach(tiles[len(tiles) // 2])
            reaches = [middle if edge <= i < len(tiles) - edge else reach(tile) for i, tile in enumerate(tiles)]
            for same, group in itertools.groupby(zip(reaches, tiles, strict=True), key=lambda pair: pair[0]):
                alike = [tile for _, tile in group]
                yield Run(alike[0].start, len(alike), same)

    def emit(self, call: Call) -> None:
        b, down, source, (period, advance) = call.b, self.down, self.source, self.across.period
        positions = (down.position(y, tap) for y in range(down.outputs) for tap in range(down.taps))
        rows = b.table(np.array([p if p is not None and 0 <= p < down.extent else -1 for p in positions]), "rows")
        in_a_row = sum(run.tiles for run in self.runs)

        start, stop = call.share(self.blocks, not self.splits_pixels)
        for first in b.range(start, stop, self.together, "blocks"):
            whole = ((line, (0, in_a_row)) for line in b.range(0, self.tiles // in_a_row, name="line"))
            for line, (low, high) in call.nested(in_a_row, "line") if self.splits_pixels else whole:
                image, y = (line // down.outputs, line % down.outputs) if source.images > 1 else (0, line)
                earlier = 0
                for run in self.runs:
                    for index in b.range(b.max(low - earlier, 0), b.min(high - earlier, run.tiles), name="tile"):
                        gone = index * len(run.reach[0])
                        corner = call.address(source_of(self.group), (image, 0, (gone + run.x // period) * advance, 0))
                        pixel = y * self.across.outputs + gone * period + run.x
                        for block in b.range(first, b.min(first + self.together, stop), name="block"):
                            turn = Turn(block, run.reach, line * in_a_row + index + earlier)
                            sums = self._sums(call, turn, corner, rows + y * down.taps)
                            channel = functools.partial(self.channel, call, block)
                            call.finish_rows(sums, image, pixel, channel, period, aligned=self.groups == 1)
                    earlier += run.tiles

    def _sums(self, call: Call, turn: Turn, corner: Pointer, rows: Pointer) -> list[list[Value]]:
        initial = [self.start(call, self.channel(call, turn.block, vector)) for vector in range(self.tile.vectors)]
        totals = [[call.b.variable(vector) for vector in initial] for _ in turn.reach[0]]
        for tap in call.b.range(0, self.down.taps, name="tap"):
            with call.b.when((row := (rows + tap).integer()) >= 0):
                self.add_row(call, totals, turn, tap, corner + row * self.source.row_step)
        return [[self.result(call, total.get()).resized(self.panels.filled) for total in own] for own in totals]
