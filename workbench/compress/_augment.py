"""Other views of the same samples."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from workbench._dataset import Feed

AUGMENTATIONS = ("shift", "mirror", "zoom", "mix")
_SHIFT, _LEAST_ZOOMED = 1 / 14, 0.4  # as shares of a side


def augmented(batch: np.ndarray, ways: Collection[str], rng: np.random.Generator) -> np.ndarray:
    """Of [N, C, H, W] or [N, H, W, C]. A shift repeats the edge, and half of the pictures are mirrored."""
    if not ways or not is_pictures(batch):
        return batch
    axes, result = sides_of(batch), np.empty_like(batch)
    for index, picture in enumerate(batch[:, None]):
        for axis in axes:
            side = picture.shape[axis]
            most = round(side * _SHIFT) * ("shift" in ways)
            places = np.clip(np.arange(side) + rng.integers(-most, most + 1), 0, side - 1)
            mirrors = "mirror" in ways and axis == axes[1] and rng.random() < 0.5
            picture = picture.take(places[::-1] if mirrors else places, axis) if most or mirrors else picture
        result[index] = (zoomed(picture, rng, _LEAST_ZOOMED, 0.15) if "zoom" in ways else picture)[0]
    return result


def mixed(feeds: Feed, rng: np.random.Generator) -> Feed:
    """Half of a batch take something of their neighbours: floats a blend, and tokens the end of the text."""
    count = len(next(iter(feeds.values())))
    shares, result = rng.uniform(0, 0.5, count) * (rng.random(count) < 0.5), dict(feeds)
    for name, x in feeds.items():
        if is_pictures(x) or (x.dtype.kind == "f" and len(feeds) == 1):
            result[name] = x + (np.roll(x, 1, 0) - x) * shares.astype(x.dtype).reshape(-1, *[1] * (x.ndim - 1))
        elif x.dtype.kind in "iub" and x.ndim == 2:
            result[name] = np.where(np.linspace(1, 0, x.shape[1]) < 2 * shares[:, None], np.roll(x, 1, 0), x)
    return result


def is_pictures(batch: np.ndarray) -> bool:
    """A language model's empty cache has their rank, and may have as few heads as they have colours."""
    is_stack = batch.dtype.kind == "f" and batch.ndim == 4 and all(batch.shape[1:])
    return is_stack and (batch.shape[1] <= 4) != (batch.shape[3] <= 4)


def sides_of(pictures: np.ndarray) -> tuple[int, int]:
    """The axes of their height and width."""
    return (2, 3) if pictures.shape[1] <= 4 else (1, 2)


def zoomed(pictures: np.ndarray, rng: np.random.Generator, least: float, stretch: float = 0) -> np.ndarray:
    """A random part, enlarged linearly to the size of the whole."""
    part = rng.uniform(least, 1)
    for axis in sides_of(pictures):
        last = pictures.shape[axis] - 1
        length = last * min(1, part * rng.uniform(1 - stretch, 1 + stretch))
        pictures = interpolated(pictures, axis, rng.uniform(0, last - length) + np.linspace(0, length, last + 1))
    return pictures


def interpolated(pictures: np.ndarray, axis: int, places: np.ndarray) -> np.ndarray:
    before = places.astype(np.intp)
    low, high = pictures.take(before, axis), pictures.take(np.minimum(before + 1, pictures.shape[axis] - 1), axis)
    return low + (high - low) * (places - before).astype(pictures.dtype).reshape(-1, *[1] * (3 - axis))
