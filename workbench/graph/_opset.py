"""Raising a model's opset, without reading its weights."""

from __future__ import annotations

from typing import Any

import onnx
import onnx.version_converter
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from workbench._errors import WorkbenchError
from workbench.constants._tensors import RecipeTensor, is_readable, labelled_as
from workbench.graph._names import name_everything
from workbench.graph._nodes import argument, is_op
from workbench.graph._serialize import serialize
from workbench.graph._tensors import hollow_out, is_large, replace_tensors

_HIDDEN = "hidden"  # a domain, which the converter passes over
# ONNX Runtime has these in ONNX's domain, at opsets where ONNX has not. It has them at every later one too.
_EXTRAS = ("GroupNormalization", "LayerNormalization", "SimplifiedLayerNormalization", "ThresholdedRelu")
# TensorFlow's positions are half a pixel above the usual ones, which two of the roundings can make up for.
_HALF_A_PIXEL_UP = {"floor": "round_prefer_ceil", "round_prefer_floor": "ceil"}


def with_opset(model: ir.Model, least: int) -> ir.Model:
    """The model itself if its opset is high enough, and else a converted copy."""
    if (old := model.opset_imports.get("", least)) >= least:
        return model
    hollow = model.clone()
    try:
        hollow = InlinePass()(hollow).model if hollow.functions else hollow  # the converter would drop them
        name_everything(hollow)
        _hide_extras(hollow)
        _, recipes = hollow_out(hollow, lambda tensor: is_large(tensor) or not is_readable(tensor))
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
    raised.opset_imports.pop(_HIDDEN, None)
    for node in list(raised.graph.all_nodes()):
        node.domain = "" if node.domain == _HIDDEN else node.domain
        if old == 10 and is_op(node, "Resize") and node.attributes.get_string("mode", "nearest") == "nearest":
            _round_up_when_shrinking(node)
        if old < 21 <= least and is_op(node, "GroupNormalization"):
            _scale_each_channel(node)
    name_everything(raised)
    raised.ir_version = max(
        model.ir_version, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", least)])
    )
    _restore_notes(hollow.graph, raised.graph)
    return raised


def _hide_extras(model: ir.Model) -> None:
    """What the converter refuses, and ONNX Runtime runs. A Resize is put in standard terms where there are any."""
    for node in model.graph.all_nodes():
        text = node.attributes.get_string
        as_tensorflow = is_op(node, "Resize") and text("coordinate_transformation_mode") == "tf_half_pixel_for_nn"
        rounding = as_tensorflow and _HALF_A_PIXEL_UP.get(text("nearest_mode", "round_prefer_floor"))
        if rounding and text("mode", "nearest") == "nearest":
            del node.attributes["coordinate_transformation_mode"]
            node.attributes.add(ir.AttrString("nearest_mode", rounding))
        elif as_tensorflow or is_op(node, *_EXTRAS):
            node.domain, model.opset_imports[_HIDDEN] = _HIDDEN, 1


def _round_up_when_shrinking(node: ir.Node) -> None:
    """At opset 10 a position is rounded up along axes that shrink, and down along others. The converter says down."""
    scales = argument(node, "scales", 2)
    if scales is not None and (scales >= 1).all():
        return
    if scales is None or (scales > 1).any():  # one Resize to grow, and this one to shrink
        one = ir.node("Constant", [], {"value": ir.tensor(1.0, ir.DataType.FLOAT)})
        larger, smaller = (ir.node(op_type, [node.inputs[2], *one.outputs]) for op_type in ("Max", "Min"))
        grown = ir.node("Resize", [*node.inputs[:2], *larger.outputs], dict(node.attributes))
        node.prepend([one, larger, smaller, grown])
        node.replace_input_with(0, grown.outputs[0])
        node.replace_input_with(2, smaller.outputs[0])
    node.attributes.add(ir.AttrString("nearest_mode", "ceil"))


def _scale_each_channel(node: ir.Node) -> None:
    """Before opset 21, a GroupNormalization has a scale and a bias for each group."""

    def add(op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        node.prepend(new := ir.node(op_type, inputs, attributes))
        return new.outputs[0]

    groups = node.attributes.get_int("num_groups")
    size = add("Div", add("Shape", node.inputs[0], start=1, end=2), add("Constant", value_ints=[groups]))
    last = add("Constant", value_ints=[-1])
    for position in (1, 2):
        repeated = add("Expand", add("Unsqueeze", node.inputs[position], last), size)
        node.replace_input_with(position, add("Reshape", repeated, last))


def _restore_notes(old: ir.Graph, new: ir.Graph) -> None:
    """The converter drops them, and renames symbolic sizes that it cannot infer."""
    notes = {node.name: node.metadata_props for node in old.all_nodes()}
    for node in new.all_nodes():
        node.metadata_props.update(notes.get(node.name, {}))
    for before, after in zip((*old.inputs, *old.outputs), (*new.inputs, *new.outputs), strict=True):
        after.shape, after.doc_string = before.shape, before.doc_string
        after.metadata_props.update(before.metadata_props)
    new.metadata_props.update(old.metadata_props)
