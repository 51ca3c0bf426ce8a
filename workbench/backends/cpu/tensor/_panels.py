"""The right operand of a product, as its inner loop reads it: [panel][word][vector][lane][number in the word]."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from workbench.backends._packing import Packing, Read, Slot
from workbench.backends.cpu._target import Target
from workbench.backends.cpu.tensor._view import View


@dataclass(frozen=True)
class Panels:
    """A panel is as wide as the register tile. It does not depend on the left operand, so all batch sizes share it."""

    depth: int
    columns: int
    lanes: int
    vectors: int  # across a panel
    per_word: int

    @classmethod
    def of(cls, depth: int, columns: int, target: Target, per_word: int) -> Panels:
        count = -(-columns // target.lanes)
        widths = (4, 5, 3) if target.registers > 16 else (2,)  # the best first, for a tie
        vectors = count if count <= max(widths) else min(widths, key=lambda width: -(-count // width) * width)
        return cls(depth, columns, target.lanes, vectors, per_word)

    @property
    def count(self) -> int:
        return -(-self.columns // (self.vectors * self.lanes))

    @property
    def words(self) -> int:
        return -(-self.depth // self.per_word)

    @property
    def last_column(self) -> int:
        """Where the last vector starts."""
        return max(self.columns - self.lanes, 0)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.count, self.words, self.vectors * self.lanes, self.per_word

    def arrange(self, matrix: np.ndarray) -> np.ndarray:
        padding = (0, -self.depth % self.per_word), (0, max(self.lanes - self.columns, 0))
        padded = np.pad(matrix, padding) if np.any(padding) else matrix
        wide = padded if self._is_regular else padded[:, self._sources()]
        return wide.reshape(self.words, self.per_word, self.count, -1).transpose(2, 0, 3, 1)

    def restore(self, arranged: np.ndarray) -> np.ndarray:
        wide = arranged.transpose(1, 3, 0, 2).reshape(self.words * self.per_word, -1)
        return wide[: self.depth, np.unique(self._sources(), return_index=True)[1][: self.columns]]

    @property
    def _is_regular(self) -> bool:
        return self.columns % (self.vectors * self.lanes) == 0

    def _sources(self) -> np.ndarray:
        starts = np.minimum(np.arange(self.count * self.vectors) * self.lanes, self.last_column)
        return np.add.outer(starts, np.arange(self.lanes)).ravel()


@dataclass(frozen=True)
class PackedWeight(Packing):
    """In its own type. 4-bit numbers stay two to a byte, the first in the low nibble, as in ONNX."""

    slot: Slot
    view: View  # of the constant, as a matrix
    panels: Panels

    form = "panels"

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (self.slot,)

    @property
    def nbytes(self) -> int:
        return self._packed.nbytes

    def pack(self, read: Read) -> np.ndarray:
        matrix = self._seen(np.ascontiguousarray(read(self.slot))).reshape(self.view.shape)
        return self._packed.to_raw(self.panels.arrange(matrix).view(self.slot.dtype.numpy()))

    def unpack(self, raw: np.ndarray) -> dict[Slot, np.ndarray]:
        seen = self._seen(array := np.empty(self.slot.shape, self.slot.dtype.numpy()))
        seen[...] = self.panels.restore(self._packed.from_raw(raw).view(seen.dtype)).reshape(seen.shape)
        return {self.slot: array}

    @property
    def _packed(self) -> Slot:
        return replace(self.slot, shape=self.panels.shape)

    def _seen(self, array: np.ndarray) -> np.ndarray:
        """With an axis for each mode, and in a type that NumPy is quick with."""
        bits, modes = array.reshape(-1).view(f"u{array.itemsize}"), self.view.modes
        return np.lib.stride_tricks.as_strided(bits, [m.size for m in modes], [m.stride * bits.itemsize for m in modes])


@dataclass(frozen=True)
class Widened(Packing):
    """A 4-bit constant that is read element by element, a byte each."""

    slot: Slot

    form = "widened"

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (self.slot,)

    @property
    def nbytes(self) -> int:
        return self.slot.size

    def pack(self, read: Read) -> np.ndarray:
        return read(self.slot).astype(np.int8).reshape(-1).view(np.uint8)

    def unpack(self, raw: np.ndarray) -> dict[Slot, np.ndarray]:
        return {self.slot: raw.view(np.int8).astype(self.slot.dtype.numpy()).reshape(self.slot.shape)}
