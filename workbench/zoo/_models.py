"""The models that `wb.load` knows by name."""

from __future__ import annotations

import onnx_ir as ir

from workbench._files import bundled
from workbench.graph._load import load_file
from workbench.graph._model import Model
from workbench.graph._nodes import constant, is_op, name_of
from workbench.passes._editor import Editor

FASHION_MODEL = "fashion-mobilenetv2"


def models() -> dict[str, str]:
    """Each model's name and what it is."""
    return {FASHION_MODEL: "MobileNetV2 trained on Fashion-MNIST at 64x64. Bundled; its data is 'fashion-mnist'."}


def load_named(name: str) -> Model:
    model = load_file(bundled("datasets") / f"{name}.onnx")._ir
    # The file stores float16 behind Casts, to halve its size. The model is a plain float32 one.
    editor = Editor(model)
    for node in list(model.graph):
        if is_op(node, "Cast") and (stored := constant(node.inputs[0])):
            wide = ir.Tensor(stored.cast(ir.DataType.FLOAT).evaluate())
            editor.replace(node, editor.add_constant(node, name_of(node.outputs[0]), wide), keep_names=True)
    return Model(model, name)
