"""The ways to multiply. Each takes words of 32 bits, which hold one, two or four numbers along the inner axis."""

from __future__ import annotations

from enum import Enum

from llvmlite import ir

from workbench.backends.cpu._builder import FLOAT, I32, Vec


class Arithmetic(Enum):
    FLOATS = 1
    HALVES = 2  # int16 by int16. It is exact, where `pmaddubsw` on bytes would saturate
    BYTES = 4  # uint8 by int8, with VNNI

    @property
    def label(self) -> str:
        return {1: "float32", 2: "int16", 4: "VNNI"}[self.value]

    @property
    def element(self) -> ir.Type:
        return FLOAT if self is Arithmetic.FLOATS else ir.IntType(32 // self.value)

    def accumulate(self, total: Vec, a: Vec, b: Vec) -> Vec:
        """Adds the dot product of each lane's two words. All three travel as floats, whatever their bits mean."""
        if self is Arithmetic.FLOATS:
            return total.add_product(a, b)
        total, a, b = (each.as_integers() for each in (total, a, b))
        if self is Arithmetic.BYTES:
            name = f"llvm.x86.avx512.vpdpbusd.{32 * a.lanes}"  # LLVM has the one name for AVX-VNNI too
            return Vec(a.b, a.b.intrinsic(name, total.raw.type, total.raw, a.raw, b.raw)).as_floats()
        return Vec(a.b, a.b.ir.add(total.raw, _pairs(a, b))).as_floats()


def _pairs(a: Vec, b: Vec) -> ir.Value:
    code, lanes = a.b.ir, a.lanes
    x, y = (code.bitcast(each.raw, ir.VectorType(ir.IntType(16), 2 * lanes)) for each in (a, b))
    if name := {"avx512": "llvm.x86.avx512.pmaddw.d.512", "avx2": "llvm.x86.avx2.pmadd.wd"}.get(a.b.target.isa):
        return a.b.intrinsic(name, a.raw.type, x, y)
    products = Vec(a.b, code.mul(*(code.sext(each, ir.VectorType(I32, 2 * lanes)) for each in (x, y))))
    return code.add(*(products.shuffle(products, range(first, 2 * lanes, 2)).raw for first in (0, 1)))
