"""Cutting a graph into the parts that a backend runs and the parts left to ONNX Runtime."""

from __future__ import annotations

import itertools
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

import onnx_ir as ir

from workbench.constants._elementwise import PLAIN_TYPES
from workbench.graph._layers import Layer, as_layer, as_quantised_layer
from workbench.graph._nodes import constant, is_op, name_of, reads, required

_VIEW_OPS = ("Expand", "Flatten", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


class Route(IntEnum):
    """Engines take their turns in this order, round and round."""

    MAIN = 0
    FALLBACK = 1
    SPARSE = 2


Routes = Mapping[ir.Node, Route | str]  # a string says why the node falls back


@dataclass(frozen=True)
class Part:
    nodes: list[ir.Node]
    route: Route
    inputs: list[ir.Value]  # computed elsewhere, or fed; constants are not among them
    outputs: list[ir.Value]

    @property
    def layers(self) -> list[Layer]:
        return [layer for node in self.nodes if (layer := as_layer(node) or as_quantised_layer(node))]

    @property
    def native(self) -> bool:
        return self.route is not Route.FALLBACK

    @property
    def name(self) -> str:
        return name_of(self.nodes[0]) + (f" and {len(self.nodes) - 1} more" if len(self.nodes) > 1 else "")


def partition(graph: ir.Graph, routes: Routes) -> tuple[list[Part], dict[str, str]]:
    """The parts in running order, and the reason for each fallback node."""
    reasons = {node: route for node, route in routes.items() if isinstance(route, str)}
    operands = {node: reads(node) for node in graph}

    def route_of(node: ir.Node) -> Route:
        return Route.FALLBACK if node in reasons else Route(routes[node])  # type: ignore[arg-type]

    # Each node takes the earliest level of its engine that its operands allow.
    level: dict[ir.Node, int] = {}
    for node in graph:
        earliest = max((level[p] for value in operands[node] if (p := value.producer())), default=0)
        level[node] = earliest + (route_of(node) - earliest) % len(Route)
    for node in reversed(_deferred(graph, reasons)):
        latest = min((level.get(reader, level[node]) for reader in node.successors()), default=level[node])
        level[node] = latest - (latest - route_of(node)) % len(Route)

    # A value that NumPy cannot hold must stay in one session, which then takes all the levels between.
    swallowed: dict[int, ir.Value] = {}
    for node in graph:
        for value in operands[node]:
            if (producer := value.producer()) and not can_pass(value):
                swallowed |= dict.fromkeys(range(level[producer] + 1, level[node] + 1), value)
    merged = [0]
    for each in range(1, max(level.values(), default=0) + 1):
        merged.append(merged[-1] if each in swallowed else each)
    groups: dict[int, list[ir.Node]] = {}
    for node in graph:
        if node not in reasons and (passed := swallowed.get(level[node]) or swallowed.get(level[node] + 1)):
            reasons[node] = f"it lies between two nodes that pass '{passed.name}', of no NumPy type"
        groups.setdefault(merged[level[node]], []).append(node)

    def enters(value: ir.Value, key: int) -> bool:
        if groups[key][0] not in reasons and constant(value):
            return False  # a backend collects constants itself, even one that a Constant node holds
        producer = value.producer()
        return value.is_graph_input() if producer is None else merged[level[producer]] != key

    inputs = {
        key: list(dict.fromkeys(value for node in nodes for value in operands[node] if enters(value, key)))
        for key, nodes in groups.items()
    }
    needed = {*graph.outputs, *itertools.chain(*inputs.values())}
    parts = [
        Part(nodes, route_of(nodes[0]), inputs[key], [v for node in nodes for v in node.outputs if v in needed])
        for key, nodes in sorted(groups.items())
    ]
    return parts, {name_of(node): reasons[node] for node in graph if node in reasons}


def _deferred(graph: ir.Graph, fallbacks: Container[ir.Node]) -> list[ir.Node]:
    """The nodes that had better wait for their readers: a product wants the integers behind a DequantizeLinear."""
    nodes: dict[ir.Node | None, None] = {}
    for node in graph:
        views = is_op(node, *_VIEW_OPS) and required(node, 0).producer() in nodes
        if node not in fallbacks and (views or is_op(node, "DequantizeLinear") or not all(map(can_pass, node.outputs))):
            nodes[node] = None
    return [node for node in nodes if node]


def constants_read_by(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    operands = dict.fromkeys(value for node in nodes for value in reads(node))
    return [value for value in operands if value.is_initializer() and not value.is_graph_input()]


def cut_out(
    whole: ir.Model, nodes: Sequence[ir.Node], inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]
) -> ir.Model:
    """A model of these nodes alone, with the constants that they read."""
    constants = dict.fromkeys([*constants_read_by(nodes), *(v for v in outputs if v.is_initializer() and constant(v))])
    view = ir.GraphView(inputs, outputs, nodes=nodes, initializers=list(constants), opset_imports=whole.opset_imports)
    graph = view.clone()
    graph.name = "part"
    return ir.Model(graph, ir_version=whole.ir_version, functions=[*whole.functions.values()])


def can_pass(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.dtype in PLAIN_TYPES
