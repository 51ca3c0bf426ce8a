from __future__ import annotations

import math

import onnx_ir as ir

from workbench.constants._recipe import Recipe
from workbench.graph._layers import LAYER_OPS
from workbench.graph._nodes import constant, is_op, required
from workbench.passes._affine import WIDE, absorb, absorbing_layer, bias_of
from workbench.passes._driver import Declined, Outcome, Pass, Rewritten
from workbench.passes._editor import Editor


def fold_bias(node: ir.Node, editor: Editor) -> Outcome:
    """Fold the Add of a per-channel constant into the bias of a Conv or Gemm.

    A two-dimensional MatMul becomes a Gemm.
    """
    if not is_op(node, "Add"):
        return None
    for side in (0, 1):
        producer, addend = required(node, side).producer(), constant(node.inputs[1 - side])
        if producer is not None and is_op(producer, *LAYER_OPS) and addend is not None:
            return _fold(producer, node, addend, editor)
    return None


def _fold(producer: ir.Node, add: ir.Node, addend: Recipe, editor: Editor) -> Outcome:
    if isinstance(layer := absorbing_layer(producer, add, editor), Declined):
        return layer
    # The output has as many axes as the weight, channels second. Broadcasting aligns the last ones.
    rank, size = len(layer.weight.shape), math.prod(addend.shape)
    aligned = (1,) * (rank - len(addend.shape)) + addend.shape
    if len(aligned) > rank or size not in (1, layer.channels) or aligned[1] != size:
        return Declined(f"a constant of shape {list(addend.shape)} is not one number for each channel")
    bias = bias_of(layer) + addend.cast(WIDE).reshape(size)
    absorb(layer, add, editor, bias)
    return Rewritten(f"folded into '{layer.name}'")


FOLD_BIAS = Pass("fold-bias", fold_bias)
