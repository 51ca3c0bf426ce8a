"""How right a model's answers are."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from workbench._dataset import Dataset, check_scores, labels_of
from workbench._errors import WorkbenchError
from workbench._progress import progress
from workbench.graph._model import Model
from workbench.graph._nodes import is_op
from workbench.measure._engines import Engine, open_reference
from workbench.runtime._feeds import Feeds

Outputs = Mapping[str, Any]


def compare(outputs: Outputs, reference: Outputs, least: float = 0) -> dict[str, Any]:
    """The largest difference, relative to the largest reference value, and whether rounding explains it."""
    error, agrees = 0.0, True
    for got, expected in _pairs(outputs, reference):
        if got.shape != expected.shape:
            return {"error": None, "agrees": False}
        if expected.dtype.kind not in "fiub":
            agrees &= np.array_equal(got, expected)
            continue
        tolerance = max(1e-2 if expected.dtype == np.float16 else 1e-4, least)
        got, expected = got.astype(np.float64), expected.astype(np.float64)
        finite = np.isfinite(expected)
        if not np.isfinite(got[finite]).all() or not np.array_equal(got[~finite], expected[~finite], equal_nan=True):
            return {"error": None, "agrees": False}
        largest = np.abs(expected[finite]).max(initial=0) or 1
        difference = float(np.abs(got[finite] - expected[finite]).max(initial=0) / largest)
        error, agrees = max(error, difference), agrees and difference <= tolerance
    return {"error": error, "agrees": bool(agrees)}


def checker(model: Model, feeds: Feeds) -> Callable[[Outputs], dict[str, Any]]:
    """Compares outputs with those of ONNX Runtime without its optimisations.

    Where activations are quantised, the last bit of a sum can decide a whole step, and later roundings follow.
    So such a model is held to what a slight change of its inputs does to the reference itself.
    """
    session, least = open_reference(model, feeds), 0.0
    reference, rng = session.run(feeds), np.random.default_rng(0)
    if any(is_op(node, "QuantizeLinear", "DynamicQuantizeLinear") for node in model._ir.graph.all_nodes()):
        floats = {name: x for name, x in feeds.items() if isinstance(x, np.ndarray) and x.dtype.kind == "f"}
        nudged = {name: np.asarray(x * rng.normal(1, 1e-3, x.shape), x.dtype) for name, x in floats.items()}
        least = max(0.05, 3 * (compare(session.run({**feeds, **nudged}), reference)["error"] or 0))
    return lambda outputs: compare(outputs, reference, least)


def drift(outputs: Outputs, reference: Outputs) -> float | None:
    """The length of the difference, relative to the length of the reference. None where that is undefined."""
    pairs = [(got, expected) for got, expected in _pairs(outputs, reference) if expected.dtype.kind == "f"]
    if any(got.shape != expected.shape for got, expected in pairs):
        return None
    difference = sum(np.square(got.astype(np.float64) - expected).sum() for got, expected in pairs)
    length = sum(np.square(expected, dtype=np.float64).sum() for _, expected in pairs)
    return math.sqrt(difference / length) if length and np.isfinite(difference + length) else None


def accuracy(engine: Engine, data: Dataset) -> dict[str, float]:
    """Top-1 of the first output, with Wilson's 95% interval."""
    right = 0
    for feeds, label in zip(progress("Scoring", data), labels_of(data), strict=True):
        name, scores = next(iter(engine.run(feeds).items()))
        check_scores(name, np.size(scores), data)
        if np.squeeze(scores).ndim > 1:
            raise WorkbenchError(f"Accuracy needs one score for each class, and '{name}' is {np.shape(scores)}.")
        right += int(np.argmax(scores) == label)
    n, z = len(data), 1.96
    centre = (right + z * z / 2) / (n + z * z)
    half = z * math.sqrt(right * (n - right) / n + z * z / 4) / (n + z * z)
    return {"accuracy": right / n, "accuracy_low": max(centre - half, 0), "accuracy_high": min(centre + half, 1)}


def _pairs(outputs: Outputs, reference: Outputs) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for name, expected in reference.items():
        if isinstance(expected, list) and len(expected) == len(outputs[name]):  # a sequence
            yield from zip(map(np.asarray, outputs[name]), map(np.asarray, expected), strict=True)
        elif isinstance(expected, list):
            yield np.empty(len(outputs[name])), np.empty(len(expected))
        else:
            yield np.asarray(outputs[name]), np.asarray(expected)
