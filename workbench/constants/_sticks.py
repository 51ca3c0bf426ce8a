"""Stickification: the storage format of IBM's NNPA accelerator, as zDNN defines it, in lazy steps.

An element is a DLFloat16, a stick is 64 elements, and a page is 32 sticks. Every layout has four extents, D4 to D1.
D1 is cut into sticks and D2 into pages, with zeros for padding.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from workbench._arithmetic import ceil_div
from workbench._errors import WorkbenchError, check_choice
from workbench._forks import new_lock
from workbench.constants._box import Box, Shape, along, overlap, size
from workbench.constants._dlfloat16 import decode, encode
from workbench.constants._recipe import Recipe, literal
from workbench.constants._step import Needs
from workbench.constants._stream import chunks

STICK, PAGE = 64, 32  # elements in a stick, and sticks in a page
PAGE_BYTES = 2 * STICK * PAGE

# Which axis of the data gives each of the four extents. The others are 1.
LAYOUTS: dict[str, tuple[int | None, ...]] = {
    "1D": (None, None, None, 0),
    "2D": (None, None, 0, 1),
    "2DS": (0, None, None, 1),
    "3D": (None, 0, 1, 2),
    "3DS": (0, None, 1, 2),
    "4D": (0, 1, 2, 3),
    "NHWC": (0, 1, 2, 3),
    "NCHW": (0, 2, 3, 1),
    "HWCK": (0, 1, 2, 3),
}


@dataclass(frozen=True)
class Geometry:
    """Where a layout puts the elements of a tensor of this shape."""

    layout: str
    shape: Shape

    def __post_init__(self) -> None:
        check_choice("layout", self.layout, LAYOUTS)
        if len(self.shape) != len(self.axes):
            raise WorkbenchError(
                f"The layout {self.layout} takes data of rank {len(self.axes)}, not of shape {list(self.shape)}."
            )

    @property
    def axes(self) -> list[int]:
        return [axis for axis in LAYOUTS[self.layout] if axis is not None]

    @property
    def extents(self) -> Shape:
        return tuple(1 if axis is None else self.shape[axis] for axis in LAYOUTS[self.layout])

    @property
    def tiled(self) -> Shape:
        """The padded extents, with D2 as pages of sticks and D1 as sticks of elements."""
        d4, d3, d2, d1 = self.extents
        return d4, d3, ceil_div(d2, PAGE), PAGE, ceil_div(d1, STICK), STICK

    @property
    def order(self) -> Shape:
        """Those six axes as they lie in memory. A kernel has D1's sticks outermost, and features have D4."""
        return (4, 0, 1, 2, 3, 5) if self.layout == "HWCK" else (0, 4, 1, 2, 3, 5)

    @property
    def stored_shape(self) -> Shape:
        """Of its bytes. The last two axes are one page."""
        return (*(self.tiled[axis] for axis in self.order[:-1]), 2 * STICK)

    @property
    def nbytes(self) -> int:
        return math.prod(self.stored_shape)

    @property
    def padding(self) -> int:
        """The bytes that hold no element."""
        return self.nbytes - 2 * math.prod(self.shape)


class Clamps:
    """How many values a Stick step clamps. They are counted as it is read, so after a save the answer is free."""

    def __init__(self, step: Recipe) -> None:
        self._unread: Recipe | None = step if all(step.shape) else None
        self._missing = math.prod(step.shape)
        self._counts: dict[Box, int] = {}
        self._lock = new_lock()

    @property
    def known(self) -> bool:
        return self._unread is None

    def note(self, box: Box, count: int) -> None:
        with self._lock:
            if self.known or any(overlap(box, other) for other in self._counts):
                return
            self._counts[box] = count
            self._missing -= size(box)
            if not self._missing:
                self._unread = None  # and so a report no longer keeps the operand alive

    def count(self) -> int:
        if step := self._unread:
            self._missing, self._counts = math.prod(step.shape), {}
            collections.deque(chunks(step), maxlen=0)
        return sum(self._counts.values())


class Stick(Recipe):
    """From float32 to the bytes of DLFloat16, which doubles the last axis."""

    clamps: Clamps | None = None

    def needs(self, box: Box) -> Needs:
        return [(self.operands[0], along(box, 5, range(STICK)))]

    def compute(self, box: Box, arrays: Sequence[np.ndarray]) -> np.ndarray:
        codes, clamped = encode(arrays[0])
        if self.clamps:
            self.clamps.note(along(box, 5, range(2 * STICK)), clamped)
        return codes.view(np.uint8)[..., box[5].start : box[5].stop]


class Unstick(Recipe):
    def needs(self, box: Box) -> Needs:
        return [(self.operands[0], along(box, 5, range(2 * box[5].start, 2 * box[5].stop)))]

    def compute(self, box: Box, arrays: Sequence[np.ndarray]) -> np.ndarray:
        return decode(np.ascontiguousarray(arrays[0]).view(">u2"))


def stick(data: Recipe, layout: str) -> tuple[Recipe, Clamps]:
    """The bytes of `data` in this layout."""
    geometry = Geometry(layout, data.shape)
    (*_, d2, d1), zero = geometry.extents, literal(0, np.float32)
    padded = data.cast(ir.DataType.FLOAT).transpose(*geometry.axes).reshape(*geometry.extents)
    padded = padded.pad(2, 0, -d2 % PAGE, zero).pad(3, 0, -d1 % STICK, zero)
    step = Stick(ir.DataType.UINT8, geometry.stored_shape, [padded.reshape(*geometry.tiled).transpose(*geometry.order)])
    step.clamps = Clamps(step)
    return step, step.clamps


def unstick(pages: Recipe, geometry: Geometry) -> Recipe:
    """The float32 data in these bytes."""
    (d4, d3, d2, d1), (_, _, rows, _, sticks, _) = geometry.extents, geometry.tiled
    values = Unstick(ir.DataType.FLOAT, (*geometry.stored_shape[:-1], STICK), [pages.reshape(*geometry.stored_shape)])
    padded = values.transpose(*_inverse(geometry.order)).reshape(d4, d3, rows * PAGE, sticks * STICK)
    data = padded.slice(2, range(d2)).slice(3, range(d1))
    return data.reshape(*(geometry.shape[axis] for axis in geometry.axes)).transpose(*_inverse(geometry.axes))


def _inverse(perm: Sequence[int]) -> list[int]:
    return np.argsort(perm).tolist()
