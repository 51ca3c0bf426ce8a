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
_FEWEST_NONZEROS = 128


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

    @classmethod
    def of(cls, name: str, arrays: Sequence[np.ndarray], as_rows: Callable[[np.ndarray], np.ndarray]) -> Observed:
        sizes = {at: _sizes(finite(x)) for at, x in enumerate(arrays) if np.isfinite(x).any()}
        if not sizes:
            raise WorkbenchError(f"On the calibration samples, '{name}' is empty, or holds NaN or infinity alone.")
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
