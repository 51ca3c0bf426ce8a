"""A mean over samples, with what other samples might have given."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

_Z = 1.645


class Interval(NamedTuple):
    """Each end holds with 95% confidence."""

    low: float
    value: float
    high: float

    def from_one(self) -> Interval:
        return Interval(1 - self.high, 1 - self.value, 1 - self.low)


def of_events(x: np.ndarray) -> Interval:
    """Of numbers that are mostly zero, and at most 1 in size. For zeros and ones it is Wilson's interval.

    Few events say little of their rate, and none do not make it zero.
    """
    x = x.astype(float)
    size = (np.square(x).sum() + 1) / (np.abs(x).sum() + 1)  # of a typical one
    extra = _Z**2 * size
    half = _Z * math.sqrt(len(x) * x.var() + extra * size / 4)
    low, high = ((x.sum() + extra / 2 + side) / (len(x) + extra) for side in (-half, half))
    return Interval(float(min(low, x.mean())), float(x.mean()), float(max(high, x.mean())))


def of_amounts(x: np.ndarray) -> Interval:
    """Student's, for numbers from 0 to 1."""
    from scipy.special import stdtrit

    half = stdtrit(len(x) - 1, 0.95) * x.std(ddof=1) / math.sqrt(len(x)) if len(x) > 1 else 1
    return Interval(float(max(x.mean() - half, 0)), float(x.mean()), float(min(x.mean() + half, 1)))
