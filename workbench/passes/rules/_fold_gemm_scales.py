from __future__ import annotations

import numpy as np
import onnx_ir as ir

from workbench.constants._recipe import literal
from workbench.graph._layers import as_layer
from workbench.graph._nodes import constant, is_op, operand, required
from workbench.passes._driver import Outcome, Pass, Rewritten
from workbench.passes._editor import Editor


def fold_gemm_scales(node: ir.Node, editor: Editor) -> Outcome:
    """Fold a Gemm's alpha into its weight, and its beta into its bias, so that no kernel needs to know of them."""
    alpha, beta = (node.attributes.get_float(name, 1.0) if is_op(node, "Gemm") else 1 for name in ("alpha", "beta"))
    if alpha == beta == 1 or (layer := as_layer(node)) is None:
        return None
    bias = constant(operand(node, 2))
    if (operand(node, 2) and not bias) or any(r and r.dtype != ir.DataType.FLOAT for r in (layer.weight, bias)):
        return None
    if alpha != 1:
        weight = layer.weight * literal(alpha, np.float32)
        editor.set_input(node, 1, editor.add_constant(node, f"{required(node, 1).name}.scaled", weight))
    if bias and beta != 1:
        bias = bias * literal(beta, np.float32) if beta else literal(0, np.float32)  # even where it is NaN
        editor.set_input(node, 2, editor.add_constant(node, f"{required(node, 2).name}.scaled", bias))
    node.attributes.pop("alpha", None)
    node.attributes.pop("beta", None)
    return Rewritten("its constants took over alpha and beta")


FOLD_GEMM_SCALES = Pass("fold-gemm-scales", fold_gemm_scales)
