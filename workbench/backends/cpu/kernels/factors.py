"""A product's two operands, as words of 32 bits along the inner axis: one float, or four bytes.

Bytes are multiplied unsigned by signed on x86, and signed by signed on ARM. So an operand of the other kind moves by
128: a left one by its `lift`, and a right one by its `drop`. With those in the zero points, the sum of (x - a) (w - b)
is that of x w, less a times the sum of w, less b times the sum of (x - a). The sums start from those two corrections,
which then cost nothing for each result.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from onnx_ir import DataType

from workbench._arithmetic import ceil_div
from workbench.backends.cpu._layout import odd_lines
from workbench.backends.cpu._target import Target
from workbench.backends.cpu.kernels.call import Call, Range, is_scattered
from workbench.backends.cpu.kernels.panels import Panels
from workbench.graph._quantisation import NIBBLES, words_together
from workbench.graph._sizes import is_symbolic
from workbench.loops._builder import Builder
from workbench.loops._ir import Index, Pointer, Value
from workbench.lower._formula import COLUMN
from workbench.lower._program import Access, Contraction, Group
from workbench.lower._view import View

# From a place on the inner axis, and some words further in the same run: a vector for each line or column of a tile.
Words = Callable[[Value, int], list[Value]]


@dataclass(frozen=True)
class Factors:
    anchor: Contraction
    left: Access
    right: Access
    panels: Panels
    target: Target

    @classmethod
    def of(cls, group: Group, target: Target, vectors: int, lanes: int = 0) -> Factors:
        anchor = group.anchor
        assert isinstance(anchor, Contraction)
        left, right = group.operands[anchor.source], group.operands[anchor.weight.numbers]
        (_, depth, columns), per_word = right.view.shape, 1 if left.dtype == DataType.FLOAT else 4
        run = depth if anchor.window else run_of(left.view)
        run *= run % per_word != 0
        return cls(anchor, left, right, Panels(depth, columns, lanes or target.lanes, vectors, per_word, run), target)

    @property
    def in_bytes(self) -> bool:
        return self.panels.per_word == 4

    @property
    def arithmetic(self) -> str:
        if not self.in_bytes:
            return "float32"
        return "VNNI" if self.target.vnni else "sdot" if self.target.has_dots else "int16"

    @property
    def products(self) -> str:
        return "int32" if self.in_bytes else "float32"

    @property
    def sums(self) -> str:
        return self.products if self.anchor.weight.scale is None else "float32"

    @property
    def lift(self) -> int:
        return 128 * self.in_bytes * (self.left.dtype.is_signed() - (self.target.left_bytes == "int8"))

    @property
    def drop(self) -> int:
        return 128 * (self.in_bytes and self.right.dtype == DataType.UINT8)

    @property
    def needs_column_sums(self) -> bool:
        return self.in_bytes and (self.anchor.zero is not None or bool(self.lift))

    @property
    def needs_row_sums(self) -> bool:
        """A byte still holds a 4-bit number less its zero point."""
        has_zero = self.anchor.weight.zero is not None or bool(self.drop)
        return self.in_bytes and has_zero and self.right.dtype not in NIBBLES

    @property
    def adds_in_halves(self) -> bool:
        """Whether neighbouring products are best added in 16 bits: by `pmaddubsw`, or by `addp` after `smull`."""
        return self.in_bytes and not self.target.is_sse2 and not self.target.has_dots

    @property
    def checks_pairs(self) -> bool:
        """Whether the packed weight says if those sums can overflow."""
        return self.adds_in_halves and self.anchor.weight.constant and self.right.dtype not in NIBBLES

    @property
    def most_words(self) -> int:
        """Whose products may be widened together. Several cost registers, which only long sums pay for."""
        weight, is_window = self.anchor.weight, len(self.left.view.axes[2]) > 1
        if not self.adds_in_halves or not weight.constant or (weight.group and self.checks_pairs):
            return 1
        return words_together(run_of(self.left.view), is_window)

    @property
    def words_in_a_load(self) -> int:
        """Of a row of the left operand. See `TargetBuilder.splats`."""
        is_staged = not self.in_bytes and len(self.left.view.axes[2]) > 1
        run = self.panels.depth if is_staged else run_of(self.left.view)
        return 1 if self.target.is_x86 or is_symbolic(run) else math.gcd(ceil_div(run, self.panels.per_word), 4)

    def as_left(self, words: Value) -> Value:
        """Its words, as they are multiplied."""
        if not self.in_bytes:
            return words
        return (words ^ -0x7F7F7F80 if self.lift else words).bits(self.target.left_bytes)

    def ways(self, b: Builder, verdict: Pointer, most: int = 1) -> Iterator[int]:
        """A branch for each number of words whose products may be added up in 16 bits: `most`, one and none."""
        if not self.checks_pairs or not most:
            yield most * (self.right.dtype in NIBBLES)
            return
        enough, fewer = b.either(verdict.integer() >= most)
        with enough:
            yield most
        with fewer:
            yield from self.ways(b, verdict, int(most > 1))

    def is_asymmetric(self, call: Call, batch: Index) -> Value:
        """Whether row sums are needed after all. Most weights that have a zero point have zeros there."""
        b, zero, lanes = call.b, self.anchor.weight.zero, self.panels.filled
        if zero is None or self.anchor.weight.group:
            return b.constant(self.needs_row_sums, "bool")
        others = b.variable(b.zeros(lanes, "int32"), "others")
        for column in b.range(0, self.panels.columns, lanes, "column"):
            zeros = call.load(zero, (batch, 0, b.min(column, self.panels.columns - lanes)), COLUMN, lanes, False)
            others.set(others.get() | zeros.differs(self.drop).to("int32"))
        return (others.get().fold("max") > 0).named("asymmetric")

    def zero(self, call: Call, batch: Index, row: Index, along: int = COLUMN) -> Value:
        """The left operand's, once that is lifted."""
        b, zero, lanes = call.b, self.anchor.zero, self.panels.lanes
        if zero is None:
            return b.constant(self.lift, "int32", lanes)
        row = row if call.group.view(zero).varies_along(1) else 0
        return call.load(zero, (batch, row, 0), along, lanes, aligned=False) + self.lift

    def real(self, b: Builder, word: Value) -> Value:
        """A word with 1 in each byte that is on the inner axis. At the end of a run the others hold anything."""
        ones, panels = b.constant(0x01010101, "int32", self.panels.lanes), self.panels
        if not panels.spare:
            return ones
        return (ones >> 8 * panels.spare).where((word % panels.run_words).equals(panels.run_words - 1), ones)

    @property
    def stacked(self) -> int:
        """The words of a constant weight that are packed together. For floats a lane has eight 4-bit numbers."""
        weight, nibbles = self.anchor.weight, self.right.dtype in NIBBLES and not self.in_bytes
        return 8 if weight.constant and nibbles and (weight.group or self.panels.depth) % 8 == 0 else 1

    @property
    def square(self) -> int:
        """If the right one's columns lie along the inner axis, as an attention's keys do: the words to turn at once."""
        panels, view, weight = self.panels, self.right.view, self.anchor.weight
        if weight.constant or weight.group or panels.run or is_symbolic(panels.depth):
            return 0
        turns = is_scattered(view, COLUMN) and view.axes[1] == ((panels.depth, 1),)
        return count if turns and (count := math.gcd(panels.words, panels.lanes)) >= 4 else 0

    @property
    def lies_as_words(self) -> bool:
        is_plain = (self.needs_row_sums or self.anchor.weight.zero is None) and not self.drop
        return self.anchor.weight.constant and self.packed_bytes == 4 * self.panels.width and is_plain

    @property
    def packed_bytes(self) -> int:
        """Of a constant weight, for each word across a panel."""
        return self.panels.width * self.panels.per_word * self.right.dtype.bitwidth // 8

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        """Of each word in a row of the left operand."""
        places = (np.arange(size) * stride for size, stride in self.left.view.axes[2])
        elements = functools.reduce(np.add.outer, places, np.zeros(1, int))
        return elements.reshape(-1, self.panels.run or self.panels.depth)[:, :: self.panels.per_word].ravel()


def run_of(left: View) -> int:
    """How much of a row lies in one piece."""
    return left.axes[2][-1].size if left.step(2) == 1 else 1


class Left:
    """The rows of a range of tiles. Floats whose rows are in pieces are staged, and so are the sums of bytes."""

    def __init__(
        self, factors: Factors, call: Call, batch: Value, tiles: Range, lines: int, span: int, order: np.ndarray | None
    ) -> None:
        """`order` has the rows of each tile, if they are not neighbours."""
        self._factors, self._call, self._batch, self.tiles = factors, call, batch, tiles
        self._order = None if order is None else call.b.table(order, "order")
        self._lines, self._span, self._pitch = lines, span, self.pitch(factors, span)
        self.asymmetric = factors.is_asymmetric(call, batch)
        if self._pitch:
            with call.b.when(self.asymmetric if factors.in_bytes else call.b.constant(True, "bool")):
                for tile in call.b.range(*tiles, name="tile"):
                    (self._add_up if factors.in_bytes else self._stage)(tile)

    @staticmethod
    def pitch(factors: Factors, span: int) -> int:
        """Words of scratch for each row."""
        if factors.in_bytes:
            return ceil_div(factors.panels.words, span) * factors.needs_row_sums
        return odd_lines(factors.panels.words) * (len(factors.left.view.axes[2]) > 1)

    def first_row(self, tile: Value) -> Value:
        rows = self._call.group.frame[1]
        return (tile * self._lines).at_most(rows - self._lines) if rows % self._lines else tile * self._lines

    def row(self, tile: Value, line: Index) -> Value:
        return (
            self.first_row(tile) + line if self._order is None else (self._order + tile * self._lines + line).integer()
        )

    def words(self, tile: Value, together: int = 1) -> Words:
        """A word of each of the tile's rows, in every lane. So many are loaded `together`."""
        factors, lanes, places = self._factors, self._factors.panels.lanes, self._places(tile)

        def words(word: Value, further: int) -> list[Value]:
            if together == 1:
                return [factors.as_left(place.splat(lanes)) for place in places(word, further)]
            first, known = further - further % together, self._call.b.known
            if (key := (places, word, first)) not in known:
                known[key] = [factors.as_left(place.load(together)) for place in places(word, first)]
            return [x.bits(factors.products).lane(further - first).broadcast(lanes).bits(x.element) for x in known[key]]

        return words

    def _places(self, tile: Value) -> Callable[[Value, int], list[Pointer]]:
        factors, call, lines = self._factors, self._call, range(self._lines)
        if self._pitch and not factors.in_bytes:
            return lambda word, further: [self._staged(tile, line) + (word + further) for line in lines]
        starts = call.rows(source := factors.anchor.source, self._batch, self.first_row(tile), self._lines)
        if self._order is not None:
            starts = [call.address(source, (self._batch, self.row(tile, line), 0)) for line in lines]
        if not factors.in_bytes:
            return lambda word, further: [start + (word + further) * factors.left.view.step(2) for start in starts]
        table = call.b.table(factors.offsets, "offsets") if len(factors.left.view.axes[2]) > 1 else None

        def places(word: Value, further: int) -> list[Pointer]:
            offset = word * 4 if table is None else (table + word).integer()
            return [(start + offset).as_pointer_to("int32") + further for start in starts]

        return places

    def zero(self, tile: Value, line: int) -> Value:
        return self._factors.zero(self._call, self._batch, self.row(tile, line))

    def row_sum(self, tile: Value, line: int, first: Value) -> Pointer:
        """Of the span that starts at that word, less the zero points."""
        return self._staged(tile, line).as_pointer_to("int32") + first // self._span

    def _staged(self, tile: Value, line: Index) -> Pointer:
        return self._call.scratch + ((tile - self.tiles[0]) * self._lines + line) * self._pitch

    def _stage(self, tile: Value) -> None:
        call, panels = self._call, self._factors.panels
        for line in call.b.range(0, self._lines, name="line"):
            for k, lanes in call.b.pieces(panels.depth, panels.lanes, "k"):
                at = self._batch, self.first_row(tile) + line, k
                (self._staged(tile, line) + k).store(call.load(self._factors.anchor.source, at, COLUMN, lanes))

    def _add_up(self, tile: Value) -> None:
        b, panels, words = self._call.b, self._factors.panels, self.words(tile)
        for first in b.range(0, panels.words, self._span, "span"):
            count, *totals = (b.variable(b.zeros(panels.lanes, "int32")) for _ in range(1 + self._lines))
            for word in b.range(first, b.min(first + self._span, panels.words), name="k"):
                real = self._factors.real(b, word)
                for total, x in zip((count, *totals), (real.bits(b.target.left_bytes), *words(word, 0)), strict=True):
                    total.add_product(x, real.bits("int8"), bounded=True)
            for line, total in enumerate(totals):
                self.row_sum(tile, line, first).store((total.get() - count.get() * self.zero(tile, line)).lane(0))
