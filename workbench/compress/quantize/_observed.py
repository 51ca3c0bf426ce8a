"""What the samples show of one activation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from workbench._arithmetic import ceil_div
from workbench._errors import WorkbenchError
from workbench.compress._samples import finite

_MOST_ROWS, _MOST_BYTES, _TRIAL_ROWS = 2**14, 2**28, 2048
_IMAGE_NUMBERS = 2**19  # that are kept of each
_FEWEST_NONZEROS, _FEWEST_PIXELS = 128, 32


class Range(NamedTuple):
    """Of each channel."""

    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True)
class Observed:
    """A random sample of an activation's rows, and its range over all of them. The samples' order plays no part.

    A range that fits the samples closely will clip other inputs, and only other inputs can show that. So choices are
    tried with the range of half the samples, on rows of the other half. An average would hide the one sample that a
    choice ruins, so they are also tried on each of the hardest.
    """

    rows: np.ndarray
    range: Range
    trial_rows: np.ndarray
    trial_range: Range
    hardest: dict[int, np.ndarray]  # all the rows of a few samples, by their places. The loudest is first
    is_telling: bool  # whether it was heard often enough to say what other inputs will be like
    images: int = 0  # that it was seen in, if it is of images

    @classmethod
    def of(cls, name: str, arrays: Sequence[np.ndarray], as_rows: Callable[[np.ndarray], np.ndarray]) -> Observed:
        sizes = {at: _sizes(finite(x)) for at, x in enumerate(arrays) if np.isfinite(x).any()}
        if not sizes:
            raise _unheard(name)
        order = sorted(sizes, key=sizes.__getitem__, reverse=True)
        rng, rows, ends = np.random.default_rng(0), [], []
        for matrix in (as_rows(finite(arrays[at])) for at in order):
            count = ceil_div(min(_MOST_ROWS, _MOST_BYTES // matrix[0].nbytes or 1), len(order))
            rows.append(matrix[rng.permutation(len(matrix))[:count]])
            ends.append((matrix.min(0), matrix.max(0)))
        whole, half = (Range(np.min(own, (0, 1)), np.max(own, (0, 1))) for own in (ends, ends[1::2] or ends))
        kept, others = np.concatenate(rows), np.concatenate(rows[::2])

        # Clipping harms the loudest, a fixed scale the quietest, and any scale one with a tall peak.
        heard = [at for at in order if sizes[at].mean] or order
        quietest = min(heard, key=lambda at: sizes[at].mean)
        peakiest = max(heard, key=lambda at: sizes[at].peak / (sizes[at].mean or 1))
        hardest = {at: as_rows(finite(arrays[at])) for at in dict.fromkeys([order[0], quietest, peakiest])}
        trial = others[rng.permutation(len(others))[:_TRIAL_ROWS]]
        return cls(kept, whole, trial, half, hardest, bool(np.count_nonzero(kept) >= _FEWEST_NONZEROS))

    @property
    def is_silent(self) -> bool:
        return not np.any(self.range)


class _Sizes(NamedTuple):
    peak: float
    mean: float


def _sizes(x: np.ndarray) -> _Sizes:
    return _Sizes(float((size := np.abs(x)).max()), float(size.mean()))


class Observer:
    """Observes an image a sample at a time, since a network's would not all fit in memory. Its channels are axis 1."""

    def __init__(self, name: str, samples: int, window: tuple[float, float]) -> None:
        """Numbers beyond the `window` count as its ends."""
        self._name, self._samples, self._window, self._rng = name, samples, window, np.random.default_rng(0)
        self._rows, self._ends = list[np.ndarray](), list[tuple[np.ndarray, np.ndarray]]()
        self._loudest: tuple[float, np.ndarray] | None = None

    def add(self, x: np.ndarray) -> None:
        if not x.size:
            return
        planes = x.reshape(*x.shape[:2], -1)
        ends = planes.min((0, 2)), planes.max((0, 2))
        if not np.isfinite(ends).all():
            return self.add(finite(x)) if np.isfinite(x).any() else None
        count = ceil_div(min(max(_IMAGE_NUMBERS // x.shape[1], _TRIAL_ROWS), _MOST_ROWS), self._samples)
        pixels = len(x) * planes.shape[2]
        image, pixel = np.divmod(self._rng.choice(pixels, min(count, pixels), replace=False), planes.shape[2])
        self._rows.append(planes[image, :, pixel].clip(*self._window))
        self._ends.append((ends[0].clip(*self._window), ends[1].clip(*self._window)))
        if self._loudest is None or np.abs(ends).max() > self._loudest[0]:
            self._loudest = np.abs(ends).max(), x.copy()

    def observed(self) -> Observed:
        """Its hardest sample is the loudest, whole."""
        if self._loudest is None:
            raise _unheard(self._name)
        whole, half = (
            Range(np.min(own, (0, 1)), np.max(own, (0, 1))) for own in (self._ends, self._ends[1::2] or self._ends)
        )
        others = np.concatenate(self._rows[::2])
        rows = np.concatenate([others, *self._rows[1::2]])
        is_telling = len(rows) >= _FEWEST_PIXELS and bool(
            np.count_nonzero(rows) >= min(_FEWEST_NONZEROS, rows.size / 8)
        )
        return Observed(rows, whole, rows[: len(others)], half, {0: self._loudest[1]}, is_telling, len(self._ends))


def _unheard(name: str) -> WorkbenchError:
    return WorkbenchError(f"On the calibration samples, '{name}' is empty, or holds NaN or infinity alone.")
