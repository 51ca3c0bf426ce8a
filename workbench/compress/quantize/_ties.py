"""A language model's head, and the embedding table that it may be tied to."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from workbench.constants._recipe import Recipe
from workbench.graph._layers import Layer, as_layer
from workbench.graph._nodes import constant, is_op, required
from workbench.passes._editor import Editor

_ROWS = 4096  # that are compared at a time


@dataclass(frozen=True)
class Tie:
    head: Layer
    table: ir.Value  # [vocabulary, width]
    lookups: list[ir.Node]

    def restore(self, editor: Editor) -> None:
        """For a head that stays float. Exposing its weight has made a copy of the table."""
        weight = self.table
        if self.head.output_axis:
            weight = editor.add_node(
                self.head.node, f"{weight.name}.transposed", "Transpose", [weight], {"perm": [1, 0]}
            )
        editor.set_input(self.head.node, 1, weight)


def heads(graph: ir.Graph) -> list[Layer]:
    """The last layer of a graph or a branch, if it has a channel for each row of an embedding table."""
    vocabularies = {table.shape[0] for _, table in _lookups(graph)}
    last = {node.graph: layer for node in graph.all_nodes() if (layer := as_layer(node))}
    return [layer for layer in last.values() if layer.channels in vocabularies]


def ties(graph: ir.Graph) -> Iterator[Tie]:
    """Found by value, since some exporters store the table twice."""
    for head in heads(graph):
        lookups = [n for n, table in _lookups(graph) if n.graph is head.node.graph and _is_weight_of(head, table)]
        if lookups and set(head.value.consumers()) <= {head.node, *lookups}:
            yield Tie(head, required(lookups[0], 0), lookups)


def _lookups(graph: ir.Graph) -> Iterator[tuple[ir.Node, Recipe]]:
    for node in graph.all_nodes():
        picks_rows = is_op(node, "Gather") and node.attributes.get_int("axis", 0) in (0, -2)
        if picks_rows and (table := constant(node.inputs[0])) and len(table.shape) == 2:
            yield node, table


def _is_weight_of(head: Layer, table: Recipe) -> bool:
    if head.kind != "matmul":
        return False
    weight, rows = head.weight.transpose(1, 0) if head.output_axis else head.weight, range(table.shape[0])
    if (weight.shape, weight.dtype) != (table.shape, table.dtype):
        return False
    parts = (rows[start : start + _ROWS] for start in rows[::_ROWS])
    return all(np.array_equal(weight.slice(0, part).evaluate(), table.slice(0, part).evaluate()) for part in parts)
