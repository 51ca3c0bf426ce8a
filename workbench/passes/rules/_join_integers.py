from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from workbench.graph._deciding import joined_steps
from workbench.graph._nodes import attributes, constant, is_op, only_reader, required
from workbench.graph._quantisation import BYTES, has_one_scale
from workbench.passes._driver import Outcome, Pass, Rewritten
from workbench.passes._editor import Editor


def join_integers(node: ir.Node, editor: Editor) -> Outcome:
    """Make a Concat between quantised layers work on 8-bit integers.

    A QuantizeLinear of its result moves to its operands. DequantizeLinears of its operands move to its result, if they
    all have the same scale and zero point.
    """
    if is_op(node, "QuantizeLinear") and (concat := required(node, 0).producer()) and is_op(concat, "Concat"):
        return _quantise_first(node, concat, editor)
    return _dequantise_last(node, editor) if joined_steps(node) else None


def _quantise_first(node: ir.Node, concat: ir.Node, editor: Editor) -> Outcome:
    steps, dtype = node.inputs[1:], node.outputs[0].dtype
    if (
        dtype not in BYTES
        or not only_reader(concat.outputs[0])
        or not has_one_scale(node)
        or not all(constant(x) for x in steps if x)
    ):
        return None
    parts = [_added(editor, node, node, [x, *steps], x, dtype) for x in filter(None, concat.inputs)]
    editor.replace(node, _added(editor, node, concat, parts, concat.outputs[0], dtype), keep_names=True)
    editor.remove(concat)
    return Rewritten(f"its {len(parts)} parts are quantised before they are joined")


def _dequantise_last(concat: ir.Node, editor: Editor) -> Outcome:
    def steps(source: ir.Node) -> object:
        recipes = (constant(value) for value in source.inputs[1:] if value)
        return required(source, 0).dtype, *(x.evaluate().item() if x and x.is_at_hand else source for x in recipes)

    first, *_ = sources = [source for value in concat.inputs if value and (source := value.producer())]
    if (
        required(first, 0).dtype not in BYTES
        or not all(map(has_one_scale, sources))
        or len(set(map(steps, sources))) > 1
    ):
        return None
    numbers, result = [required(source, 0) for source in sources], concat.outputs[0]
    joined = _added(editor, concat, concat, numbers, result, numbers[0].dtype)
    editor.replace(
        concat, _added(editor, concat, first, [joined, *first.inputs[1:]], result, result.dtype), keep_names=True
    )
    return Rewritten(f"its {len(sources)} parts have one scale, and are joined as integers")


def _added(
    editor: Editor,
    before: ir.Node,
    like: ir.Node,
    inputs: Sequence[ir.Value | None],
    shaped: ir.Value,
    dtype: ir.DataType | None,
) -> ir.Value:
    result = editor.add_node(before, f"{shaped.name}.{like.op_type}", like.op_type, inputs, attributes(like))
    result.type, result.shape = ir.TensorType(dtype) if dtype else None, shaped.shape
    return result


JOIN_INTEGERS = Pass("join-integers", join_integers)
