"""Which nodes the kernels cover.

Generated code checks nothing, so every shape that it relies on is checked here, and none is taken on trust from
shape inference. A node that fails goes to ONNX Runtime, which runs it or says what is wrong.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from workbench.backends.cpu._layout import MOST_BYTES, Planes
from workbench.backends.cpu._phases import framed_shape
from workbench.graph._layers import LAYER_OPS, Layer, as_layer, why_not_constant
from workbench.graph._nodes import argument, attributes, constant, dims_of, is_op, operand, required, static_shape
from workbench.graph._permutations import Perm, perm_of, permute, to_first, to_last
from workbench.graph._resize import Sampling, scales_of
from workbench.graph._window import Axis, pool_axes, spread_axes, window_axes

VIEW_OPS = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
POOL_OPS = ("AveragePool", "GlobalAveragePool", "MaxPool", "ReduceMean")
CLAMP_OPS = ("Clip", "Relu")
WEIGHTED_OPS = (*LAYER_OPS, "ConvTranspose")
WINDOW_OPS = ("AveragePool", "Conv", "ConvTranspose", "GlobalAveragePool", "MaxPool", "Resize")
_KERNEL_OPS = ("Add", "Concat", "Resize", *WEIGHTED_OPS, *POOL_OPS, *CLAMP_OPS)

_MOST_TAPS, _MOST_STRIDE, _MOST_SPAN = 11, 4, 256  # beyond these the unrolled code grows too long
_MOST_FRAMED = 2**28  # bytes of an image with its padding
Shape = tuple[int, ...]


def refusal(node: ir.Node) -> str | None:
    reason = _own_refusal(node)
    if reason and is_op(node, "Transpose", *VIEW_OPS) and not _operands_refusal(node) and _rearranges(node):
        # It is no work beside a kernel. Among nodes that fall back, it would only cut their part in two.
        neighbours = [required(node, 0).producer(), *node.outputs[0].consumers()]
        if any(each and is_op(each, *_KERNEL_OPS) and not _own_refusal(each) for each in neighbours):
            return None
    return reason


def is_view(value: ir.Value, perm: Perm, reader: ir.Node | None) -> bool:
    """Whether this Transpose would only say that an array which enters or leaves the kernels is channels-last."""
    before, after = _suits_a_kernel(value.producer()), _suits_a_kernel(reader)
    return len(perm) in (3, 4) and before != after and perm == (to_last if before else to_first)(len(perm))


def _suits_a_kernel(node: ir.Node | None) -> bool:
    """As far as can be told whatever the order of its axes."""
    if node is None or not is_op(node, *_KERNEL_OPS) or is_op(node, "Gemm", "MatMul"):
        return False
    activations = activations_of(node)
    broadcasts = is_op(node, "Add") and dims_of(activations[0]) != dims_of(activations[1])
    return not broadcasts and all(value.dtype == ir.DataType.FLOAT and not constant(value) for value in activations)


def activations_of(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs[: None if is_op(node, "Add", "Concat") else 1] if value is not None]


def keeps_channels(node: ir.Node) -> bool:
    """Whether a view leaves the batch and the channels as they are, and so looks at the same buffer in any layout."""
    source, result = shape_of(node.inputs[0]), shape_of(node.outputs[0])
    return is_op(node, *VIEW_OPS) and result[:2] == source[:2] and math.prod(result) == math.prod(source)


def _rearranges(node: ir.Node) -> bool:
    source, result = shape_of(node.inputs[0]), shape_of(node.outputs[0])
    if not is_op(node, "Transpose"):
        return math.prod(result) == math.prod(source)
    perm = perm_of(node)
    return (
        perm is not None and perm in (to_first(len(source)), to_last(len(source))) and result == permute(source, perm)
    )


def _own_refusal(node: ir.Node) -> str | None:
    if is_op(node, "Transpose"):
        return "a Transpose is native only between channels-first and channels-last, beside a kernel"
    if not is_op(node, *_KERNEL_OPS, *VIEW_OPS):
        return f"there is no kernel for {node.op_type}"
    if reason := _operands_refusal(node):
        return reason

    sources, result = [shape_of(value) for value in activations_of(node)], shape_of(node.outputs[0])
    if is_op(node, *WEIGHTED_OPS):
        return _layer_refusal(node, sources[0], result)
    if is_op(node, *POOL_OPS):
        return _pool_refusal(node, sources[0], result)
    if is_op(node, "Resize"):
        return _resize_refusal(node, sources[0], result)
    if is_op(node, "Concat"):
        alike = all((shape[0], *shape[2:]) == (result[0], *result[2:]) for shape in sources)
        joins = node.attributes.get_int("axis") in (1, 1 - len(result)) and sum(s[1] for s in sources) == result[1]
        return None if alike and joins else "the kernels join channels only"
    if is_op(node, *VIEW_OPS):
        return None if keeps_channels(node) else "it changes the batch or the channels"
    if any(shape != result for shape in sources):
        return "it broadcasts"
    bounds = [constant(value) for value in node.inputs[1:] if value is not None and is_op(node, "Clip")]
    scalars = all(bound and bound.dtype == ir.DataType.FLOAT and bound.nbytes == 4 for bound in bounds)
    return None if scalars else "its bounds are not constant scalars"


def _operands_refusal(node: ir.Node) -> str | None:
    for value in (*activations_of(node), node.outputs[0]):
        if (shape := static_shape(value)) is None:
            return "its shapes are not static"
        if value.dtype != ir.DataType.FLOAT:
            return "the kernels are for float32"
        if constant(value):
            return f"its operand '{value.name}' is a constant"
        if len(shape) < 2 or 0 in shape:
            return "the kernels take tensors with a batch and channels, and none that is empty"
        if Planes.of(shape, images=1).nbytes > MOST_BYTES:
            return "the kernels take tensors of up to 4 GiB an image"
    return None


def shape_of(value: ir.Value | None) -> Shape:
    shape = static_shape(value)
    assert shape is not None
    return shape


def axes_of(node: ir.Node) -> tuple[Axis, Axis]:
    """Vertical and horizontal. A matrix product is a 1x1 convolution on a 1x1 map, and a 1-D map is one row."""
    spatial, given = shape_of(node.inputs[0])[2:], attributes(node)
    axes: tuple[Axis, ...] = ()
    if is_op(node, *POOL_OPS):
        axes = pool_axes(spatial, given)
    elif spatial:
        axes = (window_axes if is_op(node, "Conv") else spread_axes)(spatial, shape_of(node.inputs[1])[2:], given)
    vertical, horizontal = (Axis(1, 1), Axis(1, 1), *axes)[-2:]
    return vertical, horizontal


def layer_of(node: ir.Node) -> Layer | None:
    """With transposed convolutions, which the passes and the plan do not count as layers."""
    if not is_op(node, "ConvTranspose"):
        return as_layer(node)
    weight = constant(node.inputs[1])
    return _Transposed(node, weight) if weight and len(weight.shape) >= 3 and all(weight.shape) else None


class _Transposed(Layer):
    kind, output_axis = "convolution", 1


def is_matrix_product(layer: Layer) -> bool:
    return layer.kind in ("pointwise", "matmul") and all(axis.keeps_size for axis in axes_of(layer.node))


def is_global_average(node: ir.Node) -> bool:
    source, result = shape_of(node.inputs[0]), shape_of(node.outputs[0])
    whole = not is_op(node, "MaxPool") and _averages_whole_map(node, source)
    return whole and result[:2] == source[:2] and math.prod(result[2:]) == 1


def _layer_refusal(node: ir.Node, source: Shape, result: Shape) -> str | None:
    for index in (1, 2):
        if operand(node, index) is not None and constant(node.inputs[index]) is None:
            return why_not_constant(node, index)
    layer = layer_of(node)
    if layer is None or len(source) != len(layer.weight.shape) or len(source) > 4:
        return "the kernels multiply matrices, and convolve in one or two dimensions"
    if node.attributes.get_int("transA", 0):
        return "its first operand is transposed"
    if any(node.attributes.get_float(name, 1.0) != 1 for name in ("alpha", "beta")):
        return "its alpha and beta could not be folded"
    bias = constant(operand(node, 2))
    per_channel = [(layer.channels,)] if len(source) > 2 else [(), (1,), (1, 1), (layer.channels,), (1, layer.channels)]
    if bias and bias.shape not in per_channel:
        return "its bias is not one number for each channel"
    if any(recipe and recipe.dtype != ir.DataType.FLOAT for recipe in (layer.weight, bias)):
        return "the kernels are for float32"
    group, depth = node.attributes.get_int("group", 1), layer.weight.shape[1 - layer.output_axis]
    if group != 1 and is_op(node, "ConvTranspose"):
        return "the kernel for ConvTranspose has no groups"
    if source[1] != group * depth or layer.channels % group or result[:2] != (source[0], layer.channels):
        return "its weight does not fit its input"
    return _window_refusal(node, source, result)


def _window_refusal(node: ir.Node, source: Shape, result: Shape) -> str | None:
    try:
        axes = axes_of(node)
    except ValueError as error:
        return str(error)
    if result[2:] != tuple(axis.outputs for axis in axes)[4 - len(source) :]:
        return "its window does not fit its result"
    if not (reason := beyond_dense_kernels(node)) or not is_op(node, "Conv"):
        return reason
    framed = Planes.of(framed_shape(source, *axes), images=1)
    return reason if axes[1].taps > _MOST_SPAN or framed.nbytes > _MOST_FRAMED else None


def beyond_dense_kernels(node: ir.Node) -> str | None:
    """They unroll their windows. For a sparse kernel the taps are only data."""
    axes = axes_of(node)
    if any(a.taps > _MOST_TAPS or a.stride > _MOST_STRIDE or a.span > _MOST_SPAN for a in axes):
        return f"the kernels take up to {_MOST_TAPS} taps over {_MOST_SPAN} pixels, and strides up to {_MOST_STRIDE}"
    if any(max(axis.before, axis.after) > axis.span for axis in axes):
        return "its padding is wider than its window"
    return None


def _pool_refusal(node: ir.Node, source: Shape, result: Shape) -> str | None:
    if is_global_average(node):
        return None
    if not is_op(node, "AveragePool", "MaxPool"):
        return "the kernel for means averages whole maps only"
    given = attributes(node)
    if len(source) not in (3, 4) or len(given["kernel_shape"]) != len(source) - 2 or result[:2] != source[:2]:
        return "the kernels pool in one or two dimensions"
    if any(value.name for value in node.outputs[1:]) or set(given.get("dilations", [1])) != {1}:
        return "the pooling kernels have no dilation, and give no indices"
    if reason := _window_refusal(node, source, result):
        return reason
    # Runtimes differ on these.
    overhangs = axes_of(node)[4 - len(source) :] != window_axes(source[2:], given["kernel_shape"], given)
    if overhangs and (given.get("count_include_pad") or given.get("auto_pad", "NOTSET") != "NOTSET"):
        return "its last window hangs over padding that counts, or that is automatic"
    if "SAME" in given.get("auto_pad", "") and any(axis.stride > axis.span for axis in axes_of(node)):
        return "its automatic padding may be negative"
    if any(max(axis.before, axis.after) >= axis.span for axis in axes_of(node)):
        return "a window lies wholly in its padding"
    return None


def _resize_refusal(node: ir.Node, source: Shape, result: Shape) -> str | None:
    scales = scales_of(node) or []
    whole = all(scale and scale >= 1 and scale % 1 == 0 for scale in scales) and scales[:2] == [1, 1]
    if (
        len(source) != 4
        or not whole
        or result != tuple(n * (scale or 0) for n, scale in zip(source, scales, strict=True))
    ):
        return "the kernel for Resize enlarges the rows and columns of an image, by whole factors"
    return None if Sampling.of(node) else "the kernel for Resize takes the nearest pixel or interpolates linearly"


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
