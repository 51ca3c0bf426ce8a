"""How far a model's outputs are from a reference."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

Outputs = Mapping[str, Any]
_AT_ONCE = 2**20  # elements. A long text's logits would take gigabytes in float64
_CACHE = re.compile(r"present\.\d+\.(key|value)")


def answers(outputs: Outputs) -> Outputs:
    """Those that a model is judged by. A language model's cache is only there to be fed back."""
    return {name: each for name, each in outputs.items() if not _CACHE.fullmatch(name)} or outputs


def pairs(outputs: Outputs, reference: Outputs) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each array beside its reference. Sequences of unequal length give two arrays of unequal size."""
    for name, expected in reference.items():
        if isinstance(expected, list) and len(expected) == len(outputs[name]):  # a sequence
            yield from ((name, np.asarray(a), np.asarray(b)) for a, b in zip(outputs[name], expected, strict=True))
        elif isinstance(expected, list):
            yield name, np.empty(len(outputs[name])), np.empty(len(expected))
        else:
            yield name, np.asarray(outputs[name]), np.asarray(expected)


def drift_of(floats: Iterable[tuple[np.ndarray, np.ndarray]]) -> float | None:
    """The length of the difference over the length of the reference, where that is finite. None if it is nowhere.

    Infinity if an array changed its size, or gained NaN or infinity.
    """
    difference, length, count = 0.0, 0.0, 0
    for got, expected in floats:
        if got.shape != expected.shape:
            return math.inf
        for start in range(0, expected.size, _AT_ONCE):
            ours, theirs = (each.flat[start : start + _AT_ONCE] for each in (got, expected))
            wanted = theirs[finite := np.isfinite(theirs)].astype(np.float64)
            difference += np.square(ours[finite] - wanted).sum()
            length += np.square(wanted).sum()
            count += wanted.size
    if not count:
        return None
    return math.sqrt(difference / (length or 1)) if math.isfinite(difference) else math.inf
