"""What stands for a graph's value while its nodes are fused."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx_ir import DataType

from workbench.lower._draft import Draft
from workbench.lower._formula import Expr
from workbench.lower._places import Lookup, Place
from workbench.lower._view import Shape, View


class UnsupportedError(Exception):
    """Says why a node cannot be lowered."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise UnsupportedError(otherwise)


@dataclass(frozen=True)
class Computed:
    """A term of a group, which is stored only if another group needs it. After a reduction its frame has one column."""

    group: Draft
    expr: Expr
    frame: Shape


@dataclass(frozen=True)
class Elements:
    """16-bit floats count as float32. Only the arrays and the constants that hold them are narrower."""

    source: Place | Computed | float | int
    view: View
    dtype: DataType

    @classmethod
    def number(cls, value: float, dtype: DataType = DataType.FLOAT) -> Elements:
        return cls(value if dtype == DataType.INT64 else float(value), View(()), dtype)

    @classmethod
    def table(cls, name: str, array: np.ndarray) -> Elements:
        dtype = DataType.FLOAT if array.dtype.kind == "f" else DataType.INT32
        return cls(Lookup(name, dtype, array.astype(dtype.numpy()).tobytes()), View.contiguous(array.shape), dtype)

    @classmethod
    def of(cls, group: Draft, expr: Expr, dtype: DataType) -> Elements:
        return cls(Computed(group, expr, group.frame), View.contiguous(group.shape), dtype)

    @property
    def shape(self) -> Shape:
        return self.view.shape

    @property
    def parts(self) -> list[Elements]:
        return [self]

    def each(self, change: Callable[[Elements], Elements]) -> Elements:
        return change(self)

    def seen(self, view: View) -> Elements:
        return Elements(self.source, view, self.dtype)


@dataclass(frozen=True)
class Quantised:
    """(numbers - zero) * scale, all of one shape, and not yet computed: a contraction wants the numbers themselves."""

    numbers: Elements
    scale: Elements | None = None
    zero: Elements | None = None

    dtype = DataType.FLOAT

    @property
    def shape(self) -> Shape:
        return self.numbers.shape

    @property
    def kind(self) -> tuple[DataType, bool]:
        return self.numbers.dtype, self.zero is not None

    @property
    def is_uniform(self) -> bool:
        """Whether all its numbers have one scale and one zero point."""
        return all(part.view.distinct == 1 for part in self.parts[1:])

    @property
    def parts(self) -> list[Elements]:
        return [part for part in (self.numbers, self.scale, self.zero) if part]

    def each(self, change: Callable[[Elements], Elements]) -> Quantised:
        return Quantised(change(self.numbers), self.scale and change(self.scale), self.zero and change(self.zero))


Operand = Elements | Quantised


def common_shape(*shapes: Shape) -> Shape:
    axes = [set(sizes) - {1} for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1)]
    require(all(len(sizes) <= 1 for sizes in axes), "its operands' shapes do not fit together")
    return tuple(next(iter(sizes), 1) for sizes in reversed(axes))
