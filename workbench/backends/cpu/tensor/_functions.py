"""Functions of float32, from arithmetic alone, so that they stay in vector registers.

The rational functions are minimax fits of the relative error. In float32 all are within 5e-7 of the true value.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from workbench.backends.cpu.tensor._formula import Expr

_SIGN = -(2**31)
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000  # adding it rounds a small number into the low bits, ties to even
_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375  # the first has so few bits that its multiples are exact
_LIFT = 32  # binary places, by which a result that may be denormal is kept normal until its last product

_ERF = (
    (1.1283791, 0.1896671, 0.052668124, 0.0037383588, 0.00028506256, 2.0664722e-06),
    (1.0, 0.50142086, 0.11381908, 0.014914303, 0.0011573794, 3.8270027e-05),
)
_TANH = (
    (1.0, 0.13400471, 0.0035187493, 2.0993915e-05, 1.38977425e-08),
    (1.0, 0.4673379, 0.025964914, 0.00033236563, 7.9965736e-07),
)


def absolute(x: Expr) -> Expr:
    return (x.bits() & ~_SIGN).bits()


def negative(x: Expr) -> Expr:
    return (x.bits() ^ _SIGN).bits()


def is_nan(x: Expr) -> Expr:
    return x.equals(x) ^ 1


def rounded(x: Expr) -> Expr:
    """To the nearest whole number, and ties to even."""
    size = absolute(x)
    whole = (size + 2**23 - 2**23).where(size < 2**23, size)
    return (whole.bits() | x.bits() & _SIGN).bits()


def floor(x: Expr) -> Expr:
    nearest = rounded(x)
    return (nearest - 1).where(nearest > x, nearest)


def saturated(x: Expr, low: Expr | int, high: Expr | int) -> Expr:
    """The nearest integer within these small whole bounds. A NaN gives `low`."""
    return (x.like(low).at_least(x).at_most(high) + _ROUNDER).bits() - _ROUNDER_BITS


def truncated(x: Expr) -> Expr:
    """To int32. LLVM may do anything with a number out of range, so none is."""
    return x.like(-(2.0**31)).at_least(x).at_most(2.0**31 - 128).apply("fptosi", is_float=False)


def exp(x: Expr) -> Expr:
    below = x < 0
    scaled = _scaled_exp(x.at_most(89), x.bits().like(_LIFT).where(below, -1), 1)
    return scaled * x.like(2.0**-_LIFT).where(below, 2)


def exp_of_negative(x: Expr) -> Expr:
    """The same in fewer steps, for x up to 0."""
    return _scaled_exp(x, _LIFT, 2.0**-_LIFT)


def _scaled_exp(x: Expr, lift: Expr | int, factor: float) -> Expr:
    """As 2^(n + lift) e^r times the factor. Without the lift, 2^n has no normal float32 at either end of the range.

    At the lower bound the power's bits are all 0. So what a mask hides gives 0 without underflowing, which is slow.
    """
    x = x.at_least(-(127 + _LIFT) * math.log(2))
    shifted = x.times_plus(math.log2(math.e), _ROUNDER)
    n = shifted - _ROUNDER
    r = n.times_plus(-_LN2_LOW, n.times_plus(-_LN2_HIGH, x))
    power = ((shifted.bits() + (lift + 127)) << 23).bits()
    return _polynomial(r, [factor / math.factorial(degree) for degree in range(7)]) * power


def log(x: Expr) -> Expr:
    """As n ln 2 + ln m, with m near 1, by the series of atanh."""
    tiny = x < 2.0**-126
    bits = (x * 2**24).where(tiny, x).bits()
    n = (bits - 0x3F3504F3) >> 23  # the bits of the root of a half
    m = (bits - (n << 23)).bits()
    s = (m - 1) / (m + 1)
    series = s * _polynomial(s * s, [2 / odd for odd in range(1, 10, 2)])
    result = (n - tiny * 24).to_float().times_plus(math.log(2), series).where(x < math.inf, x)
    return result.where(x > 0, x.like(-math.inf).where(x.equals(0), math.nan))


def log_one_plus(x: Expr) -> Expr:
    """For x from 0 to 1. The quotient makes up for what the sum rounds away."""
    y = x + 1
    return x.where(y.equals(1), log(y) * (x / (y - 1)))


def erf(x: Expr) -> Expr:
    return _odd_rational(x.clamp(-4.3, 4.3), *_ERF)


def tanh(x: Expr) -> Expr:
    return _odd_rational(x.clamp(-11, 11), *_TANH)


def sigmoid(x: Expr) -> Expr:
    small = exp_of_negative(negative(absolute(x)))
    return small.where(x < 0, 1) / (1 + small)


def _odd_rational(x: Expr, above: Sequence[float], below: Sequence[float]) -> Expr:
    """Both fits pass 1 before their arguments' bounds, so they end at exactly 1."""
    return (x * _polynomial(x * x, above) / _polynomial(x * x, below)).clamp(-1, 1)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    return functools.reduce(
        lambda total, each: total.times_plus(x, each), coefficients[-2::-1], x.like(coefficients[-1])
    )
