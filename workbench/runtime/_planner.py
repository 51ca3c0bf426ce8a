"""Laying buffers out in one block, so that those that are never alive together share memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from workbench.backends._memory import aligned
from workbench.backends._stage import Lifetime, live_bytes


def place(buffers: Sequence[Lifetime]) -> tuple[list[int], int]:
    """Aligned offsets such that buffers alive together never overlap, and the total size.

    No plan is smaller than the peak of live bytes, and finding the smallest is NP-hard. So a few orders are tried
    until one reaches that peak.
    """
    if not buffers:
        return [], 0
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
