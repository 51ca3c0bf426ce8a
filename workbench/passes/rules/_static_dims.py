"""Shape computations on a tensor of which only some dimensions are static.

Of a shape [N, 3, 4], the slice from 1 on is a constant. The computation is followed in floats, with NaN for what is
unknown, since every operator here passes a NaN on.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from workbench.constants._lazy_operators import lazy_results
from workbench.constants._recipe import SMALL_BYTES, Recipe, literal
from workbench.graph._deciding import INDEX_TYPES
from workbench.graph._nodes import attributes, constant, required, static_shape

# How many of its first inputs are data, if not all.
_FOLLOWED = {"Add": 2, "Concat": None, "Mul": 2, "Sub": 2} | dict.fromkeys(
    ["Cast", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze"], 1
)


def dims_read_by(node: ir.Node) -> list[int | None] | None:
    """Of a Shape or Size node. None stands for a size that is not static, or for an unknown rank."""
    if (shape := required(node, 0).shape) is None:
        return None
    dims = shape.dims[node.attributes.get_int("start") : node.attributes.get_int("end")]
    return [dim if isinstance(dim, int) and dim >= 0 else None for dim in dims]


def follow(node: ir.Node, partial: Mapping[ir.Value, np.ndarray]) -> np.ndarray | None:
    """What is known of the node's result, if it reads nothing but `partial` values and small constants."""
    if node.op_type not in _FOLLOWED or not any(value in partial for value in node.inputs):
        return None
    shape, count = static_shape(node.outputs[0]), _FOLLOWED[node.op_type] or len(node.inputs)
    if shape is None or 8 * math.prod(shape) > SMALL_BYTES or node.outputs[0].dtype not in INDEX_TYPES:
        return None
    operands: list[Recipe | None] = []
    for position, value in enumerate(node.inputs):
        if value is None:
            operands.append(None)
        elif value in partial and position < count:
            operands.append(literal(partial[value]))
        elif (recipe := constant(value)) and recipe.is_at_hand:
            operands.append(recipe.cast(ir.DataType.DOUBLE) if position < count else recipe)
        else:
            return None
    try:
        result = _evaluate(node, operands, Recipe(ir.DataType.DOUBLE, shape))
    except (ValueError, IndexError):
        return None
    return np.where(abs(result) < 2**31, result, np.nan)  # beyond that, integers might wrap and floats round


def _evaluate(node: ir.Node, operands: list[Recipe | None], declared: Recipe) -> np.ndarray:
    if node.op_type in ("Cast", "Gather"):
        data, *indices = (operand.evaluate() for operand in operands if operand)
        return np.take(data, indices[0], node.attributes.get_int("axis", 0)) if indices else data
    results = lazy_results(node.op_type, operands, attributes(node), [declared])
    return results[0].evaluate() if results else np.full(declared.shape, np.nan)
