"""The transpose flags of matrix products: Gemm's own, and those of our batched MatMul."""

from __future__ import annotations

import onnx_ir as ir

from workbench.graph._nodes import is_op, rank, required
from workbench.graph._permutations import last_two_swapped
from workbench.graph._portable import DOMAIN, FLAGGED_MATMULS, is_form_of
from workbench.passes._editor import Editor
from workbench.passes._permuting import become

Flags = tuple[bool, bool]
_GEMM_TYPES = (ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)  # runtimes have no Gemm for integers


def is_product(node: ir.Node | None) -> bool:
    return is_form_of(node, "Gemm", "MatMul")


def suits_gemm(node: ir.Node, opset: int) -> bool:
    """Whether a standard operator can carry this product's flags. Before opset 11 a Gemm must have a bias."""
    matrices = all(rank(value) == 2 for value in node.inputs)
    return is_op(node, "Gemm") or (matrices and opset >= 11 and required(node, 0).dtype in _GEMM_TYPES)


def has_matrices(node: ir.Node) -> bool:
    """And no vector, nor an operand of unknown rank."""
    return is_op(node, "Gemm") or all((rank(value) or 0) >= 2 for value in node.inputs)


def flags_of(node: ir.Node) -> Flags:
    if is_op(node, "Gemm"):
        return bool(node.attributes.get_int("transA", 0)), bool(node.attributes.get_int("transB", 0))
    return "permA" in node.attributes, "permB" in node.attributes


def set_flags(node: ir.Node, flags: Flags, editor: Editor) -> None:
    for name in ("transA", "transB", "permA", "permB"):
        node.attributes.pop(name, None)
    flagged = [(side, value) for side, value, flag in zip("AB", node.inputs, flags, strict=False) if flag]
    if suits_gemm(node, editor.opset):
        become(node, "Gemm", editor)
        node.attributes.update({f"trans{side}": ir.AttrInt64(f"trans{side}", 1) for side, _ in flagged})
    elif flagged:
        become(node, FLAGGED_MATMULS[flags], editor, DOMAIN)
        for side, value in flagged:
            node.attributes.add(ir.AttrInt64s(f"perm{side}", last_two_swapped(rank(value) or 0)))
    else:
        become(node, "MatMul", editor)


def transpose_product(node: ir.Node, editor: Editor) -> None:
    """(A B)' = B' A'."""
    (a, b), (flag_a, flag_b) = node.inputs[:2], flags_of(node)
    node.replace_input_with(0, b)
    node.replace_input_with(1, a)
    set_flags(node, (not flag_b, not flag_a), editor)
