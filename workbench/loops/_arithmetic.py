"""Arithmetic on numbers that are not known yet. A formula's terms and a kernel's values share it, and its notation."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

A = TypeVar("A", bound="Arithmetic")
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")

_BINDING = {
    **dict.fromkeys(COMPARISONS, 1),
    **{"|": 2, "^": 3, "&": 4, "<<": 5, ">>": 5, "+": 6, "-": 6, "*": 7, "/": 7, "//": 7, "%": 7},
}
_TIGHTEST = 8


def _unary(op: str) -> Callable[[A], A]:
    return lambda x: x.apply(op)


def _binary(op: str) -> Callable[[A, Any], A]:
    return lambda x, y: x.apply(op, y, element="bool" if op in COMPARISONS else None)


def _reflected(op: str) -> Callable[[A, Any], A]:
    return lambda x, y: x.like(y).apply(op, x)


class Arithmetic(ABC):
    """Elements have NumPy's names for their types. `//` and `%` are for integers that are not negative."""

    __slots__ = ()
    element: str

    @abstractmethod
    def constant(self, number: float) -> Self:
        """Of its own type."""

    @abstractmethod
    def apply(self, op: str, *others: Self | float, element: str | None = None) -> Self: ...

    def like(self, other: Self | float) -> Self:
        return other if isinstance(other, Arithmetic) else self.constant(other)

    def __bool__(self) -> bool:
        raise TypeError("this value is not known until the code runs, so Python cannot branch on it")

    __add__ = __radd__ = _binary("+")
    __mul__ = __rmul__ = _binary("*")
    __sub__, __rsub__ = _binary("-"), _reflected("-")
    __truediv__, __rtruediv__ = _binary("/"), _reflected("/")
    __floordiv__, __mod__ = _binary("//"), _binary("%")
    __and__, __or__, __xor__ = _binary("&"), _binary("|"), _binary("^")
    __lshift__, __rshift__ = _binary("<<"), _binary(">>")
    __lt__, __le__, __gt__, __ge__ = _binary("<"), _binary("<="), _binary(">"), _binary(">=")
    equals, differs = _binary("=="), _binary("!=")

    # A NaN in the first operand is the result, and one in the second is ignored.
    at_least, at_most = _binary("max"), _binary("min")

    # Of floats.
    __neg__, __abs__, sqrt = _unary("negate"), _unary("abs"), _unary("sqrt")
    exp, log, log1p = _unary("exp"), _unary("log"), _unary("log1p")
    erf, tanh, sigmoid = _unary("erf"), _unary("tanh"), _unary("sigmoid")
    sin, cos = _unary("sin"), _unary("cos")
    floor, round = _unary("floor"), _unary("round")

    def clamp(self, low: Self | float, high: Self | float) -> Self:
        return self.at_least(low).at_most(high)

    def times_plus(self, factor: Self | float, addend: Self | float) -> Self:
        return self.apply("multiply-add", factor, addend)

    def where(self, condition: Self, otherwise: Self | float) -> Self:
        return self.apply("where", condition, otherwise)

    def is_nan(self) -> Self:
        return self.differs(self)

    def to(self, element: str) -> Self:
        """As C converts: a float is cut toward zero and must be in range, and an integer wraps."""
        if element == self.element:
            return self
        return self.differs(0) if element == "bool" else self.apply("convert", element=element)

    def nearest(self) -> Self:
        """The int32 nearest to a float of less than 2^22, with ties to even. A NaN or a float below -2^22 gives
        some number that is no higher than that."""
        return self.apply("nearest", element="int32")


class Text(NamedTuple):
    words: str
    binding: int = _TIGHTEST

    def within(self, binding: int) -> str:
        return self.words if self.binding >= binding else f"({self.words})"


def spell(op: str, operands: Sequence[Text], element: str) -> Text:
    """As Python would have it."""
    if op in _BINDING:
        binding = _BINDING[op]
        return Text(f"{operands[0].within(binding)} {op} {operands[1].within(binding + 1)}", binding)
    if op == "multiply-add":
        return spell("+", [operands[2], spell("*", operands[:2], element)], element)
    if op == "where":
        return Text("{} if {} else {}".format(*(each.within(1) for each in operands)), 0)
    return Text(f"{element if op == 'convert' else op}({', '.join(each.words for each in operands)})")


def spell_number(number: float, element: str) -> Text:
    return Text(f"{number:.7g}" if element == "float32" else str(bool(number) if element == "bool" else number))
