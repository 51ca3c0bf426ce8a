from __future__ import annotations

import onnx_ir as ir

from workbench.graph._deciding import deciding_inputs
from workbench.graph._nodes import is_op
from workbench.passes._driver import Outcome, Pass
from workbench.passes._editor import Editor
from workbench.passes.rules._fold_constants import fold_weights


def fold_shapes(node: ir.Node, editor: Editor) -> Outcome:
    """Fold only the constants that decide a shape or act as an attribute, such as a Reshape's target."""
    if "deciding" not in editor.seen:
        editor.seen["deciding"] = _deciding_nodes(editor.model.graph)
    return fold_weights(node, editor) if node in editor.seen["deciding"] else None


def _deciding_nodes(graph: ir.Graph) -> set[ir.Node]:
    nodes: set[ir.Node] = set()
    for node in reversed(list(graph.all_nodes())):
        needed = node.inputs if node in nodes and not is_op(node, "Shape", "Size") else deciding_inputs(node)
        nodes.update(producer for value in needed if value and (producer := value.producer()))
    return nodes


FOLD_SHAPES = Pass("fold-shapes", fold_shapes)
