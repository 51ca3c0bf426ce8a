from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from workbench.graph._layers import as_layer
from workbench.graph._nodes import constant, dims_of, is_op, name_of, only_reader, operand, rank
from workbench.graph._permutations import Perm, as_reshape, identity, inverse, last_two_swapped, permute
from workbench.graph._portable import is_form_of
from workbench.passes._driver import Declined, Finding, Pass, Rewritten
from workbench.passes._editor import Editor
from workbench.passes._fold_constants import fold_constants
from workbench.passes._fold_transposes import TakesFlags, is_flag, takes_any_flags, takes_gemm_flags
from workbench.passes._frames import End, Search
from workbench.passes._merge_transposes import merge_transposes
from workbench.passes._motions import Barrier, Motion, motion_of, move
from workbench.passes._products import transpose_product
from workbench.passes._why_transposed import Explainer

# Prices are bytes, times this. What is below it only breaks ties: a node is not quite free, and one that parts a
# convolution from its bias and activation, which fuse, is worse still.
_BYTE, _NODE, _AFTER_CONV = 2**20, 2, 1
_USUAL_SIZE = 32  # for a size that is not static

IsView = Callable[[ir.Value, Perm, ir.Node | None], bool]  # of a tensor, its permutation, and the reader


@dataclass(frozen=True)
class MoveTransposes:
    """Move Transposes up and down through the operators that allow it, to where they move the fewest bytes.

    One that a product's flags can take over counts as free, as does one that `is_view` for a backend.
    """

    takes_flags: TakesFlags = takes_gemm_flags
    is_view: IsView = lambda *_: False

    def __call__(self, editor: Editor) -> Iterator[Finding]:
        for graph in list(editor.model.graphs()):
            if transposes := [node for node in graph if is_op(node, "Transpose")]:
                yield from self._improve(graph, transposes, editor)

    def _improve(self, graph: ir.Graph, transposes: list[ir.Node], editor: Editor) -> Iterator[Finding]:
        @functools.cache
        def motion(node: ir.Node) -> Motion | None:
            with contextlib.suppress(Barrier):
                return self._motion(node, editor.opset)
            return None

        search = Search(graph, motion, functools.partial(self._price, editor.opset), _folds)
        if not (frames := search.best_frames(transposes)):
            explainer = Explainer(functools.partial(self._motion, opset=editor.opset), editor.opset)
            yield from ((name_of(node), node.op_type, Declined(explainer.reason(node))) for node in transposes)
            return
        for node in [node for node in graph if node in frames]:
            own = motion(node)
            assert own is not None
            yield name_of(node), node.op_type, Rewritten(f"now works on its axes in the order {list(frames[node])}")
            move(node, own, frames[node], editor)
        for node in graph:
            merge_transposes(node, editor)

    def _motion(self, node: ir.Node, opset: int) -> Motion:
        count = rank(node.outputs[0]) if node.outputs else None
        # Turning a product round puts its weight on the left, where it is no layer. ONNX Runtime does so to a Gemm.
        turns = (
            self.takes_flags(node, opset) and operand(node, 2) is None and (is_op(node, "Gemm") or not as_layer(node))
        )
        if not turns or count is None or count < 2:
            return motion_of(node, opset)
        return Motion(
            {},
            [identity(count)],
            lambda _, editor: transpose_product(node, editor),
            allows=lambda frame: frame in (identity(count), last_two_swapped(count)),
            limit="a product can swap its last two axes only",
        )

    def _price(self, opset: int, value: ir.Value, given: Perm, wanted: Perm, end: End) -> int:
        if given == wanted:
            return 0
        dims, perm = permute(dims_of(value) or (), given), permute(inverse(given), wanted)
        flag = end.node is not None and is_flag(end.position, perm) and self.takes_flags(end.node, opset)
        price = _NODE + _AFTER_CONV * is_form_of(value.producer(), "Conv")
        if flag or as_reshape(dims, perm) is not None or self.is_view(value, perm, end.node):
            return price
        bits = 8 if value.dtype is None or value.dtype.is_string() else value.dtype.bitwidth
        return price + _BYTE // 8 * bits * math.prod(_USUAL_SIZE if dim is None else dim for dim in dims)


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
