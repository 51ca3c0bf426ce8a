"""A pruned weight: a scipy.sparse matrix that stands in a graph as an ordinary tensor."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class SparseWeight(ir.LazyTensor):
    """`matrix` has a row for each index of the weight's first axis."""

    def __init__(self, weight: np.ndarray) -> None:
        dtype, shape = weight.dtype, weight.shape
        self.matrix = matrix = to_csr(weight.reshape(len(weight), -1))
        super().__init__(
            lambda: ir.Tensor(matrix.toarray().astype(dtype, copy=False).reshape(shape)),
            ir.DataType.from_numpy(dtype),
            ir.Shape(shape),
        )


def to_csr(matrix: np.ndarray) -> csr_array:
    from scipy.sparse import csr_array

    # scipy.sparse has no 16-bit floats; float32 holds them exactly.
    return csr_array(matrix.astype(np.float32) if matrix.itemsize < 4 else matrix)
