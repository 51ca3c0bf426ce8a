"""Scaling and shifting the output channels of a layer: what the batch-norm, scale and bias passes share."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from workbench._errors import WorkbenchError
from workbench.constants._recipe import Recipe, literal
from workbench.constants._stream import chunks
from workbench.graph._layers import Layer, as_layer, why_not_constant
from workbench.graph._nodes import constant, is_op, only_reader, operand, rank, required
from workbench.passes._driver import Declined, Rewritten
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


def for_each_channel(given: Recipe, layer: Layer) -> Recipe | Declined:
    """A constant that is broadcast against the layer's output, as a vector."""
    # The output has as many axes as the weight, channels second. Broadcasting aligns the last ones.
    axes, size = len(layer.weight.shape), math.prod(given.shape)
    aligned = (1,) * (axes - len(given.shape)) + given.shape
    if len(aligned) > axes or size not in (1, layer.channels) or aligned[1] != size:
        return Declined(f"a constant of shape {list(given.shape)} is not one number for each channel")
    return given.cast(WIDE).reshape(size)


def rescale(layer: Layer, reader: ir.Node, editor: Editor, scale: Recipe, bias: Recipe | None) -> Rewritten | Declined:
    """`absorb`, with each channel's weights multiplied by its scale."""
    along_outputs = [scale.shape[0] if axis == layer.output_axis else 1 for axis in range(len(layer.weight.shape))]
    weight = layer.weight.cast(WIDE) * scale.reshape(*along_outputs)
    half = ir.DataType.FLOAT16
    halved = (chunk for recipe in (weight, bias) if recipe for chunk in chunks(recipe.cast(half)))
    try:
        if layer.weight.dtype == half and not all(np.isfinite(chunk).all() for chunk in halved):
            return Declined("the folded constants would overflow float16")
    except WorkbenchError as error:  # elided, for instance
        return Declined(f"it cannot be checked for overflow. {error}")
    absorb(layer, reader, editor, bias, weight)
    return Rewritten(f"folded into '{layer.name}'")


def absorb(layer: Layer, reader: ir.Node, editor: Editor, bias: Recipe | None, weight: Recipe | None = None) -> None:
    """Give the layer new constants, and remove `reader`."""
    node, dtype = layer.node, layer.weight.dtype
    if is_op(node, "MatMul"):
        node.op_type = "Gemm"
    node.attributes.pop("beta", None)
    if weight is not None:
        editor.set_input(node, 1, editor.add_constant(node, f"{required(node, 1).name}.folded", weight.cast(dtype)))
    if bias is not None:
        editor.set_input(node, 2, editor.add_constant(node, f"{node.name}.bias.folded", bias.cast(dtype)))
    editor.replace(reader, node.outputs[0], keep_names=True)
