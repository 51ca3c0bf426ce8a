"""Weights as ONNX's sparse tensors. They go in Constant nodes, since its checker refuses a sparse initializer as
the operand of a Conv."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from workbench._progress import progress
from workbench.graph._model import PROTOBUF_LIMIT
from workbench.graph._names import Names
from workbench.graph._nodes import constant, name_of, values_of

_SINCE = 11  # the opset that gave Constant a sparse value
_FEWEST = 256  # numbers, for it to be worth a node
_TYPES = (ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)


def take_sparse_weights(model: ir.Model) -> list[onnx.NodeProto]:
    """Remove the main graph's weights that are smaller sparse, and give the nodes to put in their place."""
    graph, nodes, room = model.graph, [], PROTOBUF_LIMIT  # loading makes them dense, up to that
    names = Names(graph.all_nodes())
    for value in progress("Compressing", values_of(graph) if model.opset_imports.get("", 0) >= _SINCE else []):
        recipe = constant(value)
        if recipe is None or recipe.dtype not in _TYPES or value.is_graph_output() or recipe.nbytes > room:
            continue
        weight = np.ascontiguousarray(recipe.evaluate()).ravel()
        bits = weight.view(f"u{weight.itemsize}")  # so that -0 stays
        if weight.size < _FEWEST or np.count_nonzero(bits) * (weight.itemsize + 8) >= weight.nbytes:
            continue
        places, room = np.flatnonzero(bits).astype(np.int64), room - weight.nbytes
        parts = numpy_helper.from_array(weight[places], name_of(value)), numpy_helper.from_array(places)
        tensor = helper.make_sparse_tensor(*parts, recipe.shape)
        nodes.append(
            helper.make_node("Constant", [], [name_of(value)], names.fresh(name_of(value)), sparse_value=tensor)
        )
        if node := value.producer():
            graph.remove(node)
        else:
            graph.initializers.pop(name_of(value))
    return nodes
