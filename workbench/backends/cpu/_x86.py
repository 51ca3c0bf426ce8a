"""The statements that x86 may have instructions for, and what stands for them where it has none."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from workbench.backends.cpu._target import Target
from workbench.loops._builder import joined
from workbench.loops._functions import FUNCTIONS
from workbench.loops._ir import Statement, Value

# LLVM's names, by the bits of a vector.
_NAMES = {
    "pmaddwd": {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"},
    "pmaddubsw": {256: "avx2.pmadd.ub.sw", 512: "avx512.pmaddubs.w.512"},
    "vpdpbusd": {bits: f"avx512.vpdpbusd.{bits}" for bits in (128, 256, 512)},  # for AVX-VNNI too
    "packssdw": {128: "sse2.packssdw.128", 256: "avx2.packssdw", 512: "avx512.packssdw.512"},
    "packsswb": {128: "sse2.packsswb.128", 256: "avx2.packsswb", 512: "avx512.packsswb.512"},
    "packuswb": {128: "sse2.packuswb.128", 256: "avx2.packuswb", 512: "avx512.packuswb.512"},
    "cvtps2dq": {128: "sse2.cvtps2dq", 256: "avx.cvt.ps2dq.256", 512: "avx512.mask.cvtps2dq.512"},
}
_AS_THE_THREAD_ROUNDS = 4


def _has(target: Target, instruction: str, words: int) -> bool:
    return words <= target.lanes and 32 * words in _NAMES[instruction]


def _x86(instruction: str, element: str, lanes: int, *operands: Value) -> Value:
    name = _NAMES[instruction][lanes * np.dtype(element).itemsize * 8]
    return operands[0].code.add(Value, "call", element, lanes, *operands, data=f"llvm.x86.{name}")


def _dot(statement: Statement, target: Target, total: Value, x: Value, y: Value, *more: Value) -> Value:
    assert (x.element, y.element) in (("int16", "int16"), ("uint8", "int8"))
    if x.element == "int16":
        return total + _pairs(target, x, y)
    if total.element == "int16":
        # LLVM would finish one such sum before it starts the next, and spill the operands that they share.
        return (total + _x86("pmaddubsw", "int16", total.lanes, x, y)).in_order()
    if target.vnni and _has(target, "vpdpbusd", total.lanes):
        total = _x86("vpdpbusd", "int32", total.lanes, total, x.bits("int32"), y.bits("int32"))
    elif statement.data and _has(target, "pmaddubsw", total.lanes):
        products = functools.partial(_x86, "pmaddubsw", "int16", 2 * total.lanes)
        halves = sum(map(products, more[::2], more[1::2]), products(x, y))
        return total + _pairs(target, halves, halves.constant(1))
    else:
        left, right = x.bits("uint16"), y.bits("int16")  # the even bytes and then the odd ones, in 16 bits
        total += _pairs(target, (left & 255).bits("int16"), right << 8 >> 8)
        total += _pairs(target, (left >> 8).bits("int16"), right >> 8)
    return _dot(statement, target, total, *more) if more else total


def _pairs(target: Target, x: Value, y: Value) -> Value:
    if _has(target, "pmaddwd", x.lanes // 2):
        return _x86("pmaddwd", "int32", x.lanes // 2, x, y)
    products = x.to("int32") * y.to("int32")
    return products.pick(range(0, x.lanes, 2)) + products.pick(range(1, x.lanes, 2))


def _nearest(_: Statement, target: Target, x: Value) -> Value:
    if not _has(target, "cvtps2dq", x.lanes):
        return FUNCTIONS["nearest"](x)  # type: ignore[return-value]
    constant = functools.partial(x.code.constant, element="int32")
    unmasked = constant(0, lanes=16), constant(-1, element="int16"), constant(_AS_THE_THREAD_ROUNDS)
    return _x86("cvtps2dq", "int32", x.lanes, x, *unmasked * (x.lanes == 16))


def _saturate(statement: Statement, target: Target, *vectors: Value) -> Value:
    lanes, element = vectors[0].lanes, statement.element
    if not _has(target, "packssdw", lanes) or (len(vectors), lanes) == (1, 16):
        ends = np.iinfo(element)
        return joined([vector.clamp(ends.min, ends.max).to(element) for vector in vectors])
    first, second, third, fourth = (vectors * 4)[:4]
    low = _x86("packssdw", "int16", 2 * lanes, first, second)
    high = _x86("packssdw", "int16", 2 * lanes, third, fourth) if len(vectors) > 2 else low
    packed = _x86("packuswb" if element == "uint8" else "packsswb", element, 4 * lanes, low, high)
    # Each 128 bits have four numbers from each vector.
    return packed.pick(np.arange(4 * lanes).reshape(-1, 4, 4).swapaxes(0, 1).ravel()[: statement.lanes].tolist())


INSTRUCTIONS: dict[str, Callable[..., Value]] = {"dot": _dot, "nearest": _nearest, "saturate": _saturate}
