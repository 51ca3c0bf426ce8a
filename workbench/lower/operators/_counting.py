"""Operators whose results follow from sizes. Where those are fixed, most have been folded into constants by now."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from workbench.graph._nodes import operand
from workbench.lower._formula import Expr, computed_as, element_for
from workbench.lower._fusion import Fusion
from workbench.lower._operands import Elements, Operand, require
from workbench.lower.operators._table import CASTS, declared_shape, lowers


def listed(f: Fusion, sizes: np.ndarray, dtype: DataType) -> Elements:
    """Sizes, for a node that computes with them."""

    def picked(place: Expr) -> Expr:
        found = place.like(sizes.flat[0])
        for at, size in enumerate(sizes.flat[1:], 1):
            found = place.like(size).where(place.equals(at), found)
        return found.to(element_for(dtype))

    return f.reshape(f.counted(sizes.size, picked, dtype), sizes.shape)


@lowers("Range")
def _range(f: Fusion, node: ir.Node, start: Operand, _: Operand, step: Operand) -> Elements:
    require(start.dtype in (DataType.INT32, DataType.INT64), "the kernel counts in integers")
    require(shape := declared_shape(node), "its shapes are not known before it runs")
    places = f.counted(shape[0], lambda place: place.to(element_for(start.dtype)), start.dtype)
    return f.map(lambda place, start, step: place * step + start, places, start, step, dtype=start.dtype)


@lowers("ConstantOfShape")
def _constant_of_shape(f: Fusion, node: ir.Node, _: Operand) -> Elements:
    value = node.attributes.get_tensor("value") or ir.tensor(np.float32(0))
    require((dtype := computed_as(value.dtype)) in CASTS and value.size == 1, "there is no kernel for its type")
    return f.filled(value.numpy().item(), declared_shape(node), dtype)


@lowers("Trilu")
def _trilu(f: Fusion, node: ir.Node, x: Operand, shift: Operand | None = None) -> Elements:
    require(x.dtype in CASTS and len(x.shape) >= 2, "there is no kernel for its type")
    require(not operand(node, 1) or (shift and shift.shape in ((), (1,))), "its k is not one number")
    rows, columns = (f.counted(size, lambda place: place, DataType.INT64) for size in x.shape[-2:])
    upper = node.attributes.get_int("upper", 1)

    def kept(x: Expr, row: Expr, column: Expr, shift: Expr) -> Expr:
        return x.where(column - row >= shift if upper else column - row <= shift, 0)

    shift = shift or Elements.number(0, DataType.INT64)
    return f.map(kept, x, f.reshape(rows, (*rows.shape, 1)), columns, shift, dtype=x.dtype)
