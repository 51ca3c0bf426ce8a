"""What a backend makes of a part of the graph: code that holds no weights, and says what memory it needs."""

from __future__ import annotations

import itertools
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from workbench._errors import WorkbenchError
from workbench.backends._memory import Arena
from workbench.backends._packing import Packing
from workbench.backends._partition import Part
from workbench.backends._schedule import Schedule
from workbench.constants._storage import count_bytes
from workbench.graph._nodes import is_op, name_of, reads, subgraphs, with_nested
from workbench.graph._sizing import shape_of
from workbench.lower._program import Program

Values = Mapping[str, Any]
SIZES = ""  # no value has this name, so a call's `Sizes` go by it


class Room:
    """The array of one of a decoder's caches, with room to spare along an axis."""

    def __init__(self, shape: Sequence[int], dtype: Any, axis: int, room: int) -> None:
        try:
            self._array, self._axis = np.empty((*shape[:axis], room, *shape[axis + 1 :]), dtype), axis
        except MemoryError as error:
            raise WorkbenchError(f"There is no memory for a cache of {room:,} tokens.") from error
        self.address = self._array.ctypes.data

    def start(self, length: int) -> np.ndarray:
        return self._array[(slice(None),) * self._axis + (slice(length),)]


class Sizes(NamedTuple):
    """Of one call."""

    symbols: Mapping[str, int] = {}
    rooms: Mapping[str, Room] = {}  # by the names of the `past` inputs, if the caller keeps those so


@dataclass(frozen=True)
class Lifetime:
    """Of a buffer."""

    name: str
    size: int
    first: int  # the step that writes it
    last: int  # the last step that reads it


@dataclass(frozen=True)
class Memory:
    """What the runtime gives a stage to run in."""

    constants: Mapping[Packing, np.ndarray]
    arena: Arena
    offsets: Mapping[str, int]  # of the stage's buffers in the arena
    frugal: bool  # there is a budget, so the stage is not to keep copies of its constants


@dataclass(frozen=True)
class Timing:
    name: str
    kernel: str
    seconds: float
    multiply_adds: int = 0  # those really done: a sparse kernel's skip the zeros
    bytes_touched: int = 0
    in_integers: bool = False


@dataclass(frozen=True)
class LayoutChoice:
    """Of a kernel's source and result. Where they differ, the change is part of the kernel."""

    reads: str
    writes: str
    reason: str


@dataclass(frozen=True)
class FusedKernel:
    name: str
    kind: str
    nodes: tuple[str, ...]
    tile: tuple[int, int, int] | None = None  # M, K and N of one turn of a product's inner loop
    schedule: Schedule | None = None


class LinkedCode(NamedTuple):
    loops: list[tuple[str, Hashable]]  # with a group's name, and its term, its store, or None for the rest of its work
    assembly: list[tuple[str, int | None]]  # with the index of a line of the loops


# Gives the stage's outputs, in arrays that nothing else holds. Given a list, it adds its timings to that.
Runner = Callable[[Values, list[Timing] | None], dict[str, Any]]


class Stage(ABC):
    """Consecutive nodes that one engine runs. By default the engine allocates each node's results itself."""

    engine: str
    packings: Sequence[Packing]
    program: Program | None = None
    kernels: Sequence[FusedKernel] = ()
    times_kernels = False  # its timings are of each kernel, and not of the whole
    margin: int | None = None  # if its buffers are in the arena: the bytes that it may read before and after them

    def __init__(self, part: Part) -> None:
        self.part = part
        self.inputs = [name_of(value) for value in part.inputs]
        self.outputs = [name_of(value) for value in part.outputs]
        self.layouts: Mapping[str, LayoutChoice] = {}  # by step, if it chooses any
        self.refused: Mapping[str, str] = {}  # why these kernels do not have the schedules that were asked for

    @property
    def steps(self) -> list[str]:
        return [name_of(node) for node in self.part.nodes]

    @property
    def transposes(self) -> list[str]:
        """The steps that do nothing but put elements in another order."""
        return [name_of(each) for node in self.part.nodes for each in with_nested(node) if is_op(each, "Transpose")]

    @property
    def buffers(self) -> list[Lifetime]:
        """What lives and dies within the stage."""
        return _buffers(self.part.nodes, leaving=set(self.part.outputs))

    def code_of(self, kernel: str, level: str) -> str:
        """Its "loops", "llvm", "assembly", "triton" or "ptx", if it has any."""
        return ""

    def linked_code(self, kernel: str) -> LinkedCode | None:
        """If it can tell where each line is from."""
        return None

    def choices(self, kernel: str) -> list[tuple[str, Schedule]]:
        """Changes that its schedule could take, each with the kernel to ask for it: bands are a whole block's."""
        return []

    def link(self) -> None:  # noqa: B027
        """Make or fetch the machine code, if it has any. All that comes before this is cheap."""

    @abstractmethod
    def bind(self, memory: Memory) -> Runner: ...

    def timed(self, run: Callable[[Values], dict[str, Any]]) -> Runner:
        def runner(values: Values, timings: list[Timing] | None) -> dict[str, Any]:
            start = time.perf_counter()
            results = run(values)
            if timings is not None:
                timings.append(Timing(self.part.name, self.engine, time.perf_counter() - start))
            return results

        return runner


def live_bytes(buffers: Sequence[Lifetime], steps: int = 1) -> list[int]:
    """At each step, for at least so many."""
    changes = [0] * (max([steps, *(buffer.last + 1 for buffer in buffers)]) + 1)
    for buffer in buffers:
        changes[buffer.first] += buffer.size
        changes[buffer.last + 1] -= buffer.size
    return list(itertools.accumulate(changes[:-1]))


def _buffers(nodes: Sequence[ir.Node], leaving: Collection[ir.Value] = ()) -> list[Lifetime]:
    """A node with subgraphs also takes the most that is live in any of them."""
    last = {value: step for step, node in enumerate(nodes) for value in reads(node)}
    buffers = []
    for step, node in enumerate(nodes):
        for value in node.outputs:
            end = len(nodes) - 1 if value.is_graph_output() else last.get(value, step)
            buffers += [] if value in leaving else [Lifetime(name_of(value), size_of(value) or 0, step, end)]
        inside = max((max(live_bytes(_buffers(list(graph)))) for graph in subgraphs(node)), default=0)
        buffers.append(Lifetime(f"inside {node.name}", inside, step, step))
    return [buffer for buffer in buffers if buffer.size]


def size_of(value: ir.Value) -> int | None:
    """In bytes. None if it is unknown until the function runs."""
    if (shape := shape_of(value)) is None or value.dtype is None or value.dtype.is_string():
        return None
    return count_bytes(value.dtype, math.prod(shape))
