"""Lowering to channels-last operators, and back to standard ones."""

from __future__ import annotations

import onnx_ir as ir

from workbench.graph._nodes import argument, is_op, operand, rank, required
from workbench.graph._permutations import IMAGE_RANKS, inverse, to_last
from workbench.graph._portable import DOMAIN, PREFIXES, SPATIAL_OPS, definition_of, is_form_of
from workbench.graph._resize import scales_of
from workbench.passes._driver import Declined, Outcome, Pass, Rewritten
from workbench.passes._editor import Editor
from workbench.passes._permuting import become, permute_input, permute_result
from workbench.passes.layout._fold_transposes import is_int8_dequantiser
from workbench.passes.layout._frames import look_through
from workbench.passes.layout._motion import Barrier, move
from workbench.passes.layout._motions import motion_of


def to_channels_last(node: ir.Node, editor: Editor) -> Outcome:
    """Run image operators with their channels last.

    Conv, pooling, Resize, Pad and normalisation become channels-last variants, with a Transpose on each side.

    Declines an unknown rank, or one over 5. A node with a second output, such as indices. From opset 21, a node next to
    an int8 QuantizeLinear or DequantizeLinear, since ONNX Runtime would not load the model.
    """
    if not is_op(node, "Pad", *SPATIAL_OPS):
        return None
    source = required(node, 0)
    # A convolution has as many axes as its weight.
    count = rank(source) or (rank(node.inputs[1]) if is_op(node, "Conv", "ConvTranspose") else None)
    if count is None:
        return Declined(f"the rank of '{source.name}' is unknown")
    if count not in IMAGE_RANKS:
        return Declined(f"it has rank {count}, and channels-last is for ranks 3 to 5") if count > 5 else None
    if is_op(node, "Pad"):
        return _pad(node, count, editor)
    if any(value.name for value in node.outputs[1:]):
        return Declined("it has other results than the first, such as indices or running statistics")
    if is_op(node, "ConvTranspose") and "output_shape" in node.attributes and rank(node.outputs[0]) != count:
        return Declined("ONNX cannot infer the rank of its result, so no runtime would load a Transpose after it")
    if editor.opset >= 21 and (is_int8_dequantiser(source.producer()) or _quantised_to_int8(node.outputs[0])):
        return Declined("from opset 21, ONNX Runtime's optimiser may break a Transpose beside an int8 quantiser")
    if is_op(node, "Resize", "Upsample") and (scales_of(node) or [1, 1])[1] not in (1, None):
        return None  # it resizes the second axis, so that is not the channels

    node.resize_outputs(1)
    permute_input(node, 0, to_last(count), editor)
    permute_result(node.outputs[0], to_last(count), editor)
    become(node, f"{PREFIXES[count]}{node.op_type}", editor, DOMAIN)
    return Rewritten(f"is now {node.op_type}")


def _quantised_to_int8(value: ir.Value) -> bool:
    return any(is_op(n, "QuantizeLinear") and n.outputs[0].dtype == ir.DataType.INT8 for n in value.consumers())


def _pad(node: ir.Node, count: int, editor: Editor) -> Outcome:
    """Its variant is itself, with the amounts in another order. That looks like any Pad, so it is turned only once."""
    source, pads = required(node, 0), argument(node, "pads", 1)
    if pads is None or operand(node, 3) is not None or pads.size != 2 * count or pads.reshape(2, -1)[:, :2].any():
        return None
    # Only its neighbours tell that it pads an image.
    neighbours = look_through(source, node.graph).producer(), *node.outputs[0].consumers()
    if node in editor.turned or not any(is_form_of(each, *SPATIAL_OPS) for each in neighbours):
        return None
    try:
        move(node, motion_of(node, editor.opset), to_last(count), editor)
    except Barrier as barrier:
        return Declined(str(barrier))
    editor.turned.add(node)
    return Rewritten("now pads with the channels last")


def to_standard_operator(node: ir.Node, editor: Editor) -> Outcome:
    """Turn our own operators into standard ONNX ones.

    These are the channels-last operators, the MatMul with transpose flags, and the dim-order copies and views. The pass
    does not run when a layout pass is on.
    """
    if (definition := definition_of(node)) is None:
        return None
    for position, perm in definition.before.items():
        permute_input(node, position, tuple(node.attributes[perm].as_ints()) if isinstance(perm, str) else perm, editor)
    if definition.after:
        permute_result(node.outputs[0], inverse(definition.after), editor)
    for name in definition.orders:
        del node.attributes[name]
    become(node, definition.standard, editor)
    return Rewritten(f"is now {node.op_type}")


CHANNELS_LAST_OPERATORS = Pass("channels-last-operators", to_channels_last, stage=1)
STANDARD_OPERATORS = Pass("standard-operators", to_standard_operator)
