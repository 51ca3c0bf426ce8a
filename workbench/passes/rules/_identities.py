from __future__ import annotations

import onnx_ir as ir

from workbench.graph._nodes import argument, constant, is_op, is_random, is_used, operand, static_shape
from workbench.passes._driver import Declined, Outcome, Pass, Rewritten
from workbench.passes._editor import Editor


def remove_identity(node: ir.Node, editor: Editor) -> Outcome:
    """Remove nodes that change nothing.

    These are Identity, Dropout at inference, a Cast to the same type, a Transpose that moves no axis, a Pad whose
    amounts are all 0, a Concat of one tensor, and a Reshape, Flatten or Expand to the same static shape.

    Declines a node whose removal would give one name to an input and an output, or to two outputs. A Reshape of a
    dequantised weight, which ONNX Runtime would mishandle without it.
    """
    source = operand(node, 0)
    if node.domain or source is None or not _changes_nothing(node, source):
        return None
    result, *others = node.outputs
    if is_op(node, "Reshape") and is_dequantised_weight(source):
        return Declined("it keeps ONNX Runtime from misreading a quantised weight, or rounding what that multiplies")
    if any(is_used(value) for value in others):
        return Declined("its mask is needed")
    if result.is_graph_output() and not editor.can_rename(source, result):
        if constant(source):
            return None  # that is how a constant becomes an output
        return Declined(f"'{source.name}' and the output '{result.name}' must both keep their names")
    editor.replace(node, source)
    return Rewritten("it changes nothing")


def is_dequantised_weight(value: ir.Value) -> bool:
    source = value.producer()
    return source is not None and is_op(source, "DequantizeLinear") and constant(source.inputs[0]) is not None


def _changes_nothing(node: ir.Node, source: ir.Value) -> bool:
    match node.op_type:
        case "Identity":
            return True
        case "Dropout":
            return not is_random(node)
        case "Cast":
            return source.dtype is not None and source.dtype == node.attributes["to"].value
        case "Transpose":
            perm = node.attributes.get_ints("perm")  # without one, it reverses the axes
            return perm is not None and list(perm) == list(range(len(perm)))
        case "Pad":
            pads = argument(node, "pads", 1)
            return pads is not None and not pads.any()
        case "Concat":
            return len(node.inputs) == 1
        case "Reshape" | "Flatten" | "Expand":
            shape = static_shape(source)
            return shape is not None and shape == static_shape(node.outputs[0])
    return False


IDENTITIES = Pass("identities", remove_identity)
