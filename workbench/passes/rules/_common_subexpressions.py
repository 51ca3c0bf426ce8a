from __future__ import annotations

from collections.abc import Hashable

import onnx_ir as ir

from workbench.graph._nodes import constant, is_op, is_random, subgraphs
from workbench.passes._driver import Declined, Outcome, Pass, Rewritten
from workbench.passes._editor import Editor

_COMPARED_BYTES = 128  # constants up to this size are compared by value: axes, shapes, bounds


def share_result(node: ir.Node, editor: Editor) -> Outcome:
    """Compute identical operations only once.

    Constants of up to 128 bytes are compared by value.

    Declines random operators.
    """
    # An operator from another domain may do anything, a function's body included.
    if node.domain or is_op(node, "Constant") or any(subgraphs(node)):
        return None
    key = (
        node.graph,
        node.op_type,
        tuple(_identify(value) for value in node.inputs),
        tuple(ir.serde.serialize_attribute(a).SerializeToString() for _, a in sorted(node.attributes.items())),
        tuple(bool(value.name) for value in node.outputs),
    )
    first = editor.seen.setdefault(key, node)
    if first is node:
        return None
    if is_random(node):
        return Declined(f"it is random, so it differs from '{first.name}'")
    for kept, twin in zip(first.outputs, node.outputs, strict=True):
        if twin.is_graph_output() and is_op(node, "Identity") and not editor.can_rename(kept, twin):
            return None  # it is there to give an output its name
    editor.replace(node, *first.outputs)
    return Rewritten(f"'{first.name}' computes the same")


def _identify(value: ir.Value | None) -> Hashable:
    recipe = constant(value)
    if recipe is None or not recipe.is_at_hand or recipe.nbytes > _COMPARED_BYTES:
        return value
    return recipe.dtype, recipe.shape, recipe.evaluate().tobytes()


COMMON_SUBEXPRESSIONS = Pass("common-subexpressions", share_result)
