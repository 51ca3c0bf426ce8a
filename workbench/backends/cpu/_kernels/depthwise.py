"""Depthwise convolution that keeps the size of the map."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from workbench.backends.cpu._builder import Builder, Index, Int, Var, Vec
from workbench.backends.cpu._kernels.kernel import Call, Epilogue, Weighted
from workbench.graph._window import Axis

_UNROLLED = 13  # a plane of up to this many vectors gets straight-line code, with its masks as constants


@dataclass(frozen=True)
class Depthwise(Weighted):
    """It walks a plane as one long row, so every lane is at work however narrow the map is.

    The rows above and below are then the same plane, a width earlier and later. They are loaded once and summed
    for each column of the window. Those sums are shifted sideways in registers, and added. Masks clear the
    lanes that would reach across an edge.
    """

    vertical: Axis
    horizontal: Axis

    label = "depthwise"

    @property
    def fits(self) -> bool:
        offsets = self.horizontal.offsets
        shiftable = 0 in offsets and max(map(abs, offsets)) <= self.lanes
        return self.vertical.keeps_size and self.horizontal.keeps_size and shiftable

    @property
    def overreach(self) -> int:
        return self.vertical.span * self.source.width + 2 * self.lanes

    @property
    def columns(self) -> int:
        return self.vertical.taps * self.horizontal.taps

    @property
    def cycles(self) -> float:
        return self.result.channels * (self.vectors * (4 + self.columns) + 15)

    def emit(self, call: Call) -> None:
        masks, epilogue = _EdgeMasks(self, call.b), Epilogue(self, call, self.lanes)
        for channel in call.b.range(*self.share(call, self.result.channels, not self.splits_pixels)):
            self._plane(call, channel, masks, epilogue)

    def _plane(self, call: Call, channel: Int, masks: _EdgeMasks, epilogue: Epilogue) -> None:
        b, lanes, rows, columns = call.b, self.lanes, self.vertical.offsets, self.horizontal.offsets
        plane, taps = channel * self.result.channel_step, list(itertools.product(rows, columns))
        own = call.constants + channel * (1 + len(taps))
        bias, weights = own.splat(lanes), {tap: (own + 1 + index).splat(lanes) for index, tap in enumerate(taps)}

        def column_sums(v: Index) -> dict[int, Vec]:
            if isinstance(v, int) and not 0 <= v < self.vectors:
                return dict.fromkeys(columns, b.zeros(lanes))
            x, sums = call.source + channel * self.source.channel_step + v * lanes, {0: bias}
            for dy in rows:
                line = masks.clear((x + dy * self.source.width).load(lanes), v, dy=dy)
                for dx in columns:
                    sums[dx] = sums[dx].add_product(weights[dy, dx], line) if dx in sums else weights[dy, dx] * line
            return sums

        start, stop = self.share(call, self.vectors, self.splits_pixels)
        before = {dx: Var(total) for dx, total in column_sums(start - 1).items()}
        middle = {dx: Var(total) for dx, total in column_sums(start).items()}
        unrolled = isinstance(start, int) and self.vectors <= _UNROLLED and len(taps) <= 9
        for v in range(self.vectors) if unrolled else b.range(start, stop):
            after, terms = column_sums(v + 1), []
            for dx in columns:
                if dx < 0:
                    shifted = before[dx].get().shuffle(middle[dx].get(), range(lanes + dx, 2 * lanes + dx))
                else:
                    shifted = middle[dx].get().shuffle(after[dx], range(dx, lanes + dx))
                terms.append(masks.clear(shifted, v, dx=dx))
                before[dx].set(middle[dx].get())
                middle[dx].set(after[dx])
            epilogue.store(sum(terms[1:], terms[0]), plane + v * lanes)


class _EdgeMasks:
    """For each vector of a plane, and each step up, down or sideways: the lanes that stay on the map.

    Few sets of masks are distinct, so the code holds a table of those, and each vector's place in it.
    """

    def __init__(self, kernel: Depthwise, b: Builder) -> None:
        lanes, source = kernel.lanes, kernel.source
        self._steps = [(dy, 0) for dy in kernel.vertical.offsets] + [(0, dx) for dx in kernel.horizontal.offsets]
        pixel = np.arange(-lanes, (kernel.vectors + 1) * lanes).reshape(-1, lanes)  # one vector beyond each end
        y, x = np.divmod(pixel % source.area, source.width)
        reached = [(y + dy, x + dx) for dy, dx in self._steps]
        inside = np.hstack([(y >= 0) & (y < source.height) & (x >= 0) & (x < source.width) for y, x in reached])
        packed = np.packbits(inside, axis=1)
        _, firsts, sets = np.unique(packed.view(f"V{packed.shape[1]}"), return_index=True, return_inverse=True)
        self._places = sets.ravel() * inside.shape[1]
        self._masks, self._places_table = b.table(-inside[firsts].astype(np.int32)), b.table(self._places)

    def clear(self, vector: Vec, v: Index, dy: int = 0, dx: int = 0) -> Vec:
        if dy == dx == 0:
            return vector
        place = int(self._places[v + 1]) if isinstance(v, int) else (self._places_table + v + 1).integer()
        return vector & (self._masks + place + self._steps.index((dy, dx)) * vector.lanes).load(vector.lanes)
