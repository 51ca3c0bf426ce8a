"""How an activation is quantised, and choosing that from samples of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from onnx_ir import DataType

from workbench._errors import WorkbenchError
from workbench.graph._quantisation import bounds_of

LEAST_SCALE = np.float32(2**-100)  # so that a row of zeros is not divided by zero
_MOST_ROWS, _MOST_BYTES, _SEARCHED_ROWS = 2**14, 2**28, 2048
_STRENGTHS = (0.25, 0.5, 0.75)
_CLIPS = (1, 0.8, 0.64, 0.5, 0.35, 0.2, 0.1)
_DYNAMIC_PRICE = 3  # a scale for each row costs a sweep at run time, so it must divide the noise by this


class Types(NamedTuple):
    static: DataType
    dynamic: DataType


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


def for_operand(types: Types, seen: Observed, dynamic: bool | None) -> Quantiser:
    """For an operand of a product of two activations. `dynamic` is None where the samples are to decide."""
    return _choose(types, dynamic, _Judge(seen, None, 0), [None])


def for_layer(
    types: Types, seen: Observed, dynamic: bool | None, matrix: np.ndarray, bits: int, smooth: bool
) -> Quantiser:
    """With SmoothQuant (Xiao et al., 2023): a few loud channels would take the whole range, so the weight takes on a
    part of their size. The strength is the one that gives the least noise, from both operands' rounding."""
    loud, heavy = (_lifted(each) for each in (np.maximum(-seen.low, seen.high), np.abs(matrix).max(0)))
    choices = [heavy ** (1 - strength) / loud**strength for strength in _STRENGTHS if smooth]
    return _choose(types, dynamic, _Judge(seen, matrix, bits), [None, *choices])


def _choose(types: Types, dynamic: bool | None, judge: _Judge, choices: Sequence[np.ndarray | None]) -> Quantiser:
    """Smoothing cannot help where a few rows are loud, as some tokens are in a ViT. Those need a scale for each row."""
    found = []
    if dynamic is not True:
        best = min((Quantiser(types.static, factors=each).spanning(judge.seen) for each in choices), key=judge.noise)
        found.append(min((best.spanning(judge.seen, clip) for clip in _CLIPS), key=judge.noise))
    if dynamic is not False:
        found.append(min((Quantiser(types.dynamic, factors=each) for each in choices), key=judge.noise))
    return min(found, key=lambda each: judge.noise(each) * (_DYNAMIC_PRICE if each.scale is None else 1))


class _Judge:
    """Estimates the squared error of a product, taking the roundings to be independent."""

    def __init__(self, seen: Observed, matrix: np.ndarray | None, weight_bits: int) -> None:
        self.seen, self._rows, self._matrix, self._bits = seen, seen.rows[:_SEARCHED_ROWS], matrix, weight_bits
        self._known: dict[int, tuple[np.ndarray, np.ndarray | float, float]] = {}
        # A normalisation usually follows, so a loud row's error counts relative to its own size.
        sizes = np.square(self._rows, dtype=float).sum(1)
        self._shares = (np.median(sizes) or 1) / np.maximum(sizes, np.median(sizes) or 1)

    def noise(self, quantiser: Quantiser) -> float:
        if (key := id(quantiser.factors)) not in self._known:
            self._known[key] = self._smoothed(quantiser)
        rows, gains, from_weight = self._known[key]
        missed = quantiser.round_trip(rows) - rows
        return float(np.sum(self._shares.astype(np.float32) @ np.square(missed) * gains)) + from_weight

    def _smoothed(self, quantiser: Quantiser) -> tuple[np.ndarray, np.ndarray | float, float]:
        rows = quantiser.smoothed(self._rows)
        if self._matrix is None:
            return rows, 1, 0
        weight = self._matrix if quantiser.factors is None else self._matrix / quantiser.factors
        steps = np.abs(weight).max(1).astype(float) / 2 ** (self._bits - 1)
        loudness = self._shares @ np.einsum("ij,ij->i", rows, rows)
        return rows, np.einsum("ij,ij->j", weight, weight).astype(float), loudness * np.square(steps).sum() / 12


def _lifted(sizes: np.ndarray) -> np.ndarray:
    """Relative to the largest. A channel that is silent on the samples may not always be, so none counts as tiny."""
    relative = sizes / (sizes.max() or 1)
    return np.maximum(relative, max(np.median(relative) / 4, 1e-3))
