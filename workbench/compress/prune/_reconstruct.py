"""Pruning layer by layer, with the weights that stay refitted to give the dense network's results."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from workbench._progress import progress
from workbench.compress._frontier import Frontier, Pieces, Values
from workbench.compress._heap import trim_heap
from workbench.compress._samples import Samples
from workbench.compress.prune._patterns import Pattern
from workbench.compress.prune._prunable import listed_layers
from workbench.compress.prune._pruning import (
    Pruning,
    Share,
    Target,
    check_float32,
    magnitudes,
    put_bias,
)
from workbench.compress.prune._regression import gather, own_bias
from workbench.compress.prune._report import PruneReport
from workbench.compress.prune._sensitivity import Sensitivity, measure
from workbench.compress.prune._solver import solve
from workbench.graph._model import Model, Result
from workbench.graph._nodes import constant, count_uses, required
from workbench.graph._shapes import infer_shapes, inferred_shapes
from workbench.passes._report import PassSummary
from workbench.runtime._feeds import Feeds

# The layers after one make up for some of its error, as they are refitted. So much of the first one's is left.
_UNMENDED = 0.5
# Sensitivity comes from a small nudge, and understates what losing nearly everything would do. So a layer keeps this
# much of the mean density, and "speed" goes only part of the way to a price for each multiply-add, which would be 0.5.
_LEAST_DENSITY, _LEANING = 0.5, 0.1


class Reconstruction:
    """It measures the layers' sensitivity once, for any number of sparsities."""

    def __init__(
        self,
        model: Model,
        passes: Sequence[PassSummary],
        calibration: Iterable[Feeds],
        layers: Iterable[str] | None,
        scope: str,
        pattern: Pattern,
    ) -> None:
        """`passes` are those that the model has been through."""
        self._start = functools.partial(Pruning, model, passes, listed_layers(layers), scope, pattern)
        check_float32(dense := self._start())
        infer_shapes(dense.copy)
        self._samples, self._dense = Samples(dense.copy, calibration), Pieces(dense.copy)
        fitted = [target.layer for target in dense.targets if _can_fit(target, self._dense)]
        self._found = dict(zip((x.name for x in fitted), measure(self._dense, fitted, self._samples), strict=True))
        self._pattern = pattern

    def harms(self, shares: Sequence[float]) -> dict[str, np.ndarray]:
        """By layer, the square of the outputs' drift at each share, up to a factor that is the same for all."""
        depths, densities = np.linspace(1, 0, len(self._found)), 1 - np.array(shares)
        return {
            name: (found.drifts(self._pattern, shares) * _UNMENDED**depth) ** 2 / densities
            for (name, found), depth in zip(self._found.items(), depths, strict=True)
        }

    def prune(self, share: Share) -> Result[PruneReport]:
        pruning = self._start()
        with inferred_shapes(pruning.copy):
            pruned, shares = Pieces(pruning.copy), self._shares(pruning, share)
            positions = {target: pruned.places[target.layer.node] for target in shares}
            frontier = Frontier([self._dense, pruned], self._samples, list(positions.values()))
            for target, own in progress("Pruning", shares.items(), unit=" layers"):
                _fit(pruning, target, own, self._found[target.layer.name], frontier.advance(positions[target]))
                pruned.forget()
                trim_heap()
        given = self._samples.given
        return pruning.result("reconstruction", given, samples=len(given), offered=given.offered)

    def _shares(self, pruning: Pruning, share: Share) -> dict[Target, float]:
        """Of the layers to fit. The others are pruned here and now, by magnitude."""
        shares = dict(zip(pruning.targets, pruning.shares(share), strict=True))
        # Of the layers that stay dense, only the one after a pruned one mends enough to be worth refitting.
        idle = {x for x, before in zip(shares, [0, *shares.values()], strict=False) if not shares[x] and not before}
        for target in [each for each in shares if each.layer.name not in self._found or each in idle]:
            rows = target.rows()
            pruning.put(target, np.where(pruning.pattern.zeros(magnitudes(rows, True), shares.pop(target)), 0, rows))
        if pruning.scope not in ("global", "speed") or isinstance(share, Mapping) or not shares:
            return shares
        scores = []
        for found, depth in zip(self._found.values(), np.linspace(1, 0, len(shares)), strict=True):
            price = max(found.pixels, 1) ** _LEANING if pruning.scope == "speed" else 1
            scores.append(found.scores * np.float32(_UNMENDED**depth / price))
        most = 1 - (1 - share) * _LEAST_DENSITY
        return dict(zip(shares, pruning.pattern.global_shares(scores, share, most), strict=True))


def _can_fit(target: Target, network: Pieces) -> bool:
    """Not a weight that others read too, nor one in a subgraph, nor a product of two constants."""
    node = target.layer.node
    return count_uses(target.value) == 1 and node in network.places and not constant(required(node, 0))


def _fit(pruning: Pruning, target: Target, share: float, found: Sensitivity, pairs: list[tuple[Values, ...]]) -> None:
    layer, rows = target.layer, target.rows()
    groups, has_bias = layer.node.attributes.get_int("group", 1), own_bias(layer) is not None

    def zeros(scores: np.ndarray, ramp: float) -> np.ndarray:
        scores = np.where(rows == 0, 0, scores.reshape(rows.shape) * found.importance)  # zeros that it had stay
        return (pruning.pattern.zeros(scores, ramp * share) | (rows == 0)).reshape(groups, -1, rows[0].size)

    weight, bias, error = solve(gather(layer, rows, pairs), rows.reshape(groups, -1, rows[0].size), has_bias, zeros)
    pruning.put(target, weight.reshape(rows.shape), error=error, sensitivity=found.curve(pruning.pattern))
    if has_bias:
        put_bias(pruning.editor, layer.node, bias.astype(np.float32))
