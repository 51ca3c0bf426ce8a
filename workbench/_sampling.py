"""Choosing some of the data where there is too much: evenly from all of it, and always alike."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from workbench._dataset import Dataset, Feed
from workbench._progress import progress

# A stream may have no end. It is read for so many items, or for so many times the bytes that are kept.
MOST_STREAMED, _MOST_TIMES = 2**16, 32

Keep = Callable[[Any, int], Feed]  # checks and copies an item. Its number, from 1, is for messages


class Sample(list[Feed]):
    """Feeds from all over the data, in an order in which the first few are from all over it too."""

    def __init__(self, feeds: Iterable[Feed], offered: int, ended: bool = True) -> None:
        super().__init__(feeds)
        self.offered, self.ended = offered, ended  # a stream that had not ended has more than it offered


def sample(data: Iterable[Any], most_bytes: int, keep: Keep) -> Sample:
    """As many feeds as it takes to pass `most_bytes`, and the same ones from a list, a dataset or a generator.

    Of a list or a dataset, only those are read.
    """
    if not isinstance(data, Sequence | Dataset):
        return _of_stream(data, most_bytes, keep)
    chosen = Sample([], data.offered, data.ended) if isinstance(data, Sample) else Sample([], len(data))
    order = range(len(data)) if isinstance(data, Sample) else map(int, spread(len(data)))
    for index in progress("Reading samples", order):
        chosen.append(keep(data._batch([index]) if isinstance(data, Dataset) else data[index], index + 1))
        if (most_bytes := most_bytes - bytes_of(chosen[-1])) < 0:
            break
    return chosen


def spread(count: int) -> np.ndarray:
    """The numbers below `count`, in an order whose every beginning covers them evenly."""
    return np.argsort(_ranks(count)[:count])


def so_many_of(used: int, offered: int, ended: bool = True) -> str:
    if not ended:
        return f"{used:,} of the first {offered:,}"
    return f"{used:,}" if used == offered else f"{used:,} of {offered:,}"


def bytes_of(feeds: Any) -> int:
    return sum(getattr(array, "nbytes", 0) for array in feeds.values()) if isinstance(feeds, Mapping) else 0


def _ranks(count: int) -> np.ndarray:
    """For at least `count` places. The best two lie one in each half, the best four one in each quarter, and so on.

    So sorted classes each get their share. Within its part each lies at random, since a stride could fall in step
    with classes that take turns.
    """
    ranks, rng = np.zeros(1, np.int32), np.random.default_rng(0)
    while (size := len(ranks)) < max(count, MOST_STREAMED):
        later = size * rng.integers(2, size=size, dtype=np.int32)
        ranks = np.stack([ranks + later, ranks + size - later], axis=1).ravel()
    return ranks


def _of_stream(data: Iterable[Any], most_bytes: int, keep: Keep) -> Sample:
    """It holds the best ranked so far, on a heap with the worst of them on top."""
    total = len(data) if isinstance(data, Sized) else None
    ranks, items = _ranks(total or 0), iter(data)
    heap, held, read, offered = list[tuple[int, Feed]](), 0, 0, 0
    for offered, item in enumerate(progress("Reading samples", itertools.islice(items, len(ranks)), total=total), 1):
        merit = -int(ranks[offered - 1])
        if held <= most_bytes or merit > heap[0][0]:
            heapq.heappush(heap, (merit, item := keep(item, offered)))
            held += bytes_of(item)
            while held - bytes_of(heap[0][1]) > most_bytes:
                held -= bytes_of(heapq.heappop(heap)[1])
        if (read := read + bytes_of(item)) > _MOST_TIMES * most_bytes and total is None:
            break
    return Sample((feeds for _, feeds in sorted(heap, reverse=True)), offered, next(items, None) is None)
