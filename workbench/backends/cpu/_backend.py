"""The CPU backend, as the compiler sees it."""

from __future__ import annotations

import onnx_ir as ir

from workbench.backends._backend import Plan
from workbench.backends._partition import Part
from workbench.backends.cpu import _support
from workbench.backends.cpu._layout import Planes
from workbench.backends.cpu._lower import Lowering
from workbench.backends.cpu._program import Program
from workbench.backends.cpu._target import host_target
from workbench.backends.cpu._team import Team
from workbench.graph._layers import Layer
from workbench.runtime._function import Stage


class Cpu:
    def __init__(self, threads: int, isa: str | None) -> None:
        self._target, self._threads = host_target(isa), threads
        self._team = Team(self._target, threads)
        self.description = f"{self._target.isa} code"

    def refusal(self, node: ir.Node) -> str | None:
        return _support.refusal(node)

    def break_even(self, layer: Layer) -> float | None:
        if not _support.is_matrix_product(layer):
            return None
        pixels = Planes.of(_support.shape_of(layer.node.outputs[0])).pixels
        return 0.6 if pixels >= 16 else 0.85

    def generate(self, part: Part, plan: Plan) -> Stage:
        lowering = Lowering(part, plan, self._target, self._threads)
        return Program(part, lowering.operations(), lowering.images, self._team)
