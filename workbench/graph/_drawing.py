"""Two graphs as plain data to draw: boxes in running order, their edges, and what became of each."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from workbench._display import printable
from workbench.graph._changes import changes_between
from workbench.graph._nodes import name_of, subgraphs
from workbench.graph._outline import Fold, folds_of

Item = ir.Node | ir.Value  # a value stands for an input or an output


class Box(NamedTuple):
    role: str  # "input", "node" or "output"
    name: str
    op_type: str
    sources: list[tuple[int, int]]  # boxes, and which of their results
    values: list[str]  # its results, and then the initializers that it reads


class Mark(NamedTuple):
    change: str  # "added", "removed", "changed" or ""
    twin: int | None  # its box on the other side
    how: str = ""


class Drawing:
    """The boxes of a subgraph come before the node that owns it, in a fold of their own."""

    def __init__(self, graph: ir.Graph) -> None:
        self.items, self.boxes = list[Item](), list[Box]()
        self._places: dict[ir.Value, tuple[int, int]] = {}
        self._nested: dict[ir.Graph, tuple[list[int], dict[int, list[tuple[str, ir.Graph]]]]] = {}
        self._graph = graph
        self._add_graph(graph)

    @property
    def folds(self) -> list[Fold]:
        return self._folds(self._graph)

    def _add_graph(self, graph: ir.Graph, label: str = "") -> range:
        """Gives the boxes of its outputs."""
        starts, inside = self._nested[graph] = [len(self.boxes)], {}
        prefix = f"{label.partition(' ')[0]} " * bool(label)
        for value in graph.inputs:
            if not value.is_initializer():
                self._add("input", value, f"{prefix}input", [], [value])
                starts.append(len(self.boxes))
        for node in graph:
            if own := _named_subgraphs(node):
                inside[len(starts) - 1] = own
            ends = [(box, 0) for name, subgraph in own for box in self._add_graph(subgraph, name)]
            self._add("node", node, node.op_type, filter(None, node.inputs), node.outputs)
            self.boxes[-1].sources.extend(ends)
            starts.append(len(self.boxes))
        for value in graph.outputs:
            self._add("output", value, f"{prefix}output", [value], [])
            self.boxes[-1].values.insert(0, printable(name_of(value)))
            starts.append(len(self.boxes))
        return range(len(self.boxes) - len(graph.outputs), len(self.boxes))

    def _add(self, role: str, item: Item, op_type: str, read: Iterable[ir.Value], results: Sequence[ir.Value]) -> None:
        operands = list(dict.fromkeys(read))
        sources = [self._places[value] for value in operands if value in self._places]
        values = [printable(name_of(x)) for x in (*results, *(x for x in operands if x not in self._places))]
        self._places |= {value: (len(self.boxes), at) for at, value in enumerate(results)}
        self.items.append(item)
        self.boxes.append(Box(role, printable(name_of(item)), printable(op_type), sources, values))

    def _folds(self, graph: ir.Graph) -> list[Fold]:
        """The outline is of the graph's own boxes, and each takes those of its subgraphs along."""
        starts, inside = self._nested[graph]
        boxes = [self.boxes[stop - 1] for stop in starts[1:]]

        def of_subgraphs(first: int, stop: int) -> list[Fold]:
            owned = [each for at in range(first, stop) for each in inside.get(at, ())]
            spans = ((label, subgraph, self._nested[subgraph][0]) for label, subgraph in owned)
            return [Fold(own[0], own[-1], label, self._folds(subgraph)) for label, subgraph, own in spans if own[1:]]

        def placed(folds: Sequence[Fold], first: int, stop: int) -> list[Fold]:
            found = []
            for fold in folds:
                found += of_subgraphs(first, fold.start)
                within = placed(fold.inside, fold.start, first := fold.stop)
                found.append(replace(fold, start=starts[fold.start], stop=starts[fold.stop], inside=within))
            return found + of_subgraphs(first, stop)

        words = [box.op_type if box.role == "node" else f"{box.role} {at}" for at, box in enumerate(boxes)]
        return placed(folds_of(words), 0, len(boxes))


def _named_subgraphs(node: ir.Node) -> list[tuple[str, ir.Graph]]:
    names = [name for name, each in node.attributes.items() if each.type == ir.AttributeType.GRAPH]
    labels = itertools.chain(names, itertools.repeat("subgraph"))
    return [
        (printable(f"{label} of {node.op_type}"), graph) for graph, label in zip(subgraphs(node), labels, strict=False)
    ]


def marks_of(before: Drawing, after: Drawing) -> tuple[list[Mark], list[Mark]]:
    old, new = ([item for item in each.items if isinstance(item, ir.Node)] for each in (before, after))
    changes = changes_between(old, new)
    places = {
        item if box.role == "node" else box[:2]: at
        for at, (item, box) in enumerate(zip(after.items, after.boxes, strict=True))
    }
    left, right = [], [Mark("added", None)] * len(after.boxes)
    for at, (item, box) in enumerate(zip(before.items, before.boxes, strict=True)):
        twin, how = places.get(box[:2]), ""
        if isinstance(item, ir.Node):
            twin, how = (
                places[changes.pairs[item]] if item in changes.pairs else None,
                printable(changes.changed.get(item, "")),
            )
        left.append(Mark("removed" if twin is None else "changed" if how else "", twin, how))
        if twin is not None:
            right[twin] = left[-1]._replace(twin=at)
    return left, right
