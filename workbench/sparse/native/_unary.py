"""Operators on one sparse array, which keep its number of entries."""

from __future__ import annotations

from workbench.backends.cpu._objects import TargetBuilder
from workbench.loops._ir import Pointer, Value
from workbench.sparse.native._routine import routine


@routine
def relu(b: TargetBuilder, data: Pointer, count: Value, out: Pointer) -> None:
    whole = count - count % b.target.lanes
    for first, last, lanes in ((0, whole, b.target.lanes), (whole, count, 1)):
        for e in b.range(first, last, lanes):
            (out + e).store((data + e).load(lanes).at_least(0))


@routine
def scale(
    b: TargetBuilder,
    data: Pointer,
    indices: Pointer,
    count: Value,
    gain: Pointer,
    shift: Pointer,
    out: Pointer,
    *,
    area: int,
) -> None:
    for e in b.range(0, count):
        channel = (indices + e).integer() // area
        (out + e).store((data + e).load(1).times_plus((gain + channel).load(1), (shift + channel).load(1)))


@routine
def flatten(
    b: TargetBuilder,
    indices: Pointer,
    indptr: Pointer,
    rows: Value,
    old: Value,
    new: Value,
    columns: Pointer,
    counts: Pointer,
) -> None:
    """From rows of `old` columns to rows of `new`. The entries keep their order, and each new row's are counted."""
    for row in b.range(0, rows):
        for e in b.range((indptr + row).integer(), (indptr + row + 1).integer()):
            key = row * old + (indices + e).integer()
            (columns + e).store_integer(key % new)
            (counts + key // new).store_integer((counts + key // new).integer() + 1)


@routine
def count_columns(b: TargetBuilder, indices: Pointer, count: Value, counts: Pointer) -> None:
    for e in b.range(0, count):
        own = counts + (indices + e).integer()
        own.store_integer(own.integer() + 1)


@routine
def transpose(
    b: TargetBuilder,
    data: Pointer,
    indices: Pointer,
    indptr: Pointer,
    rows: Value,
    free: Pointer,
    values: Pointer,
    lines: Pointer,
) -> None:
    """A counting sort. `free` has the start of each column, and is left with their ends."""
    for row in b.range(0, rows):
        for e in b.range((indptr + row).integer(), (indptr + row + 1).integer()):
            own = free + (indices + e).integer()
            own.store_integer((place := own.integer()) + 1)
            (values + place).store((data + e).load(1))
            (lines + place).store_integer(row)
