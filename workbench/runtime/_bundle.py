"""The symbol table of a compiled function: where its constants, its inputs and outputs, and its activations lie."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from workbench._display import Displayed, Table, counted, in_bytes
from workbench.backends._memory import aligned
from workbench.backends._packing import Packing
from workbench.backends._stage import Lifetime, Stage, live_bytes, size_of
from workbench.graph._nodes import name_of
from workbench.graph._sizes import enough_for
from workbench.graph._sizing import Symbols, at_sizes
from workbench.runtime._planner import place

CONSTANTS, IO, ACTIVATIONS = "constants", "io", "activations"


@dataclass(frozen=True)
class Symbol:
    name: str
    region: str
    kind: str  # a constant's form; "input" or "output"; or the engine that holds an activation
    offset: int  # from the start of its region
    size: int
    first: int  # the step that writes it. Only an activation does not live through all of them
    last: int  # the last step that reads it


@dataclass(frozen=True, repr=False)
class BundleView(Displayed):
    """A picture of a function's memory. Nothing in it leads back to that memory."""

    model: str
    symbols: tuple[Symbol, ...]
    steps: tuple[str, ...]
    constant_bytes: int
    io_bytes: int
    activation_bytes: int
    arena_bytes: int  # the start of the activation region, which is one block that native code works in
    peak_live_bytes: int
    unsized: tuple[str, ...]  # values whose size is unknown until the function runs, and is not counted
    sizes: Mapping[str, int]  # that the symbolic ones have in this picture

    @property
    def total_bytes(self) -> int:
        return self.constant_bytes + self.io_bytes + self.activation_bytes

    def _headline(self) -> str:
        return (
            f"{in_bytes(self.constant_bytes)} of constants, {in_bytes(self.io_bytes)} of inputs and outputs, "
            f"{in_bytes(self.activation_bytes)} of activations, of which at most {in_bytes(self.peak_live_bytes)} "
            "are live" + f"; {counted(len(self.unsized), 'value')} of unknown size" * bool(self.unsized)
        ) + "".join(f"; {name} = {size}" for name, size in self.sizes.items())

    def _tables(self) -> list[Table]:
        def table(region: str, title: str) -> Table:
            own = [symbol for symbol in self.symbols if symbol.region == region]
            count = 5 if region == ACTIVATIONS else 4
            rows = [(s.name, s.kind, f"{s.offset:,}", f"{s.size:,}", f"{s.first} - {s.last}")[:count] for s in own]
            return Table(title, ["Symbol", "Kind", "Offset", "Bytes", "Steps"][:count], rows, folded=len(rows) > 8)

        return [table(CONSTANTS, "Constants"), table(IO, "Inputs and outputs"), table(ACTIVATIONS, "Activations")]


class Bundle:
    """Each region counts from 0, and every offset is aligned. Offsets and sizes may be symbolic.

    Native stages take turns in one arena. NumPy and ONNX Runtime allocate for themselves, so the rest of the
    activation region is only planned, for a budget to count.
    """

    def __init__(self, graph: ir.Graph, stages: Sequence[Stage], given: Iterable[Packing]) -> None:
        self._graph, self._stages = graph, stages
        self.packings = list(dict.fromkeys(itertools.chain(given, *(stage.packings for stage in stages))))
        self._starts = list(itertools.accumulate((len(stage.steps) for stage in stages), initial=0))
        self._always = 0, max(self._starts[-1] - 1, 0)

        self._native: list[Symbol] = []
        self.offsets: dict[Stage, dict[str, int]] = {}
        self.arena_bytes = 0
        for stage, start in zip(stages, self._starts, strict=False):
            if stage.margin is not None:
                symbols, size = _planned([(b, stage.engine) for b in _later(stage.buffers, start)], stage.margin)
                self._native += symbols
                self.offsets[stage] = {symbol.name: symbol.offset for symbol in symbols}
                self.arena_bytes = enough_for([self.arena_bytes, size + 2 * stage.margin])

    @property
    def unsized(self) -> list[str]:
        values = (*self._graph.inputs, *(value for node in self._graph.all_nodes() for value in node.outputs))
        return [value.name for value in values if value.name and size_of(value) is None]

    @property
    def activation_bytes(self) -> int:
        return self.arena_bytes + self._elsewhere[1]

    @property
    def io_bytes(self) -> int:
        return sum(aligned(symbol.size) for symbol in self._io)

    def view(self, label: str, sizes: Mapping[Packing, int], symbols: Symbols) -> BundleView:
        """`sizes` are those of the constants that were collected, if any. A sparse one's depends on its mask."""
        sizes = sizes or {packing: packing.nbytes for packing in self.packings}
        *offsets, end = end_to_end(sizes[packing] for packing in self.packings)
        constants = [
            Symbol(p.name, CONSTANTS, p.form, o, sizes[p], *self._always)
            for p, o in zip(self.packings, offsets, strict=True)
        ]
        at = functools.cache(functools.partial(at_sizes, symbols=symbols))
        io, activations = (
            [replace(each, offset=at(each.offset), size=at(each.size)) for each in region]
            for region in (self._io, [*self._native, *self._elsewhere[0]])
        )
        return BundleView(
            model=label,
            symbols=(*constants, *io, *activations),
            steps=tuple(step for stage in self._stages for step in stage.steps),
            constant_bytes=end,
            io_bytes=at(self.io_bytes),
            activation_bytes=at(self.activation_bytes),
            arena_bytes=at(self.arena_bytes),
            peak_live_bytes=max(live_bytes([Lifetime(s.name, s.size, s.first, s.last) for s in activations])),
            unsized=tuple(self.unsized),
            sizes=dict(symbols),
        )

    @functools.cached_property
    def _io(self) -> list[Symbol]:
        values = [*((v, "input") for v in self._graph.inputs), *((v, "output") for v in self._graph.outputs)]
        sized = [(name_of(value), kind, size) for value, kind in values if (size := size_of(value)) is not None]
        offsets = end_to_end(size for _, _, size in sized)
        return [
            Symbol(name, IO, kind, offset, size, *self._always)
            for (name, kind, size), offset in zip(sized, offsets, strict=False)
        ]

    @functools.cached_property
    def _elsewhere(self) -> tuple[list[Symbol], int]:
        """The activations that are not in the arena: those of other engines, and those that pass between stages."""
        spans = [range(start, stop) for start, stop in itertools.pairwise(self._starts)]
        stages = list(zip(self._stages, spans, strict=True))
        last = {name: span[-1] for stage, span in stages for name in stage.inputs}
        buffers = []
        for stage, span in stages:
            if stage.margin is None:
                buffers += [(buffer, stage.engine) for buffer in _later(stage.buffers, span.start)]
            for value in stage.part.outputs:
                if not value.is_graph_output() and (size := size_of(value)):
                    buffers.append((Lifetime(name_of(value), size, span.start, last[name_of(value)]), "between stages"))
        return _planned(buffers, self.arena_bytes)


def end_to_end(sizes: Iterable[int]) -> list[int]:
    """The offset of each, and then the end of the last."""
    return list(itertools.accumulate(map(aligned, sizes), initial=0))


def _later(buffers: Sequence[Lifetime], steps: int) -> list[Lifetime]:
    return [replace(buffer, first=buffer.first + steps, last=buffer.last + steps) for buffer in buffers]


def _planned(buffers: Sequence[tuple[Lifetime, str]], base: int) -> tuple[list[Symbol], int]:
    offsets, size = place([buffer for buffer, _ in buffers])
    symbols = [
        Symbol(buffer.name, ACTIVATIONS, kind, base + offset, buffer.size, buffer.first, buffer.last)
        for (buffer, kind), offset in zip(buffers, offsets, strict=True)
    ]
    return symbols, size
