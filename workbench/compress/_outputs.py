"""What a model's outputs are, to judge by the nodes that give them."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from workbench.graph._nodes import constant, is_op, required

_RESHAPING = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_SCALING = ("Add", "Cast", "DequantizeLinear", "Mul", "QuantizeLinear")
_SCORING = ("Gemm", "LogSoftmax", "MatMul", "Softmax")
_POOLING = ("AveragePool", "Conv", "GlobalAveragePool")
_EMBEDDING = ("Div", "Gather", "LayerNormalization", "LpNormalization", "ReduceMean", "RMSNormalization", "Tanh")


def maker_of(value: ir.Value, scaled: bool = False) -> ir.Node | None:
    """The last node that does more than reshape it, or than scale and shift it too."""
    while node := value.producer():
        varying = [each for each in node.inputs if each and not constant(each)]
        if is_op(node, *_RESHAPING):
            value = required(node, 0)
        elif scaled and is_op(node, *_SCALING) and len(varying) == 1:
            value = varying[0]
        else:
            break
    return node


def vectors(output: np.ndarray) -> np.ndarray:
    """Along its last axis, less those of size 1 that a pool leaves."""
    while output.ndim > 2 and output.shape[-1] == 1:
        output = output[..., 0]
    return output.reshape(-1, output.shape[-1] or 1) if output.ndim else output.reshape(1, 1)


def comparison_for(value: ir.Value, example: np.ndarray) -> str | None:
    """Scores are compared by their top answers, and embeddings by their directions. Nothing is known of others."""
    if example.dtype.kind != "f":
        return "equal"
    node, rows = maker_of(value, scaled=True), vectors(example)
    if rows.shape[1] < 2 or node is None:
        return None
    if is_op(node, *_POOLING):
        return "top" if len(rows) == len(example) else None
    if is_op(node, *_SCORING):
        return "top" if example.ndim < 4 or len(rows) == len(example) else None
    return "cosine" if is_op(node, *_EMBEDDING) and example.ndim < 4 else None
