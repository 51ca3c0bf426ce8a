"""Where a program's numbers are: in buffers, in the graph's constants, or in tables that follow from its shapes."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from workbench.constants._storage import count_bytes
from workbench.constants._stream import contiguous
from workbench.graph._nodes import held_by, name_of
from workbench.lower._view import Shape


@dataclass(eq=False)
class Buffer:
    """A matrix whose columns are the last axis: for an image, a row for each pixel and a column for each channel.

    Views see it row after row. A backend may store it otherwise, unless it is an array from `outside`.
    """

    name: str
    dtype: ir.DataType
    shape: Shape
    outside: bool = False
    is_cut: bool = False  # it stands for a few images of a batch

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return math.prod(self.shape[-1:])

    @property
    def nbytes(self) -> int:
        return self.size * element_bytes(self.dtype)


@dataclass(frozen=True)
class Slot:
    """A constant of the compiled graph, without its values."""

    name: str
    dtype: ir.DataType
    shape: Shape

    @classmethod
    def of(cls, value: ir.Value) -> Slot:
        recipe = held_by(value)
        assert recipe is not None
        return cls(name_of(value), recipe.dtype, recipe.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return count_bytes(self.dtype, self.size)

    def to_raw(self, array: np.ndarray) -> np.ndarray:
        """ONNX's raw form, as a vector of bytes."""
        if self.dtype.bitwidth < 8:
            return np.frombuffer(ir.Tensor(contiguous(array), self.dtype).tobytes(), np.uint8)
        return contiguous(array).reshape(-1).view(np.uint8)

    def from_raw(self, raw: np.ndarray) -> np.ndarray:
        if self.dtype.bitwidth < 8:
            return ir.PackedTensor(raw, self.dtype, shape=ir.Shape(self.shape)).numpy()
        return raw.view(self.dtype.numpy()).reshape(self.shape)


@dataclass(frozen=True)
class Lookup:
    name: str
    dtype: ir.DataType
    raw: bytes


Place = Buffer | Slot | Lookup


def element_bytes(dtype: ir.DataType) -> int:
    """In a buffer, where a 4-bit number takes a byte."""
    return max(dtype.bitwidth // 8, 1)
