"""The ONNX operators that stay lazy, as steps of a recipe.

Inputs are positional arguments and attributes are keywords. Where a later opset turned an attribute into an input,
one parameter serves both. The first parameter is the node's results, as shape inference gave them. Operands that
decide a shape are read now, and are no part of the recipe.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.constants._elementwise import CAST_TYPES, ELEMENTWISE, INEXACT, accepts, apply
from workbench.constants._recipe import SMALL_BYTES, Recipe, concat, elementwise, literal
from workbench.constants._tensors import recipe_of

Results = Sequence[Recipe]


def lazy_results(
    op_type: str, operands: Sequence[Recipe | None], attributes: Mapping[str, Any], declared: Results
) -> list[Recipe] | None:
    """None if the operator has no lazy form. Raises ValueError if its arguments do not fit."""
    if op_type in _BUILDERS:
        if not accepts(_BUILDERS[op_type], [declared, *operands], attributes):
            return None
        built = _BUILDERS[op_type](declared, *operands, **attributes)
    else:
        built = checked_elementwise(op_type, operands, attributes, declared[0].dtype)
    if built is None:
        return None
    results = built if isinstance(built, list) else [built]
    if [(r.dtype, r.shape) for r in results] != [(r.dtype, r.shape) for r in declared]:
        raise ValueError("its operands do not give the shape that was inferred")
    return results


def checked_elementwise(
    op_type: str, operands: Sequence[Recipe | None], attributes: Mapping[str, Any], dtype: ir.DataType
) -> Recipe | None:
    given = [operand for operand in operands if operand is not None]
    if op_type not in ELEMENTWISE or not accepts(ELEMENTWISE[op_type], given, attributes):
        return None
    if any(operand.dtype not in CAST_TYPES for operand in given) or dtype not in CAST_TYPES:
        return None
    if op_type in INEXACT and not dtype.is_floating_point():
        return None
    _check_operands(op_type, given, attributes, dtype)
    if (step := elementwise(op_type, given, attributes, dtype)).divides_by_zero:
        raise ValueError("it divides an integer by zero")
    return step


def _check_operands(
    op_type: str, operands: Sequence[Recipe], attributes: Mapping[str, Any], dtype: ir.DataType
) -> None:
    """What a runtime would refuse. Once it is a step, it is too late to decline."""
    if op_type != "Pow" and len({operand.dtype for operand in operands[op_type == "Where" :]}) > 1:
        raise ValueError("its operands differ in type")
    try:
        apply(op_type, [np.ones((), operand.dtype.numpy()) for operand in operands], attributes, dtype)
    except (TypeError, KeyError):
        raise ValueError(f"it is not defined on {operands[0].dtype.numpy()}, or with these attributes") from None


def _cast_like(results: Results, x: Recipe, _like: Recipe, **attributes: Any) -> Recipe | None:
    return checked_elementwise("Cast", [x], {**attributes, "to": int(results[0].dtype)}, results[0].dtype)


def _clip(results: Results, x: Recipe, min: Any = None, max: Any = None) -> Recipe | None:
    def bound(given: Any, default: Any) -> Recipe:
        if isinstance(given, Recipe):
            return given.reshape()
        return literal(default if given is None else given, x.dtype.numpy())

    return checked_elementwise("Clip", [x, bound(min, x.dtype.min), bound(max, x.dtype.max)], {}, x.dtype)


def _reshaped(results: Results, x: Recipe, *_inputs: Any, **_attributes: Any) -> Recipe:
    return x.reshape(*results[0].shape)


def _filled(results: Results, _shape: Recipe, *, value: ir.TensorProtocol | None = None) -> Recipe:
    return (literal(0, np.float32) if value is None else recipe_of(value).reshape()).expand(*results[0].shape)


def _transposed(results: Results, x: Recipe, *, perm: Sequence[int] | None = None) -> Recipe:
    return x.transpose(*(reversed(range(len(x.shape))) if perm is None else perm))


def _slice(results: Results, x: Recipe, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Recipe:
    starts = _numbers(starts)
    steps = [1] * len(starts) if steps is None else _numbers(steps)
    for axis, start, end, step in zip(_axes(axes, x, len(starts)), starts, _numbers(ends), steps, strict=True):
        # Going backward, ONNX moves a start before the beginning to the first element. Python would take nothing.
        x = x.slice(axis, range(x.shape[axis])[max(start, -x.shape[axis]) : end : step])
    return x


def _split(results: Results, x: Recipe, split: Any = None, *, axis: int = 0, num_outputs: int = 0) -> list[Recipe]:
    (axis,) = _axes([axis], x)
    edges = [0, *itertools.accumulate(result.shape[axis] for result in results)]
    if edges[-1] != x.shape[axis]:
        raise ValueError("its parts do not add up to its input")
    return [x.slice(axis, range(start, stop)) for start, stop in itertools.pairwise(edges)]


def _pad(
    results: Results, x: Recipe, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant"
) -> Recipe | None:
    pads = _numbers(pads)
    count = len(pads) // 2
    for axis, before, after in zip(_axes(axes, x, count), pads[:count], pads[count:], strict=True):
        x = x.slice(axis, range(max(-before, 0), x.shape[axis] - max(-after, 0)))  # a negative amount crops
        before, after, n = max(before, 0), max(after, 0), x.shape[axis]
        if mode == "constant":
            fill = value.reshape() if isinstance(value, Recipe) else literal(value or 0, x.dtype.numpy())
            x = x.pad(axis, before, after, fill)
        elif mode == "edge" and n:
            first, last = x.slice(axis, range(1)), x.slice(axis, range(n - 1, n))
            x = x.pad(axis, before, 0, first).pad(axis, 0, after, last)
        elif mode == "reflect" and max(before, after) < n:
            mirrored = x.slice(axis, range(before, 0, -1)), x.slice(axis, range(n - 2, n - 2 - after, -1))
            x = concat([mirrored[0], x, mirrored[1]], axis)
        elif mode == "wrap" and max(before, after) <= n:
            x = concat([x.slice(axis, range(n - before, n)), x, x.slice(axis, range(after))], axis)
        else:
            return None
    return x


def _numbers(argument: Recipe | Sequence[int]) -> list[int]:
    if isinstance(argument, Recipe) and argument.nbytes > SMALL_BYTES:
        raise ValueError("it has more indices than a tensor has axes")
    return np.ravel(argument.evaluate() if isinstance(argument, Recipe) else argument).tolist()


def _axes(axes: Recipe | Sequence[int] | None, x: Recipe, count: int = 0) -> list[int]:
    """Counted from the front. By default, the first `count`."""
    given, rank = range(count) if axes is None else _numbers(axes), len(x.shape)
    if any(not -rank <= axis < rank for axis in given):
        raise ValueError(f"its input lacks one of the axes {list(given)}")
    return [axis % rank for axis in given]


_BUILDERS: dict[str, Callable[..., Recipe | list[Recipe] | None]] = {
    "CastLike": _cast_like,
    "Clip": _clip,
    "Concat": lambda results, *parts, axis: concat(parts, *_axes([axis], parts[0])),
    "ConstantOfShape": _filled,
    "Expand": lambda results, x, shape: x.expand(*results[0].shape),
    "Pad": _pad,
    "Slice": _slice,
    "Split": _split,
    "Transpose": _transposed,
    **dict.fromkeys(["Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"], _reshaped),
}
