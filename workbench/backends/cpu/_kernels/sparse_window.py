"""Direct sparse convolution with any window (after Park et al., 2017). There is no im2col.

The source is first *framed*: each plane gets its padding, and for a stride it is dealt out into phases. Each pixel is
copied at most once. A tap is then the same offset for every pixel, and so costs what a 1x1 weight does.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from workbench.backends.cpu._builder import Builder, Ptr
from workbench.backends.cpu._kernels.kernel import Call, Epilogue, Kernel
from workbench.backends.cpu._kernels.sparse import Sparse
from workbench.backends.cpu._layout import power_of_two
from workbench.backends.cpu._phases import Phases
from workbench.graph._window import Axis

_MOST_SHUFFLED = 4  # a longer stride is copied a number at a time


@dataclass(frozen=True)
class Frame(Kernel):
    vertical: Axis
    horizontal: Axis

    label = "frame"

    @property
    def overreach(self) -> int:
        return _MOST_SHUFFLED * self.target.lanes

    def emit(self, call: Call) -> None:
        b, source, result, lanes = call.b, self.source, self.result, self.lanes
        down, along = Phases(self.vertical), Phases(self.horizontal)
        phases = b.table(np.array([(phase, down.filled(phase)) for phase in down.used]))
        for index in b.range(*self.share(call, source.channels * len(down.used))):
            planes = call.result + index * (len(along.used) * result.channel_step)
            for start in b.range(0, len(along.used) * result.channel_step, lanes):
                (planes + start).store(b.zeros(lanes))
            phase = phases + index % len(down.used) * 2
            first = call.source + index // len(down.used) * source.channel_step + phase.integer() * source.width
            for image in b.range(0, source.images):
                for y in b.range(0, (phase + 1).integer()):
                    line = first + image * source.area + y * (self.vertical.stride * source.width)
                    row = planes + image * result.area + (y + down.lead) * result.width + along.lead
                    for number, own in enumerate(along.used):
                        self._deal(call, line + own, row + number * result.channel_step, along.filled(own))

    def _deal(self, call: Call, line: Ptr, row: Ptr, count: int) -> None:
        stride = self.horizontal.stride
        lanes = min(self.target.lanes, power_of_two(max(count, 1))) if stride <= _MOST_SHUFFLED else 1
        picks = range(0, lanes * stride, stride)
        for x in call.b.range(0, count - count % lanes, lanes):
            (row + x).store((line + x * stride).load(lanes * stride if lanes > 1 else 1).pick(picks))
        if rest := count % lanes:
            (row + (count - rest)).store((line + (count - rest) * stride).load(lanes * stride).pick(picks), rest)


@dataclass(frozen=True)
class SparseWindow(Sparse):
    """Its source is a frame. A tile is a run of the frame's rows, and the sums that fall between them are dropped."""

    vertical: Axis
    horizontal: Axis
    groups: int

    label = "sparse, window"

    @property
    def lanes(self) -> int:
        return min(self.target.lanes, power_of_two(self.result.height * self.source.width))

    @functools.cached_property
    def tile(self) -> tuple[int, int]:
        """Rows and columns of the result. The last tile on each axis overlaps the one before it."""
        height, width = self.result.height, self.result.width
        columns = -(-width // -(-width // (self.widest * self.lanes)))
        several = range(1, min(height, self.widest * self.lanes) + 1) if columns == width else [1]
        fitting = [rows for rows in several if self._vectors(rows, columns) <= self.widest]
        return min(fitting, key=lambda rows: -(-height // rows) * (self._vectors(rows, columns) + 1)), columns

    @property
    def width(self) -> int:
        return self._vectors(*self.tile)

    @property
    def columns(self) -> int:
        phases = len(Phases(self.vertical).used) * len(Phases(self.horizontal).used)
        return self.source.channels // phases // self.groups * self.vertical.taps * self.horizontal.taps

    def offsets(self) -> np.ndarray:
        down, along, step = Phases(self.vertical), Phases(self.horizontal), self.source.channel_step
        taps = np.add.outer([len(along.used) * step, self.source.width] @ down.taps, [step, 1] @ along.taps)
        channels = np.arange(0, self.source.channels, len(down.used) * len(along.used)) * step
        return np.add.outer(channels, taps).reshape(self.groups, -1)

    def emit(self, call: Call) -> None:
        b, source, result, lanes, (rows, columns) = call.b, self.source, self.result, self.lanes, self.tile
        down, across = -(-result.height // rows), -(-result.width // columns)
        epilogue = Epilogue(self, call, lanes)
        for index in b.range(*self.share(call, result.images * down * across, self.splits_pixels)):
            image, y = index // (down * across), b.min(index // across % down * rows, result.height - rows)
            x = b.min(index % across * columns, result.width - columns)
            first = image * source.area + y * source.width + x
            with_zeros = self.meets_non_finite(b, self._stretches(b, call.source + first), self.width, self._length)
            for plane, totals in self.sums(call, first, self.width, with_zeros):
                corner = plane + image * result.area + y * result.width + x
                for row in range(rows):
                    for left in range(0, columns, lanes):
                        v, lane = divmod(row * source.width + left, lanes)
                        total = totals[v].shuffle(totals[min(v + 1, self.width - 1)], range(lane, lane + lanes))
                        epilogue.store(total, corner + (row * result.width + left), min(lanes, columns - left))

    @property
    def _length(self) -> int:
        """Of a tile, in the frame."""
        return (self.tile[0] - 1) * self.source.width + self.tile[1]

    def _stretches(self, b: Builder, corner: Ptr) -> Iterator[Ptr]:
        """Of that length. Together they cover what a tile reads in every plane."""
        reach = int((self.offsets()[0] % self.source.channel_step).max())
        for plane in b.range(0, self.source.channels):
            for start in b.range(0, reach + self._length, self._length):
                yield corner + plane * self.source.channel_step + b.min(start, reach)

    def _vectors(self, rows: int, columns: int) -> int:
        return -(-((rows - 1) * self.source.width + columns) // self.lanes)
