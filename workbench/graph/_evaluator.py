"""Working out many sizes at once, as a list of steps on registers. Nothing is computed twice."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping

from workbench.graph._sizes import Size, Unknown, terms_of

OPS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": lambda a, b: b and a // b,
    "min": min,
}


class Evaluator:
    def __init__(self) -> None:
        self.registers = list[int]()  # before any step: the constants, and 0 for the others
        self.steps = list[tuple[str, int, int, int]]()  # an op, its result, and its operands
        self.symbols = dict[str, int]()  # their registers
        self._known = dict[object, int]()

    def fresh(self, number: int = 0) -> int:
        self.registers.append(number)
        return len(self.registers) - 1

    def of(self, size: Size) -> int:
        """The register that will hold it."""
        if size not in self._known:
            self._known[size] = self.fresh(size) if isinstance(size, int) else self._polynomial(size)
        return self._known[size]

    def apply(self, op: str, a: int, b: int) -> int:
        if (op, a, b) not in self._known:
            self._known[op, a, b] = self.fresh()
            self.steps.append((op, self._known[op, a, b], a, b))
        return self._known[op, a, b]

    def __call__(self, symbols: Mapping[str, int]) -> list[int]:
        registers = self.registers.copy()
        for name, at in self.symbols.items():
            registers[at] = symbols[name]
        for op, result, a, b in self.steps:
            registers[result] = OPS[op](registers[a], registers[b])
        return registers

    def _polynomial(self, size: Size) -> int:
        factors = ([*map(self._unknown, own), *[self.of(n)] * (n != 1 or not own)] for own, n in terms_of(size))
        terms = [functools.reduce(functools.partial(self.apply, "*"), each) for each in factors]
        return functools.reduce(functools.partial(self.apply, "+"), terms)

    def _unknown(self, unknown: Unknown) -> int:
        if unknown.op:
            return self.apply(unknown.op, *map(self.of, unknown.operands))
        if unknown.name not in self.symbols:
            self.symbols[unknown.name] = self.fresh()
        return self.symbols[unknown.name]
