"""Timing several functions fairly on a noisy machine."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from workbench._progress import progress

_TURN = 0.03  # seconds that a function is timed for before the next one has its turn
_FEWEST_ROUNDS = 5
Key = TypeVar("Key")


def interleave(
    calls: Mapping[Key, Callable[[], object]], seconds: float, turn: float = _TURN
) -> dict[Key, list[np.ndarray]]:
    """The time of each call, round by round. The functions take short turns, so that noise hits them alike."""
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
    return rounds


def latency(rounds: list[np.ndarray], peer: list[np.ndarray] | None) -> dict[str, Any]:
    times = 1e3 * np.concatenate(rounds)
    row = dict(zip(("q1_ms", "median_ms", "q3_ms"), np.percentile(times, [25, 50, 75]).tolist(), strict=True))
    if peer is not None:  # a ratio for each round, since the machine's own speed drifts
        ratios = [np.median(theirs) / np.median(ours) for ours, theirs in zip(rounds, peer, strict=True)]
        row |= zip(("speedup_q1", "speedup", "speedup_q3"), np.percentile(ratios, [25, 50, 75]).tolist(), strict=True)
    return row | {"runs": len(times)}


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
