"""The trained network as ONNX, in the form that a framework would export it, with nothing folded yet."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
import torch

from workbench.graph._model import Model
from workbench.zoo._fashion import INPUT_SIZE
from workbench.zoo._mobilenet import ConvUnit, InvertedResidual, MobileNetV2
from workbench.zoo._writer import Writer


def export(network: MobileNetV2) -> Model:
    writer = _Writer("MobileNetV2", INPUT_SIZE)
    x = writer.unit("stem", network.stem, writer.image)
    for index, block in enumerate(network.blocks):
        assert isinstance(block, InvertedResidual)
        y = writer.unit(f"block{index}.expand", block.expand, x) if block.expand else x
        y = writer.unit(f"block{index}.depthwise", block.depthwise, y)
        y = writer.unit(f"block{index}.project", block.project, y)
        x = writer.node(f"block{index}.residual", "Add", x, y) if block.residual else y
    x = writer.node("pool", "GlobalAveragePool", writer.unit("head", network.head, x))
    x = writer.node("dropout", "Dropout", writer.node("flatten", "Flatten", x))
    x = writer.node("classifier", "MatMul", x, writer.weight("classifier.weight", network.classifier.weight.T))
    logits = writer.node("classifier.add", "Add", x, writer.weight("classifier.bias", network.classifier.bias))
    return writer.model(logits, network.classifier.out_features, "MobileNetV2")


class _Writer(Writer):
    def unit(self, name: str, unit: ConvUnit, x: ir.Value) -> ir.Value:
        conv, norm = unit.conv, unit.norm
        if unit.pads_first:
            x = self.node(f"{name}.pad", "Pad", x, self.literal(f"{name}.pads", np.array([0, 0, 0, 0, 0, 0, 1, 1])))
        window = {"kernel_shape": conv.kernel_size, "strides": conv.stride, "pads": conv.padding * 2}
        x = self.node(name, "Conv", x, self.weight(f"{name}.weight", conv.weight), group=conv.groups, **window)
        parts = {"gain": norm.weight, "shift": norm.bias, "mean": norm.running_mean, "variance": norm.running_var}
        statistics = [self.weight(f"{name}.{part}", tensor) for part, tensor in parts.items()]
        x = self.node(f"{name}.norm", "BatchNormalization", x, *statistics, epsilon=norm.eps)
        if unit.linear:
            return x
        bounds = [self.literal(f"{name}.{end}", np.array(at, np.float32)) for end, at in (("min", 0), ("max", 6))]
        return self.node(f"{name}.relu6", "Clip", x, *bounds)

    def weight(self, name: str, tensor: torch.Tensor | None) -> ir.Value:
        """Matrices are stored in float16. Vectors are not: a small variance would round to zero."""
        assert tensor is not None
        array = np.ascontiguousarray(tensor.detach().numpy(), np.float16 if tensor.ndim > 1 else np.float32)
        stored = self.initializer(f"{name}.half" if array.ndim > 1 else name, array)
        if array.ndim == 1:
            return stored
        wide = self.node(f"{name}.cast", "Cast", stored, to=ir.DataType.FLOAT)
        wide.name = name
        return wide

    def literal(self, name: str, array: np.ndarray) -> ir.Value:
        return self.node(name, "Constant", value=ir.Tensor(array))
