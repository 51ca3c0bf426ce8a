"""Sparse arrays. They are checked once and never change, so native code can trust them."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from workbench._display import counted, in_bytes
from workbench._errors import WorkbenchError, bad_arguments

if TYPE_CHECKING:
    from scipy.sparse import bsr_array, csr_array

MOST = 2**31 - 2  # rows, columns or entries, since indices have 32 bits
Shape = tuple[int, ...]
_FLOAT = np.dtype(np.float32)


class Compressed:
    """Rows of entries, each row in order and without duplicates. Zeros that were given as entries stay."""

    __array_ufunc__ = None  # or NumPy would take one for a scalar

    def __init__(self, *_: Any) -> None:
        raise WorkbenchError("Make a sparse array with wb.sparse.csr or wb.sparse.bsr, which check it.")

    @classmethod
    def _trusted(cls, data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, shape: Shape) -> Self:
        array = object.__new__(cls)
        for part in (data, indices, indptr):
            part.flags.writeable = False
        array._parts, array._shape = (data, indices, indptr), shape
        return array

    _parts: tuple[np.ndarray, np.ndarray, np.ndarray]
    _shape: Shape

    @property
    def data(self) -> np.ndarray:
        return self._parts[0].view()  # a view of a read-only array cannot be made writeable, or resized

    @property
    def indices(self) -> np.ndarray:
        return self._parts[1].view()

    @property
    def indptr(self) -> np.ndarray:
        return self._parts[2].view()

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def dtype(self) -> np.dtype:
        return self._parts[0].dtype

    @property
    def nnz(self) -> int:
        """The numbers that are stored."""
        return self._parts[0].size

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts)

    def with_data(self, data: Any) -> Self:
        """The same pattern, with other values."""
        if (values := as_floats(data, "data").copy()).shape != self.data.shape:
            raise WorkbenchError(f"This pattern takes data of shape {self.data.shape}, not {values.shape}.")
        return self._trusted(values, *self._parts[1:], self.shape)

    def numpy(self) -> np.ndarray:
        return self.scipy().toarray().reshape(self.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (type(self), *self._parts, self.shape)  # a copy's arrays would be writeable

    def scipy(self) -> Any:
        raise NotImplementedError

    def __repr__(self) -> str:
        blocks = " in blocks of {}x{}".format(*self.data.shape[1:]) if self.data.ndim > 1 else ""
        stored = f"{counted(self.nnz, 'number')} stored{blocks}, {in_bytes(self.nbytes)}"
        return f"<{type(self).__name__} {self.dtype}{list(self.shape)}: {stored}>"


class CSR(Compressed):
    """Compressed sparse rows. With more than two axes, all but the first count as its columns."""

    def scipy(self) -> csr_array:
        from scipy.sparse import csr_array

        return csr_array(self._parts, matrix_shape(self.shape), copy=True)


class BSR(Compressed):
    """The same, of blocks: `data` is [block, row, column], and `indices` and `indptr` count in blocks."""

    @property
    def block(self) -> tuple[int, int]:
        return self.data.shape[1], self.data.shape[2]

    def scipy(self) -> bsr_array:
        from scipy.sparse import bsr_array

        return bsr_array(self._parts, self.shape, copy=True)


def _rebuilt(kind: type[Compressed], data: np.ndarray, indices: Any, indptr: Any, shape: Shape) -> Compressed:
    (rows, columns), (r, c) = matrix_shape(shape), data.shape[1:] or (1, 1)
    return kind._trusted(*checked_parts(data, indices, indptr, (rows // r, columns // c), spare=False), shape)


def matrix_shape(shape: Shape) -> tuple[int, int]:
    return shape[0], math.prod(shape[1:])


def as_floats(array: Any, what: str) -> np.ndarray:
    """float64 if it is that already, and otherwise float32."""
    if type(array) is np.ndarray and array.dtype == _FLOAT and array.flags.c_contiguous and array.flags.aligned:
        return array  # what follows takes as long as a small product
    with bad_arguments(f"take {what} as an array"):
        given = np.asarray(array)
    if given.dtype.kind not in "fiub":
        raise WorkbenchError(f"{what} must be an array of real numbers, not a {type(array).__name__} of {given.dtype}.")
    return np.require(given, np.float64 if given.dtype.kind == "f" and given.itemsize > 4 else np.float32, ["C", "A"])


def as_indices(array: Any, what: str) -> np.ndarray:
    with bad_arguments(f"take {what} as an array"):
        given = np.asarray(array)
    if given.dtype.kind not in "iu" and given.size:
        raise WorkbenchError(f"{what} must be whole numbers, not {given.dtype}.")
    return given if given.size else given.astype(np.int32)


def check_shape(shape: Any) -> Shape:
    sizes = as_indices(shape, "a shape")
    if sizes.ndim != 1 or len(sizes) < 2 or sizes.min() < 0:
        raise WorkbenchError(f"A sparse array's shape is two or more sizes, none negative, not {shape!r:.200}.")
    if max(matrix_shape(checked := tuple(sizes.tolist()))) > MOST:
        raise WorkbenchError(f"The shape {checked} is past the limit of {MOST:,} rows or columns.")
    return checked


def from_parts(data: Any, indices: Any, indptr: Any, shape: Shape, *, spare: bool = False) -> CSR:
    """With `spare`, there may be entries past the last row's end, which are ignored."""
    values = as_floats(data, "data")
    if values.ndim != 1:
        raise WorkbenchError(f"data must be a vector, and has shape {values.shape}.")
    return CSR._trusted(*checked_parts(values, indices, indptr, matrix_shape(shape), spare), shape)


def checked_parts(
    data: np.ndarray, indices: Any, indptr: Any, extents: tuple[int, int], spare: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Copies, with each row sorted and its duplicates added up."""
    (rows, columns), places, starts = extents, as_indices(indices, "indices"), as_indices(indptr, "indptr")
    if places.shape != data.shape[:1] or len(data) > MOST:
        raise WorkbenchError(f"indices has shape {places.shape}, and there are {len(data):,} entries in data.")
    if starts.shape != (rows + 1,):
        raise WorkbenchError(f"indptr must have {rows + 1:,} numbers for {rows:,} rows, and has shape {starts.shape}.")
    starts, end = starts.astype(np.int64), int(starts[-1])
    if starts[0] != 0 or (starts[1:] < starts[:-1]).any() or end > len(data) or (end < len(data) and not spare):
        raise WorkbenchError(f"indptr must rise from 0 to the {len(data):,} entries and never fall, and is {starts}.")
    data, places = data[:end].copy(), places[:end].astype(np.int64 if places.itemsize > 4 else places.dtype)
    if end and (places.min() < 0 or places.max() >= columns):
        entry = int(np.argmax((places < 0) | (places >= columns)))
        raise WorkbenchError(f"indices[{entry}] is {places[entry]}, outside the {columns:,} columns.")
    places, falls = places.astype(np.int32, copy=False), np.zeros(end + 1, bool)
    falls[1:-1] = places[1:] <= places[:-1]
    falls[starts] = False
    if falls.any():
        keys = np.repeat(np.arange(rows) * columns, np.diff(starts)) + places
        keys, data = added_up(keys, data)
        places, starts = (keys % columns).astype(np.int32), np.searchsorted(keys, np.arange(rows + 1) * columns)
    return data, places, starts.astype(np.int32)


def added_up(keys: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct keys in order, and the sum of each one's values."""
    order = np.argsort(keys, kind="stable")
    distinct, firsts = np.unique(keys[order], return_index=True)
    return distinct, np.add.reduceat(values[order], firsts) if len(keys) else values.copy()


def from_scipy(matrix: Any, shape: Shape) -> CSR:
    """Of a csr_array that scipy made for us, and that nothing else holds."""
    if matrix.nnz > MOST:
        raise WorkbenchError(f"The result is past the limit of {MOST:,} entries.")
    matrix.sum_duplicates()
    return CSR._trusted(matrix.data.copy(), matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32), shape)
