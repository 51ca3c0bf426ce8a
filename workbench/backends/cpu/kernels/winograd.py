"""A 3x3 convolution as 16 products, for squares of 2x2 outputs: F(2x2, 3x3) of Lavin and Gray (2016).

It takes 16 multiplications where the plain way takes 36. The weights are transformed as they are needed, so they stay
as small as they were, and can be given back exactly. The transforms would turn an infinity into a NaN, so a block of
squares that reads either is worked out the plain way, slowly.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from workbench._arithmetic import ceil_div, even_piece
from workbench.backends._packing import Packing
from workbench.backends.cpu._layout import LINE, odd_lines
from workbench.backends.cpu._target import Target
from workbench.backends.cpu.kernels.call import Call, Scope
from workbench.backends.cpu.kernels.kernel import Tile, Windowed, source_of, window_of
from workbench.backends.cpu.kernels.panels import DenseWeight, Panels
from workbench.backends.cpu.kernels.sweep import Sweep
from workbench.backends.cpu.kernels.tiles import add_products, proposed_tile, tile_cycles
from workbench.graph._window import Spread
from workbench.loops._ir import Index, Pointer, Value
from workbench.lower._formula import COLUMN
from workbench.lower._places import Slot
from workbench.lower._program import Group

_BLOCK = 60  # squares that share each transform of the weights
_CHUNK = 64  # input channels


def _inputs(a: Value, b: Value, c: Value, d: Value) -> list[Value]:
    return [a - c, b + c, c - b, b - d]


def _weights(a: Value, b: Value, c: Value) -> list[Value]:
    ends = (a + c) * 0.5
    return [a, b.times_plus(0.5, ends), b.times_plus(-0.5, ends), c]


def _outputs(a: Value, b: Value, c: Value, d: Value) -> list[Value]:
    return [a + b + c, b - c - d]


def _both_ways(transform: Callable[..., list[Value]], square: Sequence[Value], side: int) -> list[Value]:
    """Of a square given row by row: down its columns, and then along its rows."""
    columns = [transform(*square[x::side]) for x in range(side)]
    return [value for row in zip(*columns, strict=True) for value in transform(*row)]


class Winograd(Windowed):
    """The lines of its tile are squares."""

    name = "winograd"
    misfits = Sweep.misfits

    @classmethod
    def refusal(cls, group: Group, target: Target) -> str | None:
        axes, inputs = window_of(group), group.view(source_of(group)).shape[-1]
        plain = all(
            (a.taps, a.span, a.stride) == (3, 3, 1) and a.outputs > 1 and not isinstance(a, Spread) for a in axes
        )
        if not plain or cls(target, group).groups > 1:
            return "it is for 3x3 windows, with no stride, dilation or groups, and 2x2 outputs or more"
        return None if min(inputs, group.frame[COLUMN]) >= target.lanes else "its channels do not fill a vector"

    @property
    def squares(self) -> int:
        return self.source.images * ceil_div(self.down.outputs, 2) * ceil_div(self.across.outputs, 2)

    def proposal(self) -> Tile:
        return proposed_tile(self.squares, self.group.frame[COLUMN], self.target)

    def largest_tile(self) -> Tile:
        return Tile(self.squares, ceil_div(self.group.frame[COLUMN], self.lanes))

    @functools.cached_property
    def panels(self) -> Panels:
        return Panels(self.depth, self.group.frame[COLUMN], self.lanes, self.tile.vectors)

    @property
    def tiles(self) -> int:
        return ceil_div(self.squares, self.tile.lines)

    @property
    def blocks(self) -> int:
        blocks = ceil_div(self.squares, _BLOCK)
        return min(blocks + blocks % 2 * (blocks > 1), self.tiles)

    @property
    def tasks(self) -> int:
        return self.blocks * self.panels.count

    @property
    def chunk(self) -> int:
        return even_piece(self.source.channels, _CHUNK)

    @functools.cached_property
    def sizes(self) -> tuple[int, int, int]:
        """Of the transformed inputs of a square, its sums, and one of the 16 chunks of transformed weights."""
        width = self.panels.width
        return odd_lines(16 * odd_lines(self.source.channels)), odd_lines(16 * width), odd_lines(self.chunk * width)

    @property
    def most(self) -> int:
        """Squares in a block."""
        return ceil_div(self.tiles, self.blocks) * self.tile.lines

    @property
    def scratch(self) -> int:
        return self.most * sum(self.sizes[:2]) + 16 * self.sizes[2]

    @property
    def cycles(self) -> float:
        inputs, vectors = self.source.channels, self.panels.count * self.tile.vectors
        transforms = self.squares * (ceil_div(inputs, self.lanes) + vectors) + self.blocks * inputs * vectors
        return 16 * self.tiles * self.panels.count * (inputs + 4) * tile_cycles(self.tile) + 50 * transforms

    @property
    def detours(self) -> float:
        return 2 * super().detours  # it turns no tile

    def multiply_adds(self) -> int:
        return 16 * self.squares * self.source.channels * self.group.frame[COLUMN]

    def packing(self, slot: Slot, zeros: float | None) -> Packing:
        return DenseWeight(slot, self.group.view(self.weight.numbers), self.panels)

    def emit(self, call: Call) -> None:
        b, inputs, lines = call.b, self.source.channels, self.tile.lines
        for block, panels in call.nested(self.panels.count, "block"):
            first, stop = block * self.tiles // self.blocks, (block + 1) * self.tiles // self.blocks
            squares = first * lines, stop * lines
            not_finite = self._transform_inputs(call, *squares)
            for panel in b.range(*panels, name="panel"):
                weights = call.operands[self.weight.numbers] + panel * (self.depth * self.panels.width)
                for start in b.range(0, inputs, self.chunk, "chunk"):
                    count, own = b.min(inputs - start, self.chunk), weights + start * (9 * self.panels.width)
                    self._transform_weights(call, own, count)
                    self._multiply(call, stop - first, start, count, own + self.chunk * 9 * self.panels.width)
                self._transform_outputs(call, *squares, panel, weights, not_finite)

    def _transformed_input(self, call: Call, square: Index, place: Index) -> Pointer:
        return call.scratch + square * self.sizes[0] + place * odd_lines(self.source.channels)

    def _sum(self, call: Call, square: Index, place: Index) -> Pointer:
        return call.scratch + self.most * self.sizes[0] + square * self.sizes[1] + place * self.panels.width

    def _transformed_weight(self, call: Call, place: Index, k: Index) -> Pointer:
        return call.scratch + self.most * sum(self.sizes[:2]) + place * self.sizes[2] + k * self.panels.width

    def _corner(self, square: Value) -> tuple[Value, Value, Value]:
        """Its image, row and column. On an odd side the last overlaps, and the last tile repeats the last square."""
        height, width = self.down.outputs, self.across.outputs
        row, x = (square := square.at_most(self.squares - 1)) // ceil_div(width, 2), square % ceil_div(width, 2)
        image, y = row // ceil_div(height, 2), row % ceil_div(height, 2)
        return image, (2 * y).at_most(height - 2), (2 * x).at_most(width - 2)

    def _pixels(self, call: Call, square: Value) -> list[Pointer]:
        """The 4x4 that a square reads."""
        (image, top, left), source, pixels = self._corner(square), self.source, []
        zeros = call.b.table(np.zeros(source.channels), "zeros")
        for dy, dx in itertools.product(range(4), repeat=2):
            y, x = top + (dy - self.down.before), left + (dx - self.across.before)
            inside = ((y >= 0) & (y < source.height)) & ((x >= 0) & (x < source.width))
            pixels.append(call.address(source_of(self.group), (image, y, x, 0)).where(inside, zeros))
        return pixels

    def _transform_inputs(self, call: Call, first: Value, stop: Value) -> Value:
        """Gives whether any may be infinite or NaN."""
        b, lanes, channels = call.b, self.lanes, self.source.channels
        seen = b.variable(b.zeros(lanes), "seen")
        for square in b.range(first, stop, name="square"):
            pixels = self._pixels(call, square)
            for start in b.range(0, channels, lanes, "k"):
                k = b.min(start, channels - lanes) if channels % lanes else start
                values = _both_ways(_inputs, [(pixel + k).load(lanes) for pixel in pixels], 4)
                for place, value in enumerate(values):
                    (self._transformed_input(call, square - first, place) + k).store(value)
                seen.add_product(
                    (values[0] + values[3]) + (values[12] + values[15]), b.zeros(lanes)
                )  # all 16 are in them
        return seen.get().fold().is_nan().named("not_finite")

    def _transform_weights(self, call: Call, weights: Pointer, count: Value) -> None:
        width, lanes = self.panels.width, self.lanes
        for k in call.b.range(0, count, name="k"):
            for x in call.b.range(0, width, lanes, "x"):
                taps = [(weights + (k * 9 + tap) * width + x).load(lanes) for tap in range(9)]
                for place, value in enumerate(_both_ways(_weights, taps, 3)):
                    (self._transformed_weight(call, place, k) + x).store(value)

    def _multiply(self, call: Call, tiles: Value, start: Value, count: Value, following: Pointer) -> None:
        b, lanes, (lines, vectors) = call.b, self.lanes, self.tile
        share = min(ceil_div(9 * self.panels.width, 16 * (self.tiles // self.blocks)), LINE)
        for place in b.range(0, 16, name="place"):
            for tile in b.range(0, tiles, name="tile"):
                sums = [
                    [self._sum(call, tile * lines + i, place) + v * lanes for v in range(vectors)] for i in range(lines)
                ]
                totals = [[b.variable(b.zeros(lanes)) for _ in line] for line in sums]
                pairs = list(zip(itertools.chain(*totals), itertools.chain(*sums), strict=True))
                with b.when(start > 0):
                    for total, waiting in pairs:
                        total.set(waiting.load(lanes))
                starts = [self._transformed_input(call, tile * lines + i, place) + start for i in range(lines)]
                ahead = following + (place * tiles + tile) * (self.chunk * share)

                def right(k: Value, _: int, place: Value = place, ahead: Pointer = ahead) -> list[Value]:
                    (ahead + k * share).prefetch(2)
                    return [(self._transformed_weight(call, place, k) + v * lanes).load(lanes) for v in range(vectors)]

                add_products(b, totals, 0, count, lambda k, _: [(x + k).splat(lanes) for x in starts], right)  # noqa: B023
                for total, waiting in pairs:
                    waiting.store(total.get())

    def _transform_outputs(
        self, call: Call, first: Value, stop: Value, panel: Value, weights: Pointer, not_finite: Value
    ) -> None:
        b, lanes, width = call.b, self.lanes, self.panels.width
        for square in b.range(first, b.min(stop, self.squares), name="square"):
            image, y, x = self._corner(square)
            for v in b.range(0, self.tile.vectors, name="vector"):
                channel, totals = self.panels.column(b, panel, v), [b.variable(b.zeros(lanes)) for _ in range(4)]
                rarely, usually = b.either(not_finite, rarely=True)
                with rarely:
                    pixels = self._pixels(call, square)
                    for k in b.range(0, self.source.channels, name="k"):
                        for tap, (dy, dx) in enumerate(itertools.product(range(3), repeat=2)):
                            weight = (weights + (k * 9 + tap) * width + v * lanes).load(lanes)
                            for total, corner in zip(totals, (0, 1, 4, 5), strict=True):
                                total.add_product((pixels[corner + 4 * dy + dx] + k).splat(lanes), weight)
                with usually:
                    sums = [(self._sum(call, square - first, place) + v * lanes).load(lanes) for place in range(16)]
                    for total, value in zip(totals, _both_ways(_outputs, sums, 4), strict=True):
                        total.set(value)
                bias = call.bias((0, 0, channel), COLUMN, lanes)
                results = [[total.get() + bias for total in row] for row in (totals[:2], totals[2:])]
                Scope(call, COLUMN, lanes).finish(
                    results,
                    lambda dy, dx: (image, (y + dy) * self.across.outputs + x + dx, channel),  # noqa: B023
                )
