"""Matrix products with transposes, scales or quantisation fused in."""

from __future__ import annotations

from onnx_ir import DataType, Value

from workbench.graph._nodes import static_shape
from workbench.passes.fused._table import expands
from workbench.passes.fused._writer import Writer, ranked, require


@expands("FusedMatMul")
def _fused_matmul(
    w: Writer,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    y = w("MatMul", _turned(w, a, transA, transBatchA), _turned(w, b, transB, transBatchB))
    return y if alpha == 1 else w("Mul", y, alpha)


def _turned(w: Writer, x: Value, matrix: int, batch: int) -> Value:
    """With `batch` the rows are the first axis, and have to go behind the batch's."""
    if not (matrix or batch) or ranked(x) < 2:
        return x
    *outer, columns = range(ranked(x))
    rows = outer.pop(0 if batch else -1)
    return w("Transpose", x, perm=[*outer, columns, rows] if matrix else [*outer, rows, columns])


@expands("MatMulIntegerToFloat")
def integer_product(
    w: Writer,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None,
    b_zero: Value | None,
    bias: Value | None,
) -> Value:
    require(all(static_shape(x) in ((), (1,)) for x in (a_scale, a_zero) if x), "its input has more than one scale")
    require(w.dtype == DataType.FLOAT, "its sums may not fit its type")
    sums = w.cast(w("MatMulInteger", a, b, a_zero, b_zero), w.dtype)
    return w.plus(w("Mul", sums, w("Mul", a_scale, b_scale)), bias)


@expands("DynamicQuantizeMatMul")
def _dynamic_product(w: Writer, a: Value, b: Value, b_scale: Value, b_zero: Value | None, bias: Value | None) -> Value:
    numbers, scale, zero = w.write("DynamicQuantizeLinear", [a], {}, results=3).outputs
    return integer_product(w, numbers, b, scale, b_scale, zero, b_zero, bias)
