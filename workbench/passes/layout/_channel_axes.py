"""Which axis of each value holds the channels, as far as the convolutions and pools round it tell."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from workbench._errors import WorkbenchError, check_choices, listed
from workbench.graph._dim_order import declare_order
from workbench.graph._nodes import constant, describe_type, is_op, name_of, rank, required
from workbench.graph._permutations import IMAGE_RANKS, identity, perm_of, to_first, to_last
from workbench.graph._portable import SPATIAL_OPS, is_channels_last, is_form_of
from workbench.graph._shapes import infer_shapes
from workbench.passes._editor import Editor
from workbench.passes._permuting import permuted_shape, transposed
from workbench.passes.layout._motion import Barrier, Loops
from workbench.passes.layout._motions import motion_of


def channel_axes(model: ir.Model) -> dict[ir.Value, int]:
    """Of the main graph, whose shapes must have been inferred."""
    opset, axes = model.opset_imports.get("", 0), dict[ir.Value, int]()
    for node in model.graph:
        if is_channels_last(node) or (is_op(node, *SPATIAL_OPS) and not is_op(node, "Resize")):
            for value in (required(node, 0), node.outputs[0]):
                if count := rank(value):
                    axes.setdefault(value, count - 1 if is_channels_last(node) else 1)
    queue, waiting = list(axes), {node: dict(_ends(node, opset)) for node in model.graph}
    for value in queue:
        for node in filter(None, (value.producer(), *value.consumers())):
            ends = waiting.get(node, {})
            if value not in ends or axes[value] >= len(ends[value]):
                continue
            loop = waiting.pop(node)[value][axes[value]]
            for other, loops in ends.items():
                if other not in axes and loops.count(loop) == 1 and not constant(other):
                    axes[other] = loops.index(loop)
                    queue.append(other)
    return axes


def _ends(node: ir.Node, opset: int) -> Iterator[tuple[ir.Value, Loops]]:
    if is_form_of(node, "Transpose", "Identity", "Cast", "Dropout"):
        plain = identity(rank(node.inputs[0]) or 0)
        yield required(node, 0), plain
        yield node.outputs[0], (perm_of(node) or ()) if is_form_of(node, "Transpose") else plain
        return
    try:
        motion = motion_of(node, opset)
    except Barrier:
        return
    yield from ((required(node, position), loops) for position, loops in motion.inputs.items())
    yield from zip(node.outputs, motion.results, strict=False)


def put_channels_last(model: ir.Model, wanted: bool | str | Iterable[str]) -> None:
    """Change the shapes of these inputs from N, C, ... to N, ..., C. One that has its channels last already stays."""
    inputs = {name_of(value): value for value in model.graph.inputs}
    infer_shapes(probe := model.clone())
    found = channel_axes(probe)
    axes = {
        name_of(v): found[v]
        for v in probe.graph.inputs
        if v in found and rank(v) in IMAGE_RANKS and not v.is_initializer()
    }
    images = [
        name
        for name, axis in axes.items()
        if axis in (1, (rank(inputs[name]) or 0) - 1) and not inputs[name].is_graph_output()
    ]
    if wanted is True and not images:
        raise WorkbenchError(
            "No input leads to a convolution or a pool, so which have channels is not known. "
            f"Name them, of: {listed(inputs)}."
        )
    editor = Editor(model)
    for name in images if isinstance(wanted, bool) else check_choices("input", wanted, inputs):
        value, count = inputs[name], rank(inputs[name]) or 0
        if count not in IMAGE_RANKS or not isinstance(value.type, ir.TensorType):
            raise WorkbenchError(
                f"The input '{name}' is {describe_type(value)}, and channels-last is for ranks 3 to 5."
            )
        if value.is_initializer() or value.is_graph_output():
            raise WorkbenchError(f"The input '{name}' has a default or is also an output, so its shape must stay.")
        if axes.get(name, 1) not in (1, count - 1):
            raise WorkbenchError(f"The input '{name}' has its channels on axis {axes[name]}, neither first nor last.")
        if axes.get(name, 1) == 1:
            readers, value.shape = value.uses(), permuted_shape(value, to_last(count))
            declare_order(value, None)
            if readers:
                logical = transposed(model.graph[0], value, to_first(count), editor)
                for reader, position in readers:
                    reader.replace_input_with(position, logical)
