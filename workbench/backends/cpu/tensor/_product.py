"""The matrix product, for every type, batched or not. The operands' views say which are transposed.

A unit of work is a block of rows by one panel of columns. Its sums gather on the stack, a chunk of the inner axis at a
time, and then go through the formula: rescaling, bias, activation, residual, and quantising for the next product.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from llvmlite import ir
from onnx_ir import DataType

from workbench.backends.cpu._builder import Index, Int, Ptr, Var, Vec
from workbench.backends.cpu.tensor._arithmetic import Arithmetic
from workbench.backends.cpu.tensor._formula import BATCH, COLUMN, COLUMN_SUMS, ROW, SUMS, Access
from workbench.backends.cpu.tensor._kernel import TensorKernel, split_evenly
from workbench.backends.cpu.tensor._panels import Panels
from workbench.backends.cpu.tensor._scope import Scope, combine
from workbench.graph._quantisation import NIBBLES

_BLOCK_ROWS, _CHUNK_BYTES = 256, 2**15  # a chunk of a panel stays in the first cache while the rows go by
_ONES = 0x01010101


@dataclass(frozen=True)
class Factors:
    """The terms here are in the right operand's frame, whose rows are the inner axis."""

    arithmetic: Arithmetic
    panels: Panels
    left: Access  # dense along the inner axis
    right: Access | int  # a packed weight, or else the term that gives its elements
    zero: int | None = None  # the term that is taken from each of those
    scale: int | None = None  # the term that weighs each group's sums, which then add up as floats
    group: int | None = None  # how far along the inner axis those two hold, if not all the way


@dataclass(frozen=True)
class Product(TensorKernel):
    factors: Factors

    @property
    def label(self) -> str:
        right = self.factors.right
        narrow = isinstance(right, Access) and right.dtype != DataType.FLOAT
        weights = f", {right.dtype.name.lower()} weights" if isinstance(right, Access) and narrow else ""
        return f"product, {self.factors.arithmetic.label}{weights}"

    @property
    def multiply_adds(self) -> int:
        return math.prod(self.frame) * self.factors.panels.depth

    @property
    def block(self) -> int:
        return split_evenly(self.frame[ROW], _BLOCK_ROWS)[1]

    @property
    def tile(self) -> tuple[int, int]:
        """Rows by vectors of sums, which leave registers for a row of the panel, a broadcast and a product."""
        vectors = self.factors.panels.vectors
        return split_evenly(self.block, min((self.target.registers - vectors - 2) // vectors, 12))[1], vectors

    def emit(self, scope: Scope, part: Int) -> None:
        (batches, rows, _), panels = self.frame, self.factors.panels.count
        blocks = -(-rows // self.block)
        for unit in self.share(part, batches * blocks * panels):
            first_row = scope.b.min(unit // panels % blocks * self.block, rows - self.block)
            work = _Unit(self, scope.at(BATCH, unit // (panels * blocks)), first_row, unit % panels)
            work.multiply()
            work.finish()


class _Unit:
    def __init__(self, kernel: Product, scope: Scope, first_row: Int, panel: Int) -> None:
        self.kernel, self.scope, self.first_row, self.panel = kernel, scope, first_row, panel
        self.b, self.factors, self.panels = scope.b, kernel.factors, kernel.factors.panels
        self.lanes, self.width = self.panels.lanes, self.panels.vectors * self.panels.lanes
        self.tiles = -(-kernel.block // kernel.tile[0])
        self.special = {term.op: index for index, term in enumerate(kernel.terms) if term.op in (SUMS, COLUMN_SUMS)}
        self.sums, self.column_sums = (
            self.b.scratch(self.tiles * kernel.tile[0] * self.width),
            self.b.scratch(self.width),
        )

        # Sums leave the registers after each span of words, and a chunk has whole spans.
        most = _CHUNK_BYTES // (4 * self.width)
        if group := self.factors.group:
            words = group // self.panels.per_word
            self.span = max(span for span in range(1, most + 1) if words % span == 0)
        else:
            self.span = split_evenly(self.panels.words, most)[1]
        self.chunk = most // self.span * self.span

    def multiply(self) -> None:
        b, rows = self.b, self.kernel.tile[0]
        for start in b.range(0, self.panels.words, self.chunk):
            right = self._right(start)
            if COLUMN_SUMS in self.special:  # they are the sums of a row of ones
                self._tile(self.column_sums, start, right, lambda _: [b.integers(_ONES, self.lanes).as_floats()], 1)
            for tile in b.range(0, self.tiles):
                self._tile(self.sums + tile * (rows * self.width), start, right, self._left(tile, start), rows)

    def finish(self) -> None:
        kernel, b, rows = self.kernel, self.b, self.kernel.tile[0]
        columns = [self.scope.at(COLUMN, self._column(vector)) for vector in range(self.panels.vectors)]
        for vector, column in enumerate(columns):
            self._recall(column, COLUMN_SUMS, self.column_sums + vector * self.lanes)
            column.hoist([store.term for store in kernel.stores], ROW)
        overlap = self.tiles * rows - kernel.block
        for row in b.range(0, kernel.block):
            sums = self.sums + (row + (row >= kernel.block - rows).as_int() * overlap) * self.width
            for vector, column in enumerate(columns):
                here = column.at(ROW, self.first_row + row)
                self._recall(here, SUMS, sums + vector * self.lanes)
                for store in kernel.stores:
                    here.store(store)

    def _recall(self, scope: Scope, op: str, place: Ptr) -> None:
        if (index := self.special.get(op)) is not None:
            sums = place.load(scope.lanes)
            scope.known[index] = sums if scope.terms[index].is_float else sums.as_integers()

    def _column(self, vector: Index) -> Int:
        return self.b.min((self.panel * self.panels.vectors + vector) * self.lanes, self.panels.last_column)

    def _spans(self, start: Int) -> Iterator[tuple[Int, Int]]:
        for first in self.b.range(start, self.b.min(start + self.chunk, self.panels.words), self.span):
            yield first, self.b.min(first + self.span, self.panels.words)

    def _across(self, term: int, row: Index, vector: Index) -> Vec:
        """A term of the right operand. Lanes past its last column repeat the first."""
        value = self.scope.at(ROW, row).at(COLUMN, self._column(vector))[term]
        return value.shuffle(value, [lane * (lane < value.lanes) for lane in range(self.lanes)])

    def _tile(self, sums: Ptr, start: Int, right: Ptr, left: Callable[[Int], list[Vec]], rows: int) -> None:
        b, lanes, vectors, factors = self.b, self.lanes, range(self.panels.vectors), self.factors
        places = [[sums + (row * self.width + vector * lanes) for vector in vectors] for row in range(rows)]
        with b.when(start.equals(0)):
            for place in (place for row in places for place in row):
                place.store(b.zeros(lanes))
        for first, stop in self._spans(start):
            totals = [[Var(b.zeros(lanes)) for _ in vectors] for _ in range(rows)]
            for word in b.range(first, stop):
                panel = [(right + (word * self.width + vector * lanes)).load(lanes) for vector in vectors]
                for row, a in zip(totals, left(word), strict=True):
                    for total, each in zip(row, panel, strict=True):
                        total.set(factors.arithmetic.accumulate(total.get(), a, each))
            for vector in vectors:
                inner = first * self.panels.per_word
                scale = None if factors.scale is None else self._across(factors.scale, inner, vector)
                for row_places, row in zip(places, totals, strict=True):
                    self._add(row_places[vector], row[vector].get(), scale)

    def _add(self, place: Ptr, total: Vec, scale: Vec | None) -> None:
        before = place.load(self.lanes)
        if self.factors.arithmetic is Arithmetic.FLOATS:
            place.store(before.add_product(total, scale) if scale else before + total)
        elif scale:
            place.store(
                before.add_product(Vec(self.b, self.b.ir.sitofp(total.as_integers().raw, total.raw.type)), scale)
            )
        else:
            place.store(combine("add", before.as_integers(), total.as_integers()))

    def _left(self, tile: Int, start: Int) -> Callable[[Int], list[Vec]]:
        """A word of each of the tile's rows, in every lane. The tiles also share the fetching of the next chunk."""
        rows, right = self.kernel.tile[0], self.factors.right
        first = self.first_row + self.b.min(tile * rows, self.kernel.block - rows)
        starts = [self.scope.at(ROW, first + row).address(self.factors.left) for row in range(rows)]

        def words(word: Int) -> list[Vec]:
            if isinstance(right, Access):
                step = -(-self._packed_bytes(right) // self.tiles)
                ahead = self._packed(right, start + self.chunk).plus_bytes((tile * self.chunk - start) * step)
                ahead.plus_bytes(word * step).prefetch(2)
            return [(row + word).splat(self.lanes) for row in starts]

        return words

    def _packed_bytes(self, weight: Access) -> int:
        """For each word across the panel."""
        return self.width * self.panels.per_word * weight.dtype.bitwidth // 8

    def _packed(self, weight: Access, word: Index) -> Ptr:
        words = self.panel * self.panels.words + word
        return self.scope.operands[weight.operand].plus_bytes(words * self._packed_bytes(weight))

    def _right(self, start: Int) -> Ptr:
        """Where the panel would start, for this chunk to be in place. All but a ready weight is staged on the stack."""
        right, zero, per_word = self.factors.right, self.factors.zero, self.panels.per_word
        if isinstance(right, Access) and right.dtype.bitwidth * per_word == 32 and zero is None:
            return self._packed(right, 0)
        staged = self.b.scratch(self.chunk * self.width) + start * -self.width
        for first, stop in self._spans(start):
            for vector in self.b.range(0, self.panels.vectors):
                less = (
                    None if zero is None else self._in_words([self._across(zero, first * per_word, vector)] * per_word)
                )
                for word in self.b.range(first, stop):
                    numbers = self._numbers(word, vector, less)
                    (staged + (word * self.width + vector * self.lanes)).store(numbers.as_floats())
        return staged

    def _numbers(self, word: Int, vector: Int, less: Vec | None) -> Vec:
        right, per_word, depth = self.factors.right, self.panels.per_word, self.panels.depth
        rows = [word * per_word + at for at in range(per_word)]
        if isinstance(right, Access):
            numbers = self._unpacked(right, word, vector)
        else:
            numbers = self._in_words([self._across(right, self.b.min(row, depth - 1), vector) for row in rows])
        numbers = combine("sub", numbers, less) if less else numbers
        if not (ragged := depth % per_word):
            return numbers
        # The left operand's last word runs past its row, and must meet zeros.
        words = numbers.as_floats()
        inside = words & self.b.integers((1 << ragged * 32 // per_word) - 1, self.lanes).as_floats()
        return self.b.select(rows[-1] < depth, words, inside)

    def _in_words(self, rows: list[Vec]) -> Vec:
        """The low bits of each row's lanes, side by side."""
        if self.factors.arithmetic is Arithmetic.FLOATS:
            return rows[0] if rows[0].is_float else self._converted(rows[0], signed=True)
        b, bits = self.b, 32 // len(rows)
        words = b.integers(0, self.lanes)
        for at, row in enumerate(rows):
            low = combine("and_", row, b.integers(2**bits - 1, self.lanes))
            words = combine("or_", words, combine("shl", low, b.integers(at * bits, self.lanes)))
        return words.viewed_as(self.factors.arithmetic.element)

    def _unpacked(self, weight: Access, word: Int, vector: Int) -> Vec:
        b, size = self.b, self._packed_bytes(weight) // self.panels.vectors
        place = self._packed(weight, word).plus_bytes(vector * size)
        numbers = Vec(b, b.ir.load(place.raw, typ=ir.VectorType(ir.IntType(8), size), align=1))
        if weight.dtype in NIBBLES:
            pairs = Vec(b, b.ir.zext(numbers.raw, ir.VectorType(ir.IntType(16), size)))
            spread = combine("or_", pairs, combine("shl", pairs, pairs.filled(4)))
            numbers = combine("and_", spread, pairs.filled(0x0F0F)).viewed_as(ir.IntType(8))
            if weight.dtype.is_signed():
                numbers = combine("sub", combine("xor", numbers, numbers.filled(8)), numbers.filled(8))
        return self._converted(numbers, weight.dtype.is_signed())

    def _converted(self, numbers: Vec, signed: bool) -> Vec:
        code, arithmetic = self.b.ir, self.factors.arithmetic
        to_float, to_integer = (code.sitofp, code.sext) if signed else (code.uitofp, code.zext)
        convert = to_float if arithmetic is Arithmetic.FLOATS else to_integer
        return Vec(self.b, convert(numbers.raw, ir.VectorType(arithmetic.element, numbers.lanes)))
