"""What all kernels share: their calling convention, their epilogue, and how threads divide their work."""

from __future__ import annotations

import functools
import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from llvmlite import ir

from workbench.backends.cpu._builder import Builder, Index, Int, Ptr, Vec
from workbench.backends.cpu._layout import LINE, Kind, Layout, Planes
from workbench.backends.cpu._target import Target


@dataclass(frozen=True)
class Call:
    """A kernel's arguments. Every thread makes the same call, with its own `part`."""

    b: Builder
    source: Ptr
    constants: Ptr
    result: Ptr
    residual: Ptr
    bounds: Ptr  # of the clamp
    part: Int


@dataclass(frozen=True)
class Kernel(ABC):
    """All that the code depends on is in the fields, so equal kernels share code. Weights are only data."""

    target: Target
    threads: int
    source: Layout
    result: Layout
    adds: bool  # the epilogue adds a residual
    clamps: bool  # and then applies Relu or Clip

    label: ClassVar[str]
    reads: ClassVar[tuple[Kind, ...]] = (Planes,)
    writes: ClassVar[tuple[Kind, ...]] = (Planes,)
    exact: ClassVar[bool] = False  # it reads nothing outside its source, which may therefore be a caller's array

    @abstractmethod
    def emit(self, call: Call) -> None: ...

    @property
    def cycles(self) -> float:
        """Roughly, with its operands in cache, from AVX-512 on Ice Lake. A kernel that has no rival need not say."""
        return 0

    @property
    def changing(self) -> float:
        """Further cycles, for a source or a result in another layout than the kernel's own."""
        return 0

    @property
    def fits(self) -> bool:
        return True

    @property
    def overreach(self) -> int:
        """How many floats it may read before and after an operand. The arena has margins for that."""
        return LINE

    @property
    def lanes(self) -> int:
        return min(self.target.lanes, self.result.channel_step)

    @property
    def vectors(self) -> int:
        """In a plane of the result."""
        return -(-self.result.pixels // self.lanes)

    @property
    def splits_pixels(self) -> bool:
        """On a large map a thread keeps the same pixels, in its own cache, from layer to layer.
        On a small one the weights are the larger part, so it takes some of the channels."""
        return self.result.pixels >= 256 * self.threads

    def share(self, call: Call, count: int, split: bool = True) -> tuple[Index, Index]:
        """This thread's range out of `count` units, or all of them if this is not the axis to `split`."""
        if not split or self.threads == 1:
            return 0, count
        return call.part * count // self.threads, (call.part + 1) * count // self.threads

    @functools.cached_property
    def symbol(self) -> str:
        return f"{type(self).__name__}_{hashlib.sha256(repr(self).encode()).hexdigest()[:16]}"

    def module(self) -> ir.Module:
        module = ir.Module(self.symbol)
        b = Builder(module, self.symbol, self.target, [Ptr, Ptr, Ptr, Ptr, Ptr, Int])
        self.emit(Call(b, *b.arguments))
        b.finish()
        return module


class Weighted(Kernel):
    """A kernel whose constants are a bias, and a matrix with a row for each output channel.

    Unless it says otherwise they lie as [block][bias, then each column][row]. In each group of channels the last
    block overlaps the one before it, rather than being ragged.
    """

    @property
    @abstractmethod
    def columns(self) -> int: ...

    def blocks(self) -> np.ndarray:
        """For each block, its channels."""
        return blocks_of(self.result.channels, 1)

    def words(self, nonzero: int) -> int:
        """The most that `pack` gives for a matrix with so many weights that are not zero."""
        return self.blocks().size * (1 + self.columns)

    def pack(self, matrix: np.ndarray, bias: np.ndarray) -> np.ndarray:
        return np.column_stack([bias, matrix])[self.blocks()].swapaxes(1, 2).ravel()

    def unpack(self, packed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        blocks, both = self.blocks(), np.empty((self.result.channels, 1 + self.columns), np.float32)
        both[blocks] = packed.reshape(len(blocks), 1 + self.columns, -1).swapaxes(1, 2)
        return both[:, 1:], both[:, 0]

    def multiply_adds(self, packed: np.ndarray) -> int:
        return self.result.channels * self.columns * self.result.pixels


def blocks_of(channels: int, rows: int, groups: int = 1) -> np.ndarray:
    each = channels // groups
    starts = np.arange(0, channels, each)[:, None] + np.minimum(np.arange(0, each, rows), each - rows)
    return starts.reshape(-1, 1) + np.arange(rows)


class Epilogue:
    """Residual, clamp and store, while the sums are still in registers."""

    def __init__(self, kernel: Kernel, call: Call, lanes: int) -> None:
        self._call, self._adds = call, kernel.adds
        self._bounds = (call.bounds.splat(lanes), (call.bounds + 1).splat(lanes)) if kernel.clamps else None

    def store(self, total: Vec, offset: Index, count: int | None = None) -> None:
        if self._adds:
            total = total + (self._call.residual + offset).load(total.lanes)
        (self._call.result + offset).store(total.clamp(*self._bounds) if self._bounds else total, count)
