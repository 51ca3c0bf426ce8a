"""The constants of a kernel call, as its code reads them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from workbench.backends._packing import Packing, Read, Slot, count_nonzero
from workbench.backends.cpu._kernels.kernel import Weighted
from workbench.backends.cpu._layout import LINE
from workbench.graph._layers import as_matrix


@dataclass(frozen=True)
class Weights(Packing):
    """The kernel's own form of a weight and a bias, and a line's margin, since a vector may start at the last."""

    kernel: Weighted
    weight: Slot
    output_axis: int
    bias: Slot | None
    zeros: float | None  # as planned, for a sparse kernel

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (self.weight, self.bias) if self.bias else (self.weight,)

    @property
    def form(self) -> str:
        return self.kernel.label

    @property
    def nbytes(self) -> int:
        return 4 * (self.kernel.words(count_nonzero(self.weight, self.zeros)) + LINE)

    def pack(self, read: Read) -> np.ndarray:
        matrix = as_matrix(read(self.weight), self.output_axis)
        bias = np.full(len(matrix), read(self.bias).ravel() if self.bias else 0, np.float32)
        return np.concatenate([self.kernel.pack(matrix, bias), np.zeros(LINE, np.float32)]).view(np.uint8)

    def unpack(self, raw: np.ndarray) -> dict[Slot, np.ndarray]:
        matrix, bias = self.kernel.unpack(raw.view(np.float32)[:-LINE])
        a, b, *taps = self.weight.shape
        arrays = {
            self.weight: matrix.reshape(*((b, a) if self.output_axis else (a, b)), *taps).swapaxes(0, self.output_axis)
        }
        if self.bias:  # it may be one number for all channels
            arrays[self.bias] = bias[: self.bias.size].reshape(self.bias.shape)
        return arrays

    def multiply_adds(self, raw: np.ndarray) -> int:
        return self.kernel.multiply_adds(raw.view(np.float32)[:-LINE])


@dataclass(frozen=True)
class Bounds(Packing):
    """Of a clamp."""

    ends: tuple[Slot | float, Slot | float]

    form = "bounds"
    nbytes = 8

    @property
    def name(self) -> str:
        return " to ".join(end.name if isinstance(end, Slot) else f"{end:g}" for end in self.ends)

    @property
    def slots(self) -> tuple[Slot, ...]:
        return tuple(end for end in self.ends if isinstance(end, Slot))

    def pack(self, read: Read) -> np.ndarray:
        numbers = [read(end).item() if isinstance(end, Slot) else end for end in self.ends]
        return np.array(numbers, np.float32).view(np.uint8)

    def unpack(self, raw: np.ndarray) -> dict[Slot, np.ndarray]:
        pairs = zip(self.ends, raw.view(np.float32), strict=True)
        return {end: np.full(end.shape, number) for end, number in pairs if isinstance(end, Slot)}
