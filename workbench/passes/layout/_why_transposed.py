"""The reason for a Transpose that stays: what holds the order fixed on each side of it."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from workbench.graph._nodes import constant, describe_type, dims_of, is_op, required
from workbench.graph._permutations import as_reshape, perm_of
from workbench.passes.layout._fold_transposes import is_flag, takes_any_flags, takes_gemm_flags
from workbench.passes.layout._motion import Barrier, Motion

Step = ir.Value | str  # the next value to look at, or what ends the walk


class Explainer:
    def __init__(self, motion_of: Callable[[ir.Node], Motion], opset: int) -> None:
        self._motion_of, self._opset = motion_of, opset
        self._found: dict[tuple[str, ir.Value], str] = {}

    def reason(self, transpose: ir.Node) -> str:
        source, perm = required(transpose, 0), perm_of(transpose)
        if (dims := dims_of(source)) is None:
            return f"the rank of '{source.name}' is unknown, so it cannot move"
        if perm is None:
            return f"its perm does not fit '{source.name}', which is {describe_type(source)}"
        if constant(source):
            return f"'{source.name}' is a constant, and `fold-constants` is off or declined it"
        if as_reshape(dims, perm) is not None:
            return "it moves no bytes, and `fold-transposes` is off"
        above, below = self._walk(source, self._up), self._walk(transpose.outputs[0], self._down)
        return f"it lies between {above} and {below}, and no other place moves less than {describe_type(source)}"

    def _walk(self, start: ir.Value, step: Callable[[ir.Value], Step]) -> str:
        """Transposes in one region share their walks, which keeps the time linear."""
        keys, at = [], start
        while (key := (step.__name__, at)) not in self._found:
            keys.append(key)
            if isinstance(following := step(at), str):
                self._found[key] = following
            else:
                at = following
        self._found |= dict.fromkeys(keys, self._found[key])
        return self._found[key]

    def _up(self, value: ir.Value) -> Step:
        if (node := value.producer()) is None:
            return f"the {'input' if value.is_graph_input() else 'constant'} '{value.name}'"
        if isinstance(motion := self._passing(node), str):
            return motion
        operands = [required(node, position) for position in motion.inputs] if motion else [required(node, 0)]
        return next((each for each in operands if not constant(each)), _named(node, "it reads no other activation"))

    def _down(self, value: ir.Value) -> Step:
        if value.is_graph_output() or not value.uses():
            return f"the output '{value.name}'" if value.is_graph_output() else f"'{value.name}', which nothing reads"
        node, position = min(value.uses(), key=lambda use: is_op(use.node, "Shape", "Size"))
        if node.graph is not value.graph:
            return _named(node, "it is in a subgraph")
        transpose = value.producer()
        perm = perm_of(transpose) if transpose and is_op(transpose, "Transpose") else None
        if perm and is_flag(position, perm) and takes_any_flags(node, self._opset):
            folder = "fold-transposes" if takes_gemm_flags(node, self._opset) else "batched-matmul-flags"
            return _named(node, f"`{folder}` would give it a flag, and is off")
        if isinstance(motion := self._passing(node), str):
            return motion
        if motion and (position not in motion.inputs or not motion.results):
            return _named(node, "it needs this input as it is")
        return node.outputs[0]

    def _passing(self, node: ir.Node) -> Motion | str | None:
        """Its motion if any order passes it, and None for a Transpose."""
        try:
            motion = None if is_op(node, "Transpose") else self._motion_of(node)
        except Barrier as barrier:
            return _named(node, str(barrier))
        return _named(node, motion.limit) if motion and motion.limit else motion


def _named(node: ir.Node, why: str) -> str:
    return f"{node.op_type} '{node.name}' ({why})"
