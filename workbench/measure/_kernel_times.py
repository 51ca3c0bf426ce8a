"""Each kernel's time, and how near it comes to what the machine can do."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from workbench._progress import tell
from workbench.backends._stage import Timing
from workbench.runtime._feeds import Feeds
from workbench.runtime._function import Function

Row = dict[str, Any]
_NEAR_BYTES, _FAR_BYTES = 2**18, 2**24  # for each thread: within a second-level cache, and well beyond one
_FEWEST_RUNS = 3


def peaks_for(threads: int, isa: str | None = None, *, in_integers: bool) -> dict[str, float]:
    from workbench.backends.cpu._peak import peak_bytes, peak_multiply_adds

    peaks = {"peak_gflops": 2e-9 * peak_multiply_adds(threads, isa)}
    if in_integers:
        peaks["peak_integer_gops"] = 2e-9 * peak_multiply_adds(threads, isa, in_bytes=True)
    for name, size in {"near": _NEAR_BYTES, "far": max(_FAR_BYTES // threads, _FAR_BYTES // 4)}.items():
        peaks[f"{name}_gb_per_s"] = 1e-9 * peak_bytes(size, threads, isa)
    return peaks


def time_kernels(
    functions: Sequence[Function], feeds: Feeds, peaks: Mapping[str, Any], seconds: float
) -> list[list[Row]]:
    """A row for each kernel of each function. They take turns, so that noise hits them alike."""
    start, runs = time.perf_counter(), [list[list[Timing]]() for _ in functions]
    while len(runs[0]) < _FEWEST_RUNS or time.perf_counter() - start < seconds:
        for function, own in zip(functions, runs, strict=True):
            tell("Timing the kernels")
            own.append(function._warm_profile(feeds))
    return [_rows(function, own, peaks) for function, own in zip(functions, runs, strict=True)]


def _rows(function: Function, runs: Sequence[Sequence[Timing]], peaks: Mapping[str, Any]) -> list[Row]:
    times = np.array([[timing.seconds for timing in run] for run in runs])
    q1, medians, q3 = np.maximum(np.percentile(times, [25, 50, 75], axis=0), 1e-9).reshape(3, -1).tolist()

    rows, total = [], sum(medians)
    for timing, low, took, high in zip(runs[0], q1, medians, q3, strict=True):
        choice = function.report.layers.get(timing.name) if timing.multiply_adds else None
        gflops = 2e-9 * timing.multiply_adds / took
        peak = peaks.get("peak_integer_gops" if timing.in_integers else "peak_gflops")
        rows.append(
            {
                "name": timing.name,
                "kernel": timing.kernel,
                "zeros": choice.zeros if choice else None,
                "q1_ms": 1e3 * low,
                "median_ms": 1e3 * took,
                "q3_ms": 1e3 * high,
                "share_of_time": took / total,
                "multiply_adds": timing.multiply_adds,
                "bytes": timing.bytes_touched,
                "gflops": gflops or None,
                "share_of_peak": gflops / peak if gflops and peak else None,
                "in_integers": timing.in_integers,
                "gb_per_s": 1e-9 * timing.bytes_touched / took or None,
            }
        )
    return rows
