"""What a backend must answer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

import onnx_ir as ir

from workbench.backends._partition import Part
from workbench.runtime._function import Choice, Stage

Plan = Mapping[str, Choice]  # by layer name


class Backend(Protocol):
    description: str

    def refusal(self, node: ir.Node) -> str | None:
        """Why it cannot run the node, or None if it can."""

    def break_even(self, part: Part) -> Mapping[str, float]:
        """For each layer that has a sparse kernel, the share of zeros from which that is the faster one."""

    def generate(self, part: Part, plan: Plan) -> Stage:
        """Code for the nodes. It reads their shapes and the plan, not their weights."""
