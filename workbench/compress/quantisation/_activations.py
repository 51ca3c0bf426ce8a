"""How an activation is quantised, and choosing that from samples of it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from onnx_ir import DataType

from workbench._errors import WorkbenchError
from workbench.graph._quantisation import bounds_of

LEAST_SCALE = np.float32(2**-100)  # so that a row of zeros is not divided by zero
_MOST_ROWS, _MOST_BYTES, _TRIAL_ROWS = 2**14, 2**28, 2048
_STRENGTHS = (0.25, 0.5, 0.75)
_CLIPS = (1.5, 1, 0.8, 0.6, 0.4, 0.25, 0.1)  # of the range that was seen
# A scale for each row costs a sweep at run time. So it must divide the noise by the first, and save the second.
_DYNAMIC_PRICE, _HARMLESS = 3, 0.01


class Range(NamedTuple):
    """Of each channel."""

    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True)
class Observed:
    """A random sample of an activation's rows, and its range over all of them.

    A range that fits the samples closely will clip other inputs, and only other inputs can show that. So choices are
    tried with the range of half the samples, on rows of the other half.
    """

    rows: np.ndarray
    range: Range
    trial_rows: np.ndarray
    trial_range: Range

    @classmethod
    def of(cls, name: str, arrays: Sequence[np.ndarray], as_rows: Callable[[np.ndarray], np.ndarray]) -> Observed:
        rng, rows, ends = np.random.default_rng(0), [], []
        for matrix in (as_rows(array) for array in arrays if array.size):
            count = -(-min(_MOST_ROWS, _MOST_BYTES // matrix[0].nbytes or 1) // len(arrays))
            rows.append(matrix[rng.permutation(len(matrix))[:count]])
            ends.append((matrix.min(0), matrix.max(0)))
        if not rows or not np.isfinite(ends).all():
            raise WorkbenchError(f"On the calibration samples, '{name}' is empty, or holds NaN or infinity.")
        whole, half = (Range(np.min(own, (0, 1)), np.max(own, (0, 1))) for own in (ends, ends[::2]))
        others = np.concatenate(rows[1::2] or rows)
        return cls(np.concatenate(rows), whole, others[rng.permutation(len(others))[:_TRIAL_ROWS]], half)


@dataclass(frozen=True)
class Quantiser:
    dtype: DataType
    scale: np.float32 | None = None  # None is dynamic: a scale for each row, found when the model runs
    zero: int = 0
    factors: np.ndarray | None = None  # for each channel. They go on first, and the weight has their inverses

    @classmethod
    def dynamic(cls, dtype: DataType, has_negatives: bool = True) -> Quantiser:
        """An unsigned type has its zero in the middle then. ONNX Runtime is quick only with one on the left."""
        return cls(dtype, zero=2 ** (dtype.bitwidth - 1) * (has_negatives and not dtype.is_signed()))

    @property
    def bounds(self) -> tuple[int, int]:
        """In steps from zero."""
        low, high = bounds_of(self.dtype)
        return low - self.zero, high - self.zero

    def smoothed(self, x: np.ndarray, axis: int = -1) -> np.ndarray:
        return x if self.factors is None else x * self.factors.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))

    def round_trip(self, x: np.ndarray, axes: Sequence[int] = (-1,)) -> np.ndarray:
        """What is left of a smoothed `x`. A dynamic scale is shared along these axes."""
        (low, high), scale = self.bounds, self.scale
        steps = np.maximum(np.abs(x).max(tuple(axes), keepdims=True) / high, LEAST_SCALE) if scale is None else scale
        return np.clip(np.rint(x / steps), low, high) * steps

    def spanning(self, seen: Range, clip: float = 1) -> Quantiser:
        """Static, for this share of the largest size. Only an unsigned type gets a zero point."""
        low, high = min(self.smoothed(seen.low).min(), 0), max(self.smoothed(seen.high).max(), 0)
        size, wider, most = clip * max(-low, high), max(clip, 1), bounds_of(self.dtype)[1]
        low, high = (0, size) if self.dtype.is_signed() else (max(low * wider, -size), min(high * wider, size))
        scale = np.float32(max(high / most - low / most, LEAST_SCALE) if size else 1)
        return replace(self, scale=scale, zero=round(-float(low) / float(scale)))


@dataclass(frozen=True)
class Choosing:
    """Finds the quantiser that gives a product the least squared error, taking the roundings to be independent.

    Loud channels would take the whole range. So the weight takes on a part of their size, as in SmoothQuant (Xiao et
    al., 2023). That cannot help where a few rows are loud, as some tokens are in a ViT. Those need a scale each.
    """

    dynamic: Quantiser
    seen: Observed
    matrix: np.ndarray | None = None  # the weight, if the product has one
    weight_bits: int = 8

    def best(self, dynamic: bool | None, smooth: bool = False) -> Quantiser:
        """`dynamic` is None where the samples are to decide."""
        options, trial = list[tuple[float, float | None, float | None]](), self.seen.trial_range
        judges = {strength: self._judge(strength) for strength in (None, *_STRENGTHS * smooth)}

        def option(strength: float | None, clip: float | None) -> tuple[float, float | None, float | None]:
            noise = judges[strength](self._made(trial, strength, clip))
            return noise if clip else _DYNAMIC_PRICE * noise + _HARMLESS**2, strength, clip

        if dynamic is not True:
            _, strength, _ = min((option(each, 1) for each in judges), key=_noise)
            options += [option(strength, clip) for clip in _CLIPS]
        if dynamic is not False:
            options += [option(each, None) for each in judges]
        return self._made(self.seen.range, *min(options, key=_noise)[1:])

    def _made(self, seen: Range, strength: float | None, clip: float | None) -> Quantiser:
        factors = None
        if strength is not None:
            factors = self._heavy ** (1 - strength) / _lifted(np.maximum(-seen.low, seen.high)) ** strength
        own = replace(self.dynamic, factors=factors)
        return own.spanning(seen, clip) if clip else own

    def _judge(self, strength: float | None) -> Callable[[Quantiser], float]:
        """Gives the noise's energy over the signal's."""
        smoothing = self._made(self.seen.trial_range, strength, None)
        rows, gains, from_weight = smoothing.smoothed(self.seen.trial_rows), np.ones(1), 0.0
        if self.matrix is not None:
            weight = self.matrix if smoothing.factors is None else self.matrix / smoothing.factors
            steps = np.abs(weight).max(1).astype(float) / 2 ** (self.weight_bits - 1)
            gains, from_weight = _energy(weight), _energy(rows).sum() * np.square(steps).sum() / 12
        signal = (_energy(rows) * gains).sum() or 1
        return lambda each: ((_energy(each.round_trip(rows) - rows) * gains).sum() + from_weight) / signal

    @functools.cached_property
    def _heavy(self) -> np.ndarray:
        assert self.matrix is not None
        return _lifted(np.abs(self.matrix).max(0))


_noise = operator.itemgetter(0)


def _energy(matrix: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", matrix, matrix).astype(float)


def _lifted(sizes: np.ndarray) -> np.ndarray:
    """Relative to the largest. A channel that is silent on the samples may not always be, so none counts as tiny."""
    relative = sizes / (sizes.max() or 1)
    return np.maximum(relative, max(np.median(relative) / 4, 1e-3))
