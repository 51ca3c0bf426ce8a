"""The tensor-core product. Tensor cores take signed bytes, so other numbers are shifted or widened in registers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_MOST_BATCHES = 65535  # of one launch


@dataclass(frozen=True)
class Factor:
    """[batch, row, column]. On the left it has a zero point for each row. On the right its parameters have a row for
    each group."""

    numbers: Tensor  # int8 or uint8, with any strides
    scale: Tensor | None = None
    zero: Tensor | None = None
    nibbles: bool = False  # `numbers` has half the rows, with an even row in the low nibble, and their sign in its type


@triton.jit
def product_kernel(  # type: ignore[no-untyped-def]
    a, b, y, zero_a, zero_b, scale_b,
    M, N, K, group,
    a_batch, a_row, a_inner, b_batch, b_inner, b_column, own_batch, own_row,
    zero_batch, zero_group, zero_column, scale_batch, scale_group, scale_column,
    SHIFT_A: tl.constexpr, SHIFT_B: tl.constexpr, NIBBLES: tl.constexpr,
    ZERO_A: tl.constexpr, ZERO_B: tl.constexpr, SCALED: tl.constexpr,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    tiles_m, batch = tl.cdiv(M, TILE_M), tl.program_id(1).to(tl.int64)
    rows = (tl.program_id(0) % tiles_m).to(tl.int64) * TILE_M + tl.arange(0, TILE_M)
    columns = (tl.program_id(0) // tiles_m).to(tl.int64) * TILE_N + tl.arange(0, TILE_N)
    a += batch * a_batch + rows[:, None] * a_row
    b += batch * b_batch + columns[:, None] * b_column
    own_zeros = tl.zeros((TILE_M,), tl.int32) - SHIFT_A
    if ZERO_A:
        own_zeros += tl.load(zero_a + batch * own_batch + rows * own_row, rows < M, 0).to(tl.int32)
    zero_b += batch * zero_batch
    scale_b += batch * scale_batch

    total = tl.zeros((TILE_M, TILE_N), tl.float32 if SCALED else tl.int32)
    for first in range(0, K, group):
        stop = tl.minimum(first + group, K)
        sums = tl.zeros((TILE_M, TILE_N), tl.int32)
        row_sums, column_sums = tl.zeros((TILE_M,), tl.int32), tl.zeros((TILE_N,), tl.int32)
        for start in range(first, stop, TILE_K):
            inner = start + tl.arange(0, TILE_K).to(tl.int64)
            inside = inner[None, :] < stop
            left = tl.load(a + inner[None, :] * a_inner, (rows[:, None] < M) & inside, SHIFT_A)
            left = (left.to(tl.int16) - SHIFT_A).to(tl.int8)
            if NIBBLES:
                pairs = start // 2 + tl.arange(0, TILE_K // 2).to(tl.int64)
                packed = tl.load(b + pairs[None, :] * b_inner, (columns[:, None] < N) & (2 * pairs[None, :] < stop), 0)
                right = tl.where(inside, tl.interleave(packed << 4 >> 4, packed >> 4), 0).to(tl.int8)
            else:
                right = tl.load(b + inner[None, :] * b_inner, (columns[:, None] < N) & inside, SHIFT_B)
                right = (right.to(tl.int16) - SHIFT_B).to(tl.int8)
            sums = tl.dot(left, tl.trans(right), sums, out_dtype=tl.int32)
            if ZERO_A or SHIFT_A:
                column_sums += tl.sum(right.to(tl.int32), 1)
            if ZERO_B or SHIFT_B:
                row_sums += tl.sum(left.to(tl.int32), 1)

        at, present = first // group, columns < N
        sums -= own_zeros[:, None] * column_sums[None, :]
        if ZERO_B or SHIFT_B:
            zeros = tl.zeros((TILE_N,), tl.int32) - SHIFT_B
            if ZERO_B:
                zeros += tl.load(zero_b + at * zero_group + columns * zero_column, present, 0).to(tl.int32)
            sums -= zeros[None, :] * (row_sums - (stop - first) * own_zeros)[:, None]
        if SCALED:
            scales = tl.load(scale_b + at * scale_group + columns * scale_column, present, 0)
            total += sums.to(tl.float32) * scales[None, :]
        else:
            total += sums
    tl.store(
        y + (batch * M + rows[:, None]) * N + columns[None, :], total, (rows[:, None] < M) & (columns[None, :] < N)
    )


def constants_for(a: Factor, b: Factor, group: int) -> dict[str, Any]:
    """What a kernel is specialised to. Ragged edges are masked, so nothing needs padding."""
    return {
        "SHIFT_A": 128 * (a.numbers.dtype == torch.uint8),
        "SHIFT_B": 128 * (b.numbers.dtype == torch.uint8 and not b.nibbles),
        "NIBBLES": b.nibbles,
        "ZERO_A": a.zero is not None,
        "ZERO_B": b.zero is not None,
        "SCALED": b.scale is not None,
        "TILE_M": 16 if a.numbers.shape[-2] <= 16 else 64,
        "TILE_N": 64,
        "TILE_K": 32 if group <= 32 else 64 if group <= 64 else 128,
    }


def product(a: Factor, b: Factor, group: int | None = None) -> Tensor:
    """Of batches of matrices less their zero points: int32, or float32 if the right one has scales."""
    (batches, rows, depth), columns = a.numbers.shape, b.numbers.shape[-1]
    y = a.numbers.new_empty((batches, rows, columns), dtype=torch.int32 if b.scale is None else torch.float32)
    zero_a, zero_b, scale = (y if x is None else x for x in (a.zero, b.zero, b.scale))  # one that is absent is not read
    strides = *a.numbers.stride(), *b.numbers.stride(), *zero_a.stride()[:2], *zero_b.stride(), *scale.stride()
    given = constants_for(a, b, group or depth)
    tiles = triton.cdiv(rows, given["TILE_M"]) * triton.cdiv(columns, given["TILE_N"])
    for parts in zip(*(x.split(_MOST_BATCHES) for x in (a.numbers, b.numbers, y, zero_a, zero_b, scale)), strict=True):
        product_kernel[tiles, len(parts[0])](*parts, rows, columns, depth, group or depth, *strides, **given)
    return y


def packed(matrices: Tensor) -> Tensor:
    """4-bit numbers, a byte each, as those of a Factor with nibbles. The inner axis is the dense one."""
    rows = torch.nn.functional.pad(matrices.mT, (0, matrices.shape[-2] % 2))
    return (rows[..., ::2] & 15 | rows[..., 1::2] << 4).contiguous().mT
