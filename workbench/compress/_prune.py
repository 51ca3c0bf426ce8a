"""`prune`, and pruning by magnitude."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from workbench._progress import progress
from workbench.compress._patterns import UNSTRUCTURED, Pattern
from workbench.compress._pruning import Pruning
from workbench.compress._report import PruneReport
from workbench.graph._model import Model, Result, check_model


def prune(
    model: Model,
    sparsity: float | None = None,
    *,
    pattern: str = UNSTRUCTURED,
    scope: str = "layer",
    layers: Iterable[str] | None = None,
    rescale_rows: bool | None = None,
) -> Result[PruneReport]:
    """Set the smallest weights to zero, and leave the others as they are. Expect accuracy to fall steeply.

    sparsity:     the share of zeros over the pruned layers, from 0 to 1.
    pattern:      "unstructured"; "2x1" or "4x1" for blocks of output channels; or N:M, such as "2:4", which keeps N of
                  each M input channels and needs no `sparsity`.
    scope:        "layer" gives each layer that share; "global" ranks the weights of all layers together.
    layers:       node names, or kinds: "pointwise", "depthwise", "convolution", "matmul", "all". By default all
                  convolutions and matrix products with constant weights, except depthwise ones, the first and the last.
    rescale_rows: measure each weight against the others of its output channel. A folded batch normalisation
                  scales whole channels, and without this the quiet ones are wiped out. By default it is on for
                  "layer", and off for "global", where it would erase the differences between layers.
    """
    check_model(model)
    shape = Pattern.named(pattern)
    share = shape.share(sparsity)
    return _by_magnitude(Pruning(model, layers, scope, shape), share, rescale_rows)


def _by_magnitude(pruning: Pruning, share: float, rescale_rows: bool | None) -> Result[PruneReport]:
    rescale = pruning.scope != "global" if rescale_rows is None else rescale_rows
    shares = pruning.shares(share)
    if pruning.scope == "global":
        shares = pruning.pattern.global_shares([_scores(each.rows(), rescale) for each in pruning.targets], share)
    for target, own in progress("Pruning", list(zip(pruning.targets, shares, strict=True)), unit=" layers"):
        rows = target.rows()
        rows[pruning.pattern.zeros(_scores(rows, rescale), own)] = 0
        pruning.put(target, rows)
    return pruning.result("magnitude")


def _scores(rows: np.ndarray, rescale: bool) -> np.ndarray:
    scores = np.abs(rows.astype(np.float64 if rows.itemsize == 8 else np.float32))
    if rescale:
        typical = np.sqrt(np.square(scores, dtype=np.float64).mean((1, 2), keepdims=True))
        scores /= np.where(typical > 0, typical, 1)
    return scores
