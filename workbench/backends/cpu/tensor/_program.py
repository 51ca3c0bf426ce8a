"""Fused groups over one arena, as a table that the team walks in one native call."""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench._errors import WorkbenchError
from workbench.backends._memory import ALIGNMENT
from workbench.backends._packing import Packing, Plain, Slot
from workbench.backends._partition import Part
from workbench.backends._stage import Buffer, FusedKernel, Memory, Runner, Stage, Timing, Values
from workbench.backends.cpu._jit import Library, assembly
from workbench.backends.cpu._objects import link
from workbench.backends.cpu._team import STEP, Team
from workbench.backends.cpu.tensor._kernel import TensorKernel
from workbench.backends.cpu.tensor._lower import Lowering
from workbench.backends.cpu.tensor._product import Product
from workbench.backends.cpu.tensor._rows import Rows
from workbench.backends.cpu.tensor._tensors import Block, Place
from workbench.graph._dim_order import declared_order, empty_in_order, in_order
from workbench.graph._nodes import constant, is_op, name_of, required, static_shape


@dataclass(frozen=True)
class Call:
    name: str
    kernel: TensorKernel
    operands: list[Place]
    nodes: tuple[str, ...]


class TensorProgram(Stage):
    engine = "native"
    margin = ALIGNMENT
    library: Library

    def __init__(self, part: Part, team: Team) -> None:
        super().__init__(part)
        self.team, lowering = team, Lowering(team.target)
        for node in part.nodes:
            lowering.add(node)
        self.calls: list[Call] = []
        self.blocks: dict[Block, Buffer] = {}
        seen = Counter[str]()
        for step, group in enumerate(lowering.finish(part.outputs)):
            seen[group.name] += 1
            name = group.name + f" ({seen[group.name]})" * (seen[group.name] > 1)
            self.calls.append(Call(name, group.kernel(team.target, team.threads), [*group.operands], (*group.nodes,)))
            for at, block in enumerate(group.operands):
                if isinstance(block, Block) and not block.outside:
                    first = self.blocks.get(block) or Buffer(f"{name} [{at}]", block.nbytes, step, step)
                    self.blocks[block] = replace(first, last=step)
        self.gathers = {node: _indices_of(node, part) for node in part.nodes if is_op(node, "Gather", "GatherND")}
        self.packings = self._packings()
        self.kernels = [_described(call) for call in self.calls]

    @property
    def steps(self) -> list[str]:
        return [call.name for call in self.calls]

    @property
    def transposes(self) -> list[str]:
        return [call.name for call in self.calls if isinstance(call.kernel, Rows) and call.kernel.transposes]

    @property
    def buffers(self) -> list[Buffer]:
        return list(self.blocks.values())

    def listing(self, node: ir.Node) -> tuple[str, str]:
        if (call := next((call for call in self.calls if node.name in call.nodes), None)) is None:
            return "no kernel: it is a view", ""
        within = f", as part of '{call.name}'" * (call.name != node.name)
        return f"the kernel '{call.kernel.label}'{within}", assembly(call.kernel.module(), self.team.target)

    def link(self) -> None:
        self.library = link([call.kernel for call in self.calls], self.team.target)

    def bind(self, memory: Memory) -> Runner:
        return _Bound(self, memory)

    def _packings(self) -> list[Packing]:
        """Also of the weights that no kernel reads here, since code for another processor may want them."""
        used = dict.fromkeys(each for call in self.calls for each in call.operands if isinstance(each, Packing))
        held = {slot for packing in used for slot in packing.slots}
        given = {value: constant(value) for node in self.part.nodes for value in node.inputs if value}
        indices = set(self.gathers.values())
        wanted = [
            Slot.of(value) for value, recipe in given.items() if recipe and (value in indices or not recipe.readable)
        ]
        return list(dict.fromkeys([*used, *(Plain(slot) for slot in wanted if slot not in held)]))


class _Bound:
    """A program with addresses. It keeps alive the memory that they point into."""

    def __init__(self, program: TensorProgram, memory: Memory) -> None:
        self._program, self._memory = program, memory
        for node, indices in program.gathers.items():
            if constant(indices):
                _check_indices(node, Slot.of(indices).from_raw(memory.constants[Plain(Slot.of(indices))]))

        operands = [place for call in program.calls for place in call.operands]
        self._table = np.array([self._address(place) for place in operands], np.int64)
        self._outside = [
            (at, place.name) for at, place in enumerate(operands) if isinstance(place, Block) and place.outside
        ]
        self._steps, self._bases = np.zeros(len(program.calls), STEP), np.array([self._table.ctypes.data], np.int64)
        self._steps["kernel"] = [program.library.address(call.kernel.symbol) for call in program.calls]
        self._steps["source"][1:, 1] = 8 * np.cumsum([len(call.operands) for call in program.calls[:-1]])

    def __call__(self, values: Values, timings: list[Timing] | None) -> dict[str, Any]:
        program = self._program
        inputs = {name_of(value): _checked(value, values[name_of(value)]) for value in program.part.inputs}
        for node, value in program.gathers.items():
            if (indices := inputs.get(name_of(value))) is not None:
                _check_indices(node, indices)
        outputs = {name_of(value): _empty(value) for value in program.part.outputs}
        arrays, start = inputs | outputs, time.perf_counter()
        ticks = None if timings is None else np.zeros(len(self._steps) + 1, np.int64)
        with program.team.lock:
            for at, name in self._outside:
                self._table[at] = arrays[name].ctypes.data
            program.team.run(self._steps, self._bases, ticks)
        if timings is not None and ticks is not None:
            seconds = np.diff(ticks) * (time.perf_counter() - start) / max(ticks[-1] - ticks[0], 1)
            timings.extend(map(_timing, program.calls, seconds.tolist()))
        return outputs

    def _address(self, place: Place) -> int:
        if isinstance(place, Packing):
            return self._memory.constants[place].ctypes.data
        return (
            0
            if place.outside
            else self._memory.arena.ctypes.data + self._memory.offsets[self._program.blocks[place].name]
        )


def _described(call: Call) -> FusedKernel:
    kernel = call.kernel
    tile = (
        (kernel.tile[0], kernel.factors.panels.per_word, kernel.tile[1] * kernel.target.lanes)
        if isinstance(kernel, Product)
        else None
    )
    return FusedKernel(call.name, kernel.label, call.nodes, tile)


def _timing(call: Call, seconds: float) -> Timing:
    touched = sum(place.nbytes for place in call.operands)
    return Timing(call.name, call.kernel.label, seconds, call.kernel.multiply_adds, touched)


def _checked(value: ir.Value, given: Any) -> np.ndarray:
    """An earlier stage can contradict shape inference, and native code would not notice."""
    assert value.dtype is not None
    array, shape, dtype = np.asarray(given), static_shape(value), value.dtype.numpy()
    if array.shape != shape or array.dtype != dtype:
        raise WorkbenchError(f"'{value.name}' is {array.dtype}{array.shape}, not {dtype}{shape}.")
    return in_order(array, declared_order(value))


def _empty(value: ir.Value) -> np.ndarray:
    assert value.dtype is not None
    return empty_in_order(static_shape(value) or (), declared_order(value), value.dtype.numpy())


def _indices_of(node: ir.Node, part: Part) -> ir.Value:
    """As they enter the stage, which may reshape them."""
    value = required(node, 1)
    while (producer := value.producer()) and value not in part.inputs and not constant(value):
        value = required(producer, 0)
    return value


def _check_indices(node: ir.Node, indices: np.ndarray) -> None:
    shape, given = (static_shape(value) or () for value in node.inputs)
    sizes = np.array(shape[: given[-1]] if is_op(node, "GatherND") else [shape[node.attributes.get_int("axis", 0)]])
    rows = indices.reshape(-1, len(sizes))
    if (wrong := (rows < -sizes) | (rows >= sizes)).any():
        size = sizes[np.nonzero(wrong)[1][0]]
        raise WorkbenchError(f"The node '{node.name}' was given the index {rows[wrong][0]}, for an axis of {size}.")
