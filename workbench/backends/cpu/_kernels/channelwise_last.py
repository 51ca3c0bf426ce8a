"""Channels-last kernels in which each channel keeps to itself: depthwise convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from workbench.backends.cpu._builder import Int, Ptr, Var, Vec
from workbench.backends.cpu._kernels.kernel import Call, Weighted
from workbench.backends.cpu._kernels.sweep import Sums, Sweep, Tile


@dataclass(frozen=True)
class _Channelwise(Sweep):
    @property
    def cycles(self) -> float:
        taps = self.vertical.taps * self.horizontal.taps
        return (0.4 * (1 + self.horizontal.stride) * taps + 2) * self.result_vectors

    def terms(self, sums: Sums, tile: Tile, line: Ptr) -> Iterator[tuple[Var[Vec], int, Vec]]:
        """Each sum with each of its taps and that tap's input, so ordered that an input is loaded once and let go."""
        x, inputs = line + self.channel(tile.block, 0), dict[int, Vec]()
        taps = ((c, tap, p) for tap, columns in enumerate(tile.reach) for p, c in enumerate(columns) if c is not None)
        for column, tap, pixel in sorted(taps):
            if column not in inputs:
                inputs[column] = (x + column * self.source.pixel_step).load(self.lanes)
            yield sums[pixel][0], tap, inputs[column]


@dataclass(frozen=True)
class DepthwiseLast(_Channelwise, Weighted):
    """Nothing is shuffled or masked, whatever the stride."""

    label = "depthwise, last"

    @property
    def columns(self) -> int:
        return self.vertical.taps * self.horizontal.taps

    def blocks(self) -> np.ndarray:
        return self.channel_table()

    def start(self, call: Call, block: Int) -> list[Vec]:
        return [(call.constants + block * ((1 + self.columns) * self.lanes)).load(self.lanes)]

    def add_row(self, call: Call, sums: Sums, tile: Tile, tap: Int, line: Ptr) -> None:
        row = call.constants + (tile.block * (1 + self.columns) + tap * self.horizontal.taps + 1) * self.lanes
        weights = [(row + j * self.lanes).load(self.lanes) for j in range(self.horizontal.taps)]
        for total, j, vector in self.terms(sums, tile, line):
            total.add_product(weights[j], vector)


@dataclass(frozen=True)
class MaxPoolLast(_Channelwise):
    label = "pool, last"

    def start(self, call: Call, block: Int) -> list[Vec]:
        return [call.b.floats(-math.inf, self.lanes)]

    def add_row(self, call: Call, sums: Sums, tile: Tile, tap: Int, line: Ptr) -> None:
        for total, _, vector in self.terms(sums, tile, line):
            total.set(total.get().maximum(vector))


@dataclass(frozen=True)
class AveragePoolLast(_Channelwise):
    counts_padding: bool

    label = "pool, last"

    def start(self, call: Call, block: Int) -> list[Vec]:
        return [call.b.zeros(self.lanes)]

    def add_row(self, call: Call, sums: Sums, tile: Tile, tap: Int, line: Ptr) -> None:
        for total, _, vector in self.terms(sums, tile, line):
            total.set(total.get() + vector)

    def finish(self, call: Call, totals: list[list[Vec]], tile: Tile) -> list[list[Vec]]:
        axis = self.vertical
        read = np.arange(axis.outputs)[:, None] * axis.stride + axis.offsets
        rows = ((read >= 0) & (read < axis.extent) | self.counts_padding).sum(axis=1)
        share = (call.b.table((1 / rows).astype(np.float32).view(np.int32)) + tile.y).splat(self.lanes)
        columns = [sum(self.counts_padding or c is not None for c in own) for own in zip(*tile.reach, strict=True)]
        shares = {count: share * call.b.floats(1 / count, self.lanes) for count in dict.fromkeys(columns)}
        return [[total * shares[count]] for (total,), count in zip(totals, columns, strict=True)]
