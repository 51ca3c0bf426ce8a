"""The most multiply-adds that this machine does in a second, and the most bytes that it reads, measured."""

from __future__ import annotations

import time
from dataclasses import dataclass

import numpy as np

from workbench.backends._memory import allocate
from workbench.backends.cpu._builder import Var
from workbench.backends.cpu._kernels.kernel import Call, Kernel
from workbench.backends.cpu._layout import LINE, Planes
from workbench.backends.cpu._objects import link
from workbench.backends.cpu._target import host_target
from workbench.backends.cpu._team import STEP, Team

_CHAINS, _TURNS = 12, 400_000  # enough independent sums to hide an FMA's latency, for about a millisecond
_STREAMS, _READ_BYTES = 8, 2**24


@dataclass(frozen=True)
class _Spin(Kernel):
    label = "peak"

    def emit(self, call: Call) -> None:
        lanes = self.target.lanes
        x, *starts = ((call.source + chain * LINE).load(lanes) for chain in range(_CHAINS + 1))
        sums = [Var(start) for start in starts]
        for _ in call.b.range(0, _TURNS):
            for total in sums:
                total.set(x.add_product(total.get(), x))
        for chain, total in enumerate(sums):
            (call.result + chain * LINE).store(total.get())


@dataclass(frozen=True)
class _Read(Kernel):
    """Each thread adds up a plane of its own, `turns` times."""

    turns: int

    label = "read"

    def emit(self, call: Call) -> None:
        b, lanes, own = call.b, self.target.lanes, call.source + call.part * self.source.channel_step
        sums = [Var(b.zeros(lanes)) for _ in range(_STREAMS)]
        length = self.source.pixels // _STREAMS
        for _ in b.range(0, self.turns):
            for start in b.range(0, length, lanes):
                for stream, total in enumerate(sums):
                    total.set(total.get() + (own + start + stream * length).load(lanes))
        for stream, total in enumerate(sums):
            (own + stream * lanes).store(total.get())


def peak_multiply_adds(threads: int, isa: str | None = None) -> float:
    target, planes = host_target(isa), Planes(1, _CHAINS + 1, 1, LINE)
    seconds = _best_time(_Spin(target, threads, planes, planes, False, False), 50)
    return threads * _TURNS * _CHAINS * target.lanes / seconds


def peak_bytes(size: int, threads: int, isa: str | None = None) -> float:
    """In a second, while each thread goes over `size` bytes again and again."""
    floats = (size // (4 * _STREAMS * LINE) | 1) * _STREAMS * LINE  # odd, so that the streams use different sets
    planes, turns = Planes(1, threads, 1, floats), max(1, _READ_BYTES // size)
    seconds = _best_time(_Read(host_target(isa), threads, planes, planes, False, False, turns), 15)
    return 4 * threads * turns * floats / seconds


def _best_time(kernel: Kernel, runs: int) -> float:
    team, library = Team(kernel.target, kernel.threads), link([kernel], kernel.target)
    memory = allocate(kernel.source.nbytes)
    memory[:] = 0  # pages that were never written are all one page
    steps, bases = np.zeros(1, STEP), np.array([memory.ctypes.data], np.int64)
    steps["kernel"] = library.address(kernel.symbol)

    best = np.inf
    with team.lock:
        for _ in range(runs):
            start = time.perf_counter()
            team.run(steps, bases, None)
            best = min(best, time.perf_counter() - start)
    return best
