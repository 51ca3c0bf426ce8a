"""Undoing what `fold-transposes` may do to a layer, since pruning and the kernels want `activation x weight`."""

from __future__ import annotations

import onnx_ir as ir

from workbench.graph._nodes import constant, is_op, operand
from workbench.passes._driver import Outcome, Pass, Rewritten
from workbench.passes._editor import Editor
from workbench.passes._permuting import permute_input, permute_result
from workbench.passes._products import flags_of, set_flags, transpose_product


def weight_to_the_right(node: ir.Node, editor: Editor) -> Outcome:
    """Turn round a Gemm whose first operand is its weight."""
    if not is_op(node, "Gemm") or not constant(node.inputs[0]) or constant(node.inputs[1]) or operand(node, 2):
        return None
    transpose_product(node, editor)
    permute_result(node.outputs[0], (1, 0), editor)
    return Rewritten("its weight is now on the right")


def gemm_as_layer(node: ir.Node, editor: Editor) -> Outcome:
    """Give a Gemm its weight on the right, and a Transpose in place of `transA`."""
    outcome = weight_to_the_right(node, editor)
    if not is_op(node, "Gemm") or not flags_of(node)[0] or constant(node.inputs[0]) or not constant(node.inputs[1]):
        return outcome
    permute_input(node, 0, (1, 0), editor)
    set_flags(node, (False, flags_of(node)[1]), editor)
    return Rewritten("a Transpose stands for its transA")


WEIGHT_TO_THE_RIGHT = Pass("weight-to-the-right", weight_to_the_right)
GEMM_AS_LAYER = Pass("gemm-as-layer", gemm_as_layer)
