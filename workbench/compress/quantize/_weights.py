"""Rounding a weight onto a symmetric grid. Zero is always on the grid, and a zero weight stays there."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from onnx_ir import DataType

from workbench.graph._quantisation import bounds_of

_SHRINKS = (1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4)  # with 4 bits, clipping a few weights buys finer steps for the rest
_DAMPING, _BLOCK = 0.01, 128


@dataclass(frozen=True)
class Grid:
    dtype: DataType
    group: int | None = None  # inputs that share a scale, if not all of them
    per_channel: bool = True
    # Without VNNI, x86 runtimes add each two products of bytes in 16 bits, which saturates beyond 255 * 128. So the
    # weights of inputs 2k and 2k + 1 keep to 128 between them. That costs under half of the bit that 7 bits would.
    # Our kernels add such pairs from several words before they widen them, and those then share the bound.
    bounded_words: int = 0

    def scales(self, matrix: np.ndarray, importance: np.ndarray | None = None) -> np.ndarray:
        """[output channel or 1, group or 1], for a matrix with a row for each channel."""
        shape = (len(matrix), -1, self.group or matrix.shape[1]) if self.per_channel else (1, 1, -1)
        groups, (low, high) = matrix.reshape(shape), bounds_of(self.dtype)
        widest = np.maximum(groups.max(-1) / high, groups.min(-1) / low)
        if self.bounded_words:
            pairs = np.abs(matrix[:, :-1:2] + matrix[:, 1::2]).reshape(*widest.shape, -1)
            widest = np.maximum(widest, pairs.max(-1, initial=0) / high)  # rounding both adds at most 1
        for sign in (1, -1) * (self.bounded_words > 1):
            sums = _added_together(matrix, sign, self.bounded_words)[1]
            widest = np.maximum(widest, sums.reshape(*widest.shape, -1).max(-1) / (high - 1))
        has_size = widest >= np.finfo(np.float32).tiny * 4
        widest = np.where(has_size, widest, np.median(widest[has_size]) if has_size.any() else np.float32(1))
        if self.dtype.bitwidth > 4:
            return widest
        weights = np.broadcast_to(np.float32(1) if importance is None else importance, matrix.shape).reshape(shape)

        def error(scales: np.ndarray) -> np.ndarray:
            missed = (self.nearest(steps := groups / scales[..., None]) - steps) * (scales / widest)[..., None]
            return np.einsum("ijk,ijk,ijk->ij", missed, missed, weights)

        return widest * np.array(_SHRINKS, np.float32)[np.argmin([error(widest * each) for each in _SHRINKS], axis=0)]

    def nearest(self, steps: np.ndarray) -> np.ndarray:
        return np.clip(np.rint(steps), *bounds_of(self.dtype))


@dataclass(frozen=True)
class Rounded:
    grid: Grid
    numbers: np.ndarray  # int8, with a row for each output channel
    scales: np.ndarray

    def matrix(self) -> np.ndarray:
        return self.numbers * _for_each(self.scales, self.numbers)


def rounded(matrix: np.ndarray, grid: Grid, moments: np.ndarray | None, least: np.ndarray) -> Rounded:
    """To the nearest, or, given the inputs' second moments, so that the errors cancel in the layer's result.

    No channel's scale is below its number in `least`.
    """
    scales = grid.scales(matrix, None if moments is None else moments.diagonal().astype(np.float32))
    scales = np.maximum(scales, least[:, None] if grid.per_channel else least.max()).astype(np.float32)
    steps = _for_each(scales, matrix)
    numbers = grid.nearest(matrix / steps) if moments is None else _compensated(matrix, steps, grid, moments)
    if grid.bounded_words and moments is not None:  # making up for others can take a pair past its bound
        sums = numbers[:, :-1:2] + numbers[:, 1::2]
        numbers[:, 1::2] -= sums - np.clip(sums, -128, 128)
    for sign in (1, -1) * (grid.bounded_words > 1):
        parts, sums = _added_together(numbers, sign, grid.bounded_words)
        numbers -= sign * np.ceil(parts * np.maximum(sums - 128, 0) / np.maximum(sums, 1)).reshape(matrix.shape)
    return Rounded(grid, numbers.astype(np.int8), scales)


def _added_together(matrix: np.ndarray, sign: int, words: int) -> tuple[np.ndarray, np.ndarray]:
    """The sizes of the weights of one sign, and their sums over the first halves and the second of so many words."""
    parts = np.maximum(sign * matrix, 0).reshape(len(matrix), -1, words, 2, 2)
    return parts, parts.sum((2, 4), keepdims=True)


def _for_each(scales: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return np.broadcast_to(scales.repeat(matrix.shape[1] // scales.shape[1], 1), matrix.shape)


def _compensated(matrix: np.ndarray, steps: np.ndarray, grid: Grid, moments: np.ndarray) -> np.ndarray:
    """GPTQ (Frantar et al., 2022): round an input at a time, loudest first, and let the others make up for it.

    With the moments as U U' and U upper triangular, a target moves by the earlier errors times its column of U.
    """
    order = np.argsort(-moments.diagonal(), kind="stable")
    damped = moments[np.ix_(order, order)].astype(np.float64)
    damped[np.diag_indices_from(damped)] += _DAMPING * damped.diagonal().mean() or 1
    upper = np.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]
    pull = np.ascontiguousarray((upper / upper.diagonal()).T, np.float32)

    wanted, steps = matrix.T[order], steps.T[order]
    numbers, errors = np.empty_like(wanted), np.empty_like(wanted)
    for start in range(0, len(order), _BLOCK):
        block = wanted[start : start + _BLOCK] + pull[start : start + _BLOCK, :start] @ errors[:start]
        for at, target in enumerate(block, start):
            numbers[at] = grid.nearest((target + pull[at, start:at] @ errors[start:at]) / steps[at]) * (wanted[at] != 0)
            errors[at] = wanted[at] - numbers[at] * steps[at]
    return numbers[np.argsort(order)].T
