"""Kernels without weights."""

from __future__ import annotations

from dataclasses import dataclass

from workbench.backends.cpu._builder import Var
from workbench.backends.cpu._kernels.kernel import Call, Epilogue, Kernel
from workbench.backends.cpu._layout import power_of_two


@dataclass(frozen=True)
class Elementwise(Kernel):
    """An epilogue that had no layer to join."""

    label = "element-wise"

    def emit(self, call: Call) -> None:
        epilogue = Epilogue(self, call, self.lanes)
        for channel in call.b.range(*self.share(call, self.result.channels, not self.splits_pixels)):
            for v in call.b.range(*self.share(call, self.vectors, self.splits_pixels)):
                offset = channel * self.result.pitch + v * self.lanes
                epilogue.store((call.source + offset).load(self.lanes), offset)


@dataclass(frozen=True)
class GlobalAverage(Kernel):
    label = "pool"

    def emit(self, call: Call) -> None:
        b, area = call.b, self.source.area
        lanes = min(self.target.lanes, power_of_two(area))
        whole, rest = area - area % lanes, area % lanes
        epilogue = Epilogue(self, call, 1)
        for channel in b.range(*self.share(call, self.source.channels)):
            for image in b.range(0, self.source.images):
                x = call.source + channel * self.source.pitch + image * area
                total = Var((x + whole).load(lanes).pick([lane if lane < rest else None for lane in range(lanes)]))
                for start in b.range(0, whole, 1024):  # in runs, so that a large map loses no precision
                    run = Var(b.zeros(lanes))
                    for pixel in b.range(start, b.min(start + 1024, whole), lanes):
                        run.set(run.get() + (x + pixel).load(lanes))
                    total.set(total.get() + run.get())
                epilogue.store(total.get().total() * b.floats(1 / area, 1), channel * self.result.pitch + image)


@dataclass(frozen=True)
class Copy(Kernel):
    """Between a caller's [N, C, ...] array and the arena. No other kernel touches a caller's memory, and this one
    stays exactly within it."""

    inward: bool

    label = "copy"

    def emit(self, call: Call) -> None:
        b, planes, lanes = call.b, self.source, self.target.lanes
        vectors, rest = divmod(planes.area, lanes)
        by_area = self.splits_pixels and planes.images == 1
        by_image = self.splits_pixels and not by_area
        for image in b.range(*self.share(call, planes.images, by_image)):
            for channel in b.range(*self.share(call, planes.channels, not self.splits_pixels)):
                outside = (image * planes.channels + channel) * planes.area
                inside = channel * planes.pitch + image * planes.area
                source = call.source + (outside if self.inward else inside)
                result = call.result + (inside if self.inward else outside)
                for v in b.range(*self.share(call, vectors, by_area)):
                    (result + v * lanes).store((source + v * lanes).load(lanes))
                if rest:
                    (result + vectors * lanes).store((source + vectors * lanes).load(rest))
