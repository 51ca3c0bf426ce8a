"""Sizes that are not known until a graph runs, as polynomials over unknowns that are not negative."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

Monomial = tuple[int, ...]  # the numbers of the unknowns that it multiplies
_MOST_TERMS = 16


@dataclass(frozen=True)
class Polynomial:
    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Size) -> Size:
        return _sum([*self.terms, *_terms(other)])

    def __mul__(self, other: Size) -> Size:
        return _sum((tuple(sorted(a + b)), m * n) for a, m in self.terms for b, n in _terms(other))

    def __sub__(self, other: Size) -> Size:
        return self + other * -1

    def __rsub__(self, other: Size) -> Size:
        return self * -1 + other

    __radd__, __rmul__ = __add__, __mul__


Size = int | Polynomial


def unknown(number: int) -> Polynomial:
    return Polynomial((((number,), 1),))


def is_natural(size: Size) -> bool:
    """Whether it cannot be negative."""
    return all(factor >= 0 for _, factor in _terms(size))


def quotient(size: Size, divisor: Size) -> Size | None:
    """Where the divisor is one term, and leaves nothing over."""
    if size == divisor != 0:
        return 1
    if len(below := _terms(divisor)) != 1:
        return None
    unknowns, factor = Counter(below[0][0]), below[0][1]
    if any(own % factor or not unknowns <= Counter(monomial) for monomial, own in _terms(size)):
        return None
    return _sum(
        (tuple(sorted((Counter(monomial) - unknowns).elements())), own // factor) for monomial, own in _terms(size)
    )


def _terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Polynomial) else (((), int(size)),) * bool(size)


def _sum(terms: Iterable[tuple[Monomial, int]]) -> Size:
    """Raises OverflowError for one that is too long to be of use."""
    factors = Counter[Monomial]()
    for monomial, factor in terms:
        factors[monomial] += factor
    kept = tuple(sorted((monomial, factor) for monomial, factor in factors.items() if factor))
    if len(kept) > _MOST_TERMS or any(len(monomial) > _MOST_TERMS or abs(factor) >= 2**31 for monomial, factor in kept):
        raise OverflowError
    return Polynomial(kept) if any(monomial for monomial, _ in kept) else factors[()]
