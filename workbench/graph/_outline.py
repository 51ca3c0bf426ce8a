"""Which runs of a graph's nodes to fold away, so that what is left can be read, and laid out quickly."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from workbench._arithmetic import ceil_div

_SMALL, _FEWEST_HIDDEN, _LONGEST_BLOCK = 40, 8, 1000
_MOST_SHOWN, _FIRST_SHOWN, _MOST_PARTS = 160, 60, 12


@dataclass(frozen=True)
class Fold:
    """A run of nodes in running order, so that no path leaves it and comes back."""

    start: int
    stop: int
    label: str
    inside: Sequence[Fold] = ()


def folds_of(op_types: Sequence[str]) -> list[Fold]:
    """Where a block repeats, the first stays and the others fold. If too much is still left, its later parts fold."""
    tokens = np.unique(np.array(op_types, object), return_inverse=True)[1] if op_types else np.zeros(0)
    return _limited(0, len(tokens), _repeats(tokens) if len(tokens) > _SMALL else [])


def _repeats(tokens: np.ndarray) -> list[Fold]:
    found = []
    for period in range(1, min(len(tokens) // 2, _LONGEST_BLOCK) + 1):
        edges = np.flatnonzero(np.diff(np.r_[False, tokens[:-period] == tokens[period:], False])).reshape(-1, 2)
        copies = (edges[:, 1] - edges[:, 0]) // period
        worth = copies * period >= _FEWEST_HIDDEN
        found += [
            (start + period, period, n)
            for start, n in zip(edges[worth, 0].tolist(), copies[worth].tolist(), strict=True)
        ]

    hidden, folds = np.zeros(len(tokens), bool), []
    for start, period, copies in sorted(found, key=lambda each: (-each[1] * each[2], each[1])):
        if not hidden[start - period : (stop := start + period * copies)].any():
            hidden[start:stop] = True
            blocks = [
                Fold(at, at + period, f"block {n}", _limited(at, at + period, []))
                for n, at in enumerate(range(start, stop, period), 2)
            ]
            inside = _limited(start, stop, blocks if copies > 1 and period >= _FEWEST_HIDDEN else [])
            folds.append(
                Fold(start, stop, f"{copies} more of the {period} above" if period > 1 else f"{copies} more", inside)
            )
    return sorted(folds, key=lambda fold: fold.start)


def _limited(start: int, stop: int, folds: list[Fold]) -> list[Fold]:
    """These folds, and more round them if the run would show too many boxes."""
    if stop - start - sum(fold.stop - fold.start - 1 for fold in folds) <= _MOST_SHOWN:
        return folds
    within = {at for fold in folds for at in range(fold.start + 1, fold.stop)}
    boxes = [at for at in range(start, stop) if at not in within][_FIRST_SHOWN:]
    cuts = [*boxes[:: max(ceil_div(len(boxes), _MOST_PARTS), _FIRST_SHOWN)], stop]
    parts = [
        Fold(a, z, f"nodes {a + 1:,} to {z:,}", _limited(a, z, [fold for fold in folds if a <= fold.start < z]))
        for a, z in itertools.pairwise(cuts)
    ]
    return [fold for fold in folds if fold.start < cuts[0]] + parts
