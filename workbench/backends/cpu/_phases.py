"""The geometry of the padded copy that a sparse window reads."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from workbench.graph._window import Axis


@dataclass(frozen=True)
class Phases:
    """One axis of a frame. Phase p has the inputs p, p + stride and so on, after `lead` zeros."""

    axis: Axis

    @functools.cached_property
    def used(self) -> list[int]:
        return sorted({offset % self.axis.stride for offset in self.axis.offsets})

    @property
    def lead(self) -> int:
        return -(-self.axis.before // self.axis.stride)

    @property
    def taps(self) -> np.ndarray:
        """For each, the number of its phase, and its offset in that."""
        steps, phases = np.divmod(self.axis.offsets, self.axis.stride)
        return np.array([np.searchsorted(self.used, phases), steps + self.lead])

    @property
    def reach(self) -> int:
        """How many places of a phase are read."""
        return self.axis.outputs + self.axis.offsets[-1] // self.axis.stride + self.lead

    def filled(self, phase: int) -> int:
        """How many of those are inputs."""
        return max(0, min(-((phase - self.axis.extent) // self.axis.stride), self.reach - self.lead))

    @property
    def pitch(self) -> int:
        """Of rows, whose trailing zeros are the leading ones of the next."""
        outputs = self.axis.outputs
        return max(self.lead + self.filled(self.used[0]), self.reach - self.lead, outputs, self.reach - outputs + 1)


def framed_shape(shape: tuple[int, ...], vertical: Axis, horizontal: Axis) -> tuple[int, ...]:
    down, along = Phases(vertical), Phases(horizontal)
    return shape[0], shape[1] * len(down.used) * len(along.used), down.reach + (along.reach > along.pitch), along.pitch
