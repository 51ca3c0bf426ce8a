"""The models that `wb.load` knows by name."""

from __future__ import annotations

import os
import re
from typing import Any

import onnx_ir as ir

from workbench._errors import check_choice
from workbench._files import bundled
from workbench.graph._layers import layers_of
from workbench.graph._model import Model
from workbench.graph._nodes import constant, is_op, name_of, required
from workbench.graph.io._load import load_file
from workbench.passes._editor import Editor
from workbench.zoo import _fashion
from workbench.zoo._hub import GPT2, MINILM, MOBILENET, RESNET, VIT, load_from_hub
from workbench.zoo._processors import preprocessing_on_hub
from workbench.zoo._repository import PREFIX, split
from workbench.zoo._timm import OWNER

FASHION_MODEL = "fashion-mobilenetv2"
SPARSE_MODEL, NARROW_MODEL = f"{FASHION_MODEL}-sparse", f"{FASHION_MODEL}-narrow"
SMALL_VIT = "fashion-vit"
BUNDLED = (FASHION_MODEL, SPARSE_MODEL, NARROW_MODEL, SMALL_VIT)
_OF_TIMM = re.compile(OWNER + r"(?!.*\.(?i:onnx))[\w.-]+(@.+)?", re.ASCII)


def models() -> dict[str, str]:
    """Each model's name and what it is."""
    return {
        FASHION_MODEL: "MobileNetV2 trained on Fashion-MNIST at 64x64. Bundled; its data is 'fashion-mnist'.",
        SPARSE_MODEL: "The same, retrained to 90% zeros. Bundled.",
        NARROW_MODEL: "The same at width 0.75: dense, and about as fast as the sparse one. Bundled.",
        SMALL_VIT: "A small vision transformer trained on the same pictures. Bundled.",
        MOBILENET: "MobileNetV2 for ImageNet at 224x224, with a background class first. From the hub, 14 MB, exported.",
        RESNET: "ResNet-50 v1.5 for ImageNet at 224x224. From the hub, 102 MB.",
        VIT: "ViT-B/16 for ImageNet at 224x224. From the hub, 346 MB, exported.",
        GPT2: "GPT-2, from tokens to logits, with no cache of keys. From the hub, 548 MB, exported.",
        MINILM: "A sentence encoder, from tokens to their vectors. From the hub, as ONNX, 90 MB.",
    }


def is_named(source: object) -> bool:
    if not isinstance(source, str):
        return False
    if _OF_TIMM.fullmatch(source):  # a folder may be called timm too
        return not os.path.isfile(source)
    return source in BUNDLED or source.startswith(PREFIX) or ("/" in source and source.partition("@")[0] in models())


def preprocessing(name: str) -> dict[str, Any]:
    """The options of `wb.zoo.pictures` that a model of the zoo was trained with."""
    if not is_named(name):
        check_choice("model", name, models())
    if name not in BUNDLED:
        return preprocessing_on_hub(split(name)[0])
    return {"size": _fashion.INPUT_SIZE, "mean": 0.5, "std": 0.5, "resample": "bilinear", "classes": _fashion.CLASSES}


def load_named(name: str) -> Model:
    if name not in BUNDLED:
        return load_from_hub(name)
    model = load_file(bundled("datasets") / f"{name}.onnx")._ir
    # The file stores float16 behind Casts, to halve its size. The model is a plain float32 one.
    editor = Editor(model)
    for node in list(model.graph):
        if is_op(node, "Cast") and (stored := constant(node.inputs[0])) and stored.dtype == ir.DataType.FLOAT16:
            wide = ir.Tensor(stored.cast(ir.DataType.FLOAT).evaluate())
            editor.replace(node, editor.add_constant(node, name_of(node.outputs[0]), wide), keep_names=True)
    for node in [node for node in model.graph if is_op(node, "Constant")]:  # those that held sparse tensors
        editor.remove_if_unused(node.outputs[0])
    return Model(model, name)


def halved(model: Model) -> Model:
    """As a bundled file holds it: each layer's weight in float16, behind a Cast."""
    editor = Editor(copy := model.to_ir())
    for layer in layers_of(copy):
        name, half = name_of(required(layer.node, 1)), layer.weight.cast(ir.DataType.FLOAT16)
        stored = editor.add_constant(layer.node, f"{name}.half", half)
        wide = editor.add_node(layer.node, f"{name}.cast", "Cast", [stored], {"to": ir.DataType.FLOAT})
        editor.set_input(layer.node, 1, wide)
        wide.name = name
    return Model(copy, model._label)
