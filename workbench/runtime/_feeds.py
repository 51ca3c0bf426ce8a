"""The inputs of a compiled function: settling their shapes, and checking what a caller feeds."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench._errors import WorkbenchError, bad_arguments, check_choice, listed
from workbench.graph._dim_order import declared_order, in_order
from workbench.graph._nodes import describe_type, name_of, static_shape
from workbench.graph._permutations import Perm

Shapes = Mapping[str, Sequence[int]]
Feeds = Mapping[str, Any]
MOST_ELEMENTS = 2**34
_PLACEHOLDER = re.compile(r"[\W_]*(-\d+|none|null|nan|unk|unknown|undefined|dyn|dynamic|any|var|variable)?[\W_]*", re.I)


@dataclass(frozen=True)
class Input:
    """`dtype` and `shape` are None for a sequence or a map, which only ONNX Runtime reads and checks."""

    name: str
    dtype: np.dtype | None
    shape: tuple[int, ...] | None
    optional: bool
    order: Perm | None  # None for contiguous

    @classmethod
    def of(cls, value: ir.Value) -> Input:
        dtype = value.type.dtype.numpy() if isinstance(value.type, ir.TensorType) else None
        return cls(name_of(value), dtype, static_shape(value), value.is_initializer(), declared_order(value))

    def check(self, feed: Any) -> Any:
        """The feed as an aligned array in the input's dim order: a copy only if it is not one already."""
        if self.dtype is None:
            return feed
        try:
            array = np.asarray(feed)
        except (ValueError, TypeError, RuntimeError) as error:
            raise WorkbenchError(f"The feed '{self.name}' is not an array: {error}") from error
        strings = self.dtype.kind == "O" and array.dtype.kind in "OU"
        if array.dtype != self.dtype and not strings and array.dtype.newbyteorder() != self.dtype:
            raise WorkbenchError(
                f"The feed '{self.name}' has type {array.dtype}, but the model takes {self.dtype}. "
                f"Convert it with np.asarray(x, '{self.dtype}')."
            )
        if array.shape != self.shape:
            raise WorkbenchError(
                f"The feed '{self.name}' has shape {array.shape}, but the function was compiled for {self.shape}. "
                "Reshape it, or compile with other shapes=."
            )
        return in_order(array, self.order, self.dtype)


def check_feeds(inputs: Mapping[str, Input], feeds: Feeds) -> dict[str, Any]:
    if not isinstance(feeds, Mapping):
        raise WorkbenchError(
            f"Feeds are a dict of arrays by input name ({listed(inputs)}), not {type(feeds).__name__}."
        )
    for name in feeds:
        check_choice("input", name, inputs)
    if missing := [name for name, each in inputs.items() if name not in feeds and not each.optional]:
        raise WorkbenchError(f"No feed for the input {listed(missing)}.")
    return {name: inputs[name].check(feed) for name, feed in feeds.items()}


def copy_feeds(graph: ir.Graph, feeds: Feeds) -> dict[str, np.ndarray]:
    """Checked against a graph, which takes any size where it has none that is static.

    Copies, since a generator may fill the same array again.
    """
    with bad_arguments("read the feeds"):
        shapes = {name: np.shape(feed) for name, feed in feeds.items()} if isinstance(feeds, Mapping) else {}
    inputs = {name_of(v): replace(Input.of(v), shape=shapes.get(name_of(v)), order=None) for v in graph.inputs}
    arrays = check_feeds(inputs, feeds)
    settle_shapes(graph, shapes, guess=lambda *_: 1)
    return {name: np.array(array) for name, array in arrays.items()}


def settle_shapes(
    graph: ir.Graph, shapes: Shapes | None, guess: Callable[[ir.Shape, int], int] | None = None
) -> dict[str, tuple[int, ...]]:
    """A static shape for every tensor input. A symbol sized for one input holds for the others, and a batch is 1.
    For any other axis of unknown size, `guess` is asked."""
    inputs = {name_of(value): value for value in graph.inputs if isinstance(value.type, ir.TensorType)}
    if not isinstance(shapes, Mapping | None):
        raise WorkbenchError(f"shapes is a dict of shapes by input name ({listed(inputs)}), not {shapes!r}.")
    settled = {}
    for name, shape in (shapes or {}).items():
        check_choice("input", name, inputs)
        settled[name] = _checked_shape(inputs[name], shape)
    for name, value in inputs.items():
        if value.const_value is not None:
            settled.setdefault(name, tuple(value.const_value.shape.numpy()))
    symbols = {
        symbol: size
        for name, shape in settled.items()
        for axis, (dim, size) in enumerate(zip(inputs[name].shape or (), shape, strict=False))
        if (symbol := _symbol(dim, axis))
    }

    def size_of(value: ir.Value, axis: int) -> int:
        assert value.shape is not None
        dim = value.shape[axis]
        symbol = _symbol(dim, axis)
        if isinstance(dim, int) and dim >= 0:
            return dim
        if symbol and symbol in symbols:
            return symbols[symbol]
        if axis > 0 and guess is None:
            raise _needs_shape(value)
        size = guess(value.shape, axis) if axis > 0 and guess else 1
        return symbols.setdefault(symbol, size) if symbol else size

    for name, value in inputs.items():
        if name not in settled:
            if value.shape is None:
                raise _needs_shape(value)
            settled[name] = _checked_shape(value, [size_of(value, axis) for axis in range(len(value.shape))])
    return settled


def _symbol(dim: int | ir.SymbolicDim, axis: int) -> str | None:
    """What an exporter writes for every size that it does not know ties no axes together, but for the batches."""
    name = None if isinstance(dim, int) else dim.value
    return None if name and axis > 0 and _PLACEHOLDER.fullmatch(name) else name


def _needs_shape(value: ir.Value) -> WorkbenchError:
    return WorkbenchError(
        f"The input '{value.name}' is {describe_type(value)}, so its size must be given: "
        f"shapes={{'{value.name}': (...)}}, or --shape on the command line."
    )


def _checked_shape(value: ir.Value, shape: Any) -> tuple[int, ...]:
    dims: list[Any] = list(shape) if isinstance(shape, Iterable) else [None]
    if not all(isinstance(dim, numbers.Integral) and not isinstance(dim, bool) and int(dim) >= 0 for dim in dims):
        raise WorkbenchError(f"The shape for '{value.name}' must be whole numbers, none negative, not {shape!r}.")
    sizes = tuple(int(dim) for dim in dims)
    if value.shape is not None:
        fixed = [dim if isinstance(dim, int) and dim >= 0 else None for dim in value.shape]
        if len(fixed) != len(sizes) or any(dim not in (None, size) for dim, size in zip(fixed, sizes, strict=True)):
            raise WorkbenchError(f"The shape {sizes} does not fit the input '{value.name}', {describe_type(value)}.")
    if math.prod(size or 1 for size in sizes) > MOST_ELEMENTS:
        raise WorkbenchError(f"The shape {sizes} for '{value.name}' is past the limit of {MOST_ELEMENTS:,} elements.")
    return sizes
