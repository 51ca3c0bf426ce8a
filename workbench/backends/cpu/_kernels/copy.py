"""From any layout to any other: into and out of the arena, and into a Concat's result."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from workbench.backends.cpu._builder import Index, Ptr, transposed
from workbench.backends.cpu._kernels.kernel import Call, Kernel
from workbench.backends.cpu._layout import Layout, Pixels, Plain, Planes


@dataclass(frozen=True)
class Copy(Kernel):
    """It stays exactly within both arrays, so either may be a caller's."""

    label = "copy"
    reads = writes = (Planes, Pixels, Plain)
    exact = True

    @property
    def transposes(self) -> bool:
        return self.source.name != self.result.name and self.source.channels > 1 and self.source.area > 1

    @property
    def cycles(self) -> float:
        return 3 * self.source.channels * self.source.pixels / self.target.lanes

    def emit(self, call: Call) -> None:
        b, shape = call.b, self.source
        by_image = self.splits_pixels and shape.images > 1
        by_area = self.splits_pixels and not by_image
        for image in b.range(*self.share(call, shape.images, by_image)):
            at = functools.partial(self._addresses, call, image)
            if self.source.channel_step == self.result.channel_step == 1 and not self.result.beside:
                self._run(call, *at(0, 0), shape.area * shape.channels, not by_image)
            elif self.source.channel_step == self.result.channel_step == 1:
                for pixel in b.range(*self.share(call, shape.area, not by_image)):
                    self._run(call, *at(0, pixel), shape.channels, False)
            elif self.source.pixel_step == self.result.pixel_step == 1 or shape.area == 1:
                for channel in b.range(*self.share(call, shape.channels, not self.splits_pixels)):
                    self._run(call, *at(channel, 0), shape.area, by_area)
            else:
                for left, pixels in self._pieces(call, shape.area, not by_image):
                    for top, channels in self._pieces(call, shape.channels, False):
                        self._turn(*at(top, left), channels, pixels)

    def _addresses(self, call: Call, image: Index, channel: Index, pixel: Index) -> tuple[Ptr, Ptr]:
        def offset(layout: Layout) -> Index:
            return image * layout.image_step + channel * layout.channel_step + pixel * layout.pixel_step

        return call.source + offset(self.source), call.result + offset(self.result)

    def _pieces(self, call: Call, count: int, split: bool) -> Iterator[tuple[Index, int]]:
        """The start and the length of each whole vector, and then of what is left."""
        vectors, rest = divmod(count, self.target.lanes)
        for v in call.b.range(*self.share(call, vectors, split)) if vectors else ():
            yield v * self.target.lanes, self.target.lanes
        if rest:
            yield count - rest, rest

    def _run(self, call: Call, source: Ptr, result: Ptr, count: int, split: bool) -> None:
        for start, length in self._pieces(call, count, split):
            (result + start).store((source + start).load(length))

    def _turn(self, source: Ptr, result: Ptr, channels: int, pixels: int) -> None:
        """A block, through the registers."""
        if isinstance(self.source, Pixels):
            count, length, steps = pixels, channels, (self.source.pixel_step, self.result.channel_step)
        else:
            count, length, steps = channels, pixels, (self.source.channel_step, self.result.pixel_step)
        widened = [min(lane, length - 1) for lane in range(self.target.lanes)]
        rows = [(source + row * steps[0]).load(length).pick(widened) for row in range(count)]
        for index, column in enumerate(transposed(rows)[:length]):
            (result + index * steps[1]).store(column, count)
