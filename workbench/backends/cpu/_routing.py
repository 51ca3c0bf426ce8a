"""Which of the CPU's engines runs each node."""

from __future__ import annotations

import onnx_ir as ir

from workbench.backends._partition import Route
from workbench.backends.cpu import _support
from workbench.backends.cpu._target import Target
from workbench.backends.cpu.tensor._lower import refusal
from workbench.backends.sparse._stage import sparse_refusal
from workbench.graph._nodes import is_op
from workbench.graph._portable import is_sparse_op


def routes(graph: ir.Graph, target: Target) -> dict[ir.Node, Route | str]:
    """A node that both the image kernels and the tensor kernels take stays with its operands, so that it can fuse."""
    found: dict[ir.Node, Route | str] = {}
    for node in graph:
        if is_sparse_op(node):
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


def _prefers_tensors(node: ir.Node, follows: bool, target: Target) -> bool:
    if is_op(node, *_support.WEIGHTED_OPS):  # only the image kernels skip zeros
        return bool(_support.beyond_dense_kernels(node))
    if follows and is_op(node, "Transpose"):  # it is free before a kernel that reads either layout
        return not any(is_op(reader, *_support.WINDOW_OPS) and refusal(reader, target) for reader in node.successors())
    return follows
