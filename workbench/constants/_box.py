"""A box is a block of a tensor: a range on each axis. Lazy constants are read box by box."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

Shape = tuple[int, ...]
Box = tuple[range, ...]


def whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def extents(box: Box) -> Shape:
    return tuple(map(len, box))


def size(box: Box) -> int:
    return math.prod(map(len, box))


def along(box: Box, axis: int, span: range) -> Box:
    return (*box[:axis], span, *box[axis + 1 :])


def halves(box: Box, axis: int) -> tuple[Box, Box]:
    middle = len(box[axis]) // 2
    return along(box, axis, box[axis][:middle]), along(box, axis, box[axis][middle:])


def hull(a: Box, b: Box) -> Box:
    return tuple(range(min(p.start, q.start), max(p.stop, q.stop)) for p, q in zip(a, b, strict=True))


def overlap(a: Box, b: Box) -> bool:
    return all(p.start < q.stop and q.start < p.stop for p, q in zip(a, b, strict=True))


def index(box: Box, within: Box | None = None) -> tuple[Any, ...]:
    """The NumPy index of `box`, in the whole array or in one that holds only `within`."""
    origin = [span.start for span in within] if within else [0] * len(box)
    return (*(slice(span.start - o, span.stop - o) for span, o in zip(box, origin, strict=True)), ...)


def flat_span(box: Box, shape: Shape) -> range:
    """From the box's first element to its last, in row-major positions."""
    first = last = 0
    for span, n in zip(box, shape, strict=True):
        first, last = first * n + span[0], last * n + span[-1]
    return range(first, last + 1)


def cover(span: range, shape: Shape) -> Box:
    """The smallest box that holds these row-major positions and has no gaps."""
    box: list[range] = []
    for axis, n in enumerate(shape):
        stride = math.prod(shape[axis + 1 :])
        box.append(range(span[0] // stride % n, span[-1] // stride % n + 1))
        if len(box[-1]) > 1:
            break
    return (*box, *whole(shape[len(box) :]))


def count_runs(box: Box, shape: Shape) -> int:
    """In how many pieces the box lies in a row-major file."""
    return size(box[: _run_axis(box, shape)])


def runs(box: Box, shape: Shape) -> tuple[np.ndarray, int]:
    """The position at which each piece starts, and the length that they all have."""
    axis = _run_axis(box, shape)
    starts = np.array([flat_span(box, shape).start])
    for outer in range(axis):
        starts = (starts[:, None] + np.arange(len(box[outer])) * math.prod(shape[outer + 1 :])).ravel()
    return starts, size(box[axis:])


def across_gaps(box: Box, shape: Shape, most: int) -> Box:
    """The box, grown to take in the gaps between its pieces that have at most this many elements."""
    while size(box) and count_runs(box, shape) > 1:
        axis = _run_axis(box, shape)
        if math.prod(shape[axis:]) - size(box[axis:]) > most:
            break
        box = along(box, axis, range(shape[axis]))
    return box


def _run_axis(box: Box, shape: Shape) -> int:
    return max((axis for axis, n in enumerate(shape) if len(box[axis]) != n), default=0)
