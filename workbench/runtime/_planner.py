"""Laying buffers out in one block, so that those that are never alive together share memory."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from workbench.backends._memory import aligned
from workbench.backends._stage import Lifetime, live_bytes
from workbench.graph._sizes import enough_for, is_symbolic, typical


def place(buffers: Sequence[Lifetime]) -> tuple[list[int], int]:
    """Aligned offsets such that buffers alive together never overlap, and the total size.

    No plan is smaller than the peak of live bytes, and finding the smallest is NP-hard. So a few orders are tried
    until one reaches that peak.
    """
    if not buffers:
        return [], 0
    if is_symbolic(*(buffer.size for buffer in buffers)):
        return _in_shelves(buffers)
    # Sizes are Python's integers: a graph may claim more bytes than 64 bits can count.
    sizes = [aligned(buffer.size) for buffer in buffers]
    first, last = np.array([(buffer.first, buffer.last) for buffer in buffers]).T
    live = live_bytes([Lifetime(b.name, size, b.first, b.last) for b, size in zip(buffers, sizes, strict=True)])
    pressure = np.argsort(np.argsort(live, kind="stable"))
    orders = (
        lambda i: -sizes[i],
        lambda i: (-pressure[first[i] : last[i] + 1].max(), -sizes[i]),  # those of the fullest moments first
        lambda i: (first[i] - last[i], -sizes[i]),
        lambda i: first[i],
    )
    plans = []
    for key in orders:
        plans.append(_first_fit(sorted(range(len(buffers)), key=key), sizes, first, last))
        if plans[-1][1] == max(live):
            break
    return min(plans, key=lambda plan: plan[1])


def _in_shelves(buffers: Sequence[Lifetime]) -> tuple[list[int], int]:
    """For symbolic sizes. Buffers that are never alive together share a shelf, which is as large as any of them.
    Each takes the one that it would enlarge least, so that those that grow alike go together."""
    sizes, busy, chosen = list[int](), list[int](), [0] * len(buffers)
    for index, buffer in sorted(enumerate(buffers), key=lambda pair: -typical(pair[1].size)):
        steps = (2 << buffer.last) - (1 << buffer.first)  # a bit for each
        free = (at for at, taken in enumerate(busy) if not taken & steps)
        if (shelf := min(free, key=lambda at: _growth(sizes[at], buffer.size), default=len(sizes))) == len(sizes):
            sizes, busy = [*sizes, 0], [*busy, 0]
        sizes[shelf], busy[shelf], chosen[index] = enough_for([sizes[shelf], buffer.size]), busy[shelf] | steps, shelf
    *starts, end = itertools.accumulate(map(aligned, sizes), initial=0)
    return [starts[shelf] for shelf in chosen], end


@functools.lru_cache(1024)
def _growth(shelf: int, size: int) -> int:
    return typical(enough_for([shelf, size])) - typical(shelf)


def _first_fit(order: list[int], sizes: list[int], first: np.ndarray, last: np.ndarray) -> tuple[list[int], int]:
    offsets, placed = [0] * len(sizes), np.zeros(len(sizes), bool)
    for index in order:
        neighbours = np.flatnonzero(placed & (first <= last[index]) & (last >= first[index])).tolist()
        offset = 0
        for other in sorted(neighbours, key=offsets.__getitem__):
            if offset + sizes[index] <= offsets[other]:
                break
            offset = max(offset, offsets[other] + sizes[other])
        offsets[index], placed[index] = offset, True
    return offsets, max(offset + size for offset, size in zip(offsets, sizes, strict=True))
