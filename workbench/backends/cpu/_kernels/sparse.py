"""Sparse convolution and Gemm: each weight that is not zero, times several vectors of pixels."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.backends.cpu._builder import Bool, Builder, Index, Int, Ptr, Var, Vec
from workbench.backends.cpu._kernels.kernel import Call, Epilogue, Weighted

_ROW = 3  # words that describe a row, before its biases: its first entry, its end, the offset of its output plane
_TILE_BYTES = 32 * 2**10
_SLAB_BYTES = 28 * 2**10  # of a first-level cache of 32 KiB, through which the entries and the sums pass too


@dataclass(frozen=True)
class Sparse(Weighted):
    """The constants are a table of rows, and then entries: an offset into the source, and a weight for each channel of
    the block. The code does not depend on where the zeros are, nor on how many there are.

    Zero times an infinity or a NaN is NaN. So a tile that reads one is worked out with its zeros, slowly.
    """

    block: int  # output channels in a row. They share each load

    @property
    @abstractmethod
    def width(self) -> int:
        """Vectors in a tile."""

    @abstractmethod
    def offsets(self) -> np.ndarray:
        """Of each column's input, by group."""

    @property
    def widest(self) -> int:
        """There must be a register for each sum, and some to spare."""
        return min(14, (self.target.registers - self.block - 2) // self.block)

    @property
    def chains(self) -> int:
        """Sums for each vector. A narrow tile alternates between two, so that it does not wait for its last FMA."""
        return 2 if self.width * self.block <= 5 else 1

    @property
    def rows(self) -> int:
        return self.result.channels // self.block

    @property
    def slabs(self) -> int:
        """Of columns. The table has every row once for each, and the sums wait in the result between them."""
        return 1

    @property
    def runs(self) -> int:
        return self.rows * self.slabs

    def words(self, nonzero: int) -> int:
        entries = -(-nonzero // self.block) + (self.chains - 1) * self.runs
        return (_ROW + self.block) * self.runs + (1 + self.block) * entries

    def pack(self, matrix: np.ndarray, bias: np.ndarray) -> np.ndarray:
        blocks, offsets = matrix.reshape(self.rows, self.block, -1), self.offsets()
        used = matrix != 0 if self.block == 1 else (blocks != 0).any(1)
        row, column = np.divmod(np.flatnonzero(used), self.columns)
        counts = np.bincount(row * self.slabs + column * self.slabs // self.columns, minlength=self.runs)
        lengths = counts + -counts % self.chains

        # Rows of equal length go together, so that the end of the inner loop is predictable.
        parts = 1 if self.splits_pixels else self.threads
        own, slab = np.divmod(np.arange(self.runs), self.slabs)
        thread = np.searchsorted(self.rows * np.arange(parts) // parts, own, "right")
        order = np.lexsort((lengths, thread, slab))
        ends = np.empty_like(lengths)
        ends[order] = np.cumsum(lengths[order])
        starts = ends - lengths

        entries = np.zeros((lengths.sum(), 1 + self.block), np.int32)
        entries[:, 0] = np.repeat(
            offsets[0, self.first_column(slab[order])], lengths[order]
        )  # fillers stay in the slab
        places = np.arange(len(row)) + np.repeat(starts - (np.cumsum(counts) - counts), counts)
        entries[places, 0] = offsets[row * len(offsets) // self.rows, column]
        entries[places, 1:] = blocks[row, :, column].view(np.int32)
        planes = own * self.block * self.result.channel_step
        rows = np.column_stack([starts, ends, planes, bias.view(np.int32).reshape(self.rows, -1)[own]])
        return np.concatenate([rows[order].astype(np.int32).ravel(), entries.ravel()]).view(np.float32)

    def unpack(self, packed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (rows, entries), offsets = self._tables(packed), self.offsets().ravel()
        own, weights = rows[:, 2] // (self.block * self.result.channel_step), entries[:, 1:].view(np.float32)
        real, order = (weights != 0).any(1), np.argsort(offsets)  # the others only fill up a row
        columns = order[np.searchsorted(offsets, entries[real, 0], sorter=order)] % self.columns
        blocks = np.zeros((self.rows, self.block, self.columns), np.float32)
        blocks[np.repeat(own, rows[:, 1] - rows[:, 0])[real], :, columns] = weights[real]
        return blocks.reshape(-1, self.columns), rows[np.argsort(own[: self.rows]), _ROW:].view(np.float32).ravel()

    def multiply_adds(self, packed: np.ndarray) -> int:
        return int(np.count_nonzero(self._tables(packed)[1][:, 1:])) * self.result.pixels

    def _tables(self, packed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, entries = np.split(packed.view(np.int32), [(_ROW + self.block) * self.runs])
        return rows.reshape(self.runs, -1), entries.reshape(-1, 1 + self.block)

    def first_column(self, slab: Any) -> Any:
        return (slab * self.columns + (self.slabs - 1)) // self.slabs

    def meets_non_finite(self, b: Builder, starts: Iterable[Ptr], width: int, count: Index) -> Bool:
        """Whether any of `count` floats from each start may be infinite or NaN. They end within the last vector."""
        lanes = self.lanes
        totals = [Var(b.zeros(lanes)) for _ in range(width)]
        for start in starts:
            for v, total in enumerate(totals):
                total.set(total.get() + (start + v * lanes).load(lanes))
        mask = (b.table(np.repeat([-1, 0], lanes)) + (b.integer(width * lanes) - count)).load(lanes)
        *whole, last = (total.get() for total in totals)
        return (sum(whole, last & mask) * b.zeros(lanes)).total().is_nan()

    def sums(
        self, call: Call, corner: Index, width: int, with_zeros: Bool, slab: Index = 0
    ) -> Iterator[tuple[Int, list[Vec]]]:
        """For each output channel, the offset of its plane, and its sums for the tile at this corner of the source."""
        b, lanes, block = call.b, self.lanes, self.block
        source, entries = call.source + corner, call.constants + (_ROW + block) * self.runs

        def add(tile: list[list[Var[Vec]]], offset: Int, weights: list[Vec]) -> None:
            for v, totals in enumerate(tile):
                vector = (source + offset + v * lanes).load(lanes)
                for total, weight in zip(totals, weights, strict=True):
                    total.add_product(weight, vector)

        for index in b.range(*self.share(call, self.rows, not self.splits_pixels)):
            row = call.constants + (index + slab * self.rows) * (_ROW + block)
            initial = [[(row + _ROW + c).splat(lanes) for c in range(block)], [b.zeros(lanes)] * block][: self.chains]
            chains = [[[Var(value) for value in values] for _ in range(width)] for values in initial]
            planes = [(row + 2).integer() + c * self.result.channel_step for c in range(block)]
            if isinstance(slab, Int):
                with b.when(slab > 0):
                    for v, totals in enumerate(chains[0]):
                        for total, plane in zip(totals, planes, strict=True):
                            total.set((call.result + plane + corner + v * lanes).load(lanes))
            with b.either(with_zeros) as (rarely, usually):
                with rarely:
                    for offset, weights in self._every_column(b, row, entries, slab):
                        add(chains[0], offset, weights)
                with usually:
                    for e in b.range(row.integer(), (row + 1).integer(), self.chains):
                        for turn, tile in enumerate(chains):
                            entry = entries + e * (1 + block) + turn * (1 + block)
                            add(tile, entry.integer(), [(entry + 1 + c).splat(lanes) for c in range(block)])
            for c, plane in enumerate(planes):
                parts = ([tile[v][c].get() for tile in chains] for v in range(width))
                yield plane, [sum(rest, first) for first, *rest in parts]

    def _every_column(self, b: Builder, row: Ptr, entries: Ptr, slab: Index) -> Iterator[tuple[Int, list[Vec]]]:
        """The offsets and the weights of a row, with the zeros between its entries."""
        offsets, lanes = self.offsets(), self.lanes
        group = (row + 2).integer() // (self.result.channels // len(offsets) * self.result.channel_step)
        first = group * (self.source.channels // len(offsets) * self.source.channel_step)
        table, e = b.table(offsets[0]), Var(row.integer())
        for column in b.range(self.first_column(slab), self.first_column(slab + 1)):
            offset, entry = first + (table + column).integer(), entries + e.get() * (1 + self.block)
            found = (e.get() < (row + 1).integer()) & entry.integer().equals(offset)
            e.set(e.get() + found.as_int())
            yield offset, [b.select(found, (entry + 1 + c).splat(lanes), b.zeros(lanes)) for c in range(self.block)]


@dataclass(frozen=True)
class SparsePointwise(Sparse):
    label = "sparse"

    @property
    def width(self) -> int:
        """Few enough that its slice of every input plane stays in the first-level cache, but enough to pay for
        loading each weight and offset."""
        fitting = _TILE_BYTES // (4 * self.lanes * self.source.channels)
        tiles = -(-self.vectors // min(max(fitting, 7), self.widest))
        if self.splits_pixels:
            tiles += -tiles % self.threads
        return -(-self.vectors // tiles)

    @property
    def slabs(self) -> int:
        """Where even a narrow tile is far larger than the first-level cache, it takes some input planes at a time."""
        needed = 4 * self.lanes * self.width * self.columns / _SLAB_BYTES
        return math.ceil(needed) if needed > 2 else 1

    @property
    def columns(self) -> int:
        return self.source.channels

    def offsets(self) -> np.ndarray:
        return np.arange(self.columns)[None] * self.source.channel_step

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
        b, epilogue, last = call.b, Epilogue(self, call, self.lanes), self.slabs - 1
        for slab in b.range(0, self.slabs) if last else [0]:
            columns = b.range(self.first_column(slab), self.first_column(slab + 1))
            starts = (call.source + pixel + column * self.source.channel_step for column in columns)
            count = b.min(b.integer(self.result.pixels) - pixel, width * self.lanes)
            for plane, totals in self.sums(call, pixel, width, self.meets_non_finite(b, starts, width, count), slab):
                places = [plane + pixel + v * self.lanes for v in range(width)]
                with b.when(b.integer(slab) < last):
                    for total, place in zip(totals, places, strict=True):
                        (call.result + place).store(total)
                with b.when(b.integer(slab) >= last):
                    for total, place in zip(totals, places, strict=True):
                        epilogue.store(total, place)
