"""The motion of each operator that a Transpose can pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from workbench.constants._elementwise import PLAIN_TYPES
from workbench.graph._nodes import (
    BROADCASTING_OPS,
    UNARY_OPS,
    Dims,
    argument,
    constant,
    dims_of,
    operand,
    required,
    static_shape,
)
from workbench.graph._permutations import Perm, identity, inverse
from workbench.graph._portable import SPATIAL_OPS, is_channels_last
from workbench.graph._resize import resized_axes
from workbench.passes._editor import Editor
from workbench.passes._permuting import (
    become,
    become_reshape,
    permute_argument,
    set_argument,
)
from workbench.passes.layout._motion import Adjust, Barrier, Loops, Motion

_REDUCTIONS = [f"Reduce{kind}" for kind in "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split()]
_SOFTMAXES = ("Hardmax", "LogSoftmax", "Softmax")
_DEFAULT_AXIS = {"Concat": 0, "LpNormalization": -1, "Split": 0, "TopK": -1} | dict.fromkeys(_SOFTMAXES, -1)
_ANY_SIZE = 2**61 - 1  # a prime, which stands for a size that is not static


def motion_of(node: ir.Node, opset: int) -> Motion:
    """Raises Barrier if it has none."""
    if is_channels_last(node):
        raise Barrier("it needs its channels last")
    if node.domain:
        raise Barrier("its operator is unknown")
    if node.op_type not in _MOTIONS:
        raise Barrier("it needs its channels first" if node.op_type in SPATIAL_OPS else "it needs its axes as they are")
    if opset < 7:
        raise Barrier("Transposes move from opset 7 on")
    motion = _MOTIONS[node.op_type](node, opset)
    pairs = [(required(node, position), loops) for position, loops in motion.inputs.items()]
    for value, loops in (*pairs, *zip(node.outputs, motion.results, strict=False)):
        if value.name and len(_dims(value)) != len(loops):
            raise Barrier(f"the rank of '{value.name}' does not fit")
        if value.name and value.dtype not in PLAIN_TYPES and not (value.is_initializer() and constant(value)):
            raise Barrier(f"not every runtime transposes the type of '{value.name}'")
    return motion


def _dims(value: ir.Value | None) -> Dims:
    if value is None or (dims := dims_of(value)) is None or not isinstance(value.type, ir.TensorType):
        raise Barrier(f"the rank of '{value and value.name}' is unknown")
    return dims


def _all(node: ir.Node) -> Loops:
    """A loop for each axis of its first input."""
    return identity(len(_dims(node.inputs[0])))


def _alike(node: ir.Node, adjust: Adjust) -> Motion:
    return Motion({0: _all(node)}, [_all(node)] * len(node.outputs), adjust)


def _axes(node: ir.Node, name: str, position: int, count: int, default: Iterable[int] = ()) -> list[int]:
    given = argument(node, name, position, np.array(list(default), np.int64))
    if given is None:
        raise Barrier(f"its {name} are not known until it runs")
    if np.any((given < -count) | (given >= count)):
        raise Barrier(f"its {name} do not fit its rank")
    return [axis % count for axis in given.ravel().tolist()]


def _axis(node: ir.Node, count: int, default: int) -> int:
    (axis,) = _axes(node, "axis", len(node.inputs), count, [default])
    return axis


def _follow_axis(node: ir.Node, axis: int) -> Adjust:
    return lambda frame, _: node.attributes.add(ir.AttrInt64("axis", frame.index(axis)))


def _follow_axes(node: ir.Node, position: int, axes: Sequence[int], dtype: type | np.dtype = np.int64) -> Adjust:
    def adjust(frame: Perm, editor: Editor) -> None:
        if axes:
            set_argument(node, "axes", position, [frame.index(axis) for axis in axes], editor, dtype)

    return adjust


def _without(loops: Loops, axes: Sequence[int]) -> Loops:
    return tuple(loop for loop in loops if loop not in axes)


def _unary(node: ir.Node, opset: int) -> Motion:
    return Motion({0: _all(node)}, [_all(node)])


def _broadcasting(node: ir.Node, opset: int) -> Motion:
    shapes = [_dims(value) for value in node.inputs]
    loops = identity(max(map(len, shapes)))
    inputs = {position: loops[-len(dims) :] for position, dims in enumerate(shapes) if set(dims) - {1}}
    return Motion(inputs, [loops], broadcasts=True)


def _along_an_axis(node: ir.Node, opset: int) -> Motion:
    if node.op_type == "Concat" and required(node, 0).is_graph_input() and node.outputs[0].is_graph_output():
        raise Barrier("it adds to a cache, which a runtime can do in place")
    loops = _all(node)
    motion = _alike(node, _follow_axis(node, _axis(node, len(loops), _DEFAULT_AXIS[node.op_type])))
    return replace(motion, inputs=dict.fromkeys(range(len(node.inputs)), loops)) if node.op_type == "Concat" else motion


def _softmax(node: ir.Node, opset: int) -> Motion:
    if opset >= 13:
        return _along_an_axis(node, opset)
    loops = _all(node)
    axis = _axis(node, len(loops), 1)
    arrange = tuple if node.op_type == "Hardmax" else lambda tail: tuple(sorted(tail))  # the first of equals wins
    return Motion(
        {0: loops},
        [loops],
        allows=lambda frame: arrange(frame[axis:]) == loops[axis:],
        limit=f"before opset 13 it flattens its input at axis {axis}, and no axis may cross that",
    )


def _cumulative_sum(node: ir.Node, opset: int) -> Motion:
    axes = _axes(node, "axis", 1, len(_all(node)))
    if len(axes) != 1:
        raise Barrier("its axis is not one number")
    return _alike(node, lambda frame, editor: set_argument(node, "axis", 1, frame.index(axes[0]), editor))


def _quantisation(node: ir.Node, opset: int) -> Motion:
    loops, scale = _all(node), _dims(node.inputs[1])
    if not set(scale) - {1} and not node.attributes.get_int("block_size", 0):
        return _unary(node, opset)
    motion = _alike(node, _follow_axis(node, _axis(node, len(loops), 1)))
    if node.attributes.get_int("block_size", 0):  # its scales and zero points then have every axis too
        return replace(motion, inputs={position: loops for position, value in enumerate(node.inputs) if value})
    return motion


def _reduction(node: ir.Node, opset: int) -> Motion:
    loops = _all(node)
    if node.op_type in _REDUCTIONS:
        axes = _axes(node, "axes", 1, len(loops))
        adjust = _follow_axes(node, 1, axes)
        if not axes and not node.attributes.get_int("noop_with_empty_axes", 0):
            axes = list(loops)
    else:
        axes = [_axis(node, len(loops), 0)]
        adjust = _follow_axis(node, axes[0])
    return Motion({0: loops}, [loops if node.attributes.get_int("keepdims", 1) else _without(loops, axes)], adjust)


def _slice(node: ir.Node, opset: int) -> Motion:
    starts = argument(node, "starts", 1)
    shape = static_shape(operand(node, 1)) if starts is None else starts.shape
    if shape is None and operand(node, 3) is None:
        raise Barrier("its axes are not known until it runs")
    axes = _axes(node, "axes", 3, len(_all(node)), range(math.prod(shape or ())))
    narrow = (given := operand(node, 1)) is not None and given.dtype == ir.DataType.INT32
    return _alike(node, _follow_axes(node, 3, axes, np.int32 if narrow else np.int64))


def _check_length(node: ir.Node, name: str, position: int, length: int) -> None:
    known = argument(node, name, position)
    if (static_shape(operand(node, position)) if known is None else known.shape) not in (None, (length,)):
        raise Barrier(f"its {name} do not fit its rank")


def _pad(node: ir.Node, opset: int) -> Motion:
    count = len(_all(node))
    if operand(node, 3) is not None:
        return _alike(node, _follow_axes(node, 3, _axes(node, "axes", 3, count)))
    _check_length(node, "pads", 1, 2 * count)
    return _alike(node, lambda f, editor: permute_argument(node, "pads", 1, [*f, *(count + a for a in f)], editor))


def _repeating(node: ir.Node, opset: int) -> Motion:
    name = "repeats" if node.op_type == "Tile" else "shape"
    _check_length(node, name, 1, len(_all(node)))
    if static_shape(node.inputs[1]) is None:
        raise Barrier(f"the length of its {name} is unknown")
    return _alike(node, lambda frame, editor: permute_argument(node, name, 1, frame, editor))


def _gather(node: ir.Node, opset: int) -> Motion:
    loops = _all(node)
    axis = _axis(node, len(loops), 0)
    result = (*loops[:axis], *[axis] * len(_dims(node.inputs[1])), *loops[axis + 1 :])
    return Motion({0: loops}, [result], _follow_axis(node, axis))


def _squeeze(node: ir.Node, opset: int) -> Motion:
    dims, loops = _dims(node.inputs[0]), _all(node)
    if not (axes := _axes(node, "axes", 1, len(loops))):
        if None in dims:
            raise Barrier("its axes are not known until it runs")
        return Motion({0: loops}, [tuple(loop for loop in loops if dims[loop] != 1)])
    return Motion({0: loops}, [_without(loops, axes)], _follow_axes(node, 1, axes))


def _unsqueeze(node: ir.Node, opset: int) -> Motion:
    loops = identity(len(_dims(node.outputs[0])))
    axes = _axes(node, "axes", 1, len(loops))
    return Motion({0: _without(loops, axes)}, [loops], _follow_axes(node, 1, axes))


def _reshape(node: ir.Node, opset: int) -> Motion:
    """The axes of both sides fall into groups of equal size, and a group moves as a whole."""
    source, result = _dims(node.inputs[0]), _dims(node.outputs[0])
    if 0 in (*source, *result) or source.count(None) != result.count(None) or result.count(None) > 1:
        raise Barrier("too few of its sizes are static to tell which axes it joins or splits")
    known = [math.prod(filter(None, dims)) for dims in (source, result)]
    if known[0] != known[1] and None not in result:
        raise Barrier("its shapes do not fit")
    unknown = [_ANY_SIZE * other // math.gcd(*known) for other in reversed(known)]
    sizes = [[dim or size for dim in dims] for dims, size in zip((source, result), unknown, strict=True)]

    def adjust(frame: Perm, editor: Editor) -> None:
        become_reshape(node, [dim or -1 for dim in _dims(node.outputs[0])], editor)
        if _dims(node.inputs[0]) == _dims(node.outputs[0]):
            amounts = required(node, 1)
            node.resize_inputs(1)
            editor.drop_if_unused(amounts)
            become(node, "Identity", editor)

    before, after = _groups(*sizes)
    return Motion({0: before}, [after], adjust, limit="it joins or splits axes, which must stay together and in order")


def _groups(source: list[int], result: list[int]) -> tuple[Loops, Loops]:
    sides: list[tuple[list[int], list[int]]] = [(source, []), (result, [])]  # the sizes that are left, and the loops
    loop = 0
    while source or result:
        ones = [side for side in sides if side[0][:1] == [1]]
        for sizes, loops in ones:
            sizes.pop(0)
            loops.append(loop)
        taken = [1, 1]
        while not ones and (taken[0] != taken[1] or taken[0] == 1):
            smaller = int(taken[1] < taken[0])
            taken[smaller] *= sides[smaller][0].pop(0)
            sides[smaller][1].append(loop)
        loop += 1
    return tuple(sides[0][1]), tuple(sides[1][1])


def _shape(node: ir.Node, opset: int) -> Motion:
    loops = _all(node)
    taken = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))

    def adjust(frame: Perm, editor: Editor) -> None:
        node.attributes.clear()
        picked = editor.add_after(node.outputs[0], "permuted", "Gather", {}).producer()
        assert picked is not None
        set_argument(picked, "indices", 1, inverse(frame)[taken], editor)
        node.outputs[0].shape = ir.Shape([len(loops)])

    return Motion({0: loops}, [], adjust) if node.op_type == "Shape" else Motion({0: loops}, [])


def _resize(node: ir.Node, opset: int) -> Motion:
    """Runtimes interpolate over the last axes, and ONNX Runtime also over the middle two of four."""
    count, mode = len(_all(node)), node.attributes.get_string("mode", "nearest")
    if opset < 11 or node.attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise Barrier("it needs its channels first")
    if (resized := resized_axes(node)) is None and mode != "nearest":
        raise Barrier("which axes it resizes is not known until it runs")
    plain = mode != "cubic" and not node.attributes.get_int("antialias", 0)

    def allows(frame: Perm) -> bool:
        places = {frame.index(axis) for axis in resized or ()}
        spatial = count >= 4 and places <= set(range(2, count))
        return mode == "nearest" or spatial or (plain and count == 4 and places <= {1, 2})

    def adjust(frame: Perm, editor: Editor) -> None:
        for name, position in (("scales", 2), ("sizes", 3)):
            if (given := operand(node, position)) is not None and static_shape(given) != (0,):
                permute_argument(node, name, position, frame, editor)

    if "axes" in node.attributes:
        motion = _alike(node, _follow_axes(node, len(node.inputs), _axes(node, "axes", len(node.inputs), count)))
    elif all(static_shape(value) in ((0,), (count,)) for value in node.inputs[2:] if value):
        motion = _alike(node, adjust)
    else:
        raise Barrier("its scales or sizes are not known to fit its rank")
    return replace(
        motion, allows=allows, limit="" if mode == "nearest" else "runtimes interpolate over spatial axes only"
    )


_MOTIONS: dict[str, Callable[[ir.Node, int], Motion]] = {
    **dict.fromkeys(UNARY_OPS, _unary),
    **dict.fromkeys(BROADCASTING_OPS, _broadcasting),
    **dict.fromkeys(_DEFAULT_AXIS, _along_an_axis),
    **dict.fromkeys(_SOFTMAXES, _softmax),
    **dict.fromkeys([*_REDUCTIONS, "ArgMax", "ArgMin"], _reduction),
    **dict.fromkeys(["DequantizeLinear", "QuantizeLinear"], _quantisation),
    **dict.fromkeys(["Expand", "Tile"], _repeating),
    **dict.fromkeys(["Flatten", "Reshape"], _reshape),
    **dict.fromkeys(["Shape", "Size"], _shape),
    "CumSum": _cumulative_sum,
    "Gather": _gather,
    "Pad": _pad,
    "Resize": _resize,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
}
