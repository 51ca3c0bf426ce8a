"""Two main graphs as plain data to draw: boxes in running order, their edges, and what became of each."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from workbench._display import printable
from workbench.graph._changes import changes_between
from workbench.graph._nodes import name_of, reads

Item = ir.Node | ir.Value  # a value stands for an input or an output


class Box(NamedTuple):
    role: str  # "input", "node" or "output"
    name: str
    op_type: str
    sources: list[int]


class Mark(NamedTuple):
    change: str  # "added", "removed", "changed" or ""
    twin: int | None  # its box on the other side
    how: str = ""


@dataclass(frozen=True)
class Drawing:
    items: list[Item]
    boxes: list[Box]

    @classmethod
    def of(cls, graph: ir.Graph) -> Drawing:
        inputs = [value for value in graph.inputs if not value.is_initializer()]
        places = {value: at for at, value in enumerate(inputs)}
        places |= {value: at for at, node in enumerate(graph, len(inputs)) for value in node.outputs}

        def box(role: str, item: Item, op_type: str, operands: list[ir.Value]) -> Box:
            sources = list(dict.fromkeys(places[value] for value in operands if value in places))
            return Box(role, printable(name_of(item)), printable(op_type), sources)

        boxes = [box("input", value, "input", []) for value in inputs]
        boxes += [box("node", node, node.op_type, reads(node)) for node in graph]
        boxes += [box("output", value, "output", [value]) for value in graph.outputs]
        return cls([*inputs, *graph, *graph.outputs], boxes)


def marks_of(old: ir.Graph, new: ir.Graph, before: Drawing, after: Drawing) -> tuple[list[Mark], list[Mark]]:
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
