"""`stickify` and `unstickify`."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from workbench._display import Displayed, Table, counted, in_bytes
from workbench._errors import WorkbenchError, bad_arguments
from workbench.constants._constant import Constant, lazy
from workbench.constants._recipe import Recipe, from_array
from workbench.constants._sticks import PAGE_BYTES, Geometry, stick, unstick
from workbench.constants._stream import flat_chunks, materialize


class Stickified(Displayed):
    """Data in the accelerator's format. Nothing is converted until it is asked for. Get one from `wb.stickify`."""

    def __init__(self, data: Recipe, layout: str) -> None:
        self._geometry = Geometry(layout, data.shape)
        self._pages, self._clamps = stick(data, layout)
        self.layout, self.shape = layout, data.shape
        self.nbytes, self.padding_bytes = self._geometry.nbytes, self._geometry.padding

    @property
    def clamped(self) -> int:
        """How many values, infinities included, were beyond DLFloat16's range and became its largest."""
        return self._clamps.count()

    def pages(self) -> Iterator[bytes]:
        """Each page of 4096 bytes, in order. Only a few megabytes exist at a time."""
        for chunk in flat_chunks(self._pages, multiple=PAGE_BYTES):
            yield from map(bytes, chunk.reshape(-1, PAGE_BYTES))

    def tobytes(self) -> bytes:
        return materialize(self._pages).tobytes()

    def _headline(self) -> str:
        return (
            f"{list(self.shape)} as {self.layout}: {counted(self.nbytes // PAGE_BYTES, 'page')}, "
            f"{in_bytes(self.nbytes)}, {self.padding_bytes / (self.nbytes or 1):.0%} of it padding"
        )

    def _tables(self) -> list[Table]:
        return []


def stickify(array: ArrayLike | Constant, layout: str) -> Stickified:
    """Lay data out in pages of DLFloat16, lazily. Its axes are in the order that the layout's name says.

    layout: "1D", "2D", "2DS", "3D", "3DS", "4D", "NHWC", "NCHW" or "HWCK".
    """
    return Stickified(lazy(array).astype(np.float32)._recipe, layout)


def unstickify(data: Stickified | bytes, layout: str | None = None, shape: Sequence[int] | None = None) -> np.ndarray:
    """The float32 values of what `stickify` gave, or of bytes in this `layout` that hold this `shape`."""
    if isinstance(data, Stickified) and layout is None and shape is None:
        return materialize(unstick(data._pages, data._geometry))
    if layout is None or shape is None:
        raise WorkbenchError("To unstickify bytes, give their layout and the shape of the data.")
    with bad_arguments("unstickify"):
        geometry = Geometry(layout, tuple(map(operator.index, shape)))
        pages = data._pages if isinstance(data, Stickified) else from_array(np.frombuffer(data, np.uint8))
        if pages.nbytes != geometry.nbytes or min(geometry.shape) < 0:
            raise ValueError(f"{list(shape)} as {layout} takes {geometry.nbytes} bytes, not {pages.nbytes}")
    return materialize(unstick(pages, geometry))
