"""How much the outputs mind each channel of a layer's result, beside its other channels.

A depthwise layer may scale one channel a hundred times as much as the next, and a Relu may hide a third. So squared
gains are passed back through the graph, channel by channel, as in Optimal Brain Damage (LeCun et al., 1989).
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from workbench.compress._frontier import Values, watching
from workbench.compress.prune._patterns import as_rows
from workbench.graph._layers import as_layer
from workbench.graph._nodes import argument, constant, dims_of, is_op, name_of, required

_PASSING = ("Add", "AveragePool", "GlobalAveragePool", "Identity", "MaxPool", "Pad", "Sub")
_UNSEEN = 0.05  # the least share of the pixels at which a channel is taken to get through its activation
_LEAST = 1e-3  # of the mean
_TRUST = 0.6  # as a power. The channels' errors are not as independent as this takes them to be


def importances(model: ir.Model, samples: Iterable[Values]) -> dict[str, np.ndarray]:
    """Of the convolutions' channels, by layer. That of an average one is 1."""
    activations = [node for node in model.graph if is_op(node, "Relu", "Clip") and _channels(node.outputs[0])]
    open_shares, gains, found = _open_shares(model, activations, samples), dict[ir.Value, np.ndarray](), {}
    for node in reversed(model.graph):
        layer = as_layer(node) if is_op(node, "Conv") else None
        if not (count := layer.channels if layer else _channels(node.outputs[0])):
            continue
        own = gains.get(node.outputs[0], np.ones(count))
        if layer:
            own = own if np.isfinite(own).all() and own.any() else np.ones(count)
            found[layer.name] = (np.maximum(own / own.mean(), _LEAST) ** (_TRUST / 2)).astype(np.float32)
            squares = np.square(as_rows(layer.weight.evaluate(), 0), dtype=np.float64).sum(2) * own[:, None]
            own = squares.reshape(node.attributes.get_int("group", 1), -1, layer.inputs).sum(1).ravel()
        elif node in open_shares:
            own = own * np.maximum(open_shares[node], _UNSEEN)
        elif not is_op(node, *_PASSING):
            own = _through_another(node, own)
        for value in node.inputs[:1] if layer else node.inputs:
            if value and not constant(value) and _channels(value) == len(own):
                gains[value] = gains.get(value, 0) + own
    return found


def _through_another(node: ir.Node, gains: np.ndarray) -> np.ndarray:
    """A smooth activation or a gate keeps the channels apart, and is taken to treat them alike."""
    return gains if is_op(node, "HardSwish", "LeakyRelu", "Mul", "Swish") else np.full_like(gains, gains.mean())


def _channels(value: ir.Value) -> int | None:
    dims = dims_of(value)
    return dims[1] if dims and len(dims) > 2 else None


def _open_shares(model: ir.Model, nodes: list[ir.Node], samples: Iterable[Values]) -> dict[ir.Node, np.ndarray]:
    """Of each channel's pixels, those where the activation is not flat."""
    run, seen = watching(model, [required(node, 0) for node in nodes]), {node: list[np.ndarray]() for node in nodes}
    for values in map(run, samples if nodes else ()):
        for node, shares in seen.items():
            low, high = argument(node, "min", 1, -math.inf), argument(node, "max", 2, math.inf)
            x = values[name_of(required(node, 0))]
            if x.size and (is_op(node, "Relu") or (low is not None and high is not None)):
                is_open = x > 0 if is_op(node, "Relu") else (x > low) & (x < high)
                shares.append(is_open.mean((0, *range(2, x.ndim))))
    return {node: np.mean(shares, 0) for node, shares in seen.items() if shares}
