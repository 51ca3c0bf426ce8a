"""The nodes that a backend refuses, run in ONNX Runtime."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from workbench._errors import WorkbenchError
from workbench._onnxruntime import Session
from workbench.backends._partition import Part
from workbench.graph._model import Model
from workbench.graph._nodes import name_of, reads
from workbench.graph._session import open_session
from workbench.runtime._function import Stage


class Fallback(Stage):
    """It keeps its subgraph, and opens a session when the constants are collected."""

    engine = "ONNX Runtime"
    _session: Session

    def __init__(self, part: Part, whole: ir.Model, threads: int) -> None:
        self.name = part.name
        self.inputs = [name_of(value) for value in part.inputs]
        self._threads = threads

        operands = dict.fromkeys(value for node in part.nodes for value in reads(node))
        constants = [value for value in operands if value.is_initializer() and not value.is_graph_input()]
        graph = ir.GraphView(
            part.inputs, part.outputs, nodes=part.nodes, initializers=constants, opset_imports=whole.opset_imports
        ).clone()
        graph.name = "fallback"
        for value in graph.inputs:
            value.const_value = None  # the function fills in defaults
        self._model = Model(
            ir.Model(graph, ir_version=whole.ir_version, functions=[*whole.functions.values()]), self.name
        )

    def collect(self) -> None:
        # Unoptimised, it gives the reference result. Spinning threads would take cores from the next stage.
        try:
            self._session = open_session(self._model, threads=self._threads, optimized=False, spin=False)
        except WorkbenchError as error:
            raise WorkbenchError(f"Cannot compile the node {self.name}. {error}") from error

    def run(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return self._session.run({name: values[name] for name in self.inputs})
