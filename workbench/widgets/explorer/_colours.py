"""A number for each box of a graph, to colour it by. These two take work, so they are made only when asked for."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from workbench._progress import progress
from workbench.constants._stream import flat_chunks
from workbench.graph._drawing import Item
from workbench.graph._layers import may_be_layer
from workbench.graph._nodes import constant, is_op, name_of, operand
from workbench.measure._diff import value_differences
from workbench.runtime._feeds import Feeds
from workbench.widgets.explorer._state import State

UNCOMPARABLE = "NaN"  # JSON has no such number


def zeros(items: list[Item]) -> list[float | None]:
    """The share of each layer's weight."""
    return [_zeros(item) if isinstance(item, ir.Node) else None for item in progress("Counting zeros", items)]


def errors(items: list[Item], state: State, feeds: Feeds) -> list[float | str | None]:
    """Of each node's results that the original has too, as `wb.diff` measures them."""
    raw = state.results[-1].report._raw if state.configuration.weights else None
    found = value_differences(state.original, state.model, feeds, raw=raw)

    def worst(item: Item) -> float | str | None:
        results = item.outputs if isinstance(item, ir.Node) else [item]
        own = [found[name].error for name in map(name_of, results) if name in found]
        return UNCOMPARABLE if None in own else max(filter(None, own), default=0.0) if own else None

    return list(map(worst, items))


def _zeros(node: ir.Node) -> float | None:
    value = operand(node, 1) if may_be_layer(node) else None
    if value and (source := value.producer()) and is_op(source, "DequantizeLinear"):
        zero = operand(source, 2)
        if zero and not ((points := constant(zero)) and points.readable and not points.evaluate().astype(int).any()):
            return None  # its stored zeros are not the weight's
        value = source.inputs[0]
    if not (weight := constant(value)) or not weight.readable or 0 in weight.shape:
        return None
    return sum(int(np.count_nonzero(chunk == 0)) for chunk in flat_chunks(weight)) / math.prod(weight.shape)
