"""The CPU backend, as the compiler sees it."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir
from onnx_ir import DataType

from workbench.backends._backend import Choose
from workbench.backends._partition import Part
from workbench.backends._schedule import Schedule
from workbench.backends._stage import Stage
from workbench.backends.cpu._jobs import is_staged, kinds_for
from workbench.backends.cpu._own import defined_now
from workbench.backends.cpu._stage import CpuStage
from workbench.backends.cpu._steps import Steps, images_in_a_turn
from workbench.backends.cpu._target import Target, host_target
from workbench.backends.cpu._team import Team
from workbench.backends.cpu.kernels.product import Product
from workbench.backends.cpu.kernels.sparse_bytes import SparseBytes
from workbench.backends.cpu.kernels.sparse_tokens import SparseTokens
from workbench.graph._layers import Layer
from workbench.graph._sizes import UnknownSizeError, is_symbolic
from workbench.lower._batches import for_images, with_fixed_sizes
from workbench.lower._formula import BATCH, computed_as
from workbench.lower._lower import lower, refusals
from workbench.lower._program import Contraction, Group

# By the vectors in a plane: the more of them share each weight and offset, the sooner skipping zeros pays.
# These are roughly where the two kernels crossed on MobileNetV2's layers, with AVX-512 on Zen 5.
_BREAK_EVEN = ((32, 0.48), (8, 0.58), (1, 0.73), (0, 0.84))
_WINDOW_BREAK_EVEN = ((2, 0.66), (0, 0.86))  # the same on ResNet-50's 3x3 layers, on Zen 4 and Ice Lake
_SHORT_ROW, _SHORT_BREAK_EVEN = 100, 0.9  # a stem or a depthwise layer has too few weights to pay for its padded copy
_BLOCK_GAIN = {1: 1.0, 2: 1.3, 4: 1.5}  # blocks cross at so many times the density
_FEWEST = 0.35  # zeros. Dead channels look like blocks, and a dense model may have nearly that many
_MOST_SPARSE = 2**30  # floats of a source, since a sparse weight holds offsets into it in 32 bits


class Cpu:
    def __init__(self, threads: int, isa: str | Target | None, layout: str | None) -> None:
        self.target, self._layout, self._own_code = host_target(isa), layout, defined_now()
        self._team = Team(self.target, threads)
        self.description = f"{self.target.isa} code"

    def aimed_at(self, target: Target) -> Cpu:
        """Its stages are to be exported, and not linked."""
        other = copy.copy(self)
        other.target = target
        return other

    def refusals(self, graph: ir.Graph) -> dict[ir.Node, str]:
        def objection(group: Group) -> str | None:
            if group.window and is_symbolic(group.frame[BATCH]):  # it runs in turns, if the rest of the part allows
                group = with_fixed_sizes(group)
            return self._refusal(group) and self._refusal(_sparse(group, 1) if group.window else group)

        return refusals(graph, objection, self._own_code)

    def generate(self, part: Part, choose: Choose, schedules: Mapping[str, Schedule]) -> Stage:
        program = lower(part.nodes, part.outputs, self._own_code)
        in_a_turn = {group.name: group for group in (for_images(program, images_in_a_turn(program)) or program).groups}
        if stuck := next((group for group in in_a_turn.values() if group.window and group.symbols), None):
            raise UnknownSizeError(f"the kernel for '{stuck.name}' needs fixed sizes")
        plan = {x.name: choose(x, functools.partial(self._break_even, x, in_a_turn.get(x.name))) for x in part.layers}
        blocks = {name: choice.block for name, choice in plan.items() if choice.sparse}
        for name, group in in_a_turn.items():
            if name not in plan and self._refusal(group):  # its weight is a view of a constant, so it is no layer
                blocks[name] = 1
        program = replace(
            program, groups=tuple(_sparse(x, blocks[x.name]) if x.name in blocks else x for x in program.groups)
        )
        steps = Steps(program, self.target, self._team.threads, self._layout, schedules)
        return CpuStage(part, program, plan, steps, self._team)

    def _refusal(self, group: Group) -> str | None:
        reasons = list(kinds_for(group, self.target).values())
        return reasons[0] if all(reasons) else None

    def _break_even(self, layer: Layer, group: Group | None, block: int) -> float | None:
        if group is None or not isinstance(anchor := group.anchor, Contraction) or not anchor.weight.constant:
            return None
        if self._refusal(group):
            return 0
        dtype, view = group.operands[anchor.source]
        if layer.is_quantised == (dtype == DataType.FLOAT) or self._refusal(_sparse(group, block)):
            return None
        if not layer.is_quantised and not anchor.window and is_staged(_sparse(group, block), self.target):
            return self._crossing(group, block)
        if layer.is_quantised:
            words_are_channels = group.view(anchor.weight.numbers).axes[1][-1].size == layer.inputs
            return self._crossing(group) if words_are_channels and layer.inputs % 4 == 0 else None
        if view.distinct > _MOST_SPARSE:
            return None
        steps = _WINDOW_BREAK_EVEN if anchor.window else _BREAK_EVEN
        share = next(share for fewest, share in steps if group.frame[1] // self.target.lanes >= fewest)
        short = anchor.window and group.view(anchor.weight.numbers).shape[1] < _SHORT_ROW
        return _SHORT_BREAK_EVEN if short else max(1 - (1 - share) * _BLOCK_GAIN[block], _FEWEST)

    def _crossing(self, group: Group, block: int = 1) -> float:
        """Where the two kernels take the same time, by their estimates, or 1 if the dense one always wins."""
        kind, *_ = kinds_for(_sparse(group, block), self.target)
        assert issubclass(kind, SparseBytes | SparseTokens)
        fixed = with_fixed_sizes(group)
        dense, sparse = Product.of(self.target, fixed), kind.of(self.target, _sparse(fixed, block))
        density = (dense.cycles - sparse.cycles_with(0)) / (sparse.cycles_with(1) - sparse.cycles_with(0))
        return round(min(max(1 - density, _FEWEST), 1), 2)


def _sparse(group: Group, block: int) -> Group:
    """A block stays within a group of channels."""
    if not isinstance(anchor := group.anchor, Contraction):
        return group
    weight = replace(anchor.weight, block=math.gcd(block, group.view(anchor.weight.numbers).shape[2]))
    operands = [
        x._replace(dtype=computed_as(x.dtype)) if at == weight.numbers else x for at, x in enumerate(group.operands)
    ]
    return replace(group, anchor=replace(anchor, weight=weight), operands=tuple(operands))
