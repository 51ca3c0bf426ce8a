"""Taking units of channels out of a graph."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from workbench.compress.prune._links import Cut
from workbench.graph._layers import layers_of
from workbench.graph._nodes import constant, name_of, required
from workbench.passes._editor import Editor


def cut_units(editor: Editor, cuts: Sequence[Cut], gone: np.ndarray) -> None:
    """The graph has its inferred shapes, and loses them."""
    graph = editor.model.graph
    nodes = {name_of(node): node for node in graph}
    for cut in cuts:
        node, kept = nodes[cut.node], np.flatnonzero(~np.isin(cut.numbers, gone))
        if len(kept) == len(cut.numbers):
            continue
        if cut.what == "group":
            node.attributes["group"] = ir.AttrInt64("group", len(kept))
        elif cut.what == "size":
            old = required(node, cut.position)
            editor.set_input(node, cut.position, _with_size(editor, node, old, cut.axis, len(kept)))
            editor.remove_if_unused(old)
        else:
            put_constant(editor, node, cut.position, array_of(required(node, cut.position)).take(kept, cut.axis))
    for value in (value for node in graph for value in node.outputs if not value.is_graph_output()):
        value.shape = None
    for layer in (layer for layer in layers_of(editor.model) if layer.recorded_zeros is not None):
        layer.record_zeros(layer.share_of_zeros(layer.weight.evaluate()))


def array_of(value: ir.Value) -> np.ndarray:
    recipe = constant(value)
    assert recipe is not None
    return recipe.evaluate()


def put_constant(editor: Editor, node: ir.Node, position: int, array: np.ndarray) -> None:
    old = required(node, position)
    editor.swap_constant(old, [(node, position)], ir.Tensor(np.ascontiguousarray(array)))
    editor.remove_if_unused(old)


def _with_size(editor: Editor, reader: ir.Node, sizes: ir.Value, entry: int, size: int) -> ir.Value:
    """A copy, since layers that keep other numbers of heads may have shared it."""
    if constant(sizes):
        (array := array_of(sizes).copy())[entry] = size
        return editor.add_constant(reader, name_of(sizes), ir.Tensor(array))
    concat = sizes.producer()
    assert concat is not None
    parts = list(filter(None, concat.inputs))
    for index, part in enumerate(parts):
        assert part.shape is not None
        if entry < (length := part.shape.numpy()[0]):
            parts[index] = _with_size(editor, reader, part, entry, size)
            break
        entry -= length
    return editor.add_node(reader, name_of(concat), "Concat", parts, {"axis": 0})
