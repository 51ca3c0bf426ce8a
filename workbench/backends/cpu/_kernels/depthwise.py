"""Depthwise convolution that keeps the size of the map."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from workbench.backends.cpu._builder import Index, Ptr, Var, Vec
from workbench.backends.cpu._kernels.kernel import Call, Epilogue, Kernel
from workbench.graph._window import Axis

T = {"unroll": 4}


@dataclass(frozen=True)
class Depthwise(Kernel):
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
        sideways = max(abs(offset) for offset in self._reaching(self.horizontal).values())
        return self.vertical.keeps_size and self.horizontal.keeps_size and sideways <= self.lanes

    @property
    def overreach(self) -> int:
        return self.vertical.span * self.source.width + 2 * self.lanes

    def pack(self, matrix: np.ndarray, bias: np.ndarray) -> np.ndarray:
        return np.column_stack([bias, matrix]).ravel()

    def emit(self, call: Call) -> None:
        b, lanes, taps = call.b, self.lanes, self.vertical.taps * self.horizontal.taps
        rows, columns = self._reaching(self.vertical), self._reaching(self.horizontal)
        patterns, pattern_of = self._masks()
        masks, index = b.table(patterns), b.table(pattern_of * patterns[0].size)
        epilogue = Epilogue(self, call, lanes)

        def masks_at(v: Index) -> Ptr:
            return masks + (
                int(pattern_of[v + 1]) * patterns[0].size if isinstance(v, int) else (index + v + 1).integer()
            )

        def masked(vector: Vec, v_masks: Ptr, slot: int, offset: int) -> Vec:
            return vector & (v_masks + slot * lanes).load(lanes) if offset else vector

        for channel in b.range(*self.share(call, self.result.channels, not self.splits_pixels)):
            plane, own = channel * self.result.pitch, call.constants + channel * (taps + 1)
            bias = own.splat(lanes)
            weights = {(i, j): (own + 1 + i * self.horizontal.taps + j).splat(lanes) for i in rows for j in columns}

            def column_sums(v: Index) -> dict[int, Vec]:
                if isinstance(v, int) and not 0 <= v < self.vectors:
                    return dict.fromkeys(columns, b.zeros(lanes))
                x, here = call.source + plane + v * lanes, masks_at(v)
                sums = {j: bias for j, dx in columns.items() if dx == 0}
                for i, dy in rows.items():
                    line = masked((x + dy * self.source.width).load(lanes), here, i, dy)
                    for j in columns:
                        sums[j] = sums[j].add_product(weights[i, j], line) if j in sums else weights[i, j] * line
                return sums

            start, stop = self.share(call, self.vectors, self.splits_pixels)
            before = {j: Var(total) for j, total in column_sums(start - 1).items()}
            middle = {j: Var(total) for j, total in column_sums(start).items()}
            unrolled = isinstance(start, int) and self.vectors <= T["unroll"]
            for v in range(self.vectors) if unrolled else b.range(start, stop):
                after, here = column_sums(v + 1), masks_at(v)
                terms = [] if 0 in columns.values() else [bias]
                for j, dx in columns.items():
                    low, high = (before[j].get(), middle[j].get()) if dx < 0 else (middle[j].get(), after[j])
                    shift = dx + lanes if dx < 0 else dx
                    terms.append(
                        masked(low.shuffle(high, range(shift, shift + lanes)), here, self.vertical.taps + j, dx)
                    )
                    before[j].set(middle[j].get())
                    middle[j].set(after[j])
                epilogue.store(sum(terms[1:], terms[0]), plane + v * lanes)

    @staticmethod
    def _reaching(axis: Axis) -> dict[int, int]:
        """Each tap and its offset."""
        return dict(enumerate(axis.offsets))

    def _masks(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct sets of masks, [set][tap of either axis][lane], and the set for each vector from -1 on."""
        pixel = np.arange(-self.lanes, (self.vectors + 1) * self.lanes).reshape(-1, self.lanes)
        y, x = np.divmod(pixel % self.source.area, self.source.width)
        inside = [
            (position + offset >= 0) & (position + offset < axis.extent)
            for position, axis in ((y, self.vertical), (x, self.horizontal))
            for offset in axis.offsets
        ]
        flags = np.stack(inside, axis=1)
        packed = np.packbits(flags.reshape(len(flags), -1), axis=1)
        _, firsts, pattern_of = np.unique(packed.view(f"V{packed.shape[1]}"), return_index=True, return_inverse=True)
        return -flags[firsts].astype(np.int32), pattern_of.ravel()
