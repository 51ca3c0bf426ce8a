"""Predicting each pipeline's memory from shapes alone: the real passes run, on a pool that only counts."""

from __future__ import annotations

import functools
import heapq
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench._errors import WorkbenchError, check_choices
from workbench.constants._box import extents
from workbench.constants._pool import PIPELINES, Pool
from workbench.constants._recipe import SMALL_BYTES, Recipe
from workbench.constants._storage import Reader, Storage
from workbench.constants._stream import SLAB_BYTES
from workbench.constants._tensors import StoredTensor
from workbench.constants._tiler import TILE_BYTES
from workbench.constants._workers import THREADS
from workbench.graph._model import Model, check_model, weight_bytes
from workbench.graph._nodes import count_nodes
from workbench.graph._tensors import is_large, replace_tensors, tensors_of
from workbench.measure._machine import describe_machine
from workbench.measure._pipelines import compare_pipelines
from workbench.measure._record import Record
from workbench.passes._driver import run_passes
from workbench.passes._pipeline import choose_passes
from workbench.zoo import gpt2

Row = dict[str, Any]
# Fitted to measured runs: a node with its values and its share of the report, in each copy of the graph that has it.
_LOADED_NODE_BYTES, _ADDED_NODE_BYTES = 15_000, 9_000


def predict_memory(model: Model, pipelines: Iterable[str] = PIPELINES, *, stickify: bool = False) -> Record:
    """What `compare_pipelines` would find for memory, for a model of any size. No weight is read.

    The curve runs over the bytes computed and written, since time is not predicted.
    """
    check_model(model)
    if not (tools := check_choices("pipeline", pipelines, PIPELINES)):
        raise WorkbenchError("There is nothing to predict: pipelines is empty.")
    tables: dict[str, list[Row]] = {"runs": [], "samples": [], "marks": []}
    for tool in tools:
        samples, marks = _simulate(model, tool, bool(stickify))
        tables["runs"].append({"tool": tool, "peak_bytes": max(sample["bytes"] for sample in samples)})
        tables["samples"] += [{"tool": tool, **sample} for sample in samples]
        tables["marks"] += [{"tool": tool, **mark} for mark in marks]
    settings = {"model": model._label, "model_bytes": weight_bytes(model._ir), "stickify": bool(stickify)}
    return Record("prediction", describe_machine(), settings | {"base_bytes": _base_bytes()}, tables)


def _simulate(model: Model, pipeline: str, stickify: bool) -> tuple[list[Row], list[Row]]:
    copy = model.to_ir()
    replace_tensors(copy, lambda tensor: _pretended(tensor, resident=0) if is_large(tensor) else tensor)
    pool = _CountingPool(pipeline, copy.graph)
    pool.mark("load")
    run_passes(copy, choose_passes(None, None, stickify), pool, watch=lambda step, _: pool.mark(step))
    for tensor in filter(is_large, tensors_of(copy)):
        pool.write(tensor.nbytes)
    pool.mark("save")
    return pool.samples, pool.marks


class _CountingPool(Pool):
    """Memory is the process and its graph, the pool's buffers, and the largest tile and slab of each thread."""

    def __init__(self, pipeline: str, graph: ir.Graph) -> None:
        super().__init__(pipeline)
        self.samples: list[Row] = []
        self.marks: list[Row] = []
        self._graph, self._work = graph, 0
        self._loaded_nodes, self._added_nodes = count_nodes(graph), 0
        self._tiles: list[int] = []
        self._slabs: list[int] = []

    def mark(self, step: str) -> None:
        self._added_nodes = max(self._added_nodes, count_nodes(self._graph) - self._loaded_nodes)
        self._sample()
        self.marks.append({"step": step, "work_bytes": self._work, "pool_bytes": self.usage.live_bytes})

    def write(self, nbytes: int) -> None:
        self._slabs = heapq.nlargest(THREADS, self._slabs + _pieces(nbytes, SLAB_BYTES))
        self._compute(nbytes)
        self._sample()

    def _dense(self, recipe: Recipe) -> ir.TensorProtocol:
        if recipe.nbytes <= SMALL_BYTES:  # later passes may read it as a shape
            return super()._dense(recipe)
        self._compute(recipe.nbytes)
        self._sample(extra=recipe.nbytes)
        return _pretended(recipe, resident=recipe.nbytes)

    def _compute(self, nbytes: int) -> None:
        self._work += nbytes
        self._tiles = heapq.nlargest(THREADS, self._tiles + _pieces(2 * nbytes, TILE_BYTES))  # an operand and a result

    def _sample(self, extra: int = 0) -> None:
        graph = _LOADED_NODE_BYTES * self._loaded_nodes + _ADDED_NODE_BYTES * self._added_nodes
        process = _base_bytes() + graph + sum(self._tiles) + sum(self._slabs)
        self.samples.append({"work_bytes": self._work, "bytes": process + self.usage.live_bytes + extra})


def _pieces(nbytes: int, most: int) -> list[int]:
    """What halving gives, as far as the threads hold it at once."""
    count = 2 ** max(math.ceil(math.log2(nbytes / most)), 0)
    return [nbytes // count] * min(count, THREADS)


class _Pretended(Storage):
    place = "simulated"

    def __init__(self, dtype: ir.DataType, resident: int) -> None:
        self._dtype, self.resident = dtype, resident

    def reader(self) -> Reader:
        return lambda box: np.ones(extents(box), self._dtype.numpy())


def _pretended(like: ir.TensorProtocol | Recipe, resident: int) -> ir.TensorProtocol:
    shape = like.shape if isinstance(like, Recipe) else like.shape.numpy()
    return StoredTensor(_Pretended(like.dtype, resident), like.dtype, tuple(shape))


@functools.cache
def _base_bytes() -> int:
    """The peak of a fresh process on a model with next to nothing in it. It depends on the installation."""
    (run,) = compare_pipelines(gpt2(layers=1, width=2, vocabulary=2), ["lazy"]).tables["runs"]
    if run["reason"]:
        raise WorkbenchError(f"Cannot measure the memory of an idle process: {run['reason']}.")
    return run["peak_bytes"]
