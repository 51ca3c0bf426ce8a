"""What goes into a library: a function's arguments, constants, kernels and table of calls, with all sizes fixed."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from workbench._errors import WorkbenchError, listed
from workbench.backends._packing import Packing
from workbench.backends.cpu._backend import Cpu
from workbench.backends.cpu._objects import Unit
from workbench.backends.cpu._stage import CpuStage
from workbench.backends.cpu._table import Table
from workbench.constants._elementwise import PLAIN_TYPES
from workbench.graph._dim_order import declared_order, in_order
from workbench.graph._nodes import name_of
from workbench.graph._permutations import Perm
from workbench.graph._sizing import Symbols, at_sizes, shape_of
from workbench.lower._places import Buffer, Lookup
from workbench.runtime._code import Code
from workbench.runtime._collector import Constants
from workbench.runtime._feeds import settle_shapes

_TYPES = {*PLAIN_TYPES, ir.DataType.FLOAT16, ir.DataType.BFLOAT16}


@dataclass(frozen=True)
class Array:
    """An argument, or indices that the function computes and then checks."""

    name: str
    dtype: ir.DataType
    shape: tuple[int, ...]
    order: Perm | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * int(self.dtype.itemsize)


def cpu_of(code: Code) -> Cpu:
    if not isinstance(code.settings.engine, Cpu):
        raise WorkbenchError(f"Exporting is for backend='cpu', not '{code.settings.backend}'.")
    return code.settings.engine


def check_exportable(code: Code) -> None:
    cpu_of(code)
    if code.fallbacks:
        name, why = next(iter(code.fallbacks.items()))
        raise WorkbenchError(
            f"Cannot export: a library has no ONNX Runtime, which runs {listed(code.fallbacks)}. "
            f"As for '{name}', {why}. You can give a node a kernel with wb.kernels.define."
        )
    if others := [name for stage in code.stages if not isinstance(stage, CpuStage) for name in stage.steps]:
        raise WorkbenchError(f"Cannot export: a library allocates nothing, and the sparse {listed(others)} must.")
    for value in (*code.source.model.graph.inputs, *code.source.model.graph.outputs):
        if not isinstance(value.type, ir.TensorType) or value.dtype not in _TYPES:
            raise WorkbenchError(f"Cannot export: '{value.name}' is {value.type}, and not an array of C's numbers.")


class Contents:
    def __init__(self, code: Code, packed: Constants, symbols: Symbols) -> None:
        graph, self._code, self.symbols = code.source.model.graph, code, symbols
        self.label, self.target, self.threads = code.source.label, cpu_of(code).target, code.settings.threads
        self.inputs, self.outputs = (
            list(dict.fromkeys(map(self._array, each))) for each in (graph.inputs, graph.outputs)
        )
        self.arena_bytes = at_sizes(code.bundle.arena_bytes, self.symbols)

        self.units, self.checks, self.computed = list[Unit](), list[tuple[str, list[int]]](), list[Array]()
        self.table = Table([], lambda _: [], lambda _: 0, (1, 1), self.threads, lambda _: None)
        if code.stages:  # with nothing to come between them, all the nodes are in one
            (stage,) = code.stages
            assert isinstance(stage, CpuStage)
            self._take(stage, packed)

        held = {base: _raw(base, packed) for base in self.table.bases if isinstance(base, Packing | Lookup)}
        given = code.built_in | {each.slot.name: each.slot.from_raw(packed[each]) for each in code.given}
        values = {  # of the outputs that are constants, and the defaults of inputs
            each.name: in_order(given[each.name], each.order).ravel("K").view(np.uint8)
            for each in (*self.inputs, *self.outputs)
            if each.name in given and given[each.name].shape == each.shape
        }
        self.numbers = {base: number for number, base in enumerate([*held, *values])}  # in the file of weights
        self.constants = [*held.values(), *values.values()]

    def key(self, kernels: Iterable[str]) -> bytes:
        """Equal for two exports if one's weights serve the other: they have the same graph, and the same code."""
        digest, graph = hashlib.sha256(), self._code.source.fingerprint
        digest.update(repr([self.inputs, self.outputs, [graph.values[name][0] for name in graph.outputs]]).encode())
        for part in (*map(str.encode, kernels), *(array.tobytes() for array in self.table.job.arrays)):
            digest.update(part)
        return digest.digest()[:16]

    def _take(self, stage: CpuStage, packed: Constants) -> None:
        stage.shapes_at(self.symbols)  # which checks that its sums cannot overflow
        for check, indices in stage.checked_constants(packed):
            check(indices, self.symbols)
        self.units += stage.units
        self.table = stage.table(self._code.bundle.offsets[stage], lambda _: None)
        arguments = {each.name for each in (*self.inputs, *self.outputs)}
        for check in stage.program.checks:
            if isinstance(place := check.place, Buffer):
                self.checks.append((place.name, [*self._sizes(check.sizes)]))
                array = Array(place.name, place.dtype, self._sizes(place.shape))
                self.computed += [array] * (place.name not in arguments and array not in self.computed)

    def _array(self, value: ir.Value) -> Array:
        assert value.dtype is not None
        return Array(name_of(value), value.dtype, self._sizes(shape_of(value) or ()), declared_order(value))

    def _sizes(self, sizes: Iterable[int]) -> tuple[int, ...]:
        return tuple(int(at_sizes(size, self.symbols)) for size in sizes)


def fixed_symbols(code: Code) -> Symbols:
    """A symbolic batch is 1."""
    if code.sizing is None:
        return {}
    try:
        shapes = settle_shapes(code.source.model.graph, None)
    except WorkbenchError as error:
        raise WorkbenchError(f"A library has fixed sizes, so compile again to export. {error}") from error
    if code.appends:
        raise WorkbenchError(f"A library has fixed sizes, so compile with shapes= for '{code.appends[0].past}'.")
    return code.symbols_for(shapes)


def _raw(base: Packing | Lookup, packed: Constants) -> np.ndarray:
    return np.frombuffer(base.raw, np.uint8) if isinstance(base, Lookup) else packed[base]
