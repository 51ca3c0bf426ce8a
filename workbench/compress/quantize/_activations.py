"""How an activation is quantised, and choosing that from samples of it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx_ir import DataType

from workbench.compress.quantize._observed import Observed, Range
from workbench.graph._quantisation import bounds_of

LEAST_SCALE = np.float32(2**-100)  # so that a row of zeros is not divided by zero
_STRENGTHS = (0.25, 0.5, 0.75)
_CLIPS = (1.5, 1, 0.8, 0.6, 0.4, 0.25, 0.1)  # of the range that was seen
# A scale for each row costs a sweep at run time. So it must divide the noise by the first, and save the second.
_DYNAMIC_PRICE, _HARMLESS = 3, 0.01

# Gives the noise's energy over the signal's, for a share of the range, or with None for dynamic scales.
Trial = Callable[[float | None], float]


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

    def received(self, x: np.ndarray, axis: int = -1) -> np.ndarray:
        """What is left of `x`, in its own units, with a static scale."""
        inverse = replace(self, factors=None if self.factors is None else 1 / self.factors)
        return inverse.smoothed(self.round_trip(self.smoothed(x, axis)), axis)

    def spanning(self, seen: Range, clip: float = 1) -> Quantiser:
        """Static, for this share of the largest size. Only an unsigned type gets a zero point."""
        low, high = min(self.smoothed(seen.low).min(), 0), max(self.smoothed(seen.high).max(), 0)
        size, wider, most = clip * max(-low, high), max(clip, 1), bounds_of(self.dtype)[1]
        low, high = (0, size) if self.dtype.is_signed() else (max(low * wider, -size), min(high * wider, size))
        low, high = -coarse(-low, 64, np.ceil), coarse(high, 64, np.ceil)
        scale = np.float32(max(high / most - low / most, LEAST_SCALE))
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
        if not self.seen.is_telling and dynamic is not False:
            return self.dynamic  # other inputs may be any amount louder
        trials = {strength: self._trials(strength) for strength in (None, *_STRENGTHS * smooth)}

        def worst(strength: float | None, clip: float | None, count: int | None = None) -> float:
            return max(trial(clip) for trial in trials[strength][:count])

        options = list[tuple[float, float | None, float | None]]()
        if dynamic is not True:  # a quiet sample may speak for dynamic scales, but never for clipping a loud one
            strength = min(trials, key=lambda each: worst(each, 1, count=2))
            clip = min(_CLIPS, key=lambda each: worst(strength, each, count=2))
            options.append((worst(strength, clip), strength, clip))
        if dynamic is not False:
            options += [(_DYNAMIC_PRICE * worst(each, None) + _HARMLESS**2, each, None) for each in trials]
        _, chosen, share = min(options, key=operator.itemgetter(0))
        smoothing = self._smoothing(self.seen.range, chosen)
        return smoothing.spanning(self.seen.range, share) if share else smoothing

    def _smoothing(self, seen: Range, strength: float | None) -> Quantiser:
        if strength is None:
            return self.dynamic
        factors = self._heavy ** (1 - strength) / _lifted(np.maximum(-seen.low, seen.high)) ** strength
        return replace(self.dynamic, factors=coarse(factors, 8, np.rint))

    def _trials(self, strength: float | None) -> list[Trial]:
        """On the rows that were held out, on the loudest sample, and on the other hard ones."""
        seen = self.seen
        held_out = self._trials_with(seen.trial_range, strength, [seen.trial_rows])
        return held_out + self._trials_with(seen.range, strength, seen.hardest.values())

    def _trials_with(self, seen: Range, strength: float | None, samples: Iterable[np.ndarray]) -> list[Trial]:
        smoothing, gains, from_weight = self._smoothing(seen, strength), np.ones(1), 0.0
        if self.matrix is not None:
            weight = self.matrix if smoothing.factors is None else self.matrix / smoothing.factors
            steps = np.abs(weight).max(1).astype(float) / 2 ** (self.weight_bits - 1)
            gains, from_weight = _energy(weight), np.square(steps).sum() / 12

        def noise(rows: np.ndarray, energy: np.ndarray, clip: float | None) -> float:
            missed = (smoothing.spanning(seen, clip) if clip else smoothing).round_trip(rows) - rows
            return ((_energy(missed) * gains).sum() + from_weight * energy.sum()) / ((energy * gains).sum() or 1)

        return [functools.partial(noise, rows, _energy(rows)) for rows in map(smoothing.smoothed, samples)]

    @functools.cached_property
    def _heavy(self) -> np.ndarray:
        assert self.matrix is not None
        return _lifted(np.abs(self.matrix).max(0))


def coarse(sizes: Any, steps: int, rounding: np.ufunc) -> Any:
    """To so many steps an octave. Processors disagree on an activation's last bits, and the file should not."""
    return np.exp2(rounding(np.log2(sizes, dtype=float) * steps) / steps).astype(np.float32)


def _energy(matrix: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", matrix, matrix).astype(float)


def _lifted(sizes: np.ndarray) -> np.ndarray:
    """Relative to the largest. A channel that is silent on the samples may not always be, so none counts as tiny."""
    relative = sizes / (sizes.max() or 1)
    return np.maximum(relative, max(np.median(relative) / 4, 1e-3))
