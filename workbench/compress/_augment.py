"""Other views of the same pictures."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

AUGMENTATIONS = ("shift", "mirror", "zoom")
_SHIFT, _LEAST_ZOOMED = 1 / 14, 0.4  # as shares of a side


def augmented(batch: np.ndarray, ways: Collection[str], rng: np.random.Generator) -> np.ndarray:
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
        result[index] = _zoomed(picture, axes, rng) if "zoom" in ways else picture
    return result


def is_pictures(batch: np.ndarray) -> bool:
    return batch.dtype.kind == "f" and batch.ndim == 4 and (batch.shape[1] <= 4) != (batch.shape[3] <= 4)


def _zoomed(picture: np.ndarray, axes: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """A random part, enlarged linearly to the size of the whole."""
    part = rng.uniform(_LEAST_ZOOMED, 1)
    for axis in axes:
        last = picture.shape[axis] - 1
        length = last * min(1, part * rng.uniform(0.85, 1.15))
        places = rng.uniform(0, last - length) + np.linspace(0, length, last + 1)
        before = places.astype(np.intp)
        low, high = picture.take(before, axis), picture.take(np.minimum(before + 1, last), axis)
        picture = low + (high - low) * (places - before).astype(picture.dtype).reshape(-1, *[1] * (2 - axis))
    return picture
