"""A product's right operand: one panel of it, as the words that the inner loop multiplies."""

from __future__ import annotations

from collections.abc import Callable

from onnx_ir import DataType

from workbench.backends.cpu.kernels.call import Call, widened
from workbench.backends.cpu.kernels.factors import Factors, Words
from workbench.graph._quantisation import HALVES, NIBBLES
from workbench.loops._builder import transposed
from workbench.loops._ir import Index, Pointer, Value
from workbench.lower._formula import COLUMN, ROW

_SCALES_AHEAD = 512  # of them. They stream by as the numbers do
Span = Callable[[Value], Words]  # from the first word of a span


class Right:
    """Where it does not lie as words, it is staged a chunk at a time. If only one line will read them, the words
    are made in registers."""

    def __init__(self, factors: Factors, call: Call, batch: Value, panel: Value) -> None:
        self._factors, self._call, self._batch, self._panel = factors, call, batch, panel
        self._panels, self._weight = factors.panels, factors.anchor.weight
        self._element = "int8" if factors.in_bytes else "float32"

    def across(self, operand: int, row: Index, vector: Index) -> Value:
        """A vector of a row of the weight, its scale or its zero point."""
        at = self._batch, row, self._panels.column(self._call.b, self._panel, vector)
        return self._call.load(operand, at, COLUMN, self._panels.filled).resized(self._panels.lanes)

    def scale(self, word: Value, vector: Index) -> Value:
        weight, panels = self._weight, self._panels
        assert weight.scale is not None
        assert weight.group is not None
        if not weight.constant_scale:
            return self.across(weight.scale, word * panels.per_word, vector)
        row = self._among_panels * (panels.depth // weight.group) + word // (weight.group // panels.per_word)
        place = self._call.operands[weight.scale] + (row * panels.width + vector * panels.lanes)
        (place + _SCALES_AHEAD).prefetch()
        numbers = place.load(panels.lanes)
        return widened(numbers, self._call.group.operands[weight.scale].dtype)

    def zero(self, word: Value, vector: int) -> Value:
        """Once its numbers are dropped."""
        nothing = self._call.b.zeros(self._panels.lanes, "int32")
        given = nothing if self._weight.zero is None else self.across(self._weight.zero, word * 4, vector)
        return given - self._factors.drop

    def packed(self, word: Index) -> Pointer:
        words = self._among_panels * self._panels.words + word
        return self._call.operands[self._weight.numbers].as_pointer_to("uint8") + words * self._factors.packed_bytes

    @property
    def _among_panels(self) -> Value:
        return self._batch * (self._factors.right.view.shape[0] != 1) * self._panels.count + self._panel

    @property
    def verdict(self) -> Pointer:
        """Its `bounded_words`, which follows the last panel."""
        words = self._factors.right.view.shape[0] * self._panels.count * self._panels.words
        return self._call.operands[self._weight.numbers].as_pointer_to("uint8") + words * self._factors.packed_bytes

    def chunk(self, start: Value, stop: Value, size: int, span: int, staged: bool) -> Span:
        factors, panels, b = self._factors, self._panels, self._call.b
        if factors.lies_as_words:
            words = self.packed(0).as_pointer_to(factors.products)
        elif not staged:
            return self._in_registers
        else:
            words = b.stack(size * panels.width, "staged", factors.products) + start * -panels.width
            for first in b.range(start, stop, span, "span"):
                for vector in b.range(0, panels.vectors, name="vector"):
                    less, step = self._taken(first, vector), self._factors.square or factors.stacked
                    for word in b.range(first, b.min(first + span, stop), step, "k"):
                        for further, made in enumerate(self._words(word, vector, less, step)):
                            (words + ((word + further) * panels.width + vector * panels.lanes)).store(made)

        def vectors(word: Value, further: int) -> list[Value]:
            row = words + word * panels.width + further * panels.width
            return [(row + x).load(panels.lanes).bits(self._element) for x in range(0, panels.width, panels.lanes)]

        return lambda _: vectors

    def _in_registers(self, first: Value) -> Words:
        less = [self._taken(first, vector) for vector in range(self._panels.vectors)]
        return lambda word, further: [
            self._unpacked(word, further, vector, own).bits(self._element) for vector, own in enumerate(less)
        ]

    def _taken(self, word: Value, vector: Index) -> Value | None:
        """From each number of the span, if anything."""
        zero, row = None if self._factors.needs_row_sums else self._weight.zero, word * self._panels.per_word
        if zero is None and not self._factors.drop:
            return None
        drop = self._call.b.constant(self._factors.drop, "int32", self._panels.lanes)
        return self._in_words([drop if zero is None else self.across(zero, row, vector)] * self._panels.per_word)

    def _words(self, word: Value, vector: Value, less: Value | None, count: int) -> list[Value]:
        panels, numbers = self._panels, self._weight.numbers
        if self._weight.constant:
            return [self._unpacked(word, further, vector, less) for further in range(count)]
        if self._factors.square:
            first = panels.column(self._call.b, self._panel, vector)
            starts = [(self._batch, word * panels.per_word, first + lane) for lane in range(panels.filled)]
            if self._factors.in_bytes:
                columns = [self._call.address(numbers, at).as_pointer_to("int32").load(count) for at in starts]
            else:
                columns = [self._call.load(numbers, at, ROW, count).to("float32") for at in starts]
            found = [each.resized(panels.lanes).bits(self._element) for each in transposed(columns)]
        else:
            first = word * panels.per_word - word // panels.run_words * panels.spare
            rows = ((first + at).at_most(panels.depth - 1) for at in range(panels.per_word))
            found = [self._in_words([self.across(numbers, row, vector) for row in rows])]
        return [self._finished(each, word, less) for each in found]

    def _finished(self, numbers: Value, word: Value, less: Value | None) -> Value:
        words = (numbers if less is None else numbers - less).bits(self._factors.products)
        return words & self._factors.real(self._call.b, word) * 255 if self._panels.run else words

    def _in_words(self, rows: list[Value]) -> Value:
        """The low bytes of each row's lanes, side by side."""
        if len(rows) == 1:
            return rows[0].to("float32")
        first, *others = ((row & 255) << 8 * at for at, row in enumerate(rows))
        return sum(others, first).bits(self._element)

    def _unpacked(self, word: Value, further: int, vector: Index, less: Value | None) -> Value:
        dtype, size = self._factors.right.dtype, self._factors.packed_bytes // self._panels.vectors
        if (stacked := self._factors.stacked) > 1:
            eights = (self.packed(word) + vector * size * stacked).load(size * stacked).bits("int32")
            return _nibble(eights, further, dtype, less)
        numbers = (self.packed(word + further) + vector * size).load(size)
        if dtype in HALVES:
            return widened(numbers.bits("uint16"), dtype)
        if dtype in NIBBLES:
            pairs = numbers.to("uint16")
            numbers = ((pairs | pairs << 4) & 0x0F0F).bits("uint8")
            numbers = (numbers ^ 8) - 8 if dtype.is_signed() else numbers
        numbers = numbers.bits("int8" if dtype.is_signed() else "uint8").to(self._element)
        return self._finished(numbers, word + further, less)


def _nibble(eights: Value, at: int, dtype: DataType, less: Value | None) -> Value:
    """One of the eight in each lane, as a float. It stays where it is, under an exponent by which it counts in ones."""
    bits, lift = 4 * (at % 4), 8 * dtype.is_signed()
    own = (eights >> 16 if at >= 4 else eights) & 15 << bits
    lifted = (own ^ ((150 - bits) << 23 | lift << bits)).bits("float32")
    base = 2.0 ** (23 - bits) + lift
    return lifted - (base if less is None else less + base)
