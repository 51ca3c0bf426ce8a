"""How an activation is quantised, and choosing that from samples of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx_ir import DataType

from workbench._errors import WorkbenchError
from workbench.graph._quantisation import bounds_of

LEAST_SCALE = np.float32(2**-100)  # so that a row of zeros is not divided by zero
_MOST_ROWS, _MOST_BYTES, _SEARCHED_ROWS = 2**14, 2**28, 2048
_STRENGTHS = (0.25, 0.5, 0.75)
_CLIPS = (1, 0.8, 0.64, 0.5, 0.4, 0.3, 0.2, 0.1)


@dataclass(frozen=True)
class Observed:
    """A random sample of an activation's rows, and each channel's range over all of them."""

    rows: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, name: str, arrays: Sequence[np.ndarray], as_rows: Callable[[np.ndarray], np.ndarray]) -> Observed:
        rng, rows, ends = np.random.default_rng(0), [], []
        for matrix in (as_rows(array) for array in arrays if array.size):
            count = -(-min(_MOST_ROWS, _MOST_BYTES // matrix[0].nbytes or 1) // len(arrays))
            rows.append(matrix[rng.permutation(len(matrix))[:count]])
            ends += [matrix.min(0), matrix.max(0)]
        if not rows or not np.isfinite(ends).all():
            raise WorkbenchError(f"On the calibration samples, '{name}' is empty, or holds NaN or infinity.")
        return cls(rng.permutation(np.concatenate(rows)), np.min(ends, axis=0), np.max(ends, axis=0))


@dataclass(frozen=True)
class Quantiser:
    dtype: DataType
    scale: np.float32 | None = None  # None is dynamic: a scale for each row, found when the model runs
    zero: int = 0
    factors: np.ndarray | None = None  # for each channel. They go on first, and the weight has their inverses

    def smoothed(self, x: np.ndarray, axis: int = -1) -> np.ndarray:
        return x if self.factors is None else x * self.factors.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))

    def round_trip(self, x: np.ndarray, axes: Sequence[int] = (-1,)) -> np.ndarray:
        """What is left of a smoothed `x`. A dynamic scale is shared along these axes."""
        (low, high), scale = bounds_of(self.dtype), self.scale
        steps = np.maximum(np.abs(x).max(tuple(axes), keepdims=True) / high, LEAST_SCALE) if scale is None else scale
        return np.clip(np.rint(x / steps), low - self.zero, high - self.zero) * steps

    def spanning(self, seen: Observed, clip: float = 1) -> Quantiser:
        """Static, for this share of the largest size. Only an unsigned type gets a zero point."""
        low, high = min(self.smoothed(seen.low).min(), 0), max(self.smoothed(seen.high).max(), 0)
        size, most = clip * max(-low, high), bounds_of(self.dtype)[1]
        low, high = (0, size) if self.dtype.is_signed() else (max(low, -size), min(high, size))
        scale = np.float32(max(high / most - low / most, LEAST_SCALE) if size else 1)
        return replace(self, scale=scale, zero=round(-float(low) / float(scale)))


def clipped(quantiser: Quantiser, seen: Observed, gains: np.ndarray | float = 1) -> Quantiser:
    """Static, with the range that gives the least squared error. `gains` weighs each channel's."""
    rows = quantiser.smoothed(seen.rows[:_SEARCHED_ROWS])
    return min((quantiser.spanning(seen, clip) for clip in _CLIPS), key=lambda each: _noise(each, rows, gains))


def smoothed(dtype: DataType, seen: Observed, matrix: np.ndarray, weight_bits: int, dynamic: bool) -> Quantiser:
    """SmoothQuant (Xiao et al., 2023): a few loud channels would take the whole range, so the weight takes on a part of
    their size. The strength is the one that gives the least noise in the result, from both operands' rounding."""
    loud, heavy = (_lifted(each) for each in (np.maximum(-seen.low, seen.high), np.abs(matrix).max(0)))
    rows = seen.rows[:_SEARCHED_ROWS]

    def weight_of(each: Quantiser) -> np.ndarray:
        return matrix if each.factors is None else matrix / each.factors

    def noise(each: Quantiser) -> float:
        x, weight = each.smoothed(rows), weight_of(each)
        steps = np.abs(weight).max(1).astype(np.float64) / 2 ** (weight_bits - 1)
        from_weight = np.square(x, dtype=np.float64).sum() * np.square(steps).sum() / 12
        return _noise(each if dynamic else each.spanning(seen), x, np.square(weight).sum(0)) + from_weight

    choices = [None, *(heavy ** (1 - strength) / loud**strength for strength in _STRENGTHS)]
    best = min((Quantiser(dtype, factors=factors) for factors in choices), key=noise)
    return best if dynamic else clipped(best, seen, np.square(weight_of(best)).sum(0))


def _noise(quantiser: Quantiser, rows: np.ndarray, gains: np.ndarray | float) -> float:
    missed = quantiser.round_trip(rows) - rows
    return float((np.einsum("ij,ij->j", missed, missed) * gains).sum())


def _lifted(sizes: np.ndarray) -> np.ndarray:
    """Relative to the largest. A channel that is silent on the samples may not always be, so none counts as tiny."""
    relative = sizes / (sizes.max() or 1)
    return np.maximum(relative, max(np.median(relative) / 4, 1e-3))
