"""Pictures, as feeds."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from workbench._errors import WorkbenchError

Feed = dict[str, np.ndarray]


class Dataset:
    """An iterable of feeds, one picture in each. A slice of it is a dataset too.

    Get one from `wb.zoo.dataset` or `wb.zoo.pictures`. `labels` is None for pictures that have none.
    """

    def __init__(
        self,
        pictures: np.ndarray,  # their pixels, or their paths
        labels: np.ndarray | None,
        classes: Sequence[str],
        to_feed: Callable[[np.ndarray], Feed],
        open_ended: bool = False,  # the labels are class numbers, and the model's highest need not be among them
    ) -> None:
        self.pictures = pictures
        self.labels = labels
        self.classes = classes
        self._to_feed, self._open_ended = to_feed, open_ended

    def __len__(self) -> int:
        return len(self.pictures)

    def __iter__(self) -> Iterator[Feed]:
        return (self._batch([index]) for index in range(len(self)))

    def __getitem__(self, part: slice) -> Dataset:
        if not isinstance(part, slice):
            raise WorkbenchError("A dataset takes slices, as in data[:100]. For one feed, use next(iter(data)).")
        return self._part(part)

    def __repr__(self) -> str:
        classes = "with no labels" if self.labels is None else f"in {len(self.classes):,} classes"
        return f"<Dataset: {len(self):,} pictures {classes}>"

    def _part(self, chosen: slice | np.ndarray) -> Dataset:
        part = copy.copy(self)
        part.pictures, part.labels = self.pictures[chosen], None if self.labels is None else self.labels[chosen]
        return part

    def _batch(self, indices: Iterable[int]) -> Feed:
        return self._to_feed(self.pictures[list(indices)])


def labels_of(data: Any) -> np.ndarray:
    if not isinstance(data, Dataset) or not len(data) or data.labels is None:
        raise WorkbenchError(f"data must be a wb.zoo.Dataset with labelled pictures in it, not {data!r:.200}.")
    return data.labels


def check_scores(name: str, count: int, data: Dataset) -> None:
    if count < len(data.classes) or (count > len(data.classes) and not data._open_ended):
        raise WorkbenchError(
            f"'{name}' has {count} scores, but the data has {len(data.classes)} classes. "
            "For your own pictures, give all of the model's as classes=."
        )
