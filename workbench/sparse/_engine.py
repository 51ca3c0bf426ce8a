"""The sparse operators in scipy.sparse: the interpreter's engine, and the interface of the native one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench._errors import WorkbenchError
from workbench.graph._sparse_ops import DENSE, SPARSE_OPS
from workbench.sparse._arrays import CSR, MOST, Compressed, Shape, from_scipy, matrix_shape

Compute = Callable[[CSR, CSR], CSR]  # for operands with the patterns that it was assembled from
_COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "SparseAdd": lambda a, b: a + b,
    "SparseMul": lambda a, b: a.multiply(b),
    "SparseProduct": lambda a, b: a @ b,
}


class Engine:
    name = "scipy.sparse"

    def run(self, op_type: str, operands: list[Any], shape: Shape) -> Any:
        """For operands whose shapes have been checked."""
        a, *others = operands
        match op_type:
            case "SparseMatMul":
                return self.multiply(a, others[0].reshape(a.shape[1], math.prod(shape[1:])), others[1]).reshape(shape)
            case "SparseDense":
                return self.multiply(a, np.ascontiguousarray(others[0].T), np.zeros(shape[0], a.dtype)) + others[1]
            case "DenseSparse":
                return np.ascontiguousarray(self.multiply(others[0], np.ascontiguousarray(a.T), others[1]).T)
            case "SparseRelu":
                return self.relu(a)
            case "SparseScale":
                return self.scale(a, *others)
            case "SparseFlatten":
                return self.flatten(a, shape)
            case "SparseTranspose":
                return self.transpose(a)
        return self.evaluate(op_type, a, others[0], shape)

    def multiply(self, a: Compressed, b: np.ndarray, bias: np.ndarray) -> np.ndarray:
        return a.scipy() @ b + bias[:, None]

    def relu(self, a: CSR) -> CSR:
        return a.with_data(np.maximum(a.data, 0))

    def scale(self, a: CSR, scale: np.ndarray, shift: np.ndarray) -> CSR:
        channels = a.indices // max(1, math.prod(a.shape[2:]))
        return a.with_data(a.data * scale[channels] + shift[channels])

    def flatten(self, a: CSR, shape: Shape) -> CSR:
        return from_scipy(a.scipy().reshape(shape).tocsr(), shape)

    def transpose(self, a: CSR) -> CSR:
        return from_scipy(a.scipy().T.tocsr(), a.shape[::-1])

    def assemble(self, op_type: str, a: CSR, b: CSR, shape: Shape) -> tuple[CSR, Compute]:
        """The pattern of the result, as ones or any other values, and a way to fill it."""
        combine = _COMBINE[op_type]
        pattern = from_scipy(combine(*(x.with_data(np.ones(x.nnz)).scipy() for x in (a, b))).tocsr(), shape)
        rows = np.repeat(np.arange(shape[0]), np.diff(pattern.indptr))

        def compute(a: CSR, b: CSR) -> CSR:
            result = combine(a.scipy(), b.scipy()).tocsr()  # it has dropped the values that cancel
            result.sort_indices()
            return pattern.with_data(result[rows, pattern.indices] if len(rows) else np.empty(0, result.dtype))

        return pattern, compute

    def evaluate(self, op_type: str, a: CSR, b: CSR, shape: Shape) -> CSR:
        return self.assemble(op_type, a, b, shape)[1](a, b)

    def scatter(
        self, y: np.ndarray, x: np.ndarray, weights: np.ndarray, pairs: np.ndarray, starts: np.ndarray
    ) -> np.ndarray:
        """For each tap, and each of its pairs: y[output] += x[input] @ weights[tap]. It may overwrite `y`."""
        for matrix, own in zip(weights, np.split(pairs, starts[1:-1]), strict=True):
            y[own[:, 1]] += x[own[:, 0]] @ matrix  # one tap's outputs are distinct
        return y


def result_shape(what: str, op_type: str, operands: list[Any], wanted: Shape = ()) -> Shape:
    return _checked_shape(what, op_type, *[each.shape for each in operands], wanted)


@functools.lru_cache(maxsize=1024)
def _checked_shape(what: str, op_type: str, *shapes: Shape) -> Shape:
    try:
        shape = SPARSE_OPS[op_type].shape(*shapes)
    except ValueError as error:
        raise WorkbenchError(f"Cannot run {what}: {error}.") from error
    if max(matrix_shape(shape)) > MOST or (SPARSE_OPS[op_type].result == DENSE and math.prod(shape) > 2**34):
        raise WorkbenchError(f"Cannot run {what}: a result of shape {shape} is past the limit.")
    return shape
