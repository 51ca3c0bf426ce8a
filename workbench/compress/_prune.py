"""Pruning by magnitude."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from workbench._display import Displayed, Table, counted
from workbench._errors import WorkbenchError, check_choice, is_share
from workbench._progress import progress
from workbench.compress._prunable import prunable_layers
from workbench.graph._layers import Layer
from workbench.graph._model import Model, Result, check_model
from workbench.graph._nodes import name_of, required
from workbench.passes._editor import Editor
from workbench.sparse._weight import SparseWeight


@dataclass(frozen=True)
class PrunedLayer:
    name: str
    kind: str
    weights: int
    zeros: int


@dataclass(frozen=True, repr=False)
class PruneReport(Displayed):
    sparsity: float  # the share of zeros over the pruned layers, as reached
    scope: str
    layers: tuple[PrunedLayer, ...]

    def _headline(self) -> str:
        return (
            f"{self.sparsity:.1%} zeros over {counted(len(self.layers), 'layer')}, by magnitude (scope: {self.scope})"
        )

    def _tables(self) -> list[Table]:
        rows = [(each.name, each.kind, f"{each.weights:,}", f"{each.zeros / each.weights:.1%}") for each in self.layers]
        return [Table("Layers", ["Layer", "Kind", "Weights", "Zeros"], rows, folded=True)]


def prune(
    model: Model,
    sparsity: float,
    *,
    scope: str = "layer",
    layers: Iterable[str] | None = None,
    rescale_rows: bool | None = None,
) -> Result[PruneReport]:
    """Set the smallest weights to zero, and leave the others as they are. Expect accuracy to fall steeply.

    sparsity:     the share of zeros over the pruned layers, from 0 to 1.
    scope:        "layer" gives each layer that share; "global" ranks the weights of all layers together.
    layers:       node names, or kinds: "pointwise", "depthwise", "convolution", "matmul", "all". By default all
                  convolutions and matrix products with constant weights, except depthwise ones, the first and the last.
    rescale_rows: measure each weight against the others of its output channel. A folded batch normalisation
                  scales whole channels, and without this the quiet ones are wiped out. By default it is on for
                  "layer", and off for "global", where it would erase the differences between layers.
    """
    check_model(model)
    sparsity = check_sparsity(sparsity)
    check_choice("scope", scope, ("layer", "global"))
    rescale_rows = scope == "layer" if rescale_rows is None else rescale_rows

    copy = model.to_ir()
    sharing: dict[ir.Value, list[Layer]] = {}  # a weight that several layers read is pruned once
    for layer in prunable_layers(copy, layers):
        sharing.setdefault(required(layer.node, 1), []).append(layer)
    distinct = [readers[0] for readers in sharing.values()]
    if scope == "global":
        counts = _global_counts(distinct, sparsity, rescale_rows)
    else:
        counts = [round(sparsity * math.prod(layer.weight.shape)) for layer in distinct]

    editor, pruned, zeros, total = Editor(copy), [], 0, 0
    work = progress("Pruning", list(zip(sharing.items(), counts, strict=True)), unit=" layers")
    for (old, readers), count in work:
        weight = readers[0].weight.evaluate().copy()
        weight[_smallest(_scores(readers[0], weight, rescale_rows), count)] = 0
        tensor = SparseWeight(weight)
        editor.swap_weight(old, [layer.node for layer in readers], tensor)
        pruned += [PrunedLayer(r.name, r.kind, weight.size, weight.size - tensor.matrix.nnz) for r in readers]
        for layer in readers:
            layer.record_zeros(pruned[-1].zeros / weight.size)
        zeros, total = zeros + pruned[-1].zeros, total + weight.size
    return Result(Model(copy, model._label), PruneReport(zeros / total, scope, tuple(pruned)))


def check_sparsity(sparsity: object) -> float:
    if not is_share(sparsity):
        raise WorkbenchError(f"sparsity is a share from 0 to 1, such as 0.8 for 80% zeros, not {sparsity!r}.")
    return float(sparsity)


def _scores(layer: Layer, weight: np.ndarray, rescale_rows: bool) -> np.ndarray:
    scores = np.abs(weight.astype(np.float64 if weight.itemsize == 8 else np.float32))
    if not np.isfinite(scores).all():
        name = name_of(required(layer.node, 1))
        raise WorkbenchError(f"The weight '{name}' of '{layer.name}' holds NaN or infinity, so it cannot be ranked.")
    if rescale_rows:
        along_row = tuple(axis for axis in range(scores.ndim) if axis != layer.output_axis)
        typical = np.sqrt(np.square(scores, dtype=np.float64).mean(along_row, keepdims=True))
        scores /= np.where(typical > 0, typical, 1)
    return scores


def _smallest(scores: np.ndarray, count: int) -> np.ndarray:
    """A mask of exactly `count` scores. Of equal ones, the earlier go first."""
    if count == 0:
        return np.zeros(scores.shape, bool)
    flat = scores.ravel()
    threshold = np.partition(flat, count - 1)[count - 1]
    mask = flat < threshold
    mask[np.flatnonzero(flat == threshold)[: count - np.count_nonzero(mask)]] = True
    return mask.reshape(scores.shape)


def _global_counts(layers: Sequence[Layer], sparsity: float, rescale_rows: bool) -> list[int]:
    scores = [_scores(layer, layer.weight.evaluate(), rescale_rows).ravel() for layer in layers]
    ends = np.cumsum([len(each) for each in scores])
    mask = _smallest(np.concatenate(scores), round(sparsity * int(ends[-1])))
    return [int(np.count_nonzero(part)) for part in np.split(mask, ends[:-1])]
