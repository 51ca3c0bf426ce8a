"""How right a model's answers are."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from workbench._dataset import Dataset, check_scores, labels_of
from workbench._drift import Outputs, answers, drift_of, pairs
from workbench._errors import WorkbenchError
from workbench._progress import progress
from workbench.graph._model import Model
from workbench.graph._nodes import is_op
from workbench.measure._engines import Engine, open_reference
from workbench.runtime._feeds import Feeds

_LEAST_MASKING = 9000  # BERT masks with -10,000, and most others with far more


def compare(outputs: Outputs, reference: Outputs, least: Mapping[str, float] | None = None) -> dict[str, Any]:
    """The largest difference, relative to the largest reference value, and whether rounding explains it.

    Nothing explains a difference in integers. `least` has wider tolerances, by output.
    """
    error, agrees = 0.0, True
    for name, got, expected in pairs(outputs, reference):
        if got.shape != expected.shape:
            return {"error": None, "agrees": False}
        if expected.dtype.kind not in "fiub":
            agrees &= np.array_equal(got, expected)
            continue
        if (difference := _difference(got, expected)) is None:
            return {"error": None, "agrees": False}
        tolerance = 0 if expected.dtype.kind != "f" else 1e-2 if expected.dtype == np.float16 else 1e-4
        error, agrees = max(error, difference), agrees and difference <= max(tolerance, (least or {}).get(name, 0))
    return {"error": error, "agrees": bool(agrees)}


def mismatch(outputs: Outputs, reference: Outputs) -> str | None:
    """Why `compare` has no error to give, if it has none."""
    for name, got, expected in pairs(outputs, reference):
        if got.shape != expected.shape:
            return f"'{name}' has the shape {list(got.shape)}, and had {list(expected.shape)}"
        if expected.dtype.kind in "fiub" and _difference(got, expected) is None:
            return f"'{name}' is NaN or infinite in other places than it was"
    return None


def _difference(got: np.ndarray, expected: np.ndarray) -> float | None:
    is_unequal = expected.dtype.kind != "f" and not np.array_equal(got, expected)  # float64 may not tell
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    if not np.isfinite(got[finite]).all() or not np.array_equal(got[~finite], expected[~finite], equal_nan=True):
        return None
    gaps, scales = np.abs(got[finite] - expected[finite]), _scales(expected[finite])
    return float(max((gaps / scales).max(initial=0), is_unequal / np.max(scales)))


def _scales(expected: np.ndarray) -> np.ndarray | float:
    """The largest value. But one that stands for minus infinity, as in masked scores, would hide all the others."""
    largest = float(np.abs(expected).max(initial=0))
    if largest < _LEAST_MASKING:
        return largest or 1
    others = np.abs(expected[~(masked := expected <= -0.99 * largest)]).max(initial=0)
    return np.where(masked, largest, others) if 0 < others < largest / 100 else largest


def checker(model: Model, feeds: Feeds) -> Callable[[Outputs], dict[str, Any]]:
    """Compares outputs with those of ONNX Runtime without its optimisations."""
    reference = (session := open_reference(model, feeds)).run(feeds)
    least = leeway(model, feeds, reference, session)
    return lambda outputs: compare(outputs, reference, least)


def leeway(model: Model, feeds: Feeds, reference: Outputs, session: Engine | None = None) -> dict[str, float]:
    """Where activations are quantised, the last bit of a sum can decide a whole step, and later roundings follow.

    So such a model is held to what a slight change of its inputs does to the reference itself. Integers that are
    wider than a quantised value stay exact, unless that moves them too.
    """
    if not any(is_op(node, "QuantizeLinear", "DynamicQuantizeLinear") for node in model._ir.graph.all_nodes()):
        return {}
    floats = {name: x for name, x in feeds.items() if isinstance(x, np.ndarray) and x.dtype.kind == "f"}
    rng = np.random.default_rng(0)
    nudged = {name: np.asarray(x * rng.normal(1, 1e-3, x.shape), x.dtype) for name, x in floats.items()}
    moved = (session or open_reference(model, feeds)).run({**feeds, **nudged})
    least = max(0.05, 3 * (compare(moved, reference)["error"] or 0))
    both = pairs(moved, reference)
    return {name: least for name, a, b in both if b.dtype.kind == "f" or b.itemsize == 1 or not np.array_equal(a, b)}


def drift(outputs: Outputs, reference: Outputs) -> float | None:
    """Of all the floats together, but for a cache. None where that is no finite number."""
    both = pairs(outputs, answers(reference))
    found = drift_of((got, expected) for _, got, expected in both if expected.dtype.kind == "f")
    return None if found == math.inf else found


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
