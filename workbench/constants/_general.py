"""Folding an operator that has no lazy form: it is evaluated whole, by ONNX Runtime, so it rounds as execution does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from workbench._errors import WorkbenchError, listed
from workbench._onnxruntime import Session
from workbench.constants._box import Box
from workbench.constants._recipe import Recipe
from workbench.constants._step import Needs
from workbench.constants._storage import InMemory


@dataclass(frozen=True)
class GeneralOperator:
    op_type: str
    attributes: Sequence[ir.Attr]
    inputs: Sequence[bool]  # which are given
    outputs: int
    opset: int

    def __call__(self, operands: Sequence[Recipe]) -> list[np.ndarray]:
        names = [f"in{i}" for i, given in enumerate(self.inputs) if given]
        feeds = {name: np.asarray(r.evaluate(), order="C") for name, r in zip(names, operands, strict=True)}
        inputs = {name: ir.val(name, ir.DataType.from_numpy(a.dtype), a.shape) for name, a in feeds.items()}
        outputs = [ir.val(f"out{i}") for i in range(self.outputs)]
        arguments = [inputs.get(f"in{i}") for i in range(len(self.inputs))]
        node = ir.Node("", self.op_type, arguments, self.attributes, outputs=outputs)
        graph = ir.Graph(list(inputs.values()), outputs, nodes=[node], opset_imports={"": self.opset}, name="fold")
        return list(Session(ir.to_proto(ir.Model(graph, ir_version=10)), optimized=False).run(feeds).values())


@dataclass(eq=False, repr=False, kw_only=True)
class Evaluated(Recipe):
    """One output of such an operator. It is read from where it is stored; without that, it waits for a replay."""

    operator: GeneralOperator
    output: int

    def __post_init__(self) -> None:
        self.readable = self.stored is not None

    @property
    def label(self) -> str:
        return self.operator.op_type

    def needs(self, box: Box) -> Needs:
        raise WorkbenchError(f"The values of {listed(self.wanted())}, which {self.label} reads, were elided.")

    def _on(self, operands: Sequence[Recipe]) -> Recipe:
        if not all(operand.readable for operand in operands):
            return replace(self, operands=operands)
        array = self.operator(operands)[self.output]
        if array.shape != self.shape or array.dtype != self.dtype.numpy():
            raise WorkbenchError(
                f"{self.label} gives {array.dtype}{list(array.shape)} in ONNX Runtime, where shapes were inferred as "
                f"{self.dtype.numpy()}{list(self.shape)}."
            )
        return replace(self, operands=operands, stored=InMemory(ir.Tensor(array)))
