from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from workbench.constants._recipe import literal
from workbench.graph._nodes import argument, constant, is_op, only_reader, rank, required
from workbench.graph._quantisation import BYTES, bounds_of
from workbench.passes._driver import Declined, Outcome, Pass, Rewritten
from workbench.passes._editor import Editor


def recognise_quantise(node: ir.Node, editor: Editor) -> Outcome:
    """Turn spelled-out quantisation into a QuantizeLinear.

    The pattern is a chain of Mul or Div, Round, Clip and Cast. QuantizeLinear divides by its scale, and dividing by a
    reciprocal would round a few values differently. So a Mul is absorbed only if its factor is a power of two. Any
    other Mul stays, and the scale is 1. Bounds narrower than the integer type's range stay as a Clip of the integers.

    Declines bounds that are not constants, or that the integer type cannot hold.
    """
    if not is_op(node, "Cast") or (dtype := ir.DataType(node.attributes["to"].value)) not in BYTES:
        return None
    chain = _Chain(required(node, 0))
    late_round, clip = chain.take("Round"), chain.take("Clip")
    zero = None if late_round else chain.take_scalar("Add")
    if not clip or not (late_round or chain.take("Round")) or chain.value.dtype != ir.DataType.FLOAT:
        return None
    given = [argument(clip, name, at, default) for name, at, default in (("min", 1, -math.inf), ("max", 2, math.inf))]
    if any(bound is None for bound in given):
        return Declined("its bounds are not constants")
    (low, high), ends = (np.asarray(bound).item() for bound in given), bounds_of(dtype)
    if low > high or not all(ends[0] <= number <= ends[1] and number % 1 == 0 for number in (low, high, zero or 0)):
        return Declined(f"its bounds and its zero point are not all {dtype.name.lower()}")
    if editor.opset < (needed := 10 if (low, high) == ends else 12):
        return Declined(f"it needs opset {needed}")

    scale = chain.take_scalar("Div", lambda s: 0 < s < math.inf)
    scale = scale or 1 / (chain.take_scalar("Mul", lambda f: 2**-60 < f < 2**60 and math.frexp(f)[0] == 0.5) or 1)

    def scalar(name: str, number: float, own: ir.DataType = dtype) -> ir.Value:
        return editor.add_constant(node, f"{node.name}.{name}", literal(number, own.numpy()))

    inputs = [chain.value, scalar("scale", scale, ir.DataType.FLOAT), scalar("zero", zero or 0)]
    result = editor.add_node(node, f"{node.name}.quantised", "QuantizeLinear", inputs, {})
    if (low, high) != ends:
        result.type, result.shape = node.outputs[0].type, node.outputs[0].shape
        result = editor.add_node(
            node, f"{node.name}.clipped", "Clip", [result, scalar("min", low), scalar("max", high)], {}
        )
    result.type, result.shape = node.outputs[0].type, node.outputs[0].shape
    editor.replace(node, result, keep_names=True)
    for each in chain.taken:
        editor.remove(each)
    return Rewritten(f"{len(chain.taken) + 1} nodes are a QuantizeLinear")


class _Chain:
    """Walks up from a value, through nodes that nothing else needs."""

    def __init__(self, value: ir.Value) -> None:
        self.value, self.taken = value, list[ir.Node]()

    def take(self, op_type: str, position: int = 0) -> ir.Node | None:
        if not (node := self.value.producer()) or not is_op(node, op_type) or not only_reader(self.value):
            return None
        self.value = required(node, position)
        self.taken.append(node)
        return node

    def take_scalar(self, op_type: str, suits: Callable[[float], bool] = math.isfinite) -> float | None:
        """A node with one number for its other operand, and that number."""
        if not (node := self.value.producer()) or not is_op(node, op_type):
            return None
        for position in (0,) if op_type == "Div" else (0, 1):
            recipe = constant(node.inputs[1 - position])
            is_scalar = recipe and recipe.is_at_hand and math.prod(recipe.shape) == 1
            if recipe and is_scalar and len(recipe.shape) <= (rank(node.inputs[position]) or 0):
                number = float(recipe.evaluate().item())
                return number if suits(number) and self.take(op_type, position) else None
        return None


RECOGNISE_QUANTISE = Pass("recognise-quantise", recognise_quantise)
