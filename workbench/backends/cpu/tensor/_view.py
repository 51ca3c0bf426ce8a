"""Where a tensor's elements lie. Reshaping, transposing, slicing and broadcasting change only this."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

Shape = tuple[int, ...]


class Mode(NamedTuple):
    size: int
    stride: int


@dataclass(frozen=True)
class View:
    """An index along an axis is a number with a digit for each of the axis's modes, and each digit has a stride.

    So the heads of an attention, [12][197][64] in memory, can be seen as 197 rows of (12, 64) without moving.
    """

    axes: tuple[tuple[Mode, ...], ...]
    offset: int = 0

    @classmethod
    def contiguous(cls, shape: Shape) -> View:
        return cls(tuple(_merged([Mode(size, math.prod(shape[axis + 1 :]))]) for axis, size in enumerate(shape)))

    @property
    def shape(self) -> Shape:
        return tuple(math.prod(mode.size for mode in axis) for axis in self.axes)

    @property
    def modes(self) -> list[Mode]:
        return list(itertools.chain(*self.axes))

    def varies_along(self, axis: int) -> bool:
        return any(mode.stride for mode in self.axes[axis])

    def is_dense_along(self, axis: int) -> bool:
        return all(mode.stride == 1 for mode in self.axes[axis])

    def covers(self, count: int) -> bool:
        """Whether it names each of so many elements once."""
        in_memory = _merged(sorted(self.modes, key=lambda mode: -mode.stride))
        return self.offset == 0 and in_memory == _merged([Mode(count, 1)])

    def transposed(self, perm: Iterable[int]) -> View:
        return View(tuple(self.axes[axis] for axis in perm), self.offset)

    def broadcast(self, shape: Shape) -> View:
        axes = ((),) * (len(shape) - len(self.axes)) + self.axes
        return View(tuple(own or _merged([Mode(n, 0)]) for own, n in zip(axes, shape, strict=True)), self.offset)

    def reshaped(self, shape: Sequence[int]) -> View | None:
        """None if an axis would end in the middle of a mode."""
        left, axes = list(_merged(self.modes)), []
        for wanted in reversed(shape):
            axis: list[Mode] = []
            while wanted > 1:
                size, stride = left.pop()
                if max(size, wanted) % (taken := min(size, wanted)):
                    return None
                left += [Mode(size // taken, stride * taken)] * (size > taken)
                axis.insert(0, Mode(taken, stride))
                wanted //= taken
            axes.append(tuple(axis))
        return View(tuple(reversed(axes)), self.offset)

    def sliced(self, axis: int, kept: range) -> View | None:
        if len(modes := self.axes[axis]) > 1 and kept != range(1):
            return None
        stride, axes = modes[0].stride if modes else 0, list(self.axes)
        axes[axis] = _merged([Mode(len(kept), kept.step * stride)])
        return View(tuple(axes), self.offset + kept.start * stride)

    def in_frame(self, lead: View, frame: Shape) -> View | None:
        """`lead` has the same shape, and covers `frame`. This pairs the same elements, in the frame's own order."""
        modes = lead.modes
        if (apart := self.reshaped([mode.size for mode in modes])) is None:
            return None
        return apart.transposed(sorted(range(len(modes)), key=lambda at: -modes[at].stride)).reshaped(frame)


def _merged(modes: Iterable[Mode]) -> tuple[Mode, ...]:
    merged: list[Mode] = []
    for size, stride in modes:
        if merged and merged[-1].stride == size * stride:
            size *= merged.pop().size
        if size > 1:
            merged.append(Mode(size, stride))
    return tuple(merged)
