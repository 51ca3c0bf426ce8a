"""The geometry of a convolution, with ONNX's defaults and automatic padding worked out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Axis:
    """How a window slides along one spatial axis."""

    extent: int
    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def outputs(self) -> int:
        return (self.before + self.extent + self.after - self.span) // self.stride + 1

    @property
    def offsets(self) -> list[int]:
        """Output i reads the inputs at i * stride plus each of these."""
        return [tap * self.dilation - self.before for tap in range(self.taps)]

    @property
    def keeps_size(self) -> bool:
        return self.stride == 1 and self.outputs == self.extent


def window_axes(extents: Sequence[int], taps: Sequence[int], attributes: Mapping[str, Any]) -> tuple[Axis, ...]:
    """Raises ValueError where the attributes do not fit the shapes."""
    count = len(taps)
    strides = attributes.get("strides") or [1] * count
    dilations = attributes.get("dilations") or [1] * count
    pads = attributes.get("pads") or [0] * 2 * count
    mode = attributes.get("auto_pad") or "NOTSET"
    if min(*strides, *dilations) < 1 or min(pads) < 0 or tuple(attributes.get("kernel_shape", taps)) != tuple(taps):
        raise ValueError("its strides, dilations, pads or kernel_shape are invalid")

    axes = []
    for extent, size, stride, dilation, before, after in zip(
        extents, taps, strides, dilations, pads[:count], pads[count:], strict=True
    ):
        if mode != "NOTSET":
            needed = (extent - 1) // stride * stride + (size - 1) * dilation + 1 - extent
            total = 0 if mode == "VALID" else max(needed, 0)
            before = total - total // 2 if mode == "SAME_LOWER" else total // 2
            after = total - before
        axes.append(Axis(extent, size, stride, dilation, before, after))
    if any(axis.outputs < 1 for axis in axes):
        raise ValueError(f"its {list(taps)} window does not fit an input of {list(extents)}")
    return tuple(axes)
