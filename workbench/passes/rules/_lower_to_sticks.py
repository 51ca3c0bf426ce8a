"""Lowering to the accelerator's format, and taking out the conversions that then meet."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.constants._recipe import literal
from workbench.graph._nodes import is_op, is_used, name_of, rank, required, static_shape
from workbench.graph._portable import DOMAIN, VERSION
from workbench.graph._sticks import (
    ELEMENTWISE_OPS,
    STANDARD_OPS,
    STICK,
    TO_HWCK,
    UNSTICK,
    is_stick_op,
    layout_of,
    stickified_inputs,
)
from workbench.passes._driver import Declined, Outcome, Pass, Rewritten
from workbench.passes._editor import Editor

_BY_RANK = {1: "1D", 2: "2D", 3: "3DS", 4: "4D"}


def lower_to_sticks(node: ir.Node, editor: Editor) -> Outcome:
    """Run layers in an accelerator's stick format.

    MatMul, Gemm, Conv and element-wise operators get a Stick before them, which converts to the format, and an Unstick
    after them.

    Declines types other than float32, an unknown rank or one over 4, convolutions that are not 2-D, subgraphs, and
    opsets before 7.
    """
    if not is_op(node, *STANDARD_OPS.values()):
        return None
    result, count = node.outputs[0], stickified_inputs(node.op_type, len(node.inputs))
    data = [value for value in node.inputs[:count] if value is not None]
    if result.dtype != ir.DataType.FLOAT:
        return Declined("only float32 is stickified") if result.dtype and result.dtype.is_floating_point() else None
    if reason := _obstacle(node, data, editor):
        return Declined(reason)

    if is_op(node, "Conv"):
        kernel = data[1]
        dims = None if kernel.shape is None else [kernel.shape[axis] for axis in TO_HWCK]
        data[1] = _once(node, editor, kernel, "hwck", "Transpose", {"perm": TO_HWCK}, dims)
        layout, layouts = "NCHW", ["NCHW", "HWCK", "1D"]
    elif is_op(node, *ELEMENTWISE_OPS):
        # Keeping the layout of the operator before lets the conversions between the two cancel.
        data = [_raised(node, editor, value, rank(result) or 0) for value in data]
        before = (_unsticked_layout(value) for value in data if rank(value) == rank(result))
        layout = next(filter(None, before), _by_rank(result))
        layouts = [layout if rank(value) == rank(result) else _by_rank(value) for value in data]
    else:
        data = [_raised(node, editor, value, 1) for value in data]
        layout, layouts = _by_rank(result), [_by_rank(value) for value in data]

    editor.model.opset_imports[DOMAIN] = VERSION
    sticks = [
        _once(node, editor, value, f"stick{own}", STICK, {"layout": own}, value.shape)
        for value, own in zip(data, layouts, strict=False)
    ]
    given = {**node.attributes, "layout": layout}
    inputs = [*sticks, *node.inputs[count:]]
    lowered = editor.add_node(node, f"{node.name}.sticks", f"Stick{node.op_type}", inputs, given, DOMAIN)
    plain = editor.add_node(node, f"{node.name}.unstick", UNSTICK, [lowered], {}, DOMAIN)
    for value in (lowered, plain):
        value.type, value.shape = result.type, result.shape
    editor.replace(node, plain, keep_names=True)
    return Rewritten(f"works on {layout} sticks")


def _obstacle(node: ir.Node, data: list[ir.Value], editor: Editor) -> str | None:
    if node.graph is not editor.model.graph:
        return "it is in a subgraph"
    if editor.opset < 7:
        return "operators are lowered from opset 7 on"
    for value in (*data, node.outputs[0]):
        if (count := rank(value)) is None:
            return f"the rank of '{value.name}' is unknown"
        if count > 4 or (count == 0 and value is node.outputs[0]):
            return f"'{value.name}' has rank {count}, and the layouts have ranks 1 to 4"
    if is_op(node, "Conv") and [rank(value) for value in data] != [4, 4, 1][: len(data)]:
        return "only a convolution in two dimensions has a layout"
    return None


def _by_rank(value: ir.Value) -> str:
    return _BY_RANK[rank(value) or 1]


def _unsticked_layout(value: ir.Value) -> str | None:
    node = value.producer()
    return layout_of(node.inputs[0]) if node and is_stick_op(node, UNSTICK) else None


def _raised(node: ir.Node, editor: Editor, value: ir.Value, to: int) -> ir.Value:
    """With the leading axes that broadcasting would add. A scalar has no layout, and [C, 1, 1] would take C pages."""
    shape = static_shape(value)
    if shape is None or len(shape) >= to or 0 in shape:  # a Reshape takes a 0 for "as it was"
        return value
    dims = (1,) * (to - len(shape)) + shape
    if (key := (value, dims)) not in editor.seen:
        editor.seen[key] = editor.add_constant(node, f"{value.name}.dims", literal(dims, np.int64))
    return _once(node, editor, value, f"rank{to}", "Reshape", {}, dims, editor.seen[key])


def _once(
    node: ir.Node,
    editor: Editor,
    value: ir.Value,
    suffix: str,
    op_type: str,
    attributes: dict[str, Any],
    dims: Any,
    *others: ir.Value,
) -> ir.Value:
    """A new node on `value`, unless an earlier reader of it had the same one made."""
    if (value, suffix) not in editor.seen:
        domain = DOMAIN if op_type == STICK else ""
        new = editor.add_node(node, f"{name_of(value)}.{suffix}", op_type, [value, *others], attributes, domain)
        new.type, new.shape = ir.TensorType(ir.DataType.FLOAT), ir.Shape(dims)
        editor.seen[value, suffix] = new
    return editor.seen[value, suffix]


def cancel_sticks(node: ir.Node, editor: Editor) -> Outcome:
    """Remove an Unstick that a Stick then undoes.

    Declines a pair whose layouts differ.
    """
    if not is_stick_op(node, STICK) or (before := _unsticked_layout(plain := required(node, 0))) is None:
        return None
    if before != (layout := layout_of(node.outputs[0])):
        return Declined(f"it changes the layout from {before} to {layout}")
    unstick = plain.producer()
    assert unstick is not None
    editor.replace(node, required(unstick, 0))
    if not is_used(plain):
        editor.remove(unstick)
    return Rewritten(f"it undoes '{unstick.name}'")


LOWER_TO_STICKS = Pass("lower-to-sticks", lower_to_sticks, stage=1)
CANCEL_STICKS = Pass("cancel-sticks", cancel_sticks, stage=1)
