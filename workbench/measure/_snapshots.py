"""Records of what takes no measuring, so that its figures too can be drawn again from a file."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from workbench.compress.prune._prunable import expose_weights, prunable_layers
from workbench.graph._model import Model
from workbench.measure._machine import describe_machine
from workbench.measure._record import Record
from workbench.runtime._bundle import ACTIVATIONS
from workbench.runtime._function import Function

CORNER = 64  # rows and columns
_CORNERS = 4


def plan_of(function: Function) -> Record:
    bundle = function.bundle
    settings = {"model": bundle.model, "target": function.report.target, "steps": len(bundle.steps)}
    settings |= {name: getattr(bundle, name) for name in ("activation_bytes", "arena_bytes", "peak_live_bytes")}
    rows = [
        {"name": each.name, "offset": each.offset, "bytes": each.size, "first": each.first, "last": each.last}
        for each in bundle.symbols
        if each.region == ACTIVATIONS
    ]
    return Record("plan", describe_machine(), settings | {"unsized": len(bundle.unsized)}, {"activations": rows})


def zeros_of(model: Model, layers: Iterable[str] | None = None) -> Record:
    """A few layers, from early to late, also have a corner of their mask, as lines of 0 and 1."""
    expose_weights(copy := model.to_ir())
    chosen, rows = prunable_layers(copy, layers), []
    shown = np.linspace(0, len(chosen) - 1, _CORNERS).round()
    for index, layer in enumerate(chosen):
        kept = layer.matrix() != 0
        corner = " ".join("".join(line) for line in np.where(kept[:CORNER, :CORNER], "1", "0"))
        row = {"name": layer.name, "rows": len(kept), "columns": kept.shape[1], "zeros": float(np.mean(~kept))}
        rows.append(row | {"corner": corner if index in shown else None})
    return Record("zeros", describe_machine(), {"model": model._label}, {"masks": rows})


def sticks_of(label: str, shape: Sequence[int], layout: str) -> Record:
    return Record("sticks", describe_machine(), {"model": label, "shape": list(shape), "layout": layout}, {})
