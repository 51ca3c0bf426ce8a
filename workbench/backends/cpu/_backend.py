"""The CPU backend, as the compiler sees it."""

from __future__ import annotations

import onnx_ir as ir

from workbench.backends._backend import Plan
from workbench.backends._partition import Part
from workbench.backends._stage import Stage
from workbench.backends.cpu import _support
from workbench.backends.cpu._layout import Planes
from workbench.backends.cpu._lower import Lowering, group_size
from workbench.backends.cpu._program import Program
from workbench.backends.cpu._target import host_target
from workbench.backends.cpu._team import Team

# By the vectors in a plane: the more of them share each weight and offset, the sooner skipping zeros pays.
# These are roughly where the two kernels crossed on MobileNetV2's layers, with AVX-512 on Zen 5.
_BREAK_EVEN = ((32, 0.48), (8, 0.58), (1, 0.73), (0, 0.84))


class Cpu:
    def __init__(self, threads: int, isa: str | None, layout: str | None) -> None:
        self._target, self._threads, self._layout = host_target(isa), threads, layout
        self._team = Team(self._target, threads)
        self.description = f"{self._target.isa} code"

    def refusal(self, node: ir.Node) -> str | None:
        return _support.refusal(node)

    def break_even(self, part: Part) -> dict[str, float]:
        images, shares = group_size(part), {}
        for layer in filter(_support.is_matrix_product, part.layers):
            vectors = Planes.of(_support.shape_of(layer.node.outputs[0]), images).pixels // self._target.lanes
            shares[layer.name] = next(share for fewest, share in _BREAK_EVEN if vectors >= fewest)
        return shares

    def generate(self, part: Part, plan: Plan) -> Stage:
        return Program(part, Lowering(part, plan, self._target, self._threads, self._layout), self._team)
