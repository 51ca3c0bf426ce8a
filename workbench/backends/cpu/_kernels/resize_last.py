"""Channels-last Resize: each pixel of the result is one pixel of the source, or a blend of four."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from workbench.backends.cpu._builder import Index, Ptr, Vec
from workbench.backends.cpu._kernels.kernel import Call, Epilogue, Kernel
from workbench.backends.cpu._layout import Pixels, power_of_two
from workbench.graph._resize import Sampling


@dataclass(frozen=True)
class ResizeLast(Kernel):
    sampling: Sampling

    label = "resize, last"
    reads = writes = (Pixels,)

    @property
    def cycles(self) -> float:
        return 2 * self.sampling.taps * self.result.pixels * -(-self.result.channels // self.target.lanes)

    def emit(self, call: Call) -> None:
        b, source, result, channels = call.b, self.source, self.result, self.result.channels
        lanes = min(self.target.lanes, power_of_two(channels))
        epilogue, count = Epilogue(self, call, lanes), min(lanes, channels)
        rows, columns = self._table(call, source.height, result.height), self._table(call, source.width, result.width)
        for line in b.range(*self.share(call, result.images * result.height)):
            image = call.source + line // result.height * source.image_step
            lines = self._taps(rows, line % result.height, source.width * channels, lanes)
            for x in b.range(0, result.width):
                taps = [
                    (image + up + along, high * wide)
                    for up, high in lines
                    for along, wide in self._taps(columns, x, channels, lanes)
                ]
                for start in b.range(0, channels, lanes):
                    channel = b.min(start, channels - count)
                    first, *others = (((pixel + channel).load(lanes), weight) for pixel, weight in taps)
                    total = first[0] * first[1] if others else first[0]
                    for vector, weight in others:
                        total = total.add_product(vector, weight)
                    epilogue.store(total, (line * result.width + x) * channels + channel, count)

    def _table(self, call: Call, extent: int, outputs: int) -> Ptr:
        """For each output and tap, the input and its weight."""
        inputs, weights = self.sampling.sources(extent, outputs)
        return call.b.table(np.stack([inputs, weights.view(np.int32)], axis=-1))

    def _taps(self, table: Ptr, output: Index, step: int, lanes: int) -> list[tuple[Index, Vec]]:
        entries = [table + (output * self.sampling.taps + tap) * 2 for tap in range(self.sampling.taps)]
        return [(entry.integer() * step, (entry + 1).splat(lanes)) for entry in entries]
