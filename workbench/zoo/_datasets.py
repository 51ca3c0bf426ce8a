"""Labelled pictures, as feeds."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from workbench._errors import WorkbenchError, check_choice
from workbench._files import bundled
from workbench.zoo import _fashion

FASHION_DATA = "fashion-mnist"


class Dataset:
    """An iterable of feeds, one picture in each, with a label for each. A slice of it is a dataset too.

    Get one from `wb.zoo.dataset`.
    """

    def __init__(
        self,
        pictures: np.ndarray,
        labels: np.ndarray,
        classes: Sequence[str],
        to_feed: Callable[[np.ndarray], dict[str, np.ndarray]],
    ) -> None:
        self.pictures = pictures
        self.labels = labels
        self.classes = classes
        self._to_feed = to_feed

    def __len__(self) -> int:
        return len(self.pictures)

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        return (self._to_feed(picture[None]) for picture in self.pictures)

    def __getitem__(self, part: slice) -> Dataset:
        if not isinstance(part, slice):
            raise WorkbenchError("A dataset takes slices, as in data[:100]. For one feed, use next(iter(data)).")
        return Dataset(self.pictures[part], self.labels[part], self.classes, self._to_feed)

    def __repr__(self) -> str:
        return f"<Dataset: {len(self):,} pictures in {len(self.classes)} classes>"


def dataset(name: str, split: str = "test") -> Dataset:
    """ "fashion-mnist", whose splits are "test" (1,000 pictures) and "calibration" (500 others)."""
    check_choice("dataset", name, [FASHION_DATA])
    check_choice("split", split, ["test", "calibration"])
    with np.load(bundled("datasets") / f"{name}.npz", allow_pickle=False) as file:
        pictures, labels = file[f"{split}_pictures"], file[f"{split}_labels"].astype(np.int64)
    return Dataset(pictures, labels, _fashion.CLASSES, lambda batch: {"image": _fashion.preprocess(batch)})
