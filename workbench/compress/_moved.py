"""How far a whole model's outputs moved: what a report leads with."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from workbench._display import counted, in_bytes
from workbench._drift import answers, drift_of, pairs
from workbench._errors import WorkbenchError
from workbench._onnxruntime import Session
from workbench._progress import progress
from workbench.compress._heap import trim_heap
from workbench.compress._samples import THREADS, finite
from workbench.graph._model import Model, weight_bytes
from workbench.graph._session import open_session
from workbench.runtime._examples import example_feeds
from workbench.runtime._feeds import Feeds

MOST_SAMPLES = 16
_MOST_BYTES = 2**30  # of weights. ONNX Runtime takes a few times that


class Moved(TypedDict):
    drift: float | None
    drift_note: str  # what it was measured on, or else why it was not


def moved(before: Model, after: Model, samples: Sequence[Feeds] = ()) -> Moved:
    """The worst drift of any output on any of a few samples, or on made-up inputs."""
    if weight_bytes(before._ir) > _MOST_BYTES:
        return Moved(drift=None, drift_note=f"the model is over {in_bytes(_MOST_BYTES)}; wb.diff compares it")
    trim_heap()
    try:
        chosen = _telling(samples) or [example_feeds(before)]
        first, second = (
            open_session(each, threads=THREADS, optimized=False, spin=False, arena=False, lean=True)
            for each in (before, after)
        )
        drifts = [drift for feeds in progress("Comparing outputs", chosen) for drift in _drifts(first, second, feeds)]
    except WorkbenchError as error:  # no reason to lose the result
        return Moved(drift=None, drift_note=str(error).rstrip("."))
    on = f"{len(chosen)} of the samples" if len(chosen) < len(samples) else counted(len(chosen), "sample")
    on = on if samples else "made-up inputs"
    if not drifts or not math.isfinite(max(drifts)):
        why = "an output changed its size, or gained NaN or infinity" if drifts else "they hold no finite number"
        return Moved(drift=None, drift_note=f"on {on}, {why}")
    return Moved(drift=max(drifts), drift_note=on)


def _drifts(first: Session, second: Session, feeds: Feeds) -> list[float]:
    expected = answers(first.run(feeds))
    trim_heap()  # or what each length of text has freed adds up
    changes = [_change(got, wanted) for _, got, wanted in pairs(second.run(feeds), expected)]
    trim_heap()
    return [each for each in changes if each is not None]


def in_words(drift: float | None, note: str) -> str:
    if drift is None:
        return f"The outputs could not be compared: {note}."
    return f"The outputs moved by up to {drift:.1%} on {note}."


def _telling(samples: Sequence[Feeds]) -> list[Feeds]:
    """The loudest, the quietest, and the first few, which are from all over the data."""

    def peak(index: int) -> float:
        floats = (finite(x) for x in samples[index].values() if x.dtype.kind == "f")
        return max((np.abs(x).max(initial=0) for x in floats), default=0)

    ranked = sorted(range(len(samples)), key=peak)
    order = list(dict.fromkeys([*ranked[-1:], *ranked[:1], *range(len(samples))]))
    return [samples[index] for index in order[:MOST_SAMPLES]]


def _change(got: np.ndarray, expected: np.ndarray) -> float | None:
    """Of floats, their drift. Of others, the share that changed."""
    if expected.dtype.kind == "f" or got.shape != expected.shape:
        return drift_of([(got, expected)])
    return float(np.sum(got != expected) / max(expected.size, 1))
