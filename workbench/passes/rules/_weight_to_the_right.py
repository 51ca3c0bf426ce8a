"""Undoing what `fold-transposes` may do to a layer, since pruning and the kernels want `activation x weight`."""

from __future__ import annotations

import onnx_ir as ir

from workbench.graph._nodes import constant, is_op, operand
from workbench.passes._driver import Outcome, Pass, Rewritten
from workbench.passes._editor import Editor
from workbench.passes._permuting import permute_result
from workbench.passes._products import transpose_product


def weight_to_the_right(node: ir.Node, editor: Editor) -> Outcome:
    """Swap and transpose the operands of a Gemm whose first operand is its weight."""
    if not is_op(node, "Gemm") or not constant(node.inputs[0]) or constant(node.inputs[1]) or operand(node, 2):
        return None
    transpose_product(node, editor)
    permute_result(node.outputs[0], (1, 0), editor)
    return Rewritten("its weight is now on the right")


WEIGHT_TO_THE_RIGHT = Pass("weight-to-the-right", weight_to_the_right)
