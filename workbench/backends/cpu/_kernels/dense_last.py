"""Channels-last convolution of any size, transposed too, and Gemm: one input, times vectors of output channels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from workbench.backends.cpu._builder import Int, Ptr, Vec
from workbench.backends.cpu._kernels.kernel import Call, Weighted
from workbench.backends.cpu._kernels.sweep import Reach, Sums, Sweep, Tile
from workbench.backends.cpu._layout import LINE, Pixels, Plain, Planes
from workbench.graph._window import Axis, Spread

_FEW_TILES = 64
_NEAR_BYTES, _FAR_BYTES = 16 * 2**10, 256 * 2**10  # well within a first-level and a small second-level cache


@dataclass(frozen=True)
class DenseLast(Sweep, Weighted):
    """It reads its source a number at a time, so any layout will do, and a caller's array can be read where it is."""

    label = "dense, last"
    reads = (Pixels, Planes, Plain)
    exact = True

    @property
    def depth(self) -> int:
        """Input channels in a group."""
        return self.source.channels // self.groups

    @property
    def columns(self) -> int:
        return self.depth * self.vertical.taps * self.horizontal.taps

    @property
    def breadth(self) -> int:
        """Whichever leaves the fewest vectors idle."""
        vectors = -(-self.outputs // self.lanes)
        return min((2, 3) if vectors > 1 else (1,), key=lambda breadth: -vectors % breadth)

    @property
    def length(self) -> int:
        return min(14, (self.target.registers - 1) // self.breadth - 1)

    @property
    def block_size(self) -> int:
        return self.breadth * self.lanes * (1 + self.columns)

    @property
    def panel(self) -> int:
        """On a large map the source should pass by seldom. On a small one the weights should come in bit by bit."""
        return max(1, (_FAR_BYTES if self.tiles > _FEW_TILES else _NEAR_BYTES) // (4 * self.block_size))

    @property
    def tiles(self) -> int:
        """For one thread."""
        return -(
            -self.result.images
            * self.result.height
            * self.tiles_in_a_row
            // (self.threads if self.splits_pixels else 1)
        )

    @property
    def cycles(self) -> float:
        each = 0.58 if self.breadth > 1 else 0.9  # a lone vector needs a load for every multiply-add
        return self.block_count * self.columns * max(each * self.places * self.breadth, 4) + 2 * self.result_vectors

    @property
    def changing(self) -> float:
        """From planes, every input channel is another cache line."""
        scattered = self.source.channel_step >= LINE and self.depth > 4
        return super().changing + 0.3 * self.cycles * scattered

    @property
    def places(self) -> int:
        """Where the whole window is applied."""
        return (self.source if isinstance(self.horizontal, Spread) else self.result).pixels

    def blocks(self) -> np.ndarray:
        return self.channel_table()

    def pack(self, matrix: np.ndarray, bias: np.ndarray) -> np.ndarray:
        """The loop over input channels is the innermost."""
        return super().pack(matrix.reshape(len(matrix), self.depth, -1).swapaxes(1, 2).reshape(matrix.shape), bias)

    def unpack(self, packed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        matrix, bias = super().unpack(packed)
        return matrix.reshape(len(matrix), -1, self.depth).swapaxes(1, 2).reshape(matrix.shape), bias

    def multiply_adds(self, packed: np.ndarray) -> int:
        return self.result.channels * self.columns * self.places

    def emit(self, call: Call) -> None:
        if (self.vertical, self.horizontal) != (Axis(self.source.height, 1), Axis(self.source.width, 1)):
            return super().emit(call)
        # A pointwise layer has no edges, so its tiles run on from row to row.
        source, result = (each.as_one_row(not isinstance(self.source, Plain)) for each in (self.source, self.result))
        flat = replace(self, source=source, result=result, vertical=Axis(1, 1), horizontal=Axis(source.width, 1))
        return Sweep.emit(flat, call)

    def start(self, call: Call, block: Int) -> list[Vec]:
        return self._vectors(call.constants + block * self.block_size)

    def add_row(self, call: Call, sums: Sums, tile: Tile, tap: Int, line: Ptr) -> None:
        b, source, block, reach, step = call.b, self.source, tile.block, tile.reach, self.breadth * self.lanes
        weights = call.constants + block * self.block_size
        if self.groups > 1:
            line += block // (self.block_count // self.groups) * (self.depth * source.channel_step)
        for first, count in self._alike(reach):
            for j in b.range(0, count):
                for k in b.range(0, self.depth):
                    column = (tap * self.horizontal.taps + j + first) * self.depth + k
                    vectors = self._vectors(weights + (column + 1) * step)
                    self._fetch_ahead(weights, tile, column)
                    x = line + j * (self.horizontal.dilation * source.pixel_step) + k * source.channel_step
                    if source.channel_step >= LINE:  # no processor follows that many streams by itself
                        (x + (max(filter(None, reach[first]), default=0) + LINE)).prefetch()
                    for offset, totals in zip(reach[first], sums, strict=True):
                        if offset is not None:
                            number = (x + offset * source.pixel_step).splat(self.lanes)
                            for total, vector in zip(totals, vectors, strict=True):
                                total.add_product(number, vector)

    def _fetch_ahead(self, weights: Ptr, tile: Tile, column: Int) -> None:
        """On a small map each weight is used briefly, and comes from far away. So the tiles each fetch a share of
        the next panel."""
        if self.tiles <= _FEW_TILES:
            share = -(-self.breadth * self.lanes // self.tiles)  # for each column
            ahead = weights + self.panel * self.block_size + (tile.turn % self.tiles * self.columns + column) * share
            for line in range(0, share, LINE):
                (ahead + line).prefetch(level=2)

    def _vectors(self, start: Ptr) -> list[Vec]:
        return [(start + v * self.lanes).load(self.lanes) for v in range(self.breadth)]

    def _alike(self, reach: Reach) -> Iterator[tuple[int, int]]:
        """The first and the number of each run of taps that one loop can do."""
        first = 0
        for tap, columns in enumerate(reach):
            shifted = tuple(None if column is None else column + self.horizontal.dilation for column in columns)
            if reach[tap + 1 : tap + 2] != (shifted,):
                if any(column is not None for column in columns):
                    yield first, tap + 1 - first
                first = tap + 1
