"""What the channels-last kernels with a window share: tiles along a row, with vectors along channels."""

from __future__ import annotations

import functools
import itertools
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from workbench.backends.cpu._builder import Index, Int, Ptr, Var, Vec, transposed
from workbench.backends.cpu._kernels.kernel import Call, Epilogue, Kernel
from workbench.backends.cpu._layout import Kind, Pixels, Planes, power_of_two
from workbench.graph._window import Axis

# For each tap along a row and each pixel of a tile: the column that it reads, from the tile's own, or None for padding.
Reach = tuple[tuple[int | None, ...], ...]
Sums = list[list[Var[Vec]]]  # by pixel, and by vector of the block


@dataclass(frozen=True)
class Run:
    """Tiles that follow one another along a row, and have the same code."""

    x: int  # the first one's first output
    tiles: int
    reach: Reach


@dataclass(frozen=True)
class Tile:
    block: Int
    y: Int
    reach: Reach
    turn: Int  # how many tiles have gone through this block before it


@dataclass(frozen=True)
class Sweep(Kernel):
    """A tile is a few pixels by a block of channels, summed in registers. Taps in the padding are left out of the code,
    so only the tiles at the ends of a row have their own.

    Given planes for a result, it turns each tile round before it stores it. So a change of layout takes no pass
    over memory.
    """

    vertical: Axis
    horizontal: Axis
    groups: int  # a block stays within one

    reads: ClassVar[tuple[Kind, ...]] = (Pixels,)
    writes = (Pixels, Planes)

    @abstractmethod
    def start(self, call: Call, block: Int) -> list[Vec]:
        """What each pixel's sums start from."""

    @abstractmethod
    def add_row(self, call: Call, sums: Sums, tile: Tile, tap: Int, line: Ptr) -> None:
        """One row of the window. `line` is the tile's own column in it, at channel 0."""

    def finish(self, call: Call, totals: list[list[Vec]], tile: Tile) -> list[list[Vec]]:
        return totals

    @property
    def fits(self) -> bool:
        return isinstance(self.result, Pixels) or self.horizontal.period[0] == 1

    @property
    def splits_pixels(self) -> bool:
        """Sooner than with planes: threads that split channels would share every pixel's lines."""
        return self.result.pixels >= (64 if isinstance(self.result, Pixels) else 256) * self.threads

    @property
    def outputs(self) -> int:
        """Channels in a group."""
        return self.result.channels // self.groups

    @property
    def lanes(self) -> int:
        return min(self.target.lanes, power_of_two(self.outputs))

    @property
    def breadth(self) -> int:
        """Vectors in a block."""
        return 1

    @property
    def block_count(self) -> int:
        return self.groups * -(-self.outputs // (self.lanes * self.breadth))

    @property
    def panel(self) -> int:
        """Blocks that a tile goes through before the next tile has its turn."""
        return self.block_count

    @property
    def length(self) -> int:
        """Pixels in a tile, at most."""
        return 8

    @property
    def result_vectors(self) -> int:
        return self.result.pixels * self.block_count * self.breadth

    @property
    def changing(self) -> float:
        return 12 * self.result_vectors * (isinstance(self.result, Planes) and self.result.area > 1)

    def channel_table(self) -> np.ndarray:
        """For each block, its channels. In a group the last vector overlaps the one before, or repeats a channel."""
        count = self.block_count // self.groups * self.breadth
        starts = np.minimum(np.arange(count) * self.lanes, max(self.outputs - self.lanes, 0))
        within = np.minimum(starts[:, None] + np.arange(self.lanes), self.outputs - 1)
        return (np.arange(self.groups)[:, None] * self.outputs + within.ravel()).reshape(self.block_count, -1)

    def channel(self, block: Int, v: int) -> Int:
        """The first of a vector of a block."""
        each = self.block_count // self.groups
        group, index = (block // each, block % each) if self.groups > 1 else (0, block)
        last = max(self.outputs - self.lanes, 0)
        return block.b.min((index * self.breadth + v) * self.lanes, last) + group * self.outputs

    @functools.cached_property
    def runs(self) -> list[Run]:
        return list(self._runs())

    @property
    def tiles_in_a_row(self) -> int:
        return sum(run.tiles for run in self.runs)

    def _runs(self) -> Iterator[Run]:
        axis, (period, advance) = self.horizontal, self.horizontal.period

        def reach(xs: range) -> Reach:
            own = xs.start // period * advance
            rows = ([axis.position(x, tap) for x in xs] for tap in range(axis.taps))
            return tuple(tuple(p - own if p is not None and 0 <= p < axis.extent else None for p in r) for r in rows)

        for phase in range(min(period, axis.outputs)):
            row = range(phase, axis.outputs, period)
            length = -(-len(row) // -(-len(row) // self.length))  # as even as they can be
            tiles = [row[first : first + length] for first in range(0, len(row), length)]
            # Away from the ends all are alike, and a row can be very long.
            edge = (axis.span + max(axis.before, axis.after)) // length + 3
            middle = reach(tiles[len(tiles) // 2])
            reaches = [middle if edge <= i < len(tiles) - edge else reach(tile) for i, tile in enumerate(tiles)]
            for same, group in itertools.groupby(zip(reaches, tiles, strict=True), key=lambda pair: pair[0]):
                alike = [tile for _, tile in group]
                yield Run(alike[0].start, len(alike), same)

    def emit(self, call: Call) -> None:
        b, axis, (period, advance) = call.b, self.vertical, self.horizontal.period
        positions = (axis.position(y, tap) for y in range(axis.outputs) for tap in range(axis.taps))
        rows = b.table(np.array([p if p is not None and 0 <= p < axis.extent else -1 for p in positions]))
        lines = self.result.images * self.result.height
        by_line = self.splits_pixels and lines > 1

        start, stop = self.share(call, self.block_count, not self.splits_pixels)
        for first in b.range(start, stop, self.panel):
            for line in b.range(*self.share(call, lines, by_line)):
                image, y = line // self.result.height, line % self.result.height
                earlier = line * self.tiles_in_a_row
                for run in self.runs:
                    for index in b.range(*self.share(call, run.tiles, self.splits_pixels and not by_line)):
                        gone = index * len(run.reach[0])
                        column = (gone + run.x // period) * advance
                        corner = call.source + image * self.source.image_step + column * self.source.pixel_step
                        pixel = y * self.result.width + gone * period + run.x
                        place = image * self.result.image_step + pixel * self.result.pixel_step
                        for block in b.range(first, b.min(first + self.panel, stop)):
                            tile = Tile(block, y, run.reach, earlier + index)
                            self._store(call, self._sum(call, tile, corner, rows), block, place)
                    earlier += run.tiles

    def _sum(self, call: Call, tile: Tile, corner: Ptr, rows: Ptr) -> list[list[Vec]]:
        initial, taps = self.start(call, tile.block), self.vertical.taps
        sums = [[Var(vector) for vector in initial] for _ in tile.reach[0]]
        for tap in call.b.range(0, taps):
            row = (rows + tile.y * taps + tap).integer()
            with call.b.when(row >= 0):
                self.add_row(call, sums, tile, tap, corner + row * (self.source.width * self.source.pixel_step))
        return self.finish(call, [[total.get() for total in vectors] for vectors in sums], tile)

    def _store(self, call: Call, totals: list[list[Vec]], block: Int, place: Index) -> None:
        result, count = self.result, min(self.lanes, self.outputs)
        corners = [self.channel(block, v) * result.channel_step + place for v in range(self.breadth)]
        if isinstance(result, Pixels):
            epilogue, step = Epilogue(self, call, self.lanes), self.horizontal.period[0] * result.pixel_step
            for pixel, vectors in enumerate(totals):
                for corner, total in zip(corners, vectors, strict=True):
                    epilogue.store(total, corner + pixel * step, count)
            return
        for v, corner in enumerate(corners):
            for first in range(0, len(totals), self.lanes):
                rows = [vectors[v] for vectors in totals[first : first + self.lanes]]
                columns = transposed(rows)[:count]
                epilogue = Epilogue(self, call, columns[0].lanes)
                for lane, column in enumerate(columns):
                    epilogue.store(column, corner + (lane * result.channel_step + first), len(rows))
