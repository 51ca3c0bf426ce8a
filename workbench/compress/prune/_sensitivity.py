"""How much the model's outputs mind each weight."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from workbench._errors import WorkbenchError
from workbench._progress import progress
from workbench.compress._frontier import Pieces, Values
from workbench.compress._samples import Samples, finite
from workbench.compress.prune._importance import importances
from workbench.compress.prune._patterns import Pattern, as_rows, from_rows
from workbench.compress.prune._regression import expected_spread, own_bias, patches
from workbench.graph._layers import Layer
from workbench.graph._nodes import is_op, name_of, required

_SAMPLES, _ROWS, _KEPT_BYTES = 24, 512, 2**25
_PROBED, _NUDGE = 0.5, 0.2  # the weakest so many of a layer's weights shrink by so much, which keeps the effect linear
_SHARES = (0.3, 0.5, 0.6, 0.7, 0.8, 0.9)


@dataclass(frozen=True)
class Sensitivity:
    scores: np.ndarray  # for each weight, how far the outputs would drift without it. Their squares add up
    pixels: float  # multiply-adds for each weight
    importance: np.ndarray  # of each output channel beside the others, as [channel, 1, 1]. It is in the scores

    def drifts(self, pattern: Pattern, shares: Sequence[float]) -> np.ndarray:
        """At these shares of zeros, before any refitting."""
        units = np.sort(pattern.units(self.scores), None).astype(np.float64)
        drifts = np.sqrt(np.cumsum(np.append(0, units**2)) * pattern.block * pattern.run)
        return drifts[[round(share * len(units)) for share in shares]]

    def curve(self, pattern: Pattern) -> tuple[tuple[float, float], ...]:
        points = zip(_SHARES, self.drifts(pattern, _SHARES).tolist(), strict=True)
        return tuple((share, drift) for share, drift in points if np.isfinite(drift))


def measure(network: Pieces, layers: Sequence[Layer], samples: Samples) -> list[Sensitivity]:
    """Each layer in turn has its weakest weights nudged, and the rest of the dense network runs on the result."""
    count = max(1, _KEPT_BYTES // max(1, sum(array.nbytes for array in samples[0].values())))
    states, at = [samples[index] for index in range(min(_SAMPLES, count, len(samples)))], 0
    outputs, found = [network.run(feeds, 0, len(network.nodes)) for feeds in states], []
    minded = importances(network.model, states)
    for layer in progress("Measuring sensitivity", layers, unit=" layers"):
        states, at = (
            [network.run(values, at, network.places[layer.node]) for values in states],
            network.places[layer.node],
        )
        importance = minded.get(layer.name, np.ones(layer.channels, np.float32))[:, None, None]
        found.append(_probe(network, layer, importance, states, outputs))
    return found


@np.errstate(all="ignore")  # it checks for NaN and infinity itself
def _probe(
    network: Pieces, layer: Layer, importance: np.ndarray, states: list[Values], outputs: list[Values]
) -> Sensitivity:
    source, result, rng = name_of(required(layer.node, 0)), name_of(layer.node.outputs[0]), np.random.default_rng(0)
    x = np.concatenate([patches(layer, finite(values[source]), rng, _ROWS)[0] for values in states])
    weight, at = as_rows(layer.weight.evaluate(), layer.output_axis), network.places[layer.node]
    if not len(x):
        raise WorkbenchError(f"On the first calibration samples, '{source}' is empty.")
    mean = x.mean(0) * (own_bias(layer) is not None and len(x) > 1)  # a refitted bias makes up for that part
    groups = layer.node.attributes.get_int("group", 1)
    mean, spread = (
        np.repeat(each.reshape(groups, *weight.shape[1:]), layer.channels // groups, 0)
        for each in (mean, expected_spread(x - mean))
    )
    spread = spread * importance
    local = np.abs(weight) * spread
    change = np.where(local <= np.quantile(local[local > 0], _PROBED) if local.any() else False, _NUDGE * weight, 0)
    nudged = network.with_weight(layer.node, from_rows(weight - change, layer.weight.shape, layer.output_axis))
    shift = (change * mean).sum((1, 2)).reshape(-1, *[1] * (len(layer.weight.shape) - 2) * is_op(layer.node, "Conv"))

    moved = total = pixels = 0.0
    for values, expected in zip(states, outputs, strict=True):
        y = nudged(values) + shift
        pixels += y.size / layer.channels / len(states)
        for name, got in network.run({**values, result: y}, at + 1, len(network.nodes)).items():
            if np.asarray(got).dtype.kind == "f" and np.shape(got) == np.shape(expected[name]):
                moved += np.square(finite(got - expected[name]), dtype=np.float64).sum()
                total += np.square(finite(expected[name]), dtype=np.float64).sum()
    if not np.isfinite(moved + total + local.sum()):
        raise WorkbenchError(f"On the calibration samples, '{source}' or an output holds NaN or infinity.")
    # With no float output to go by, the layer's own relative error stands in.
    gain = (
        np.sqrt(moved / total) / (np.linalg.norm(change * spread) or 1) if total else 1 / (np.linalg.norm(local) or 1)
    )
    return Sensitivity(local * np.float32(gain), pixels, importance)
