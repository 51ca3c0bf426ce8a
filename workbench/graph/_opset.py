"""Raising a model's opset, without reading its weights."""

from __future__ import annotations

import onnx
import onnx.version_converter
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from workbench._errors import WorkbenchError
from workbench.constants._tensors import RecipeTensor, labelled_as
from workbench.graph._names import name_everything
from workbench.graph._serialize import serialize
from workbench.graph._tensors import hollow_out, is_large, replace_tensors


def with_opset(model: ir.Model, least: int) -> ir.Model:
    """The model itself if its opset is high enough, and else a converted copy."""
    if (old := model.opset_imports.get("", least)) >= least:
        return model
    hollow = model.clone()
    try:
        hollow = InlinePass()(hollow).model if hollow.functions else hollow  # the converter would drop them
        name_everything(hollow)
        _, recipes = hollow_out(hollow, is_large)
        raised = ir.serde.deserialize_model(onnx.version_converter.convert_version(serialize(hollow), least))
    except (
        RuntimeError,
        ValueError,
        onnx.version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ) as error:
        raise WorkbenchError(
            f"This needs opset {least}, and ONNX's converter cannot raise the model from {old}: {error}. "
            "Export it with a later opset."
        ) from error

    def filled(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        is_hollow = isinstance(tensor, ir.ExternalTensor)
        return labelled_as(tensor, RecipeTensor(recipes[str(tensor.location)])) if is_hollow else tensor  # type: ignore[attr-defined]

    replace_tensors(raised, filled)
    raised.ir_version = max(
        model.ir_version, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", least)])
    )
    _restore_notes(hollow.graph, raised.graph)
    return raised


def _restore_notes(old: ir.Graph, new: ir.Graph) -> None:
    """The converter drops them, and renames symbolic sizes that it cannot infer."""
    notes = {node.name: node.metadata_props for node in old.all_nodes()}
    for node in new.all_nodes():
        node.metadata_props.update(notes.get(node.name, {}))
    for before, after in zip((*old.inputs, *old.outputs), (*new.inputs, *new.outputs), strict=True):
        after.shape, after.doc_string = before.shape, before.doc_string
        after.metadata_props.update(before.metadata_props)
    new.metadata_props.update(old.metadata_props)
