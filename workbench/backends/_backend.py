"""What a backend must answer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import onnx_ir as ir

from workbench.backends._partition import Part, Routes
from workbench.backends._stage import Stage


@dataclass(frozen=True)
class Choice:
    """How a layer's weight is stored and multiplied, and why."""

    sparse: bool
    zeros: float | None  # the share of its weights that are zero, if that is known
    reason: str
    least_zeros: float = 0  # weights with a smaller share are not collected
    block: int = 1  # output channels that share their zeros


Plan = Mapping[str, Choice]  # by layer name


class Backend(Protocol):
    description: str

    def routes(self, graph: ir.Graph) -> Routes:
        """For each node, the engine that runs it, or else why none can."""

    def break_even(self, part: Part, blocks: Mapping[str, int]) -> Mapping[str, float]:
        """For each layer that has a sparse kernel, the share of zeros from which that is the faster one, for blocks of
        so many channels. It is 0 for a layer that has no other kernel."""

    def generate(self, part: Part, plan: Plan) -> Stage:
        """Code for the nodes, from their shapes and the plan. The graph has no weights in it."""
