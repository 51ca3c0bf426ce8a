"""Operators on one sparse array, which keep its number of entries."""

from __future__ import annotations

import math

from workbench.backends.cpu._builder import Builder, Int, Ptr
from workbench.backends.cpu.sparse._routine import routine


@routine
def relu(b: Builder, data: Ptr, count: Int, out: Ptr) -> None:
    whole = count - count % b.target.lanes
    for first, last, lanes in ((0, whole, b.target.lanes), (whole, count, 1)):
        for e in b.range(first, last, lanes):
            (out + e).store((data + e).load(lanes).clamp(b.zeros(lanes), b.floats(math.inf, lanes)))


@routine
def scale(b: Builder, data: Ptr, indices: Ptr, count: Int, gain: Ptr, shift: Ptr, out: Ptr, *, area: int) -> None:
    for e in b.range(0, count):
        channel = (indices + e).integer() // area
        (out + e).store((shift + channel).load(1).add_product((data + e).load(1), (gain + channel).load(1)))


@routine
def flatten(b: Builder, indices: Ptr, indptr: Ptr, rows: Int, old: Int, new: Int, columns: Ptr, counts: Ptr) -> None:
    """From rows of `old` columns to rows of `new`. The entries keep their order, and each new row's are counted."""
    for row in b.range(0, rows):
        for e in b.range((indptr + row).integer(), (indptr + row + 1).integer()):
            key = row * old + (indices + e).integer()
            (columns + e).store_integer(key % new)
            (counts + key // new).store_integer((counts + key // new).integer() + 1)


@routine
def count_columns(b: Builder, indices: Ptr, count: Int, counts: Ptr) -> None:
    for e in b.range(0, count):
        own = counts + (indices + e).integer()
        own.store_integer(own.integer() + 1)


@routine
def transpose(b: Builder, data: Ptr, indices: Ptr, indptr: Ptr, rows: Int, free: Ptr, values: Ptr, lines: Ptr) -> None:
    """A counting sort. `free` has the start of each column, and is left with their ends."""
    for row in b.range(0, rows):
        for e in b.range((indptr + row).integer(), (indptr + row + 1).integer()):
            own = free + (indices + e).integer()
            own.store_integer((place := own.integer()) + 1)
            (values + place).store((data + e).load(1))
            (lines + place).store_integer(row)
