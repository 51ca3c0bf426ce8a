from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

import numpy as np
import onnx_ir as ir

from workbench._display import in_bytes
from workbench._errors import WorkbenchError
from workbench.constants._elementwise import PLAIN_TYPES
from workbench.constants._general import Evaluated, GeneralOperator
from workbench.constants._lazy_operators import lazy_results
from workbench.constants._recipe import Recipe, literal
from workbench.constants._tensors import twin_of
from workbench.graph._disputes import has_disputed_size
from workbench.graph._layers import why_not_constant
from workbench.graph._nodes import (
    attributes,
    constant,
    constant_tensor,
    is_op,
    is_random,
    name_of,
    only_reader,
    required,
    static_shape,
    subgraphs,
)
from workbench.graph._symbolic import Facts
from workbench.passes._driver import Declined, Finding, Outcome, Pass, Rewritten
from workbench.passes._editor import Editor
from workbench.passes.rules._fold_groups import affordable, groups
from workbench.passes.rules._state_sizes import state_size

_QUANTISATION_OPS = ("DequantizeLinear", "QuantizeLinear", "DynamicQuantizeLinear")
_REHEARSED_BYTES = 2**22
_FREE_BYTES = 64  # a result this small takes less room than the node that computes it


@dataclass(frozen=True)
class FoldConstant:
    """Replace operations on constants by their results.

    Static dimensions count as constants. An operator with no lazy form is evaluated at once, if its operands and
    results take at most `evaluated_bytes`. Whether to fold is decided from shapes, before anything is computed. If
    folding reveals a [size on which ONNX and ONNX Runtime disagree](#sizes), a Reshape is added that states ONNX
    Runtime's.

    Declines random operators, quantisation operators, strings, and results of unknown size. Folds that would grow the
    model by more than `node_growth` bytes each, or `total_growth` together.
    """

    node_growth: int = 64 * 2**10
    total_growth: int = 2**20
    evaluated_bytes: int = 64 * 2**20

    def __call__(self, node: ir.Node, editor: Editor) -> Outcome:
        if node.domain or any(subgraphs(node)):
            return None
        editor.shapes.refine(node)  # an earlier fold may have settled them
        if node not in editor.disputed and (outcome := state_size(node, editor)):
            return outcome  # or ONNX Runtime would infer from our folds a size that it does not give
        if is_op(node, "Constant", "Identity") and node.outputs[0].is_graph_output():
            return None  # as folded as an output gets
        if is_op(node, "Constant"):
            tensor = constant_tensor(node)
            return None if tensor is None else _replace(node, [twin_of(tensor)], editor)
        if is_op(node, "Shape", "Size") or any(map(_facts(editor).is_computed, node.inputs)):
            return _fold_sizes(node, editor)

        waiting = _waiting(editor)
        operands = [constant(value) or (waiting.get(value) if value else None) for value in node.inputs]
        if any(value is not None and not value.is_initializer() and recipe is None
               for value, recipe in zip(node.inputs, operands, strict=True)):  # fmt: skip
            return None
        try:
            return self._fold(node, operands, editor)
        except (WorkbenchError, ValueError) as error:
            return Declined(str(error))

    def fold_groups(self, editor: Editor) -> Iterator[Finding]:
        """The waiting nodes that do not grow the model if they fold together."""
        nodes = dict.fromkeys(node for value in _waiting(editor) if (node := value.producer()))
        for group in groups(list(nodes)):
            count, growth = affordable(group, max(min(self.node_growth, self.total_growth - editor.growth), 0))
            editor.growth += max(growth, 0)
            for node in group[:count]:
                steps = _lazy(node, [constant(value) for value in node.inputs])
                assert steps is not None
                yield name_of(node), node.op_type, _replace(node, steps, editor)

    def too_much(self, growth: int, editor: Editor) -> Declined | None:
        if growth > self.node_growth:
            return Declined(f"it would grow the model by {in_bytes(growth)}")
        if growth > 0 and editor.growth + growth > self.total_growth:
            return Declined(f"folding has already grown the model by {in_bytes(editor.growth)}")
        return None

    def _fold(self, node: ir.Node, operands: list[Recipe | None], editor: Editor) -> Outcome:
        if reason := _obstacle(node, operands):
            return Declined(reason)
        waiting, steps = _waiting(editor), _lazy(node, operands)
        follows_waiting = any(value in waiting for value in node.inputs)
        growth = growth_of(node, operands, _declared(node))
        if (declined := self.too_much(growth, editor)) or follows_waiting:
            if steps:
                waiting.update(zip(node.outputs, steps, strict=True))
            return None if follows_waiting else declined
        steps = steps or self._evaluated(node, operands, editor)
        editor.growth += max(growth, 0)
        return _replace(node, steps, editor)

    def _evaluated(self, node: ir.Node, operands: list[Recipe | None], editor: Editor) -> list[Recipe]:
        """Such an operator can fail on its values, so it runs now, while declining is still possible.
        On weights that are elided it has to wait for them, unless it is in a branch that may never be taken."""
        given, results = [operand for operand in operands if operand], _declared(node)
        if any(recipe.dtype not in PLAIN_TYPES for recipe in (*given, *results)):
            raise ValueError("it has no lazy form, and works on a type that NumPy lacks")
        if (size := sum(recipe.nbytes for recipe in (*given, *results))) > self.evaluated_bytes:
            raise ValueError(
                f"it has no lazy form, and evaluating it takes {in_bytes(size)}; "
                f"the limit is {in_bytes(self.evaluated_bytes)}"
            )
        present = [operand is not None for operand in operands]
        operator = GeneralOperator(node.op_type, tuple(node.attributes.values()), present, len(results), editor.opset)
        waits = not all(operand.readable for operand in given) and node.graph is editor.model.graph
        arrays = _rehearsed(operator, given, size) if waits else operator(given)
        if any(v.name and a.shape != r.shape for v, a, r in zip(node.outputs, arrays, results, strict=False)):
            raise ValueError("ONNX Runtime and ONNX's shape inference disagree about its result")
        if waits:
            return [Evaluated(r.dtype, r.shape, given, operator=operator, output=i) for i, r in enumerate(results)]
        return [
            Evaluated(result.dtype, array.shape, given, stored=editor.pool.keep(array), operator=operator, output=index)
            for index, (result, array) in enumerate(zip(results, arrays, strict=True))
        ]


def _rehearsed(operator: GeneralOperator, operands: Sequence[Recipe], size: int) -> list[np.ndarray]:
    """Its results with zeros for the elided weights, for their shapes. Empty where that is costly, or fails."""
    stand_ins = [each if each.readable else literal(0, each.dtype.numpy()).expand(*each.shape) for each in operands]
    with contextlib.suppress(WorkbenchError):
        return operator(stand_ins) if size <= _REHEARSED_BYTES else []
    return []


def growth_of(node: ir.Node, operands: Sequence[Recipe | None], results: Sequence[Recipe]) -> int:
    freed = {v: r.nbytes for v, r in zip(node.inputs, operands, strict=True) if v and r and only_reader(v)}
    return sum(result.nbytes for result in results) - sum(freed.values()) - _FREE_BYTES


def _waiting(editor: Editor) -> dict[ir.Value, Recipe]:
    """Results that could be folded lazily, but for their growth or that of an operand."""
    return editor.seen.setdefault("waiting", {})


def _facts(editor: Editor) -> Facts:
    if "sizes" not in editor.seen:
        editor.seen["sizes"] = Facts(editor.model.graph, editor.opset)
    return editor.seen["sizes"]


def _declared(node: ir.Node) -> list[Recipe]:
    return [Recipe(v.dtype, shape) for v in node.outputs if v.dtype and (shape := static_shape(v)) is not None]


def _lazy(node: ir.Node, operands: list[Recipe | None]) -> list[Recipe] | None:
    return lazy_results(node.op_type, operands, attributes(node), _declared(node))


def _obstacle(node: ir.Node, operands: list[Recipe | None]) -> str | None:
    for index, value in enumerate(node.inputs):
        if value is not None and value.is_graph_input():
            return why_not_constant(node, index)
    if is_random(node):
        return "it is random"
    if is_op(node, *_QUANTISATION_OPS):
        return "it would undo quantisation"
    if has_disputed_size(node):
        return "ONNX Runtime and ONNX's shape inference disagree about its result"
    if not node.outputs or len(results := _declared(node)) != len(node.outputs):
        return "the size of its result is unknown until it runs"
    if any(recipe and recipe.dtype.is_string() for recipe in (*operands, *results)):
        return "it works on strings"
    return None


def _fold_sizes(node: ir.Node, editor: Editor) -> Outcome:
    """Only some may be static. Of a shape [N, 3, 4], the slice from 1 on is a constant."""
    if (sizes := _facts(editor).follow(node)) is None:
        return None
    name, reads_shape = required(node, 0).name, is_op(node, "Shape", "Size")
    if not all(isinstance(size, int) for size in sizes.flat):
        return Declined(f"the shape of '{name}' is not static") if reads_shape else None
    if reads_shape and math.prod(sizes.flat) >= 2**63:
        return Declined(f"'{name}' has too many elements to count")
    dtype = ir.DataType.INT64 if reads_shape else node.outputs[0].dtype
    return None if dtype is None else _replace(node, [literal(sizes, dtype.numpy())], editor)


def _replace(node: ir.Node, results: Sequence[Recipe | ir.TensorProtocol], editor: Editor) -> Rewritten:
    names = [value.name or "omitted" for value in node.outputs]  # an omitted output's constant is dropped again
    values = [editor.add_constant(node, name, result) for name, result in zip(names, results, strict=True)]
    editor.replace(node, *values, keep_names=True)
    return Rewritten("folded into a constant")


fold_constants = FoldConstant()
# For callers that need the weights as constants and do not mind the size: float16 storage, shared transposes.
fold_weights = FoldConstant(node_growth=2**28, total_growth=2**31, evaluated_bytes=2**31)


def _folding(rule: FoldConstant) -> Pass:
    def configure(**options: int) -> Pass:
        return _folding(FoldConstant(**options))

    return Pass("fold-constants", rule, finish=rule.fold_groups, options=asdict(rule), configure=configure)


FOLD_CONSTANTS, FOLD_WEIGHTS = _folding(fold_constants), _folding(fold_weights)
