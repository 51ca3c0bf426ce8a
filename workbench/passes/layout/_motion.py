"""What it takes for a node to follow when its axes are put in another order.

An operator is a nest of loops, and each axis of an operand or a result belongs to one loop. Several may share one, as
when a Reshape splits an axis. A *frame* is an order of the loops, and so orders the axes of all those values.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from workbench.graph._nodes import required
from workbench.graph._permutations import Perm, permute
from workbench.passes._editor import Editor
from workbench.passes._permuting import (
    permute_input,
    permute_result,
    unsqueezed,
)

Loops = tuple[int, ...]  # for each axis of a value, its loop
Adjust = Callable[[Perm, Editor], object]


class Barrier(Exception):
    """Why no Transpose moves through a node."""


@dataclass(frozen=True)
class Motion:
    inputs: Mapping[int, Loops]  # by position. The others, such as a Clip's bounds, stay as they are
    results: Sequence[Loops]
    adjust: Adjust = lambda *_: None  # mends the node's attributes and its other inputs for a frame
    allows: Callable[[Perm], bool] = lambda _: True
    limit: str = ""  # what `allows` asks for, in words
    broadcasts: bool = False

    @property
    def loops(self) -> int:
        return 1 + max((loop for loops in (*self.inputs.values(), *self.results) for loop in loops), default=-1)


def order_in(frame: Perm, loops: Loops) -> Perm:
    """The order that a frame gives to a value's axes."""
    return tuple(sorted(range(len(loops)), key=lambda axis: frame.index(loops[axis])))


def frame_for(order: Perm, loops: Loops, frame: Perm) -> Perm:
    """The frame nearest to `frame` that gives a value this order, as far as any does."""
    wanted = iter(dict.fromkeys(permute(loops, order)))
    return tuple(next(wanted) if loop in loops else loop for loop in frame)


def move(node: ir.Node, motion: Motion, frame: Perm, editor: Editor) -> None:
    """Make the node work in `frame`, between Transposes that keep the graph's meaning."""
    for position, loops in motion.inputs.items():
        permute_input(node, position, order_in(frame, loops), editor)
        if motion.broadcasts:  # it aligns the last axes, so gaps after the first need axes of size 1
            reach = frame[min(map(frame.index, loops)) :]
            if gaps := [axis for axis, loop in enumerate(reach) if loop not in loops]:
                editor.set_input(node, position, unsqueezed(node, required(node, position), gaps, editor))
    for value, loops in zip(node.outputs, motion.results, strict=False):
        if value.name:
            permute_result(value, order_in(frame, loops), editor)
    motion.adjust(frame, editor)
