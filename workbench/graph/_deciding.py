"""Which constants decide a shape or stand for an attribute, as opposed to being weights."""

from __future__ import annotations

import onnx_ir as ir

from workbench.graph._nodes import constant, is_op, operand, subgraphs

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
    "Range": (0, 1, 2),
    "Slice": (1, 2, 3, 4),
    "STFT": (1, 3),
}


def deciding_constants(graph: ir.Graph) -> set[ir.Value]:
    """The small constants that such inputs are computed from. Nothing is read to find them.

    An input that also depends on a feed or on a large constant is not known in time anyway, so it counts for nothing.
    """
    nodes, computed = list(graph.all_nodes()), set[ir.Value]()

    def is_known(value: ir.Value | None) -> bool:
        return value is None or value in computed or bool((recipe := constant(value)) and recipe.is_at_hand)

    for node in nodes:
        if is_op(node, "Shape", "Size") or (
            node.inputs and not any(subgraphs(node)) and all(map(is_known, node.inputs))
        ):
            computed.update(node.outputs)

    needed: set[ir.Value] = set()
    for node in reversed(nodes):
        if needed.intersection(node.outputs) and not is_op(node, "Shape", "Size"):
            needed.update(filter(None, node.inputs))
        elif not node.domain:
            inputs = (operand(node, index) for index in _DECIDING_INPUTS.get(node.op_type, ()))
            needed.update(value for value in inputs if value is not None and is_known(value))
    return {value for value in needed if constant(value)}
