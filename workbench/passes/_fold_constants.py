from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from workbench._display import in_bytes
from workbench._errors import WorkbenchError
from workbench.constants._operators import PLAIN_TYPES
from workbench.constants._recipe import GeneralOperator, Recipe, Source, Step, literal, stays_lazy
from workbench.graph._layers import why_not_constant
from workbench.graph._nodes import (
    attributes,
    constant,
    is_op,
    is_random,
    only_reader,
    required,
    static_shape,
    subgraphs,
)
from workbench.graph._shapes import refine_shapes
from workbench.passes._driver import Declined, Outcome, Pass, Rewritten
from workbench.passes._editor import Editor

_QUANTISATION_OPS = ("DequantizeLinear", "QuantizeLinear", "DynamicQuantizeLinear")
_FREE_BYTES = 64  # a result this small takes less room than the node that computes it


@dataclass(frozen=True)
class FoldConstant:
    """Replace what depends only on constants, or on static shapes, by a constant.

    Declines random operators, quantisation, and folds that would grow the model: by more than `node_growth`
    bytes each, or `total_growth` together. All that is decided from shapes, before anything is computed.
    """

    node_growth: int = 64 * 2**10
    total_growth: int = 2**20

    def __call__(self, node: ir.Node, editor: Editor) -> Outcome:
        if node.domain or any(subgraphs(node)):
            return None
        refine_shapes(node, editor.model.opset_imports)  # an earlier fold may have settled them
        if is_op(node, "Constant", "Identity") and node.outputs[0].is_graph_output():
            return None  # as folded as an output gets
        if is_op(node, "Constant"):
            recipe = constant(node.outputs[0])
            return _replace(node, [recipe.tensor], editor) if isinstance(recipe, Source) else None
        if is_op(node, "Shape", "Size"):
            return _fold_shape(node, editor)

        operands = [constant(value) for value in node.inputs]
        if any(value is not None and not value.is_initializer() and recipe is None
               for value, recipe in zip(node.inputs, operands, strict=True)):  # fmt: skip
            return None
        if reason := _obstacle(node):
            return Declined(reason)
        results = [Recipe(v.dtype, shape) for v in node.outputs if v.dtype and (shape := static_shape(v)) is not None]
        if len(results) != len(node.outputs):
            return Declined("the size of its result is unknown until it runs")
        if any(r is not None and r.dtype.is_string() for r in (*operands, *results)):
            return Declined("it works on strings")

        freed = sum(r.nbytes for v, r in zip(node.inputs, operands, strict=True) if v and r and only_reader(v))
        growth = sum(result.nbytes for result in results) - freed - _FREE_BYTES
        if growth > self.node_growth:
            return Declined(f"it would grow the model by {in_bytes(growth)}")
        if growth > 0 and editor.growth + growth > self.total_growth:
            return Declined(f"folding has already grown the model by {in_bytes(editor.growth)}")
        try:
            steps = _as_steps(node, operands, results, editor.opset)
        except WorkbenchError as error:
            return Declined(str(error))
        editor.growth += max(growth, 0)
        return _replace(node, steps, editor)


def _obstacle(node: ir.Node) -> str | None:
    for index, value in enumerate(node.inputs):
        if value is not None and value.is_graph_input():
            return why_not_constant(node, index)
    if is_random(node):
        return "it is random"
    if is_op(node, *_QUANTISATION_OPS):
        return "it would undo quantisation"
    return None


def _as_steps(node: ir.Node, operands: list[Recipe | None], results: list[Recipe], opset: int) -> list[Recipe]:
    if results[0].dtype in PLAIN_TYPES and stays_lazy(node.op_type, operands, attributes(node)):
        if is_op(node, "Reshape") and operands[0] and operands[0].nbytes != results[0].nbytes:
            raise WorkbenchError("its target shape does not fit its input")  # inference lets this through
        return [Step(results[0].dtype, results[0].shape, node.op_type, operands, attributes(node))]
    if any(r is not None and r.dtype not in PLAIN_TYPES for r in (*operands, *results)):
        raise WorkbenchError("it works on a type that NumPy lacks")

    # Any other operator can fail on its values, so it runs now, while declining is still possible.
    general = GeneralOperator(node.op_type, tuple(node.attributes.values()), len(results), opset)
    arrays = general([None if operand is None else operand.evaluate() for operand in operands])
    return [
        Step(result.dtype, array.shape, node.op_type, operands, general=general, output=index, known=array)
        for index, (result, array) in enumerate(zip(results, arrays, strict=True))
    ]


def _fold_shape(node: ir.Node, editor: Editor) -> Outcome:
    source = required(node, 0)
    if source.shape is None:
        return None
    dims = source.shape.dims[node.attributes.get_int("start") : node.attributes.get_int("end")]
    known = [dim for dim in dims if isinstance(dim, int) and dim >= 0]
    if len(known) != len(dims):
        return Declined(f"the shape of '{source.name}' is not static")
    if math.prod(known) >= 2**63:
        return Declined(f"'{source.name}' has too many elements to count")
    return _replace(node, [literal(known if is_op(node, "Shape") else math.prod(known), np.int64)], editor)


def _replace(node: ir.Node, results: Sequence[Recipe | ir.TensorProtocol], editor: Editor) -> Rewritten:
    names = [value.name or "omitted" for value in node.outputs]  # an omitted output's constant is dropped again
    values = [editor.add_constant(node, name, result) for name, result in zip(names, results, strict=True)]
    editor.replace(node, *values, keep_names=True)
    return Rewritten("folded into a constant")


FOLD_CONSTANTS = Pass("fold-constants", FoldConstant())
# For callers that need the weights as constants and do not mind the size: float16 storage, shared transposes.
FOLD_WEIGHTS = Pass("fold-constants", FoldConstant(node_growth=2**28, total_growth=2**31))
