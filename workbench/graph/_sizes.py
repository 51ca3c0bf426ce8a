"""Sizes that are not known until a graph runs, as polynomials over unknowns that are not negative.

A polynomial passes for an int wherever arithmetic is all that is done with it. Two are equal if they are for all
sizes, and one is true since it may not be 0. To order it, or to count up to it in Python, is an `UnknownSizeError`.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np

_MOST_TERMS, _MOST_FACTORS, _LONGEST_NAME = 256, 16, 2**12
_TYPICAL = 96
_remembered = functools.lru_cache(4096)  # a network asks the same few questions again and again


class UnknownSizeError(TypeError):
    pass


@dataclass(frozen=True, order=True)
class Unknown:
    """A symbol, or else what no polynomial of symbols can say: the "//" or the "min" of two sizes."""

    name: str  # it tells all the rest
    op: str = field(default="", compare=False)
    operands: tuple[Size, ...] = field(default=(), compare=False)


Monomial = tuple[Unknown, ...]
Terms = tuple[tuple[Monomial, int], ...]


def _arithmetic(function: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[[Any, Any], Any]:
    function = _remembered(function)

    def method(self: Polynomial, other: Any) -> Any:
        if not isinstance(other, int | np.integer | Polynomial):
            return NotImplemented
        return function(other, self) if reflected else function(self, other)

    return method


def _product(a: Size, b: Size) -> Size:
    if len(terms_of(a)) * len(terms_of(b)) > _MOST_TERMS:
        raise OverflowError
    return _sum((tuple(sorted(x + y)), m * n) for x, m in terms_of(a) for y, n in terms_of(b))


def _floor(a: Size, b: Size) -> Size:
    return _derived("//", f"(({a}) // ({b}))", a, b) if (exact := quotient(a, b)) is None else exact


@dataclass(frozen=True, repr=False)
class Polynomial:
    terms: Terms

    __add__ = __radd__ = _arithmetic(lambda a, b: _sum([*terms_of(a), *terms_of(b)]))
    __mul__ = __rmul__ = _arithmetic(_product)
    __sub__, __rsub__ = (_arithmetic(lambda a, b: a + b * -1, side) for side in (False, True))
    __floordiv__, __rfloordiv__ = (_arithmetic(_floor, side) for side in (False, True))
    __mod__, __rmod__ = (_arithmetic(lambda a, b: a - a // b * b, side) for side in (False, True))

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.terms)

    def __neg__(self) -> Size:
        return self * -1

    def _needs_number(self, *_: object) -> NoReturn:
        raise UnknownSizeError(f"it needs a fixed size where it has {self}")

    __index__ = __lt__ = __le__ = __gt__ = __ge__ = _needs_number

    def __repr__(self) -> str:
        words = (
            " * ".join([str(n)] * (n != 1 or not monomial) + [each.name for each in monomial])
            for monomial, n in sorted(self.terms, key=lambda term: (term[1] < 0, not term[0]))
        )
        return " + ".join(words).replace("+ -", "- ")

    @functools.cached_property
    def unknowns(self) -> frozenset[Unknown]:
        """With those that they follow from."""
        own = {each for monomial, _ in self.terms for each in monomial}
        return frozenset(own.union(*(unknowns_in(each.operands) for each in own)))


Size = int | Polynomial


class Span(NamedTuple):
    """A `range` whose ends may be symbolic."""

    start: int
    length: int
    step: int = 1


def symbol(name: str) -> Any:
    """The name may be a model's, so it is quoted unless it is a word."""
    return alone(Unknown(name if name.isidentifier() else repr(name)))


def alone(unknown: Unknown) -> Polynomial:
    return Polynomial((((unknown,), 1),))


def terms_of(size: Size) -> Terms:
    return size.terms if isinstance(size, Polynomial) else (((), int(size)),) * bool(size)


def unknowns_in(sizes: Iterable[object]) -> frozenset[Unknown]:
    return frozenset().union(*(size.unknowns for size in sizes if isinstance(size, Polynomial)))


def is_symbolic(*sizes: object) -> bool:
    return any(isinstance(size, Polynomial) for size in sizes)


def is_natural(size: Size) -> bool:
    """Whether it cannot be negative."""
    return all(factor >= 0 for _, factor in terms_of(size))


@_remembered
def least(a: Size, b: Size) -> Any:
    if is_natural(b - a) or is_natural(a - b):
        return a if is_natural(b - a) else b
    a, b = sorted((a, b), key=repr)
    return _derived("min", f"min({a}, {b})", a, b)


def enough_for(sizes: Iterable[Size]) -> Any:
    """A size that none of them exceeds."""
    factors = Counter[Monomial]()
    for size in sizes:
        factors |= Counter(dict(terms_of(size)))
    return _sum(factors.items())


def quotient(size: Size, divisor: Size) -> Size | None:
    """If nothing is left over."""
    if not (below := terms_of(divisor)):
        return None
    (unknowns, factor), result = _leading(below), list[tuple[Monomial, int]]()
    while size != 0:
        own, times = _leading(terms_of(size))
        if times % factor or not Counter(unknowns) <= Counter(own):
            return None
        result.append((tuple(sorted((Counter(own) - Counter(unknowns)).elements())), times // factor))
        size -= _sum(result[-1:]) * divisor
    return _sum(result)


def fixed_factor(size: Size) -> int:
    """The greatest number that is known to divide it."""
    return math.gcd(*(factor for _, factor in terms_of(size)))


def common_divisor(*sizes: Size) -> Any:
    """Of numbers, the greatest."""
    if not is_symbolic(*sizes):
        return math.gcd(*sizes)
    terms = [term for size in sizes for term in terms_of(size)]
    shared = functools.reduce(operator.and_, (Counter(monomial) for monomial, _ in terms))
    plain = _sum([(tuple(sorted(shared.elements())), math.gcd(*(factor for _, factor in terms)))])
    return next((x for x in sizes if all(quotient(size, x) is not None for size in sizes)), plain)


def substituted(size: Size, value_of: Callable[[Unknown], Size | None]) -> Any:
    """An unknown that is given no value stays, or follows from its operands."""

    def value(unknown: Unknown) -> Size:
        if (given := value_of(unknown)) is not None:
            return given
        operands = [substituted(each, value_of) for each in unknown.operands]
        if not operands:
            return alone(unknown)
        return least(*operands) if unknown.op == "min" else operands[1] and operands[0] // operands[1]

    if not isinstance(size, Polynomial):
        return size
    return sum(math.prod(map(value, monomial), start=factor) for monomial, factor in size.terms)


def typical(size: Size) -> int:
    """For the choices that only speed depends on."""
    return _typical(size) if isinstance(size, Polynomial) else size


@_remembered
def _typical(size: Polynomial) -> int:
    found = substituted(size, lambda unknown: None if unknown.op else _TYPICAL)
    return found if found > 1 else _TYPICAL  # a difference may come to nothing there


def _derived(op: str, name: str, *operands: Size) -> Polynomial:
    if len(name) > _LONGEST_NAME:
        raise OverflowError
    return alone(Unknown(name, op, operands))


def _leading(terms: Terms) -> tuple[Monomial, int]:
    return max(terms, key=lambda term: (len(term[0]), term[0][::-1]))


def _sum(terms: Iterable[tuple[Monomial, int]]) -> Size:
    """Raises OverflowError for one that is too long to be of use."""
    factors = Counter[Monomial]()
    for monomial, factor in terms:
        factors[monomial] += factor
    kept = tuple(sorted((monomial, factor) for monomial, factor in factors.items() if factor))
    if len(kept) > _MOST_TERMS or any(len(monomial) > _MOST_FACTORS or abs(n) >= 2**62 for monomial, n in kept):
        raise OverflowError
    return Polynomial(kept) if any(monomial for monomial, _ in kept) else factors[()]
