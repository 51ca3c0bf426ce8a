from __future__ import annotations

import math

import onnx_ir as ir

from workbench.graph._nodes import constant, is_op, only_reader, required
from workbench.passes._driver import Outcome, Pass, Rewritten
from workbench.passes._editor import Editor

_VIEW_OPS = ("Expand", "Reshape", "Transpose", "Unsqueeze")


def scale_the_queries(node: ir.Node, editor: Editor) -> Outcome:
    """Move a scalar factor from a MatMul's right operand to its left, if the right one is a KV cache."""
    if not is_op(node, "MatMul") or only_reader(scaled := required(node, 1)) is not node or node.inputs[0] is scaled:
        return None
    if (product := scaled.producer()) is None or not is_op(product, "Mul"):
        return None
    keys, factor = required(product, 0), required(product, 1)
    if (number := constant(factor)) is None or len(number.shape) > 1 or math.prod(number.shape) != 1:
        return None
    source = keys
    while (above := source.producer()) and is_op(above, *_VIEW_OPS):
        source = required(above, 0)
    if not is_op(above, "Concat") or not source.is_graph_output():
        return None
    queries = editor.add_node(node, f"{node.name}.queries", "Mul", [node.inputs[0], factor], {})
    queries.type, queries.shape = required(node, 0).type, required(node, 0).shape
    editor.set_input(node, 0, queries)
    editor.set_input(node, 1, keys)
    editor.remove(product)
    return Rewritten("the factor is now on its left operand")


SCALE_THE_QUERIES = Pass("scale-the-queries", scale_the_queries)
