"""A Program's steps over one arena, as a table that the team walks in one native call."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.backends._backend import Plan
from workbench.backends._lowered import LoweredStage
from workbench.backends._memory import aligned
from workbench.backends._packing import Packing, as_elements
from workbench.backends._partition import Part
from workbench.backends._stage import FusedKernel, Lifetime, Memory, Runner, Timing, Values
from workbench.backends.cpu._jit import Library, assembly
from workbench.backends.cpu._layout import bytes_of
from workbench.backends.cpu._objects import link
from workbench.backends.cpu._steps import Step, Steps
from workbench.backends.cpu._team import CALL, Team
from workbench.backends.cpu.kernels.product import Product
from workbench.backends.cpu.kernels.rows import Rows
from workbench.backends.cpu.kernels.sparse_bytes import SparseWords
from workbench.backends.cpu.kernels.sparse_weight import SparseWeight
from workbench.loops._text import as_text
from workbench.lower._batches import batch_of
from workbench.lower._places import Buffer, Lookup, Slot, element_bytes
from workbench.lower._program import Contraction, Group, Program

_WORTH_SHARING = 3000  # cycles. A shorter step is over before another thread has heard of it


class CpuStage(LoweredStage):
    engine = "native"
    library: Library

    def __init__(self, part: Part, program: Program, plan: Plan, steps: Steps, team: Team) -> None:
        self.team, self.all, self.images, self._channels_first = team, steps.all, steps.images, steps.channels_first
        self.first_steps = {step.groups[0].name: step for step in reversed(steps.all)}
        self.constants = {name: dict(_packings(step, plan)) for name, step in reversed(self.first_steps.items())}
        super().__init__(part, program, (each for own in self.constants.values() for each in own.values()))
        self.layouts, self.refused = steps.layouts, steps.refused
        self.kernels = [_described(self.first_steps[name]) for name in dict.fromkeys(self.steps)]
        self.margin = aligned(4 * max((step.kernel.overreach for step in steps.all), default=0))

    @property
    def steps(self) -> list[str]:
        return [step.groups[0].name for step in self.all]

    @property
    def transposes(self) -> list[str]:
        return [step.groups[0].name for step in self.all if isinstance(step.kernel, Rows) and step.kernel.transposes]

    @property
    def buffers(self) -> list[Lifetime]:
        found: dict[str, Lifetime] = {}
        for at, step in enumerate(self.all):
            places = [x for group in step.groups for x in group.places if isinstance(x, Buffer) and not x.outside]
            sizes = {buffer.name: bytes_of(buffer, self._channels_first) for buffer in places}
            sizes[_scratch(step)] = self.team.threads * aligned(4 * step.kernel.scratch)
            for name, size in sizes.items():
                found[name] = replace(found.get(name, Lifetime(name, size, at, at)), last=at)
        return [each for each in found.values() if each.size]

    def code_of(self, kernel: str, level: str) -> str:
        own = self.first_steps[kernel].kernel
        if level == "loops":
            return as_text(own.loops())
        return own.llvm() if level == "llvm" else assembly(own.llvm(), own.target)

    def link(self) -> None:
        self.library = link([step.kernel for step in self.first_steps.values()], self.team.target)

    def bind(self, memory: Memory) -> Runner:
        self.check_constants(memory)
        return _Bound(self, memory)


class _Bound:
    """A stage with addresses. It keeps alive the memory that they point into."""

    def __init__(self, stage: CpuStage, memory: Memory) -> None:
        self._stage, self._memory, threads = stage, memory, stage.team.threads
        self._lookups: dict[Lookup, np.ndarray] = {}
        arrays, operands = [*stage.inputs, *stage.outputs], list[tuple[int, int, int]]()
        calls = np.zeros((len(stage.all), threads), CALL)
        for at, step in enumerate(stage.all):
            kernel = step.kernel
            sharing = 1 if step.schedule.band or kernel.cycles < _WORTH_SHARING else min(threads, max(kernel.tasks, 1))
            for thread, (group, share) in enumerate(itertools.product(step.groups, range(sharing))):
                scratch = self._in_arena(_scratch(step)) + thread * aligned(4 * kernel.scratch) if kernel.scratch else 0
                tasks = share * kernel.tasks // sharing, (share + 1) * kernel.tasks // sharing
                calls[at, thread] = stage.library.address(kernel.symbol), 8 * len(operands), scratch, *tasks
                operands += self._operands(group, arrays)

        # Turns differ only in their part of the caller's arrays. If they do not divide the batch, the last overlaps.
        batch, (addresses, array, each_image) = batch_of(stage.program), np.array(operands, np.int64).reshape(-1, 3).T
        firsts = np.minimum(np.arange(0, batch, stage.images), batch - stage.images)
        self._table = addresses + firsts[:, None] * each_image
        arrays_at = enumerate(zip(np.tile(array, len(firsts)).tolist(), self._table.ravel().tolist(), strict=True))
        self._outside = [(at, index, offset) for at, (index, offset) in arrays_at if index >= 0]
        self._calls = np.tile(calls, (len(firsts), 1))
        turns = np.arange(len(firsts)).repeat(len(calls))[:, None]
        self._calls["operands"] += self._table.ctypes.data + 8 * len(operands) * turns
        self._ticks = np.zeros(len(self._calls) + 1, np.int64)
        self._words, self._run = self._table.ravel().data, stage.team.runner(self._calls, self._ticks)

    def __call__(self, values: Values, timings: list[Timing] | None) -> dict[str, Any]:
        stage = self._stage
        inputs, outputs = stage.checked_inputs(values), stage.empty_outputs()
        bases = [array.ctypes.data for array in (*inputs.values(), *outputs.values())]
        with stage.team.lock:
            for at, index, offset in self._outside:
                self._words[at] = bases[index] + offset
            start = time.perf_counter()
            self._run()
            if timings is not None:
                timings += self._timings(time.perf_counter() - start)
        return outputs

    def _in_arena(self, name: str) -> int:
        return self._memory.arena.ctypes.data + self._memory.offsets[name]

    def _operands(self, group: Group, arrays: list[str]) -> Iterator[tuple[int, int, int]]:
        """Each one's address; or its offset in a caller's array, which array, and the bytes from image to image."""
        stage = self._stage
        for operand, (place, (dtype, view)) in enumerate(zip(group.places, group.operands, strict=True)):
            offset = view.offset * element_bytes(dtype)
            if isinstance(place, Lookup):
                yield self._lookups.setdefault(place, np.frombuffer(place.raw, np.uint8)).ctypes.data + offset, -1, 0
            elif isinstance(place, Slot):
                yield self._memory.constants[stage.constants[group.name][operand]].ctypes.data + offset, -1, 0
            elif place.outside:
                yield offset, arrays.index(place.name), place.nbytes // stage.images * place.is_cut
            else:
                yield self._in_arena(place.name) + offset, -1, 0

    def _timings(self, seconds: float) -> list[Timing]:
        """The counter's rate is not known, so the call's time is shared out in proportion."""
        stage, found = self._stage, dict[str, Timing]()
        spent = np.diff(self._ticks).reshape(len(self._table), -1).sum(axis=0)
        for step, share in zip(stage.all, (spent / max(spent.sum(), 1)).tolist(), strict=True):
            name, calls = step.groups[0].name, len(self._table) * len(step.groups)
            work, touched = _work(step, {x: self._memory.constants[x] for x in stage.constants[name].values()})
            was = found.get(name, Timing(name, step.kernel.label, 0))
            work, touched = was.multiply_adds + calls * work, was.bytes_touched + calls * touched
            found[name] = Timing(
                name, was.kernel, was.seconds + seconds * share, work, touched, step.groups[0].multiplies_integers
            )
        return list(found.values())


def _packings(step: Step, plan: Plan) -> Iterator[tuple[int, Packing]]:
    group = step.groups[0]
    weight = group.anchor.weight if isinstance(group.anchor, Contraction) and group.anchor.weight.constant else None
    for operand, place in enumerate(group.places):
        if isinstance(place, Slot):
            zeros = plan[group.name].zeros if group.name in plan else None
            own = step.kernel.packing(place, zeros) if weight and operand == weight.numbers else None
            yield operand, own or as_elements(place)


def _scratch(step: Step) -> str:
    return f"{step.groups[0].name}, scratch"


def _work(step: Step, constants: Mapping[Packing, np.ndarray]) -> tuple[int, int]:
    """The multiply-adds that are really done, and the bytes that are touched."""
    group = step.groups[0]
    views = [access for access, place in zip(group.operands, group.places, strict=True) if not isinstance(place, Slot)]
    touched = sum(view.distinct * element_bytes(dtype) for dtype, view in views)
    touched += sum(raw.nbytes for raw in constants.values())
    for packing, raw in constants.items():
        if isinstance(packing, SparseWeight | SparseWords):
            return packing.count(raw) * group.frame[0] * group.frame[1], touched
    return step.kernel.multiply_adds(), touched


def _described(step: Step) -> FusedKernel:
    kernel, group, tile = step.kernel, step.groups[0], step.schedule.tile
    sides = (tile[0], kernel.panels.per_word, tile[1]) if tile and isinstance(kernel, Product) else None
    return FusedKernel(group.name, kernel.label, group.nodes, sides, step.schedule)
