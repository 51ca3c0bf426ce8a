"""Choosing devices for a graph: one that has room for all of it, or several that each take a run of its nodes."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence

import onnx_ir as ir

from workbench._errors import WorkbenchError
from workbench._progress import progress
from workbench.backends._packing import Read
from workbench.backends._partition import can_pass
from workbench.graph._nodes import reads, static_shape
from workbench.graph._sticks import layout_of
from workbench.runtime._code import Code
from workbench.runtime._collector import Collector
from workbench.runtime._device import Device, Known, Usage

Placement = list[tuple[Device, Code]]


def split(name: str, whole: Code, devices: Sequence[Device], read: Read, known: Known) -> Placement:
    """Each piece goes to the device that takes the most of what is left. No machine code is made to find out."""
    nodes = list(whole.source.model.graph)
    cuts = [*_cuts(nodes), len(nodes)]

    @functools.cache
    def code(start: int, stop: int) -> Code:
        bar.update()
        if (start, stop) == (0, len(nodes)):
            return whole
        return Code(whole.source.piece(start, stop), whole.settings, lambda layer: whole.plan.get(layer.name))

    def needs(device: Device, start: int, stop: int) -> Usage:
        return device._needs(Collector(code(start, stop), read), known)

    placement: Placement = []
    start, left = 0, sorted(devices, key=lambda device: -device.free)
    with progress("Placing", unit=" tries") as bar:
        while not placement or start < len(nodes):
            stops = cuts[bisect.bisect_right(cuts, start) :] or cuts
            # An empty device has nothing to share, so of those only the largest is worth asking.
            asked = [d for d in left if d.functions] + [d for d in left if not d.functions][:1]
            reach = {d: _furthest(stops, functools.partial(needs, d, start), d.free) for d in asked}
            if not (offers := {device: stop for device, stop in reach.items() if stop is not None}):
                why = "every device has a piece already"
                if left:
                    least = needs(left[0], start, stops[0]).total_bytes
                    why = f"the next piece needs {least:,} bytes, and no device without one has over {left[0].free:,}"
                raise _no_room(name, needs(devices[0], 0, len(nodes)), devices, nodes[start:], why)
            stop = max(offers.values())
            best = min(
                (device for device in offers if offers[device] == stop),
                key=lambda device: (needs(device, start, stop).total_bytes, -device.free),
            )
            placement.append((best, code(start, stop)))
            left.remove(best)
            start = stop
    return placement


def _cuts(nodes: Sequence[ir.Node]) -> list[int]:
    """The places between nodes where all that crosses is a plain tensor of a static shape."""
    last = {value: index for index, node in enumerate(nodes) for value in reads(node)}
    blocked = [0] * (len(nodes) + 1)  # as changes from one place to the next
    for index, node in enumerate(nodes):
        for value in node.outputs:
            if value in last and (not can_pass(value) or static_shape(value) is None or layout_of(value)):
                blocked[index + 1] += 1
                blocked[last[value] + 1] -= 1
    return [place for place, count in enumerate(itertools.accumulate(blocked[:-1])) if place and not count]


def _furthest(stops: Sequence[int], needs: Callable[[int], Usage], free: int) -> int | None:
    if needs(stops[-1]).total_bytes <= free:
        return stops[-1]

    def is_hopeless(stop: int) -> bool:
        usage = needs(stop)
        return usage.constant_bytes + usage.activation_bytes > free

    # Constants and activations grow with the piece. What crosses the cut does not, so from there it goes back.
    hopeful = stops[: bisect.bisect_left(stops, True, key=is_hopeless)]
    return next((stop for stop in reversed(hopeful) if needs(stop).total_bytes <= free), None)


def _no_room(name: str, whole: Usage, devices: Sequence[Device], left: Sequence[ir.Node], why: str) -> WorkbenchError:
    free = ", ".join(f"'{device.name}' {device.free:,}" for device in devices)
    message = f"The function '{name}' does not fit. Whole, it needs {whole._in_words()}; the bytes free are: {free}."
    return WorkbenchError(message + (f" Split, it stops at the node '{left[0].name}': {why}." if left else ""))
