"""Channels-last depthwise convolution of bytes. A lane is a channel, and its word holds a column of the window."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence

from workbench._arithmetic import ceil_div
from workbench.backends._packing import Packing
from workbench.backends.cpu._layout import LINE
from workbench.backends.cpu._target import Target
from workbench.backends.cpu.kernels.call import Call, Scope
from workbench.backends.cpu.kernels.factors import Factors
from workbench.backends.cpu.kernels.kernel import Tile, Windowed, source_of
from workbench.backends.cpu.kernels.panels import DenseWeight, Panels
from workbench.loops._builder import interleaved
from workbench.loops._ir import Index, Pointer, Value
from workbench.lower._formula import BATCH, COLUMN, ROW
from workbench.lower._places import Slot
from workbench.lower._program import Contraction, Group

Columns = Mapping[int, Sequence[Value]]  # the words of each column of the source, counted from a tile's first


class DepthwiseBytes(Windowed):
    """It slides along a line of the result, so each column is gathered once, and stays in registers while windows
    cover it. A line is two rows where the bytes that a word has to spare reach far enough for the second."""

    name = "depthwise"

    @classmethod
    def refusal(cls, group: Group, target: Target) -> str | None:
        return None

    @classmethod
    def misfits(cls, group: Group, padded: set[int], in_arena: set[int]) -> list[int]:
        view = group.view(source := source_of(group))
        return [] if view.is_strided and view.is_dense_along(-1) else [source]

    @property
    def label(self) -> str:
        return f"depthwise, {self.factors.arithmetic}"

    @classmethod
    def arranged(cls, group: Group) -> Group:
        """With its weight as one matrix, of taps by channels."""
        assert isinstance(group.anchor, Contraction)
        parts = group.anchor.weight.numbers, group.anchor.weight.zero
        return group.seeing({at: group.view(at).transposed((2, 1, 0)) for at in parts if at is not None})

    @functools.cached_property
    def factors(self) -> Factors:
        return Factors.of(self.group, self.target, 1, self.lanes)

    @property
    def lanes(self) -> int:
        """Four bytes would be a quarter of ARM's register, and half of the least that it widens."""
        return self.target.lanes if self.target.is_x86 else 8

    @property
    def in_halves(self) -> int:
        """The taps in a word where they have 16 bits: x86 adds up two products, and ARM one."""
        return 2 if self.target.is_x86 else 1

    @functools.cached_property
    def panels(self) -> Panels:
        return Panels(self.depth, self.source.channels, self.lanes)

    @functools.cached_property
    def height(self) -> int:
        """Without a dot product a word has two taps or one, and a second row's weights would not stay in registers."""
        down = self.down
        fits = down.dilation == 1 and ceil_div(down.taps + down.stride, 4) == ceil_div(down.taps, 4)
        return 2 if fits and self.target.has_dots and down.outputs > 1 else 1

    def proposal(self) -> Tile:
        """Four vectors are narrowed together."""
        return Tile(4, 1)

    @property
    def lines(self) -> int:
        return self.source.images * ceil_div(self.down.outputs, self.height)

    @property
    def splits_pixels(self) -> bool:
        return self.group.frame[BATCH] * self.group.frame[ROW] >= 128 and self.lines > 1

    @property
    def tasks(self) -> int:
        return self.lines if self.splits_pixels else self.panels.count

    @property
    def scratch(self) -> int:
        """For a row of padding."""
        return ceil_div((self.source.width - 1) * abs(self.source.pixel_step) + self.source.channels, 4 * LINE) * LINE

    @property
    def cycles(self) -> float:
        products = self.across.taps * ceil_div(self.down.taps, 4 if self.target.has_dots else self.in_halves)
        return self.group.frame[BATCH] * self.group.frame[ROW] * self.panels.count * (products + 3 * self.across.stride)

    def packing(self, slot: Slot, zeros: float | None) -> Packing:
        return DenseWeight(slot, self.factors.right.view, self.panels)

    def emit(self, call: Call) -> None:
        b, source = call.b, self.source
        self._fill_padding(call)
        Scope(call, COLUMN, self.panels.filled).hoist((0, 0, 0), BATCH, ROW, COLUMN)

        # So many lines stay in the first-level cache while the blocks that share its lines go by.
        together = max(self.target.l1 // 2 // (64 * source.width * self.height * self.down.stride), 1)
        start, stop = call.share(self.lines, self.splits_pixels)
        for per_word in self._ways(call):
            for first in b.range(start, stop, together, "lines"):
                for index in b.range(*call.share(self.panels.count, not self.splits_pixels), name="block"):
                    block = _Block(self, call, index, per_word)
                    for line in b.range(first, b.min(first + together, stop), name="line"):
                        block.sweep(line)

    def zero(self, call: Call, channel: Index) -> Value:
        """Of the source, for a vector of channels."""
        if (zero := self.factors.anchor.zero) is None:
            return call.b.zeros(self.lanes, "int32")
        channel = channel if self.group.view(zero).varies_along(COLUMN) else 0
        return call.load(zero, (0, 0, channel), COLUMN, self.panels.filled, aligned=False).resized(self.lanes)

    def _fill_padding(self, call: Call) -> None:
        """A pixel of it takes as much room as one of the source."""
        b, zero, row = call.b, self.factors.anchor.zero, call.scratch.as_pointer_to("uint8")
        if zero is None or not self.group.view(zero).varies_along(COLUMN):
            for byte in b.range(0, 4 * self.scratch, 4 * self.lanes, "padding"):
                (row + byte).store(self.zero(call, 0).lane(0).to("uint8").broadcast(4 * self.lanes))
            return
        for block in b.range(0, self.panels.count, name="block"):
            zeros = self.zero(call, channel := self.panels.column(b, block)).to("uint8").resized(self.panels.filled)
            for x in b.range(0, self.source.width, name="x"):
                (row + (x * abs(self.source.pixel_step) + channel)).store(zeros)

    def _ways(self, call: Call) -> Iterator[int]:
        """A branch for each number of taps in a word. Only 16 bits hold a weight less its zero point."""
        in_halves = self.factors.is_asymmetric(call, 0) if self.target.has_dots else call.b.constant(True, "bool")
        for per_word, branch in zip((self.in_halves, 4), call.b.either(in_halves), strict=True):
            if in_halves.op != "constant" or in_halves.data == (per_word < 4):
                with branch:
                    yield per_word


class _Block:
    """One vector of channels, with its weights in registers."""

    def __init__(self, kernel: DepthwiseBytes, call: Call, index: Value, per_word: int) -> None:
        self.kernel, self.call, self.per_word = kernel, call, per_word
        b, down, factors, lanes = call.b, kernel.down, kernel.factors, kernel.lanes
        self.channel, self.scope = kernel.panels.column(b, index), Scope(call, COLUMN, kernel.panels.filled, False)
        self.scope.hoist((0, 0, self.channel), BATCH, ROW)

        reads = [[y * down.stride + tap * down.dilation for tap in range(down.taps)] for y in range(kernel.height)]
        rows = sorted(set().union(*reads))
        self.words = [rows[first : first + per_word] for first in range(0, len(rows), per_word)]
        taps = list(self._taps(call.operands[kernel.weight.numbers] + index * (kernel.depth * lanes)))
        self.weights = [
            {
                (j, word): self._word({at: taps[own.index(row) * kernel.across.taps + j] for at, row in used})
                for j in range(kernel.across.taps)
                for word, held in enumerate(self.words)
                if (used := [(at, row) for at, row in enumerate(held) if row in own])
            }
            for own in reads
        ]
        self.lift = factors.lift * (per_word > 1)  # a lone byte is widened as what it is
        zero = kernel.zero(call, self.channel) + self.lift
        element = b.target.left_bytes if per_word == 4 else "int16"
        self.padding = self._word(dict.fromkeys(range(per_word), zero)).bits(element)
        self.initial = sum(taps[1:], taps[0]) * (0 - zero) if factors.needs_column_sums else b.zeros(lanes, "int32")

    def sweep(self, line: Value) -> None:
        kernel, b, across, down = self.kernel, self.call.b, self.kernel.across, self.kernel.down
        each, step = ceil_div(down.outputs, kernel.height), kernel.tile.lines // kernel.height
        self._image, line = (line // each, line % each) if kernel.source.images > 1 else (b.index(0), line)
        self._y = (line * kernel.height).at_most(down.outputs - kernel.height)  # the last line may overlap
        self._rows = [[self._row(self._y * down.stride + (row - down.before)) for row in held] for held in self.words]

        advance, needed = step * across.stride, self._reach(step)
        kept = sorted(column for column in needed if column + advance in needed)
        fresh = sorted(needed.difference(kept))
        carried = {column: [b.variable(word, "column") for word in self._column(0, column)] for column in kept}

        def tile(x: Index, count: int) -> None:
            columns = {column: [word.get() for word in words] for column, words in carried.items()}
            columns |= {column: self._column(x, column) for column in fresh if column in self._reach(count)}
            self._finish(x, count, columns)
            for column, words in carried.items() if count == step else ():
                for word, value in zip(words, columns[column + advance], strict=True):
                    word.set(value)

        starts = range(0, across.outputs, step)
        inside = range(-fresh[0], across.extent - fresh[-1])
        inner = [x for x in starts if x * across.stride in inside and x + step <= across.outputs]
        for x in starts:
            if x not in inner[1:]:
                for start in b.range(x, inner[-1] + 1, step, "x") if x in inner[:1] else [x]:
                    tile(start, min(step, across.outputs - x))

    def _reach(self, count: int) -> set[int]:
        across = self.kernel.across
        return {x * across.stride + offset for x in range(count) for offset in across.offsets}

    def _finish(self, x: Index, count: int, columns: Columns) -> None:
        across, sums = self.kernel.across, []
        for y, weights in enumerate(self.weights):
            for pixel in range(count):
                total = self.initial
                for (j, word), weight in weights.items():
                    total = total.plus_dot(columns[pixel * across.stride + across.offsets[j]][word], weight)
                row = (self._y + y) * across.outputs + x + pixel
                sums.append((total.resized(self.scope.lanes), (self._image, row, self.channel)))
        self.scope.results(sums)

    def _row(self, y: Value) -> Pointer:
        kernel, call = self.kernel, self.call
        row = call.address(source_of(kernel.group), (self._image, y, 0, self.channel)).as_pointer_to("uint8")
        backward = max(-kernel.source.pixel_step, 0) * (kernel.source.width - 1)
        return row.where(
            (y >= 0) & (y < kernel.down.extent), call.scratch.as_pointer_to("uint8") + (self.channel + backward)
        )

    def _column(self, x: Index, column: int) -> list[Value]:
        """Only at an edge is x a plain number. A byte that no weight meets may hold anything."""
        kernel, at = self.kernel, x * self.kernel.across.stride + column
        if isinstance(at, int) and not 0 <= at < kernel.across.extent:
            return [self.padding] * len(self.words)
        words = []
        for rows in self._rows:
            loaded = [
                (row + at * kernel.source.pixel_step).load(self.scope.lanes).resized(kernel.lanes) for row in rows
            ]
            if self.per_word == 1:
                words.append(loaded[0].bits("int8" if kernel.factors.left.dtype.is_signed() else "uint8").to("int16"))
                continue
            alone = len(loaded) == 1  # it is widened as it is loaded, with no shuffle
            word = loaded[0] if alone else interleaved((loaded * 4)[: self.per_word])
            word = word ^ 128 if self.lift else word
            words.append(word.to("int32").bits(self.padding.element) if alone else word.to(self.padding.element))
        return words

    def _taps(self, weights: Pointer) -> Iterator[Value]:
        """As int32, less their zero point."""
        kernel, zero = self.kernel, self.kernel.weight.zero
        for tap in range(kernel.depth):
            numbers = (weights + tap * kernel.lanes).load(kernel.lanes).to("int32")
            if zero is not None:
                numbers -= self.call.load(zero, (0, 0, self.channel), COLUMN, self.scope.lanes, False).resized(
                    kernel.lanes
                )
            yield numbers

    def _word(self, numbers: Mapping[int, Value]) -> Value:
        """With each in its place, and zeros in the others."""
        if self.per_word == 1:
            return numbers[0].to("int16")
        bits = 32 // self.per_word
        first, *others = ((number & 2**bits - 1) << at * bits for at, number in numbers.items())
        return sum(others, first).bits(f"int{bits}")
