"""Dense pointwise convolution, and Gemm: result[channel, pixel] = sum of weight[channel, k] * source[k, pixel]."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from workbench.backends.cpu._builder import Index, Int, Ptr, Var
from workbench.backends.cpu._kernels.kernel import Call, Epilogue, Weighted, blocks_of
from workbench.backends.cpu._layout import LINE, power_of_two

_NEAR_BYTES, _FAR_BYTES = 24 * 2**10, 256 * 2**10  # about half of a first-level and of a small second-level cache
_PREFETCH = 1024  # floats ahead in the weights


@dataclass(frozen=True)
class Tile:
    """The pixels whose sums are in registers together, for each of a block of output channels.

    Whole vectors run along pixels. The few pixels left over are taken singly, with vectors along channels:
    that way a 7x7 map costs 49 pixels' work, not 64, and a 2x2 map or a classifier still fills its vectors.
    """

    vectors: int
    singles: int = 0


@dataclass(frozen=True)
class DensePointwise(Weighted):
    label = "dense"

    def tiling(self) -> tuple[int, list[Tile]]:
        """The channels in a block, and the tiles of a plane. All tiles but the last are alike."""
        lanes, roomy = self.target.lanes, self.target.registers >= 32
        rows, width, spare = (8, 3, lanes // 4) if roomy else (6, 2, lanes // 8)
        vectors, singles = divmod(self.result.pixels, lanes)
        if vectors == 0:
            rows, tiles = lanes * max(1, min(4, rows * width // singles)), [Tile(0, singles)]
        else:
            if singles > spare:
                vectors, singles = vectors + 1, 0
            rows *= 2 if vectors == 1 else 1
            tiles = [Tile(width)] * ((vectors - 1) // width) + [Tile((vectors - 1) % width + 1, singles)]
        return min(rows, self.result.channels), tiles

    @property
    def columns(self) -> int:
        return self.source.channels

    def blocks(self) -> np.ndarray:
        return blocks_of(self.result.channels, self.tiling()[0])

    def emit(self, call: Call) -> None:
        b = call.b
        rows, tiles = self.tiling()
        usual, last = tiles[0], tiles[-1]
        alike = len(tiles) - (last != usual)
        step = usual.vectors * self.target.lanes

        # A panel is the run of tiles that stays in cache while every block of channels reads it.
        tile_bytes = 4 * self.source.channels * max(step, 1)
        panel = near if (near := _NEAR_BYTES // tile_bytes) >= 4 else max(1, _FAR_BYTES // tile_bytes)

        start, stop = self.share(call, len(tiles), self.splits_pixels)
        for first in b.range(start, stop, panel):
            end = b.min(first + panel, stop)
            for block in b.range(*self.share(call, -(-self.result.channels // rows), not self.splits_pixels)):
                weights = call.constants + block * (rows * (self.source.channels + 1))
                channel = b.min(block * rows, self.result.channels - rows)
                for tile in b.range(first, b.min(end, alike)):
                    self._tile(call, weights, channel, rows, tile * step, usual)
                if last != usual:
                    with b.when(end > alike):
                        self._tile(call, weights, channel, rows, alike * step, last)

    def _tile(self, call: Call, weights: Ptr, channel: Int, rows: int, pixel: Index, tile: Tile) -> None:
        b, lanes, pitch = call.b, self.target.lanes, self.result.pitch
        across = min(lanes, power_of_two(rows))  # channels in a vector, for the single pixels
        groups = range(0, rows if tile.singles else 0, across)
        singles = range(tile.vectors * lanes, tile.vectors * lanes + tile.singles)
        whole = range(rows if tile.vectors else 0)

        sums = [[Var((weights + row).splat(lanes)) for _ in range(tile.vectors)] for row in whole]
        single_sums = {(group, p): Var((weights + group).load(across)) for group in groups for p in singles}
        for k in b.range(0, self.source.channels):
            x, w = call.source + k * self.source.pitch + pixel, weights + (k + 1) * rows
            if tile.vectors and self.result.pixels < 256:  # each weight is used briefly, and comes from far away
                for line in range(0, rows, LINE):
                    (w + _PREFETCH + line).prefetch()
            inputs = [(x + v * lanes).load(lanes) for v in range(tile.vectors)]
            for row in whole:
                weight = (w + row).splat(lanes)
                for total, vector in zip(sums[row], inputs, strict=True):
                    total.add_product(weight, vector)
            for group in groups:
                column = (w + group).load(across)
                for p in singles:
                    single_sums[group, p].add_product(column, (x + p).splat(across))

        corner = channel * pitch + pixel
        epilogue = Epilogue(self, call, lanes)
        for row in whole:
            for v, total in enumerate(sums[row]):
                epilogue.store(total.get(), corner + (row * pitch + v * lanes))
        if tile.singles:
            # These sums lie across channels and the result along pixels, so they turn round through the stack.
            stride = len(groups) * across
            spilled = b.scratch(tile.singles * stride)
            for (group, p), total in single_sums.items():
                (spilled + (p - singles.start) * stride + group).store(total.get())
            epilogue = Epilogue(self, call, 1)
            for r in b.range(0, rows):
                for i, p in enumerate(singles):
                    epilogue.store((spilled + r + i * stride).load(1), corner + r * pitch + p)
