"""Choosing each point's steps: a scale and a zero point for the tensor, and a factor for each channel.

A channel may be a hundred times quieter than its neighbour, and a depthwise layer then brings it up to their level,
rounding errors and all. So channels are scaled toward one size, as in cross-layer equalisation (Nagel et al., 2019),
but by their measured ranges. The weights on both sides take the factors in.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from workbench._progress import progress
from workbench.compress.quantize._activations import Quantiser, coarse
from workbench.compress.quantize._observed import Observed, Range
from workbench.compress.quantize._points import Point, Points
from workbench.graph._nodes import is_op, required

_STRENGTHS = (0, 0.25, 0.5, 0.75, 1)
_CLIPS = (2, 1.5, 1.25, 1, 0.85, 0.7, 0.55, 0.4, 0.3)  # of the range that was seen
_QUIETEST = 1 / 8  # of the median. A channel that is silent on the samples may not always be
# With fewer samples than the first, holding some out says little. The others are then the most and the least.
_FEWEST_TO_TRY, _WARY_STRENGTH, _WARY_CLIP = 4, 0.25, 1.25
_PLAIN = Quantiser(ir.DataType.UINT8)

Reader = np.ndarray  # a convolution's weight, as [group, output, input, tap]


class Steps:
    """For the least noise in the convolutions' results, taking the roundings to be independent."""

    def __init__(
        self,
        points: Points,
        seen: Mapping[ir.Value, Observed],
        readers: Mapping[ir.Value, Sequence[Reader]],
        smooth: bool,
    ) -> None:
        self._points, self._seen = points, seen
        self._trials = {value: _Trials(seen[value], readers[value]) for value in points.all}
        for value in reversed(points.all):
            for source, other in self._sources(value):
                self._trials[source].gains += self._trials[value].gains * np.square(other).mean(0)

        self.quantisers: dict[ir.Value, Quantiser] = {}
        for family in progress("Choosing scales", points.families(), unit=" tensors"):
            self._choose(family, smooth and not any(map(points.is_fixed, family)))

        self.offsets: dict[ir.Value, np.ndarray] = {}  # how far rounding moves the mean of each channel
        for value, point in points.all.items():
            if (
                point.maker and is_op(point.maker, "MaxPool") and not point.ceiling
            ):  # it is one of its operand's numbers
                self.quantisers[value] = self.quantisers[required(point.maker, 0)]
            rows, sources = seen[value].rows, self._sources(value) if point.maker and not point.ceiling else ()
            moved = rows + sum(self.offsets[source] * other.mean(0) for source, other in sources)
            self.offsets[value] = (self.quantisers[value].received(moved) - rows).mean(0, dtype=float)

    def _sources(self, value: ir.Value) -> Iterator[tuple[ir.Value, np.ndarray]]:
        """The points whose errors reach this one channel by channel, each with samples of what multiplies them."""
        join, width = self._points.all[value].maker, self._seen[value].rows.shape[1]
        found = join.inputs if join and join in self._points.joins else [self._points.sources.get(value)]
        found = [each for each in found if each and each in self._seen]
        for source, other in zip(found, reversed(found), strict=True):
            if self._seen[source].rows.shape[1] == width:
                yield source, self._seen[other].rows if is_op(join, "Mul") else np.ones((1, 1))

    def _choose(self, family: Sequence[Point], scalable: bool) -> None:
        seen = [self._seen[point.value] for point in family]
        shares_a_ceiling = len(family) > 1 and any((point.ceiling or math.inf) < math.inf for point in family)
        scalable = scalable and len({each.rows.shape[1] for each in seen}) == 1 and not shares_a_ceiling

        is_wary = min(each.images for each in seen) < _FEWEST_TO_TRY

        def noise(point: Point, strength: float, clip: float) -> float:
            factors = _factors([each.trial_range for each in seen], strength)
            return self._trials[point.value].noise(_spanning(point, self._seen[point.value].trial_range, factors, clip))

        strength = min(
            [x for x in _STRENGTHS if x <= scalable * (_WARY_STRENGTH if is_wary else 1)],
            key=lambda each: sum(noise(point, each, 1) for point in family),
        )
        factors = _factors([each.range for each in seen], strength)
        for point, own in zip(family, seen, strict=True):
            tried = {clip: noise(point, strength, clip) for clip in _CLIPS if clip >= is_wary * _WARY_CLIP}
            # The rows that were held out may be quiet by chance, so the others can still ask for a wider range.
            best = min(tried, key=tried.__getitem__)
            wider = {x: _spanning(point, own.range, factors, x) for x in tried if best <= x <= max(best, 1)}
            totals = {x: tried[x] + self._trials[point.value].noise(each, own.rows) for x, each in wider.items()}
            self.quantisers[point.value] = wider[min(totals, key=totals.__getitem__)]


def _factors(ranges: Sequence[Range], strength: float) -> np.ndarray | None:
    if not strength:
        return None
    sizes = [_sizes(each) for each in ranges]
    relative = np.max([size / (size.max() or 1) for size in sizes], axis=0)
    floor = max(_QUIETEST * np.median(relative[relative > 0]), 1e-4) if relative.any() else 1
    return coarse(np.maximum(relative, floor) ** -strength, 8, np.floor)


def _sizes(seen: Range) -> np.ndarray:
    """The range that each channel needs, if zero lies where it does in a typical one."""
    below, above = np.maximum(-seen.low, 0), np.maximum(seen.high, 0)
    zero = np.clip(np.median(below / np.maximum(below + above, 1e-30)), 1 / 16, 15 / 16)
    return np.maximum(below / zero, above / (1 - zero))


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
    """On the rows that were held out. Noise is energy, as a share of that of a convolution's result."""

    def __init__(self, seen: Observed, readers: Sequence[Reader]) -> None:
        self._rows, self._energy = seen.trial_rows, np.square(seen.trial_rows, dtype=float).mean(0)
        self.gains = np.zeros_like(self._energy)  # what the square of an error in each channel costs
        self._readers: list[tuple[np.ndarray, float]] = []
        for weight in readers:
            gains = np.square(weight, dtype=float).sum((1, 3)).ravel()
            signal = (self._energy * gains).sum() or 1
            self.gains += gains / signal
            self._readers.append((np.abs(weight).max(3), weight.shape[3] / signal))

    def noise(self, quantiser: Quantiser, rows: np.ndarray | None = None) -> float:
        rows = self._rows if rows is None else rows
        missed = quantiser.received(rows) - rows
        total = (np.einsum("ij,ij->j", missed, missed) / len(missed) * (self.gains if self.gains.any() else 1)).sum()
        for largest, price in self._readers:  # the weights are rounded too, and have the factors' inverses
            factors = np.ones(len(self._energy)) if quantiser.factors is None else quantiser.factors
            by_group = factors.reshape(len(largest), 1, -1)
            steps = (largest / by_group).max(2).astype(float) / 127
            total += price * (steps**2 / 12 * (self._energy.reshape(by_group.shape) * by_group**2).sum(2)).sum()
        return total
