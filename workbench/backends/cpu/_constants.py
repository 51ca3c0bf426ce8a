"""The constants of one kernel call, as its code reads them."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from workbench.backends._packing import Packing, Read, Slot, count_nonzero
from workbench.backends.cpu._kernels.kernel import HEADER, Weighted
from workbench.backends.cpu._layout import LINE
from workbench.graph._layers import as_matrix

Bounds = tuple[Slot | float, Slot | float]


@dataclass(frozen=True)
class Weights:
    kernel: Weighted
    weight: Slot
    output_axis: int
    bias: Slot | None
    zeros: float | None  # as planned


@dataclass(frozen=True)
class KernelConstants(Packing):
    """A header with the bounds of the clamp, the kernel's own form of its weights, and a line's margin, since a
    vector may start at the last weight."""

    operation: str = field(compare=False)
    weights: Weights | None
    bounds: Bounds | None

    @property
    def name(self) -> str:
        return self.weights.weight.name if self.weights else self.operation

    @property
    def slots(self) -> tuple[Slot, ...]:
        own = (self.weights.weight, self.weights.bias) if self.weights else ()
        return tuple(each for each in (*own, *(self.bounds or ())) if isinstance(each, Slot))

    @property
    def form(self) -> str:
        return self.weights.kernel.label if self.weights else "bounds"

    @property
    def nbytes(self) -> int:
        own = self.weights
        return 4 * (HEADER + (own.kernel.words(count_nonzero(own.weight, own.zeros)) if own else 0) + LINE)

    def pack(self, read: Read) -> np.ndarray:
        header, body = np.zeros(HEADER, np.float32), np.zeros(0, np.float32)
        if self.bounds:
            header[:2] = [read(bound).item() if isinstance(bound, Slot) else bound for bound in self.bounds]
        if own := self.weights:
            matrix = as_matrix(read(own.weight), own.output_axis)
            bias = np.full(len(matrix), read(own.bias).ravel() if own.bias else 0, np.float32)
            body = own.kernel.pack(matrix, bias)
        return np.concatenate([header, body, np.zeros(LINE, np.float32)]).view(np.uint8)

    def unpack(self, raw: np.ndarray) -> dict[Slot, np.ndarray]:
        bounds = zip(self.bounds or (), raw.view(np.float32), strict=False)
        arrays = {bound: np.array(number) for bound, number in bounds if isinstance(bound, Slot)}
        if own := self.weights:
            matrix, bias = own.kernel.unpack(_body(raw))
            arrays[own.weight] = matrix.T if own.output_axis else matrix
            if own.bias:
                arrays[own.bias] = bias[: own.bias.size]  # it may be one number for all channels
        return {slot: array.reshape(slot.shape) for slot, array in arrays.items()}

    def multiply_adds(self, raw: np.ndarray) -> int:
        return self.weights.kernel.multiply_adds(_body(raw)) if self.weights else 0


def _body(raw: np.ndarray) -> np.ndarray:
    return raw.view(np.float32)[HEADER:-LINE]
