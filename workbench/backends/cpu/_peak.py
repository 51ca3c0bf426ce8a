"""The most multiply-adds that this machine does in a second, and the most bytes that it reads, measured."""

from __future__ import annotations

import time
from dataclasses import dataclass

import numpy as np

from workbench.backends._memory import allocate
from workbench.backends.cpu._layout import LINE
from workbench.backends.cpu._objects import Unit, link
from workbench.backends.cpu._target import Target, host_target
from workbench.backends.cpu._team import Job, Team
from workbench.loops._builder import Builder
from workbench.loops._ir import Code, Pointer

_CHAINS, _TURNS = 12, 400_000  # enough independent sums to hide an FMA's latency, for about a millisecond
_STREAMS, _READ_BYTES = 8, 2**24


@dataclass(frozen=True)
class _Loop(Unit):
    """Each thread works in its own scratch. It adds up so many floats, `turns` times, or with none it multiplies."""

    target: Target
    turns: int
    floats: int = 0
    in_bytes: bool = False

    def loops(self) -> Code:
        b, lanes, length = Builder("peak"), self.target.lanes, self.floats // _STREAMS
        _, own = b.parameter(Pointer, "operands"), b.parameter(Pointer, "scratch", "float32")
        own = own.as_pointer_to("int32" if self.in_bytes else "float32")
        x, *starts = ((own + chain * LINE).load(lanes) for chain in range(1 + (_STREAMS if length else _CHAINS)))
        sums = [b.variable(start) for start in starts]
        for _ in b.range(0, self.turns):
            for start in b.range(0, length or 1, lanes):
                for stream, total in enumerate(sums):
                    if length:
                        total.add((own + start + stream * length).load(lanes))
                    elif self.in_bytes:  # with a fixed operand, its products would be made only once
                        y, z = total.get(), sums[(stream + 1) % _CHAINS].get()
                        words = (x, y), (y, x), (y, y), (y, z)
                        total.add_dots(
                            *((left.bits(self.target.left_bytes), right.bits("int8")) for left, right in words)
                        )
                    else:
                        total.set(total.get().times_plus(x, x))
        for chain, total in enumerate(sums):
            (own + chain * LINE).store(total.get())
        return b.finish()


def peak_multiply_adds(threads: int, isa: str | None = None, in_bytes: bool = False) -> float:
    loop = _Loop(target := host_target(isa), _TURNS, in_bytes=in_bytes)
    return threads * _TURNS * _CHAINS * target.lanes * (16 if in_bytes else 1) / _best_time(loop, threads, 50)


def peak_bytes(size: int, threads: int, isa: str | Target | None = None) -> float:
    """In a second, while each thread goes over `size` bytes again and again."""
    floats = (size // (4 * _STREAMS * LINE) | 1) * _STREAMS * LINE  # odd, so that the streams use different sets
    turns = max(1, _READ_BYTES // size)
    return 4 * threads * turns * floats / _best_time(_Loop(host_target(isa), turns, floats), threads, 15)


def _best_time(loop: _Loop, threads: int, runs: int) -> float:
    team, library = Team(loop.target, threads), link([loop], loop.target)
    memory = allocate(threads * 4 * max(loop.floats, 2 * _CHAINS * LINE)).reshape(threads, -1)
    memory[:] = 0  # pages that were never written are all one page
    calls = np.array([(library.address(loop.symbol), 0, own.ctypes.data, 0, 1) for own in memory], np.int64)
    nothing, one = np.zeros(0, np.int64), np.ones(2, np.int64)

    best, job = np.inf, Job(one, nothing, nothing, calls, np.zeros(1, np.int64), image=0, batch=1, images=1)
    with team.lock:
        for _ in range(runs):
            start = time.perf_counter()
            team.run(job)
            best = min(best, time.perf_counter() - start)
    return best
