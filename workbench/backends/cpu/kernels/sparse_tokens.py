"""The sparse contraction of a transformer, in floats or bytes. It is the channels-first one, on a tile that it stages.

Its neighbours lie channels last. So it turns a tile of tokens round as it stages it, and turns its results back. The
weight's offsets are into that tile, and so serve for any number of tokens.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Self

import numpy as np
from onnx_ir import DataType

from workbench._arithmetic import ceil_div, even_piece
from workbench.backends._packing import Packing
from workbench.backends._schedule import Schedule
from workbench.backends.cpu._target import Target
from workbench.backends.cpu.kernels.call import Call, Range, Scope
from workbench.backends.cpu.kernels.factors import Factors
from workbench.backends.cpu.kernels.kernel import Kernel, Tile, source_of
from workbench.backends.cpu.kernels.sparse import Entries
from workbench.backends.cpu.kernels.sparse_weight import SparseRows, SparseWeight, SummedWeight
from workbench.backends.cpu.kernels.tiles import PRODUCT
from workbench.graph._sizes import is_symbolic, typical
from workbench.loops._builder import transposed
from workbench.loops._ir import Index, Pointer, Value
from workbench.lower._formula import BATCH, COLUMN, ROW
from workbench.lower._places import Slot
from workbench.lower._program import Contraction, Group

_WIDEST, _AHEAD = 80, 512  # tokens in a tile, and words of the entries that are fetched early


class SparseTokens(Kernel):
    """A task is a tile of tokens by a bundle of channels."""

    name = "sparse"

    @classmethod
    def refusal(cls, group: Group, target: Target) -> str | None:
        anchor = group.anchor
        assert isinstance(anchor, Contraction)
        dtype, view = group.operands[anchor.weight.numbers]
        wanted = DataType.INT8 if group.multiplies_integers else DataType.FLOAT
        if anchor.window or anchor.weight.group or dtype != wanted or group.frame[BATCH] != 1:
            return "it takes one int8 or float32 matrix without groups"
        fills = view.shape[1] * dtype.bitwidth % 32 == 0 and view.shape[2] >= 2 * target.lanes + 8
        return None if fills else "its inputs do not fill words, or its channels two vectors"

    @classmethod
    def misfits(cls, group: Group, padded: set[int], in_arena: set[int]) -> list[int]:
        return [] if group.view(source := source_of(group)).is_dense_along(-1) else [source]

    @property
    def label(self) -> str:
        return f"sparse, {self.factors.arithmetic}, staged"

    @functools.cached_property
    def factors(self) -> Factors:
        return Factors.of(self.group, self.target, 1)

    @property
    def words(self) -> int:
        return self.factors.panels.words

    @property
    def vectors(self) -> int:
        return ceil_div(self.group.frame[ROW], self.lanes)

    @property
    def widest(self) -> int:
        """Vectors. Each has two chains of sums, and bytes may need registers to widen their products."""
        return min(
            _WIDEST // self.lanes, (self.target.registers - 2 - 2 * self.factors.in_bytes) // max(self.weight.block, 2)
        )

    def proposal(self) -> Tile:
        most = self.widest
        return Tile(self.weight.block, most if is_symbolic(self.vectors) else even_piece(self.vectors, most))

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.name, self.layout, (self.pitch, self.weight.block))

    def with_tile(self, pixels: int, channels: int) -> Self | str:
        vectors, rest = divmod(pixels, self.lanes)
        if channels != self.weight.block or rest or vectors > self.widest:
            return (
                f"a tile is {self.weight.block} channels by up to {self.widest * self.lanes} pixels, in whole vectors"
            )
        return replace(self, wanted=Tile(channels, vectors))

    @property
    def pitch(self) -> int:
        return self.tile.vectors * self.lanes

    @functools.cached_property
    def table(self) -> SparseRows:
        """A slab of a tile's words stays in the first-level cache."""
        block, slabs = self.weight.block, ceil_div(4 * self.pitch * self.words, 5 * self.target.l1 // 6)
        return SparseRows(
            self.group.frame[COLUMN] // block, block, self.words, 1 + (block == 1), min(slabs, self.words)
        )

    @property
    def tiles(self) -> int:
        return ceil_div(self.vectors, self.tile.vectors)

    @property
    def tasks(self) -> int:
        return self.tiles * self.table.bundles

    @property
    def scratch(self) -> int:
        """The words of a tile, the tokens' own sums, and then those of the channels."""
        return (self.words + 1 + self.group.frame[COLUMN]) * self.pitch

    def cycles_with(self, density: float) -> float:
        """In units of a dense product's word, as measured on Zen 5."""
        each = density * self.words * (2.4 if self.factors.in_bytes else 2.1) + 4 * self.table.slabs + 12
        return PRODUCT * typical(self.vectors) * (self.group.frame[COLUMN] * each + 5 * self.words)

    @property
    def cycles(self) -> float:
        """On the scale of the channels-first kernel's estimate. It took a tenth less time than that on ViT-B/16."""
        return 0.9 * self.group.frame[COLUMN] * self.vectors * (4 + self.words / 4)

    @property
    def offsets(self) -> np.ndarray:
        return np.arange(self.words)[None] * self.pitch

    def packing(self, slot: Slot, zeros: float | None) -> Packing:
        form, offsets = SummedWeight if self.factors.in_bytes else SparseWeight, self.offsets.astype(np.int32).tobytes()
        return form(slot, self.group.view(self.weight.numbers), self.table, offsets, zeros)

    def emit(self, call: Call) -> None:
        b, table, asymmetric = call.b, self.table, self.factors.is_asymmetric(call, 0)
        fewest = 1 if is_symbolic(self.vectors) else self.vectors // self.tiles
        for index, bundles in call.nested(table.bundles, "tile"):
            first, stop = ((index + end) * self.vectors // self.tiles for end in (0, 1))
            tile = _Tile(self, call, first, stop - first, asymmetric)
            tile.stage()
            rows = table.first_row(b.index(bundles[0])), table.first_row(b.index(bundles[1]))
            for width in range(fewest, self.tile.vectors + 1):
                with b.when((stop - first).equals(width)):
                    tile.multiply(rows, width)
            tile.finish(rows[0] * table.block, rows[1] * table.block)


class _Tile:
    def __init__(self, kernel: SparseTokens, call: Call, first: Value, vectors: Value, asymmetric: Value) -> None:
        self.kernel, self.call, self.b, self.factors, self.lanes = kernel, call, call.b, kernel.factors, kernel.lanes
        self._first, self._vectors, self._asymmetric = first, vectors, asymmetric
        self._words = call.scratch.as_pointer_to(self.factors.products)
        self._weights = call.operands[kernel.weight.numbers].as_pointer_to("int32")

    def stage(self) -> None:
        b, kernel, lanes, factors = self.b, self.kernel, self.lanes, self.factors
        seen = b.variable(b.zeros(lanes), "seen")
        for v in b.range(0, self._vectors, name="vector"):
            starts = [self.call.address(source_of(kernel.group), (0, self._token(v, x), 0)) for x in range(lanes)]
            for word, count in b.pieces(kernel.words, lanes, "k"):
                turned = transposed([(start.as_pointer_to(factors.products) + word).load(count) for start in starts])
                for at, words in enumerate(turned):
                    self._staged(word + at, v).store(factors.as_left(words))
                if not factors.in_bytes:
                    seen.add(sum(turned[1:], turned[0]))
            if factors.needs_row_sums:
                with b.when(self._asymmetric):
                    total = b.variable(b.zeros(lanes, "int32"))
                    for word in b.range(0, kernel.words, name="k"):
                        ones = b.constant(1, "int8", 4 * lanes)
                        total.add_product(self._staged(word, v).load(lanes).bits(b.target.left_bytes), ones)
                    self._staged(kernel.words, v).store(total.get())
        self._not_finite = (seen.get() * 0).fold().is_nan().named("not_finite")

    def multiply(self, rows: Range, vectors: int) -> None:
        kernel, factors, table = self.kernel, self.factors, self.kernel.table
        weights = self._weights + SummedWeight.head(table) * factors.in_bytes
        with_zeros = None if factors.in_bytes else self._not_finite
        for bounded in factors.ways(self.b, self._weights) if factors.in_bytes else [0]:
            entries = Entries(
                self.call, table, weights, kernel.offsets, self.lanes, factors.in_bytes, bounded > 0, _AHEAD
            )
            for slab in self.b.range(0, table.slabs, name="slab"):
                for channel, sums in entries.sums(self._words, vectors, rows, with_zeros, slab, self._sums):
                    for c, line in enumerate(sums):
                        for v, total in enumerate(line):
                            self._sums(channel + c, v).store(total)

    def finish(self, first: Index, stop: Index) -> None:
        b, lanes = self.b, self.lanes
        scope = Scope(self.call, COLUMN, lanes, aligned=False)
        for start in b.range(first, stop, lanes, "channel"):
            channel = start.at_most(stop - lanes)
            scope.hoist((0, 0, channel), ROW)
            for v in b.range(0, self._vectors, name="vector"):
                turned = transposed([self._sums(channel + line, v).load(lanes) for line in range(lanes)])
                if self.factors.in_bytes:
                    turned = self._less_zero_points(turned, v, channel)
                scope.finish([[each] for each in turned], lambda x, _: (0, self._token(v, x), channel))  # noqa: B023

    def _less_zero_points(self, sums: list[Value], vector: Value, channel: Value) -> list[Value]:
        """By the identity that `factors.py` gives."""
        b, call, lanes, factors = self.b, self.call, self.lanes, self.factors
        zeros = [factors.zero(call, 0, self._token(vector, lane)) for lane in range(lanes)]
        if factors.needs_column_sums:
            columns = (self._weights + 1 + channel).load(lanes)
            sums = [total - zero * columns for total, zero in zip(sums, zeros, strict=True)]
        if (operand := self.kernel.weight.zero) is None:
            return sums
        totals = [b.variable(total) for total in sums]
        with b.either(self._asymmetric, rarely=True)[0]:
            own = call.load(operand, (0, 0, channel), COLUMN, lanes, aligned=False)
            for lane, (total, zero) in enumerate(zip(totals, zeros, strict=True)):
                tokens = (self._staged(self.kernel.words, vector) + lane).splat(lanes) - zero * self.kernel.depth
                total.set(total.get() - tokens * own)
        return [total.get() for total in totals]

    def _token(self, vector: Index, lane: Index) -> Value:
        """The lanes beyond the last one repeat it."""
        return ((self._first + vector) * self.lanes + lane).at_most(self.kernel.group.frame[ROW] - 1)

    def _staged(self, word: Index, vector: Index) -> Pointer:
        return self._words + (word * self.kernel.pitch + vector * self.lanes)

    def _sums(self, channel: Index, vector: Index) -> Pointer:
        return self._staged(self.kernel.words + 1 + channel, vector)
