"""Choosing devices for a graph: one that has room for all of it, or several that each take a run of its nodes.

Finding out whether a piece fits takes planning its memory, but no machine code.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Hashable, Sequence

from workbench._errors import WorkbenchError
from workbench._progress import progress
from workbench.backends._memory import aligned
from workbench.backends._packing import Read
from workbench.backends._partition import can_pass
from workbench.backends._stage import Lifetime, live_bytes, size_of
from workbench.graph._nodes import name_of, reads
from workbench.graph._sticks import layout_of
from workbench.runtime._code import Code
from workbench.runtime._collector import Collector
from workbench.runtime.devices._device import Device, Known, Usage

Placement = list[tuple[Device, Code]]
_MOST_DEAD_ENDS = 32


def split(name: str, whole: Code, devices: Sequence[Device], read: Read, known: Known) -> Placement:
    with progress("Placing", unit=" tries") as bar:
        search = _Search(whole, read, known, bar.update)
        if placement := search.place(0, sorted(devices, key=lambda device: -device.free)):
            return placement
    free = ", ".join(f"'{device.name}' {device.free:,}" for device in devices)
    needed = search.needs(devices[0], 0, len(search.nodes))._in_words()
    raise WorkbenchError(
        f"The function '{name}' does not fit. Whole, it needs {needed}; the bytes free are: {free}.{search.obstacle}"
    )


class _Search:
    """A device takes as much of what is left as it can. The one that gets furthest is tried first."""

    def __init__(self, whole: Code, read: Read, known: Known, tick: Callable[[], object]) -> None:
        self._whole, self._read, self._known, self._tick = whole, read, known, tick
        self.nodes = list(whole.source.model.graph)
        self._last_read = {value: index for index, node in enumerate(self.nodes) for value in reads(node)}
        self._cuts = [*([] if whole.sizing else self._find_cuts()), len(self.nodes)]
        self._code = functools.lru_cache(8)(self._cut_out)
        self._usages: dict[tuple[Device | None, int, int], Usage] = {}
        self._dead_ends: set[Hashable] = set()
        self._furthest_start = -1
        self.obstacle = ""

    def place(self, start: int, left: Sequence[Device]) -> Placement | None:
        state = start, tuple(map(_kind, left))
        if state in self._dead_ends or len(self._dead_ends) >= _MOST_DEAD_ENDS:
            return None
        stops, end = self._cuts[bisect.bisect_right(self._cuts, start) :] or self._cuts, len(self.nodes)
        distinct = {_kind(device): device for device in reversed(left)}.values()
        offers = [(device, stop) for device in distinct if (stop := self._reach(device, start, stops)) is not None]

        def merit(offer: tuple[Device, int]) -> tuple[int, ...]:
            device, stop = offer
            # Whole functions spread out. A piece takes the tightest fit, which leaves the most for the next.
            room = -device.free if (start, stop) == (0, end) else device.free
            usage = self.needs(device, start, stop)
            tenths_shared = 10 * usage.shared_bytes // (usage.shared_bytes + usage.constant_bytes or 1)
            return -stop, -tenths_shared, room, left.index(device)

        for device, stop in sorted(offers, key=merit):
            rest = [] if stop == end else self.place(stop, [other for other in left if other is not device])
            if rest is not None:
                return [(device, self._code(start, stop)), *rest]
        self._dead_ends.add(state)
        if start > self._furthest_start and start < end:
            self._furthest_start, why = start, "every device has a piece already"
            if left:
                least = self.needs(left[0], start, stops[0]).total_bytes
                why = f"the next piece needs {least:,} bytes, and no device without one has over {left[0].free:,}"
            self.obstacle = f" Split, it stops at the node '{self.nodes[start].name}': {why}."
        return None

    def needs(self, device: Device, start: int, stop: int) -> Usage:
        key = None if device._is_empty else device, start, stop  # empty ones have nothing to share
        if key not in self._usages:
            self._usages[key] = device._needs(Collector(self._code(start, stop), self._read), self._known)
        return self._usages[key]

    def _reach(self, device: Device, start: int, stops: Sequence[int]) -> int | None:
        """The last stop that fits. All but its outputs grows with a piece, so the first of a range bounds the rest."""
        free, leaving, ranges = device.free, self._leaving(start) if len(stops) > 1 else [], [stops]
        while ranges:
            *earlier, last = ranges.pop()
            if self.needs(device, start, last).total_bytes <= free:
                return last
            if earlier:
                least = self.needs(device, start, earlier[0]).total_bytes - leaving[earlier[0]]
                hopeful = [stop for stop in earlier if least + leaving[stop] <= free]
                ranges += filter(None, (hopeful[: len(hopeful) // 2], hopeful[len(hopeful) // 2 :]))
        return None

    def _leaving(self, start: int) -> list[int]:
        """For each stop, the bytes that a piece from `start` would hand on."""
        end, spans = len(self.nodes), []
        for index, node in enumerate(self.nodes[start:], start):
            for value in node.outputs:
                last = end if value.is_graph_output() else self._last_read.get(value, index)
                spans.append(Lifetime(name_of(value), aligned(size_of(value) or 0), index + 1, last))
        return live_bytes(spans, end + 1)

    def _find_cuts(self) -> list[int]:
        """The places between nodes where all that crosses is a plain tensor of a static shape."""
        obstacles = [
            Lifetime(name_of(value), 1, index + 1, self._last_read[value])
            for index, node in enumerate(self.nodes)
            for value in node.outputs
            if value in self._last_read and (not can_pass(value) or size_of(value) is None or layout_of(value))
        ]
        return [place for place, count in enumerate(live_bytes(obstacles, len(self.nodes))) if place and not count]

    def _cut_out(self, start: int, stop: int) -> Code:
        self._tick()
        whole = self._whole
        if (start, stop) == (0, len(self.nodes)):
            return whole
        return Code(whole.source.piece(start, stop), whole.settings, lambda layer: whole.plan.get(layer.name))


def _kind(device: Device) -> Hashable:
    """Empty devices of one size are interchangeable."""
    return device.memory if device._is_empty else device
