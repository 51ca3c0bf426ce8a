"""What all kernels share: one calling convention, a tile, and an estimate of their time."""

from __future__ import annotations

import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

from workbench._arithmetic import power_of_two
from workbench.backends._packing import Packing
from workbench.backends._schedule import Schedule
from workbench.backends.cpu._layout import LINE, is_channels_first, pixels_of
from workbench.backends.cpu._objects import TargetBuilder, Unit
from workbench.backends.cpu._target import Target
from workbench.backends.cpu.kernels.call import Call, is_scattered, turns_tiles
from workbench.graph._permutations import CHANNELS_FIRST, CHANNELS_LAST
from workbench.graph._sizes import is_symbolic
from workbench.graph._window import Axis, Spread
from workbench.loops._ir import Code
from workbench.lower._formula import COLUMN, ROW
from workbench.lower._places import Slot
from workbench.lower._program import Contraction, Group, Pool, Weight, Window
from workbench.lower._view import View

_MOST_TAPS, _MOST_STRIDE, _MOST_SPAN = 11, 4, 256  # beyond these the unrolled code grows too long
_TOO_LARGE = f"the kernels take up to {_MOST_TAPS} taps over {_MOST_SPAN} pixels, and strides up to {_MOST_STRIDE}"
_SHARED_CYCLES, _SHARED_WORK = 3000, 2**15
TURNING = 9  # cycles to transpose a vector and store it


class Tile(NamedTuple):
    """The sums that are in registers together. Its lines are pixels if its vectors run along channels, and so on."""

    lines: int
    vectors: int


@dataclass(frozen=True)
class Kernel(Unit):
    """`kernel(operands, scratch, first, stop)` does a range of its tasks. It does not know the number of threads.

    The operands are addresses, and then the values of its group's symbols.

    All that the code depends on is in the fields, so equal kernels share code. Weights are only data. No result shares
    memory with an operand, so where a count is ragged the last vector or tile may overlap the one before it.
    """

    target: Target
    group: Group  # its views are of memory, and start at their operands' addresses
    wanted: Tile | None = None
    narrow: bool = False  # its vectors have one lane if they run along a symbolic size

    name: ClassVar[str]
    layout: ClassVar[str | None] = CHANNELS_LAST  # None if it follows its operands
    along: ClassVar[int] = COLUMN  # the axis of the frame that its vectors run along

    @classmethod
    def of(cls, target: Target, group: Group, wanted: Tile | None = None) -> Self:
        views = {at: View(view.axes) for at, (_, view) in enumerate(group.operands) if view.offset}
        return cls(target, cls.arranged(group.seeing(views) if views else group), wanted)

    @classmethod
    def arranged(cls, group: Group) -> Group:
        """In the frame that its loops go through."""
        return group

    @classmethod
    def refusal(cls, group: Group, target: Target) -> str | None:
        """Why it cannot do this work, however the operands lie."""
        return None

    @classmethod
    def misfits(cls, group: Group, padded: set[int], in_arena: set[int]) -> list[int]:
        """The operands that lie otherwise than it needs. Copies then bridge to buffers of its own layout."""
        return []

    @abstractmethod
    def emit(self, call: Call) -> None: ...

    @property
    @abstractmethod
    def tasks(self) -> int: ...

    @property
    @abstractmethod
    def cycles(self) -> float:
        """Roughly, with its operands in cache and lying as it likes them."""

    @property
    def worth_sharing(self) -> int:
        """0 if it is over before another thread has heard of it."""
        if self.group.symbols:
            return (self.multiply_adds() or 16 * math.prod(self.group.frame)) // _SHARED_WORK
        return int(self.cycles >= _SHARED_CYCLES)

    @property
    def needs(self) -> list[tuple[int, int]]:
        """Sizes, and the least that each may be: a piece that overlaps the one before it needs that much."""
        return []

    @property
    def forms(self) -> list[Self]:
        """Itself, and those with smaller pieces. A call takes the first whose `needs` it meets. The last has none."""
        return [self]

    def piece(self, size: int, most: int) -> int:
        """The lanes of a vector that runs along this size."""
        return min(size, most) if not is_symbolic(size) else 1 if self.narrow else most

    @property
    def label(self) -> str:
        return self.name + ", last" * (self.layout == CHANNELS_LAST)

    @property
    def lanes(self) -> int:
        return self.target.lanes

    @property
    def scratch(self) -> int:
        """Floats of the arena that each thread needs for itself."""
        return 0

    @property
    def overreach(self) -> int:
        """How many floats it may read before and after a buffer. The arena has margins for that."""
        return 0

    @property
    def weight(self) -> Weight:
        assert isinstance(self.group.anchor, Contraction)
        return self.group.anchor.weight

    @property
    def depth(self) -> int:
        """The terms of each sum."""
        return self.group.view(self.weight.numbers).shape[1]

    def packing(self, slot: Slot, zeros: float | None) -> Packing | None:
        """The form in which it takes a constant weight, if that is not as it comes."""
        return None

    def multiply_adds(self) -> int:
        return math.prod(self.group.frame) * self.depth if isinstance(self.group.anchor, Contraction) else 0

    def proposal(self) -> Tile:
        return Tile(1, 1)

    def largest_tile(self) -> Tile | None:
        """That its work can fill. None if the proposal is the only one."""
        return None

    @functools.cached_property
    def tile(self) -> Tile:
        return self.wanted or self.proposal()

    @property
    def schedule(self) -> Schedule:
        sides = self.tile.lines, self.tile.vectors * self.lanes
        tile = {CHANNELS_LAST: sides, CHANNELS_FIRST: (sides[1], sides[0])}.get(self.layout or "")
        return Schedule(self.name, self.layout, tile)

    def with_tile(self, pixels: int, channels: int) -> Self | str:
        """Or else why that cannot work."""
        if (pixels, channels) == self.schedule.tile:
            return self
        if (most := self.largest_tile()) is None:
            return f"the kernel '{self.label}' has no other tile"
        last = self.layout == CHANNELS_LAST
        (lines, length), words = (pixels, channels)[:: 1 if last else -1], ("pixels", "channels")[:: 1 if last else -1]
        vectors, rest = divmod(length, self.lanes)
        if rest:
            return f"its vectors hold {self.lanes} {words[1]}, and {length} is not a multiple of that"
        if lines > most.lines or vectors > most.vectors:
            return f"a tile can use at most {most.lines} {words[0]} by {most.vectors * self.lanes} {words[1]} here"
        if (needed := lines * vectors + min(lines, vectors) + 1) > self.target.registers:
            return f"its sums and operands would take {needed} registers, of {self.target.registers}"
        return replace(self, wanted=Tile(lines, vectors))

    @property
    def possible_tiles(self) -> list[tuple[int, int]]:
        """As pixels by channels."""
        most, registers = self.largest_tile() or Tile(0, 0), self.target.registers
        counts = itertools.product(*(range(1, min(side, registers) + 1) for side in most))
        sides = [(lines, vectors * self.lanes) for lines, vectors in counts]
        tiles = sides if self.layout == CHANNELS_LAST else [(pixels, channels) for channels, pixels in sides]
        return sorted(tile for tile in tiles if not isinstance(self.with_tile(*tile), str))

    @property
    def detours(self) -> float:
        """Further cycles, for operands of the formula that do not lie along its vectors."""
        group, turns = self.group, self.along == COLUMN and turns_tiles(self.group)
        scattered = sum(
            is_scattered(group.view(at), ROW if turns else self.along) for at in group.loaded + group.stored
        )
        return math.prod(group.frame) * (TURNING * turns / self.lanes + 1.5 * scattered)

    def loops(self) -> Code:
        call = Call(TargetBuilder(self.name, self.target), self.group)
        with call.b.written_for((self.group.name, None)):
            self.emit(call)
        return call.b.finish()


class Step(NamedTuple):
    kernel: Kernel
    schedule: Schedule
    groups: Sequence[Group]  # with views of memory. Threads share the tasks of one, or in bands each has its own


class Image(NamedTuple):
    """A source, with its steps in floats."""

    images: int
    height: int
    width: int
    channels: int
    image_step: int
    row_step: int
    pixel_step: int
    channel_step: int

    @classmethod
    def of(cls, view: View) -> Image:
        return cls(*view.shape, *map(view.step, range(4)))


class Windowed(Kernel):
    """A convolution or a pool."""

    @classmethod
    def refusal(cls, group: Group, target: Target) -> str | None:
        """Most unroll their windows."""
        axes = window_of(group)
        if any(axis.taps > _MOST_TAPS or axis.stride > _MOST_STRIDE or axis.span > _MOST_SPAN for axis in axes):
            return _TOO_LARGE
        if any(max(axis.before, axis.after) > axis.span for axis in axes):
            return "its padding is wider than its window"
        spreads = isinstance(axes[1], Spread) and cls.layout == CHANNELS_FIRST
        return "it has no transposed convolution" if spreads else None

    @functools.cached_property
    def source(self) -> Image:
        return Image.of(self.group.view(source_of(self.group)))

    @property
    def down(self) -> Axis:
        return window_of(self.group)[0]

    @property
    def across(self) -> Axis:
        return window_of(self.group)[1]

    @property
    def groups(self) -> int:
        return self.group.view(self.weight.numbers).shape[0]


class ChannelsFirst(Kernel):
    """Its vectors run along the pixels of all images, and may run on into a plane's padding."""

    layout, along = CHANNELS_FIRST, ROW

    @classmethod
    def arranged(cls, group: Group) -> Group:
        return in_one_batch(group)

    @classmethod
    def misfits(cls, group: Group, padded: set[int], in_arena: set[int]) -> list[int]:
        def fits(operand: int, roomy: set[int]) -> bool:
            view = group.view(operand)
            return is_channels_first(view) and (operand in roomy or pixels_of(view) % LINE == 0 or pixels_of(view) == 1)

        source, moving = source_of(group), [at for at in group.loaded if any(map(group.view(at).varies_along, (0, 1)))]
        return [
            *[source] * (not cls.can_read(group, source in in_arena)),
            *(operand for operand in moving if not fits(operand, in_arena)),
            *(operand for operand in group.stored if not fits(operand, padded)),
        ]

    @classmethod
    def can_read(cls, group: Group, in_arena: bool) -> bool:
        """Its source."""
        return in_arena and is_channels_first(group.view(source_of(group)))

    @property
    def pixels(self) -> int:
        return self.group.frame[ROW]

    @property
    def channels(self) -> int:
        return self.group.frame[COLUMN]

    @property
    def lanes(self) -> int:
        return min(self.target.lanes, power_of_two(self.pixels))

    @property
    def overreach(self) -> int:
        return self.lanes

    @property
    def splits_pixels(self) -> bool:
        """On a large map a thread keeps the same pixels, in its own cache, from layer to layer.
        On a small one the weights are the larger part, so it takes some of the channels."""
        return self.pixels >= 512


def in_one_batch(group: Group) -> Group:
    """With the rows of all batches end to end."""
    frame = 1, group.frame[0] * group.frame[1], group.frame[2]
    return group.reframed(frame, lambda view: view.reshaped(frame)) or group


def source_of(group: Group) -> int:
    assert isinstance(group.anchor, Contraction | Pool)
    return group.anchor.source


def window_of(group: Group) -> Window:
    assert group.window is not None
    return group.window
