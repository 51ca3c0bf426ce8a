"""From terms to instructions, for a vector of columns at a time."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence

from llvmlite import ir
from onnx_ir import DataType

from workbench.backends.cpu._builder import FLOAT, I32, I64, Builder, Index, Int, Ptr, Vec
from workbench.backends.cpu.tensor._formula import COLUMN, Access, Store, Term, needed, variation
from workbench.backends.cpu.tensor._view import Mode

_ARITHMETIC = ("add", "sub", "mul", "div")


class Scope:
    """A place in the frame, and the terms that are known there. A loop's body has a scope of its own."""

    def __init__(self, b: Builder, terms: Sequence[Term], operands: Sequence[Ptr], lanes: int) -> None:
        self.b, self.terms, self.operands, self.lanes = b, terms, operands, lanes
        self.variation = variation(terms)
        self.index: tuple[Index, ...] = (0, 0, 0)
        self.known: dict[int, Vec] = {}

    def at(self, axis: int, position: Index) -> Scope:
        inner = copy.copy(self)
        inner.index, inner.known = (*self.index[:axis], position, *self.index[axis + 1 :]), dict(self.known)
        return inner

    def __getitem__(self, root: int) -> Vec:
        for index in needed(self.terms, [root], self.known):
            term = self.terms[index]
            self.known[index] = self._compute(term, *(self.known[operand] for operand in term.operands))
        return self.known[root]

    def hoist(self, roots: Iterable[int], *loops: int) -> None:
        """Compute now what the roots need and the loops over these axes will not change."""
        for index in needed(self.terms, roots, self.known):
            if self.variation[index].isdisjoint(loops):
                self[index]

    def address(self, access: Access, beyond: Index = 0) -> Ptr:
        parts = (_offset(axis, at) for axis, at in zip(access.view.axes, self.index, strict=True))
        return self.operands[access.operand].plus_bytes(
            (sum(parts, beyond) + access.view.offset) * element_bytes(access.dtype)
        )

    def store(self, store: Store) -> None:
        code, access = self.b.ir, store.access
        vector, element = self[store.term].raw, _element_type(access.dtype)
        vector = code.trunc(vector, ir.VectorType(element, self.lanes)) if element_bytes(access.dtype) < 4 else vector
        if self._stride(access) == 1:
            code.store(vector, self.address(access).raw, align=1)
            return
        for lane, address in enumerate(self._addresses(access)[: None if access.view.axes[COLUMN] else 1]):
            code.store(code.extract_element(vector, I32(lane)), address.raw, align=1)

    def _load(self, access: Access, beyond: int | None) -> ir.Value:
        """`beyond` is the term that a Gather adds to the offset."""
        code, element = self.b.ir, _element_type(access.dtype)
        whole = ir.VectorType(element, self.lanes)

        def further(lane: int) -> Index:
            if beyond is None:
                return 0
            return Int(self.b, code.sext(code.extract_element(self[beyond].raw, I32(lane)), I64))

        stride = None if beyond is not None and COLUMN in self.variation[beyond] else self._stride(access)
        if stride == 1:
            vector = code.load(self.address(access, further(0)).raw, typ=whole, align=1)
        elif stride == 0:
            one = code.load(self.address(access, further(0)).raw, typ=ir.VectorType(element, 1), align=1)
            vector = Vec(self.b, one).repeated(self.lanes).raw
        else:
            vector = ir.Constant(whole, None)
            for lane, address in enumerate(self._addresses(access)):
                address = address.plus_bytes(further(lane) * element_bytes(access.dtype))
                vector = code.insert_element(vector, code.load(address.raw, typ=element, align=1), I32(lane))
        if element_bytes(access.dtype) == 4:
            return vector
        signed = access.dtype != DataType.BOOL and access.dtype.is_signed()
        resize = code.trunc if element_bytes(access.dtype) > 4 else code.sext if signed else code.zext
        return resize(vector, ir.VectorType(I32, self.lanes))

    def _stride(self, access: Access) -> int | None:
        """From lane to lane, unless a vector can straddle the end of a mode."""
        *outer, inner = access.view.axes[COLUMN] or (Mode(1, 0),)
        return None if outer and inner.size % self.lanes else inner.stride

    def _addresses(self, access: Access) -> list[Ptr]:
        if (stride := self._stride(access)) is None:
            return [self.at(COLUMN, self.index[COLUMN] + lane).address(access) for lane in range(self.lanes)]
        first = self.address(access)
        return [first.plus_bytes(lane * stride * element_bytes(access.dtype)) for lane in range(self.lanes)]

    def _compute(self, term: Term, *operands: Vec) -> Vec:
        code, kind = self.b.ir, ir.VectorType(FLOAT if term.is_float else I32, self.lanes)
        raw = [operand.raw for operand in operands]
        match term.op:
            case "constant":
                result = code.bitcast(self.b.integers(term.data, self.lanes).raw, kind)
            case "load":
                result = self._load(term.data, term.operands[0] if operands else None)
            case "bits":
                result = code.bitcast(raw[0], kind)
            case "sitofp" | "fptosi":
                result = getattr(code, term.op)(raw[0], kind)
            case "compare":
                result = code.zext(_compare(term.data, *operands), kind)
            case "where":
                result = code.select(_compare("!=", operands[1], self.b.integers(0, self.lanes)), raw[0], raw[2])
            case "multiply-add":
                return operands[2].add_product(*operands[:2])
            case "sqrt":
                result = self.b.intrinsic(f"llvm.sqrt.v{self.lanes}f32", kind, *raw)
            case _:
                return combine(term.op, *operands)
        return Vec(self.b, result)


def combine(op: str, x: Vec, y: Vec) -> Vec:
    code = x.b.ir
    if op in ("at least", "at most"):
        return Vec(x.b, code.select(_compare(">" if op == "at least" else "<", y, x), y.raw, x.raw))
    return Vec(x.b, getattr(code, "f" * (op in _ARITHMETIC and x.is_float) + op)(x.raw, y.raw))


def _compare(sign: str, x: Vec, y: Vec) -> ir.Value:
    return (x.b.ir.fcmp_ordered if x.is_float else x.b.ir.icmp_signed)(sign, x.raw, y.raw)


def _offset(modes: Sequence[Mode], index: Index) -> Index:
    offset: Index = 0
    for size, stride in reversed(modes[1:]):
        offset, index = offset + index % size * stride, index // size
    return offset + index * modes[0].stride if modes else 0


def element_bytes(dtype: DataType) -> int:
    """In memory, where a 4-bit number takes a byte."""
    return max(dtype.bitwidth // 8, 1)


def _element_type(dtype: DataType) -> ir.Type:
    return FLOAT if dtype == DataType.FLOAT else ir.IntType(8 * element_bytes(dtype))
