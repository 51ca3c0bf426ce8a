"""Which of the CPU's engines runs each node."""

from __future__ import annotations

import onnx_ir as ir

from workbench.backends._partition import Route
from workbench.backends.cpu import _support
from workbench.backends.cpu._target import Target
from workbench.backends.cpu.tensor._lower import refusal
from workbench.backends.sparse._stage import sparse_refusal
from workbench.graph._layers import as_layer
from workbench.graph._nodes import attributes, is_op, required, static_shape
from workbench.graph._portable import is_sparse_op
from workbench.graph._window import pool_axes


def routes(graph: ir.Graph, target: Target) -> dict[ir.Node, Route | str]:
    """A node that both the image kernels and the tensor kernels take stays with its operands, so that it can fuse."""
    found: dict[ir.Node, Route | str] = {}
    doubtful: set[ir.Node] = set()
    for node in graph:
        if _is_inferred_wrongly(node) or not doubtful.isdisjoint(node.predecessors()):
            doubtful.add(node)
            found[node] = "ONNX's shape inference is wrong about a pool with ceil_mode, at or before it"
        elif is_sparse_op(node):
            found[node] = sparse_refusal(node) or Route.SPARSE
        elif not (reason := _support.refusal(node)):
            producers = {found[producer] for producer in node.predecessors()}
            moves = _prefers_tensors(node, producers == {Route.TENSORS}, target) and not refusal(node, target)
            found[node] = Route.TENSORS if moves else Route.MAIN
        elif other := refusal(node, target):
            found[node] = reason if is_op(node, *_support.WINDOW_OPS) else other
        else:
            found[node] = Route.TENSORS
    return found


def _is_inferred_wrongly(node: ir.Node) -> bool:
    """Before opset 22 it counts a last window that starts past the end, which runtimes leave out."""
    if not is_op(node, "AveragePool", "LpPool", "MaxPool") or not node.attributes.get_int("ceil_mode", 0):
        return False
    source, result = static_shape(node.inputs[0]), static_shape(node.outputs[0])
    try:
        return bool(
            source and result and result[2:] != tuple(a.outputs for a in pool_axes(source[2:], attributes(node)))
        )
    except ValueError:
        return False


def _prefers_tensors(node: ir.Node, follows: bool, target: Target) -> bool:
    if is_op(node, *_support.WEIGHTED_OPS):  # only the image kernels skip zeros
        layer, flattened = as_layer(node), follows and is_op(required(node, 0).producer(), "Flatten", "Reshape")
        in_a_transformer = flattened and layer is not None and layer.kind == "matmul" and not layer.recorded_zeros
        return in_a_transformer or bool(_support.beyond_dense_kernels(node))
    if follows and is_op(node, "Transpose"):  # it is free before a kernel that reads either layout
        return not any(is_op(reader, *_support.WINDOW_OPS) and refusal(reader, target) for reader in node.successors())
    return follows
