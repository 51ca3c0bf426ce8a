"""The statements that stand for several simpler ones. They are of arithmetic alone, so they stay in vector registers.

The rational functions are minimax fits of the relative error. In float32 all are within 5e-7 of the true value.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from workbench._arithmetic import power_of_two
from workbench.loops._ir import Value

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


def _bits(x: Value) -> Value:
    return x.bits("int32" if x.element == "float32" else "float32")


def _round(x: Value) -> Value:
    """Ties go to even."""
    size = abs(x)
    whole = (size + 2**23 - 2**23).where(size < 2**23, size)
    return _bits(_bits(whole) | _bits(x) & _SIGN)


def _floor(x: Value) -> Value:
    nearest = x.round()
    return (nearest - 1).where(nearest > x, nearest)


def _exp(x: Value) -> Value:
    below = x < 0
    scaled = _scaled_exp(x.at_most(89), _bits(x).like(_LIFT).where(below, -1), 1)
    return scaled * x.like(2.0**-_LIFT).where(below, 2)


def _exp_of_negative(x: Value) -> Value:
    """The same in fewer steps, for x up to 0."""
    return _scaled_exp(x, _LIFT, 2.0**-_LIFT)


def _scaled_exp(x: Value, lift: Value | int, factor: float) -> Value:
    """As 2^(n + lift) e^r times the factor. Without the lift, 2^n has no normal float32 at either end of the range.

    At the lower bound the power's bits are all 0. So what a mask hides gives 0 without underflowing, which is slow.
    """
    x = x.at_least(-(127 + _LIFT) * math.log(2))
    shifted = x.times_plus(math.log2(math.e), _ROUNDER)
    n = shifted - _ROUNDER
    r = n.times_plus(-_LN2_LOW, n.times_plus(-_LN2_HIGH, x))
    power = _bits((_bits(shifted) + (lift + 127)) << 23)
    return _polynomial(r, [factor / math.factorial(degree) for degree in range(7)]) * power


def _log(x: Value) -> Value:
    """As n ln 2 + ln m, with m near 1, by the series of atanh."""
    tiny = x < 2.0**-126
    bits = _bits((x * 2**24).where(tiny, x))
    n = (bits - 0x3F3504F3) >> 23  # the bits of the root of a half
    m = _bits(bits - (n << 23))
    s = (m - 1) / (m + 1)
    series = s * _polynomial(s * s, [2 / odd for odd in range(1, 10, 2)])
    result = (n - 24).where(tiny, n).to("float32").times_plus(math.log(2), series).where(x < math.inf, x)
    return result.where(x > 0, x.like(-math.inf).where(x.equals(0), math.nan))


def _log1p(x: Value) -> Value:
    """The quotient makes up for what the sum rounds away."""
    y = x + 1
    return x.where(y.equals(1) | y.equals(math.inf), y.log() * (x / (y - 1)))


def _sigmoid(x: Value) -> Value:
    small = _exp_of_negative(-abs(x))
    return small.where(x < 0, 1) / (1 + small)


def _odd_rational(x: Value, above: Sequence[float], below: Sequence[float]) -> Value:
    """Both fits pass 1 before their arguments' bounds, so they end at exactly 1."""
    return (x * _polynomial(x * x, above) / _polynomial(x * x, below)).clamp(-1, 1)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    return functools.reduce(
        lambda total, each: total.times_plus(x, each), coefficients[-2::-1], x.like(coefficients[-1])
    )


def _from_float16(x: Value) -> Value:
    size, sign = (x.to("int32") & 0x7FFF) << 13, (x.to("int32") & 0x8000) << 16
    normal = size + size.like(224 << 23).where(size >= 31 << 23, 112 << 23)  # an infinity's exponent stays all ones
    denormal = _bits(_bits(size + (113 << 23)) - 2.0**-14)
    return _bits(denormal.where(size < 1 << 23, normal) | sign)


def _to_float16(x: Value) -> Value:
    """Ties go to even. Adding a half leaves a denormal's digits in the low bits."""
    size = _bits(abs(x))
    normal = ((size + ((size >> 13 & 1) + (0xFFF - (112 << 23)))) >> 13).at_most(0x7C00)
    finite = (_bits(abs(x) + 0.5) - (126 << 23)).where(size < 113 << 23, normal)
    return (size.like(0x7E00).where(x.is_nan(), finite) | _bits(x) >> 16 & 0x8000).to("uint16")


def _to_bfloat16(x: Value) -> Value:
    rounded = _bits(x) + ((_bits(x) >> 16 & 1) + 0x7FFF)
    return ((_bits(x) | 1 << 22).where(x.is_nan(), rounded) >> 16).to("uint16")


def _round_to(name: str, x: Value) -> Value:
    return x.apply(f"to_{name}", element="uint16").apply(f"from_{name}", element="float32")


def _fold(op: str, x: Value) -> Value:
    if (half := x.lanes // 2) == 0:
        return x.lane(0)
    folded = _fold(op, x.pick(range(half)).apply(op, x.pick(range(half, 2 * half))))
    return folded.apply(op, x.lane(2 * half)) if x.lanes % 2 else folded


def _transpose(*rows: Value) -> list[Value]:
    lanes, count = power_of_two(max(rows[0].lanes, len(rows))), power_of_two(len(rows))
    vectors, half = [row.resized(lanes) for row in (*rows, *[rows[-1]] * (count - len(rows)))], count // 2
    zipped = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
    for _ in range(count.bit_length() - 1):  # each perfect shuffle rotates an element's index by one bit
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [a.shuffle(z, part) for a, z in pairs for part in (zipped[:lanes], zipped[lanes:])]
    starts = (divmod(column * count, lanes) for column in range(rows[0].lanes))
    return [vectors[vector].pick(range(start, start + len(rows))) for vector, start in starts]


FUNCTIONS: dict[str, Callable[..., Value | list[Value]]] = {
    "abs": lambda x: _bits(_bits(x) & ~_SIGN),
    "erf": lambda x: _odd_rational(x.clamp(-4.3, 4.3), *_ERF),
    "exp": _exp,
    "exp_of_negative": _exp_of_negative,
    "floor": _floor,
    "from_bfloat16": lambda x: _bits(x.to("int32") << 16),
    "from_float16": _from_float16,
    "largest_lane": functools.partial(_fold, "max"),
    "least_lane": functools.partial(_fold, "min"),
    "log": _log,
    "log1p": _log1p,
    "nearest": lambda x: _bits(x.like(-(2.0**22)).at_least(x) + _ROUNDER) - _ROUNDER_BITS,
    "negate": lambda x: _bits(_bits(x) ^ _SIGN),
    "round": _round,
    **{f"round_to_{name}": functools.partial(_round_to, name) for name in ("bfloat16", "float16")},
    "sigmoid": _sigmoid,
    "sum_of_lanes": functools.partial(_fold, "+"),
    "tanh": lambda x: _odd_rational(x.clamp(-11, 11), *_TANH),
    "to_bfloat16": _to_bfloat16,
    "to_float16": _to_float16,
    "transpose": _transpose,
}
LONG_FUNCTIONS = ("erf", "exp", "exp_of_negative", "log", "log1p", "sigmoid", "tanh")  # of about 16 instructions
