"""The statements that AArch64 has instructions for."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from workbench._arithmetic import round_up
from workbench.backends.cpu._target import Target
from workbench.loops._builder import joined
from workbench.loops._ir import Statement, Value

_WORDS = 4  # in a register


def _neon(name: str, element: str, lanes: int, *operands: Value) -> Value:
    return operands[0].code.add(Value, "call", element, lanes, *operands, data=f"llvm.aarch64.neon.{name}")


def _by_registers(function: Callable[..., Value], *operands: Value) -> Value:
    """LLVM's names for these instructions are for whole registers alone. Each operand has as many bits as the first."""
    words = operands[0].lanes
    whole = [x.bits("int32").resized(round_up(words, _WORDS)) for x in operands]
    parts = [
        function(*(x.pick(range(at, at + _WORDS)).bits(own.element) for x, own in zip(whole, operands, strict=True)))
        for at in range(0, words, _WORDS)
    ]
    return joined(parts).resized(words)


def _dot(statement: Statement, target: Target, *operands: Value) -> Value:
    if operands[1].element == "int16":
        return _plus_widened(*operands)
    assert {each.element for each in operands[1:]} == {"int8"}
    if target.has_dots:
        return _by_registers(_sdot, *operands)
    return _by_registers(_in_halves if statement.data else _in_words, *operands)


def _plus_widened(total: Value, x: Value, y: Value) -> Value:
    """By its name, or LLVM would widen the weights beforehand, and multiply at half the speed."""
    fours = (range(at, at + _WORDS) for at in range(0, total.lanes, _WORDS))
    return total + joined([_neon("smull.v4i32", "int32", 4, x.pick(four), y.pick(four)) for four in fours])


def _sdot(total: Value, *factors: Value) -> Value:
    for x, y in zip(factors[::2], factors[1::2], strict=True):
        total = _neon("sdot.v4i32.v16i8", "int32", 4, total, y, x)  # only the last can be one word of a register
    return total


def _in_halves(total: Value, *factors: Value) -> Value:
    """For products whose neighbours add up within 16 bits."""
    words = [_products(x, y) for x, y in zip(factors[::2], factors[1::2], strict=True)]
    halves = (functools.reduce(Value.__add__, each) for each in zip(*words, strict=True))
    return total + _widened_pairs(_neon("addp.v8i16", "int16", 8, *halves))


def _in_words(total: Value, x: Value, y: Value) -> Value:
    return total + _neon("addp.v4i32", "int32", 4, *map(_widened_pairs, _products(x, y)))


def _products(x: Value, y: Value) -> list[Value]:
    """Of the first eight bytes, and of the last."""
    return [_neon("smull.v8i16", "int16", 8, x.pick(half), y.pick(half)) for half in (range(8), range(8, 16))]


def _widened_pairs(halves: Value) -> Value:
    return _neon("saddlp.v4i32.v8i16", "int32", 4, halves)


def _extreme(name: str, x: Value, y: Value) -> Value:
    suffix = f"v{x.lanes}" * bool(x.lanes) + "f32"
    return x.code.add(Value, "call", "float32", x.lanes, x, y, data=f"llvm.{name}.{suffix}")


def _bounded(statement: Statement, _: Target, x: Value, y: Value) -> Value:
    """A NaN in x is the result, and one in y is passed over. Each instruction does one of those for both operands.
    So y is first rid of its NaNs, which for a bound happens outside the loops."""
    passing_on, passing_over = f"{statement.op}imum", f"{statement.op}num"
    if statement.operands[0].op == "constant":
        return _extreme(passing_over, x, y)
    nothing = y.like(-math.inf if statement.op == "max" else math.inf)
    return _extreme(passing_on, x, _extreme(passing_over, y, nothing))


def _nearest(_: Statement, __: Target, x: Value) -> Value:
    """The instruction would make a NaN 0."""
    numbers = _extreme("maxnum", x, x.like(-(2.0**22)))
    return _by_registers(functools.partial(_neon, "fcvtns.v4i32.v4f32", "int32", 4), numbers)


def _saturate(statement: Statement, _: Target, *vectors: Value) -> Value:
    """LLVM knows each of the two steps as one instruction."""
    narrowed = joined(vectors)
    for element in ("int16", statement.element):
        narrowed = narrowed.clamp(np.iinfo(element).min, np.iinfo(element).max).to(element)
    return narrowed


INSTRUCTIONS: dict[str, Callable[..., Value]] = {
    "dot": _dot,
    "max": _bounded,
    "min": _bounded,
    "nearest": _nearest,
    "saturate": _saturate,
}
