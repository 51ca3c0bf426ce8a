from __future__ import annotations

import numpy as np
import onnx_ir as ir

from workbench.constants._recipe import literal
from workbench.graph._nodes import constant, is_op, is_used, name_of, only_reader, required
from workbench.graph._symbolic import Facts, Sizes
from workbench.passes._driver import Outcome, Pass, Rewritten
from workbench.passes._editor import Editor
from workbench.passes._permuting import become_reshape, become_unsqueeze
from workbench.passes.rules._identities import is_dequantised_weight
from workbench.passes.rules._reshaped_regions import RESHAPING, cancel_across

# The number that changes nothing, and the operands that it may be.
_NEUTRAL = {
    "And": (1, (0, 1)),
    "Or": (0, (0, 1)),
    "Add": (0, (0, 1)),
    "Mul": (1, (0, 1)),
    "Div": (1, (1,)),
}
_MOST_JOINED = 16  # so that a long chain of Concats takes linear time


def simplify_shapes(node: ir.Node, editor: Editor) -> Outcome:
    """Simplify arithmetic on shapes, and merge Reshapes.

    Each symbolic size is computed only once, and a Reshape's target becomes a constant where it can. Reshapes that undo
    each other cancel, even with element-wise operators between them. Nested Concats merge. Integer and boolean
    operations that change nothing, such as adding 0, are removed. The pass works on the main graph, from opset 7 on.
    """
    if node.graph is not editor.model.graph or editor.opset < 7 or (facts := _facts(editor)) is None:
        return None
    facts.visit(node)
    if node.domain or len(node.outputs) != 1 or is_op(node, "Constant") or not is_used(result := node.outputs[0]):
        return None
    if (content := facts.elements.get(result)) is not None and (outcome := _share(node, content, facts, editor)):
        return outcome
    if outcome := _drop_neutral(node, facts, editor) or _merge_concats(node, editor):
        return outcome
    if not is_op(node, "Expand", "Slice", *RESHAPING) or (shape := facts.shape(result)) is None:
        return None

    # The longest run of reshapes above it that one node, or none, can stand for.
    sources = [required(node, 0)]
    while is_op(node, *RESHAPING) and is_op(above := sources[-1].producer(), *RESHAPING) and len(sources) < 8:
        sources.append(required(above, 0))  # type: ignore[arg-type]
    for source in reversed(sources):
        if facts.shape(source) == shape and _goes_forward(node, facts) and _may_replace(result, source, editor):
            editor.replace(node, source)
            return Rewritten("it gives a shape that its source has")
    if is_op(node, *RESHAPING) and cancel_across(node, facts, editor):
        return Rewritten("it undoes the reshapes before some element-wise work")
    for count, source in reversed(list(enumerate(sources))):
        frees_nodes = only_reader(sources[0]) if count else is_op(node, "Reshape") and not constant(node.inputs[1])
        if frees_nodes and (target := _constant_target(node, facts.shape(source), shape, facts)) is not None:
            editor.set_input(node, 0, source)
            become_reshape(node, target, editor)
            return Rewritten(f"is now one Reshape to {target}")
        if frees_nodes and (axes := _added_axes(facts.shape(source), shape)):
            editor.set_input(node, 0, source)
            become_unsqueeze(node, axes, editor)
            return Rewritten(f"is now one Unsqueeze of the axes {axes}")
    return None


def _facts(editor: Editor) -> Facts | None:
    if "facts" not in editor.seen:
        worthwhile = any(
            is_op(node, "Concat", "Expand", "Shape", "Size", "Slice", *RESHAPING[1:]) for node in editor.model.graph
        )
        editor.seen["facts"] = Facts(editor.model.graph, editor.opset) if worthwhile else None
    return editor.seen["facts"]


def _share(node: ir.Node, content: np.ndarray, facts: Facts, editor: Editor) -> Outcome:
    result, elements = node.outputs[0], tuple(content.ravel())
    if result.is_graph_output() or result.dtype is None:
        return None
    if all(isinstance(each, int) for each in elements):
        editor.replace(
            node, editor.add_constant(node, name_of(result), literal(content, result.dtype.numpy())), keep_names=True
        )
        return Rewritten("it is the same for all sizes")
    first = editor.seen.setdefault((result.dtype, content.shape, elements), result)
    if first is result or first.producer().graph is None:
        return None
    editor.replace(node, first)
    return Rewritten(f"'{first.name}' has the same sizes")


def _drop_neutral(node: ir.Node, facts: Facts, editor: Editor) -> Outcome:
    """Of integers and truth values, as in the masks and the sizes that exporters compute."""
    neutral, sides = _NEUTRAL.get(node.op_type, (None, ()))
    for side in sides:
        content, source, result = facts.content(node.inputs[side]), required(node, 1 - side), node.outputs[0]
        same = facts.shape(source) is not None and facts.shape(source) == facts.shape(result)
        if same and content is not None and (content == neutral).all() and _may_replace(result, source, editor):
            editor.replace(node, source)
            return Rewritten("its other operand changes nothing")
    return None


def _merge_concats(node: ir.Node, editor: Editor) -> Outcome:
    def nested(value: ir.Value | None) -> ir.Node | None:
        inner = value.producer() if value and only_reader(value) else None
        alike = inner and is_op(inner, "Concat") and inner.attributes["axis"].value == node.attributes["axis"].value
        return inner if inner and alike and len(inner.inputs) <= _MOST_JOINED else None

    if not is_op(node, "Concat") or not any(inner := [nested(value) for value in node.inputs]):
        return None
    parts = [part for own, each in zip(node.inputs, inner, strict=True) for part in (each.inputs if each else [own])]
    node.resize_inputs(len(parts))
    for index, part in enumerate(parts):
        node.replace_input_with(index, part)
    for each in filter(None, inner):
        editor.remove(each)
    return Rewritten("it joins what the Concats before it joined")


def _goes_forward(node: ir.Node, facts: Facts) -> bool:
    """A Slice that reverses an axis keeps the shape too."""
    if not is_op(node, "Slice") or len(node.inputs) < 5 or node.inputs[4] is None:
        return True
    return (steps := facts.content(node.inputs[4])) is not None and bool((steps == 1).all())


def _may_replace(result: ir.Value, source: ir.Value, editor: Editor) -> bool:
    return not is_dequantised_weight(source) and (not result.is_graph_output() or editor.can_rename(source, result))


def _constant_target(node: ir.Node, source: Sizes | None, shape: Sizes, facts: Facts) -> list[int] | None:
    """A 0 copies the source's size at that place, and one -1 takes what is left.

    Nothing is left if a copied size turns out to be 0. So the two meet only where the node had that -1 already.
    """
    kept = [source is not None and source[axis : axis + 1] == (size,) for axis, size in enumerate(shape)]
    target = [size if isinstance(size, int) else 0 if same else -1 for size, same in zip(shape, kept, strict=True)]
    if target.count(-1) > 1 or 0 in shape:
        return None
    if -1 not in target or 0 not in target:
        return target
    own = facts.content(node.inputs[1]) if is_op(node, "Reshape") else None
    return target if own is not None and own[target.index(-1)] == -1 else None


def _added_axes(source: Sizes | None, shape: Sizes) -> list[int] | None:
    """Where the shape is the source's with further axes of size 1."""
    left, axes = list(source or ()), []
    for axis, size in enumerate(shape):
        if left[:1] == [size]:
            left.pop(0)
        else:
            axes.append(axis)
    return axes if source is not None and not left and all(shape[axis] == 1 for axis in axes) else None


SIMPLIFY_SHAPES = Pass("simplify-shapes", simplify_shapes)
