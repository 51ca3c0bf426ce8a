"""Where a constant's numbers are kept."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from workbench._arithmetic import ceil_div
from workbench._errors import WorkbenchError
from workbench.constants._box import Box, Shape, across_gaps, extents, halves, index, runs, size
from workbench.constants._file import ScratchFile, WeightFile

Reader = Callable[[Box], np.ndarray]
PACKED_GROUP = 4  # this many elements fill whole bytes, at 2, 4 or 6 bits each
GAP_BYTES = 2**11  # reading through a gap this short is faster than another call
WINDOW_BYTES = 2**20  # the most that is read at once, gaps included


def count_bytes(dtype: ir.DataType, elements: int) -> int:
    return elements * (dtype.bitwidth // 8) if dtype.bitwidth % 8 == 0 else (elements * dtype.bitwidth + 7) // 8


class Storage(ABC):
    place: str  # for people
    resident = 0  # the bytes of memory that it keeps
    seeks = False  # whether each piece of a box is a read of its own

    @abstractmethod
    def reader(self) -> Reader: ...


class InMemory(Storage):
    place = "in memory"

    def __init__(self, tensor: ir.TensorProtocol) -> None:
        self.tensor = tensor

    @functools.cached_property
    def resident(self) -> int:  # type: ignore[override]
        return 0 if isinstance(self.tensor, ir.LazyTensor) or self.tensor.dtype.is_string() else self.tensor.nbytes

    def reader(self) -> Reader:
        array = self.tensor.numpy()  # once: a protobuf message copies its data each time
        return lambda box: array[index(box)]


@dataclass(eq=False)
class FileRange(Storage):
    """A tensor in ONNX's raw form: row-major, little-endian, and packed if its elements are less than a byte."""

    file: WeightFile | ScratchFile
    offset: int
    dtype: ir.DataType
    shape: Shape
    packed: bool = True  # without, such elements take a byte each

    place = "in a file"
    seeks = True

    def reader(self) -> Reader:
        read = self._read_packed if self.packed and self.dtype.bitwidth < 8 else self._read
        return _through_gaps(read, self.shape, self.dtype.numpy())

    def _read(self, box: Box) -> np.ndarray:
        starts, length = runs(box, self.shape)
        width = self.dtype.numpy().itemsize
        return self._bytes(starts * width, length * width).view(self.dtype.numpy()).reshape(extents(box))

    def _read_packed(self, box: Box) -> np.ndarray:
        starts, length = runs(box, self.shape)
        groups, skips = np.divmod(starts, PACKED_GROUP)
        width, count = count_bytes(self.dtype, PACKED_GROUP), length // PACKED_GROUP + 2
        packed = self._bytes(groups * width, count * width).ravel()
        shape = ir.Shape([len(starts), count * PACKED_GROUP])
        rows = ir.PackedTensor(packed, self.dtype, shape=shape).numpy().view(np.uint8)
        result = np.empty((len(starts), length), np.uint8)
        for skip in range(PACKED_GROUP):
            result[skips == skip] = rows[skips == skip, skip : skip + length]
        return result.view(self.dtype.numpy()).reshape(extents(box))

    def _bytes(self, starts: np.ndarray, length: int) -> np.ndarray:
        result = np.empty(len(starts) * length, np.uint8)
        self.file.read((starts + self.offset).tolist(), result.data)
        return result


@dataclass(eq=False)
class Noise(Storage):
    """Uniform random float32 numbers, made when they are read. An element is the same whichever box asks for it."""

    seed: tuple[int, ...]
    low: float
    high: float
    shape: Shape

    place = "random"
    seeks = True

    def reader(self) -> Reader:
        return _through_gaps(self._read, self.shape, np.dtype(np.float32))

    def _read(self, box: Box) -> np.ndarray:
        starts, length = runs(box, self.shape)
        bits, position = np.random.PCG64(self.seed), 0
        generator, result = np.random.Generator(bits), np.empty((len(starts), length), np.float32)
        for row, start in zip(result, starts.tolist(), strict=True):
            bits.advance(start - position)
            for piece in np.array_split(row, ceil_div(length, 2**16)):  # the doubles stay in cache
                piece[:] = generator.uniform(self.low, self.high, len(piece))
            position = start + length
        return result.reshape(extents(box))


@dataclass(eq=False)
class Elided(Storage):
    """Values that were left out: of a text, or of a graph that is compiled without them."""

    name: str

    place = "elided"

    def reader(self) -> Reader:
        raise WorkbenchError(f"The values of '{self.name}' were elided from the text that the model was loaded from.")


def _through_gaps(read: Reader, shape: Shape, dtype: np.dtype) -> Reader:
    """Without this, one column of a narrow matrix would take a call for each element."""

    def widened(box: Box) -> Box:
        return across_gaps(box, shape, GAP_BYTES // dtype.itemsize)

    def gather(box: Box) -> np.ndarray:
        if widened(box) == box:
            return read(box)
        result, parts = np.empty(extents(box), dtype), [box]
        while parts:
            wide = widened(part := parts.pop())
            if wide != part and size(wide) * dtype.itemsize > WINDOW_BYTES:
                parts += halves(part, next(axis for axis, span in enumerate(part) if len(span) > 1))
            else:
                result[index(part, box)] = read(wide)[index(part, wide)]
        return result

    return gather
