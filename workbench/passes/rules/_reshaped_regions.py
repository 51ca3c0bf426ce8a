"""Element-wise work between reshapes that undo one another. It can as well be done in the outer shape."""

from __future__ import annotations

import math

import onnx_ir as ir

from workbench.graph._nodes import BROADCASTING_OPS, UNARY_OPS, constant, count_uses, is_op, required
from workbench.graph._symbolic import Facts
from workbench.passes._editor import Editor
from workbench.passes.rules._identities import is_dequantised_weight

RESHAPING = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
_MOST_NODES = 32


def cancel_across(last: ir.Node, facts: Facts, editor: Editor) -> bool:
    """`last` is a reshape. Whether it went, with those at the other ends of the region above it."""
    inner, outer = facts.shape(required(last, 0)), facts.shape(result := last.outputs[0])
    if inner is None or outer is None:
        return False
    region, entries, waiting = dict[ir.Node, None](), list[tuple[ir.Node, int, ir.Node]](), [(last, 0)]
    for reader, index in waiting:
        value = required(reader, index)
        if (
            (known := constant(value))
            and math.prod(known.shape) == 1
            and len(known.shape) <= min(map(len, (inner, outer)))
        ):
            continue
        if (node := value.producer()) is None or facts.shape(value) != inner or len(region) > _MOST_NODES:
            return False
        if is_op(node, *RESHAPING) and facts.shape(source := required(node, 0)) == outer:
            if is_dequantised_weight(source):
                return False
            entries.append((reader, index, node))
        elif not is_op(node, *UNARY_OPS, *BROADCASTING_OPS) or len(node.outputs) > 1:
            return False
        elif node not in region:
            region[node] = None
            waiting += [(node, at) for at, each in enumerate(node.inputs) if each]
    uses = sum(count_uses(node.outputs[0]) for node in region)
    if not region or not entries or uses != sum(required(*use).producer() in region for use in waiting):
        return False

    for reader, index, reshape in entries:
        editor.set_input(reader, index, required(reshape, 0))
    for reshape in dict.fromkeys(reshape for _, _, reshape in entries):
        editor.remove_if_unused(reshape.outputs[0])
    for value in (node.outputs[0] for node in region):
        value.shape, facts.shapes[value], facts.elements[value] = result.shape, outer, None
    editor.replace(last, required(last, 0))
    return True
