"""Accuracy against latency, for several models on the same pictures."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from workbench._dataset import Dataset, labels_of
from workbench._errors import WorkbenchError, check_count
from workbench._progress import progress
from workbench._timing import check_seconds, interleave, latency
from workbench.graph._model import Model, check_model
from workbench.measure._engines import PEER, open_engine
from workbench.measure._machine import describe_machine
from workbench.measure._quality import accuracy, checker
from workbench.measure._record import Record
from workbench.runtime._code import MOST_THREADS
from workbench.runtime._compile import compile
from workbench.runtime._examples import shapes_of
from workbench.runtime._function import Function


def compare_models(
    models: Mapping[str, Model | Iterable[Model]], data: Dataset, *, threads: int = 1, seconds: float = 3.0
) -> Record:
    """Score each model on `data`, and time them all on our kernels, interleaved with ONNX Runtime on the first.

    `models` has one model or several under each name, such as a method's at several sparsities.
    """
    from workbench.backends.cpu._target import host_target

    labels_of(data)
    threads, seconds = check_count("threads", threads, MOST_THREADS), check_seconds(seconds)
    named = models.items() if isinstance(models, Mapping) else ()
    entries = [(str(name), each) for name, own in named for each in (own if isinstance(own, Iterable) else [own])]
    if not entries:
        raise WorkbenchError("models is a dict by name, such as {'dense': model, 'pruned': [at_half, at_most]}.")
    for _, model in entries:
        check_model(model)
    feeds, rows, calls = next(iter(data)), [], dict[Any, Any]()
    for index, (series, model) in enumerate(progress("Compiling and scoring", entries)):
        function = compile(model, shapes_of(feeds), threads=threads)
        checked = checker(model, feeds)(function.run(feeds))
        rows.append({"series": series, **_sizes(function), **checked, **accuracy(function, data)})
        calls[index] = functools.partial(function.run, feeds)
    calls[PEER] = functools.partial(open_engine(PEER, entries[0][1], shapes_of(feeds), threads, None).run, feeds)
    rounds = interleave(calls, seconds)
    tables = {
        "models": [row | latency(rounds[index], rounds[PEER]) for index, row in enumerate(rows)],
        "engines": [{"engine": PEER, **latency(rounds[PEER], None)}],
    }
    settings = {"model": entries[0][1]._label, "shapes": shapes_of(feeds), "threads": threads, "isa": host_target().isa}
    return Record("tradeoff", describe_machine(), settings | {"seconds": seconds, "pictures": len(data)}, tables)


def _sizes(function: Function) -> dict[str, Any]:
    sizes = {x.name: math.prod(x.weight.shape) for stage in function._code.stages for x in stage.part.layers}
    layers = [(choice.zeros or 0, sizes[name]) for name, choice in function.report.layers.items()]
    zeros = sum(share * size for share, size in layers) / (sum(size for _, size in layers) or 1)
    return {"zeros": zeros, "bytes": function.bundle.constant_bytes, "fallback_nodes": len(function.fallback_nodes)}
