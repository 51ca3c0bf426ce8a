"""Something to feed a model when the user has no data."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from workbench._errors import WorkbenchError
from workbench.graph._language import IDS, MASK, POSITIONS, TIME, past_inputs
from workbench.graph._model import Model, check_model
from workbench.graph._nodes import describe_type, dims_of, name_of
from workbench.runtime._feeds import Shapes, settle_shapes
from workbench.runtime._integer_inputs import Use, integer_uses


def example_feeds(model: Model, shapes: Shapes | None = None) -> dict[str, np.ndarray]:
    """Seeded normal noise for floats. Indices are spread over what they index, a mask hides the end of each row, and
    an integer that few values suit, such as a size, is one. So is a single boolean.

    A symbolic size that `shapes` does not give is 1 for a batch, 224 for a side of an image, and otherwise 32.
    A language model's cache is empty unless `shapes` implies a length, and its mask and positions fit that.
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
    if past := past_inputs(graph):
        if MASK in feeds:
            feeds[MASK][...] = 1
        if POSITIONS in feeds and settled[POSITIONS]:
            feeds[POSITIONS][...] = settled[name_of(past[0])][TIME] + np.arange(settled[POSITIONS][-1])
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
    settled = settle_shapes(graph, shapes, guess=_usual_size)
    is_decoder = past_inputs(graph) and all(len(settled.get(name, ())) == 2 for name in (IDS, MASK))
    return _with_one_past(graph, settled, shapes or {}) if is_decoder else settled


def _with_one_past(graph: ir.Graph, settled: dict[str, tuple[int, ...]], given: Shapes) -> dict[str, tuple[int, ...]]:
    """The mask spans the past and the new tokens, which no dimension's name can say."""
    dims = {name_of(value): dims_of(value) for value in graph.inputs}
    news = {name: 1 for name in (IDS, POSITIONS) if len(settled.get(name, ())) == 2}
    parts = news, {name_of(value): TIME for value in past_inputs(graph)}, {MASK: 1}

    def stated(axes: Mapping[str, int]) -> int | None:
        sizes = (settled[name][at] for name, at in axes.items() if name in given or (dims[name] or ())[at] is not None)
        return next(sizes, None)

    tokens, past, total = map(stated, parts)
    if tokens is None:
        tokens = settled[IDS][1] if total is None else max(total - (past or 0), 1)
    if past is None:
        past = 0 if total is None else max(total - tokens, 0)
    if total not in (None, past + tokens):
        if MASK not in given:  # a cache of a fixed size, which is written in place
            return settled
        raise WorkbenchError(f"'{MASK}' must span the {past} past tokens and the {tokens} new ones, not {total}.")
    return settled | {
        name: (*settled[name][:at], size, *settled[name][at + 1 :])
        for axes, size in zip(parts, (tokens, past, past + tokens), strict=True)
        for name, at in axes.items()
        if name not in given
    }


def shapes_of(feeds: Mapping[str, np.ndarray]) -> dict[str, list[int]]:
    return {name: list(np.shape(array)) for name, array in feeds.items()}


def _usual_size(shape: ir.Shape, axis: int) -> int:
    if len(shape) != 4:
        return 32
    return 3 if axis == 1 and shape[3] not in (1, 3, 4) else 224
