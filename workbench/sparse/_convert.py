"""Making sparse arrays, from NumPy, from scipy.sparse, or from their three parts."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench._errors import WorkbenchError, bad_arguments
from workbench.sparse._arrays import (
    BSR,
    CSR,
    Compressed,
    as_floats,
    as_indices,
    check_shape,
    checked_parts,
    from_parts,
    matrix_shape,
)


def csr(source: Any, shape: Sequence[int] | None = None) -> CSR:
    """From a dense array, a scipy.sparse matrix, a BSR, or `(data, indices, indptr)` with a `shape`.

    Rows are sorted, and duplicates are added up. float64 stays, and any other type becomes float32.
    """
    if isinstance(source, tuple):
        data, indices, indptr = _three(source, shape)
        return from_parts(data, indices, indptr, check_shape(shape))
    if isinstance(source, CSR):
        array = source
    elif isinstance(source, BSR) or is_scipy(source):
        matrix = _scipy_csr(source)
        array = from_parts(matrix.data, matrix.indices, matrix.indptr, check_shape(matrix.shape), spare=True)
    else:
        dense = as_floats(source, "The source")
        rows, columns = matrix_shape(check_shape(dense.shape))
        keys = np.flatnonzero(dense)
        starts = np.searchsorted(keys, np.arange(rows + 1) * columns)
        array = from_parts(dense.ravel()[keys], keys % max(columns, 1), starts, dense.shape)
    if shape is not None and check_shape(shape) != array.shape:
        raise WorkbenchError(f"The source has shape {array.shape}, not {tuple(shape)}.")
    return array


def bsr(source: Any, block: Sequence[int] | None = None, shape: Sequence[int] | None = None) -> BSR:
    """The same in blocks of (rows, columns). A block is stored whole if any of it is.

    Three parts, with data as [block, row, column], need no `block`, and nor does a source that has blocks.
    """
    if isinstance(source, BSR) or (is_scipy(source) and source.format == "bsr"):
        source, shape = (source.data, source.indices, source.indptr), source.shape if shape is None else shape
    if isinstance(source, tuple):
        data, indices, indptr = _three(source, shape)
        if (values := as_floats(data, "data")).ndim != 3:
            raise WorkbenchError(f"data must be [block, row, column], and has shape {values.shape}.")
        extents = _in_blocks(whole := check_shape(shape), values.shape[1:])
        array = BSR._trusted(*checked_parts(values, indices, indptr, extents, spare=False), whole)
        if block is None or np.array_equal(block, array.block):
            return array
        (source := array.scipy().tocsr()).eliminate_zeros()
    plain = csr(source, shape)
    _in_blocks(plain.shape, block)
    return bsr(plain.scipy().tobsr(tuple(np.ravel(block).tolist())))  # type: ignore[arg-type]


def is_scipy(source: Any) -> bool:
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(source)


def is_sparse(source: Any) -> bool:
    return isinstance(source, Compressed) or (not isinstance(source, np.ndarray) and is_scipy(source))


def _scipy_csr(matrix: Any) -> Any:
    """scipy's conversions are native code too, and trust a matrix that its maker may have edited."""
    if isinstance(matrix, BSR) or matrix.format == "bsr":
        return bsr(matrix).scipy().tocsr()
    if matrix.format == "csc":
        turned = from_parts(matrix.data, matrix.indices, matrix.indptr, check_shape(matrix.shape[::-1]), spare=True)
        return turned.scipy().T.tocsr()
    with bad_arguments("take this scipy.sparse matrix"):
        if matrix.format == "coo":  # its duplicates are added up as floats
            matrix = type(matrix)((as_floats(matrix.data, "data"), matrix.coords), matrix.shape)
        return matrix.tocsr()


def _three(parts: tuple[Any, ...], shape: Any) -> tuple[Any, ...]:
    if len(parts) != 3 or shape is None:
        raise WorkbenchError("A tuple is taken for (data, indices, indptr), which needs shape= too.")
    return parts


def _in_blocks(shape: tuple[int, ...], block: Any) -> tuple[int, int]:
    sizes = as_indices(() if block is None else block, "block")
    if sizes.shape != (2,) or sizes.min() < 1 or len(shape) != 2 or (shape % sizes).any():
        raise WorkbenchError(f"block must be two sizes that divide the matrix's, which is {shape}, not {block!r:.80}.")
    return shape[0] // int(sizes[0]), shape[1] // int(sizes[1])
