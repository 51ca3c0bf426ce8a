"""Something to feed a model when the user has no data."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from workbench._errors import WorkbenchError
from workbench.graph._model import Model, check_model
from workbench.graph._nodes import describe_type, name_of
from workbench.runtime._feeds import Shapes, settle_shapes


def example_feeds(model: Model, shapes: Shapes | None = None) -> dict[str, np.ndarray]:
    """Seeded normal noise for float inputs, and ones for the others, which are usually indices or masks.

    A symbolic size that `shapes` does not give is 1 for a batch, 224 for a side of an image, and otherwise 32.
    """
    check_model(model)
    graph = model._ir.graph
    needed = [value for value in graph.inputs if not value.is_initializer()]
    for value in needed:
        if not isinstance(value.type, ir.TensorType) or value.type.dtype.is_string():
            raise WorkbenchError(f"Cannot make up a value for the input '{value.name}', {describe_type(value)}.")
    settled = usual_shapes(graph, shapes)

    rng, feeds = np.random.default_rng(0), {}
    for value in needed:
        assert value.dtype is not None
        shape, dtype = settled[name_of(value)], value.dtype
        noise = np.asarray(rng.standard_normal(shape, np.float32)) if dtype.is_floating_point() else np.ones(shape)
        feeds[name_of(value)] = noise.astype(dtype.numpy())
    return feeds


def usual_shapes(graph: ir.Graph, shapes: Shapes | None) -> dict[str, tuple[int, ...]]:
    return settle_shapes(graph, shapes, guess=_usual_size)


def shapes_of(feeds: Mapping[str, np.ndarray]) -> dict[str, list[int]]:
    return {name: list(np.shape(array)) for name, array in feeds.items()}


def _usual_size(shape: ir.Shape, axis: int) -> int:
    if len(shape) != 4:
        return 32
    return 3 if axis == 1 and shape[3] not in (1, 3, 4) else 224
