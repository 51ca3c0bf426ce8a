"""The nodes whose result has one size in ONNX's inference and may have another in ONNX Runtime.

Such a size is left unknown. ONNX's would be wrong for users, and a graph with the other folded in might not load,
since ONNX Runtime checks a graph with ONNX's inference before it runs it by its own rules.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from workbench.graph._nodes import Dims, argument, attributes, constant, dims_of, is_op, name_of, operand, static_shape
from workbench.graph._tensors import bodies
from workbench.graph._window import pool_axes

DimsOf = Callable[[ir.Value | None], Dims | None]
_ROOMY = 2**40  # stands for an extent that is not known, which any window fits


def may_be_disputed(node: ir.Node) -> bool:
    return is_op(node, *_RULES)


def has_disputed_size(node: ir.Node) -> bool:
    """Whether that is why its result has no static shape, once shapes have been inferred."""
    known = dims_when_run(node) is not None and all(static_shape(value) is not None for value in node.inputs if value)
    return known and static_shape(node.outputs[0]) is None


def forget_disputed(node: ir.Node, types: Mapping[str, onnx.TypeProto]) -> bool:
    """Take the disputed sizes out of the types that ONNX inferred for the node's results. Whether there were any."""

    def inferred(value: ir.Value | None) -> Dims | None:
        if value is None or value.name not in types:
            return dims_of(value)
        tensor = types[name_of(value)].tensor_type
        sizes = (
            dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None for dim in tensor.shape.dim
        )
        return tuple(sizes) if tensor.HasField("shape") else None

    if (run := dims_when_run(node, inferred)) is None:
        return False
    disputed = False
    for value in node.outputs:
        if value.name not in types or (dims := inferred(value)) is None:
            continue
        tensor = types[name_of(value)].tensor_type
        if len(dims) != len(run):
            tensor.ClearField("shape")
        for dim, size, other in zip(tensor.shape.dim, dims, run, strict=False):
            if size != other:
                dim.ClearField("value")
        disputed |= len(dims) != len(run) or any(
            size not in (None, other) for size, other in zip(dims, run, strict=True)
        )
    return disputed


def dims_when_run(node: ir.Node, dims: DimsOf = dims_of) -> Dims | None:
    """Of its results in ONNX Runtime, as far as they can be told. None where ONNX's inference can be trusted."""
    if not may_be_disputed(node) or (source := dims(operand(node, 0))) is None:
        return None
    with contextlib.suppress(ValueError, IndexError, KeyError, TypeError, ArithmeticError), np.errstate(all="ignore"):
        return _RULES[node.op_type](node, source, dims)
    return (None,) * len(source)


def steer_inference(skeleton: ir.Model) -> None:
    """Edit a model that serves only for inference, where that would go wrong on something else than a tensor's size."""
    for node in [node for body in bodies(skeleton) for node in body.all_nodes()]:
        assert node.graph is not None
        if is_op(node, "Cast") and attributes(node).get("to") not in (ir.DataType.INT32, ir.DataType.INT64):
            # ONNX follows a computed shape through any Cast as if it lost nothing, and through no Max.
            opaque = ir.node("Max", node.inputs, outputs=[ir.val(f"{node.outputs[0].name} (not followed)")])
            node.graph.insert_before(node, opaque)
            node.replace_input_with(0, opaque.outputs[0])
        elif is_op(node, "SplitToSequence") and attributes(node).get("keepdims") == 0:
            size = constant(operand(node, 1))
            if size and size.shape == ():  # ONNX then keeps the axis all the same, and ONNX Runtime does not
                node.resize_inputs(1)


def runs_backward_to_the_start(end: object, step: object) -> bool:
    """Of a Slice. ONNX Runtime reads the largest integer as "all the way" in either direction; ONNX takes nothing."""
    return end in (2**31 - 1, 2**63 - 1) and isinstance(step, int) and step < 0


def _pool(node: ir.Node, source: Dims, dims: DimsOf) -> Dims:
    """It drops a last window that starts in the padding, which ONNX does only from opset 22."""
    given, extents = attributes(node), source[2:]
    if "SAME" in given.get("auto_pad", "") and set(given.get("dilations", ())) - {1}:
        return *source[:2], *[None] * len(extents)  # it pads as if there were no dilation
    try:
        axes = pool_axes([extent or _ROOMY for extent in extents], given)
    except ValueError:  # it rounds toward zero for a window that is larger than the map
        return *source[:2], *[None] * len(extents)
    return *source[:2], *(axis.outputs if extent else None for axis, extent in zip(axes, extents, strict=True))


def _conv_transpose(node: ir.Node, source: Dims, dims: DimsOf) -> Dims | None:
    """Its output_padding never takes a SAME result past the input times the stride."""
    given, count, weight = attributes(node), len(source) - 2, dims(node.inputs[1]) or (None,) * len(source)
    if "output_shape" not in given and "SAME" not in given.get("auto_pad", ""):
        return None
    leading = source[0], weight[1] and weight[1] * given.get("group", 1)
    if "output_shape" in given:
        return *leading, *given["output_shape"][-count:]
    strides, dilations = (given.get(name) or [1] * count for name in ("strides", "dilations"))
    extras, taps = given.get("output_padding") or [0] * count, given.get("kernel_shape") or weight[2:]
    return *leading, *(
        min(extent * stride, (extent - 1) * stride + (size - 1) * dilation + 1 + extra) if extent and size else None
        for extent, size, stride, dilation, extra in zip(source[2:], taps, strides, dilations, extras, strict=True)
    )


def _resize(node: ir.Node, source: Dims, dims: DimsOf) -> Dims | None:
    """It multiplies in float32, where 10 times 0.7 is 7. In ONNX's float64 that float32 gives 6.99999988."""
    axes, nothing = node.attributes.get_ints("axes") or range(len(source)), np.empty(0)
    policy = node.attributes.get_string("keep_aspect_ratio_policy", "stretch")
    extents = np.array([source[axis] for axis in axes], np.float32)  # with NaN for None
    scales = argument(node, "scales", 2 if len(node.inputs) > 2 else 1, nothing)
    sizes = np.full(len(axes), np.nan)
    if scales is not None and scales.size:
        sizes = np.where(scales == 1, [source[axis] or np.nan for axis in axes], extents * scales.astype(np.float32))
    elif policy == "stretch":
        return None
    elif min(axes) >= 0 and (wanted := argument(node, "sizes", 3)) is not None:  # it overlooks a negative axis here
        ratios = wanted.astype(np.float32) / extents
        sizes = (extents * (ratios.min() if policy == "not_larger" else ratios.max())).astype(float) + 0.5
    return _with(source, axes, [int(size) if math.isfinite(size) else None for size in sizes])


def _range(node: ir.Node, source: Dims, dims: DimsOf) -> Dims | None:
    """It subtracts in float64, and ONNX in the operands' type."""
    start, limit, step = (argument(node, "", position) for position in range(3))
    if start is None or limit is None or step is None or step.dtype.kind == "i":
        return None
    return (max(math.ceil((float(limit.item()) - float(start.item())) / step.item()), 0),)


def _slice(node: ir.Node, source: Dims, dims: DimsOf) -> Dims | None:
    ends, steps = argument(node, "ends", 2), argument(node, "steps", 4)
    if ends is None or steps is None:
        return None
    return (None,) * len(source) if any(map(runs_backward_to_the_start, ends.tolist(), steps.tolist())) else None


def _squeeze(node: ir.Node, source: Dims, dims: DimsOf) -> Dims | None:
    """It takes an empty list of axes for no list, and so for all of size 1. ONNX squeezes nothing then."""
    if dims(operand(node, 1)) != (0,) and node.attributes.get_ints("axes") not in ((), []):
        return None
    # If it cannot be told which those are, any other rank than ONNX's will do.
    return (None,) * (len(source) + 1) if None in source else tuple(size for size in source if size != 1)


def _prelu(node: ir.Node, source: Dims, dims: DimsOf) -> Dims | None:
    """It broadcasts both ways."""
    pairs = itertools.zip_longest(source[::-1], (dims(node.inputs[1]) or ())[::-1], fillvalue=1)
    return tuple(slope if size == 1 else size for size, slope in pairs)[::-1]


def _with(source: Dims, axes: Sequence[int], sizes: Sequence[int | None]) -> Dims:
    result = list(source)
    for axis, size in zip(axes, sizes, strict=True):
        result[axis] = size
    return tuple(result)


_RULES: dict[str, Callable[[ir.Node, Dims, DimsOf], Dims | None]] = {
    **dict.fromkeys(["AveragePool", "LpPool", "MaxPool"], _pool),
    **dict.fromkeys(["Resize", "Upsample"], _resize),
    "ConvTranspose": _conv_transpose,
    "PRelu": _prelu,
    "Range": _range,
    "Slice": _slice,
    "Squeeze": _squeeze,
}
