"""The most multiply-adds that this machine does in a second, measured."""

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


def peak_multiply_adds(threads: int, isa: str | None = None) -> float:
    target, planes = host_target(isa), Planes(1, _CHAINS + 1, 1, LINE)
    kernel, team = _Spin(target, threads, planes, planes, False, False), Team(target, threads)
    library, memory = link([kernel], target), allocate(planes.nbytes)
    steps, bases = np.zeros(1, STEP), np.array([memory.ctypes.data], np.int64)
    steps["kernel"] = library.address(kernel.symbol)

    best = np.inf
    with team.lock:
        for _ in range(50):
            start = time.perf_counter()
            team.run(steps, bases, None)
            best = min(best, time.perf_counter() - start)
    return threads * _TURNS * _CHAINS * target.lanes / best
