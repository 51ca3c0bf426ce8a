"""One kernel's time under several schedules."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence

import numpy as np

from workbench._errors import WorkbenchError, check_positive
from workbench._progress import progress
from workbench._sampling import spread
from workbench._timing import Row, beside, latencies
from workbench.backends._schedule import Schedule
from workbench.measure._machine import describe_machine
from workbench.measure._quality import compare
from workbench.measure._record import Record
from workbench.runtime._examples import shapes_of
from workbench.runtime._feeds import Feeds
from workbench.runtime._function import Function
from workbench.runtime._levels import KernelView

_MOST_TILES, _FEWEST_ROUNDS, _CALLS = 12, 5, 3


def compare_schedules(
    function: Function,
    kernel: str,
    feeds: Feeds,
    schedules: Iterable[Schedule] | None = None,
    *,
    seconds: float = 2.0,
) -> Record:
    """Time `kernel` within calls of the whole function: as it is, and with each of `schedules`, all taking turns.

    By default those are up to twelve of the tiles that it can have. Each one's outputs are held against the function's.
    """
    if not isinstance(function, Function) or function._code.settings.backend != "cpu":
        raise WorkbenchError("Expected a function that wb.compile made for the CPU.")
    if not isinstance(kernel, str) or not isinstance(schedules, Iterable | None):
        raise WorkbenchError("Expected a kernel's name, and a list of wb.kernels.Schedule.")
    seconds, own, expected = check_positive("seconds", seconds), function.kernels[kernel], function.run(feeds)
    functions = {own.schedule: function}
    for schedule in progress("Compiling", _tiles(own) if schedules is None else list(schedules)):
        other = function.with_schedules({own.name: schedule})
        functions.setdefault(other.kernels[own.name].schedule, other)
    in_kernel, in_all = _take_turns(list(functions.values()), own.name, feeds, seconds)
    rows = [
        {"schedule": str(schedule), **compare(each.run(feeds), expected), "whole_ms": in_all[at]["median_ms"]}
        | beside(in_kernel[at], in_kernel[0])
        for at, (schedule, each) in enumerate(functions.items())
    ]
    settings: Row = {"model": function._code.source.label, "kernel": own.name, "shapes": shapes_of(feeds)}
    settings |= {"threads": function.report.threads, "isa": function.report.target.removesuffix(" code")}
    return Record("schedules", describe_machine(), settings | {"seconds": seconds}, {"schedules": rows})


def _tiles(kernel: KernelView) -> list[Schedule]:
    tiles = [Schedule(tile=choice.tile) for _, choice in kernel._stage.choices(kernel.name) if choice.tile]
    return [tiles[at] for at in spread(len(tiles))[:_MOST_TILES]]


def _take_turns(functions: Sequence[Function], name: str, feeds: Feeds, seconds: float) -> list[dict[int, Row]]:
    """The latencies of that kernel, and of all the kernels together."""
    rounds, start = {at: list[np.ndarray]() for at in range(len(functions))}, time.perf_counter()
    while len(rounds[0]) < _FEWEST_ROUNDS or time.perf_counter() - start < seconds:
        for at, function in enumerate(functions):
            calls = [function._warm_profile(feeds) for _ in range(_CALLS)]
            own = [sum(each.seconds for each in call if each.name == name) for call in calls]
            rounds[at].append(np.maximum([own, [sum(each.seconds for each in call) for call in calls]], 1e-9))
    return [latencies({at: [each[part] for each in own] for at, own in rounds.items()}) for part in (0, 1)]
