"""Dense pointwise convolution, and Gemm: result[channel, pixel] = sum of weight[channel, k] * source[k, pixel]."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from workbench.backends.cpu._builder import Index, Int, Ptr, Var, Vec
from workbench.backends.cpu._kernels.kernel import Call, Epilogue, Weighted, blocks_of
from workbench.backends.cpu._layout import power_of_two

_NEAR_BYTES, _FAR_BYTES = 24 * 2**10, 256 * 2**10  # about half of a first-level and of a small second-level cache
_PREFETCH = 1024  # floats ahead in the weights


@dataclass(frozen=True)
class Tile:
    """The pixels whose sums are in registers together, for each output channel of a block or a few.

    Whole vectors run along pixels. The few pixels left over are taken singly, with vectors along channels:
    that way a 7x7 map costs 49 pixels' work, not 64, and a 2x2 map or a classifier still fills its vectors.
    """

    vectors: int
    singles: int = 0


@dataclass(frozen=True)
class DensePointwise(Weighted):
    """The blocks of weights are the same for every size of map and batch, so that functions can share them.
    Where there are too few pixels to fill the registers, a tile takes several blocks at once."""

    label = "dense"

    @property
    def rows(self) -> int:
        """Channels in a block."""
        return min(8 if self.target.registers >= 32 else 6, self.result.channels)

    @property
    def columns(self) -> int:
        return self.source.channels

    @property
    def block_size(self) -> int:
        return self.rows * (1 + self.columns)

    def blocks(self) -> np.ndarray:
        return blocks_of(self.result.channels, self.rows)

    @property
    def cycles(self) -> float:
        tiles = self.tiling()[1] if self.vectors < 64 else [Tile(self.vectors)]
        vectors = sum(tile.vectors + tile.singles / min(self.rows, self.target.lanes) for tile in tiles)
        return 0.58 * vectors * self.blocks().size * (self.columns + 4)

    def tiling(self) -> tuple[int, list[Tile]]:
        """The blocks that are taken together, and the tiles of a plane. All tiles but the last are alike."""
        lanes, roomy = self.target.lanes, self.target.registers >= 32
        sums, width, spare = (24, 3, lanes // 4) if roomy else (12, 2, lanes // 8)
        vectors, singles = divmod(self.result.pixels, lanes)
        if vectors == 0:
            together, tiles = max(1, lanes * min(4, sums // singles) // self.rows), [Tile(0, singles)]
        else:
            if singles > spare:
                vectors, singles = vectors + 1, 0
            together = 2 if vectors == 1 else 1
            tiles = [Tile(width)] * ((vectors - 1) // width) + [Tile((vectors - 1) % width + 1, singles)]
        return min(together, len(self.blocks())), tiles

    def emit(self, call: Call) -> None:
        b, count = call.b, len(self.blocks())
        together, tiles = self.tiling()
        usual, last = tiles[0], tiles[-1]
        alike = len(tiles) - (last != usual)
        step = usual.vectors * self.target.lanes

        # A panel is the run of tiles that stays in cache while every block of channels reads it.
        tile_bytes = 4 * self.source.channels * max(step, 1)
        panel = near if (near := _NEAR_BYTES // tile_bytes) >= 4 else max(1, _FAR_BYTES // tile_bytes)

        start, stop = self.share(call, len(tiles), self.splits_pixels)
        for first in b.range(start, stop, panel):
            end = b.min(first + panel, stop)
            for turn in b.range(*self.share(call, -(-count // together), not self.splits_pixels)):
                block = b.min(turn * together, count - together) if together > 1 else turn
                weights = call.constants + block * self.block_size
                corners = [self._channel(block + n) * self.result.channel_step for n in range(together)]
                for tile in b.range(first, b.min(end, alike)):
                    self._tile(call, weights, block, corners, tile * step, usual)
                if last != usual:
                    with b.when(end > alike):
                        self._tile(call, weights, block, corners, alike * step, last)

    def _tile(self, call: Call, weights: Ptr, block: Int, corners: list[Int], pixel: Index, tile: Tile) -> None:
        b, lanes, pitch, rows, together = call.b, self.target.lanes, self.result.channel_step, self.rows, len(corners)
        singles = range(tile.vectors * lanes, tile.vectors * lanes + tile.singles)
        whole = list(itertools.product(range(together if tile.vectors else 0), range(rows)))
        places = [n * self.block_size + row for n, row in whole]

        sums = [[Var((weights + place).splat(lanes)) for _ in range(tile.vectors)] for place in places]
        single_sums = [[Var(bias) for bias in self._across(weights, together)] for _ in singles]
        for k in b.range(0, self.columns):
            x, w = call.source + k * self.source.channel_step + pixel, weights + (k + 1) * rows
            # Each weight is used briefly, and comes from far away. Several streams, the processor fetches well itself.
            if together == 1 and self.result.pixels < 256:
                (w + _PREFETCH).prefetch()
            inputs = [(x + v * lanes).load(lanes) for v in range(tile.vectors)]
            for place, totals in zip(places, sums, strict=True):
                weight = (w + place).splat(lanes)
                for total, vector in zip(totals, inputs, strict=True):
                    total.add_product(weight, vector)
            columns = self._across(w, together) if singles else []
            for p, totals in zip(singles, single_sums, strict=True):
                for total, column in zip(totals, columns, strict=True):
                    total.add_product(column, (x + p).splat(column.lanes))

        epilogue = Epilogue(self, call, lanes)
        for (n, row), totals in zip(whole, sums, strict=True):
            for v, total in enumerate(totals):
                epilogue.store(total.get(), corners[n] + pixel + (row * pitch + v * lanes))
        if singles:
            # These sums lie across channels and the result along pixels, so they turn round through the stack.
            stride = sum(column.lanes for column in columns)
            spilled = b.scratch(len(singles) * stride)
            for index, total in enumerate(itertools.chain(*single_sums)):
                (spilled + index * columns[0].lanes).store(total.get())
            epilogue = Epilogue(self, call, 1)
            for taken in b.range(0, together):
                corner = self._channel(block + taken) * pitch + pixel
                for r in b.range(0, rows):
                    for i, p in enumerate(singles):
                        epilogue.store((spilled + taken * rows + r + i * stride).load(1), corner + r * pitch + p)

    def _channel(self, block: Int) -> Int:
        return block.b.min(block * self.rows, self.result.channels - self.rows)

    def _across(self, column: Ptr, together: int) -> list[Vec]:
        """One column of each block, end to end. A vector that spans blocks is a blend of a load from each."""
        rows, vectors = self.rows, []
        lanes = min(self.target.lanes, power_of_two(together * rows))
        for start in range(0, together * rows, lanes):
            spanned = range(start // rows, min((start + lanes - 1) // rows + 1, together))
            vector, *others = ((column + (n * (self.block_size - rows) + start)).load(lanes) for n in spanned)
            for n, other in zip(spanned[1:], others, strict=True):
                vector = vector.shuffle(other, [lane + lanes * (start + lane >= n * rows) for lane in range(lanes)])
            vectors.append(vector)
        return vectors
