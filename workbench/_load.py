"""`load`, over every place that a model can come from."""

from __future__ import annotations

import os

import onnx
import onnx_ir as ir

from workbench import zoo
from workbench._errors import WorkbenchError, listed
from workbench._files import StrPath, as_path
from workbench.graph._model import Model
from workbench.graph.io._load import load_file, load_ir, load_proto
from workbench.zoo._models import is_named, load_named


def load(source: StrPath | onnx.ModelProto | ir.Model | Model) -> Model:
    """A model from an ONNX file (binary or text), a ModelProto, an onnx-ir model, or a name in `wb.zoo.models()`.

    "hf://owner/repository" exports other weights on the Hugging Face hub, and with "/file.onnx" takes that file.
    """
    if isinstance(source, Model):
        return source
    if isinstance(source, onnx.ModelProto):
        return load_proto(source)
    if isinstance(source, ir.Model):
        return load_ir(source)
    if not isinstance(source, str | os.PathLike):
        raise WorkbenchError(f"Cannot load a {type(source).__name__}. Give a path, a ModelProto or a name in the zoo.")
    if isinstance(source, str) and is_named(source):
        return _from(source, load_named(source))
    if not os.path.exists(path := as_path(source)):
        raise WorkbenchError(f"Cannot load '{path}': the file does not exist. The zoo has {listed(zoo.models())}.")
    return _from(str(path), load_file(path))


def _from(source: str, model: Model) -> Model:
    model._source = source
    return model
