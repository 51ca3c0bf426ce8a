"""Comparisons of times, in words. They read the same medians and quartiles that tables and figures show."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from workbench._timing import QUARTILES, speedup

Row = Mapping[str, Any]


def fastest(rows: Iterable[Row], keys: Sequence[str] = QUARTILES) -> Row:
    return min(rows, key=lambda row: row[keys[1]])


def compared(row: Row, baseline: Row, name: str, keys: Sequence[str] = QUARTILES) -> str:
    """Completes "It runs ...", for `row` and the baseline of that name."""
    ratio = speedup(row, baseline, keys)
    if ratio.is_open:
        return f"level with {name} (within the noise)"
    return f"at {ratio.value:.{2 if ratio.value < 1.2 else 1}f}x the speed of {name}"


def level_with(best: Row, rows: Iterable[Row], label: str, keys: Sequence[str] = QUARTILES) -> str:
    """What to add to a claim that `best` is the fastest, if noise leaves that open."""
    others = [row for row in rows if row[label] != best[label] and speedup(best, row, keys).is_open]
    if len(others) == 1:
        return f" (or, within the noise, '{others[0][label]:.50}')"
    return f" (or, within the noise, {len(others)} others)" * bool(others)
