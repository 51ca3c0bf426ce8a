"""Something to feed a model when the user has no data."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from workbench._errors import WorkbenchError
from workbench.graph._model import Model, check_model
from workbench.graph._nodes import describe_type, name_of
from workbench.runtime._feeds import Shapes, settle_shapes
from workbench.runtime._integer_inputs import Use, integer_uses


def example_feeds(model: Model, shapes: Shapes | None = None) -> dict[str, np.ndarray]:
    """Seeded normal noise for floats. Indices are spread over what they index, a mask hides the end of each row, and
    an integer that few values suit, such as a size, is one. So is a single boolean.

    A symbolic size that `shapes` does not give is 1 for a batch, 224 for a side of an image, and otherwise 32.
    """
    check_model(model)
    graph = model._ir.graph
    needed = [value for value in graph.inputs if not value.is_initializer()]
    for value in needed:
        if not isinstance(value.type, ir.TensorType) or value.type.dtype.is_string():
            raise WorkbenchError(f"Cannot make up a value for the input '{value.name}', {describe_type(value)}.")
    settled = usual_shapes(graph, shapes)

    uses, rng, feeds = integer_uses(model, settled), np.random.default_rng(0), {}
    for value in needed:
        assert value.dtype is not None
        ones = np.ones(settled[name := name_of(value)], value.dtype.numpy())
        if value.dtype.is_floating_point():
            feeds[name] = np.asarray(rng.standard_normal(ones.shape, np.float32)).astype(ones.dtype)
        else:
            feeds[name] = np.asarray(_whole_numbers(name, ones, uses.get(name, Use()), rng)).astype(ones.dtype)
    return feeds


def is_mask(name: str, like: np.ndarray) -> bool:
    return like.dtype == bool or "mask" in name.lower()


def distinct(rng: np.random.Generator, bound: int, like: np.ndarray) -> np.ndarray:
    """Indices that repeat only where they must."""
    bound = min(bound, np.iinfo(like.dtype).max + 1)
    return rng.permutation(np.resize(rng.choice(bound, min(bound, like.size), False), like.size)).reshape(like.shape)


def _whole_numbers(name: str, ones: np.ndarray, use: Use, rng: np.random.Generator) -> np.ndarray:
    if use.bounds and not use.is_delicate:
        return distinct(rng, min(use.bounds), ones)
    if is_mask(name, ones):
        return _padded(ones, rng)
    if use.is_delicate:
        return np.resize(use.suits or int(1 not in use.bounds), ones.shape)
    if ones.dtype in (np.int8, np.uint8):  # pixels, or quantised values
        return rng.integers(256, size=ones.shape)
    # It may be a mask by another name, which any other number would overflow.
    return _padded(ones, rng) if use.is_converted else rng.integers(1, 100, ones.shape)


def _padded(ones: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each row starts with ones, for at least half its length, and ends in zeros."""
    if ones.size < 2:
        return ones
    length = next(size for size in reversed(ones.shape) if size > 1)
    return (np.arange(length) < rng.integers((length + 1) // 2, length, (ones.size // length, 1))).reshape(ones.shape)


def usual_shapes(graph: ir.Graph, shapes: Shapes | None) -> dict[str, tuple[int, ...]]:
    return settle_shapes(graph, shapes, guess=_usual_size)


def shapes_of(feeds: Mapping[str, np.ndarray]) -> dict[str, list[int]]:
    return {name: list(np.shape(array)) for name, array in feeds.items()}


def _usual_size(shape: ir.Shape, axis: int) -> int:
    if len(shape) != 4:
        return 32
    return 3 if axis == 1 and shape[3] not in (1, 3, 4) else 224
