"""Writing a network's graph, node by node."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.graph._model import Model


class Writer:
    """For a classifier, from `image` to `logits`."""

    def __init__(self, name: str, side: int) -> None:
        self.image = ir.val("image", ir.DataType.FLOAT, ["N", 3, side, side])
        self.graph = ir.Graph([self.image], [], nodes=[], opset_imports={"": 17}, name=name)

    def node(self, name: str, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        output = ir.val(f"{name}.out")
        self.graph.append(ir.node(op_type, inputs, attributes, outputs=[output], name=name))
        return output

    def initializer(self, name: str, array: np.ndarray) -> ir.Value:
        self.graph.register_initializer(value := ir.val(name, const_value=ir.Tensor(array)))
        return value

    def model(self, logits: ir.Value, classes: int, label: str) -> Model:
        logits.name, logits.type, logits.shape = "logits", ir.TensorType(ir.DataType.FLOAT), ir.Shape(["N", classes])
        self.graph.outputs.append(logits)
        return Model(ir.Model(self.graph, ir_version=8, producer_name="onnx-workbench"), label)
