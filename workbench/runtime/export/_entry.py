"""A library's three functions, in the loop IR. They stand for what Python does around the team's native call.

All that changes is in the caller's workspace. So the library has no data of its own, and serves any number at once.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from workbench.backends._memory import ALIGNMENT
from workbench.backends.cpu._llvm import as_llvm
from workbench.backends.cpu._table import Block, Routine
from workbench.backends.cpu._team import SLOT, Lead, Serve
from workbench.loops._builder import Builder
from workbench.loops._ir import INDEX, Code, Index, Pointer, Statement, Value
from workbench.runtime._bundle import end_to_end
from workbench.runtime.export import _weights
from workbench.runtime.export._contents import Array, Contents
from workbench.runtime.export._processor import CPUID_MODULE, has_instructions


class Status(enum.Enum):
    """What each function returns is one's place in this list. Programs depend on that, so new ones go at the end."""

    OK = "no error"
    WRONG_PROCESSOR = "this processor lacks instructions that the code was compiled for"
    BAD_ARGUMENT = "a pointer is NULL, an output overlaps another array, or there is no such thread"
    SMALL_WORKSPACE = "the workspace is too small"
    NOT_WEIGHTS = "that is not a file of weights"
    OTHER_VERSION = "the weights are in another version of the format"
    OTHER_MODEL = "the weights are for another graph, or for code that was compiled otherwise"
    TRUNCATED = "the weights are cut short"
    DAMAGED = "the weights do not match their checksum"
    NO_WEIGHTS = "this workspace has not been given weights"
    BAD_INDEX = "an index is out of range"


def entry_points(contents: Contents, name: str, key: bytes) -> tuple[dict[str, str], list[str]]:
    """LLVM's modules: the public functions by their names, and what they call besides the kernels."""
    target, plain = contents.target, replace(contents.target, features=())  # these run before the processor is known
    functions = {"init": _Init, "run": _Run, "help": _Help}
    public = {f"{name}_{own}": kind(contents, key).loops() for own, kind in functions.items()}
    others = [Lead(target).llvm(), Serve(target).llvm(), *[CPUID_MODULE] * target.is_x86]
    return {symbol: as_llvm(code, symbol, plain) for symbol, code in public.items()}, others


class Workspace:
    """Where each part starts, in bytes from the first aligned address."""

    def __init__(self, contents: Contents) -> None:
        job, computed = contents.table.job, [each.nbytes for each in contents.computed]
        words = 2, SLOT * contents.threads, len(job.arrays) + len(job.counts)
        sizes = [8 * count for count in (*words, len(job.registers), len(job.table), len(job.ticks))]
        *starts, end = end_to_end([*sizes, contents.arena_bytes, *computed])
        self.head, self.slots, self.job, self.registers, self.table, self.ticks, self.arena, *self.computed = starts
        self.nbytes = end + ALIGNMENT


class _Function:
    """The workspace's head has a mark that it has weights, and then their address."""

    def __init__(self, contents: Contents, key: bytes) -> None:
        self.contents, self.key, self.layout = contents, np.frombuffer(key, "<i8").tolist(), Workspace(contents)
        self.b = b = Builder(type(self).__name__)
        given = b.parameter(Pointer, "workspace", "uint8")
        self.fail(given.address().equals(0), Status.BAD_ARGUMENT)
        self.start = given + ((0 - given.address()) & ALIGNMENT - 1)
        self.mark = self.start.address() ^ self.key[0]  # so a copy of a workspace does not pass, nor another model's

    def emit(self) -> None:
        raise NotImplementedError

    def loops(self) -> Code:
        self.emit()
        self.give(Status.OK)
        return self.b.finish()

    def give(self, status: Status) -> None:
        self.b.add(Statement, "return", "", 0, self.b.constant(list(Status).index(status), "int32"))

    def fail(self, condition: Value, status: Status) -> None:
        with self.b.when(condition):
            self.give(status)

    def words(self, offset: int) -> Pointer:
        return (self.start + offset).as_pointer_to(INDEX)

    def table(self, numbers: Sequence[int] | np.ndarray) -> Pointer:
        return self.b.table(np.append(numbers, 0).astype(np.int64).view(np.int32)).as_pointer_to(INDEX)

    def register(self, number: Index) -> Pointer:
        return self.words(self.layout.registers) + number

    def copy(self, to: Pointer, source: Pointer, size: int) -> None:
        operands = to, source, self.b.index(size), self.b.constant(0, "bool")
        self.b.add(Statement, "call", "", 0, *operands, data="llvm.memcpy.p0.p0.i64")

    def needs_weights(self) -> None:
        self.fail(self.words(self.layout.head).load().differs(self.mark), Status.NO_WEIGHTS)


class _Init(_Function):
    """It writes nothing until all is found right, so after a failure the old weights are still in use."""

    def emit(self) -> None:
        b = self.b
        room, weights = b.parameter(Value, "workspace_bytes"), b.parameter(Pointer, "weights", INDEX)
        size = b.parameter(Value, "weights_bytes")
        self.fail(has_instructions(b, self.contents.target).equals(0), Status.WRONG_PROCESSOR)
        self.fail(weights.address().equals(0), Status.BAD_ARGUMENT)
        self.fail(room < self.layout.nbytes, Status.SMALL_WORKSPACE)
        self._check(weights, size)
        self._lay_out()
        self._place(weights)
        (self.words(self.layout.head) + 1).store(weights.address())
        self.words(self.layout.head).store(self.mark)

    def _check(self, weights: Pointer, size: Value) -> None:
        b, (magic,) = self.b, np.frombuffer(_weights.MAGIC, "<i8").tolist()
        expected = [
            (_weights.AT_MAGIC, magic, Status.NOT_WEIGHTS),
            (_weights.AT_VERSION, _weights.VERSION, Status.OTHER_VERSION),
            *((at, word, Status.OTHER_MODEL) for at, word in enumerate(self.key, _weights.AT_KEY)),
        ]
        for at, word, status in expected:
            self.fail(size < 8 * (at + 1), Status.TRUNCATED)
            self.fail((weights + at).load().differs(word), status)
        self.fail(size < 8 * _weights.AT_OFFSETS, Status.TRUNCATED)
        whole, checksum = (weights + _weights.AT_SIZE).load(), b.variable(b.index(0), "checksum")
        self.fail(size < whole, Status.TRUNCATED)
        self.fail(whole < 8 * (_weights.AT_OFFSETS + len(self.contents.constants)), Status.DAMAGED)
        for place in b.range(_weights.AT_OFFSETS, whole // 8):
            checksum.add((weights + place).load() * (2 * place + 1))
        self.fail(checksum.get().differs((weights + _weights.AT_CHECKSUM).load()), Status.DAMAGED)

    def _lay_out(self) -> None:
        """The job's program and patches never change, and stay with the code."""
        b, layout, job = self.b, self.layout, self.contents.table.job
        registers, program, patches, table, _ = map(self.table, job.arrays)
        self.copy(self.words(layout.registers), registers, job.registers.nbytes)
        self.copy(self.words(layout.table), table, job.table.nbytes)
        arrays = self.words(layout.registers), program, patches, self.words(layout.table), self.words(layout.ticks)
        for at, word in enumerate([*(each.address() for each in arrays), *map(b.index, job.counts)]):
            (self.words(layout.job) + at).store(word)
        for place in b.range(0, SLOT * self.contents.threads):
            (self.words(layout.slots) + place).store(b.index(0))

    def _place(self, weights: Pointer) -> None:
        """Sets every register but those of the arguments."""
        b, contents, layout, bases = self.b, self.contents, self.layout, self.contents.table.bases
        for name, register in contents.table.symbols.items():
            self.register(register).store(b.index(contents.symbols[name]))
        own: dict[object, int] = {Block.ARENA: layout.arena, Block.TABLE: layout.table}
        own |= {each.name: offset for each, offset in zip(contents.computed, layout.computed, strict=True)}
        for base, register in bases.items():
            if isinstance(base, Routine):
                self.register(register).store(b.pure(Pointer, "function", "uint8", 0, data=base.symbol).address())
            elif base in own:
                self.register(register).store((self.start + own[base]).address())
        registers = [bases[base] for base in contents.numbers if not isinstance(base, str)]  # they come first
        for at in b.range(0, len(registers)):
            offset = (weights + _weights.AT_OFFSETS + at).load()
            self.register((self.table(registers) + at).load()).store(weights.address() + offset)


class _Run(_Function):
    def emit(self) -> None:
        b, contents, layout = self.b, self.contents, self.layout
        inputs, outputs = (
            {each.name: b.parameter(Pointer, "array", "uint8") for each in side}
            for side in (contents.inputs, contents.outputs)
        )
        self.needs_weights()
        for name in filter(contents.numbers.__contains__, inputs):
            inputs[name] = self._constant(name).where(inputs[name].address().equals(0), inputs[name])
        self._check_places([*inputs.values(), *outputs.values()])

        computed = {each.name: self.start + at for each, at in zip(contents.computed, layout.computed, strict=True)}
        for name, place in (outputs | inputs).items():
            if name in contents.table.bases:
                self.register(contents.table.bases[name]).store(place.address())
        self._check_indices(inputs)
        team = self.words(layout.job), self.words(layout.slots), b.index(contents.threads)
        b.add(Statement, "call", "", 0, *team, data=Lead(contents.target).symbol)
        self._check_indices(computed | {name: place for name, place in outputs.items() if name not in inputs})
        for each in contents.outputs:
            if each.name in inputs or each.name in contents.numbers:  # no kernel writes it
                self.copy(outputs[each.name], inputs.get(each.name) or self._constant(each.name), each.nbytes)

    def _constant(self, name: str) -> Pointer:
        weights = (self.words(self.layout.head) + 1).pointer(INDEX)
        return weights.as_pointer_to("uint8") + (weights + _weights.AT_OFFSETS + self.contents.numbers[name]).load()

    def _check_places(self, places: Sequence[Pointer]) -> None:
        """A kernel may write some of its result before it has read all of its operands."""
        b, contents = self.b, self.contents
        starts = b.stack(len(places), "starts", INDEX)
        sizes = self.table([each.nbytes for each in (*contents.inputs, *contents.outputs)])
        for at, place in enumerate(places):
            self.fail(place.address().equals(0), Status.BAD_ARGUMENT)
            (starts + at).store(place.address())
        for output in b.range(len(contents.inputs), len(places)):
            for other in b.range(0, output):
                (x, m), (y, n) = (((starts + at).load(), (sizes + at).load()) for at in (output, other))
                self.fail(x.at_least(y) < (x + m).at_most(y + n), Status.BAD_ARGUMENT)

    def _check_indices(self, places: Mapping[str, Pointer]) -> None:
        """Kernels only clamp them."""
        b, contents = self.b, self.contents
        arrays = {each.name: each for each in (*contents.inputs, *contents.outputs, *contents.computed)}
        for name, sizes in contents.checks:
            if name in places:
                array = arrays[name]
                for at in b.range(0, array.size):
                    index = (places[name].as_pointer_to(array.dtype.numpy().name) + at).load().to(INDEX)
                    size = (self.table(sizes) + at // _last_step(array) % len(sizes)).load()
                    self.fail((index < 0 - size) | (index >= size), Status.BAD_INDEX)


class _Help(_Function):
    def emit(self) -> None:
        b = self.b
        thread = b.parameter(Value, "thread", "int32").to(INDEX)
        self.needs_weights()
        self.fail((thread < 1) | (thread >= self.contents.threads), Status.BAD_ARGUMENT)
        b.add(Statement, "call", "", 0, self.words(self.layout.slots), thread, data=Serve(self.contents.target).symbol)


def _last_step(array: Array) -> int:
    """In memory, between neighbours along its last axis."""
    order = array.order or ()
    return math.prod(array.shape[axis] for axis in order[order.index(len(order) - 1) + 1 :]) if order else 1
