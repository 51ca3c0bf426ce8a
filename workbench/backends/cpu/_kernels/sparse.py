"""Sparse pointwise convolution, and Gemm: each weight that is not zero, times several vectors of pixels."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from workbench.backends.cpu._builder import Index, Var
from workbench.backends.cpu._kernels.kernel import Call, Epilogue, Weighted

_ROW = 4  # words that describe a row: its first entry, its end, the offset of its output plane, its bias
_TILE_BYTES = 32 * 2**10


@dataclass(frozen=True)
class SparsePointwise(Weighted):
    """The constants are a table of rows, and then entries of two words: the offset of an input plane, and a weight.
    The code does not depend on where the zeros are, nor on how many there are."""

    label = "sparse"

    @property
    def width(self) -> int:
        """Vectors in a tile: few enough that its slice of every input plane stays in the first-level cache, but
        enough to pay for loading each weight and offset."""
        fitting = _TILE_BYTES // (4 * self.lanes * self.source.channels)
        most = min(max(fitting, 7), 14, self.target.registers - 3)
        tiles = -(-self.vectors // most)
        if self.splits_pixels:
            tiles += -tiles % self.threads
        return -(-self.vectors // tiles)

    @property
    def chains(self) -> int:
        """Sums for each vector. A narrow tile alternates between two, so that it does not wait for its last FMA."""
        return 2 if self.width <= 5 else 1

    @property
    def columns(self) -> int:
        return self.source.channels

    def words(self, nonzero: int) -> int:
        return _ROW * self.result.channels + 2 * (nonzero + (self.chains - 1) * self.result.channels)

    def pack(self, matrix: np.ndarray, bias: np.ndarray) -> np.ndarray:
        row, column = np.divmod(np.flatnonzero(matrix != 0), self.columns)
        counts = np.bincount(row, minlength=len(matrix))
        lengths = counts + -counts % self.chains

        # Rows of equal length go together, so that the end of the inner loop is predictable.
        parts = 1 if self.splits_pixels else self.threads
        bounds = [len(matrix) * part // parts for part in range(parts + 1)]
        order = np.concatenate([a + np.argsort(lengths[a:z], kind="stable") for a, z in itertools.pairwise(bounds)])
        ends = np.empty_like(lengths)
        ends[order] = np.cumsum(lengths[order])
        starts = ends - lengths

        entries = np.zeros((lengths.sum(), 2), np.int32)
        places = np.arange(len(row)) + np.repeat(starts - (np.cumsum(counts) - counts), counts)
        entries[places, 0], entries[places, 1] = column * self.source.channel_step, matrix[row, column].view(np.int32)
        rows = np.column_stack([starts, ends, np.arange(len(matrix)) * self.result.channel_step, bias.view(np.int32)])
        return np.concatenate([rows[order].astype(np.int32).ravel(), entries.ravel()]).view(np.float32)

    def unpack(self, packed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, entries = self._tables(packed)
        starts, ends, planes, biases = rows.T
        channels, weights = planes // self.result.channel_step, entries[:, 1].view(np.float32)
        matrix, bias = np.zeros((len(rows), self.columns), np.float32), np.empty(len(rows), np.float32)
        real = weights != 0  # the others only fill up a row
        matrix[np.repeat(channels, ends - starts)[real], entries[real, 0] // self.source.channel_step] = weights[real]
        bias[channels] = biases.view(np.float32)
        return matrix, bias

    def multiply_adds(self, packed: np.ndarray) -> int:
        return int(np.count_nonzero(self._tables(packed)[1][:, 1])) * self.result.pixels

    def _tables(self, packed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, entries = np.split(packed.view(np.int32), [_ROW * self.result.channels])
        return rows.reshape(-1, _ROW), entries.reshape(-1, 2)

    def emit(self, call: Call) -> None:
        b = call.b
        whole, rest = divmod(self.vectors, self.width)
        start, stop = self.share(call, whole + bool(rest), self.splits_pixels)
        for tile in b.range(start, b.min(stop, whole)):
            self._tile(call, tile * (self.width * self.lanes), self.width)
        if rest:
            with b.when(b.integer(stop) > whole):
                self._tile(call, whole * self.width * self.lanes, rest)

    def _tile(self, call: Call, pixel: Index, width: int) -> None:
        b, lanes = call.b, self.lanes
        source, entries = call.source + pixel, call.constants + _ROW * self.result.channels
        epilogue = Epilogue(self, call, lanes)

        for index in b.range(*self.share(call, self.result.channels, not self.splits_pixels)):
            row = call.constants + index * _ROW
            initial = [(row + 3).splat(lanes), b.zeros(lanes)][: self.chains]
            chains = [[Var(value) for _ in range(width)] for value in initial]
            for e in b.range(row.integer(), (row + 1).integer(), self.chains):
                for turn, sums in enumerate(chains):
                    entry = entries + e * 2 + turn * 2
                    x, weight = source + entry.integer(), (entry + 1).splat(lanes)
                    for v, total in enumerate(sums):
                        total.add_product(weight, (x + v * lanes).load(lanes))
            corner = (row + 2).integer() + pixel
            for v in range(width):
                first, *others = (sums[v].get() for sums in chains)
                epilogue.store(sum(others, first), corner + v * lanes)
