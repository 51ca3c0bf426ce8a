from __future__ import annotations

import onnx_ir as ir

from workbench.constants._recipe import Recipe
from workbench.graph._layers import LAYER_OPS
from workbench.graph._nodes import constant, is_op, required
from workbench.passes._driver import Declined, Outcome, Pass, Rewritten
from workbench.passes._editor import Editor
from workbench.passes.rules._affine import absorb, absorbing_layer, bias_of, for_each_channel


def fold_bias(node: ir.Node, editor: Editor) -> Outcome:
    """Fold a per-channel Add into a Conv's or Gemm's bias.

    A two-dimensional MatMul becomes a Gemm so that it can take the bias.

    Declines a constant that varies along another axis than the channels, and a layer whose output is needed elsewhere.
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
    if isinstance(shift := for_each_channel(addend, layer), Declined):
        return shift
    absorb(layer, add, editor, bias_of(layer) + shift)
    return Rewritten(f"folded into '{layer.name}'")


FOLD_BIAS = Pass("fold-bias", fold_bias)
