"""Sparse features: the active sites of a grid, with a vector at each."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench._display import counted, in_bytes
from workbench._errors import WorkbenchError, bad_arguments
from workbench.sparse._arrays import MOST, Shape, added_up, as_floats, as_indices

_MOST_CELLS, _MOST_DENSE = 2**62, 2**32


@dataclass(frozen=True, eq=False, repr=False)
class Cloud:
    """Its memory follows its sites, and not its grid. Get one from `wb.sparse.cloud` or `wb.sparse.voxelize`."""

    _keys: np.ndarray  # the sites' places in the flattened grid, in order
    features: np.ndarray  # [site, channel]
    shape: Shape  # of the grid

    @property
    def coordinates(self) -> np.ndarray:
        """[site, axis], in row-major order."""
        return np.stack(np.unravel_index(self._keys, self.shape), axis=1)

    @property
    def occupancy(self) -> float:
        return len(self) / math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self._keys.nbytes + self.features.nbytes

    def with_features(self, features: Any) -> Cloud:
        """The same sites with other features, such as `np.maximum(cloud.features, 0)`."""
        return Cloud(self._keys, _features(features, len(self)), self.shape)

    def numpy(self) -> np.ndarray:
        """The whole grid, as [channel, *shape]."""
        if (cells := math.prod(self.shape)) * self.features.shape[1] > _MOST_DENSE:
            raise WorkbenchError(f"A grid of {self.shape} is past the limit of {_MOST_DENSE:,} numbers to make dense.")
        dense = np.zeros((self.features.shape[1], cells), self.features.dtype)
        dense[:, self._keys] = self.features.T
        return dense.reshape(-1, *self.shape)

    def __len__(self) -> int:
        return len(self._keys)

    def __repr__(self) -> str:
        sites = f"{counted(len(self), 'site')} of {'x'.join(map(str, self.shape))} ({self.occupancy:.2%})"
        return f"<Cloud: {sites}, {counted(self.features.shape[1], 'channel')}, {in_bytes(self.nbytes)}>"


def cloud(coordinates: Any, features: Any, shape: Sequence[int]) -> Cloud:
    """From whole coordinates [site, axis] in any order, and features [site, channel]. Duplicates are added up."""
    grid, sites = check_grid(shape), as_indices(coordinates, "coordinates")
    sites = sites if sites.size else sites.reshape(0, len(grid))
    if sites.ndim != 2 or sites.shape[1] != len(grid) or len(sites) > MOST:
        raise WorkbenchError(f"coordinates must be [site, {len(grid)}] for this grid, and have shape {sites.shape}.")
    if (outside := ((sites < 0) | (sites >= grid)).any(1)).any():
        first = int(outside.argmax())
        raise WorkbenchError(f"Site {first} is at {sites[first].tolist()}, outside the grid {grid}.")
    keys = np.ravel_multi_index(tuple(sites.astype(np.int64).T), grid)
    return Cloud(*added_up(keys, _features(features, len(sites))), grid)


def voxelize(
    points: Any,
    size: float | Sequence[float],
    features: Any = None,
    *,
    origin: Sequence[float] | None = None,
    shape: Sequence[int] | None = None,
) -> Cloud:
    """Put points [point, axis] into cells of this `size`. A cell gets the mean of its points' features, or else a 1.

    By default the grid starts at the least coordinates and holds every point. Points outside a given one are left out.
    """
    places = as_floats(points, "points").astype(np.float64)
    if places.ndim != 2 or not np.isfinite(places).all():
        raise WorkbenchError(f"points must be [point, axis], with no NaN or infinity. They have shape {places.shape}.")
    values = np.ones((len(places), 1), np.float32) if features is None else _features(features, len(places))
    with bad_arguments("take size and origin as one number, or one for each axis"):
        start = (places.min(0) if len(places) else 0) if origin is None else origin
        sides, corner = (np.full(places.shape[1], each, np.float64) for each in (size, start))
    if not (np.isfinite([sides, corner]).all() and (sides > 0).all()):
        raise WorkbenchError(f"size must be positive and origin finite, and they are {size} and {origin}.")
    cells = np.floor((places - corner) / sides)
    grid = check_grid([int(most) + 1 for most in cells.max(0, initial=0).clip(0, 2**62)] if shape is None else shape)
    if len(grid) != places.shape[1]:
        raise WorkbenchError(f"The points have {places.shape[1]} axes, and the grid {grid} has {len(grid)}.")
    inside = ((cells >= 0) & (cells < grid)).all(1)
    weighted = np.column_stack([values[inside], np.ones(inside.sum())])
    totals = cloud(cells[inside].astype(np.int64), weighted, grid)
    return totals.with_features((totals.features[:, :-1] / totals.features[:, -1:]).astype(values.dtype))


def check_grid(shape: Any) -> Shape:
    sizes = as_indices(shape, "A grid's shape")
    if sizes.ndim != 1 or not 1 <= len(sizes) <= 3 or sizes.min() < 1 or math.prod(sizes.tolist()) > _MOST_CELLS:
        raise WorkbenchError(f"A grid has one to three sizes from 1 up, and up to 2**62 cells, not {shape!r:.200}.")
    return tuple(sizes.tolist())


def _features(features: Any, count: int) -> np.ndarray:
    values = as_floats(features, "features")
    if values.ndim != 2 or len(values) != count or not values.shape[1]:
        raise WorkbenchError(f"features must be [{count}, channel], and have shape {values.shape}.")
    return values
