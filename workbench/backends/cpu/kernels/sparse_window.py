"""Direct sparse convolution with any window (after Park et al., 2017). There is no im2col.

The source is first *padded*: each plane gets its zeros, and for a stride it is dealt out into phases. Each pixel is
copied at most once. A tap is then the same offset for every pixel, and so costs what a 1x1 weight does.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from workbench._arithmetic import ceil_div, even_piece, power_of_two
from workbench.backends.cpu._target import Target
from workbench.backends.cpu.kernels.call import Call
from workbench.backends.cpu.kernels.kernel import ChannelsFirst, Tile, Windowed, source_of, window_of
from workbench.backends.cpu.kernels.sparse import Sparse
from workbench.graph._window import Axis, Spread
from workbench.loops._builder import Builder
from workbench.loops._ir import Pointer
from workbench.lower._formula import ANCHOR, Term
from workbench.lower._places import Buffer
from workbench.lower._program import Access, Group, Pool, Store
from workbench.lower._view import Shape, View

_MOST_SHUFFLED = 4  # a longer stride is copied a number at a time
_MOST_TAPS, _MOST_PADDED = 256, 2**26  # in a row; floats of an image


@dataclass(frozen=True)
class Phases:
    """One axis of the padded copy. Phase p has the inputs p, p + stride and so on, after `lead` zeros."""

    axis: Axis

    @functools.cached_property
    def used(self) -> list[int]:
        return sorted({offset % self.axis.stride for offset in self.axis.offsets})

    @property
    def lead(self) -> int:
        return ceil_div(self.axis.before, self.axis.stride)

    @property
    def taps(self) -> np.ndarray:
        """For each, the number of its phase, and its offset in that."""
        steps, phases = np.divmod(self.axis.offsets, self.axis.stride)
        return np.array([np.searchsorted(self.used, phases), steps + self.lead])

    @property
    def reach(self) -> int:
        """How many places of a phase are read."""
        return self.axis.outputs + self.axis.offsets[-1] // self.axis.stride + self.lead

    def filled(self, phase: int) -> int:
        """How many of those are inputs."""
        return max(0, min(ceil_div(self.axis.extent - phase, self.axis.stride), self.reach - self.lead))

    @property
    def pitch(self) -> int:
        """Of rows, whose trailing zeros are the leading ones of the next."""
        outputs = self.axis.outputs
        return max(self.lead + self.filled(self.used[0]), self.reach - self.lead, outputs, self.reach - outputs + 1)


def _padded_shape(group: Group) -> Shape:
    (images, *_, channels), (down, along) = group.view(source_of(group)).shape, map(Phases, window_of(group))
    return images, down.reach + (along.reach > along.pitch), along.pitch, channels * len(down.used) * len(along.used)


def with_padded_source(group: Group) -> tuple[Group, Group]:
    """A group for `Pad`, and this one reading what that writes."""
    source, shape = source_of(group), _padded_shape(group)
    buffer = Buffer(f"{group.name}, padded", (access := group.operands[source]).dtype, shape)
    frame = shape[0], shape[1] * shape[2], shape[3]
    operands, anchor = (access, Access(access.dtype, View.contiguous(frame))), Pool(0, window_of(group), "pad")
    pad = Group(
        frame, anchor, (Term(ANCHOR, "float32"),), (Store(1, 0),), operands, (group.places[source], buffer), buffer.name
    )
    return pad, group.using(source, buffer, View.contiguous(shape))


class Pad(ChannelsFirst, Windowed):
    name = "pad"

    @property
    def overreach(self) -> int:
        return _MOST_SHUFFLED * self.target.lanes

    @property
    def tasks(self) -> int:
        return self.source.channels * len(Phases(self.down).used)

    @property
    def cycles(self) -> float:
        return math.prod(self.group.frame) / 4

    def emit(self, call: Call) -> None:
        b, source, down, along = call.b, self.source, Phases(self.down), Phases(self.across)
        phases = b.table(np.array([(phase, down.filled(phase)) for phase in down.used]), "phases")
        for task in b.range(call.first, call.stop, name="task"):
            planes = [call.address(1, (0, 0, task * len(along.used) + number)) for number in range(len(along.used))]
            for plane in planes:
                for start in b.range(0, self.pixels, self.lanes):
                    (plane + start).store(b.zeros(self.lanes))
            phase = phases + task % len(down.used) * 2
            for image in b.range(0, source.images, name="image"):
                for y in b.range(0, (phase + 1).integer(), name="y"):
                    row = call.address(0, (image, y * self.down.stride + phase.integer(), 0, task // len(down.used)))
                    place = image * (self.pixels // source.images) + (y + down.lead) * along.pitch + along.lead
                    for plane, own in zip(planes, along.used, strict=True):
                        self._deal(b, row + own, plane + place, along.filled(own))

    def _deal(self, b: Builder, row: Pointer, place: Pointer, count: int) -> None:
        stride = self.across.stride
        most = min(self.target.lanes, power_of_two(max(count, 1))) if stride <= _MOST_SHUFFLED else 1
        for x, lanes in b.pieces(count, most, "x"):
            (place + x).store(
                (row + x * stride).load(most * stride if most > 1 else 1).pick(range(0, lanes * stride, stride))
            )


class SparseWindow(Sparse, Windowed):
    """A tile is a run of the padded rows, and the sums that fall between them are dropped."""

    @classmethod
    def refusal(cls, group: Group, target: Target) -> str | None:
        across = window_of(group)[1]
        if isinstance(across, Spread):
            return "it has no transposed convolution"
        too_large = across.taps > _MOST_TAPS or math.prod(_padded_shape(group)[1:]) > _MOST_PADDED
        return f"the sparse kernel takes up to {_MOST_TAPS} taps in a row, and 256 MiB an image" if too_large else None

    @property
    def label(self) -> str:
        return "sparse, window"

    @property
    def lanes(self) -> int:
        return min(self.target.lanes, power_of_two(self.down.outputs * self.source.width))

    def proposal(self) -> Tile:
        return Tile(self.weight.block, self._vectors(*self._extent(self.widest)))

    def largest_tile(self) -> Tile:
        return Tile(self.weight.block, self._vectors(self.down.outputs, self.across.outputs))

    @functools.cached_property
    def extent(self) -> tuple[int, int]:
        """Rows and columns of the result in a tile. The last tile on each axis overlaps the one before it."""
        return self._extent(self.wanted.vectors if self.wanted else self.widest)

    @property
    def grid(self) -> tuple[int, int]:
        return ceil_div(self.down.outputs, self.extent[0]), ceil_div(self.across.outputs, self.extent[1])

    @property
    def tiles(self) -> int:
        return self.source.images * math.prod(self.grid)

    def offsets(self) -> np.ndarray:
        down, along, step = Phases(self.down), Phases(self.across), self.source.channel_step
        taps = np.add.outer([len(along.used) * step, self.source.width] @ down.taps, [step, 1] @ along.taps)
        channels = np.arange(0, self.source.channels, len(down.used) * len(along.used)) * step
        return np.add.outer(channels, taps).reshape(self.groups, -1)

    def emit(self, call: Call) -> None:
        b, lanes, (rows, columns), (down, across) = call.b, self.lanes, self.extent, self.grid
        height, width, vectors = self.down.outputs, self.across.outputs, self._vectors(rows, columns)
        for tile, own in self.turns(call):
            image, y = tile // (down * across), b.min(tile // across % down * rows, height - rows)
            x = b.min(tile % across * columns, width - columns)
            first = call.address(source_of(self.group), (image, y, x, 0))
            with_zeros = self.meets_non_finite(b, self._stretches(b, first), vectors, self._length)
            for channel, sums in self.sums(call, first, vectors, own, with_zeros):
                for row in range(rows):
                    starts = [(*divmod(row * self.source.width + at, lanes), at) for at in range(0, columns, lanes)]
                    kept = [
                        [
                            line[v].shuffle(line[min(v + 1, vectors - 1)], range(lane, lane + min(lanes, columns - at)))
                            for v, lane, at in starts
                        ]
                        for line in sums
                    ]
                    call.finish_columns(kept, (image * height + y + row) * width + x, channel)

    @property
    def _length(self) -> int:
        """Of a tile, in the padded copy."""
        return (self.extent[0] - 1) * self.source.width + self.extent[1]

    def _stretches(self, b: Builder, corner: Pointer) -> Iterator[Pointer]:
        """Of that length. Together they cover what a tile reads in every plane."""
        reach = int(Phases(self.down).taps[1].max() * self.source.width + Phases(self.across).taps[1].max())
        for plane in b.range(0, self.source.channels, name="plane"):
            for start in b.range(0, reach + self._length, self._length):
                yield corner + plane * self.source.channel_step + b.min(start, reach)

    def _extent(self, most: int) -> tuple[int, int]:
        height, width = self.down.outputs, self.across.outputs
        columns = even_piece(width, most * self.lanes)
        several = range(1, min(height, most * self.lanes) + 1) if columns == width else [1]
        fitting = [rows for rows in several if self._vectors(rows, columns) <= most]
        return min(fitting, key=lambda rows: ceil_div(height, rows) * (self._vectors(rows, columns) + 1)), columns

    def _vectors(self, rows: int, columns: int) -> int:
        return ceil_div((rows - 1) * self.source.width + columns, self.lanes)
