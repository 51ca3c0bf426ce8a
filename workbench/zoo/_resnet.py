"""ResNet v1.5 (He et al., 2016) as ONNX, from weights with the names that transformers gives them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from workbench.graph._model import Model
from workbench.zoo._writer import Writer

_STATISTICS = ("weight", "bias", "running_mean", "running_var")


def resnet(weights: Mapping[str, np.ndarray], depths: Sequence[int], label: str) -> Model:
    """Of bottleneck blocks. Raises KeyError for a weight that is missing."""
    writer = Writer("ResNet", 224)

    def weight(name: str, key: str) -> ir.Value:
        return writer.initializer(name, weights[key].astype(np.float32, copy=False))

    def unit(name: str, key: str, x: ir.Value, stride: int = 1, relu: bool = True) -> ir.Value:
        kernel = weight(f"{name}.weight", f"{key}.convolution.weight")
        size = weights[f"{key}.convolution.weight"].shape[-1]
        x = writer.node(name, "Conv", x, kernel, kernel_shape=[size] * 2, strides=[stride] * 2, pads=[size // 2] * 4)
        statistics = [weight(f"{name}.norm.{part}", f"{key}.normalization.{part}") for part in _STATISTICS]
        x = writer.node(f"{name}.norm", "BatchNormalization", x, *statistics)
        return writer.node(f"{name}.relu", "Relu", x) if relu else x

    x = unit("stem", "resnet.embedder.embedder", writer.image, 2)
    x = writer.node("stem.pool", "MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, depth in enumerate(depths):
        for block in range(depth):
            name, key = f"stage{stage}.{block}", f"resnet.encoder.stages.{stage}.layers.{block}"
            stride = 2 if stage and not block else 1
            skip = x if block else unit(f"{name}.shortcut", f"{key}.shortcut", x, stride, relu=False)
            x = unit(f"{name}.window", f"{key}.layer.1", unit(f"{name}.reduce", f"{key}.layer.0", x), stride)
            x = unit(f"{name}.expand", f"{key}.layer.2", x, relu=False)
            x = writer.node(f"{name}.relu", "Relu", writer.node(f"{name}.residual", "Add", x, skip))
    x = writer.node("flatten", "Flatten", writer.node("pool", "GlobalAveragePool", x))
    last = [weight(f"classifier.{part}", f"classifier.1.{part}") for part in ("weight", "bias")]
    return writer.model(writer.node("classifier", "Gemm", x, *last, transB=1), len(weights["classifier.1.bias"]), label)
