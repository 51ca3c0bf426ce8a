"""The loop IR: a function is a list of statements, of which loops and branches have lists of their own.

Python runs while the code is built, and these objects stand for what happens when it runs.
"""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Set
from typing import Any, Self, TypeVar

import numpy as np

from workbench.graph._sizes import Polynomial, Unknown
from workbench.loops._arithmetic import COMPARISONS, Arithmetic

INDEX = "int64"
ELEMENTS = ("float32", "bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
EFFECTS = ("store", "set", "prefetch", "release", "exchange", "call", "for", "if", "forever", "leave unless", "return")

_OF_FLOATS = "/ abs cos erf exp floor log log1p multiply-add nearest negate round sigmoid sin sqrt tanh".split()
_NOT_FOR = {"float32": "// % & | ^ << >>".split(), "bool": [*_OF_FLOATS, *"+ - * // % << >>".split()]}
_FOLDED: dict[str, Callable[[int, int], int]] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod},
    **{"min": min, "max": max, "<": operator.lt, ">": operator.gt, ">=": operator.ge, "==": operator.eq},
}


class Statement:
    """What it gives has so many lanes of an element, and none if it is a scalar."""

    __slots__ = ("blocks", "code", "data", "element", "lanes", "name", "op", "operands", "origin")

    def __init__(self, code: Code, op: str, element: str, lanes: int, operands: Sequence[Statement], data: Any) -> None:
        self.code, self.op, self.element, self.lanes = code, op, element, lanes
        self.operands, self.data = operands, data
        self.name, self.origin = "", code.origin
        self.blocks: Sequence[list[Statement]] = ()

    def named(self, name: str) -> Self:
        """In the printed loops."""
        self.name = self.name or name
        return self


S = TypeVar("S", bound=Statement)


class Value(Statement, Arithmetic):
    """A number, or a vector of any length."""

    __slots__ = ()

    def constant(self, number: float) -> Value:
        return self.code.constant(number, self.element, self.lanes)

    def apply(self, op: str, *others: Value | float, element: str | None = None) -> Value:
        operands = (self, *map(self.like, others))
        for other in operands[2 if op == "where" else 1 :]:
            if (other.element, other.lanes) != (self.element, self.lanes):
                raise TypeError(f"'{op}' takes operands of one type, not {self.type} and {other.type}")
        if op in _NOT_FOR.get(self.element, _OF_FLOATS):
            raise TypeError(f"'{op}' is not for {self.element}")
        if op == "where" and (operands[1].element != "bool" or operands[1].lanes not in (0, self.lanes)):
            raise TypeError(f"a condition is a bool, or one for each lane, not {operands[1].type}")
        is_index = self.element == INDEX and not self.lanes
        if is_index and op in _FOLDED and (simpler := _simplified(op, *operands)) is not None:
            return simpler
        return self.code.pure(Value, op, _known(element or self.element), self.lanes, *operands)

    @property
    def type(self) -> str:
        return f"{self.lanes} lanes of {self.element}" if self.lanes else f"one {self.element}"

    def bits(self, element: str) -> Value:
        """The same bits, as elements of that type."""
        lanes = self.lanes * size_of(self.element) // size_of(element)
        return self if element == self.element else self.code.pure(Value, "bits", element, lanes, self)

    def lane(self, index: int) -> Value:
        if index not in range(max(self.lanes, 1)):
            raise IndexError(f"there is no lane {index} in {self.type}")
        return self.code.pure(Value, "lane", self.element, 0, self, data=index) if self.lanes else self

    def broadcast(self, lanes: int) -> Value:
        """One number in every lane."""
        if self.lanes > 1:
            raise TypeError(f"only one number can be broadcast, not {self.type}")
        return self.code.pure(Value, "broadcast", self.element, lanes, self.lane(0))

    def shuffle(self, following: Value, lanes: Sequence[int]) -> Value:
        """These lanes of the two vectors laid end to end."""
        if (order := tuple(lanes)) == tuple(range(self.lanes)):
            return self
        return self.code.pure(Value, "shuffle", self.element, len(order), self, following, data=order)

    def pick(self, lanes: Sequence[int | None]) -> Value:
        """These lanes, with a zero for each None."""
        return self.shuffle(self.constant(0), [self.lanes if lane is None else lane for lane in lanes])

    def resized(self, lanes: int) -> Value:
        """Its first lanes, and zeros if it has too few."""
        return self.pick([lane if lane < self.lanes else None for lane in range(lanes)])

    def fold(self, op: str = "+") -> Value:
        """All its lanes into a scalar, by "+", "max" or "min"."""
        name = {"+": "sum_of_lanes", "max": "largest_lane", "min": "least_lane"}[op]
        return self.code.pure(Value, name, self.element, 0, self)

    def in_order(self) -> Value:
        """The same register's worth, but it is worked out before anything that the code does to memory later."""
        return self.code.add(Value, "in_order", self.element, self.lanes, self)

    def plus_dot(self, x: Value, y: Value, bounded: bool = False) -> Value:
        """Each lane gains the products of the numbers that x and y have for it: one number by another, two int16 by
        two (on ARM, one by one), or four of the target's `left_bytes` by four int8. `bounded` promises that each two of
        those add up within int16. On x86 from AVX2 up the lanes may be int16, and then gain two products of bytes."""
        if x.element == "float32":
            return x.times_plus(y, self)
        if x.element == self.element:
            return self + x * y
        return self.code.pure(Value, "dot", self.element, self.lanes, self, x, y, data=bounded)


Index = Value | int


class Pointer(Statement):
    """The address of an element. Adding to it counts in elements."""

    __slots__ = ()

    def __add__(self, count: Index) -> Pointer:
        """The constant part is added last, where it costs no instruction."""
        (base, before), (moving, fixed) = _parts(self), _parts(self.code.index(count))
        assert isinstance(base, Pointer)
        for step in (moving, self.code.index(before + fixed) if before + fixed else None):
            base = base if step is None else self.code.pure(Pointer, "+", self.element, 0, base, step)
        return base

    def as_pointer_to(self, element: str) -> Pointer:
        return self if element == self.element else self.code.pure(Pointer, "cast", element, 0, self)

    def address(self) -> Value:
        return self.code.pure(Value, "address", INDEX, 0, self)

    def load(self, lanes: int = 0) -> Value:
        return self.code.add(Value, "load", self.element, lanes, self)

    def splat(self, lanes: int) -> Value:
        """One element in every lane."""
        return self.load().broadcast(lanes)

    def integer(self) -> Value:
        """The int32 that is there, as an index."""
        return self.as_pointer_to("int32").load().to(INDEX)

    def pointer(self, element: str = "float32") -> Pointer:
        """The address that is there."""
        return self.code.add(Pointer, "load", element, 0, self)

    def store(self, value: Value) -> None:
        self.code.add(Statement, "store", "", 0, self, value)

    def store_integer(self, index: Value) -> None:
        self.store(index.to("int32"))

    def prefetch(self, level: int = 1) -> None:
        """Start fetching this line into the cache of that level. Any address will do."""
        self.code.add(Statement, "prefetch", "", 0, self, data=level)

    def where(self, condition: Value, otherwise: Pointer) -> Pointer:
        return self.code.pure(Pointer, "where", self.element, 0, self, condition, otherwise)


class Variable(Statement):
    """A value that changes from one turn of a loop to the next. It stays in a register."""

    __slots__ = ()

    def get(self) -> Value:
        return self.code.add(Value, "get", self.element, self.lanes, self)

    def set(self, value: Value) -> None:
        if (value.element, value.lanes) != (self.element, self.lanes):
            raise TypeError(f"a variable that holds {self.get().type} cannot take {value.type}")
        self.code.add(Statement, "set", "", 0, self, value)

    def add(self, value: Value | float) -> None:
        self.set(self.get() + value)

    def add_dots(self, *pairs: Sequence[Value]) -> None:
        """Each is an x and a y of bytes. All the products that share 16 bits must add up within int16."""
        operands = (each for pair in pairs for each in pair)
        self.set(self.code.pure(Value, "dot", self.element, self.lanes, self.get(), *operands, data=True))

    def add_product(self, x: Value, y: Value, bounded: bool = False) -> None:
        self.set(self.get().plus_dot(x, y, bounded))


class Code:
    """A function, as it grows. Nothing is computed twice where the first result is still at hand."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.parameters: list[Statement] = []
        self.body = self._block = list[Statement]()
        self.known: dict[Hashable, Any] = {}  # forgotten at the end of the block that added it
        self.around: list[Statement] = []  # the loops and branches that the next statement is inside
        self.symbols: dict[Unknown, Value] = {}  # the sizes that are its arguments
        self.origin: Hashable = None  # what the next statement is written for
        self._constants: dict[Hashable, Value] = {}

    def add(self, kind: type[S], op: str, element: str, lanes: int, *operands: Statement, data: Any = None) -> S:
        self._block.append(statement := kind(self, op, element, lanes, operands, data))
        return statement

    def pure(self, kind: type[S], op: str, element: str, lanes: int, *operands: Statement, data: Any = None) -> S:
        if (found := self.known.get(key := (op, element, lanes, operands, data))) is None:
            self.known[key] = found = self.add(kind, op, element, lanes, *operands, data=data)
        return found

    def constant(self, number: float, element: str = "float32", lanes: int = 0) -> Value:
        if isinstance(number, Polynomial):
            size = self._size(number).to(element)
            return size.broadcast(lanes) if lanes else size
        if _known(element) != "float32" and number != int(number):
            raise TypeError(f"{number} is no {element}")
        number = float(number) if element == "float32" else int(number)
        if (key := (repr(number), element, lanes)) not in self._constants:  # by its text, since -0.0 == 0.0
            self._constants[key] = Value(self, "constant", element, lanes, (), number)
        return self._constants[key]

    def _size(self, size: Polynomial) -> Value:
        def factor(unknown: Unknown) -> Value:
            operands = [self.index(each) for each in unknown.operands]  # type: ignore[arg-type]
            return operands[0].apply(unknown.op, operands[1]) if operands else self.symbols[unknown]

        return self.index(sum(math.prod(map(factor, monomial)) * times for monomial, times in size.terms))

    def index(self, value: Index) -> Value:
        if isinstance(value, Polynomial):
            return self._size(value)
        if not isinstance(value, Value):
            return self.constant(operator.index(value), INDEX)
        if value.element != INDEX or value.lanes:
            raise TypeError(f"an index is one {INDEX}, not {value.type}")
        return value

    @contextlib.contextmanager
    def written_for(self, origin: Hashable) -> Iterator[None]:
        outer, self.origin = self.origin, origin
        yield
        self.origin = outer

    @contextlib.contextmanager
    def inside(self, owner: Statement, block: list[Statement]) -> Iterator[None]:
        outer, self._block, count = self._block, block, len(self.known)
        self.around.append(owner)
        yield
        self.around.pop()
        self._block = outer
        while len(self.known) > count:
            self.known.popitem()


def needed(block: list[Statement], live: set[Statement]) -> list[Statement]:
    """Without the statements whose results nothing uses."""
    kept = []
    for statement in reversed(block):
        statement.blocks = [needed(inner, live) for inner in statement.blocks]
        if any(statement.blocks) if statement.blocks else statement.op in EFFECTS or statement in live:
            live.update(statement.operands)
            kept.append(statement)
    return kept[::-1]


def check_scopes(block: Sequence[Statement], outer: Set[Statement]) -> None:
    at_hand = set(outer)
    for statement in block:
        if any(each.op != "constant" and each not in at_hand for each in statement.operands):
            raise ValueError("it uses a value after the loop or the branch that made it. A variable can carry one out")
        for inner in statement.blocks:
            check_scopes(inner, at_hand | {statement})
        if not statement.blocks:
            at_hand.add(statement)


def walk(block: Sequence[Statement]) -> Iterator[Statement]:
    for statement in block:
        yield statement
        for inner in statement.blocks:
            yield from walk(inner)


def size_of(element: str) -> int:
    return np.dtype(element).itemsize


def value_of(index: Statement, counters: Mapping[Statement, int]) -> int | None:
    """At one turn of some loops. None if it depends on anything else."""
    if index.op == "constant":
        return index.data
    if index.op not in _FOLDED or index.element != INDEX:
        return counters.get(index)
    x, y = (value_of(each, counters) for each in index.operands)
    return None if x is None or y is None else _FOLDED[index.op](x, y)


def _known(element: str) -> str:
    if element not in ELEMENTS:
        raise TypeError(f"there is no element {element!r}. There are {', '.join(ELEMENTS)}")
    return element


def _parts(x: Statement) -> tuple[Statement | None, int]:
    """What changes, if anything, and what is constant."""
    if x.op == "constant":
        return None, x.data
    return (x.operands[0], x.operands[1].data) if x.op == "+" and x.operands[1].op == "constant" else (x, 0)


def _simplified(op: str, x: Value, y: Value) -> Value | None:
    """Constants move to the end of an index, so that the addresses of an unrolled tile share all the rest."""
    moving_x: Any
    moving_y: Any
    (moving_x, a), (moving_y, b) = _parts(x), _parts(y)
    if moving_x is None and moving_y is None:
        return x.code.constant(_FOLDED[op](a, b), "bool" if op in COMPARISONS else INDEX)
    if moving_x is None:
        return y.apply(op, x) if op in ("+", "*") else None
    if moving_y is not None:
        return moving_x + moving_y + (a + b) if op == "+" and (a or b) else None
    match op, b:
        case ("+", 0) | ("*" | "//", 1):
            return x
        case ("*", 0) | ("%", 1):
            return x.constant(0)
        case "-", _:
            return x + -b
        case "+", _ if a:
            return moving_x + (a + b)
        case "*", _ if a:
            return moving_x * b + a * b
    return None
