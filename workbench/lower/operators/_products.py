"""Matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable

import onnx_ir as ir

from workbench.lower._contract import multiply, multiply_integers, noting
from workbench.lower._fusion import Fusion, V
from workbench.lower._operands import Elements, Operand, require
from workbench.lower.operators._quantising import quantised, with_parameters
from workbench.lower.operators._table import floats, lowers


def _matmul_by(f: Fusion, product: Callable[[V, V], Elements], a: V, b: V) -> Elements:
    """As NumPy treats vectors."""
    require(a.shape and b.shape, "an operand is a scalar")
    row, column = len(a.shape) == 1, len(b.shape) == 1
    y = product(f.reshape(a, (1, *a.shape)) if row else a, f.reshape(b, (*b.shape, 1)) if column else b)
    y = noting(y, of_tokens=len(a.shape) > 2)
    return f.reshape(y, (*y.shape[:-2], *y.shape[-2:-1] * (not row), *y.shape[-1:] * (not column)))


@lowers("MatMul")
def _matmul(f: Fusion, _: ir.Node, a: Operand, b: Operand) -> Elements:
    floats(a, b)
    return _matmul_by(f, lambda x, y: multiply(f, x, y), a, b)


@lowers("MatMulInteger")
def _matmul_integer(
    f: Fusion, _: ir.Node, a: Operand, b: Operand, zero_a: Operand | None = None, zero_b: Operand | None = None
) -> Elements:
    left, right = with_parameters(f, a, None, zero_a, -2), with_parameters(f, b, None, zero_b, -1)
    return _matmul_by(f, lambda x, y: multiply_integers(f, x, y), left, right)


@lowers("QLinearMatMul")
def _qlinear_matmul(f: Fusion, node: ir.Node, *inputs: Operand) -> Elements:
    a, scale_a, zero_a, b, scale_b, zero_b, scale, zero = inputs
    left, right = with_parameters(f, a, scale_a, zero_a, -2), with_parameters(f, b, scale_b, zero_b, -1)
    require(math.prod(scale.shape) == math.prod(zero.shape) == 1, "its result has more than one scale")
    return quantised(f, _matmul(f, node, left, right), f.reshape(scale, ()), f.reshape(zero, ()), zero.dtype)


@lowers("Gemm")
def _gemm(f: Fusion, node: ir.Node, a: Operand, b: Operand, c: Operand | None = None) -> Elements:
    floats(a, b, c)
    require(len(a.shape) == len(b.shape) == 2, "its operands are not matrices")
    a, b = (f.transpose(x, (1, 0)) if node.attributes.get_int(f"trans{s}", 0) else x for s, x in (("A", a), ("B", b)))
    alpha, beta = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
    y = f.map(lambda y: y if alpha == 1 else y * alpha, multiply(f, a, b))
    return f.map(lambda y, c: y + (c if beta == 1 else c * beta), y, c) if c and beta else y
