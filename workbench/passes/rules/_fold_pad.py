from __future__ import annotations

import numpy as np
import onnx_ir as ir

from workbench.graph._nodes import argument, is_op, is_used, operand, rank, required
from workbench.passes._driver import Declined, Outcome, Pass, Rewritten
from workbench.passes._editor import Editor


def fold_pad(node: ir.Node, editor: Editor) -> Outcome:
    """Fold a Pad with zeros into the Conv after it.

    Declines a Pad that fills with anything but zeros, crops, or pads the batch or the channels. A Conv with `SAME`
    padding. A Pad before a MaxPool.
    """
    if not is_op(node, "Conv", "MaxPool"):
        return None
    pad = required(node, 0).producer()
    if pad is None or not is_op(pad, "Pad"):
        return None
    if is_op(node, "MaxPool"):
        return Declined("MaxPool ignores its own padding, where padded zeros can be the maximum")
    fill = argument(pad, "value", 2, default=0)
    if pad.attributes.get_string("mode", "constant") != "constant" or fill is None or np.any(fill):
        return Declined(f"'{pad.name}' is not known to pad with zeros")
    if (amounts := _amounts(pad, rank(node.inputs[1]))) is None:
        return Declined(f"the amounts of '{pad.name}' are not known")
    if amounts[:, :2].any() or amounts.min() < 0:
        return Declined(f"'{pad.name}' crops, or pads the batch or the channels")
    if node.attributes.get_string("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return Declined("its automatic padding depends on the padded size")
    spatial = amounts[:, 2:].ravel()
    own = node.attributes.get_ints("pads") or [0] * len(spatial)
    if len(own) != len(spatial):
        return Declined("its own pads do not match its rank")

    node.attributes.pop("auto_pad", None)
    node.attributes["pads"] = ir.AttrInt64s("pads", (spatial + own).tolist())
    editor.set_input(node, 0, required(pad, 0))
    if not is_used(pad.outputs[0]):
        editor.remove(pad)
    return Rewritten(f"took over the padding of '{pad.name}'")


def _amounts(pad: ir.Node, axis_count: int | None) -> np.ndarray | None:
    """A row for the beginnings and a row for the ends, with a column for every axis."""
    pads = argument(pad, "pads", 1)
    if pads is None or pads.size % 2:
        return None
    if operand(pad, 3) is None:
        return pads.reshape(2, -1) if pads.size >= 6 else None
    axes = argument(pad, "axes", 3)
    if axes is None or axis_count is None or axes.size * 2 != pads.size:
        return None
    if np.any((axes < -axis_count) | (axes >= axis_count)):
        return None
    amounts = np.zeros((2, axis_count), np.int64)
    amounts[:, axes.ravel()] = pads.reshape(2, -1)
    return amounts


FOLD_PAD = Pass("fold-pad", fold_pad)
