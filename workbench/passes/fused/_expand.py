"""The pass."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from workbench.graph._nodes import is_op
from workbench.passes._driver import Declined, Outcome, Pass, Rewritten
from workbench.passes._editor import Editor
from workbench.passes.fused import _activations, _attention, _blocks, _grouped  # noqa: F401  (they fill the table)
from workbench.passes.fused._normalisations import LAYER_NORM_OPSET
from workbench.passes.fused._table import EXPANSIONS, MICROSOFT, Expansion
from workbench.passes.fused._writer import NotCoveredError, Writer, float_type


@dataclass(frozen=True)
class ExpandFused:
    """Expand fused operators into standard ones.

    It covers [the fused operators of transformers](#fused-operators). Block-quantised weights stay packed. With
    `padded_cache`, a GroupQueryAttention also accepts a growing KV cache whose rows are padded.

    Declines inputs, attributes and outputs that it does not cover. A rank or hidden size that is unknown. Opsets
    before 11, or before 21 for block-quantised weights.
    """

    padded_cache: bool = False
    only: Collection[tuple[str, str]] | None = None  # domains and operators

    def __call__(self, node: ir.Node, editor: Editor) -> Outcome:
        expansion = _expansion_of(node, editor.model)
        if expansion is None or not node.outputs:
            if editor.seen:  # inference stopped at a fused node, and can now go on
                editor.shapes.refine(node)
            return None
        writer = Writer(node, editor, self.padded_cache)
        if node.domain and (dtype := float_type(node)):  # even if it stays, those after it can then be expanded
            node.outputs[0].type = node.outputs[0].type or ir.TensorType(dtype)
        if self.only is not None and (node.domain, node.op_type) not in self.only:
            return None
        try:
            writer.finish(expansion(writer))
        except NotCoveredError as error:
            writer.take_back()
            return Declined(str(error))
        return Rewritten("written out in standard operators")


def _expansion_of(node: ir.Node, model: ir.Model) -> Expansion | None:
    is_standard = is_op(node, "LayerNormalization") and model.opset_imports.get("", 0) >= LAYER_NORM_OPSET
    return (
        None if is_standard or node.op_identifier() in model.functions else EXPANSIONS.get((node.domain, node.op_type))
    )


def opset_to_expand(model: ir.Model) -> int:
    """The least in which all of ONNX Runtime's own operators in the model can be written out."""
    own = (_expansion_of(node, model) for node in model.graph.all_nodes() if node.domain)
    return max((expansion.opset for expansion in own if expansion), default=0)


def _expanding(padded_cache: bool = False) -> Pass:
    options = {"padded_cache": padded_cache}
    return Pass("expand-fused-operators", ExpandFused(padded_cache), options=options, configure=_expanding)


EXPAND_FUSED = _expanding()
# Those that hide a float weight's product, and the embedding that gives an Attention its mask.
_HIDING_LAYERS = frozenset((MICROSOFT, name) for name in ("Attention", "EmbedLayerNormalization", "FusedMatMul"))
EXPAND_LAYERS = Pass(EXPAND_FUSED.name, ExpandFused(only=_HIDING_LAYERS))
