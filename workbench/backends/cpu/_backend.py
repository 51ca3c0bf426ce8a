"""The CPU backend, as the compiler sees it."""

from __future__ import annotations

import math
from collections.abc import Mapping

import onnx_ir as ir

from workbench.backends._backend import Plan
from workbench.backends._partition import Part, Route, Routes
from workbench.backends._stage import Stage
from workbench.backends.cpu import _support
from workbench.backends.cpu._layout import Planes
from workbench.backends.cpu._lower import Lowering, group_size
from workbench.backends.cpu._program import Program
from workbench.backends.cpu._routing import routes
from workbench.backends.cpu._target import host_target
from workbench.backends.cpu._team import Team
from workbench.backends.cpu.sparse._engine import NativeEngine
from workbench.backends.cpu.tensor._program import TensorProgram
from workbench.backends.sparse._stage import SparseStage
from workbench.graph._layers import Layer

# By the vectors in a plane: the more of them share each weight and offset, the sooner skipping zeros pays.
# These are roughly where the two kernels crossed on MobileNetV2's layers, with AVX-512 on Zen 5.
_BREAK_EVEN = ((32, 0.48), (8, 0.58), (1, 0.73), (0, 0.84))
_WINDOW_BREAK_EVEN = ((2, 0.66), (0, 0.86))  # the same on ResNet-50's 3x3 layers, on Zen 4 and Ice Lake
_SHORT_ROW, _SHORT_BREAK_EVEN = 100, 0.9  # a stem or a depthwise layer has too few weights to pay for its frame
_BLOCK_GAIN = {1: 1.0, 2: 1.3, 4: 1.5}  # blocks cross at so many times the density
_FEWEST = 0.35  # zeros. Dead channels look like blocks, and a dense model may have nearly that many


class Cpu:
    def __init__(self, threads: int, isa: str | None, layout: str | None) -> None:
        self._target, self._threads, self._layout = host_target(isa), threads, layout
        self._team = Team(self._target, threads)
        self.description = f"{self._target.isa} code"

    def routes(self, graph: ir.Graph) -> Routes:
        return routes(graph, self._target)

    def break_even(self, part: Part, blocks: Mapping[str, int]) -> dict[str, float]:
        if part.route is not Route.MAIN:
            return {}
        images = group_size(part)
        return {layer.name: self._break_even(layer, images, blocks[layer.name]) for layer in part.layers}

    def _break_even(self, layer: Layer, images: int | None, block: int) -> float:
        if _support.beyond_dense_kernels(layer.node):
            return 0
        pointwise = _support.is_matrix_product(layer)
        pixels = Planes.of(_support.shape_of(layer.node.outputs[0]), images if pointwise else 1).pixels
        steps = _BREAK_EVEN if layer.kind in ("pointwise", "matmul") else _WINDOW_BREAK_EVEN
        share = next(share for fewest, share in steps if pixels // self._target.lanes >= fewest)
        short = steps is _WINDOW_BREAK_EVEN and math.prod(layer.weight.shape[1:]) < _SHORT_ROW
        return _SHORT_BREAK_EVEN if short else max(1 - (1 - share) * _BLOCK_GAIN[block], _FEWEST)

    def generate(self, part: Part, plan: Plan) -> Stage:
        if part.route is Route.TENSORS:
            return TensorProgram(part, self._team)
        if part.route is Route.SPARSE:
            return SparseStage(part, NativeEngine(self._target))
        return Program(part, Lowering(part, plan, self._target, self._threads, self._layout), self._team)
