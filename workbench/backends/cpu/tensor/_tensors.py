"""What stands for a graph's value while its nodes are fused."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
from onnx_ir import DataType

from workbench.backends._packing import Packing
from workbench.backends.cpu.tensor._formula import Expr
from workbench.backends.cpu.tensor._view import Mode, Shape, View

if TYPE_CHECKING:
    from workbench.backends.cpu.tensor._group import Group


class UnsupportedError(Exception):
    """Says why a node has no tensor kernel."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise UnsupportedError(otherwise)


@dataclass(eq=False)
class Block:
    """Of the arena, or a caller's array."""

    name: str
    nbytes: int
    outside: bool = False
    writers: list[Group] = field(default_factory=list)


@dataclass(frozen=True)
class Computed:
    """A term of a group, which is stored only if another group needs it. After a reduction its frame has one column."""

    group: Group
    expr: Expr
    frame: Shape


Place = Block | Packing


@dataclass(frozen=True)
class Tensor:
    source: Place | Computed | float
    view: View
    dtype: DataType

    @classmethod
    def number(cls, value: float, dtype: DataType) -> Tensor:
        return cls(float(value), View(()), dtype)

    @property
    def shape(self) -> Shape:
        return self.view.shape

    def each(self, change: Callable[[Tensor], Tensor]) -> Tensor:
        return change(self)

    def in_halves(self) -> Tensor:
        """An int64 one in memory, as int32 with one more axis: the low half, and then the high."""
        axes = tuple(tuple(Mode(size, 2 * stride) for size, stride in axis) for axis in self.view.axes)
        return Tensor(self.source, View((*axes, (Mode(2, 1),)), 2 * self.view.offset), DataType.INT32)

    def seen(self, view: View) -> Tensor:
        return replace(self, view=view)


@dataclass(frozen=True)
class Quantised:
    """(numbers - zero) * scale, all of one shape, and not yet computed: a product wants the numbers themselves."""

    numbers: Tensor
    scale: Tensor | None
    zero: Tensor | None

    dtype = DataType.FLOAT

    @property
    def shape(self) -> Shape:
        return self.numbers.shape

    @property
    def kind(self) -> tuple[DataType, bool]:
        return self.numbers.dtype, self.zero is not None

    @property
    def parts(self) -> list[Tensor]:
        return [part for part in (self.numbers, self.scale, self.zero) if part]

    def each(self, change: Callable[[Tensor], Tensor]) -> Quantised:
        return Quantised(change(self.numbers), self.scale and change(self.scale), self.zero and change(self.zero))


Value = Tensor | Quantised


def common_shape(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise UnsupportedError("its operands' shapes do not fit together") from None
