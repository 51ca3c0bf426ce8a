"""The operators of a stickified graph, for the interpreter.

This simulates the accelerator's storage, not its arithmetic: every value is really held in pages of DLFloat16, and
an operator computes in float32 and rounds once.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from workbench.backends.reference._operators import conv, gemm, matmul
from workbench.constants._elementwise import Array, Operator, apply
from workbench.constants._recipe import from_array
from workbench.constants._sticks import Geometry, stick, unstick
from workbench.constants._stream import materialize
from workbench.graph._sticks import FROM_HWCK, STANDARD_OPS, STICK, STICKIFIED_CONSTANT, UNSTICK

_PRODUCTS: dict[str, Operator] = {
    "Conv": lambda x, w, b=None, **window: conv(x, w.transpose(FROM_HWCK), b, **window),
    "Gemm": gemm,
    "MatMul": matmul,
}


@dataclass(frozen=True)
class Sticks:
    pages: Array
    geometry: Geometry
    clamped: int = 0


def stick_operator(op_type: str) -> Operator:
    conversions: dict[str, Operator] = {STICK: _stick, UNSTICK: _unstick, STICKIFIED_CONSTANT: _constant}
    return conversions.get(op_type) or functools.partial(_on_sticks, STANDARD_OPS[op_type])


def _stick(x: Array, *, layout: str) -> Sticks:
    pages, clamps = stick(from_array(x), layout)
    return Sticks(materialize(pages), Geometry(layout, x.shape), clamps.count())


def _unstick(x: Sticks) -> Array:
    return materialize(unstick(from_array(x.pages), x.geometry))


def _constant(pages: Array, *, layout: str, shape: Sequence[int]) -> Sticks:
    return Sticks(pages, Geometry(layout, tuple(shape)))


def _on_sticks(op_type: str, *operands: Any, layout: str, **attributes: Any) -> Sticks:
    arrays = [_unstick(operand) if isinstance(operand, Sticks) else operand for operand in operands]
    if op_type in _PRODUCTS:
        return _stick(_PRODUCTS[op_type](*arrays, **attributes), layout=layout)
    return _stick(apply(op_type, arrays, attributes, ir.DataType.FLOAT), layout=layout)
