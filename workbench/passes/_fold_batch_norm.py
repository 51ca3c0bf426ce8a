from __future__ import annotations

import numpy as np
import onnx_ir as ir

from workbench._errors import WorkbenchError
from workbench.constants._recipe import literal
from workbench.constants._stream import chunks
from workbench.graph._layers import LAYER_OPS, why_not_constant
from workbench.graph._nodes import constant, is_op, required
from workbench.passes._affine import WIDE, absorb, absorbing_layer, bias_of
from workbench.passes._driver import Declined, Outcome, Pass, Rewritten
from workbench.passes._editor import Editor


def fold_batch_norm(node: ir.Node, editor: Editor) -> Outcome:
    """Fold a batch normalisation into the Conv, Gemm or MatMul before it.

    With s = gain / sqrt(variance + epsilon):  norm(W x + b) = (s W) x + (b - mean) s + shift.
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
    along_outputs = [n if axis == layer.output_axis else 1 for axis, n in enumerate(layer.weight.shape)]
    weight = layer.weight.cast(WIDE) * scale.reshape(*along_outputs)
    bias = (bias_of(layer) - mean) * scale + shift
    half = ir.DataType.FLOAT16
    halved = (chunk for recipe in (weight, bias) for chunk in chunks(recipe.cast(half)))
    try:
        if layer.weight.dtype == half and not all(np.isfinite(chunk).all() for chunk in halved):
            return Declined("the folded constants would overflow float16")
    except WorkbenchError as error:  # elided, for instance
        return Declined(f"it cannot be checked for overflow. {error}")
    absorb(layer, node, editor, bias, weight)
    return Rewritten(f"folded into '{layer.name}'")


FOLD_BATCH_NORM = Pass("fold-batch-norm", fold_batch_norm)
