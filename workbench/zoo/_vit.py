"""The bundled vision transformer (Dosovitskiy et al., 2021), as transformers builds it and torch.onnx exports it."""

from __future__ import annotations

import io
import warnings

import onnx
import torch
from transformers import ViTConfig, ViTForImageClassification

from workbench.graph._model import Model
from workbench.graph.io._load import load_proto
from workbench.zoo._fashion import CLASSES, INPUT_SIZE


class Classifier(torch.nn.Module):
    """From `image` to `logits`, and nothing else."""

    def __init__(self, network: ViTForImageClassification) -> None:
        super().__init__()
        self.side, self.vit, self.classifier = network.config.image_size, network.vit, network.classifier

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.classifier(self.vit(image).last_hidden_state[:, 0])


def small() -> Classifier:
    """For Fashion-MNIST, untrained."""
    sizes = {"hidden_size": 192, "intermediate_size": 512, "num_attention_heads": 3, "num_hidden_layers": 4}
    config = ViTConfig(image_size=INPUT_SIZE, num_labels=len(CLASSES), attn_implementation="eager", **sizes)
    return Classifier(ViTForImageClassification(config))


def export(network: Classifier, label: str) -> Model:
    """By tracing, which names each node after its module. The newer exporter numbers them, and records file paths."""
    file, batch = io.BytesIO(), {0: "N"}
    with warnings.catch_warnings(action="ignore"):  # that tracing is old, and that it fixes the picture's size
        torch.onnx.export(
            network.eval(),
            (torch.zeros(1, 3, network.side, network.side),),
            file,  # type: ignore[arg-type]
            input_names=["image"],
            output_names=["logits"],
            dynamic_axes={"image": batch, "logits": batch},
            opset_version=17,
            dynamo=False,
        )
    return Model(load_proto(onnx.load_from_string(file.getvalue()))._ir, label)
