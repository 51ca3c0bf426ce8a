from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from workbench.graph._nodes import dims_of, is_op, required
from workbench.graph._permutations import Perm, as_reshape, inverse, last_two_swapped, perm_of, permute
from workbench.passes._driver import Outcome, Pass, Rewritten
from workbench.passes._editor import Editor
from workbench.passes._permuting import become_reshape
from workbench.passes._products import flags_of, has_matrices, is_product, set_flags, suits_gemm

TakesFlags = Callable[[ir.Node, int], bool]  # of a node, in an opset


def takes_no_flags(node: ir.Node, opset: int) -> bool:
    return False


def takes_gemm_flags(node: ir.Node, opset: int) -> bool:
    return is_product(node) and suits_gemm(node, opset)


def takes_any_flags(node: ir.Node, opset: int) -> bool:
    return is_product(node) and has_matrices(node)


def is_flag(position: int, perm: Perm) -> bool:
    """Whether a flag of a product does what this Transpose of its input does."""
    return position < 2 and len(perm) >= 2 and perm == last_two_swapped(len(perm))


def fold_transposes(node: ir.Node, editor: Editor) -> Outcome:
    """Fold a Transpose into a Gemm, or make it a Reshape.

    A Transpose becomes a Reshape if it moves only axes of size 1. A two-dimensional MatMul becomes a Gemm so that it
    can absorb a Transpose.
    """
    return _into_flags(node, editor) if takes_gemm_flags(node, editor.opset) else into_reshape(node, editor)


def fold_into_batched_matmul(node: ir.Node, editor: Editor) -> Outcome:
    """Fold Transposes into a batched MatMul.

    The result is an operator of our own, with a flag for each operand that swaps its last two axes.
    """
    batched = takes_any_flags(node, editor.opset) and not suits_gemm(node, editor.opset)
    return _into_flags(node, editor) if batched else None


def into_reshape(node: ir.Node, editor: Editor) -> Outcome:
    """Make a Transpose a Reshape if only axes of size 1 move."""
    if not is_op(node, "Transpose") or editor.opset < 5:
        return None
    source, perm = required(node, 0), perm_of(node)
    if (dims := dims_of(source)) is None or not perm:
        return None
    # An earlier Transpose of the same value may already have put the other axes in this order.
    earlier = editor.seen.setdefault((node.graph, source), [])
    for value, order in [(source, None), *earlier]:
        rest = perm if order is None else permute(inverse(order), perm)
        if value.graph and (target := as_reshape(dims if order is None else permute(dims, order), rest)) is not None:
            editor.set_input(node, 0, value)
            become_reshape(node, target, editor)
            _reshape_the_integers(node, editor)
            return Rewritten("only axes of size 1 move, so it is a Reshape")
    earlier.append((node.outputs[0], perm))
    return None


def is_int8_dequantiser(node: ir.Node | None) -> bool:
    """With one scale. From opset 21, ONNX Runtime's optimiser breaks a graph that rearranges the result of one."""
    if node is None or not is_op(node, "DequantizeLinear") or node.attributes.get_int("block_size"):
        return False
    return required(node, 0).dtype == ir.DataType.INT8 and dims_of(node.inputs[1]) in ((), (1,))


def _reshape_the_integers(node: ir.Node, editor: Editor) -> None:
    source = required(node, 0)
    if (dequantiser := source.producer()) is None or not is_int8_dequantiser(dequantiser):
        return
    editor.add_after(node.outputs[0], "reshaped", "DequantizeLinear", {**dequantiser.attributes})
    for position, value in enumerate(dequantiser.inputs):
        if position and value:
            editor.set_input(node.outputs[0].consumers()[0], position, value)
    node.outputs[0].type = required(dequantiser, 0).type
    editor.set_input(node, 0, required(dequantiser, 0))
    editor.remove_if_unused(source)


def _into_flags(node: ir.Node, editor: Editor) -> Outcome:
    flags, folded = list(flags_of(node)), []
    for position in (0, 1):
        value = required(node, position)
        transpose = value.producer()
        if transpose and is_op(transpose, "Transpose") and is_flag(position, perm_of(transpose) or ()):
            flags[position] = not flags[position]
            folded.append(f"'{transpose.name}'")
            node.replace_input_with(position, required(transpose, 0))
            editor.remove_if_unused(value)
    if not folded:
        return None
    set_flags(node, (flags[0], flags[1]), editor)
    return Rewritten(f"its flags took over {' and '.join(dict.fromkeys(folded))}")


FOLD_TRANSPOSES = Pass("fold-transposes", fold_transposes)
FOLD_INTO_RESHAPE = Pass("fold-transposes", into_reshape)
FOLD_INTO_BATCHED_MATMUL = Pass("batched-matmul-flags", fold_into_batched_matmul, stage=1)
