"""A decoder's cache: an output that is an input with more at the end of one axis.

A program has the two in one buffer, with room to spare along that axis, and writes only what is new.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import onnx_ir as ir

from workbench.graph._dim_order import declared_order
from workbench.graph._nodes import is_op, name_of
from workbench.graph._sizes import Unknown, alone, is_symbolic
from workbench.graph._sizing import elements_of, shape_of

ROOM_NAME = "<room>"  # no name of a model's is written so
ROOM: Any = alone(Unknown(ROOM_NAME))  # the length of that axis in memory


class Append(NamedTuple):
    past: str
    present: str
    axis: int


def append_of(node: ir.Node) -> Append | None:
    if not is_op(node, "Concat") or len(node.inputs) != 2 or (past := node.inputs[0]) is None:
        return None
    present, shape, axis = node.outputs[0], shape_of(past), node.attributes.get_int("axis", 1)
    if not past.is_graph_input() or not present.is_graph_output() or declared_order(past) or declared_order(present):
        return None
    uses = [use for use in past.uses() if not use.node.outputs or elements_of(use.node.outputs[0]) is None]
    if (
        len(uses) > 1
        or past.is_graph_output()
        or not shape
        or not -len(shape) <= axis < len(shape)
        or not is_symbolic(shape[axis])
    ):
        return None
    return Append(name_of(past), name_of(present), axis % len(shape))
