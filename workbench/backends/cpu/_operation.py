"""A call of a kernel, before anything has an address."""

from __future__ import annotations

from dataclasses import dataclass

from workbench.backends.cpu._constants import Bounds, Weights
from workbench.backends.cpu._kernels.kernel import Kernel


@dataclass(frozen=True)
class Place:
    buffer: str
    outside: bool = False  # a caller's array, and not in the arena
    offset: int = 0  # in bytes


@dataclass(frozen=True)
class Operation:
    """A kernel, and what it works on."""

    name: str
    kernel: Kernel
    source: Place
    result: Place
    residual: Place | None = None
    weights: Weights | None = None
    bounds: Bounds | None = None
    others: tuple[Operation, ...] = ()  # a call for each of the other threads, if they do not share this one

    def for_thread(self, thread: int) -> Operation:
        return self.others[thread - 1] if thread and self.others else self
