"""Convolution of a cloud by a rulebook, as in SparseConvNet (Graham et al., 2018)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench._display import counted
from workbench._errors import WorkbenchError
from workbench._progress import progress
from workbench.sparse._arrays import MOST, Shape, as_floats, as_indices
from workbench.sparse._clouds import Cloud, check_grid
from workbench.sparse._operators import engine_for

_MOST_TAPS = 2**12
Sizes = int | Sequence[int]


@dataclass(frozen=True, eq=False, repr=False)
class Rulebook:
    """For each tap of a window, which input site it takes to which output site. Get one from `wb.sparse.rulebook`."""

    size: Shape
    _source: tuple[np.ndarray, Shape]  # keys and grid
    _result: tuple[np.ndarray, Shape]
    _pairs: np.ndarray  # [pair, input or output], tap after tap
    _starts: np.ndarray

    @property
    def pairs(self) -> list[np.ndarray]:
        """For each tap in row-major order, rows of an input's number and an output's."""
        return np.split(self._pairs.copy(), self._starts[1:-1])

    def __repr__(self) -> str:
        sites = f"{len(self._source[0]):,} to {counted(len(self._result[0]), 'site')}"
        return f"<Rulebook: {counted(len(self._pairs), 'pair')} over {counted(math.prod(self.size), 'tap')}, {sites}>"


def rulebook(cloud: Cloud, size: Sizes, *, submanifold: bool = True, stride: Sizes = 1, padding: Sizes = 0) -> Rulebook:
    """The rules for a window of this `size`, for any number of convolutions on the same sites.

    A `submanifold` convolution keeps the sites as they are, with its window centred on each. A regular one has an
    output wherever its window holds an input, so the sites spread. Only that has a stride and padding.
    """
    _check_cloud(cloud)
    rank, sites = len(cloud.shape), cloud.coordinates
    taps, strides = _each_axis("size", size, rank, 1), _each_axis("stride", stride, rank, 1)
    pads, grid = _each_axis("padding", padding, rank, 0), np.array(cloud.shape)
    if submanifold and ((strides != 1).any() or pads.any()):
        raise WorkbenchError("A submanifold convolution has no stride or padding. Give submanifold=False.")
    if math.prod(taps.tolist()) > _MOST_TAPS or math.prod(taps.tolist()) * len(cloud) > MOST:
        raise WorkbenchError(f"A window of {size} is past the limit of {_MOST_TAPS:,} taps, or {MOST:,} pairs.")
    if not submanifold and (grid + 2 * pads < taps).any():
        raise WorkbenchError(f"A window of {taps.tolist()} does not fit the grid {cloud.shape}.")
    pads, shape = (
        (taps // 2, cloud.shape) if submanifold else (pads, check_grid((grid + 2 * pads - taps) // strides + 1))
    )

    # Along each axis and for each tap: the output that an input reaches, and whether there is one.
    reached = [
        [_reach(sites[:, axis] + (pads[axis] - tap), strides[axis], shape[axis]) for tap in range(taps[axis])]
        for axis in range(rank)
    ]
    candidates = []
    for tap in progress("Finding pairs", list(np.ndindex(*taps))):
        places, valid = zip(*(own[t] for own, t in zip(reached, tap, strict=True)), strict=True)
        inputs = np.flatnonzero(np.logical_and.reduce(valid))
        keys = np.ravel_multi_index([each[inputs] for each in places], shape)
        candidates.append(_known(cloud._keys, inputs, keys) if submanifold else (inputs, keys))
    inputs, outputs = map(np.concatenate, zip(*candidates, strict=True))
    keys, outputs = (cloud._keys, outputs) if submanifold else np.unique(outputs, return_inverse=True)
    pairs, starts = np.stack([inputs, outputs], 1).astype(np.int32), np.cumsum([0, *(len(i) for i, _ in candidates)])
    return Rulebook(tuple(taps.tolist()), (cloud._keys, cloud.shape), (keys, shape), pairs, starts)


def convolve(
    cloud: Cloud, weight: Any, bias: Any = None, *, rules: Rulebook | None = None, backend: str = "cpu", **options: Any
) -> Cloud:
    """With a weight as ONNX's Conv has it, [output channel, input channel, *window]. Only active sites get the bias.

    Give either `rules` that were made for these sites, or the options of `wb.sparse.rulebook`.
    """
    _check_cloud(cloud)
    x, weights = as_floats(cloud.features, "features"), as_floats(weight, "weight")
    if weights.ndim != 2 + len(cloud.shape) or weights.shape[1:2] != x.shape[1:] or not weights.size:
        raise WorkbenchError(
            f"weight must be [output channel, {x.shape[1]}, *window] for {cloud}, not {weights.shape}."
        )
    start = np.zeros(len(weights), np.float32) if bias is None else as_floats(bias, "bias")
    if start.shape != weights.shape[:1]:
        raise WorkbenchError(f"bias must have shape {weights.shape[:1]}, not {start.shape}.")
    if unknown := options.keys() - ({"submanifold", "stride", "padding"} if rules is None else set()):
        raise WorkbenchError(f"convolve takes no {min(unknown)}=" + (" beside rules=." if rules else "."))
    rules = rulebook(cloud, weights.shape[2:], **options) if rules is None else rules
    if not isinstance(rules, Rulebook) or (rules.size, rules._source[1]) != (weights.shape[2:], cloud.shape):
        raise WorkbenchError(f"These rules are not for a window of {weights.shape[2:]} on a grid of {cloud.shape}.")
    if len(x) != len(cloud) or not np.array_equal(rules._source[0], cloud._keys):
        raise WorkbenchError("These rules were made for other sites. Make a rulebook for this cloud.")
    keys, shape = rules._result
    y = np.tile(start.astype(np.result_type(x, weights, start)), (len(keys), 1))
    by_tap = weights.reshape(*weights.shape[:2], -1).T
    return Cloud(keys, engine_for(backend, x, y).scatter(y, x, by_tap, rules._pairs, rules._starts), shape)


def _check_cloud(cloud: Any) -> None:
    if not isinstance(cloud, Cloud):
        raise WorkbenchError(f"Expected a cloud, from wb.sparse.cloud or voxelize, not a {type(cloud).__name__}.")


def _each_axis(name: str, given: Sizes, rank: int, least: int) -> np.ndarray:
    sizes = as_indices(given, name)
    if sizes.shape not in ((), (rank,)) or sizes.min() < least or sizes.max() > 2**20:
        raise WorkbenchError(f"{name} is one number from {least} up, or one for each of {rank} axes, not {given!r}.")
    return np.full(rank, sizes, np.int64)


def _reach(places: np.ndarray, stride: int, extent: int) -> tuple[np.ndarray, np.ndarray]:
    outputs, between = np.divmod(places, stride) if stride > 1 else (places, 0)
    return outputs, (between == 0) & (outputs >= 0) & (outputs < extent)


def _known(active: np.ndarray, inputs: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The inputs whose keys are among the active ones, and the numbers of those."""
    numbers = np.minimum(np.searchsorted(active, keys), len(active) - 1)
    found = active[numbers] == keys
    return inputs[found], numbers[found]
