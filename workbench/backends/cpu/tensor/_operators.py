"""ONNX operators, as steps of a fusion. Generated code checks nothing, so each checks the shapes that it relies on."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from workbench.backends.cpu.tensor import _functions as fn
from workbench.backends.cpu.tensor._elementwise import CASTS, ELEMENTWISE, cast, cast_halves, power
from workbench.backends.cpu.tensor._formula import Expr
from workbench.backends.cpu.tensor._fusion import Fusion
from workbench.backends.cpu.tensor._tensors import Tensor, Value, common_shape, require
from workbench.backends.cpu.tensor._view import Shape, View
from workbench.graph._nodes import argument, attributes, is_used, required, static_shape
from workbench.graph._permutations import inverse, perm_of

Operator = Callable[..., Value | Sequence[Value]]  # of the fusion, the node and its inputs
OPERATORS: dict[str, Operator] = {}
RESHAPING_OPS = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_MOST_PARTS = 64


def lowers(*op_types: str) -> Callable[[Any], Any]:
    def register(operator: Operator) -> Operator:
        OPERATORS.update(dict.fromkeys(op_types, operator))
        return operator

    return register


def floats(*values: Value | None) -> None:
    require(all(value is None or value.dtype == DataType.FLOAT for value in values), "the kernels are for float32")


def axis_of(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, "its axis is out of range")
    return int(axis) % rank


def opset_of(node: ir.Node) -> int:
    assert node.graph is not None
    return node.graph.opset_imports.get("", 0)


def _known(node: ir.Node, name: str, index: int, default: Any = None) -> list[Any]:
    given = argument(node, name, index, default)
    require(given is not None, f"its '{name}' is not part of the code")
    return np.ravel(given).tolist()


def _declared(node: ir.Node, output: int = 0) -> Shape:
    return static_shape(node.outputs[output]) or ()


# Element by element


@lowers(*ELEMENTWISE)
def _elementwise(f: Fusion, node: ir.Node, *inputs: Value) -> Tensor:
    formula, takes, gives = ELEMENTWISE[node.op_type]
    require(opset_of(node) >= 7 and len(inputs) <= _MOST_PARTS, "its opset is too old, or it has too many operands")
    require({x.dtype for x in inputs} == {inputs[0].dtype} <= set(takes), "there is no kernel for its type")
    return f.map(functools.partial(formula, **attributes(node)), *inputs, dtype=gives or inputs[0].dtype)


@lowers("Cast")
def _cast(f: Fusion, node: ir.Node, x: Value) -> Tensor:
    require(
        x.dtype in (*CASTS, DataType.INT64) and node.attributes["to"].value in CASTS, "there is no kernel for its types"
    )
    to = DataType(node.attributes["to"].value)
    if isinstance(x, Tensor) and x.dtype == DataType.INT64:
        low, high = (f.reshape(f.slice(x.in_halves(), -1, range(at, at + 1)), x.shape) for at in (0, 1))
        return f.map(lambda low, high: cast_halves(low, high, to), low, high, dtype=to)
    return f.map(lambda x: cast(x, to), x, dtype=to)


@lowers("Clip")
def _clip(f: Fusion, node: ir.Node, x: Value, low: Value | None = None, high: Value | None = None) -> Tensor:
    require(x.dtype in CASTS and {each.dtype for each in (x, low, high) if each} == {x.dtype}, "it mixes types")
    for side, name, bound in ((Expr.at_least, "min", low), (Expr.at_most, "max", high)):
        if bound := Tensor.number(node.attributes[name].value, x.dtype) if name in node.attributes else bound:
            require(math.prod(bound.shape) == 1, "its bounds are not scalars")
            x = f.map(side, x, f.reshape(bound, ()), dtype=x.dtype)
    return f.plain(x)


@lowers("Pow")
def _pow(f: Fusion, node: ir.Node, x: Value, _: Value) -> Tensor:
    floats(x)
    exponent, *others = _known(node, "exponent", 1)
    require(not others and abs(exponent) in (0.5, *range(9)), "its exponent is not a half or a small whole number")
    return f.map(lambda x: power(x, exponent), x)


@lowers("Where")
def _where(f: Fusion, _: ir.Node, condition: Value, then: Value, otherwise: Value) -> Tensor:
    require(
        condition.dtype == DataType.BOOL and then.dtype == otherwise.dtype in CASTS, "there is no kernel for its type"
    )
    return f.map(Expr.where, then, condition, otherwise, dtype=then.dtype)


@lowers("BatchNormalization")
def _batch_norm(f: Fusion, node: ir.Node, x: Value, *statistics: Value) -> Tensor:
    floats(x, *statistics)
    require(len(node.outputs) == 1 and not node.attributes.get_int("training_mode", 0), "it is training")
    require(len(x.shape) >= 2 and {each.shape for each in statistics} == {x.shape[1:2]}, "it is not per channel")
    epsilon = node.attributes.get_float("epsilon", 1e-5)

    def normalise(x: Expr, gain: Expr, shift: Expr, mean: Expr, variance: Expr) -> Expr:
        return (x - mean).times_plus(gain / (variance + epsilon).apply("sqrt"), shift)

    return f.map(normalise, x, *(f.reshape(each, (*each.shape, *[1] * (len(x.shape) - 2))) for each in statistics))


# Reductions


def _along(f: Fusion, x: Value, axes: Sequence[int]) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """`x` with these axes as its last one, and the way back for a tensor of that shape or for its reduction."""
    floats(x)
    axes = sorted({axis_of(axis, len(x.shape)) for axis in axes})
    others = [axis for axis in range(len(x.shape)) if axis not in axes]
    outer, inner = ([x.shape[axis] for axis in each] for each in (others, axes))

    def back(y: Tensor) -> Tensor:
        shape = *outer, *(inner if y.shape[-1] > 1 else [1] * len(inner))
        return f.transpose(f.reshape(y, shape), inverse((*others, *axes)))

    return f.in_rows(f.reshape(f.transpose(x, (*others, *axes)), (*outer, math.prod(inner)))), back


def _mean(f: Fusion, rows: Tensor) -> Tensor:
    return f.map(lambda total: total / rows.shape[-1], f.reduce("add", rows))


@lowers("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum")
def _reduce(f: Fusion, node: ir.Node, x: Value, _: Value | None = None) -> Value:
    axes, optional = _known(node, "axes", 1, ()), node.attributes.get_int("noop_with_empty_axes", 0)
    if optional and not axes:
        return x
    rows, back = _along(f, x, axes or list(range(len(x.shape))))
    op = {"ReduceMax": "at least", "ReduceMin": "at most", "ReduceSum": "add"}.get(node.op_type)
    result = f.reduce(op, rows) if op else _mean(f, rows)
    if op in ("at least", "at most"):  # which pass a NaN by
        nans = f.reduce("at least", f.map(fn.is_nan, rows, dtype=DataType.INT32), DataType.INT32)
        result = f.map(lambda y, nans: y.like(math.nan).where(nans, y), result, nans)
    return back(result) if node.attributes.get_int("keepdims", 1) else f.reshape(result, result.shape[:-1])


@lowers("LogSoftmax", "Softmax")
def _softmax(f: Fusion, node: ir.Node, x: Value) -> Tensor:
    flattens = opset_of(node) < 13
    axis = axis_of(node.attributes.get_int("axis", 1 if flattens else -1), len(x.shape))
    rows, back = _along(f, x, range(axis, len(x.shape) if flattens else axis + 1))
    shifted = f.map(Expr.__sub__, rows, f.reduce("at least", rows))
    total = f.reduce("add", powers := f.map(fn.exp_of_negative, shifted))
    if node.op_type == "LogSoftmax":
        return back(f.map(lambda x, total: x - fn.log(total), shifted, total))
    return back(f.map(lambda x, total: x * (1 / total), powers, total))


@lowers("LayerNormalization", "RMSNormalization")
def _layer_norm(f: Fusion, node: ir.Node, x: Value, gain: Value, shift: Value | None = None) -> Tensor:
    floats(gain, shift)
    require(not any(map(is_used, node.outputs[1:])), "its statistics are needed too")
    epsilon, rank = node.attributes.get_float("epsilon", 1e-5), len(x.shape)
    rows, back = _along(f, x, range(axis_of(node.attributes.get_int("axis", -1), rank), rank))
    if node.op_type == "LayerNormalization":
        rows = f.map(Expr.__sub__, rows, _mean(f, rows))
    variance = _mean(f, f.map(lambda x: x * x, rows))
    normal = back(f.map(lambda x, variance: x * (1 / (variance + epsilon).apply("sqrt")), rows, variance))
    return f.map(Expr.times_plus, normal, gain, shift) if shift else f.map(Expr.__mul__, normal, gain)


# Moving elements


@lowers(*RESHAPING_OPS)
def _reshape(f: Fusion, node: ir.Node, x: Value, _: Value | None = None) -> Value:
    require(math.prod(_declared(node)) == math.prod(x.shape), "it changes the number of elements")
    return f.reshape(x, _declared(node))


@lowers("Transpose")
def _transpose(f: Fusion, node: ir.Node, x: Value) -> Value:
    require(sorted(perm := perm_of(node) or ()) == list(range(len(x.shape))), "its perm does not fit its operand")
    return f.transpose(x, perm)


@lowers("Expand")
def _expand(f: Fusion, node: ir.Node, x: Value, _: Value) -> Value:
    return f.broadcast(x, common_shape(x.shape, _declared(node)))


@lowers("Slice")
def _slice(f: Fusion, node: ir.Node, x: Value, *_: Value) -> Value:
    starts, ends = _known(node, "starts", 1), _known(node, "ends", 2)
    axes, steps = _known(node, "axes", 3, range(len(starts))), _known(node, "steps", 4, [1] * len(starts))
    require(len(starts) == len(ends) == len(axes) == len(steps) and all(steps), "its bounds are invalid")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = x.shape[axis := axis_of(axis, len(x.shape))]
        require(kept := range(size)[max(start, -size) : end : step], "its result is empty")
        x = f.slice(x, axis, kept)
    return x


@lowers("Split")
def _split(f: Fusion, node: ir.Node, x: Value, _: Value | None = None) -> list[Value]:
    axis, shapes = axis_of(node.attributes.get_int("axis", 0), len(x.shape)), [static_shape(v) for v in node.outputs]
    sizes = [shape[axis] if shape and len(shape) == len(x.shape) else 0 for shape in shapes]
    require(all(sizes) and sum(sizes) == x.shape[axis], "its parts do not add up")
    return [f.slice(x, axis, kept) for kept in _ranges(sizes)]


def _ranges(sizes: Sequence[int]) -> Iterator[range]:
    return itertools.starmap(range, itertools.pairwise(itertools.accumulate(sizes, initial=0)))


def _joined(f: Fusion, parts: Sequence[Value], axis: int) -> Tensor:
    """Each part's own kernel writes it in its place."""
    sizes, first = [part.shape[axis] for part in parts], parts[0]
    result = f.block((*first.shape[:axis], sum(sizes), *first.shape[axis + 1 :]), first.dtype)
    for part, kept in zip(parts, _ranges(sizes), strict=True):
        place = f.slice(result, axis, kept)
        require((part.shape, part.dtype) == (place.shape, place.dtype), "its operands do not fit together")
        f.write(part, place)
    return result


@lowers("Concat")
def _concat(f: Fusion, node: ir.Node, *parts: Value) -> Tensor:
    require(parts[0].dtype != DataType.INT64, "there is no kernel for its type")
    require(len(parts) <= _MOST_PARTS and len({len(part.shape) for part in parts}) == 1, "it has too many operands")
    return _joined(f, parts, axis_of(node.attributes.get_int("axis", 1), len(parts[0].shape)))


@lowers("Pad")
def _pad(f: Fusion, node: ir.Node, x: Value, _: Value | None = None, fill: Value | None = None, *__: Value) -> Value:
    pads, axes = _known(node, "pads", 1), _known(node, "axes", 3, range(len(x.shape)))
    require(node.attributes.get_string("mode", "constant") == "constant", "the kernel pads with a constant only")
    require(x.dtype != DataType.INT64, "there is no kernel for its type")
    fill = fill or Tensor.number(node.attributes.get_float("value", 0.0), x.dtype)
    require(len(pads) == 2 * len(axes) and min(pads, default=0) >= 0 and math.prod(fill.shape) == 1, "it crops")
    for axis, before, after in zip((axis_of(at, len(x.shape)) for at in axes), pads, pads[len(axes) :], strict=False):
        ends = [(*x.shape[:axis], count, *x.shape[axis + 1 :]) for count in (before, after)]
        head, tail = ([f.broadcast(f.reshape(fill, ()), shape)] if shape[axis] else [] for shape in ends)
        x = _joined(f, [*head, x, *tail], axis) if head or tail else x
    return x


@lowers("Gather", "GatherND")
def _gather(f: Fusion, node: ir.Node, data: Value, indices: Tensor) -> Value:
    """The stage checks the indices before it runs, so they must come from outside it. No kernel computes int64."""
    outside = indices.dtype == DataType.INT64 or required(node, 1).producer() is None
    require(outside and indices.dtype in (DataType.INT32, DataType.INT64), "its indices are computed in int32")
    require(math.prod(data.shape) < 2**31, "its data has 2^31 elements or more")
    require(data.dtype != DataType.INT64, "there is no kernel for its type")
    if node.op_type == "Gather":
        axis, parts = axis_of(node.attributes.get_int("axis", 0), len(data.shape)), [indices]
    else:
        require(not node.attributes.get_int("batch_dims", 0), "it has batch_dims")
        require(indices.shape and indices.shape[-1] <= len(data.shape), "its indices do not fit its data")
        axis, places = 0, range(indices.shape[-1])
        parts = [f.reshape(f.slice(indices, -1, range(at, at + 1)), indices.shape[:-1]) for at in places]
    return data.each(lambda part: _gathered(f, f.stored(part), axis, parts))


def _gathered(f: Fusion, table: Tensor, axis: int, indices: Sequence[Tensor]) -> Tensor:
    """With indices for each of a run of axes from this one on."""
    picked = slice(axis, axis + len(indices))
    table = table if all(len(modes) <= 1 for modes in table.view.axes[picked]) else f.copied(table)
    before, after, count = table.view.axes[:axis], table.view.axes[picked.stop :], indices[0].shape
    shape = *table.shape[:axis], *count, *table.shape[picked.stop :]
    first = table.seen(View((*before, *[()] * len(count), *after), table.view.offset).broadcast(shape))
    moving = [
        (own, *modes[0])
        for own, modes in zip(indices, table.view.axes[picked], strict=True)
        if modes and modes[0].stride
    ]
    if not moving:
        return first
    group = f.start(shape)
    beyond = group.formula.constant(0, is_float=False)
    for own, size, stride in moving:
        at = f.load(group, f.broadcast(f.reshape(own, (*count, *[1] * len(after))), shape), group.frame)
        beyond += (at + size).where(at < 0, at).clamp(0, size - 1) * stride  # another thread may change them meanwhile
    return group.result(f.load(group, first, group.frame, beyond), table.dtype)
