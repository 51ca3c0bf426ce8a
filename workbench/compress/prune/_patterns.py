"""Which weights may go together. A weight is seen as [output channel, input channel, tap]."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from workbench._errors import WorkbenchError, is_share
from workbench.graph._layers import WORD

UNSTRUCTURED, CHANNELS = "unstructured", "channels"
_BLOCKS = {UNSTRUCTURED: (1, 1), "2x1": (2, 1), "4x1": (4, 1), "1x4": (1, WORD), CHANNELS: (1, 1)}
_FOR_INT8 = "1x4"


@dataclass(frozen=True)
class Pattern:
    name: str
    block: int = 1  # output channels that keep or lose a weight together
    run: int = 1  # or neighbouring input channels
    kept: int = 0  # for N:M, so many stay
    among: int = 0  # of each so many input channels

    @classmethod
    def named(cls, name: str) -> Pattern:
        if isinstance(name, str) and (name := _FOR_INT8 if name == "int8" else name) in _BLOCKS:
            return cls(name, *_BLOCKS[name])
        match = re.fullmatch(r"([0-9]{1,3}):([0-9]{1,3})", name) if isinstance(name, str) else None
        if not match or not 0 < int(match[1]) < int(match[2]):
            raise WorkbenchError(
                f"Unknown pattern {name!r}. Choose 'unstructured', '2x1' or '4x1' for blocks of output channels, "
                "'1x4' or 'int8' for runs of input channels, N:M with N below M, such as '2:4', or whole 'channels'."
            )
        return cls(name, kept=int(match[1]), among=int(match[2]))

    def share(self, sparsity: object) -> float:
        """The checked sparsity. N:M has its own."""
        if not self.among:
            return check_sparsity(sparsity)
        own = 1 - self.kept / self.among
        if sparsity is not None and abs(check_sparsity(sparsity) - own) > 0.005:
            raise WorkbenchError(f"The pattern '{self.name}' has {own:.0%} zeros, not {sparsity}. Leave sparsity out.")
        return own

    def units(self, scores: np.ndarray) -> np.ndarray:
        """A score for each thing that can go. Infinity for a weight that N:M must keep."""
        if (size := self.block * self.run) > 1:
            starts = np.arange(0, scores.shape[self._axis], size)
            sizes = np.diff(starts, append=scores.shape[self._axis]).reshape(-1, *[1] * (2 - self._axis))
            return np.sqrt(np.add.reduceat(np.square(scores, dtype=np.float64), starts, self._axis) / sizes)
        if not self.among:
            return scores
        rows, channels, taps = scores.shape
        groups = np.pad(scores, ((0, 0), (0, -channels % self.among), (0, 0)), constant_values=-1)
        groups = groups.reshape(rows, -1, self.among, taps)
        np.put_along_axis(groups, np.argsort(groups, 2, kind="stable")[:, :, -self.kept :], np.inf, 2)
        return groups.reshape(rows, -1, taps)[:, :channels]

    def zeros(self, scores: np.ndarray, share: float) -> np.ndarray:
        """A mask of the weights that go: those with the lowest scores."""
        units = self.units(scores)
        gone = _smallest(units, round(share * units.size))
        if self.among:
            return gone & np.isfinite(units)
        return gone.repeat(self.block * self.run, self._axis)[: len(scores), : scores.shape[1]]

    @property
    def _axis(self) -> int:
        """Along which weights go together."""
        return int(self.run > 1)

    def global_shares(self, scores: Sequence[np.ndarray], share: float, most: float = 1) -> list[float]:
        """Each weight's share, up to `most`, when all are ranked together."""
        if self.among:
            return [share] * len(scores)
        units = [self.units(each).ravel() for each in scores]
        if most < 1:
            units = [np.where(_smallest(each, math.ceil(most * len(each))), each, np.inf) for each in units]
        ends = np.cumsum([len(each) for each in units])
        gone = _smallest(np.concatenate(units), round(share * int(ends[-1])))
        return [float(part.mean()) for part in np.split(gone, ends[:-1])]


def check_sparsity(sparsity: object) -> float:
    if not is_share(sparsity):
        raise WorkbenchError(f"sparsity is a share from 0 to 1, such as 0.8 for 80% zeros, not {sparsity!r}.")
    return float(sparsity)


def as_rows(weight: np.ndarray, output_axis: int) -> np.ndarray:
    """A view, for a contiguous weight."""
    rows = weight.swapaxes(0, output_axis)
    return rows.reshape(*rows.shape[:2], -1)


def from_rows(rows: np.ndarray, shape: tuple[int, ...], output_axis: int) -> np.ndarray:
    return np.ascontiguousarray(rows.swapaxes(0, output_axis).reshape(shape))


def _smallest(scores: np.ndarray, count: int) -> np.ndarray:
    """A mask of exactly `count` scores. Of equal ones, the earlier go first."""
    if count == 0:
        return np.zeros(scores.shape, bool)
    flat = scores.ravel()
    threshold = np.partition(flat, count - 1)[count - 1]
    mask = flat < threshold
    mask[np.flatnonzero(flat == threshold)[: count - np.count_nonzero(mask)]] = True
    return mask.reshape(scores.shape)
