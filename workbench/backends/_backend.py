"""What a backend must answer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import onnx_ir as ir

from workbench.backends._partition import Part
from workbench.backends._schedule import Schedule
from workbench.backends._stage import Stage
from workbench.graph._layers import Layer


@dataclass(frozen=True)
class Choice:
    """How a layer's weight is stored and multiplied, and why."""

    sparse: bool
    zeros: float | None  # the share of its weights that are zero, if that is known
    reason: str
    least_zeros: float = 0  # weights with a smaller share are not collected
    block: int = 1  # output channels that share their zeros


Plan = Mapping[str, Choice]  # by layer name

# For blocks of so many channels: the share of zeros from which a layer's sparse kernel is the faster one. It is 0 if
# the layer has no other kernel, and None if it has no sparse one.
BreakEven = Callable[[int], float | None]
Choose = Callable[[Layer, BreakEven], Choice]


class Backend(Protocol):
    description: str

    def refusals(self, graph: ir.Graph) -> Mapping[ir.Node, str]:
        """Why it cannot run each node that it cannot."""

    def generate(self, part: Part, choose: Choose, schedules: Mapping[str, Schedule]) -> Stage:
        """Code for the nodes, from their shapes and a choice for each layer. The graph has no weights in it."""
