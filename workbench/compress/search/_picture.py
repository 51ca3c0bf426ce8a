"""A smaller picture, made inside the graph, so that the model takes what it took before."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from workbench._errors import WorkbenchError
from workbench.compress._augment import interpolated, is_pictures, sides_of
from workbench.graph._model import Model
from workbench.graph._nodes import name_of
from workbench.graph._opset import with_opset
from workbench.passes._editor import Editor
from workbench.runtime._feeds import Feeds

Size = tuple[int, int]
_MARK = "onnx-workbench.smaller"  # in the metadata of our Resize
_STEPS = 16  # about so many would leave nothing


def picture_in(feeds: Feeds) -> tuple[str, np.ndarray]:
    found = [(name, x) for name, x in feeds.items() if is_pictures(x)]
    if len(feeds) != 1 or not found:
        raise WorkbenchError("The model's one input is not a picture in floats.")
    return found[0]


def smaller_sizes(feeds: Feeds) -> list[Size]:
    """Down to half. The steps are a power of two, since strides round other sizes up."""
    x, *others = feeds.values()
    if others or not is_pictures(x):
        return []
    sides = np.array([x.shape[axis] for axis in sides_of(x)])
    step = 2 ** round(np.log2(max(sides.min() / _STEPS, 1)))
    shorter = np.arange((sides.min() - 1) // step, 0, -1) * step
    sizes = [np.rint(sides * each / sides.min() / step).astype(int) * step for each in shorter]
    return [(int(size[0]), int(size[1])) for size in sizes if 2 * size.min() >= max(sides.min(), 4)]


def shrunk(feeds: Feeds, size: Size) -> Feeds:
    """As the graph would do it."""
    name, x = picture_in(feeds)
    for axis, side in zip(sides_of(x), size, strict=True):
        x = interpolated(x, axis, ((np.arange(side) + 0.5) * x.shape[axis] / side - 0.5).clip(0))
    return {name: x}


def with_picture(model: Model, feeds: Feeds, size: Size) -> Model:
    """Pictures like these are shrunk to this size, and others by the same factors."""
    (name, x), copy = picture_in(feeds), with_opset(model.to_ir(), 13)
    editor, scales = Editor(copy), np.ones(4, np.float32)
    for axis, side in zip(sides_of(x), size, strict=True):
        scales[axis] = side / x.shape[axis]
        if float(scales[axis]) * x.shape[axis] < side:  # a size is rounded down
            scales[axis] = np.nextafter(scales[axis], np.float32(2))
    source = next(value for value in copy.graph.inputs if name_of(value) == name)
    factors = editor.add_constant(source, f"{name}.factors", ir.Tensor(scales))
    if ours := next((node for node in source.consumers() if _MARK in node.metadata_props), None):
        editor.set_input(ours, 2, factors)
    else:
        uses = list(source.uses())
        smaller = editor.add_node(
            copy.graph[0], f"{name}.smaller", "Resize", [source, None, factors], {"mode": "linear"}
        )
        copy.graph[0].metadata_props[_MARK] = "1"
        for reader, position in uses:
            editor.set_input(reader, position, smaller)
    for value in (value for node in copy.graph for value in node.outputs if not value.is_graph_output()):
        value.shape = None
    return Model(copy, model._label)
