"""A run of kernels over one arena, as a table that the team walks in one native call."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench._errors import WorkbenchError
from workbench.backends._memory import round_up
from workbench.backends._partition import Part
from workbench.backends._stage import Buffer, Memory, Runner, Stage, Timing, Values
from workbench.backends.cpu._jit import Library, assembly
from workbench.backends.cpu._kernels.copy import Copy
from workbench.backends.cpu._lower import Lowering
from workbench.backends.cpu._objects import link
from workbench.backends.cpu._operation import Operation, Place
from workbench.backends.cpu._steps import array_order
from workbench.backends.cpu._support import shape_of
from workbench.backends.cpu._team import STEP, Team
from workbench.graph._dim_order import empty_in_order, in_order
from workbench.graph._nodes import name_of

# An operand is an offset from one of these addresses, or from a caller's array, which come after them.
_ARENA, _NULL = range(2)


class Program(Stage):
    engine = "native"
    library: Library

    def __init__(self, part: Part, lowering: Lowering, team: Team) -> None:
        super().__init__(part)
        self.team, self.layouts, self._images = team, lowering.layouts, lowering.images
        self.operations = operations = lowering.operations
        self.orders = {name_of(value): array_order(value) for value in (*part.inputs, *part.outputs)}
        self.shapes = {name_of(value): shape_of(value) for value in (*part.inputs, *part.outputs)}
        self.packings = list(dict.fromkeys(each for op in operations for each in (op.weights, op.bounds) if each))
        self.margin = round_up(4 * max(op.kernel.overreach for op in operations))

    @property
    def steps(self) -> list[str]:
        return [op.name for op in self.operations]

    @property
    def transposes(self) -> list[str]:
        return [op.name for op in self.operations if isinstance(op.kernel, Copy) and op.kernel.transposes]

    @property
    def buffers(self) -> list[Buffer]:
        buffers: dict[str, Buffer] = {}
        for step, op in ((at, each) for at, own in enumerate(self.operations) for each in (own, *own.others)):
            if not op.result.outside:  # the operands of a Concat write one buffer in turn
                buffers.setdefault(op.result.buffer, Buffer(op.result.buffer, op.kernel.result.nbytes, step, step))
            for name in (each.buffer for each in (op.source, op.residual, op.result) if each and not each.outside):
                buffers[name] = replace(buffers[name], last=step)
        return list(buffers.values())

    def listing(self, node: ir.Node) -> tuple[str, str]:
        """A node with no kernel of its own is part of the latest one that it reads."""
        steps, nodes = {op.name: at for at, op in enumerate(self.operations) if not isinstance(op.kernel, Copy)}, {node}
        for each in reversed(self.part.nodes):
            nodes.update(each.predecessors() if each in nodes and each.name not in steps else ())
        if not (found := [steps[name_of(each)] for each in nodes if each.name in steps]):
            return "no kernel: it only says how an array lies", ""
        op = self.operations[max(found)]
        within = f", as part of '{op.name}'" * (op.name != node.name)
        return f"the kernel '{op.kernel.label}'{within}", assembly(op.kernel.module(), self.team.target)

    def link(self) -> None:
        self.library = link([op.kernel for op in self.operations], self.team.target)

    def bind(self, memory: Memory) -> Runner:
        return _Bound(self, memory)

    def table(self, memory: Memory) -> np.ndarray:
        """A row of steps for each group of images. If they differ by thread, the other threads' lie after it."""
        threads = 1 + max(len(op.others) for op in self.operations)
        tables = np.array([self._table(memory, [op.for_thread(t) for op in self.operations]) for t in range(threads)])
        tables["apart"] = tables[0].nbytes * (threads > 1)
        return tables[0]

    def _table(self, memory: Memory, operations: Sequence[Operation]) -> np.ndarray:
        base_of = {name: 2 + index for index, name in enumerate(self.shapes)}

        def address(place: Place | None) -> tuple[int, int]:
            if place is None:
                return _NULL, 0
            if place.outside:
                return base_of[place.buffer], place.offset
            return _ARENA, memory.offsets[place.buffer] + place.offset

        def step(op: Operation) -> tuple[Any, ...]:
            source, result, residual = map(address, (op.source, op.result, op.residual))
            weights, bounds = ((_NULL, memory.constants[c].ctypes.data if c else 0) for c in (op.weights, op.bounds))
            return self.library.address(op.kernel.symbol), source, weights, result, residual, bounds, 0

        # If the groups do not divide the batch, the last one overlaps the one before it.
        batch, images = next(iter(self.shapes.values()))[0], self._images
        firsts = [min(first, batch - images) for first in range(0, batch, images)] if images else [0]
        steps = np.tile(np.array([step(op) for op in operations], STEP), (len(firsts), 1))

        # Groups differ only in the part of a caller's array that they work on.
        for index, op in enumerate(operations):
            for role, place in (("source", op.source), ("result", op.result)):
                if place.outside:
                    steps[role][:, index, 1] += np.array(firsts) * 4 * math.prod(self.shapes[place.buffer][1:])
        return steps


class _Bound:
    """A program with addresses. It keeps alive the memory that they point into."""

    def __init__(self, program: Program, memory: Memory) -> None:
        self._program, self._memory = program, memory
        self._steps = program.table(memory)
        self._bases = np.zeros(2 + len(program.shapes), np.int64)
        self._bases[_ARENA] = memory.arena.ctypes.data

    def __call__(self, values: Values, timings: list[Timing] | None) -> dict[str, Any]:
        if timings is None:
            return self._run(values, None)
        ticks = np.zeros(self._steps.size + 1, np.int64)
        start = time.perf_counter()
        results = self._run(values, ticks)
        elapsed = time.perf_counter() - start
        # The counter's rate is not known, so the call's time is shared out in proportion.
        spent = np.diff(ticks).reshape(self._steps.shape).sum(axis=0)
        layers: dict[int, tuple[Operation, list[float]]] = {}  # the bands of a layer call the very same kernel
        for op, seconds in zip(self._program.operations, elapsed * spent / max(spent.sum(), 1), strict=True):
            layers.setdefault(id(op.kernel), (op, []))[1].append(float(seconds))
        timings.extend(self._timing(*layer) for layer in layers.values())
        return results

    def _run(self, values: Mapping[str, Any], ticks: np.ndarray | None) -> dict[str, Any]:
        program, shapes = self._program, self._program.shapes
        inputs = [np.asarray(values[name]) for name in program.inputs]
        for name, array in zip(program.inputs, inputs, strict=True):
            # An earlier stage can contradict shape inference, and native code would not notice.
            if array.shape != shapes[name] or array.dtype != np.float32:
                raise WorkbenchError(f"'{name}' is {array.dtype}{array.shape}, not float32{shapes[name]}.")
        inputs = [in_order(array, program.orders[name]) for name, array in zip(program.inputs, inputs, strict=True)]
        outputs = {name: empty_in_order(shapes[name], program.orders[name], np.float32) for name in program.outputs}
        with program.team.lock:
            self._bases[2:] = [array.ctypes.data for array in (*inputs, *outputs.values())]
            program.team.run(self._steps, self._bases, ticks)
        return outputs

    def _timing(self, op: Operation, seconds: list[float]) -> Timing:
        source, result, calls = op.kernel.source, op.kernel.result, len(self._steps) * len(seconds)
        calls *= 1 + len(op.others)
        touched = 4 * (source.channels * source.pixels + result.channels * result.pixels * (1 + op.kernel.adds))
        work = 0
        if op.weights:
            raw = self._memory.constants[op.weights]
            work, touched = op.weights.multiply_adds(raw), touched + raw.nbytes
        return Timing(op.name, op.kernel.label, sum(seconds), calls * work, calls * touched)
