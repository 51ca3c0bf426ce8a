"""Scaling and shifting the output channels of a layer: what the batch-norm and bias passes share."""

from __future__ import annotations

import onnx_ir as ir

from workbench.constants._recipe import Recipe, literal
from workbench.graph._layers import Layer, as_layer, why_not_constant
from workbench.graph._nodes import constant, is_op, only_reader, operand, rank, required
from workbench.passes._driver import Declined
from workbench.passes._editor import Editor

WIDE = ir.DataType.DOUBLE  # folded constants are computed in this type, and rounded once
_FOLDABLE_TYPES = (ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)


def absorbing_layer(producer: ir.Node, reader: ir.Node, editor: Editor) -> Layer | Declined:
    """The layer, if its weights can take over what `reader` does to its output."""
    if (layer := as_layer(producer)) is None:
        reason = why_not_constant(producer, 1) if constant(producer.inputs[1]) is None else "its weight is no matrix"
        return Declined(reason)
    if only_reader(producer.outputs[0]) is not reader or producer.graph is not reader.graph:
        return Declined(f"the output of '{producer.name}' is needed elsewhere")
    if layer.weight.dtype not in _FOLDABLE_TYPES or editor.opset < 7:
        return Declined("only float16, float32 and float64 are folded, from opset 7 on")
    if is_op(producer, "MatMul") and rank(producer.inputs[0]) != 2:
        return Declined(f"'{producer.name}' is not known to be two-dimensional, so it cannot become a Gemm")
    if operand(producer, 2) is not None:
        if (bias := constant(producer.inputs[2])) is None:
            return Declined(why_not_constant(producer, 2))
        if bias.shape[-1:] not in ((), (1,), (layer.channels,)):
            return Declined(f"the bias of '{producer.name}' does not match its channels")
    return layer


def bias_of(layer: Layer) -> Recipe:
    """What the layer adds to its product, Gemm's `beta` included."""
    if (bias := constant(operand(layer.node, 2))) is None:
        return literal(0).expand(layer.channels)
    beta = layer.node.attributes.get_float("beta", 1.0)
    return bias.cast(WIDE) if beta == 1 else bias.cast(WIDE) * literal(beta)


def absorb(layer: Layer, reader: ir.Node, editor: Editor, bias: Recipe, weight: Recipe | None = None) -> None:
    """Give the layer new constants, and remove `reader`."""
    node, dtype = layer.node, layer.weight.dtype
    if is_op(node, "MatMul"):
        node.op_type = "Gemm"
    node.attributes.pop("beta", None)
    if weight is not None:
        editor.set_input(node, 1, editor.add_constant(node, f"{required(node, 1).name}.folded", weight.cast(dtype)))
    editor.set_input(node, 2, editor.add_constant(node, f"{node.name}.bias.folded", bias.cast(dtype)))
    editor.replace(reader, node.outputs[0], keep_names=True)
