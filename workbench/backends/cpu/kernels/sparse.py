"""The sparse contraction: each weight that is not zero, times several vectors of pixels."""

from __future__ import annotations

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from workbench._arithmetic import ceil_div, even_piece
from workbench.backends._packing import Packing
from workbench.backends.cpu.kernels.call import Call, Range, Scope
from workbench.backends.cpu.kernels.kernel import ChannelsFirst, Tile, source_of
from workbench.backends.cpu.kernels.sparse_weight import HEAD, SparseRows, SparseWeight
from workbench.loops._builder import Builder
from workbench.loops._ir import Index, Pointer, Value, Variable
from workbench.lower._formula import ROW
from workbench.lower._places import Slot


class Sparse(ChannelsFirst):
    """Zero times an infinity or a NaN is NaN. So a tile that reads one is worked out with its zeros, slowly."""

    name = "sparse"

    @property
    @abstractmethod
    def tiles(self) -> int: ...

    @abstractmethod
    def offsets(self) -> np.ndarray:
        """Of the input at each place on the inner axis, by group."""

    @property
    def widest(self) -> int:
        """Vectors. There must be a register for each sum, and some to spare."""
        return min(14, (self.target.registers - self.weight.block - 2) // self.weight.block)

    @property
    def slabs(self) -> int:
        return 1

    def with_tile(self, pixels: int, channels: int) -> Self | str:
        if channels != (block := self.weight.block):
            return f"its weight's zeros come in blocks of {block}, so a tile has that many channels"
        return super().with_tile(pixels, channels)

    @functools.cached_property
    def table(self) -> SparseRows:
        """A narrow tile alternates between two chains of sums, so that it does not wait for its last multiply-add."""
        block = self.weight.block
        return SparseRows(self.channels // block, block, self.depth, 1 + (math.prod(self.tile) <= 5), self.slabs)

    @property
    def tasks(self) -> int:
        return self.table.bundles * (self.tiles if self.splits_pixels else 1)

    @property
    def cycles(self) -> float:
        return self.channels * ceil_div(self.pixels, self.target.lanes) * (4 + self.depth / 4)

    def packing(self, slot: Slot, zeros: float | None) -> Packing:
        offsets = self.offsets().astype(np.int32).tobytes()
        return SparseWeight(slot, self.group.view(self.weight.numbers), self.table, offsets, zeros)

    def turns(self, call: Call) -> Iterator[tuple[Value, Range]]:
        """Each tile, and the rows that it is for."""
        Scope(call, ROW, self.lanes).hoist((0, 0, 0), 0, 1, 2)
        every = ((tile, (call.first, call.stop)) for tile in call.b.range(0, self.tiles, name="tile"))
        for tile, (first, stop) in call.nested(self.table.bundles, "tile") if self.splits_pixels else every:
            yield tile, (self.table.first_row(first), self.table.first_row(stop))

    def meets_non_finite(self, b: Builder, starts: Iterable[Pointer], vectors: int, count: Index) -> Value:
        """Whether any of `count` floats from each start may be infinite or NaN. They end within the last vector."""
        lanes = self.lanes
        totals = [b.variable(b.zeros(lanes), "seen") for _ in range(vectors)]
        for start in starts:
            for v, total in enumerate(totals):
                total.add((start + v * lanes).load(lanes))
        mask = (b.table(np.repeat([-1, 0], lanes), "mask") + (vectors * lanes - count)).load(lanes)
        *whole, last = (total.get() for total in totals)
        return (sum(whole, (last.bits("int32") & mask).bits("float32")) * 0).fold().is_nan().named("not_finite")

    def sums(
        self, call: Call, source: Pointer, vectors: int, rows: Range, with_zeros: Value, slab: Index = 0
    ) -> Iterator[tuple[Value, list[list[Value]]]]:
        """For each row, its first channel, and its sums for the tile that starts at `source`."""
        entries = Entries(call, self.table, call.operands[self.weight.numbers], self.offsets(), self.lanes)
        return entries.sums(source, vectors, rows, with_zeros, slab, functools.partial(self.waiting, call))

    def waiting(self, call: Call, channel: Value, vector: int) -> Pointer:
        """Where sums wait between slabs."""
        return call.scratch + (channel * self.tile.vectors + vector) * self.lanes


@dataclass(frozen=True)
class Entries:
    """The loops over a `SparseWeight`."""

    call: Call
    table: SparseRows
    heads: Pointer
    offsets: np.ndarray
    lanes: int
    in_bytes: bool = False
    bounded: bool = False
    ahead: int = 0  # words of the entries to fetch early

    def sums(
        self,
        source: Pointer,
        vectors: int,
        rows: Range,
        with_zeros: Value | None,
        slab: Index,
        waiting: Callable[[Value, int], Pointer],
    ) -> Iterator[tuple[Value, list[list[Value]]]]:
        call, b, lanes, table, block = self.call, self.call.b, self.lanes, self.table, self.table.block
        entries = self.heads + HEAD * table.runs
        x, w = (b.target.left_bytes, "int8") if self.in_bytes else ("float32", "float32")

        def add(totals: list[list[Variable]], offset: Value, weights: list[Value]) -> None:
            for v in range(vectors):
                vector = (source + offset + v * lanes).load(lanes).bits(x)
                for line, weight in zip(totals, weights, strict=True):
                    line[v].add_product(vector, weight.bits(w), self.bounded)

        for row in b.range(*rows, name="row"):
            head = self.heads + (row + slab * table.rows) * HEAD
            channel, nothing = (head + 2).integer().named("channel"), [b.zeros(lanes, source.element)] * block
            biases = nothing if self.in_bytes else [call.bias((0, 0, channel + c), ROW, lanes) for c in range(block)]
            chains = [
                [[b.variable(x) for _ in range(vectors)] for x in each] for each in (biases, nothing)[: table.chains]
            ]
            with b.when(b.index(slab) > 0):
                for c, line in enumerate(chains[0]):
                    for v, total in enumerate(line):
                        total.set(waiting(channel + c, v).load(lanes))
            rarely, usually = b.either(b.constant(False, "bool") if with_zeros is None else with_zeros, rarely=True)
            with rarely:
                for offset, weights in () if with_zeros is None else self._every_term(head, entries, slab):
                    add(chains[0], offset, weights)
            with usually:
                for e in b.range(head.integer(), (head + 1).integer(), table.chains, "entry"):
                    if self.ahead:
                        (entries + e * (1 + block) + self.ahead).prefetch()
                    for turn, totals in enumerate(chains):
                        entry = entries + (e + turn) * (1 + block)
                        add(totals, entry.integer(), [*b.splats(entry + 1, block, lanes)])
            parts = [[[totals[c][v].get() for totals in chains] for v in range(vectors)] for c in range(block)]
            yield channel, [[sum(rest, first) for first, *rest in line] for line in parts]

    def _every_term(self, head: Pointer, entries: Pointer, slab: Index) -> Iterator[tuple[Value, list[Value]]]:
        """The offsets and the weights of a row, with the zeros between its entries."""
        b, offsets, block = self.call.b, self.offsets, self.table.block
        group = (head + 2).integer() // (self.table.rows * block // len(offsets))
        first = group * int(offsets[1 % len(offsets), 0] - offsets[0, 0])
        table, e = b.table(offsets[0], "offsets"), b.variable(head.integer(), "entry")
        for term in b.range(self.table.first_term(slab), self.table.first_term(slab + 1), name="k"):
            offset, entry = first + (table + term).integer(), entries + e.get() * (1 + block)
            found = (e.get() < (head + 1).integer()) & entry.integer().equals(offset)
            e.add(found.to("int64"))
            yield offset, [(entry + 1 + c).splat(self.lanes).bits("float32").where(found, 0) for c in range(block)]


class SparsePointwise(Sparse):
    @property
    def vectors(self) -> int:
        return ceil_div(self.pixels, self.lanes)

    @property
    def room(self) -> int:
        """Bytes of the first-level cache for its inputs. Tiles for more than 32 KiB have not been tuned."""
        return min(self.target.l1, 2**15)

    def proposal(self) -> Tile:
        """Few enough vectors that its slice of every input plane stays in the first-level cache, but enough to pay for
        loading each weight and offset."""
        fitting = self.room // (4 * self.lanes * self.depth)
        return Tile(self.weight.block, even_piece(self.vectors, min(max(fitting, 7), self.widest)))

    def largest_tile(self) -> Tile:
        return Tile(self.weight.block, self.vectors)

    @property
    def tiles(self) -> int:
        return ceil_div(self.vectors, self.tile.vectors)

    @property
    def slabs(self) -> int:
        """Where even a narrow tile is far larger than the first-level cache, it takes some input planes at a time.
        The entries and the sums pass through that cache too."""
        needed = 4 * self.lanes * self.tile.vectors * self.depth / (7 * self.room / 8)
        return min(math.ceil(needed), self.depth) if needed > 2 else 1

    @property
    def scratch(self) -> int:
        return self.channels * self.tile.vectors * self.lanes * (self.slabs > 1)

    def offsets(self) -> np.ndarray:
        return np.arange(self.depth)[None] * self.group.view(source_of(self.group)).step(2)

    def emit(self, call: Call) -> None:
        whole, rest = divmod(self.vectors, width := self.tile.vectors)
        for tile, rows in self.turns(call):
            usual, last = call.b.either(tile < whole if rest else call.b.constant(True, "bool"))
            with usual:
                self._tile(call, tile * (width * self.lanes), width, rows)
            with last:
                if rest:
                    self._tile(call, whole * width * self.lanes, rest, rows)

    def _tile(self, call: Call, pixel: Index, vectors: int, rows: Range) -> None:
        b, source = call.b, source_of(self.group)
        for slab in b.range(0, self.slabs, name="slab"):
            terms = b.range(self.table.first_term(slab), self.table.first_term(slab + 1), name="k")
            starts = (call.address(source, (0, pixel, term)) for term in terms)
            with_zeros = self.meets_non_finite(b, starts, vectors, b.min(self.pixels - pixel, vectors * self.lanes))
            for channel, sums in self.sums(call, call.address(source, (0, pixel, 0)), vectors, rows, with_zeros, slab):
                earlier, last = b.either(slab < self.slabs - 1)
                with earlier:
                    for c, line in enumerate(sums):
                        for v, total in enumerate(line):
                            self.waiting(call, channel + c, v).store(total)
                with last:
                    call.finish_columns(sums, pixel, channel)
