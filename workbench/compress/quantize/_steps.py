"""Choosing each point's steps: a scale and a zero point for the tensor, and a factor for each channel.

A channel may be a hundred times quieter than its neighbour, and a depthwise layer then brings it up to their level,
rounding errors and all. So channels are scaled toward one size, as in cross-layer equalisation (Nagel et al., 2019),
but by their measured ranges. The weights on both sides take the factors in.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from workbench.compress.quantize._activations import Quantiser, coarse
from workbench.compress.quantize._observed import Observed, Range
from workbench.compress.quantize._points import Point

_STRENGTHS = (0, 0.25, 0.5, 0.75, 1)
_CLIPS = (2, 1.5, 1.25, 1, 0.85, 0.7, 0.55, 0.4, 0.3)  # of the range that was seen
_QUIETEST = 1 / 8  # of the median. A channel that is silent on the samples may not always be
_PLAIN = Quantiser(ir.DataType.UINT8)

Reader = np.ndarray  # a convolution's weight, as [group, output, input, tap]


def choose_steps(
    family: Sequence[Point], seen: Mapping[Point, Observed], readers: Mapping[Point, Sequence[Reader]], scalable: bool
) -> dict[Point, Quantiser]:
    """For the least noise in what reads them, taking the roundings to be independent."""
    alike = len({seen[point].rows.shape[1] for point in family}) == 1
    shares_a_ceiling = len(family) > 1 and any((point.ceiling or math.inf) < math.inf for point in family)
    strengths = _STRENGTHS if scalable and alike and not shares_a_ceiling else _STRENGTHS[:1]
    trials = {point: _Trials(point, seen[point], readers[point]) for point in family}

    def noise(point: Point, strength: float, clip: float) -> float:
        factors = _factors([seen[each].trial_range for each in family], strength)
        return trials[point].noise(_spanning(point, seen[point].trial_range, factors, clip))

    strength = min(strengths, key=lambda strength: sum(noise(point, strength, 1) for point in family))
    factors = _factors([seen[point].range for point in family], strength)
    clips = {point: min(_CLIPS, key=lambda clip: noise(point, strength, clip)) for point in family}
    return {point: _spanning(point, seen[point].range, factors, clips[point]) for point in family}


def _factors(ranges: Sequence[Range], strength: float) -> np.ndarray | None:
    if not strength:
        return None
    sizes = [np.maximum(-each.low, each.high) for each in ranges]
    relative = np.max([size / (size.max() or 1) for size in sizes], axis=0)
    floor = max(_QUIETEST * np.median(relative[relative > 0]), 1e-4) if relative.any() else 1
    return coarse(np.maximum(relative, floor) ** -strength, 8, np.floor)


def _spanning(point: Point, seen: Range, factors: np.ndarray | None, clip: float) -> Quantiser:
    """The last step is at the ceiling at most, so that saturating does a Clip's work."""
    quantiser = replace(_PLAIN, factors=factors).spanning(seen, clip)
    if (ceiling := point.ceiling or math.inf) == math.inf:
        return quantiser
    assert quantiser.scale is not None
    least = np.float32(255 * quantiser.scale / ceiling)
    if factors is None:
        return replace(quantiser, scale=min(quantiser.scale, np.float32(ceiling / 255)))
    return replace(quantiser, factors=np.maximum(factors, least))


class _Trials:
    """On the rows that were held out."""

    def __init__(self, point: Point, seen: Observed, readers: Sequence[Reader]) -> None:
        self._rows, self._readers = seen.trial_rows, [np.abs(weight).max(3) for weight in readers]
        self._taps = [weight.shape[3] for weight in readers]
        self._energy = np.square(self._rows, dtype=float).mean(0)
        gains = [np.square(weight, dtype=float).sum((1, 3)).ravel() for weight in readers]
        self._gains = gains or [np.ones_like(self._energy)]

    def noise(self, quantiser: Quantiser) -> float:
        """Over the signal, in energy."""
        factors = np.ones(len(self._energy)) if quantiser.factors is None else quantiser.factors
        missed = quantiser.round_trip(scaled := quantiser.smoothed(self._rows)) - scaled
        missed = np.einsum("ij,ij->j", missed, missed) / len(missed) / np.square(factors, dtype=float)
        total = [(missed * gain).sum() for gain in self._gains]
        for at, (largest, taps) in enumerate(zip(self._readers, self._taps, strict=True)):
            by_group = factors.reshape(len(largest), 1, -1)
            steps = (largest / by_group).max(2).astype(float) / 127
            energy = (self._energy.reshape(by_group.shape) * by_group**2).sum(2)
            total[at] += taps * (steps**2 / 12 * energy).sum()
        return sum(noise / ((self._energy * gain).sum() or 1) for noise, gain in zip(total, self._gains, strict=True))
