"""The operators. On arrays they compute at once, and on placeholders they build a graph.

A sparse operand may be ours or scipy's. `backend` is "cpu" for generated code, or "interpreter" for scipy.sparse, which
also takes over wherever an operand is float64.
"""

from __future__ import annotations

import functools
import math
import numbers
from typing import Any

import numpy as np

from workbench._errors import WorkbenchError, bad_arguments, check_choice
from workbench.backends.cpu._target import Target, host_target
from workbench.graph._sparse_ops import DENSE, SPARSE, SPARSE_OPS
from workbench.sparse._arrays import CSR, Compressed, Shape, as_floats
from workbench.sparse._convert import csr, is_sparse
from workbench.sparse._engine import Engine, result_shape
from workbench.sparse._graph import Tensor


def csrmv(a: Any, x: Any, bias: Any = None, *, backend: str = "cpu") -> Any:
    """A x + bias, for a sparse A [m, k], a vector x [k] or [k, 1], and a bias [m]."""
    if (x := operand("csrmv", x, DENSE)).shape[1:] not in ((), (1,)):
        raise WorkbenchError(f"csrmv takes a vector, not {x.shape}. For a matrix there is csrmm.")
    return _product("csrmv", "SparseMatMul", [a, x], 0, bias, backend)


def csrmm(a: Any, b: Any, bias: Any = None, *, backend: str = "cpu") -> Any:
    """A B + bias, for a sparse A [m, k], a dense B [k, n], and a bias for each **row**, [m]."""
    return _product("csrmm", "SparseMatMul", [a, b], 0, bias, backend)


def dense(x: Any, weight: Any, bias: Any = None, *, backend: str = "cpu") -> Any:
    """X W' + bias, for X [m, k] and W [n, k], of which one is sparse, and a bias for each **column**, [n]."""
    if _is_sparse(x) == _is_sparse(weight):
        raise WorkbenchError("dense takes one sparse operand and one dense one. For two sparse ones there is matmul.")
    return _product("dense", "SparseDense" if _is_sparse(x) else "DenseSparse", [x, weight], 1, bias, backend)


def relu(a: Any, *, backend: str = "cpu") -> Any:
    """The pattern stays, so a negative entry becomes a stored zero."""
    return _apply("relu", "SparseRelu", [a], backend)


def batch_norm(
    a: Any, scale: Any, bias: Any, mean: Any, variance: Any, epsilon: float = 1e-5, *, backend: str = "cpu"
) -> Any:
    """Normalise the stored entries by their channel, which is the second axis.

    **The zeros that are not stored stay zero.** A dense batch normalisation would shift each to
    `bias - mean * scale / sqrt(variance + epsilon)`, and leave nothing sparse.
    """
    if any(isinstance(each, Tensor) for each in (scale, bias, mean, variance)):
        raise WorkbenchError("batch_norm takes its statistics as arrays, not as placeholders.")
    scale, bias, mean, variance = (as_floats(each, "A statistic") for each in (scale, bias, mean, variance))
    if not scale.shape == bias.shape == mean.shape == variance.shape:
        raise WorkbenchError("batch_norm takes a scale, a bias, a mean and a variance of one shape.")
    with bad_arguments("take epsilon as a number"), np.errstate(all="ignore"):
        gain = scale / np.sqrt(variance + float(epsilon))
    return _apply("batch_norm", "SparseScale", [a, gain, bias - mean * gain], backend)


def flatten(a: Any, axis: int = 1, *, backend: str = "cpu") -> Any:
    """As ONNX's Flatten: a matrix whose rows are the axes before `axis`."""
    shape = (a := operand("flatten", a, SPARSE)).shape
    if not isinstance(axis, numbers.Integral) or abs(axis) > len(shape):
        raise WorkbenchError(f"axis must be from {-len(shape)} to {len(shape)}, not {axis!r}.")
    return _apply("flatten", "SparseFlatten", [a], backend, (math.prod(shape[:axis]), math.prod(shape[axis:])))


def transpose(a: Any, *, backend: str = "cpu") -> Any:
    """Of a sparse matrix."""
    return _apply("transpose", "SparseTranspose", [a], backend)


def add(a: Any, b: Any, *, backend: str = "cpu") -> Any:
    """Of two sparse arrays. The pattern is the union of theirs, and entries that cancel stay as stored zeros."""
    return _apply("add", "SparseAdd", [a, b], backend)


def multiply(a: Any, b: Any, *, backend: str = "cpu") -> Any:
    """Element by element, of two sparse arrays. The pattern is the intersection of theirs."""
    return _apply("multiply", "SparseMul", [a, b], backend)


def matmul(a: Any, b: Any, *, backend: str = "cpu") -> Any:
    """The sparse product of two sparse matrices."""
    return _apply("matmul", "SparseProduct", [a, b], backend)


def engine_for(backend: str, *operands: Any) -> Engine:
    check_choice("backend", backend, ("cpu", "interpreter"))
    return native_engine() if backend == "cpu" and all(each.dtype == np.float32 for each in operands) else Engine()


def operand(what: str, given: Any, kind: str, blocks: bool = False) -> Any:
    if _is_sparse(given) != (kind == SPARSE):
        wanted = "a sparse array, as from wb.sparse.csr," if kind == SPARSE else "a dense array"
        raise WorkbenchError(f"{what} takes {wanted} where it was given a {type(given).__name__}.")
    if isinstance(given, (Tensor, Compressed if blocks else CSR)):
        return given
    return csr(given) if kind == SPARSE else as_floats(given, f"An operand of {what}")


@functools.cache
def native_engine(isa: str | Target | None = None) -> Engine:
    from workbench.sparse.native._engine import NativeEngine  # loads LLVM

    return NativeEngine(host_target(isa))


def _is_sparse(given: Any) -> bool:
    return given.is_sparse if isinstance(given, Tensor) else is_sparse(given)


def _product(what: str, op_type: str, factors: list[Any], biased: int, bias: Any, backend: str) -> Any:
    """The bias runs along the first axis of the factor that is `biased`."""
    kinds = SPARSE_OPS[op_type].operands
    factors = [operand(what, each, kind, blocks=True) for each, kind in zip(factors, kinds, strict=False)]
    bias = np.zeros(factors[biased].shape[:1], np.float32) if bias is None else bias
    return _run(what, op_type, [*factors, operand(what, bias, DENSE)], backend)


def _apply(what: str, op_type: str, given: list[Any], backend: str, wanted: Shape = ()) -> Any:
    operands = [operand(what, each, kind) for each, kind in zip(given, SPARSE_OPS[op_type].operands, strict=True)]
    return _run(what, op_type, operands, backend, wanted)


def _run(what: str, op_type: str, operands: list[Any], backend: str, wanted: Shape = ()) -> Any:
    shape = result_shape(what, op_type, operands, wanted)
    if any(isinstance(each, Tensor) for each in operands):
        return Tensor(shape, SPARSE_OPS[op_type].result == SPARSE, _op_type=op_type, _operands=tuple(operands))
    return engine_for(backend, *operands).run(op_type, operands, shape)
