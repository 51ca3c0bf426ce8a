"""Accuracy against latency, for several models on the same pictures."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from workbench._dataset import Dataset, labels_of
from workbench._errors import WorkbenchError, check_choices
from workbench._progress import progress
from workbench._timing import beside, interleave
from workbench.graph._model import Model, check_model
from workbench.measure._benchmark import Bench
from workbench.measure._engines import PEER, PEERS
from workbench.measure._quality import accuracy, checker
from workbench.measure._record import Record
from workbench.runtime._compile import compile
from workbench.runtime._examples import shapes_of
from workbench.runtime._feeds import Feeds
from workbench.runtime._function import Function


def compare_models(
    models: Mapping[str, Model | Iterable[Model]],
    data: Dataset,
    *,
    threads: int = 1,
    engines: Iterable[str] | None = None,
    calibration: Iterable[Feeds] | None = None,
    seconds: float = 3.0,
) -> Record:
    """Score each model on `data`, and time them all on our kernels, interleaved with ONNX Runtime on the first.

    models:      one or several under each name, such as a method's at several sparsities.
    engines:     more peers on the first model, of "openvino", "onnxruntime-int8" and "openvino-int8". The peers are
                 then scored too.
    calibration: feeds for the peers' quantisers. With them, the default is every peer that is installed.
    """
    labels_of(data)
    named = models.items() if isinstance(models, Mapping) else ()
    entries = [(str(name), each) for name, own in named for each in (own if isinstance(own, Iterable) else [own])]
    if not entries:
        raise WorkbenchError("models is a dict by name, such as {'dense': model, 'pruned': [at_half, at_most]}.")
    for _, model in entries:
        check_model(model)
    first, is_plain = entries[0][1], engines is None and calibration is None
    if engines is not None or is_plain:  # every speed-up is over ONNX Runtime
        engines = [PEER, *check_choices("engine", () if engines is None else engines, PEERS)]
    bench = Bench(first, None, threads, engines, data, seconds, None, calibration=calibration, choices=PEERS)
    feeds, rows, calls = bench.feeds, [], dict[Any, Any]()
    for index, (series, model) in enumerate(progress("Compiling and scoring", entries)):
        function = compile(model, shapes_of(feeds), threads=threads)
        checked = checker(model, feeds)(function.run(feeds))
        rows.append({"series": series, **_sizes(function), **checked, **accuracy(function, data)})
        calls[index] = functools.partial(function.run, feeds)
    opened, peers = bench.enter(first)
    if not is_plain:
        peers = [row | accuracy(opened[row["engine"]], data) for row in peers]
    calls |= {name: functools.partial(engine.run, feeds) for name, engine in opened.items()}
    times = interleave(calls, bench.settings["seconds"])
    tables = {
        "models": [row | beside(times[index], times[PEER]) for index, row in enumerate(rows)],
        "engines": [row | beside(times[row["engine"]], times[PEER]) for row in peers],
    }
    return bench.record("tradeoff", tables)


def _sizes(function: Function) -> dict[str, Any]:
    sizes = {x.name: math.prod(x.weight.shape) for stage in function._code.stages for x in stage.part.layers}
    layers = [(choice.zeros or 0, sizes[name]) for name, choice in function.report.layers.items()]
    zeros = sum(share * size for share, size in layers) / (sum(size for _, size in layers) or 1)
    return {"zeros": zeros, "bytes": function.bundle.constant_bytes, "fallback_nodes": len(function.fallback_nodes)}
