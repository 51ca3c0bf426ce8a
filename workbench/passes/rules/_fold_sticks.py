from __future__ import annotations

import onnx_ir as ir

from workbench._display import in_bytes
from workbench.constants._lazy_operators import lazy_results
from workbench.constants._recipe import Recipe
from workbench.constants._sticks import Geometry, stick, unstick
from workbench.graph._nodes import attributes, constant, is_used, name_of, only_reader, required, static_shape
from workbench.graph._portable import DOMAIN
from workbench.graph._sticks import (
    ELEMENTWISE_OPS,
    STANDARD_OPS,
    STICK,
    STICKIFIED_CONSTANT,
    UNSTICK,
    geometry_of,
    is_stick_op,
    layout_of,
)
from workbench.passes._driver import Declined, Outcome, Pass, Rewritten
from workbench.passes._editor import Editor
from workbench.passes._report import StickifiedConstant
from workbench.passes.rules._fold_constants import fold_constants, growth_of

# Padding is the format's price, so the usual bound on growth would decline every bias. A depthwise kernel fills
# one stick in 32, which is about as bad as real models get.
_MOST_PADDING, _FREE_BYTES = 32, 2**20


def fold_sticks(node: ir.Node, editor: Editor) -> Outcome:
    """Convert constants to sticks ahead of time.

    Element-wise operators on stickified constants are folded too.

    Declines matrix products and convolutions of constants.
    Folds past [the limits on growth](#limits-on-constant-folding). Operators on
    stickified constants in the `"deferred"` pipeline. A constant whose pages would take more than 1 MiB plus 32 times
    its own size.
    """
    if not is_stick_op(node) or is_stick_op(node, STICKIFIED_CONSTANT):
        return None
    if is_stick_op(node, STICK):
        data = constant(node.inputs[0])
        return None if data is None else _stickify(node, data, editor)

    operands = [_unstickified(value) if layout_of(value) else constant(value) for value in node.inputs]
    if any(value is not None and recipe is None for value, recipe in zip(node.inputs, operands, strict=True)):
        return None
    if editor.pool.pipeline == "deferred":
        return Declined("its operands are not stickified until they are written")
    first = operands[0]
    assert first is not None
    if is_stick_op(node, UNSTICK):
        if first.nbytes > _FREE_BYTES and not only_reader(required(node, 0)):
            return Declined(f"it would grow the model by {in_bytes(first.nbytes)}")
        _replace(node, editor.add_constant(node, name_of(node.outputs[0]), first), editor)
        return Rewritten("folded into a constant")

    op_type, shape = STANDARD_OPS[node.op_type], static_shape(node.outputs[0])
    given = {name: value for name, value in attributes(node).items() if name != "layout"}
    if op_type not in ELEMENTWISE_OPS or shape is None:
        return Declined("it has no lazy form")
    try:
        results = lazy_results(op_type, operands, given, [Recipe(ir.DataType.FLOAT, shape)])
    except ValueError as error:
        return Declined(str(error))
    if not results:
        return Declined("it has no lazy form")
    growth = growth_of(node, operands, results)
    if declined := fold_constants.too_much(growth, editor):
        return declined
    editor.growth += max(growth, 0)
    return _stickify(node, results[0], editor)


def _unstickified(value: ir.Value | None) -> Recipe | None:
    node = value.producer() if value else None
    pages = constant(node.inputs[0]) if node and is_stick_op(node, STICKIFIED_CONSTANT) else None
    return unstick(pages, geometry_of(node)) if node and pages else None


def _stickify(node: ir.Node, data: Recipe, editor: Editor) -> Outcome:
    name, geometry = name_of(node.outputs[0]), Geometry(node.attributes["layout"].as_string(), data.shape)
    if geometry.nbytes > _MOST_PADDING * data.nbytes + _FREE_BYTES:
        return Declined(f"it would make {in_bytes(geometry.nbytes)} of pages from {in_bytes(data.nbytes)}")
    pages, clamps = stick(data, geometry.layout)
    tensor = editor.pool.add(pages, stickified=True)
    given = {"layout": geometry.layout, "shape": data.shape}
    result = editor.add_node(
        node, name, STICKIFIED_CONSTANT, [editor.add_constant(node, f"{name}.pages", tensor)], given, DOMAIN
    )
    result.type, result.shape = ir.TensorType(ir.DataType.FLOAT), ir.Shape(data.shape)
    _replace(node, result, editor)
    editor.stickified[result] = StickifiedConstant(
        name, geometry.layout, data.shape, geometry.nbytes, geometry.padding, clamps
    )
    return Rewritten("folded into a stickified constant")


def _replace(node: ir.Node, result: ir.Value, editor: Editor) -> None:
    producers = dict.fromkeys(value.producer() for value in node.inputs if value is not None)
    editor.replace(node, result, keep_names=True)
    for producer in producers:
        if producer and is_stick_op(producer, STICKIFIED_CONSTANT) and not is_used(producer.outputs[0]):
            editor.remove(producer)


FOLD_STICKS = Pass("fold-sticks", fold_sticks, stage=1)
