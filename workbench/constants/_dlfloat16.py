"""DLFloat16, the number format of IBM's NNPA accelerator: a sign, 6 bits of exponent and 9 of fraction.

It has no subnormals, and one code for both infinity and NaN. The rules are those of onnx-mlir's converter.
"""

from __future__ import annotations

import functools

import numpy as np

LARGEST = np.float32(8_573_157_376)
_NINF = 0x7FFF
_DROPPED_BITS = 14  # float32's fraction has 23
_REBIAS = (127 - 31) << 9
_BLOCK = 2**15  # elements: all the temporaries stay in the cache


def encode(values: np.ndarray) -> tuple[np.ndarray, int]:
    """Big-endian codes for float32 values, and how many of those were clamped to ±LARGEST, infinities included.

    Rounding is to nearest, with ties away from zero.
    """
    flat, largest = np.ravel(values), LARGEST.view(np.int32)
    codes, clamped = np.empty(len(flat), ">u2"), 0
    for start in range(0, len(flat), _BLOCK):
        block = flat[start : start + _BLOCK]
        bits = block.view(np.int32)
        magnitude = bits & 0x7FFFFFFF
        if magnitude.max() > largest:
            nan = np.isnan(block)
            clamped += int(np.count_nonzero((magnitude > largest) & ~nan))
            magnitude = np.where(nan, (_NINF + _REBIAS) << _DROPPED_BITS, np.minimum(magnitude, largest))
        magnitude += 2 ** (_DROPPED_BITS - 1) - (_REBIAS << _DROPPED_BITS)
        magnitude >>= _DROPPED_BITS
        codes[start : start + _BLOCK] = np.maximum(magnitude, 0, out=magnitude) | ((bits >> 16) & 0x8000)
    return codes.reshape(values.shape), clamped


def decode(codes: np.ndarray) -> np.ndarray:
    return _values()[codes]


@functools.cache
def _values() -> np.ndarray:
    positive = ((np.arange(2**15, dtype=np.int32) + _REBIAS) << _DROPPED_BITS).view(np.float32)
    positive[[0, _NINF]] = 0, np.nan
    return np.concatenate([positive, -positive])
