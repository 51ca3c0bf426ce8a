"""The bundled pictures."""

from __future__ import annotations

import numpy as np

from workbench._dataset import Dataset
from workbench._errors import check_choice
from workbench._files import bundled
from workbench.zoo import _fashion

FASHION_DATA = "fashion-mnist"


def dataset(name: str, split: str = "test") -> Dataset:
    """ "fashion-mnist", whose splits are "test" (1,000 pictures) and "calibration" (500 others)."""
    check_choice("dataset", name, [FASHION_DATA])
    check_choice("split", split, ["test", "calibration"])
    with np.load(bundled("datasets") / f"{name}.npz", allow_pickle=False) as file:
        pictures, labels = file[f"{split}_pictures"], file[f"{split}_labels"]
    return fashion_dataset(pictures, labels)


def fashion_dataset(pictures: np.ndarray, labels: np.ndarray) -> Dataset:
    return Dataset(
        pictures, labels.astype(np.int64), _fashion.CLASSES, lambda batch: {"image": _fashion.preprocess(batch)}
    )
