"""`load`, over every place that a model can come from."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any

import onnx
import onnx_ir as ir

from workbench import zoo
from workbench._errors import WorkbenchError, listed
from workbench._files import StrPath, as_path
from workbench.graph._model import Model
from workbench.graph.io._load import load_file, load_ir, load_proto
from workbench.zoo._models import is_named, load_named

if TYPE_CHECKING:
    from torch.nn import Module


def load(source: StrPath | onnx.ModelProto | ir.Model | Model | Module, example_inputs: Any = None) -> Model:
    """A model from an ONNX file (binary or text), a ModelProto, an onnx-ir model, or a name in `wb.zoo.models()`.

    "hf://owner/repository" exports other weights on the Hugging Face hub, and with "/file.onnx" takes that file.
    timm's own need no prefix, as in "timm/resnet18.a1_in1k".

    A `torch.nn.Module` is exported from `example_inputs`: a tensor or an array, a tuple of its arguments, or a dict of
    them by name. That is done on a copy, in evaluation mode, and the batch is symbolic where the module allows it.
    """
    if (torch := sys.modules.get("torch")) and isinstance(source, torch.nn.Module):
        from workbench.zoo._modules import load_module

        return load_module(source, example_inputs)
    if example_inputs is not None:
        raise WorkbenchError(f"example_inputs are only for a torch.nn.Module, and this is a {type(source).__name__}.")
    if isinstance(source, Model):
        return source
    if isinstance(source, onnx.ModelProto):
        return load_proto(source)
    if isinstance(source, ir.Model):
        return load_ir(source)
    if not isinstance(source, str | os.PathLike):
        raise WorkbenchError(
            f"Cannot load a {type(source).__name__}. Give a path, a ModelProto, a torch.nn.Module or a name in the zoo."
        )
    if isinstance(source, str) and is_named(source):
        return _from(source, load_named(source))
    if not os.path.exists(path := as_path(source)):
        raise WorkbenchError(f"Cannot load '{path}': the file does not exist. The zoo has {listed(zoo.models())}.")
    return _from(str(path), load_file(path))


def _from(source: str, model: Model) -> Model:
    model._source = source
    return model
