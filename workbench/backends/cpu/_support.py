"""Which nodes the kernels cover.

Generated code checks nothing, so every shape that it relies on is checked here, and none is taken on trust from
shape inference. A node that fails goes to ONNX Runtime, which runs it or says what is wrong.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from workbench.backends.cpu._layout import MOST_BYTES, Planes
from workbench.graph._layers import LAYER_OPS, Layer, as_layer, why_not_constant
from workbench.graph._nodes import argument, attributes, constant, is_op, operand, static_shape
from workbench.graph._window import Axis, window_axes

VIEW_OPS = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
POOL_OPS = ("AveragePool", "GlobalAveragePool", "ReduceMean")
CLAMP_OPS = ("Clip", "Relu")

_MOST_TAPS, _MOST_STRIDE, _MOST_SPAN = 11, 4, 256  # beyond these the unrolled code grows too long
Shape = tuple[int, ...]


def refusal(node: ir.Node) -> str | None:
    if not is_op(node, "Add", *LAYER_OPS, *VIEW_OPS, *POOL_OPS, *CLAMP_OPS):
        return f"there is no kernel for {node.op_type}"
    activations = [*node.inputs[: 2 if is_op(node, "Add") else 1], node.outputs[0]]
    for value in activations:
        shape = static_shape(value)
        if value is None or shape is None:
            return "its shapes are not static"
        if value.dtype != ir.DataType.FLOAT:
            return "the kernels are for float32"
        if constant(value):
            return f"its operand '{value.name}' is a constant"
        if len(shape) < 2 or 0 in shape:
            return "the kernels take tensors with a batch and channels, and none that is empty"
        if Planes.of(shape, images=1).nbytes > MOST_BYTES:
            return "the kernels take tensors of up to 4 GiB an image"

    source, *others = (shape_of(value) for value in activations)
    result = others[-1]
    if is_op(node, *LAYER_OPS):
        return _layer_refusal(node, source, result)
    if is_op(node, *POOL_OPS):
        whole = _averages_whole_map(node, source) and result[:2] == source[:2] and math.prod(result[2:]) == 1
        return None if whole else "the pooling kernel averages whole maps only"
    if is_op(node, *VIEW_OPS):
        same = result[:2] == source[:2] and math.prod(result) == math.prod(source)
        return None if same else "it changes the batch or the channels"
    if any(shape != source for shape in others):
        return "it broadcasts"
    bounds = [constant(value) for value in node.inputs[1:] if value is not None and is_op(node, "Clip")]
    scalars = all(bound and bound.dtype == ir.DataType.FLOAT and bound.nbytes == 4 for bound in bounds)
    return None if scalars else "its bounds are not constant scalars"


def shape_of(value: ir.Value | None) -> Shape:
    shape = static_shape(value)
    assert shape is not None
    return shape


def axes_of(layer: Layer) -> tuple[Axis, Axis]:
    """Vertical and horizontal. A matrix product is a 1x1 convolution on a 1x1 map, and a 1-D map is one row."""
    spatial = shape_of(layer.node.inputs[0])[2:]
    axes = window_axes(spatial, layer.weight.shape[2:], attributes(layer.node)) if spatial else ()
    vertical, horizontal = (Axis(1, 1), Axis(1, 1), *axes)[-2:]
    return vertical, horizontal


def is_matrix_product(layer: Layer) -> bool:
    return layer.kind in ("pointwise", "matmul") and all(axis.keeps_size for axis in axes_of(layer))


def _layer_refusal(node: ir.Node, source: Shape, result: Shape) -> str | None:
    for index in (1, 2):
        if operand(node, index) is not None and constant(node.inputs[index]) is None:
            return why_not_constant(node, index)
    layer = as_layer(node)
    if layer is None or len(source) != len(layer.weight.shape) or len(source) > 4:
        return "the kernels multiply matrices, and convolve in one or two dimensions"
    if node.attributes.get_int("transA", 0):
        return "its first operand is transposed"
    if any(node.attributes.get_float(name, 1.0) != 1 for name in ("alpha", "beta")):
        return "its alpha and beta could not be folded"
    bias = constant(operand(node, 2))
    per_channel = (
        [(layer.channels,)] if is_op(node, "Conv") else [(), (1,), (1, 1), (layer.channels,), (1, layer.channels)]
    )
    if bias and bias.shape not in per_channel:
        return "its bias is not one number for each channel"
    if any(recipe and recipe.dtype != ir.DataType.FLOAT for recipe in (layer.weight, bias)):
        return "the kernels are for float32"
    try:
        axes = axes_of(layer)
    except ValueError as error:
        return str(error)
    group, depth = node.attributes.get_int("group", 1), layer.weight.shape[1 - layer.output_axis]
    sizes = tuple(axis.outputs for axis in axes)[4 - len(source) :]
    if source[1] != group * depth or layer.channels % group or result != (source[0], layer.channels, *sizes):
        return "its weight does not fit its input"
    if any(a.taps > _MOST_TAPS or a.stride > _MOST_STRIDE or a.span > _MOST_SPAN for a in axes):
        return f"the kernels take up to {_MOST_TAPS} taps over {_MOST_SPAN} pixels, and strides up to {_MOST_STRIDE}"
    if any(max(axis.before, axis.after) > axis.span for axis in axes):
        return "its padding is wider than its window"
    return None


def _averages_whole_map(node: ir.Node, source: Shape) -> bool:
    given = attributes(node)
    if is_op(node, "ReduceMean"):
        axes = argument(node, "axes", 1)
        spatial = list(range(2, len(source)))
        return axes is not None and bool(spatial) and sorted(axes.ravel() % len(source)) == spatial
    if is_op(node, "AveragePool"):
        padded = any(given.get("pads", ())) or "SAME" in given.get("auto_pad", "")
        return tuple(given["kernel_shape"]) == source[2:] and not padded and set(given.get("dilations", [1])) == {1}
    return len(source) > 2
