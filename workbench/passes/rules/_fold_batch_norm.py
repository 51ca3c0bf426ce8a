from __future__ import annotations

import onnx_ir as ir

from workbench.constants._recipe import literal
from workbench.graph._layers import LAYER_OPS, why_not_constant
from workbench.graph._nodes import constant, is_op, required
from workbench.passes._driver import Declined, Outcome, Pass
from workbench.passes._editor import Editor
from workbench.passes.rules._affine import WIDE, absorbing_layer, bias_of, rescale


def fold_batch_norm(node: ir.Node, editor: Editor) -> Outcome:
    """Fold a batch normalisation into the layer before it.

    The layer is a Conv, a Gemm or a MatMul. With s = gain / sqrt(variance + epsilon), norm(W x + b) = (s W) x + (b -
    mean) s + shift. The new weight and bias are computed in float64.

    Declines training mode, a result that would overflow float16, and a layer whose output is needed elsewhere.
    """
    if not is_op(node, "BatchNormalization"):
        return None
    producer = required(node, 0).producer()
    if producer is None or not is_op(producer, *LAYER_OPS):
        return Declined("it does not follow a Conv, Gemm or MatMul")
    if node.attributes.get_int("training_mode", 0) or any(value.name for value in node.outputs[1:]):
        return Declined("it is in training mode")
    if isinstance(layer := absorbing_layer(producer, node, editor), Declined):
        return layer
    statistics = []
    for index in range(1, 5):
        if (recipe := constant(node.inputs[index])) is None:
            return Declined(why_not_constant(node, index))
        if recipe.shape != (layer.channels,):
            return Declined("its statistics are not one for each channel")
        statistics.append(recipe.cast(WIDE))

    gain, shift, mean, variance = statistics
    scale = gain / (variance + literal(node.attributes.get_float("epsilon", 1e-5))).sqrt()
    return rescale(layer, node, editor, scale, (bias_of(layer) - mean) * scale + shift)


FOLD_BATCH_NORM = Pass("fold-batch-norm", fold_batch_norm)
