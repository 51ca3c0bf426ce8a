"""The dense contraction without a window, for every type, batched or not. The views say what is transposed.

A task is a block of rows by one panel of columns. It goes along the inner axis a chunk at a time, so that the chunk of
the panel stays in the first-level cache while the block's tiles go by.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from onnx_ir import DataType

from workbench._arithmetic import ceil_div, even_piece, round_up
from workbench.backends._packing import Packing
from workbench.backends.cpu._layout import LINE
from workbench.backends.cpu.kernels.call import Call, Range, Scope, Sums, turns_tiles
from workbench.backends.cpu.kernels.factors import Factors, Left, Words, run_of
from workbench.backends.cpu.kernels.kernel import Kernel, Tile, source_of
from workbench.backends.cpu.kernels.margins import Margins
from workbench.backends.cpu.kernels.panels import CheckedWeight, DenseWeight, Panels
from workbench.backends.cpu.kernels.right import Right, Span
from workbench.backends.cpu.kernels.tiles import Totals, add_products, proposed_tile, tile_cycles
from workbench.graph._sizes import fixed_factor, is_symbolic, typical
from workbench.loops._ir import Pointer, Value
from workbench.lower._formula import BATCH, COLUMN, ROW
from workbench.lower._places import Slot
from workbench.lower._program import Contraction, Group

_BLOCK_ROWS = 256
AHEAD = 8192  # bytes of a weight that streams by


def _divisor(count: int, most: int, step: int = 1) -> int:
    return max(each for each in range(step, min(most, count) + 1, step) if count % each == 0)


@dataclass(frozen=True)
class Product(Kernel):
    band: int = 0  # if it is part of another kernel: the most rows that it is given at once

    name = "product"

    @classmethod
    def misfits(cls, group: Group, padded: set[int], in_arena: set[int]) -> list[int]:
        """Bytes are read a word at a time. The last word of a run may go past its end."""
        dtype, view = group.operands[source := source_of(group)]
        if len(inner := view.axes[2]) > 1 and is_symbolic(*(size for mode in inner for size in mode)):
            return [source]  # a table says where such pieces are
        if dtype == DataType.FLOAT or run_of(view) % 4 == 0:
            return []
        assert isinstance(group.anchor, Contraction)
        in_runs = run_of(view) == view.shape[2] or (run_of(view) != 1 and not group.anchor.weight.group)
        return [] if in_runs and source in in_arena else [source]

    @property
    def overreach(self) -> int:
        return int(self.factors.in_bytes)

    @property
    def label(self) -> str:
        dtype = self.group.operands[self.weight.numbers].dtype
        weights = f", {dtype.name.lower()} weights" * (self.weight.constant and dtype != DataType.FLOAT)
        return f"product, {self.factors.arithmetic}{weights}"

    @functools.cached_property
    def factors(self) -> Factors:
        narrow = self.narrow and is_symbolic(self.group.frame[COLUMN])
        return Factors.of(self.group, self.target, self.tile.vectors, 1 if narrow else self.lanes)

    @property
    def panels(self) -> Panels:
        return self.factors.panels

    def proposal(self) -> Tile:
        """A tile that is turned round should be tall. Without a dot product, integers need registers for theirs."""
        (_, rows, columns), target = self.group.frame, self.target
        source, factors = self.group.view(source_of(self.group)), Factors.of(self.group, target, 1)
        narrow, together = turns_tiles(self.group), factors.words_in_a_load > 1
        if factors.in_bytes and not target.has_dots:
            narrow |= (target.registers <= 16 or not target.is_x86) and ceil_div(columns, self.lanes) != 3
            in_halves = factors.most_words > 1 or not target.is_x86  # then half of the registers go to products
            target = replace(target, registers=target.registers // 2 + 2 if in_halves else target.registers - 2)
        propose = functools.partial(proposed_tile, columns=columns, target=target, narrow=narrow, holds_left=together)
        if len(source.axes[ROW]) < 2:
            return propose(rows)
        # Windows. A tile within a row of the image has one address, and any other needs a register for each line.
        within = propose(width := source.axes[ROW][-1].size)
        fits = width % within.lines == 0 and math.prod(within) >= target.registers // 2
        return within if fits else propose(rows, tallest=9)

    def largest_tile(self) -> Tile:
        return Tile(typical(self.group.frame[ROW]), ceil_div(typical(self.group.frame[COLUMN]), self.lanes))

    @property
    def needs(self) -> list[tuple[int, int]]:
        pieces = zip(self.group.frame[ROW:], (self.tile.lines, self.panels.filled), strict=True)
        return [(size, piece) for size, piece in pieces if is_symbolic(size) and piece > fixed_factor(size)]

    @property
    def forms(self) -> list[Self]:
        """All have the same panels, if the weight is a constant."""
        forms, (_, rows, columns) = [self], self.group.frame
        if is_symbolic(rows) and self.tile.lines > (fewest := fixed_factor(rows)):
            forms.append(replace(self, wanted=self.tile._replace(lines=fewest)))
        return [*forms, replace(forms[-1], narrow=True)] if is_symbolic(columns) else forms

    @property
    def tiles(self) -> int:
        return ceil_div(self.group.frame[ROW], self.tile.lines)

    @functools.cached_property
    def blocks(self) -> int:
        """Threads share the rows, as they do in the layers around it, unless the weight is the larger part."""
        (batches, rows, columns), blocks = self.group.frame, ceil_div(self.group.frame[ROW], _BLOCK_ROWS)
        if is_symbolic(rows):
            return blocks
        shared = batches == 1 and rows >= 128 and 4 * typical(self.depth * columns) <= self.target.l2 // 2
        return min(blocks + blocks % 2 * (shared or blocks > 1), self.tiles)

    @property
    def block_rows(self) -> int:
        if self.band or is_symbolic(self.tiles):
            return round_up(self.band or _BLOCK_ROWS, self.tile.lines)
        return ceil_div(self.tiles, self.blocks) * self.tile.lines

    @property
    def tasks(self) -> int:
        return self.group.frame[BATCH] * self.blocks * self.panels.count

    @functools.cached_property
    def margins(self) -> Margins | None:
        axes = self.factors.anchor.padded
        if not axes or self.group.symbols or not self.factors.in_bytes or self.weight.group or turns_tiles(self.group):
            return None
        return Margins.of(axes, self.group.frame[ROW], self.depth, self.tile.lines, self.blocks)

    @functools.cached_property
    def spans(self) -> tuple[int, int]:
        """Words in a chunk, and in each of its spans. After a span the sums are weighed by their group's scale."""
        most = max(1, 2 * self.target.l1 // 3 // (4 * self.panels.width))
        if self.margins:
            tap = self.margins.words
            chunk = tap * even_piece(self.panels.words // tap, most // tap) if tap <= most else _divisor(tap, most)
            return chunk, chunk
        if is_symbolic(self.depth):
            return most, most
        if not self.weight.group:
            factors = self.factors
            step = max(factors.most_words, factors.stacked, factors.square, factors.words_in_a_load)
            return (chunk := round_up(even_piece(self.panels.words, most), step)), chunk
        span = _divisor(self.weight.group // self.panels.per_word, max(most, 8), self.factors.stacked)
        return min(max(most // span, 1) * span, self.panels.words), span

    @property
    def streams(self) -> bool:
        """Whether each word of a constant weight serves one line. Then memory sets the pace, and nothing is staged."""
        return self.weight.constant and self.tile.lines == 1

    @property
    def unrolled(self) -> int:
        if not self.streams or self.factors.in_bytes:
            return self.at_once(self.factors.words_in_a_load)
        return max(self.factors.stacked, math.gcd(4, self.panels.words, *self.spans))

    def at_once(self, words: int) -> int:
        """As many of them as every stretch of the inner axis divides into."""
        return words if words == 1 else math.gcd(words, *self.spans, self.margins.words if self.margins else 0)

    @property
    def scratch(self) -> int:
        return self.block_rows * Left.pitch(self.factors, self.spans[1])

    @property
    def cycles(self) -> float:
        tiles, source = self.group.frame[BATCH] * self.tiles * self.panels.count, self.group.view(source_of(self.group))
        scattered = source.step(2) >= LINE and self.depth > 4  # every word is in another cache line
        return tiles * (self.panels.words * tile_cycles(self.tile) * (1 + 0.05 * scattered) + 2 * math.prod(self.tile))

    def multiply_adds(self) -> int:
        count = super().multiply_adds()
        if not self.margins or self.factors.needs_column_sums:  # with a zero point, only the code can tell
            return count
        return round(count * (1 - self.margins.saved))

    def packing(self, slot: Slot, zeros: float | None) -> Packing | None:
        form = CheckedWeight if self.factors.checks_pairs else DenseWeight
        panels = replace(self.panels, per_word=max(self.panels.per_word, self.factors.stacked))
        return form(slot, self.group.view(self.weight.numbers), panels)

    def scale_packing(self, slot: Slot) -> Packing:
        assert self.weight.scale is not None
        view = self.weight.by_group(self.group.view(self.weight.scale))
        assert view is not None
        return DenseWeight(slot, view, replace(self.panels, depth=view.shape[1], per_word=1, run=0))

    def emit(self, call: Call) -> None:
        for outer, panels in call.nested(self.panels.count, "block"):
            batched = self.group.frame[BATCH] != 1
            batch, block = (outer // self.blocks, outer % self.blocks) if batched else (call.b.index(0), outer)
            tiles = block * self.tiles // self.blocks, (block + 1) * self.tiles // self.blocks
            self.emit_block(call, batch, tiles, panels)

    def emit_block(self, call: Call, batch: Value, tiles: Range, panels: Range) -> None:
        order = self.margins.order if self.margins else None
        left = Left(self.factors, call, batch, tiles, self.tile.lines, self.spans[1], order)
        for panel in call.b.range(*panels, name="panel"):
            _Task(self, call, batch, left, panel).emit()


class _Task:
    def __init__(self, kernel: Product, call: Call, batch: Value, left: Left, panel: Value) -> None:
        self.kernel, self.call, self.batch, self.left, self.panel = kernel, call, batch, left, panel
        self.b, self.factors, self.panels = call.b, kernel.factors, kernel.panels
        self.right = Right(self.factors, call, batch, panel)

    def emit(self) -> None:
        b, kernel, panels, (chunk, span) = self.b, self.kernel, self.panels, self.kernel.spans
        column, size = functools.partial(panels.column, b, self.panel), kernel.tile.lines * panels.width
        waiting = b.stack(kernel.block_rows * panels.width, "sums", self.factors.sums)
        self._column_sums = b.stack(ceil_div(chunk, span) * panels.width, "column_sums", "int32")
        for vector in range(panels.vectors) if self.factors.in_bytes else ():
            Scope(self.call, COLUMN, panels.filled).hoist((self.batch, 0, column(vector)), ROW)
        for start in b.range(0, panels.words, chunk, "chunk"):
            stop = b.min(start + chunk, panels.words)
            right = self.right.chunk(start, stop, chunk, span, staged=not kernel.streams)
            if self.factors.needs_column_sums:
                self._add_up_columns(start, stop, right)
            for tile in b.range(*self.left.tiles, name="tile"):
                place = waiting + (turn := tile - self.left.tiles[0]) * size
                left = self.left.words(tile, kernel.at_once(self.factors.words_in_a_load))
                whole = self._sums(place, tile, start, stop, self._fetching(left, turn, start), right)
                last, earlier = b.either(stop >= panels.words)
                with last:
                    filled = [[total.resized(panels.filled) for total in line] for line in whole]
                    if kernel.margins:
                        scope = Scope(self.call, COLUMN, panels.filled)
                        scope.finish(filled, lambda i, v: (self.batch, self.left.row(tile, i), column(v)))  # noqa: B023
                    else:
                        self.call.finish_rows(filled, self.batch, self.left.first_row(tile), column)
                with earlier:
                    self._store(place, whole)

    def _sums(self, place: Pointer, tile: Value, start: Value, stop: Value, left: Words, right: Span) -> Sums:
        """Up to the end of this chunk. Between chunks they wait at `place`."""
        b, scale, span, lines = self.b, self.kernel.weight.scale, self.kernel.spans[1], self.kernel.tile.lines
        unrolled, most = self.kernel.unrolled, self.kernel.at_once(self.factors.most_words)
        if scale is None:
            totals = self._initial(tile, start, start)
            with b.when(start > 0):
                for line, earlier in zip(totals, self._load(place, lines), strict=True):
                    for total, each in zip(line, earlier, strict=True):
                        total.set(total.get() + each if self.factors.in_bytes else each)
            for bounded in self.factors.ways(b, self.right.verdict, most):
                for first, end in self._needed(tile, start, stop):
                    add_products(b, totals, first, end, left, right(start), bounded, unrolled)
            return [[total.get() for total in line] for line in totals]
        with b.when(start.equals(0)):
            self._store(place, [[b.zeros(self.panels.lanes)] * self.panels.vectors] * lines)
        for first in b.range(start, stop, span, "span"):
            totals = self._initial(tile, start, first)
            for bounded in self.factors.ways(b, self.right.verdict, most):
                add_products(b, totals, first, first + span, left, right(first), bounded, unrolled)
            for vector in range(self.panels.vectors):
                scales = self.right.scale(first, vector)
                for row, own in enumerate(totals):
                    at = place + (row * self.panels.vectors + vector) * scales.lanes
                    at.store(own[vector].get().to("float32").times_plus(scales, at.load(scales.lanes)))
        return self._load(place, lines)

    def _needed(self, tile: Value, start: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
        """The words of a chunk, less the taps that read nothing but zeros."""
        b, margins = self.b, self.kernel.margins
        if margins is None:
            yield start, stop
            return
        are_zeros = self.factors.zero(self.call, self.batch, 0).lane(0).equals(0)
        mask = (b.table(margins.masks, "taps") + tile).integer().where(are_zeros, -1)
        step = min(margins.words, self.kernel.spans[0])
        for first in b.range(start, stop, step, "tap"):
            with b.when((mask >> first // margins.words & 1) > 0):
                yield first, first + step

    def _initial(self, tile: Value, start: Value, first: Value) -> Totals:
        """For the span from the word `first`: the bias of floats, or what the zero points of bytes take away."""
        b, panels, lines, vectors = self.b, self.panels, range(self.kernel.tile.lines), range(self.panels.vectors)
        if not self.factors.in_bytes:
            biases = [self.call.bias((0, 0, panels.column(b, self.panel, v)), COLUMN, panels.filled) for v in vectors]
            return [[b.variable(bias.resized(panels.lanes)) for bias in biases] for _ in lines]
        sums = [b.zeros(panels.lanes, "int32")] * panels.vectors
        if self.factors.needs_column_sums:
            sums = list(self._load(self._of_span(start, first), 1)[0])
        weighs = self.factors.needs_column_sums and not self._shares_zero
        totals = [[b.variable(x * self.left.zero(tile, line) if weighs else x) for x in sums] for line in lines]
        if self.factors.needs_row_sums:
            with b.either(self.left.asymmetric, rarely=not self.factors.drop)[0]:
                zeros = [self.right.zero(first, vector) for vector in vectors]
                for line, own in enumerate(totals):
                    row_sum = self.left.row_sum(tile, line, first).splat(panels.lanes)
                    for total, zero in zip(own, zeros, strict=True):
                        total.set(total.get() - row_sum * zero)
        return totals

    @property
    def _shares_zero(self) -> bool:
        return (zero := self.factors.anchor.zero) is None or not self.call.group.view(zero).varies_along(ROW)

    def _add_up_columns(self, start: Value, stop: Value, right: Span) -> None:
        """They are the sums of a row of ones, negated. A zero point that all rows share goes in at once."""
        b, lanes, span = self.b, self.panels.lanes, self.kernel.spans[1]
        factor = 0 - self.factors.zero(self.call, self.batch, 0) if self._shares_zero else -1

        def ones(word: Value, further: int) -> list[Value]:
            return [b.constant(1, b.target.left_bytes, 4 * lanes)]

        left = self._streaming(ones) if self.kernel.streams else ones
        for first in b.range(start, stop, span, "span") if self.kernel.weight.group else [start]:
            totals = [b.variable(b.zeros(lanes, "int32")) for _ in range(self.panels.vectors)]
            add_products(b, [totals], first, b.min(first + span, stop), left, right(first), bounded=1)
            self._store(self._of_span(start, first), [[total.get() * factor for total in totals]])

    def _of_span(self, start: Value, first: Value) -> Pointer:
        spans = 0 if first is start else (first - start) // self.kernel.spans[1]
        return self._column_sums + spans * self.panels.width

    def _fetching(self, left: Words, turn: Value, start: Value) -> Words:
        """A large weight comes from far away, so the tiles each fetch a share of its next chunk."""
        kernel, chunk, size = self.kernel, self.kernel.spans[0], self.factors.packed_bytes
        if not kernel.weight.constant or size * self.panels.words * self.panels.count <= kernel.target.l1:
            return left
        if kernel.streams:
            return left if self.factors.needs_column_sums else self._streaming(left)
        tiles = kernel.tiles // kernel.blocks
        step = ceil_div(size, tiles)
        ahead = self.right.packed(start + chunk) + (turn * chunk - start) * step

        def words(word: Value, further: int) -> list[Value]:
            if not further or 2 * typical(step) > 4 * LINE:
                (ahead + (word + further) * step).prefetch(2)
            return left(word, further)

        return words

    def _streaming(self, left: Words) -> Words:
        """Each cache line is asked for some way ahead."""
        size = self.factors.packed_bytes

        def words(word: Value, further: int) -> list[Value]:
            for offset in range(round_up(further * size, 4 * LINE), (further + 1) * size, 4 * LINE):
                (self.right.packed(word) + (offset + AHEAD)).prefetch()
            return left(word, further)

        return words

    def _load(self, place: Pointer, lines: int) -> Sums:
        lanes, vectors = self.panels.lanes, self.panels.vectors
        return [[(place + (line * vectors + v) * lanes).load(lanes) for v in range(vectors)] for line in range(lines)]

    def _store(self, place: Pointer, sums: Sums) -> None:
        for index, total in enumerate(total for line in sums for total in line):
            (place + index * total.lanes).store(total)
