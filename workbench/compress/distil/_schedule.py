"""How long a run is, and what it is shown at each step."""

from __future__ import annotations

import functools
import itertools
import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from workbench._dataset import Dataset, Feed, labels_of
from workbench.compress._augment import augmented, mixed
from workbench.compress._pool import Pool
from workbench.runtime._examples import shapes_of

UNLABELLED_BATCH, GPU_BATCH, UNLABELLED_RATE, UNLABELLED_WAYS = 8, 64, 8e-5, ["mirror", "zoom", "mix"]
_SORTED = 16  # so many batches of samples are sorted by shape, so that more can run together


@dataclass(frozen=True)
class Schedule:
    sparsity: float
    epochs: int | None
    batch: int
    learning_rate: float
    distillation: float
    augment: list[str]
    seed: int
    minutes: float | None = None


class Views:
    """They depend on the step alone, so a resumed run equals an unbroken one."""

    def __init__(self, data: Dataset | Pool, schedule: Schedule) -> None:
        self.data, self._schedule = data, schedule
        rows = 1 if isinstance(data, Dataset) else rows_in(data[0])
        self._count = min(math.ceil(schedule.batch / rows), len(data))  # samples in a step
        self.each_step, self.steps_an_epoch = rows * self._count, len(data) // self._count
        self.together = True  # whether the model takes samples joined along their first axis
        self._order = functools.lru_cache(1)(self._shuffled)
        self._run_of = functools.lru_cache(1)(self._sorted)

    def __call__(self, step: int) -> Iterator[Feed]:
        return self._augmented(step, self.plain(step))

    def ahead(self, first: int, threads: int) -> Generator[list[Feed], None, None]:
        """Those of each step in turn, of which `threads` make the next ones meanwhile. Only the caller reads data."""
        coming = deque[Future[list[Feed]]]()
        with ThreadPoolExecutor(max(threads, 1)) as pool:
            for step in itertools.count(first):
                coming.append(pool.submit(list, self._augmented(step, list(self.plain(step)))))
                if len(coming) > threads:
                    yield coming.popleft().result()

    def plain(self, step: int) -> Iterator[Feed]:
        if isinstance(self.data, Dataset):
            yield self.data._batch(self._indices(step))
            return
        for _, alike in itertools.groupby((self.data[int(index)] for index in self._indices(step)), shapes_of):
            samples = list(alike)
            yield from [joined(samples)] if self.together else samples

    def labels(self, step: int) -> np.ndarray:
        return labels_of(self.data)[self._indices(step)]

    def _augmented(self, step: int, batches: Iterable[Feed]) -> Iterator[Feed]:
        ways, rng = self._schedule.augment, np.random.default_rng([self._schedule.seed, 1, step])
        for batch in batches:
            feeds = {name: augmented(array, ways, rng) for name, array in batch.items()}
            yield mixed(feeds, rng) if "mix" in ways and self.together else feeds

    def _indices(self, step: int) -> np.ndarray:
        epoch, place = divmod(step, self.steps_an_epoch)
        return self._run_of(epoch, place // _SORTED)[place % _SORTED]

    def _shuffled(self, epoch: int) -> np.ndarray:
        order = np.random.default_rng([self._schedule.seed, 0, epoch]).permutation(len(self.data))
        return order[: self.steps_an_epoch * self._count]

    def _sorted(self, epoch: int, run: int) -> np.ndarray:
        indices, data = self._order(epoch)[run * _SORTED * self._count :][: _SORTED * self._count], self.data
        if isinstance(data, Pool) and not isinstance(data.source, Dataset):
            indices = np.array(sorted(indices, key=lambda index: sorted(shapes_of(data[int(index)]).items())))
        return indices.reshape(-1, self._count)


def joined(samples: list[Feed]) -> Feed:
    return {name: np.concatenate([feeds[name] for feeds in samples]) for name in samples[0]}


def rows_in(feeds: Feed) -> int:
    return max(len(np.atleast_1d(next(iter(feeds.values())))), 1)
