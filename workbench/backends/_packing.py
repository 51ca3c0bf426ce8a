"""The forms in which stages take their constants."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from workbench.constants._storage import count_bytes
from workbench.constants._stream import contiguous
from workbench.graph._nodes import held_by, name_of


@dataclass(frozen=True)
class Slot:
    """A constant of the compiled graph, without its values."""

    name: str
    dtype: ir.DataType
    shape: tuple[int, ...]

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


Read = Callable[[Slot], np.ndarray]


class Packing(ABC):
    """One symbol of the constant region. Equal packings are one symbol.

    Nothing else keeps the weights, so a packing must be able to give them back when a function is saved.
    """

    @property
    @abstractmethod
    def slots(self) -> tuple[Slot, ...]: ...

    @property
    @abstractmethod
    def form(self) -> str: ...

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """For a sparse form, the most that it takes with the zeros that were planned."""

    @property
    def name(self) -> str:
        return self.slots[0].name

    @property
    def is_sparse(self) -> bool:
        return self.form.startswith("sparse")

    @abstractmethod
    def pack(self, read: Read) -> np.ndarray:
        """A vector of bytes."""

    @abstractmethod
    def unpack(self, raw: np.ndarray) -> dict[Slot, np.ndarray]: ...


@dataclass(frozen=True)
class Plain(Packing):
    slot: Slot

    form = "plain"

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (self.slot,)

    @property
    def nbytes(self) -> int:
        return self.slot.nbytes

    def pack(self, read: Read) -> np.ndarray:
        return self.slot.to_raw(read(self.slot))

    def unpack(self, raw: np.ndarray) -> dict[Slot, np.ndarray]:
        return {self.slot: self.slot.from_raw(raw)}


def count_nonzero(slot: Slot, zeros: float | None) -> int:
    """The weights that a share of zeros leaves."""
    return round(slot.size * (1 - (zeros or 0)))
