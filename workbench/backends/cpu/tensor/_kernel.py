"""What the tensor kernels share."""

from __future__ import annotations

import functools
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from llvmlite import ir

from workbench.backends.cpu._builder import Builder, Int, Ptr
from workbench.backends.cpu._target import Target
from workbench.backends.cpu.tensor._formula import Store, Term
from workbench.backends.cpu.tensor._scope import Scope
from workbench.backends.cpu.tensor._view import Shape


@dataclass(frozen=True)
class TensorKernel(ABC):
    """Loops over a frame that store a formula's results. Its first argument is a table of its operands' addresses.

    No result shares memory with an operand. So where a count is ragged, the last vector or tile overlaps the one before
    it, and nothing is masked.
    """

    target: Target
    threads: int
    frame: Shape
    operands: int
    terms: tuple[Term, ...]
    stores: tuple[Store, ...]

    @property
    @abstractmethod
    def label(self) -> str: ...

    @abstractmethod
    def emit(self, scope: Scope, part: Int) -> None: ...

    @property
    def multiply_adds(self) -> int:
        return 0

    @property
    def lanes(self) -> int:
        return min(self.target.lanes, self.frame[-1])

    def share(self, part: Int, count: int) -> Iterator[Int]:
        """A loop over this thread's units of work."""
        return part.b.range(part * count // self.threads, (part + 1) * count // self.threads)

    @functools.cached_property
    def symbol(self) -> str:
        return f"{type(self).__name__}_{hashlib.sha256(repr(self).encode()).hexdigest()[:16]}"

    def module(self) -> ir.Module:
        module = ir.Module(self.symbol)
        b = Builder(module, self.symbol, self.target, [Ptr, Ptr, Ptr, Ptr, Ptr, Int])  # as the team calls any kernel
        table, *_, part = b.arguments
        self.emit(Scope(b, self.terms, [(table + 2 * at).pointer() for at in range(self.operands)], self.lanes), part)
        b.finish()
        return module


def split_evenly(count: int, most: int) -> tuple[int, int]:
    """The fewest equal pieces of at most this size that cover the count: how many, and their size."""
    pieces = -(-count // most)
    return pieces, -(-count // pieces)
