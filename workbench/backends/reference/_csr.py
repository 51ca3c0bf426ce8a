"""A pruned weight as the interpreter holds it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from workbench.backends._packing import Packing, Read, count_nonzero
from workbench.constants._sparse_weight import to_csr

if TYPE_CHECKING:
    from scipy.sparse import csr_array


@dataclass(frozen=True)
class Csr(Packing):
    """The values, their columns, and the start of each row. A row is an index of the weight's first axis."""

    zeros: float | None

    form = "sparse"

    @property
    def nbytes(self) -> int:
        return count_nonzero(self.slot, self.zeros) * self._entry_bytes + self._starts_bytes

    def pack(self, read: Read) -> np.ndarray:
        csr = to_csr(read(self.slot).reshape(self.slot.shape[0], -1))
        parts = csr.data, csr.indices.astype(self._index), csr.indptr.astype(self._index)
        return np.concatenate([part.view(np.uint8) for part in parts])

    def unpack(self, raw: np.ndarray) -> np.ndarray:
        return self.matrix(raw).toarray().reshape(self.slot.shape)

    def matrix(self, raw: np.ndarray) -> csr_array:
        """It looks at `raw`, and copies nothing."""
        from scipy.sparse import csr_array

        count, dtype = (len(raw) - self._starts_bytes) // self._entry_bytes, self.slot.dtype.numpy()
        values, columns, starts = np.split(raw, [count * dtype.itemsize, count * self._entry_bytes])
        rows = self.slot.shape[0]
        matrix = csr_array((rows, self.slot.size // rows), dtype=dtype)
        # The constructor would copy a view of a much larger block.
        matrix.data = values.view(dtype)
        matrix.indices, matrix.indptr = columns.view(self._index), starts.view(self._index)
        return matrix

    @property
    def _index(self) -> np.dtype:
        return np.dtype(np.int32 if self.slot.size < 2**31 else np.int64)

    @property
    def _entry_bytes(self) -> int:
        return self.slot.dtype.numpy().itemsize + self._index.itemsize

    @property
    def _starts_bytes(self) -> int:
        return (self.slot.shape[0] + 1) * self._index.itemsize
