"""The geometry of a convolution or a pool, with ONNX's defaults and automatic padding worked out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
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

    @property
    def period(self) -> tuple[int, int]:
        """After so many outputs the pattern of taps repeats, so many inputs further on."""
        return 1, self.stride

    def position(self, output: int, tap: int) -> int | None:
        """The input that a tap reads, padding included."""
        return output * self.stride + tap * self.dilation - self.before


@dataclass(frozen=True)
class Spread(Axis):
    """An axis of a transposed convolution: each input is spread over a window of outputs. The padding crops those."""

    @property
    def outputs(self) -> int:
        return (self.extent - 1) * self.stride + self.span - self.before - self.after

    @property
    def period(self) -> tuple[int, int]:
        return self.stride, 1

    def position(self, output: int, tap: int) -> int | None:
        """None for a tap that falls between two inputs."""
        position, between = divmod(output + self.before - tap * self.dilation, self.stride)
        return None if between else position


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


def pool_axes(extents: Sequence[int], attributes: Mapping[str, Any]) -> tuple[Axis, ...]:
    """With `ceil_mode`, a last window that hangs over the end gets padding of its own, if it starts on the map."""
    axes = window_axes(extents, attributes["kernel_shape"], attributes)

    def rounded_up(axis: Axis) -> Axis:
        longer = replace(axis, after=axis.after + (axis.span - axis.before - axis.extent - axis.after) % axis.stride)
        return longer if (longer.outputs - 1) * axis.stride < axis.before + axis.extent else axis

    return tuple(map(rounded_up, axes)) if attributes.get("ceil_mode") else axes


def spread_axes(extents: Sequence[int], taps: Sequence[int], attributes: Mapping[str, Any]) -> tuple[Spread, ...]:
    """Raises ValueError also for padding that is only implied, since runtimes disagree about which side gets more."""
    if "output_shape" in attributes or attributes.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        raise ValueError("its padding is not given")
    roomy = [2**62] * len(extents)  # any window fits a transposed convolution
    extra = attributes.get("output_padding") or [0] * len(taps)
    axes = tuple(
        Spread(extent, a.taps, a.stride, a.dilation, a.before, a.after - more)
        for extent, a, more in zip(extents, window_axes(roomy, taps, attributes), extra, strict=True)
    )
    if any(axis.outputs < 1 or not 0 <= more < axis.stride for axis, more in zip(axes, extra, strict=True)):
        raise ValueError("its pads or output_padding are invalid")
    return axes
