from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from workbench.graph._layers import as_layer
from workbench.graph._nodes import Dims, constant, dims_of, is_op, name_of, only_reader, operand, rank, required
from workbench.graph._permutations import Perm, as_reshape, identity, inverse, last_two_swapped, perm_of, permute
from workbench.graph._portable import is_form_of
from workbench.passes._driver import Declined, Finding, Pass, Rewritten
from workbench.passes._editor import Editor
from workbench.passes._products import transpose_product
from workbench.passes.layout._fold_transposes import TakesFlags, is_flag, takes_any_flags, takes_gemm_flags
from workbench.passes.layout._frames import End, Frames, Search
from workbench.passes.layout._merge_transposes import merge_transposes
from workbench.passes.layout._motion import Barrier, Motion, move
from workbench.passes.layout._motions import motion_of
from workbench.passes.layout._why_transposed import Explainer
from workbench.passes.rules._fold_constants import fold_constants

# Prices are bytes, times this. What is below it only breaks ties: a node is not quite free, and one that parts a
# convolution from its bias and activation, which fuse, is worse still.
_BYTE, _NODE, _AFTER_CONV = 2**20, 2, 1
_USUAL_SIZE = 32  # for a size that is not static


@dataclass(frozen=True)
class MoveTransposes:
    """Move Transposes to where they copy the least.

    They move upstream or downstream through the operators that allow it, and merge when they meet. A Transpose that can
    become a flag of a matrix product, such as Gemm's `transB`, counts as free.

    Declines every Transpose that remains. The report names the barrier on each side of it.
    """

    takes_flags: TakesFlags = takes_gemm_flags

    def __call__(self, editor: Editor) -> Iterator[Finding]:
        for graph in list(editor.model.graphs()):
            if transposes := [node for node in graph if is_op(node, "Transpose")]:
                yield from _Sweep(self, editor).improve(graph, transposes)


class _Sweep:
    def __init__(self, rule: MoveTransposes, editor: Editor) -> None:
        self._rule, self._editor, self._opset = rule, editor, editor.opset
        self._known = functools.cache(self._motion_if_any)

    def improve(self, graph: ir.Graph, transposes: list[ir.Node]) -> Iterator[Finding]:
        search = Search(graph, self._known, self._price, _folds)
        frames = search.best_frames(transposes) or self._dequantisers(transposes)
        if not frames:
            explainer = Explainer(self._motion, self._opset)
            yield from ((name_of(node), node.op_type, Declined(explainer.reason(node))) for node in transposes)
            return
        moves = [(node, node.op_type, self._motion(node)) for node in graph if node in frames]
        for node, op_type, motion in moves:
            move(node, motion, frames[node], self._editor)
            for each in graph if node is moves[-1][0] else ():
                merge_transposes(each, self._editor)
            yield name_of(node), op_type, Rewritten(f"now works on its axes in the order {list(frames[node])}")

    def _dequantisers(self, transposes: list[ir.Node]) -> Frames:
        """A Transpose of dequantised numbers is priced as one of the integers. To make that true it moves up through a
        DequantizeLinear of its own, however many others read the first one."""
        frames = {}
        for transpose in transposes:
            source, perm = required(transpose, 0), perm_of(transpose)
            node = self._dequantiser(source)
            if node is None or perm is None or node.graph is not transpose.graph:
                continue
            readers: list[tuple[ir.Node | None, int]] = [*transpose.outputs[0].uses()] or [(None, 0)]
            if not all(self._is_free(source, dims_of(source) or (), perm, *reader) for reader in readers):
                if not only_reader(source):
                    twin = self._editor.add_node(
                        transpose, name_of(node), node.op_type, node.inputs, {**node.attributes}
                    )
                    twin.type, twin.shape = source.type, source.shape
                    self._editor.set_input(transpose, 0, twin)
                frames[required(transpose, 0).producer() or node] = perm
        return frames

    def _dequantiser(self, value: ir.Value) -> ir.Node | None:
        node = value.producer()
        motion = self._known(node) if node and is_op(node, "DequantizeLinear") else None
        return node if motion and len(motion.inputs) == 1 else None

    def _motion(self, node: ir.Node) -> Motion:
        if _dequantises_a_table(node):
            raise Barrier("its constant is also looked up, and would be stored twice")
        count = rank(node.outputs[0]) if node.outputs else None
        turns = self._rule.takes_flags(node, self._opset) and operand(node, 2) is None
        # Turning a product round puts its weight on the left, where it is no layer. ONNX Runtime does so to a Gemm.
        if not turns or count is None or count < 2 or (is_form_of(node, "MatMul") and as_layer(node)):
            return motion_of(node, self._opset)
        return Motion(
            {},
            [identity(count)],
            lambda _, editor: transpose_product(node, editor),
            allows=lambda frame: frame in (identity(count), last_two_swapped(count)),
            limit="a product can swap its last two axes only",
        )

    def _motion_if_any(self, node: ir.Node) -> Motion | None:
        with contextlib.suppress(Barrier):
            return self._motion(node)
        return None

    def _price(self, value: ir.Value, given: Perm, wanted: Perm, end: End) -> int:
        if given == wanted:
            return 0
        dims, perm = permute(dims_of(value) or (), given), permute(inverse(given), wanted)
        price = _NODE + _AFTER_CONV * is_form_of(value.producer(), "Conv")
        if self._is_free(value, dims, perm, end.node, end.position):
            return price
        dtype = (required(node, 0) if (node := self._dequantiser(value)) else value).dtype
        bits = 8 if dtype is None or dtype.is_string() else dtype.bitwidth
        return price + _BYTE // 8 * bits * math.prod(_USUAL_SIZE if dim is None else dim for dim in dims)

    def _is_free(self, value: ir.Value, dims: Dims, perm: Perm, reader: ir.Node | None, position: int) -> bool:
        flag = reader is not None and is_flag(position, perm) and self._rule.takes_flags(reader, self._opset)
        return flag or as_reshape(dims, perm) is not None


def _dequantises_a_table(node: ir.Node) -> bool:
    if not is_op(node, "DequantizeLinear") or not constant(numbers := required(node, 0)):
        return False
    widened = [reader.outputs[0] for reader in numbers.consumers() if is_op(reader, "Cast")]
    return any(is_op(reader, "Gather") for value in (numbers, *widened) for reader in value.consumers())


def _folds(value: ir.Value) -> bool:
    """Whether it is a constant whose Transpose will fold: a small one, or one that has a single reader."""
    if (recipe := constant(value)) is None or recipe.dtype.is_string():
        return False
    while (reader := only_reader(value)) and is_op(reader, "Transpose"):
        value = reader.outputs[0]
    return recipe.nbytes <= fold_constants.node_growth or reader is not None


def moving(rule: MoveTransposes) -> Pass:
    return Pass("move-transposes", None, finish=rule)


MOVE_TRANSPOSES = moving(MoveTransposes())
MOVE_TO_ANY_FLAGS = moving(MoveTransposes(takes_any_flags))
