from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from workbench.graph._nodes import is_used
from workbench.passes._driver import Finding, Outcome, Pass, Rewritten
from workbench.passes._editor import Editor


def remove_dead_node(node: ir.Node, editor: Editor) -> Outcome:
    """Remove nodes and weights that no output needs."""
    if any(is_used(value) for value in node.outputs):
        return None
    editor.remove(node)
    return Rewritten("nothing reads it")


def remove_dead_weights(editor: Editor) -> Iterator[Finding]:
    for graph in editor.model.graphs():
        for name, value in list(graph.initializers.items()):
            if editor.drop_if_unused(value):
                yield name, "initializer", Rewritten("nothing reads it")


# Going backward, one sweep removes a whole dead chain.
DEAD_NODES = Pass("dead-nodes", remove_dead_node, backward=True, finish=remove_dead_weights)
