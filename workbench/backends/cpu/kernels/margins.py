"""Skipping the taps of a convolution of bytes that read its padding. On a map of 7x7 they are a sixth of the work.

A tile's rows need not be neighbours. So the pixels along one edge of the image are put in tiles together, and each tile
has a mask of the taps that any of its pixels needs.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from workbench._arithmetic import ceil_div
from workbench.graph._window import Axis

_WORTH = 0.02  # of the work
_MOST_TAPS, _MOST_ROWS = 31, 2**15  # a mask is an int32, and the order is part of the code
_FEWEST_WORDS = 8  # of a tap, to pay for a branch


@dataclass(frozen=True)
class Margins:
    order: np.ndarray  # the rows of each tile
    masks: np.ndarray
    words: int  # of a tap
    saved: float  # of the work

    @classmethod
    def of(cls, axes: Sequence[Axis], rows: int, depth: int, lines: int, blocks: int) -> Margins | None:
        """None where they would not pay. A row stays within its block, and so with its thread."""
        taps = math.prod(axis.taps for axis in axes)
        words, ragged = divmod(depth, 4 * taps)
        if ragged or words < _FEWEST_WORDS or taps > _MOST_TAPS or rows > _MOST_ROWS:
            return None
        needs = functools.reduce(np.kron, map(_inside, axes))
        needs = np.tile(needs, (rows // len(needs), 1))
        masks, tiles = needs @ (1 << np.arange(taps)), ceil_div(rows, lines)
        ends = np.minimum(np.arange(blocks + 1) * tiles // blocks * lines, rows)
        order = np.concatenate([first + _sorted(masks[first:stop], lines) for first, stop in itertools.pairwise(ends)])
        order = np.pad(order, (0, -rows % lines), "edge").reshape(tiles, lines)
        saved = float(1 - needs[order].any(1).mean())
        return cls(order, np.bitwise_or.reduce(masks[order], 1), words, saved) if saved >= _WORTH else None


def _inside(axis: Axis) -> np.ndarray:
    """For each output and each tap, 1 if that reads the image."""
    positions = np.add.outer(np.arange(axis.outputs) * axis.stride, axis.offsets)
    return ((positions >= 0) & (positions < axis.extent)).astype(int)


def _sorted(masks: np.ndarray, lines: int) -> np.ndarray:
    """Each edge's whole tiles, and then the other rows in their own order. A corner can join either of its edges."""
    free, tiles = np.ones(len(masks), bool), []
    for mask in sorted(set(masks.tolist()), key=lambda mask: (mask.bit_count(), mask))[:-1]:
        fitting = np.flatnonzero(free & (masks & ~mask == 0))
        fitting = fitting[np.argsort(masks[fitting] != mask, kind="stable")]
        tiles.append(taken := np.sort(fitting[: len(fitting) - len(fitting) % lines]))
        free[taken] = False
    return np.concatenate([*tiles, np.flatnonzero(free)])
