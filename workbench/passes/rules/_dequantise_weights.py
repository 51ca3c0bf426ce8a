from __future__ import annotations

import math

import onnx_ir as ir

from workbench.constants._recipe import Recipe
from workbench.graph._nodes import constant, is_op, operand, static_shape
from workbench.graph._quantisation import BYTES, has_integer_form, patch_axes
from workbench.passes._driver import Outcome, Pass, Rewritten
from workbench.passes._editor import Editor


def dequantise_weights(node: ir.Node, editor: Editor) -> Outcome:
    """Dequantise the weights of a convolution that has no integer kernel, such as one with float activations."""
    if not is_op(node, "Conv", "ConvTranspose"):
        return None
    source, weight = static_shape(node.inputs[0]), static_shape(node.inputs[1])
    if source is None or weight is None or (is_op(node, "Conv") and patch_axes(node, source, weight)):
        return None
    if has_integer_form(node):
        return None
    done = [at for at in (1, 2) if _dequantise(node, at, editor)]
    return Rewritten("its weights are dequantised once, when they are collected") if done else None


def _dequantise(node: ir.Node, position: int, editor: Editor) -> bool:
    value = operand(node, position)
    if value is None or not is_op(source := value.producer(), "DequantizeLinear") or value.dtype != ir.DataType.FLOAT:
        return False
    assert source is not None
    numbers, *parameters = recipes = [constant(each) for each in source.inputs if each]
    if not numbers or not all(recipes) or numbers.dtype not in (*BYTES, ir.DataType.INT32):
        return False
    if source.attributes.get_int("block_size", 0) or any(
        zero and zero.dtype != numbers.dtype for zero in parameters[1:]
    ):
        return False
    axis, rank = source.attributes.get_int("axis", 1), len(numbers.shape)
    along = [size if at in (axis, axis + rank) else 1 for at, size in enumerate(numbers.shape)]
    if any(each and math.prod(each.shape) != 1 and each.shape != (math.prod(along),) for each in parameters):
        return False

    def spread(recipe: Recipe | None) -> Recipe:
        assert recipe is not None
        return recipe.cast(ir.DataType.FLOAT).reshape(*(along if math.prod(recipe.shape) > 1 else [1]))

    floats, (scale, *zero) = numbers.cast(ir.DataType.FLOAT), map(spread, parameters)
    weight = (floats - zero[0] if zero else floats) * scale
    editor.set_input(node, position, editor.add_constant(node, f"{value.name}.float", weight))
    return True


DEQUANTISE_WEIGHTS = Pass("dequantise-weights", dequantise_weights)
