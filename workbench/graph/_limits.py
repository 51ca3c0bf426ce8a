"""The limits on a model. They lie well above real ones, and are checked before anything recurses or expands."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from graphlib import CycleError, TopologicalSorter
from typing import Any

import onnx
import onnx_ir as ir

from workbench._errors import WorkbenchError
from workbench.graph._nodes import subgraphs

MOST_NODES, MOST_NESTING, MOST_RANK = 500_000, 24, 32

_QUOTED_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"|#[^\n]*|[{}()]')


def check_proto_limits(model: onnx.ModelProto) -> None:
    def inner(node: onnx.NodeProto) -> Iterable[onnx.GraphProto]:
        return (graph for each in node.attribute for graph in ([each.g] if each.HasField("g") else each.graphs))

    def nodes_of(graph: Any) -> Iterable[onnx.NodeProto]:
        _check_count(len(graph.node))
        for value in (*graph.input, *graph.output, *graph.value_info):
            if isinstance(value, onnx.ValueInfoProto):  # a function's inputs and outputs are only names
                _check_rank(value.name, len(value.type.tensor_type.shape.dim))
        for tensor in getattr(graph, "initializer", ()):
            _check_rank(tensor.name, len(tensor.dims))
        return graph.node

    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    _check_expansion({None: model.graph, **functions}, nodes_of, inner)


def check_ir_limits(model: ir.Model) -> None:
    def nodes_of(graph: ir.Graph) -> Iterable[ir.Node]:
        for value in (*graph.inputs, *graph.outputs, *graph.initializers.values()):
            _check_rank(value.name or "", len(value.shape or ()))
        return graph

    _check_expansion(
        {None: model.graph, **{key: each.graph for key, each in model.functions.items()}}, nodes_of, subgraphs
    )


def check_text_nesting(text: str) -> None:
    """ONNX's parser recurses in native code, where running out of stack ends the process."""
    depth = 0
    for match in _QUOTED_OR_BRACKET.finditer(text):
        depth = max(depth + (match[0] in "{(") - (match[0] in "})"), 0)
        _check_nesting(depth - 4)  # a body, a call, a type and a tensor are no subgraphs


def _check_expansion(
    bodies: dict[Any, Any], nodes_of: Callable[[Any], Iterable[Any]], inner: Callable[[Any], Iterable[Any]]
) -> None:
    """As it would be with its functions inlined. A call is a level of nesting, as a subgraph is."""
    counts, depths, calls = dict.fromkeys(bodies, 0), dict.fromkeys(bodies, 0), {key: list[Any]() for key in bodies}
    for key, body in bodies.items():
        waiting = [(body, 0)]
        for graph, depth in waiting:
            depths[key] = _check_nesting(depth)
            for node in nodes_of(graph):
                counts[key] += 1
                waiting += [(each, depth + 1) for each in inner(node)]
                if (called := (node.domain, node.op_type, node.overload)) in bodies:
                    calls[key].append((called, depth + 1))
            _check_count(counts[key])
    try:
        order = list(
            TopologicalSorter({key: {called for called, _ in own} for key, own in calls.items()}).static_order()
        )
    except CycleError as error:
        raise WorkbenchError(f"its function '{error.args[1][0][1]}' calls itself.") from error
    for key in order:
        counts[key] = _check_count(counts[key] + sum(counts[called] for called, _ in calls[key]))
        depths[key] = _check_nesting(max([depths[key], *(depth + depths[called] for called, depth in calls[key])]))


def _check_count(count: int) -> int:
    if count > MOST_NODES:
        raise WorkbenchError(f"it has more than the limit of {MOST_NODES:,} nodes, counting a function's at each call.")
    return count


def _check_nesting(depth: int) -> int:
    if depth > MOST_NESTING:
        raise WorkbenchError(f"its subgraphs and function calls are nested deeper than the limit of {MOST_NESTING}.")
    return depth


def _check_rank(name: str, rank: int) -> None:
    if rank > MOST_RANK:
        raise WorkbenchError(f"'{name}' has {rank:,} axes, and the limit is {MOST_RANK}.")
