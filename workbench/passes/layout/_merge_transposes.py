from __future__ import annotations

import onnx_ir as ir

from workbench.graph._nodes import is_op, required
from workbench.graph._permutations import is_identity, perm_of, permute
from workbench.passes._driver import Outcome, Pass, Rewritten
from workbench.passes._editor import Editor


def merge_transposes(node: ir.Node, editor: Editor) -> Outcome:
    """Merge or cancel consecutive Transposes.

    Identical Transposes of one value become one.
    """
    if not is_op(node, "Transpose") or (perm := perm_of(node)) is None:
        return None
    between, outcome = required(node, 0), None
    inner = between.producer()
    if inner and is_op(inner, "Transpose") and (first := perm_of(inner)) is not None and len(first) == len(perm):
        perm = permute(first, perm)
        outcome = Rewritten(f"it {'undoes' if is_identity(perm) else 'took over'} '{inner.name}'")
        if perm:
            node.attributes.add(ir.AttrInt64s("perm", perm))
        editor.set_input(node, 0, required(inner, 0))
        editor.remove_if_unused(between)

    source = required(node, 0)
    if is_identity(perm):
        editor.replace(node, source)
        return outcome or Rewritten("it moves no axis")
    twin = editor.seen.get(key := (node.graph, source, perm))
    if twin is None or not editor.holds(twin):
        editor.seen[key] = node
        return outcome
    editor.replace(node, twin.outputs[0])
    return Rewritten(f"'{twin.name}' does the same")


MERGE_TRANSPOSES = Pass("merge-transposes", merge_transposes)
