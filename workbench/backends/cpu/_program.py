"""A run of kernels over one arena, as a table that the team walks in one native call."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from workbench._errors import WorkbenchError
from workbench._progress import progress
from workbench.backends._partition import Part
from workbench.backends.cpu._jit import Library
from workbench.backends.cpu._kernels.kernel import compiled
from workbench.backends.cpu._kernels.simple import Copy
from workbench.backends.cpu._lower import Operation
from workbench.backends.cpu._support import shape_of
from workbench.backends.cpu._team import STEP, Team
from workbench.graph._nodes import name_of
from workbench.runtime._arena import ALIGNMENT, Lifetime, allocate, place, round_up
from workbench.runtime._function import Stage, Timing

# An operand is an offset from one of these addresses, or from a caller's array, which come after them.
_ARENA, _CONSTANTS = range(2)


class Program(Stage):
    engine = "native"

    def __init__(self, part: Part, operations: Sequence[Operation], images: int | None, team: Team) -> None:
        self.name = part.name
        self.inputs = [name_of(value) for value in part.inputs]
        self._shapes = {name_of(value): shape_of(value) for value in (*part.inputs, *part.outputs)}
        self._outputs = [name_of(value) for value in part.outputs]
        self._operations, self._team = operations, team

        kernels = progress("Compiling kernels", dict.fromkeys(op.kernel for op in operations))
        self._library = Library([compiled(kernel) for kernel in kernels], team.target)

        offsets, size = _plan_memory(operations)
        self._arena = allocate(size)
        self._bases = np.zeros(2 + len(self._shapes), np.int64)
        self._bases[_ARENA] = self._arena.ctypes.data

        # If the groups do not divide the batch, the last one overlaps the one before it.
        batch = next(iter(self._shapes.values()))[0]
        firsts = [min(first, batch - images) for first in range(0, batch, images)] if images else [0]
        self._steps = np.tile(np.array([self._step(op, offsets) for op in operations], STEP), (len(firsts), 1))

        # Groups differ only in the part of a caller's array that they copy.
        base_of = {name: 2 + index for index, name in enumerate(self._shapes)}
        for index, op in enumerate(operations):
            if isinstance(op.kernel, Copy):
                image_bytes = 4 * op.kernel.source.channels * op.kernel.source.area
                outside = self._steps["source" if op.kernel.inward else "result"]
                outside[:, index] = [(base_of[op.result], first * image_bytes) for first in firsts]

    def _step(self, op: Operation, offsets: Mapping[str, int]) -> tuple[Any, ...]:
        source, result, residual = (
            (_ARENA, offsets.get(name or "", 0)) for name in (op.source, op.result, op.residual)
        )
        return self._library.address(op.kernel.symbol), source, (_CONSTANTS, 0), result, residual

    def collect(self) -> None:
        packed, work = zip(*(op.collect() for op in self._operations), strict=True)
        ends = np.cumsum([round_up(array.nbytes, ALIGNMENT) for array in packed])
        starts = [0, *ends[:-1]]
        block = allocate(int(ends[-1]))
        for start, array in zip(starts, packed, strict=True):
            block[start : start + array.nbytes] = array.view(np.uint8)
        with self._team.lock:
            self._constants, self._work, self._constant_bytes = block, work, [array.nbytes for array in packed]
            self._bases[_CONSTANTS] = block.ctypes.data
            self._steps["constants"][..., 1] = starts

    def run(self, values: Mapping[str, Any], ticks: np.ndarray | None = None) -> dict[str, Any]:
        inputs = [np.require(values[name], requirements=["C", "A"]) for name in self.inputs]
        for name, array in zip(self.inputs, inputs, strict=True):
            # An earlier stage can contradict shape inference, and native code would not notice.
            if array.shape != self._shapes[name] or array.dtype != np.float32:
                raise WorkbenchError(f"'{name}' is {array.dtype}{array.shape}, not float32{self._shapes[name]}.")
        outputs = {name: np.empty(self._shapes[name], np.float32) for name in self._outputs}
        with self._team.lock:
            self._bases[2:] = [array.ctypes.data for array in (*inputs, *outputs.values())]
            self._team.run(self._steps, self._bases, ticks)
        return outputs

    def profile(self, values: Mapping[str, Any]) -> tuple[dict[str, Any], list[Timing]]:
        ticks = np.zeros(self._steps.size + 1, np.int64)
        start = time.perf_counter()
        results = self.run(values, ticks)
        elapsed = time.perf_counter() - start
        # The counter's rate is not known, so the call's time is shared out in proportion.
        spent = np.diff(ticks).reshape(self._steps.shape).sum(axis=0)
        seconds, groups = elapsed * spent / max(spent.sum(), 1), len(self._steps)
        return results, [
            Timing(op.name, op.kernel.label, float(took), groups * work, groups * (constants + _activation_bytes(op)))
            for op, took, work, constants in zip(
                self._operations, seconds, self._work, self._constant_bytes, strict=True
            )
        ]


def _plan_memory(operations: Sequence[Operation]) -> tuple[dict[str, int], int]:
    """Each buffer's offset, and the size of the arena."""
    lifetimes: dict[str, Lifetime] = {}
    for step, op in enumerate(operations):
        lifetimes.setdefault(op.result, Lifetime(op.kernel.result.nbytes, step, step))
        for name in filter(None, (op.source, op.residual)):
            lifetimes[name] = Lifetime(lifetimes[name].size, lifetimes[name].first, step)
    offsets, size = place(list(lifetimes.values()))
    margin = round_up(4 * max(op.kernel.overreach for op in operations), ALIGNMENT)
    return {name: margin + offset for name, offset in zip(lifetimes, offsets, strict=True)}, size + 2 * margin


def _activation_bytes(op: Operation) -> int:
    source, result = op.kernel.source, op.kernel.result
    return 4 * (source.channels * source.pixels + result.channels * result.pixels * (1 + op.kernel.adds))
