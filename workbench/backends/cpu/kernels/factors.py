"""A product's two operands, as words of 32 bits that hold one, two or four numbers along the inner axis.

| Arithmetic | A word holds | Zero points |
|---|---|---|
| float32 | One number | Are taken from the weight as it is staged |
| int16 | Two. It is exact, where `pmaddubsw` on bytes would saturate | Are taken from both as they are staged |
| VNNI | Four bytes, unsigned by signed | Come out of the sums afterwards, unless a byte still holds the difference |

An operand that does not lie as such words is staged: a block of rows of the left, and a chunk of the right.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from onnx_ir import DataType

from workbench.backends.cpu._layout import odd_lines
from workbench.backends.cpu._target import Target
from workbench.backends.cpu.kernels.call import Call, Sums
from workbench.backends.cpu.kernels.panels import Panels
from workbench.graph._quantisation import NIBBLES
from workbench.loops._ir import Index, Pointer, Value
from workbench.lower._formula import COLUMN
from workbench.lower._program import Access, Contraction, Group

_ELEMENTS = {1: ("float32", "float32"), 2: ("int16", "int16"), 4: ("uint8", "int8")}  # by the numbers in a word


@dataclass(frozen=True)
class Factors:
    anchor: Contraction
    left: Access
    right: Access
    panels: Panels

    @classmethod
    def of(cls, group: Group, target: Target, vectors: int) -> Factors:
        anchor = group.anchor
        assert isinstance(anchor, Contraction)
        left, right = group.operands[anchor.source], group.operands[anchor.weight.numbers]
        # A zero point for each group cannot come out of the sums.
        in_bytes = target.vnni and not (anchor.weight.scale is not None and _outgrows_a_byte(anchor, right.dtype))
        per_word = 1 if left.dtype == DataType.FLOAT else 4 if in_bytes else 2
        _, depth, columns = right.view.shape
        return cls(anchor, left, right, Panels(depth, columns, target.lanes, vectors, per_word))

    @property
    def arithmetic(self) -> str:
        return {1: "float32", 2: "int16", 4: "VNNI"}[self.panels.per_word]

    @property
    def products(self) -> str:
        return "float32" if self.panels.per_word == 1 else "int32"

    @property
    def sums(self) -> str:
        return self.products if self.anchor.weight.scale is None else "float32"

    @property
    def lift(self) -> int:
        """What makes the left numbers unsigned."""
        return 128 * (self.panels.per_word == 4 and self.left.dtype.is_signed())

    @property
    def drop(self) -> int:
        """What makes the right ones signed."""
        return 128 * (self.panels.per_word == 4 and self.right.dtype == DataType.UINT8)

    @property
    def needs_column_sums(self) -> bool:
        return self.panels.per_word == 4 and (self.anchor.zero is not None or bool(self.lift))

    @property
    def needs_row_sums(self) -> bool:
        return self.panels.per_word == 4 and _outgrows_a_byte(self.anchor, self.right.dtype)

    @property
    def stages_left(self) -> bool:
        if self.panels.per_word == 1:
            return len(self.left.view.axes[2]) > 1
        in_words = self.panels.per_word == 4 and self.left.view.is_dense_along(2) and self.panels.depth % 4 == 0
        return not in_words or bool(self.lift) or self.needs_row_sums

    @property
    def pitch(self) -> int:
        """Of the staged rows, in words. After a row's own comes its sum."""
        return odd_lines(self.panels.words + 1)

    def scratch(self, rows: int) -> int:
        return rows * self.pitch * self.stages_left

    @property
    def packed_bytes(self) -> int:
        """Of a constant weight, for each word across a panel."""
        return self.panels.width * self.panels.per_word * self.right.dtype.bitwidth // 8


def _outgrows_a_byte(anchor: Contraction, dtype: DataType) -> bool:
    return dtype not in NIBBLES and (dtype == DataType.UINT8 or anchor.weight.zero is not None)


class Left:
    """The rows of a range of tiles."""

    def __init__(self, factors: Factors, call: Call, batch: Value, tiles: tuple[Value, Value], lines: int) -> None:
        self._factors, self._call, self._batch, self.tiles, self._lines = factors, call, batch, tiles, lines
        self._element = _ELEMENTS[factors.panels.per_word][0]
        for tile in call.b.range(*tiles, name="tile") if factors.stages_left else ():
            for line in call.b.range(0, lines, name="line"):
                self._stage(self.first_row(tile) + line, self._staged(tile, line))

    def first_row(self, tile: Value) -> Value:
        rows = self._call.group.frame[1]
        return (tile * self._lines).at_most(rows - self._lines) if rows % self._lines else tile * self._lines

    def words(self, tile: Value) -> Callable[[Value], list[Value]]:
        """A word of each of the tile's rows, in every lane."""
        factors, first, lines = self._factors, self.first_row(tile), range(self._lines)
        step = 1 if factors.stages_left or factors.panels.per_word > 1 else factors.left.view.step(2)
        if factors.stages_left:
            starts = [self._staged(tile, line) for line in lines]
        else:
            starts = [self._call.address(factors.anchor.source, (self._batch, first + line, 0)) for line in lines]
        scale = step * (4 if starts[0].element != "float32" else 1)

        def word(start: Pointer, index: Value) -> Value:
            place = (start + index * scale).as_pointer_to(factors.products)
            return place.splat(factors.panels.lanes).bits(self._element)

        return lambda index: [word(start, index) for start in starts]

    def corrected(self, sums: Sums, tile: Value, column_sums: Pointer, right: Right) -> Sums:
        """From the sums of a b, those of (a - its zero) (b - its zero)."""
        factors, lanes, result = self._factors, self._factors.panels.filled, [list(line) for line in sums]
        if factors.panels.per_word != 4:
            return sums
        vectors, weight_zero = range(factors.panels.vectors), factors.anchor.weight.zero
        columns = [(column_sums + vector * factors.panels.lanes).load(lanes) for vector in vectors]
        shared = factors.anchor.zero is None or not self._call.group.view(factors.anchor.zero).varies_along(1)
        zero, nothing = self._zero(self.first_row(tile), lanes) + factors.lift, self._call.b.zeros(lanes, "int32")
        zeros = [nothing if weight_zero is None else right.across(weight_zero, 0, v).resized(lanes) for v in vectors]
        for line, totals in enumerate(result):
            zero = zero if shared else self._zero(self.first_row(tile) + line, lanes) + factors.lift
            row = (self._staged(tile, line) + factors.panels.words).as_pointer_to("int32").splat(lanes)
            for vector in vectors:
                if factors.needs_column_sums:
                    totals[vector] -= columns[vector] * zero.to(factors.sums)
                if factors.needs_row_sums:
                    totals[vector] -= (zeros[vector] - factors.drop) * (row - zero * factors.panels.depth)
        return result

    def _zero(self, row: Value, lanes: int) -> Value:
        if (zero := self._factors.anchor.zero) is None:
            return self._call.b.zeros(lanes, "int32")
        return self._call.load(zero, (self._batch, row, 0), COLUMN, lanes)

    def _staged(self, tile: Value, line: Index) -> Pointer:
        return self._call.scratch + ((tile - self.tiles[0]) * self._lines + line) * self._factors.pitch

    def _stage(self, row: Value, place: Pointer) -> None:
        factors, b, panels = self._factors, self._call.b, self._factors.panels
        total, zero = b.variable(b.zeros(panels.lanes, "int32")), self._zero(row, panels.lanes)
        for k, lanes in b.pieces(panels.depth, panels.lanes, "k"):
            numbers = self._call.load(factors.anchor.source, (self._batch, row, k), COLUMN, lanes)
            if panels.per_word > 1:
                numbers = numbers + factors.lift if panels.per_word == 4 else numbers - zero.resized(lanes)
            (place.as_pointer_to(self._element) + k).store(numbers.to(self._element))
            if factors.needs_row_sums:
                total.add(numbers.resized(panels.lanes))
        if factors.needs_row_sums:
            (place + panels.words).as_pointer_to("int32").store(total.get().fold())


class Right:
    """One panel."""

    def __init__(self, factors: Factors, call: Call, batch: Value, panel: Value) -> None:
        self._factors, self._call, self._batch, self._panel = factors, call, batch, panel
        self._panels, self._weight = factors.panels, factors.anchor.weight
        self._element = _ELEMENTS[factors.panels.per_word][1]

    def across(self, operand: int, row: Index, vector: Index) -> Value:
        """A vector of a row of the weight, its scale or its zero point."""
        at = self._batch, row, self._panels.column(self._call.b, self._panel, vector)
        return self._call.load(operand, at, COLUMN, self._panels.filled).resized(self._panels.lanes)

    def packed(self, word: Index) -> Pointer:
        panels, batch = self._panels, self._batch * (self._factors.right.view.shape[0] > 1)
        words = (batch * panels.count + self._panel) * panels.words + word
        return self._call.operands[self._weight.numbers].as_pointer_to("uint8") + words * self._factors.packed_bytes

    def chunk(self, start: Value, stop: Value, size: int, span: int) -> Callable[[Value], list[Value]]:
        factors, panels, b = self._factors, self._panels, self._call.b
        zero = None if factors.needs_row_sums else self._weight.zero
        if self._weight.constant and factors.packed_bytes == 4 * panels.width and zero is None and not factors.drop:
            words = self.packed(0).as_pointer_to(factors.products)
        else:
            words = b.stack(size * panels.width, "staged", factors.products) + start * -panels.width
            for first in b.range(start, stop, span, "span"):
                for vector in b.range(0, panels.vectors, name="vector"):
                    less = self._taken(zero, first * panels.per_word, vector)
                    for word in b.range(first, b.min(first + span, stop), name="k"):
                        (words + (word * panels.width + vector * panels.lanes)).store(self._word(word, vector, less))
        places = range(0, panels.width, panels.lanes)
        return lambda word: [(words + word * panels.width + x).load(panels.lanes).bits(self._element) for x in places]

    def _taken(self, zero: int | None, row: Value, vector: Value) -> Value | None:
        """From each number, if anything."""
        if zero is None and not self._factors.drop:
            return None
        drop = self._call.b.constant(self._factors.drop, "int32", self._panels.lanes)
        return self._in_words([drop if zero is None else self.across(zero, row, vector)] * self._panels.per_word)

    def _word(self, word: Value, vector: Value, less: Value | None) -> Value:
        per_word, depth = self._panels.per_word, self._panels.depth
        rows = [word * per_word + at for at in range(per_word)]
        if self._weight.constant:
            numbers = self._unpacked(word, vector)
        else:
            numbers = self._in_words(
                [self.across(self._weight.numbers, row.at_most(depth - 1), vector) for row in rows]
            )
        words = (numbers if less is None else numbers - less).bits(self._factors.products)
        if not (ragged := depth % per_word):
            return words
        # The left operand's last word runs past its row, and must meet zeros.
        return words.where(rows[-1] < depth, words & ((1 << ragged * 32 // per_word) - 1))

    def _in_words(self, rows: list[Value]) -> Value:
        """The low bits of each row's lanes, side by side."""
        if len(rows) == 1:
            return rows[0].to("float32")
        bits = 32 // len(rows)
        first, *others = ((row & (2**bits - 1)) << at * bits for at, row in enumerate(rows))
        return sum(others, first).bits(self._element)

    def _unpacked(self, word: Value, vector: Value) -> Value:
        dtype, size = self._factors.right.dtype, self._factors.packed_bytes // self._panels.vectors
        numbers = (self.packed(word) + vector * size).load(size)
        if dtype in NIBBLES:
            pairs = numbers.to("uint16")
            numbers = ((pairs | pairs << 4) & 0x0F0F).bits("uint8")
            numbers = (numbers ^ 8) - 8 if dtype.is_signed() else numbers
        return numbers.bits("int8" if dtype.is_signed() else "uint8").to(self._element)
