"""The sparse operators on generated code: allocating what each routine needs, and calling it."""

from __future__ import annotations

import itertools
import math

import numpy as np

from workbench._errors import WorkbenchError
from workbench._progress import progress
from workbench.backends.cpu._layout import LINE
from workbench.backends.cpu._target import Target
from workbench.sparse._arrays import BSR, CSR, MOST, Compressed, Shape, matrix_shape
from workbench.sparse._engine import Compute, Engine
from workbench.sparse.native import _dense_results, _merge, _product, _unary

_REUSE = 4  # a row of the dense operand must be read this often for a packed copy of it to pay
_SPARE = 2**24  # entries that a product may set aside beyond those that it has made


def _floats(*shape: int) -> np.ndarray:
    return np.empty(shape, np.float32)


def _indices(*shape: int) -> np.ndarray:
    return np.empty(shape, np.int32)


class NativeEngine(Engine):
    """For float32."""

    name = "native, sparse"

    def __init__(self, target: Target) -> None:
        self._target = target

    def multiply(self, a: Compressed, b: np.ndarray, bias: np.ndarray) -> np.ndarray:
        (r, c), (k, n), rows = a.block if isinstance(a, BSR) else (1, 1), b.shape, a.shape[0]
        y = _floats(rows, n)
        if y.size:
            packs = n >= LINE and len(a._parts[1]) * c >= _REUSE * k
            panel = _floats(_dense_results.panel_floats(k) + LINE if packs else 0)
            _dense_results.multiply(
                self._target, *a._parts, rows // r, b, bias, y, panel, k=k, n=n, r=r, c=c, packs=packs
            )
        return y

    def relu(self, a: CSR) -> CSR:
        _unary.relu(self._target, a.data, a.nnz, data := _floats(a.nnz))
        return CSR._trusted(data, *a._parts[1:], a.shape)

    def scale(self, a: CSR, scale: np.ndarray, shift: np.ndarray) -> CSR:
        area = max(1, math.prod(a.shape[2:]))
        _unary.scale(self._target, a.data, a.indices, a.nnz, scale, shift, data := _floats(a.nnz), area=area)
        return CSR._trusted(data, *a._parts[1:], a.shape)

    def flatten(self, a: CSR, shape: Shape) -> CSR:
        if shape == matrix_shape(a.shape):
            return CSR._trusted(*a._parts, shape)
        indices, counts = _indices(a.nnz), np.zeros(shape[0] + 1, np.int32)
        _unary.flatten(self._target, a.indices, a.indptr, *matrix_shape(a.shape), shape[1], indices, counts[1:])
        return CSR._trusted(a._parts[0], indices, np.cumsum(counts, dtype=np.int32), shape)

    def transpose(self, a: CSR) -> CSR:
        data, indices, counts = _floats(a.nnz), _indices(a.nnz), np.zeros(a.shape[1] + 1, np.int32)
        _unary.count_columns(self._target, a.indices, a.nnz, counts[1:])
        indptr = np.cumsum(counts, dtype=np.int32)
        _unary.transpose(self._target, *a._parts, a.shape[0], indptr.copy(), data, indices)
        return CSR._trusted(data, indices, indptr, a.shape[::-1])

    def evaluate(self, op_type: str, a: CSR, b: CSR, shape: Shape) -> CSR:
        """Assembling and computing in one pass."""
        if op_type == "SparseProduct":
            return CSR._trusted(*self._product(a, b, values=True), shape)
        return CSR._trusted(*self._merge(a, b, op_type == "SparseAdd", values=True), shape)

    def assemble(self, op_type: str, a: CSR, b: CSR, shape: Shape) -> tuple[CSR, Compute]:
        union, is_product = op_type == "SparseAdd", op_type == "SparseProduct"
        places, indices, indptr = self._product(a, b, False) if is_product else self._merge(a, b, union, False)

        def compute(a: CSR, b: CSR) -> CSR:
            data = _floats(len(indices))
            if is_product:
                sums = np.zeros(shape[1], np.float32)
                _product.fill_product(self._target, *a._parts, *b._parts, shape[0], sums, data, indices, indptr)
            else:
                operands = (each.data if each.nnz else _floats(1) for each in (a, b))
                _merge.fill(self._target, *operands, places, len(data), data, union=union)
            return CSR._trusted(data, indices, indptr, shape)

        return CSR._trusted(np.zeros(len(indices), np.float32), indices, indptr, shape), compute

    def scatter(
        self, y: np.ndarray, x: np.ndarray, weights: np.ndarray, pairs: np.ndarray, starts: np.ndarray
    ) -> np.ndarray:
        channels, spare = y.shape[1], -y.shape[1] % self._target.lanes
        y, weights = (np.ascontiguousarray(_widened(each, spare)) for each in (y, weights))
        for matrix, (first, last) in zip(weights, itertools.pairwise(starts.tolist()), strict=True):
            own = pairs[first:last]
            _dense_results.scatter(self._target, y, x, matrix, own, len(own), depth=x.shape[1], width=y.shape[1])
        return np.ascontiguousarray(y[:, :channels])

    def _merge(self, a: CSR, b: CSR, union: bool, values: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        room = _within_limit(a.nnz + b.nnz if union else min(a.nnz, b.nnz) + 1)
        out, indices = _floats(room) if values else _indices(room, 2), _indices(room)
        indptr = np.zeros(a.shape[0] + 1, np.int32)
        _merge.merge(self._target, *a._parts, *b._parts, a.shape[0], out, indices, indptr, union=union, values=values)
        _resize(indptr[-1], out, indices)
        return out, indices, indptr

    def _product(self, a: CSR, b: CSR, values: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The size is not known, so it goes by runs of rows, each with room for the most that it could make."""
        rows, columns, words = a.shape[0], b.shape[1], _product.words_by_level(b.shape[1])
        _product.count_terms(self._target, a.indices, a.indptr, b.indptr, rows, columns, most := _indices(rows))
        ends, bounds = np.cumsum(most, dtype=np.int64), np.cumsum([0, *words], dtype=np.int32)
        scratch = np.zeros(columns * values, np.float32), np.zeros(bounds[-1], np.int64), bounds
        room = int(min(ends[-1], _SPARE)) if rows else 0  # for the first run, since resizing zeroes what it adds
        data, indices, indptr, first = _floats(room * values), _indices(room), np.zeros(rows + 1, np.int32), 0
        with progress("Multiplying", total=rows, unit=" rows", disable=not rows or ends[-1] <= _SPARE) as bar:
            while first < rows:
                before = ends[first] - most[first]
                last = max(first + 1, int(np.searchsorted(ends, before + _SPARE, "right")))
                _resize(_within_limit(indptr[first] + ends[last - 1] - before), indices, *[data] * values)
                operands = *a._parts, *b._parts, first, last, *scratch, data, indices, indptr
                _product.product(self._target, *operands, levels=len(words), values=values)
                bar.update(last - first)
                first = last
        _resize(indptr[-1], indices, *[data] * values)
        return data, indices, indptr


def _widened(array: np.ndarray, spare: int) -> np.ndarray:
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, spare)]) if spare else array


def _resize(length: int, *arrays: np.ndarray) -> None:
    """In place."""
    for array in arrays:
        array.resize((length, *array.shape[1:]), refcheck=False)


def _within_limit(entries: int) -> int:
    if entries > MOST:
        raise WorkbenchError(f"The result may be past the limit of {MOST:,} entries.")
    return int(entries)
