"""Which layers are pruned."""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import replace
from typing import get_args

import onnx_ir as ir

from workbench._errors import WorkbenchError, check_choices
from workbench.compress.prune._quantised import symmetric_layer
from workbench.graph._layers import Kind, Layer, as_layer, may_be_layer, why_not_constant
from workbench.graph._names import name_everything
from workbench.graph._nodes import constant, is_op, required
from workbench.passes._driver import run_passes
from workbench.passes._report import PassSummary
from workbench.passes.rules._fold_constants import FOLD_WEIGHTS, fold_weights
from workbench.passes.rules._weight_to_the_right import WEIGHT_TO_THE_RIGHT


def prunable_layers(model: ir.Model, wanted: Iterable[str] | None) -> list[Layer]:
    """The layers to prune, once `expose_weights` has run."""
    layers = [layer for node in model.graph.all_nodes() if (layer := as_layer(node) or symmetric_layer(node))]
    if not layers:
        candidate = next((node for node in model.graph.all_nodes() if may_be_layer(node)), None)
        detail = f" At '{candidate.name}', {why_not_constant(candidate, 1)}." if candidate else ""
        raise WorkbenchError(
            f"Nothing to prune: no Conv, Gemm or MatMul has a constant weight, in floats or as int8 Q/DQ.{detail}"
        )

    if wanted is None:
        chosen = [layer for layer in layers[1:-1] if layer.kind != "depthwise"]
    else:
        known = dict.fromkeys(["all", *get_args(Kind), *(layer.name for layer in layers)])
        names = check_choices("layer", wanted, known)
        chosen = [layer for layer in layers if {"all", layer.kind, layer.name}.intersection(names)]
    if not chosen:
        reason = "the first, the last and depthwise layers are spared" if wanted is None else f"no layer is in {wanted}"
        raise WorkbenchError(f"Nothing to prune: {reason}. Choose others with layers=, such as layers='all'.")
    return chosen


def listed_layers(wanted: Iterable[str] | None) -> Iterable[str] | None:
    """To be read more than once."""
    return list(wanted) if isinstance(wanted, Iterable) and not isinstance(wanted, str) else wanted


def expose_weights(model: ir.Model) -> PassSummary:
    """So that each layer has a name, and a constant for its second operand. Reports show it as a required pass."""
    start, rewrites = time.perf_counter(), 0
    name_everything(model)
    if any(is_op(node, "Gemm") and constant(node.inputs[0]) for node in model.graph.all_nodes()):
        rewrites += len(run_passes(model, [WEIGHT_TO_THE_RIGHT]).rewrites)
    if feeding := _computing_weights(model):
        folding = replace(FOLD_WEIGHTS, rule=lambda n, e: fold_weights(n, e) if n in feeding else None)
        rewrites += len(run_passes(model, [folding]).rewrites)
    return PassSummary("expose-weights", rewrites, 0, time.perf_counter() - start, required=True)


def _computing_weights(model: ir.Model) -> set[ir.Node]:
    """The nodes that compute a layer's weight from constants."""
    nodes = list(model.graph.all_nodes())
    fixed: set[ir.Value | None] = {None}
    for node in nodes:
        if all(value in fixed or constant(value) for value in node.inputs):
            fixed.update(node.outputs)
    needed = {w for node in nodes if may_be_layer(node) and (w := required(node, 1)) in fixed}
    feeding = set()
    for node in reversed(nodes):
        if needed.intersection(node.outputs):
            feeding.add(node)
            needed.update(value for value in node.inputs if value is not None)
    return feeding
