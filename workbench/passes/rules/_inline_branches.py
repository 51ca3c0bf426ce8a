from __future__ import annotations

import onnx_ir as ir

from workbench.graph._nodes import constant, is_op, name_of
from workbench.passes._driver import Outcome, Pass, Rewritten
from workbench.passes._editor import Editor


def inline_branch(node: ir.Node, editor: Editor) -> Outcome:
    """Inline the branch of an If whose condition is known."""
    condition = constant(node.inputs[0]) if is_op(node, "If") and len(node.inputs) == 1 else None
    if condition is None or not condition.is_at_hand or condition.nbytes != 1:
        return None
    name = "then_branch" if condition.evaluate().item() else "else_branch"
    branch, graph = node.attributes.get_graph(name), node.graph
    if branch is None or graph is None or branch.inputs or len(branch.outputs) != len(node.outputs):
        return None

    results, nodes = list(branch.outputs), list(branch)
    branch.outputs.clear()
    for value in list(branch.initializers.values()):
        graph.register_initializer(branch.initializers.pop(name_of(value)))
    branch.remove(nodes)
    graph.insert_before(node, nodes)
    editor.replace(node, *results)
    return Rewritten(f"it always takes its {name}")


INLINE_BRANCHES = Pass("inline-branches", inline_branch)
