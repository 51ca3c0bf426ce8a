"""What a kernel computes for each element of its frame, which has three axes: batch, row and column."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from onnx_ir import DataType

from workbench.backends.cpu.tensor._view import View

BATCH, ROW, COLUMN = range(3)
SUMS, COLUMN_SUMS, REDUCE = "sums", "column sums", "reduce"  # the terms that a kernel's own loops compute


class Access(NamedTuple):
    operand: int
    dtype: DataType
    view: View


class Term(NamedTuple):
    """A float32 or an int32. Narrower integers and booleans are widened as they are loaded."""

    op: str
    is_float: bool
    operands: tuple[int, ...] = ()  # earlier terms
    data: Any = None  # a constant's bits, a load's Access, a comparison's sign, or what a reduction applies


class Store(NamedTuple):
    access: Access
    term: int


class Formula:
    """Terms in an order in which they can be computed. Equal terms are one."""

    def __init__(self) -> None:
        self.terms: dict[Term, int] = {}

    def add(self, term: Term) -> Expr:
        return Expr(self, self.terms.setdefault(term, len(self.terms)), term.is_float)

    def constant(self, number: float, is_float: bool) -> Expr:
        bits = int(np.float32(number).view(np.int32)) if is_float else int(number)  # so that -0.0 is not 0.0
        return self.add(Term("constant", is_float, data=bits))


def _binary(op: str, reflected: bool = False) -> Callable[[Expr, Operand], Expr]:
    return lambda x, y: x.like(y).apply(op, x) if reflected else x.apply(op, y)


def _comparison(sign: str) -> Callable[[Expr, Operand], Expr]:
    return lambda x, y: x.apply("compare", y, is_float=False, data=sign)


@dataclass(frozen=True)
class Expr:
    """A term, with arithmetic that adds further terms to its formula."""

    formula: Formula
    index: int
    is_float: bool

    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("mul")
    __sub__, __rsub__ = _binary("sub"), _binary("sub", reflected=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", reflected=True)
    __and__, __or__, __xor__ = _binary("and_"), _binary("or_"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("ashr")
    __lt__, __le__, __gt__, __ge__, equals = map(_comparison, ("<", "<=", ">", ">=", "=="))

    # A NaN in the first operand is the result, and one in the second is ignored.
    at_least, at_most = _binary("at least"), _binary("at most")

    def like(self, other: Operand) -> Expr:
        return other if isinstance(other, Expr) else self.formula.constant(other, self.is_float)

    def apply(self, op: str, *others: Operand, is_float: bool | None = None, data: Any = None) -> Expr:
        operands = (self.index, *(self.like(other).index for other in others))
        return self.formula.add(Term(op, self.is_float if is_float is None else is_float, operands, data))

    def clamp(self, low: Operand, high: Operand) -> Expr:
        return self.at_least(low).at_most(high)

    def times_plus(self, factor: Operand, addend: Operand) -> Expr:
        return self.apply("multiply-add", factor, addend)

    def where(self, condition: Expr, otherwise: Operand) -> Expr:
        return self.apply("where", condition, otherwise)

    def bits(self) -> Expr:
        """A float's bits as an integer, or the other way round."""
        return self.apply("bits", is_float=not self.is_float)

    def to_float(self) -> Expr:
        return self if self.is_float else self.apply("sitofp", is_float=True)

    def reduce(self, op: str) -> Expr:
        """Along the columns, by "add", "at least" or "at most"."""
        return self.apply(REDUCE, data=op)


Operand = Expr | float


def needed(terms: Sequence[Term], roots: Iterable[int], known: Container[int] = ()) -> list[int]:
    """What must be computed for the roots, in order."""
    found, waiting = set(), list(roots)
    while waiting:
        if (index := waiting.pop()) not in found and index not in known:
            found.add(index)
            waiting += terms[index].operands
    return sorted(found)


def variation(terms: Sequence[Term]) -> list[set[int]]:
    """For each term, the axes whose loops it must stay inside."""
    own = {SUMS: {BATCH, ROW, COLUMN}, COLUMN_SUMS: {BATCH, COLUMN}, REDUCE: {BATCH, ROW}}
    axes: list[set[int]] = []
    for term in terms:
        loaded = {axis for axis in range(3) if term.op == "load" and term.data.view.varies_along(axis)}
        axes.append(own.get(term.op) or loaded.union(*(axes[operand] for operand in term.operands)))
    return axes
