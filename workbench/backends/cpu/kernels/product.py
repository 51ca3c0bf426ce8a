"""The dense contraction without a window, for every type, batched or not. The views say what is transposed.

A task is a block of rows by one panel of columns. It goes along the inner axis a chunk at a time, so that the chunk of
the panel stays in the first-level cache while the block's tiles go by.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from onnx_ir import DataType

from workbench._arithmetic import ceil_div, even_piece, round_up
from workbench.backends._packing import Packing
from workbench.backends.cpu._layout import LINE
from workbench.backends.cpu._target import Target
from workbench.backends.cpu.kernels.call import Call, Sums, turns_tiles
from workbench.backends.cpu.kernels.factors import Factors, Left, Right
from workbench.backends.cpu.kernels.kernel import Kernel, Tile, source_of
from workbench.backends.cpu.kernels.panels import DenseWeight, Panels
from workbench.loops._builder import Builder
from workbench.loops._ir import Index, Pointer, Value, Variable
from workbench.lower._formula import BATCH, COLUMN, ROW
from workbench.lower._places import Slot

_BLOCK_ROWS = 256
Words = Callable[[Value], list[Value]]  # from a place on the inner axis: a vector for each line or column of a tile


def proposed_tile(rows: int, columns: int, target: Target, narrow: bool = False) -> Tile:
    """The width that leaves the fewest vectors idle, and then the height. Registers are left for a row of the panel and
    a broadcast."""
    count = ceil_div(columns, target.lanes)
    widths = (2,) if narrow else (4, 5, 3) if target.registers > 16 else (2, 3)  # the best first, for a tie
    vectors = count if count <= max(widths) else min(widths, key=lambda width: round_up(count, width))
    most = min((target.registers - vectors - 1) // vectors, 14, rows)
    heights = range(most, most * 2 // 3, -1)
    return Tile(min(heights, key=lambda lines: ceil_div(rows, lines) * (lines + 0.25)), vectors)


def tile_cycles(tile: Tile) -> float:
    """For each word. A narrow tile waits for its loads, and a small one for its last sums."""
    return max(0.56 * tile.lines * tile.vectors, 0.8 * (tile.lines + tile.vectors), 4)


def add_products(
    b: Builder, totals: list[list[Variable]], first: Index, stop: Index, left: Words, right: Words
) -> None:
    for word in b.range(first, stop, name="k"):
        vectors = right(word)
        for line, x in zip(totals, left(word), strict=True):
            for total, y in zip(line, vectors, strict=True):
                total.add_product(x, y)


class Product(Kernel):
    name = "product"

    @property
    def label(self) -> str:
        dtype = self.group.operands[self.weight.numbers].dtype
        weights = f", {dtype.name.lower()} weights" * (self.weight.constant and dtype != DataType.FLOAT)
        return f"product, {self.factors.arithmetic}{weights}"

    @functools.cached_property
    def factors(self) -> Factors:
        return Factors.of(self.group, self.target, self.tile.vectors)

    @property
    def panels(self) -> Panels:
        return self.factors.panels

    def proposal(self) -> Tile:
        """A tile that is turned round should be tall, and integers need a register for each product."""
        cramped = self.target.registers <= 16 and self.group.operands[source_of(self.group)].dtype != DataType.FLOAT
        _, rows, columns = self.group.frame
        return proposed_tile(rows, columns, self.target, narrow=cramped or turns_tiles(self.group))

    def largest_tile(self) -> Tile:
        return Tile(self.group.frame[ROW], ceil_div(self.group.frame[COLUMN], self.lanes))

    @property
    def tiles(self) -> int:
        return ceil_div(self.group.frame[ROW], self.tile.lines)

    @functools.cached_property
    def blocks(self) -> int:
        """Threads share the rows, as they do in the layers around it, unless the weight is the larger part."""
        (batches, rows, columns), blocks = self.group.frame, ceil_div(self.group.frame[ROW], _BLOCK_ROWS)
        shared = batches == 1 and rows >= 128 and 4 * self.depth * columns <= self.target.l2 // 2
        return min(blocks + blocks % 2 * (shared or blocks > 1), self.tiles)

    @property
    def block_rows(self) -> int:
        return ceil_div(self.tiles, self.blocks) * self.tile.lines

    @property
    def tasks(self) -> int:
        return self.group.frame[BATCH] * self.blocks * self.panels.count

    @functools.cached_property
    def spans(self) -> tuple[int, int]:
        """Words in a chunk, and in each of its spans. After a span the sums are weighed by their group's scale."""
        most = max(1, 2 * self.target.l1 // 3 // (4 * self.panels.width))
        if not self.weight.group:
            return (chunk := even_piece(self.panels.words, most)), chunk
        words = self.weight.group // self.panels.per_word
        span = max(span for span in range(1, min(most, words) + 1) if words % span == 0)
        return min(most // span * span, self.panels.words), span

    @property
    def scratch(self) -> int:
        return self.factors.scratch(self.block_rows)

    @property
    def cycles(self) -> float:
        tiles, source = self.group.frame[BATCH] * self.tiles * self.panels.count, self.group.view(source_of(self.group))
        scattered = source.step(2) >= LINE and self.depth > 4  # every word is in another cache line
        return tiles * (self.panels.words * tile_cycles(self.tile) * (1 + 0.05 * scattered) + 2 * math.prod(self.tile))

    def packing(self, slot: Slot, zeros: float | None) -> Packing | None:
        return DenseWeight(slot, self.group.view(self.weight.numbers), self.panels)

    def emit(self, call: Call) -> None:
        for outer, panels in call.nested(self.panels.count, "block"):
            batched = self.group.frame[BATCH] > 1
            batch, block = (outer // self.blocks, outer % self.blocks) if batched else (call.b.index(0), outer)
            tiles = block * self.tiles // self.blocks, (block + 1) * self.tiles // self.blocks
            left = Left(self.factors, call, batch, tiles, self.tile.lines)
            for panel in call.b.range(*panels, name="panel"):
                _Task(self, call, batch, left, panel).emit()


class _Task:
    def __init__(self, kernel: Product, call: Call, batch: Value, left: Left, panel: Value) -> None:
        self.kernel, self.call, self.batch, self.left, self.panel = kernel, call, batch, left, panel
        self.b, self.factors, self.panels = call.b, kernel.factors, kernel.panels
        self.right = Right(self.factors, call, batch, panel)

    def emit(self) -> None:
        b, kernel, words, chunk = self.b, self.kernel, self.panels.words, self.kernel.spans[0]
        width, lines, element = self.panels.width, kernel.tile.lines, self.factors.sums
        waiting = b.stack(kernel.block_rows * width, "sums", element)
        of_columns = b.stack(width, "column_sums", element)
        for start in b.range(0, words, chunk, "chunk"):
            stop = b.min(start + chunk, words)
            right = self.right.chunk(start, stop, *kernel.spans)
            if self.factors.needs_column_sums:  # they are the sums of a row of ones
                ones, zeros = [b.constant(1, "uint8", 4 * self.panels.lanes)], self._zeros(1, element)
                self._store(of_columns, self._sums(of_columns, zeros, start, stop, lambda _: ones, right))  # noqa: B023
            for tile in b.range(*self.left.tiles, name="tile"):
                row, turn = self.left.first_row(tile), tile - self.left.tiles[0]
                place, left = waiting + turn * (lines * width), self._fetching(self.left.words(tile), turn, start)
                whole = self._sums(place, self._initial(), start, stop, left, right)
                last, earlier = b.either(stop >= words)
                with last:
                    filled = [[total.resized(self.panels.filled) for total in line] for line in whole]
                    sums = self.left.corrected(filled, tile, of_columns, self.right)
                    self.call.finish_rows(sums, self.batch, row, functools.partial(self.panels.column, b, self.panel))
                with earlier:
                    self._store(place, whole)

    def _initial(self) -> Sums:
        lines, panels = self.kernel.tile.lines, self.panels
        if self.factors.sums != "float32":
            return self._zeros(lines, "int32")
        columns = (panels.column(self.b, self.panel, vector) for vector in range(panels.vectors))
        return [[self.call.bias((0, 0, x), COLUMN, panels.filled).resized(panels.lanes) for x in columns]] * lines

    def _sums(self, place: Pointer, initial: Sums, start: Value, stop: Value, left: Words, right: Words) -> Sums:
        """Up to the end of this chunk. Between chunks they wait at `place`."""
        b, weight, span = self.b, self.kernel.weight, self.kernel.spans[1]
        if weight.scale is None:
            totals = [[b.variable(each) for each in line] for line in initial]
            with b.when(start > 0):
                for line, earlier in zip(totals, self._load(place, len(totals)), strict=True):
                    for total, each in zip(line, earlier, strict=True):
                        total.set(each)
            add_products(b, totals, start, stop, left, right)
            return [[total.get() for total in line] for line in totals]
        with b.when(start.equals(0)):
            self._store(place, initial)
        for first in b.range(start, stop, span, "span"):
            totals = [[b.variable(each) for each in line] for line in self._zeros(len(initial), self.factors.products)]
            add_products(b, totals, first, first + span, left, right)
            for vector in range(self.panels.vectors):
                scale = self.right.across(weight.scale, first * self.panels.per_word, vector)
                for row, own in enumerate(totals):
                    at = place + (row * self.panels.vectors + vector) * scale.lanes
                    at.store(own[vector].get().to("float32").times_plus(scale, at.load(scale.lanes)))
        return self._load(place, len(initial))

    def _fetching(self, left: Words, turn: Value, start: Value) -> Words:
        """A large weight comes from far away, so the tiles each fetch a share of its next chunk."""
        kernel, chunk, size = self.kernel, self.kernel.spans[0], self.factors.packed_bytes
        if not kernel.weight.constant or size * self.panels.words * self.panels.count <= kernel.target.l1:
            return left
        step = ceil_div(size, kernel.tiles // kernel.blocks)
        ahead = self.right.packed(start + chunk) + (turn * chunk - start) * step

        def words(word: Value) -> list[Value]:
            (ahead + word * step).prefetch(2)
            return left(word)

        return words

    def _zeros(self, lines: int, element: str) -> Sums:
        return [[self.b.zeros(self.panels.lanes, element)] * self.panels.vectors] * lines

    def _load(self, place: Pointer, lines: int) -> Sums:
        lanes, vectors = self.panels.lanes, self.panels.vectors
        return [[(place + (line * vectors + v) * lanes).load(lanes) for v in range(vectors)] for line in range(lines)]

    def _store(self, place: Pointer, sums: Sums) -> None:
        for index, total in enumerate(total for line in sums for total in line):
            (place + index * total.lanes).store(total)
