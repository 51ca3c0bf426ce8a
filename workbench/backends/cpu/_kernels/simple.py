"""Kernels without weights."""

from __future__ import annotations

from dataclasses import dataclass

from workbench.backends.cpu._builder import Ptr, Var, Vec
from workbench.backends.cpu._kernels.kernel import Call, Epilogue, Kernel
from workbench.backends.cpu._layout import Pixels, power_of_two


@dataclass(frozen=True)
class Elementwise(Kernel):
    """An epilogue that had no layer to join."""

    label = "element-wise"

    @property
    def cycles(self) -> float:
        return 2 * self.result.channels * self.vectors

    def emit(self, call: Call) -> None:
        epilogue = Epilogue(self, call, self.lanes)
        for channel in call.b.range(*self.share(call, self.result.channels, not self.splits_pixels)):
            for v in call.b.range(*self.share(call, self.vectors, self.splits_pixels)):
                offset = channel * self.result.channel_step + v * self.lanes
                epilogue.store((call.source + offset).load(self.lanes), offset)


@dataclass(frozen=True)
class ElementwiseLast(Kernel):
    """The same on one long row. The buffer ends with a whole line."""

    label = "element-wise, last"
    reads = writes = (Pixels,)

    @property
    def cycles(self) -> float:
        return 2 * self.result.channels * self.result.pixels / self.target.lanes

    def emit(self, call: Call) -> None:
        lanes = self.target.lanes
        epilogue = Epilogue(self, call, lanes)
        for v in call.b.range(*self.share(call, -(-self.result.channels * self.result.pixels // lanes))):
            epilogue.store((call.source + v * lanes).load(lanes), v * lanes)


@dataclass(frozen=True)
class GlobalAverage(Kernel):
    label = "pool"

    @property
    def cycles(self) -> float:
        return self.source.channels * (self.source.pixels / self.target.lanes + 15)

    def emit(self, call: Call) -> None:
        b, area = call.b, self.source.area
        lanes = min(self.target.lanes, power_of_two(area))
        whole, rest = area - area % lanes, area % lanes
        epilogue = Epilogue(self, call, 1)
        for channel in b.range(*self.share(call, self.source.channels)):
            for image in b.range(0, self.source.images):
                x = call.source + channel * self.source.channel_step + image * area
                last = (x + whole).load(lanes).pick([lane if lane < rest else None for lane in range(lanes)])
                total = _add_up(last, x, whole // lanes, lanes).total()
                epilogue.store(total * b.floats(1 / area, 1), channel * self.result.channel_step + image)


@dataclass(frozen=True)
class GlobalAverageLast(Kernel):
    label = "pool, last"
    reads = writes = (Pixels,)

    @property
    def cycles(self) -> float:
        return 3 * -(-self.source.channels // self.target.lanes) * self.source.pixels

    def emit(self, call: Call) -> None:
        b, channels, area = call.b, self.source.channels, self.source.area
        lanes = min(self.target.lanes, power_of_two(channels))
        epilogue, count = Epilogue(self, call, lanes), min(lanes, channels)
        for v in b.range(*self.share(call, -(-channels // lanes))):
            channel = b.min(v * lanes, channels - count)
            for image in b.range(0, self.source.images):
                total = _add_up(b.zeros(lanes), call.source + image * self.source.image_step + channel, area, channels)
                epilogue.store(total * b.floats(1 / area, lanes), image * channels + channel, count)


def _add_up(first: Vec, x: Ptr, count: int, step: int) -> Vec:
    """In runs, so that a large map loses no precision."""
    b, total = first.b, Var(first)
    for start in b.range(0, count, 64):
        run = Var(b.zeros(first.lanes))
        for index in b.range(start, b.min(start + 64, count)):
            run.set(run.get() + (x + index * step).load(first.lanes))
        total.set(total.get() + run.get())
    return total.get()
