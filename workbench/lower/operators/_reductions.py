"""Reductions, and the normalisations that are made of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import onnx_ir as ir
from onnx_ir import DataType

from workbench.graph._nodes import is_used
from workbench.graph._permutations import inverse
from workbench.graph._sizes import Span
from workbench.lower._formula import Expr
from workbench.lower._fusion import Fusion
from workbench.lower._operands import Elements, Operand, require
from workbench.lower._program import Scan
from workbench.lower.operators._table import NUMBERS, axis_of, floats, known, lowers, opset_of


def _along(f: Fusion, x: Operand, axes: Iterable[int]) -> tuple[Elements, Callable[[Elements], Elements]]:
    """`x` with these axes as its last one, and the way back for something of that shape or for its reduction."""
    axes = sorted({axis_of(axis, len(x.shape)) for axis in axes})
    others = [axis for axis in range(len(x.shape)) if axis not in axes]
    outer, inner = ([x.shape[axis] for axis in each] for each in (others, axes))

    def back(y: Elements) -> Elements:
        shape = *outer, *(inner if y.shape[-1] != 1 else [1] * len(inner))
        return f.transpose(f.reshape(y, shape), inverse((*others, *axes)))

    return f.in_rows(f.reshape(f.transpose(x, (*others, *axes)), (*outer, math.prod(inner)))), back


def _mean(f: Fusion, rows: Elements) -> Elements:
    floats(rows)
    return f.map(lambda total: total / rows.shape[-1], f.reduce("+", rows))


@lowers("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum")
def _reduce(f: Fusion, node: ir.Node, x: Operand, _: Operand | None = None) -> Operand:
    axes, optional = known(node, "axes", 1, ()), node.attributes.get_int("noop_with_empty_axes", 0)
    if optional and not axes:
        return x
    require(x.dtype in NUMBERS, "there is no kernel for its type")
    rows, back = _along(f, x, axes or range(len(x.shape)))
    op = {"ReduceMax": "max", "ReduceMin": "min", "ReduceSum": "+"}.get(node.op_type)
    result = f.reduce(op, rows, x.dtype) if op else _mean(f, rows)
    if op in ("max", "min") and x.dtype == DataType.FLOAT:  # which pass a NaN by
        nans = f.reduce("max", f.map(lambda x: x.is_nan().to("int32"), rows, dtype=DataType.INT32), DataType.INT32)
        result = f.map(lambda y, nans: y.where(nans.equals(0), math.nan), result, nans)
    return back(result) if node.attributes.get_int("keepdims", 1) else f.reshape(result, result.shape[:-1])


@lowers("CumSum")
def _cumulative_sum(f: Fusion, node: ir.Node, x: Operand, _: Operand) -> Operand:
    axis, *others = known(node, "axis", 1)
    require(x.dtype in NUMBERS and not others, "there is no kernel for its type")
    axis, rank = axis_of(axis, len(x.shape)), len(x.shape)
    order, length = (*range(axis), *range(axis + 1, rank), axis), x.shape[axis]
    way = Span(length - 1, length, -1) if node.attributes.get_int("reverse", 0) else Span(0, length)
    rows = f.transpose(f.stored(f.plain(x), "sums it along rows, from memory"), order)
    source = f.reshape(f.slice(rows, -1, way), (math.prod(rows.shape[:-2]), math.prod(rows.shape[-2:-1]), length))
    group = f.start(rows.shape)
    sums = f.anchored(group, Scan(f.operand(group, source), bool(node.attributes.get_int("exclusive", 0))), x.dtype)
    return f.transpose(f.slice(sums, -1, way), inverse(order))


@lowers("GlobalAveragePool")
def global_average(f: Fusion, _: ir.Node, x: Operand) -> Elements:
    require(len(x.shape) > 2, "its input is no image")
    rows, back = _along(f, x, range(2, len(x.shape)))
    return back(_mean(f, rows))


@lowers("LogSoftmax", "Softmax")
def _softmax(f: Fusion, node: ir.Node, x: Operand) -> Elements:
    floats(x)
    flattens = opset_of(node) < 13
    axis = axis_of(node.attributes.get_int("axis", 1 if flattens else -1), len(x.shape))
    rows, back = _along(f, x, range(axis, len(x.shape) if flattens else axis + 1))
    shifted = f.map(Expr.__sub__, rows, f.reduce("max", rows))
    total = f.reduce("+", powers := f.map(lambda x: x.apply("exp_of_negative"), shifted))
    if node.op_type == "LogSoftmax":
        return back(f.map(lambda x, total: x - total.log(), shifted, total))
    return back(f.map(lambda x, total: x * (1 / total), powers, total))


@lowers("LayerNormalization", "RMSNormalization")
def _layer_norm(f: Fusion, node: ir.Node, x: Operand, gain: Operand, shift: Operand | None = None) -> Elements:
    floats(x, gain, shift)
    require(not any(map(is_used, node.outputs[1:])), "its statistics are needed too")
    epsilon, rank = node.attributes.get_float("epsilon", 1e-5), len(x.shape)
    rows, back = _along(f, x, range(axis_of(node.attributes.get_int("axis", -1), rank), rank))
    if node.op_type == "LayerNormalization":
        rows = f.map(Expr.__sub__, rows, _mean(f, rows))
    variance = _mean(f, f.map(lambda x: x * x, rows))
    normal = back(f.map(lambda x, variance: x * (1 / (variance + epsilon).sqrt()), rows, variance))
    return f.map(Expr.times_plus, normal, gain, shift) if shift else f.map(Expr.__mul__, normal, gain)
