"""Folding an operator that has no lazy form: it is evaluated whole, by ONNX Runtime, so it rounds as execution does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from workbench._onnxruntime import Session
from workbench.constants._recipe import Recipe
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
    """One output of such an operator. Its value is always stored; the operands are there for replaying it."""

    operator: GeneralOperator
    output: int

    @property
    def label(self) -> str:
        return self.operator.op_type

    def _on(self, operands: Sequence[Recipe], weights: Mapping[str, np.ndarray]) -> Recipe:
        return replace(self, operands=operands, stored=InMemory(ir.Tensor(self.operator(operands)[self.output])))
