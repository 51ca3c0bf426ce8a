"""Other views of the same pictures."""

from __future__ import annotations

import numpy as np

AUGMENTATIONS = ("shift", "mirror")
_SHIFT = 1 / 14  # of a side, at most


def augmented(batch: np.ndarray, ways: list[str], rng: np.random.Generator) -> np.ndarray:
    """Of [N, C, H, W] or [N, H, W, C]. A shift repeats the edge, and half of the pictures are mirrored."""
    if not ways or not is_pictures(batch):
        return batch
    axes = (1, 2) if batch.shape[1] <= 4 else (0, 1)
    result = np.empty_like(batch)
    for index, picture in enumerate(batch):
        for axis in axes:
            side = picture.shape[axis]
            most = round(side * _SHIFT) * ("shift" in ways)
            places = np.clip(np.arange(side) + rng.integers(-most, most + 1), 0, side - 1)
            mirrors = "mirror" in ways and axis == axes[1] and rng.random() < 0.5
            picture = picture.take(places[::-1] if mirrors else places, axis)
        result[index] = picture
    return result


def is_pictures(batch: np.ndarray) -> bool:
    return batch.ndim == 4 and (batch.shape[1] <= 4) != (batch.shape[3] <= 4)
