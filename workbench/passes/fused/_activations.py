"""The kinds of Gelu."""

from __future__ import annotations

import math

from onnx_ir import Value

from workbench.passes.fused._table import expands
from workbench.passes.fused._writer import Writer

_GELU_OPSET = 20


@expands("Gelu")
@expands("BiasGelu")
def _gelu(w: Writer, x: Value, bias: Value | None) -> Value:
    x = w.plus(x, bias)
    return w("Gelu", x) if w.opset >= _GELU_OPSET else _gated(w, x, w("Erf", w("Mul", x, math.sqrt(0.5))))


@expands("FastGelu")
def _fast_gelu(w: Writer, x: Value, bias: Value | None) -> Value:
    x = w.plus(x, bias)
    if w.opset >= _GELU_OPSET:
        return w("Gelu", x, approximate="tanh")
    slope = math.sqrt(2 / math.pi)
    cubic = w("Mul", x, w("Add", w("Mul", w("Mul", x, x), 0.044715 * slope), slope))
    return _gated(w, x, w("Tanh", cubic))


@expands("QuickGelu")
def _quick_gelu(w: Writer, x: Value, *, alpha: float = 1.702) -> Value:
    return w("Mul", x, w("Sigmoid", x if alpha == 1 else w("Mul", x, alpha)))


def _gated(w: Writer, x: Value, gate: Value) -> Value:
    """The gate runs from -1, which is shut, to 1."""
    return w("Mul", w("Mul", x, 0.5), w("Add", gate, 1.0))
