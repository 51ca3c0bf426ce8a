"""The dense product on planes: one weight, times vectors of pixels. It suits few channels, and sparse neighbours."""

from __future__ import annotations

import functools

from onnx_ir import DataType

from workbench._arithmetic import ceil_div, power_of_two
from workbench.backends._packing import Packing
from workbench.backends.cpu._target import Target
from workbench.backends.cpu.kernels.call import Call, Scope
from workbench.backends.cpu.kernels.kernel import ChannelsFirst, Tile, source_of
from workbench.backends.cpu.kernels.panels import DenseWeight, Panels
from workbench.backends.cpu.kernels.tiles import tile_cycles
from workbench.loops._ir import Index, Value
from workbench.lower._formula import BATCH, COLUMN, ROW
from workbench.lower._places import Slot
from workbench.lower._program import Contraction, Group

_AHEAD = 1024  # floats of the weights


class ProductFirst(ChannelsFirst):
    """The few pixels that whole vectors leave are taken singly, with a vector along the tile's channels.
    So a 7x7 map costs 49 pixels' work, and not 64."""

    name = "product"

    @classmethod
    def refusal(cls, group: Group, target: Target) -> str | None:
        anchor = group.anchor
        assert isinstance(anchor, Contraction)
        floats = all(group.operands[at].dtype == DataType.FLOAT for at in (anchor.source, anchor.weight.numbers))
        if not floats or not anchor.weight.constant or group.frame[BATCH] > 1:
            return "channels first, it takes one constant float32 matrix"
        return "an image's pixels do not fill a vector" if group.frame[ROW] < target.lanes else None

    @property
    def label(self) -> str:
        return "product, float32, first"

    @property
    def singles(self) -> int:
        """As many as there are registers for."""
        left = self.pixels % self.lanes
        return left * (left <= (4 if self.target.registers >= 32 else 1))

    @property
    def vectors(self) -> int:
        return ceil_div(self.pixels - self.singles, self.lanes)

    def proposal(self) -> Tile:
        return Tile(*map(min, (8, 3) if self.target.registers >= 32 else (6, 2), self.largest_tile()))

    def largest_tile(self) -> Tile:
        return Tile(self.channels, self.vectors)

    @functools.cached_property
    def panels(self) -> Panels:
        return Panels(self.depth, self.channels, self.tile.lines)

    @property
    def tiles(self) -> int:
        return ceil_div(self.vectors, self.tile.vectors)

    @property
    def tasks(self) -> int:
        return self.tiles if self.splits_pixels else self.panels.count

    @property
    def cycles(self) -> float:
        turns = self.vectors / self.tile.vectors * tile_cycles(self.tile) + self.singles
        return 1.03 * self.panels.count * (self.depth + 4) * turns

    def packing(self, slot: Slot, zeros: float | None) -> Packing:
        return DenseWeight(slot, self.group.view(self.weight.numbers), self.panels)

    def emit(self, call: Call) -> None:
        b, step = call.b, self.tile.vectors * self.lanes
        last = self.vectors - (self.tiles - 1) * self.tile.vectors, self.singles
        alike = self.tiles - (last != (self.tile.vectors, 0))

        # So many tiles stay in a cache while every panel reads them.
        near, far = (size // (4 * self.depth * step) for size in (self.target.l1 // 2, self.target.l2 // 4))
        together = near if near >= 4 else max(far, 1)
        start, stop = call.share(self.tiles, self.splits_pixels)
        for first in b.range(start, stop, together, "tiles"):
            end = b.min(first + together, stop)
            for panel in b.range(*call.share(self.panels.count, not self.splits_pixels), name="panel"):
                for tile in b.range(first, b.min(end, alike), name="tile"):
                    self._tile(call, panel, tile * step, self.tile.vectors, 0)
                with b.when(end > alike if alike < self.tiles else b.constant(False, "bool")):
                    self._tile(call, panel, alike * step, *last)

    def _tile(self, call: Call, panel: Value, pixel: Index, vectors: int, singles: int) -> None:
        b, lanes, lines, channel = call.b, self.lanes, self.tile.lines, self.panels.column(call.b, panel)
        weights, wide = call.operands[self.weight.numbers] + panel * (lines * self.depth), power_of_two(lines)
        biases = [call.bias((0, 0, channel + line), ROW, lanes) for line in range(lines)]
        totals = [[b.variable(bias) for _ in range(vectors)] for bias in biases]
        others = [b.variable(call.bias((0, 0, channel), COLUMN, lines, False).resized(wide)) for _ in range(singles)]
        for k in b.range(0, self.depth, name="k"):
            x, w = call.address(source_of(self.group), (0, pixel, k)), weights + k * lines
            if self.pixels < 256:  # each weight is used briefly, and comes from far away
                (w + _AHEAD).prefetch()
            inputs = [(x + v * lanes).load(lanes) for v in range(vectors)]
            for weight, own in zip(b.splats(w, lines, lanes), totals, strict=True):
                for total, vector in zip(own, inputs, strict=True):
                    total.add_product(weight, vector)
            column = w.load(lines).resized(wide)
            for single, total in enumerate(others):
                total.add_product(column, (x + vectors * lanes + single).splat(wide))
        call.finish_columns([[total.get() for total in line] for line in totals], pixel, channel)
        if singles:
            sums, scope = [[total.get().resized(lines)] for total in others], Scope(call, COLUMN, lines, aligned=False)
            scope.finish(sums, lambda single, _: (0, pixel + vectors * lanes + single, channel))
