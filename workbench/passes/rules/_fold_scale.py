from __future__ import annotations

import onnx_ir as ir

from workbench.graph._nodes import constant, is_op, only_reader, operand, required
from workbench.passes._driver import Declined, Outcome, Pass
from workbench.passes._editor import Editor
from workbench.passes.rules._affine import absorbing_layer, bias_of, for_each_channel, rescale


def fold_scale(node: ir.Node, editor: Editor) -> Outcome:
    """Fold a per-channel Mul into the Conv before it.

    Exporters write a frozen batch normalisation as such a Mul and an Add.

    Declines a weight that other nodes read too, a Mul that a Round follows, and a result that would overflow float16.
    """
    if not is_op(node, "Mul"):
        return None
    for side in (0, 1):
        producer, factor = required(node, side).producer(), constant(node.inputs[1 - side])
        if producer is None or not is_op(producer, "Conv") or factor is None:
            continue
        if isinstance(layer := absorbing_layer(producer, node, editor), Declined):
            return layer
        if isinstance(scale := for_each_channel(factor, layer), Declined):
            return scale
        if not only_reader(required(producer, 1)):
            return Declined(f"'{layer.name}' shares its weight, so the model would grow")
        if is_op(only_reader(node.outputs[0]), "Round"):
            return Declined("it is part of a quantisation, where the last bit can decide a whole step")
        return rescale(layer, node, editor, scale, bias_of(layer) * scale if operand(producer, 2) else None)
    return None


FOLD_SCALE = Pass("fold-scale", fold_scale)
