"""Timing several functions fairly on a noisy machine."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from workbench._progress import progress

_TURN = 0.03  # seconds that a function is timed for before the next one has its turn
_FEWEST_ROUNDS = 5
QUARTILES = ("q1_ms", "median_ms", "q3_ms")
Key = TypeVar("Key")
Row = dict[str, Any]


def interleave(calls: Mapping[Key, Callable[[], object]], seconds: float, turn: float = _TURN) -> dict[Key, Row]:
    """Each function's latency. They take short turns, so that noise hits them alike."""
    names = list(calls)
    rounds: dict[Key, list[np.ndarray]] = {name: [] for name in names}
    start, count = time.perf_counter(), 0
    with progress("Timing", total=100, bar_format="{l_bar}{bar}|") as bar:
        while count < _FEWEST_ROUNDS or time.perf_counter() - start < seconds:
            for name in names[count % len(names) :] + names[: count % len(names)]:
                wait_for_quiet()
                _repeat(calls[name], turn / 3, 2 if count == 0 else 1)  # wakes its threads and fills the caches
                rounds[name].append(_repeat(calls[name], turn, 1))
            count += 1
            done = min((time.perf_counter() - start) / seconds, count / _FEWEST_ROUNDS, 1)
            bar.update(int(100 * done) - bar.n)
    return latencies(rounds)


def latencies(rounds: Mapping[Key, Sequence[np.ndarray]]) -> dict[Key, Row]:
    """From the seconds of each call, round by round: each function's median and quartiles over the rounds.

    The machine's own speed drifts, so a round's times are first divided by how slow all the functions were in it.
    """
    logs = np.log([[np.median(each) for each in own] for own in rounds.values()])
    if len(logs) > 1:  # alone, a function's noise cannot be told from the machine's
        slowness = logs.mean(axis=0)
        logs -= slowness - np.median(slowness)
    quartiles = 1e3 * np.exp(np.percentile(logs, [25, 50, 75], axis=1))
    return {
        name: dict(zip(QUARTILES, found, strict=True)) | {"runs": sum(map(len, own))}
        for (name, own), found in zip(rounds.items(), quartiles.T.tolist(), strict=True)
    }


class Speedup(NamedTuple):
    """The ratio of two median times, and of their opposite quartiles."""

    low: float
    value: float
    high: float

    @property
    def is_open(self) -> bool:
        """Whether noise leaves it open which is faster: their quartiles overlap."""
        return self.low <= 1 <= self.high


def speedup(row: Mapping[str, Any], baseline: Mapping[str, Any], keys: Sequence[str] = QUARTILES) -> Speedup:
    low, middle, high = keys
    return Speedup(baseline[low] / row[high], baseline[middle] / row[middle], baseline[high] / row[low])


def beside(row: Row, baseline: Row | None) -> Row:
    """A latency with its speed-up, as records hold them."""
    if baseline is None:
        return row
    ratio = Speedup(1.0, 1.0, 1.0) if row is baseline else speedup(row, baseline)
    return row | dict(zip(("speedup_q1", "speedup", "speedup_q3"), ratio, strict=True))


def _repeat(call: Callable[[], object], seconds: float, fewest: int) -> np.ndarray:
    stamps = [time.perf_counter()]
    while len(stamps) <= fewest or stamps[-1] - stamps[0] < seconds:
        call()
        stamps.append(time.perf_counter())
    return np.diff(stamps)


def wait_for_quiet() -> None:
    """A runtime's threads spin for a while after a call, and would take cores from the next runtime."""
    for _ in range(50):
        used = time.process_time()
        time.sleep(0.01)  # the kernel counts other threads' time in ticks, so a shorter look would miss them
        if time.process_time() - used < 0.002:
            return
