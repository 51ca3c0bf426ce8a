"""A Program's steps over one arena, as a table that the team walks in one native call."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.backends._backend import Plan
from workbench.backends._lowered import LoweredStage
from workbench.backends._memory import aligned
from workbench.backends._packing import InFloat32, Packing, as_elements, as_type
from workbench.backends._partition import Part
from workbench.backends._schedule import Schedule
from workbench.backends._stage import SIZES, FusedKernel, Lifetime, LinkedCode, Memory, Runner, Timing, Values
from workbench.backends.cpu._jit import Library, assembly
from workbench.backends.cpu._layout import bytes_of
from workbench.backends.cpu._listing import linked_code
from workbench.backends.cpu._objects import link
from workbench.backends.cpu._steps import Steps
from workbench.backends.cpu._table import Base, Block, Routine, Table, Word
from workbench.backends.cpu._team import Team
from workbench.backends.cpu.kernels.kernel import Kernel, Step
from workbench.backends.cpu.kernels.product import Product
from workbench.backends.cpu.kernels.rows import Rows
from workbench.backends.cpu.kernels.sparse_bytes import SparseWords
from workbench.backends.cpu.kernels.sparse_weight import SparseWeight
from workbench.graph._sizes import enough_for
from workbench.graph._sizing import Symbols, at_sizes
from workbench.loops._text import as_text
from workbench.lower._batches import batch_of
from workbench.lower._places import Buffer, Lookup, Slot, element_bytes
from workbench.lower._program import Contraction, Group, Program


class CpuStage(LoweredStage):
    engine, times_kernels = "native", True
    library: Library

    def __init__(self, part: Part, program: Program, plan: Plan, steps: Steps, team: Team) -> None:
        self.team, self.all, self.images, self._channels_first = team, steps.all, steps.images, steps.channels_first
        self.first_steps = {step.groups[0].name: step for step in reversed(steps.all)}
        self.constants = {name: dict(_packings(step, plan)) for name, step in reversed(self.first_steps.items())}
        super().__init__(part, program, (each for own in self.constants.values() for each in own.values()))
        self.layouts, self.refused, self._choices = steps.layouts, steps.refused, steps.choices
        self.kernels = [_described(self.first_steps[name]) for name in dict.fromkeys(self.steps)]
        self.margin = aligned(4 * max((step.kernel.overreach for step in steps.all), default=0))

    @property
    def steps(self) -> list[str]:
        return [step.groups[0].name for step in self.all]

    @property
    def transposes(self) -> list[str]:
        return [
            step.groups[0].name
            for step in self.all
            if isinstance(step.kernel, Rows) and step.kernel.group.only_transposes
        ]

    @property
    def buffers(self) -> list[Lifetime]:
        found: dict[str, Lifetime] = {}
        for at, step in enumerate(self.all):
            places = [x for group in step.groups for x in group.places if isinstance(x, Buffer) and not x.outside]
            sizes = {buffer.name: bytes_of(buffer, self._channels_first) for buffer in places}
            sizes[_scratch(step)] = self.team.threads * enough_for(aligned(4 * x.scratch) for x in step.kernel.forms)
            for name, size in sizes.items():
                found[name] = replace(found.get(name, Lifetime(name, size, at, at)), last=at)
        return [each for each in found.values() if each.size]

    def code_of(self, kernel: str, level: str) -> str:
        own = self.first_steps[kernel].kernel
        if level == "loops":
            return as_text(own.loops())
        if level == "llvm":
            return own.llvm()
        return assembly(own.llvm(), own.target) if level == "assembly" else ""

    def linked_code(self, kernel: str) -> LinkedCode:
        return linked_code(self.first_steps[kernel].kernel)

    def choices(self, kernel: str) -> list[tuple[str, Schedule]]:
        return self._choices(kernel)

    @property
    def units(self) -> list[Kernel]:
        return [form for step in self.first_steps.values() for form in step.kernel.forms]

    def link(self) -> None:
        self.library = link(self.units, self.team.target)

    def bind(self, memory: Memory) -> Runner:
        return _Bound(self, memory)

    def table(self, offsets: Mapping[str, int], known: Callable[[Base], int | None]) -> Table:
        """`offsets` are those of its buffers in the arena."""
        return Table(
            self.all,
            lambda step: [list(self._operands(group, offsets)) for group in step.groups],
            lambda step: offsets.get(_scratch(step), 0),
            (batch, self.images) if (batch := batch_of(self.program)) != self.images else (1, 1),
            self.team.threads,
            known,
        )

    def _operands(self, group: Group, offsets: Mapping[str, int]) -> Iterator[Word]:
        for operand, (place, (dtype, view)) in enumerate(zip(group.places, group.operands, strict=True)):
            offset = view.offset * element_bytes(dtype)
            if isinstance(place, Lookup):
                yield Word(place, offset)
            elif isinstance(place, Slot):
                yield Word(self.constants[group.name][operand], offset)
            elif place.outside:
                yield Word(place.name, offset, place.nbytes // self.images if place.is_cut else 0)
            else:
                yield Word(Block.ARENA, offsets[place.name] + offset)


class _Bound:
    """A stage with addresses. It keeps alive the memory that they point into."""

    def __init__(self, stage: CpuStage, memory: Memory) -> None:
        self._stage, self._memory, self._indices = stage, memory, stage.checked_constants(memory.constants)
        self._lookups: dict[Lookup, np.ndarray] = {}
        self._table = table = stage.table(memory.offsets, self._address)
        self._registers = table.job.registers.data
        if Block.TABLE in table.bases:
            self._registers[table.bases[Block.TABLE]] = table.job.table.ctypes.data
        given: list[Base] = [Block.ARENA, *stage.array_names, *(append.past for append in stage.program.appends)]
        self._given = [(at, table.bases[base]) for at, base in enumerate(given) if base in table.bases]

    def __call__(self, values: Values, timings: list[Timing] | None) -> dict[str, Any]:
        stage, sizes = self._stage, values[SIZES]
        shapes = stage.shapes_at(sizes.symbols)
        for check, indices in self._indices:
            check(indices, sizes.symbols)
        is_kept, arrays = bool(sizes.rooms), stage.arrays(values, shapes, sizes.symbols)
        sizes = stage.with_rooms(values, shapes, sizes)
        addresses = [array.ctypes.data for array in arrays.values()]
        addresses += [sizes.rooms[append.past].address for append in stage.program.appends]
        with stage.team.lock:
            arena, start = self._memory.arena.address(sizes.symbols), time.perf_counter()
            self._set_registers(sizes.symbols, [arena, *addresses])
            stage.team.run(self._table.job)
            if timings is not None:
                timings += self._timings(time.perf_counter() - start, sizes.symbols)
        return stage.results(arrays, shapes, sizes, is_kept)

    def _address(self, base: Base) -> int | None:
        """If it is the same for every call."""
        if isinstance(base, Lookup):
            return self._lookups.setdefault(base, np.frombuffer(base.raw, np.uint8)).ctypes.data
        if isinstance(base, Packing):
            return self._memory.constants[base].ctypes.data
        return self._stage.library.address(base.symbol) if isinstance(base, Routine) else None

    def _set_registers(self, symbols: Symbols, addresses: list[int]) -> None:
        registers = self._registers
        for name, register in self._table.symbols.items():
            registers[register] = symbols[name]
        for at, register in self._given:
            registers[register] = addresses[at]

    def _timings(self, seconds: float, symbols: Symbols) -> list[Timing]:
        """The counter's rate is not known, so the call's time is shared out in proportion."""
        stage, found, spent = self._stage, dict[str, Timing](), self._table.job.ticks
        for step, share in zip(stage.all, (spent / max(spent.sum(), 1)).tolist(), strict=True):
            name, calls = step.groups[0].name, self._table.job.turns * len(step.groups)
            counts = _work(step, {x: self._memory.constants[x] for x in stage.constants[name].values()})
            work, touched = (calls * at_sizes(count, symbols) for count in counts)
            was = found.get(name, Timing(name, step.kernel.label, 0))
            work, touched = was.multiply_adds + work, was.bytes_touched + touched
            found[name] = Timing(
                name, was.kernel, was.seconds + seconds * share, work, touched, step.groups[0].multiplies_integers
            )
        return list(found.values())


def _packings(step: Step, plan: Plan) -> Iterator[tuple[int, Packing]]:
    group, kernel = step.groups[0], step.kernel
    weight = group.anchor.weight if isinstance(group.anchor, Contraction) and group.anchor.weight.constant else None
    zeros = plan[group.name].zeros if group.name in plan else None

    def packing(operand: int, slot: Slot) -> Packing:
        if weight and operand == weight.scale and weight.constant_scale and isinstance(kernel, Product):
            return kernel.scale_packing(slot)
        return (weight and operand == weight.numbers and kernel.packing(slot, zeros)) or as_elements(slot)

    for operand, place in enumerate(group.places):
        if isinstance(place, Slot):
            yield operand, as_type(place, group.operands[operand].dtype, functools.partial(packing, operand))


def _scratch(step: Step) -> str:
    return f"{step.groups[0].name}, scratch"


def _work(step: Step, constants: Mapping[Packing, np.ndarray]) -> tuple[int, int]:
    """The multiply-adds that are really done, and the bytes that are touched."""
    group = step.groups[0]
    views = [access for access, place in zip(group.operands, group.places, strict=True) if not isinstance(place, Slot)]
    touched = sum(view.distinct * element_bytes(dtype) for dtype, view in views)
    touched += sum(raw.nbytes for raw in constants.values())
    for packing, raw in constants.items():
        if isinstance(own := packing.inner if isinstance(packing, InFloat32) else packing, SparseWeight | SparseWords):
            return own.count(raw) * group.frame[0] * group.frame[1], touched
    return step.kernel.multiply_adds(), touched


def _described(step: Step) -> FusedKernel:
    kernel, group, tile = step.kernel, step.groups[0], step.schedule.tile
    sides = (tile[0], kernel.panels.per_word, tile[1]) if tile and isinstance(kernel, Product) else None
    return FusedKernel(group.name, kernel.label, group.nodes, sides, step.schedule)
