"""Which constants decide a shape or stand for an attribute, as opposed to being weights."""

from __future__ import annotations

import onnx_ir as ir

from workbench.constants._recipe import Recipe
from workbench.graph._nodes import constant, is_op, operand, required, subgraphs

INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)
_MOST_INDEX_BYTES = 2**16
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split()

# The inputs whose values shape inference or a pass looks at. To leave one out is safe, but costs a static shape.
_DECIDING_INPUTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys("BlackmanWindow ConstantOfShape HammingWindow HannWindow".split(), (0,)),
    **dict.fromkeys("AffineGrid CenterCropPad CumSum Expand OneHot Reshape Split SplitToSequence".split(), (1,)),
    **dict.fromkeys(["Squeeze", "TopK", "Unsqueeze", "Upsample", *(f"Reduce{kind}" for kind in _REDUCTIONS)], (1,)),
    **dict.fromkeys("Col2Im DFT Tile".split(), (1, 2)),
    **dict.fromkeys("Dropout MaxUnpool".split(), (2,)),
    **dict.fromkeys("Pad Resize".split(), (1, 2, 3)),
    "MelWeightMatrix": (0, 1),
    "Pow": (1,),
    "Range": (0, 1, 2),
    "Slice": (1, 2, 3, 4),
    "STFT": (1, 3),
}


def may_decide(recipe: Recipe) -> bool:
    """Whether it is small enough to be part of the code."""
    return recipe.is_at_hand or (recipe.readable and recipe.dtype in INDEX_TYPES and recipe.nbytes <= _MOST_INDEX_BYTES)


def deciding_constants(graph: ir.Graph) -> set[ir.Value]:
    """The small constants that such inputs are computed from. Nothing is read to find them.

    An input that also depends on a feed or on a large constant is not known in time anyway, so it counts for nothing.
    """
    nodes, computed = list(graph.all_nodes()), set[ir.Value]()

    def is_known(value: ir.Value | None) -> bool:
        return value is None or value in computed or bool((recipe := constant(value)) and may_decide(recipe))

    for node in nodes:
        if is_op(node, "Shape", "Size") or (
            node.inputs and not any(subgraphs(node)) and all(map(is_known, node.inputs))
        ):
            computed.update(node.outputs)

    needed: set[ir.Value] = set()
    for node in reversed(nodes):
        if needed.intersection(node.outputs) and not is_op(node, "Shape", "Size"):
            needed.update(filter(None, node.inputs))
        needed.update(filter(is_known, deciding_inputs(node)))
    return {value for value in needed if constant(value)}


def folded_with_sizes(graph: ir.Graph) -> set[ir.Value]:
    """The constants that meet an input's size before they meet its values."""
    nodes, fixed, sized = list(graph.all_nodes()), set[ir.Value | None]([None]), set[ir.Value | None]()
    for node in nodes:
        if is_op(node, "Shape", "Size"):
            sized.update(node.outputs)
        elif all(value in fixed or value in sized or constant(value) for value in node.inputs) and not any(
            subgraphs(node)
        ):
            (fixed if sized.isdisjoint(node.inputs) else sized).update(node.outputs)
    for node in reversed(nodes):
        if not sized.isdisjoint(node.outputs) and not is_op(node, "Shape", "Size"):
            sized.update(node.inputs)
    return {value for value in sized if value and constant(value)}


def deciding_inputs(node: ir.Node) -> list[ir.Value]:
    picks_a_dimension = is_op(node, "Gather") and is_op(required(node, 0).producer(), "Shape")
    positions = () if node.domain else (1,) if picks_a_dimension else _DECIDING_INPUTS.get(node.op_type, ())
    return [value for position in positions if (value := operand(node, position))] + joined_steps(node)


def joined_steps(node: ir.Node) -> list[ir.Value]:
    """The scales and zero points of a Concat of dequantised values. If they are equal, it can join the integers."""
    if not is_op(node, "Concat") or any(is_op(reader, "QuantizeLinear") for reader in node.successors()):
        return []
    sources = [value.producer() for value in node.inputs if value]
    if not all(is_op(source, "DequantizeLinear") for source in sources):
        return []
    return [value for source in sources if source for value in source.inputs[1:] if value]
