from __future__ import annotations

import onnx_ir as ir

from workbench.graph._nodes import attributes, constant, is_op, only_reader, required
from workbench.graph._quantisation import has_one_scale
from workbench.passes._driver import Outcome, Pass, Rewritten
from workbench.passes._editor import Editor


def quantise_parts(node: ir.Node, editor: Editor) -> Outcome:
    """Quantise each operand of a Concat in place of its result, so that the kernels before it write bytes."""
    if not is_op(node, "QuantizeLinear") or not is_op(concat := required(node, 0).producer(), "Concat"):
        return None
    assert concat is not None
    steps = node.inputs[1:]
    if not only_reader(concat.outputs[0]) or not has_one_scale(node) or not all(constant(x) for x in steps if x):
        return None
    parts = []
    for value in filter(None, concat.inputs):
        parts.append(
            part := editor.add_node(node, f"{value.name}.quantised", node.op_type, [value, *steps], attributes(node))
        )
        part.type, part.shape = node.outputs[0].type, value.shape
    result = editor.add_node(node, f"{concat.name}.quantised", "Concat", parts, attributes(concat))
    result.type, result.shape = node.outputs[0].type, node.outputs[0].shape
    editor.replace(node, result, keep_names=True)
    editor.remove(concat)
    return Rewritten(f"its {len(parts)} parts are quantised before they are joined")


QUANTISE_PARTS = Pass("quantise-parts", quantise_parts)
