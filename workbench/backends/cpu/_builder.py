"""Loops, integers, vectors and pointers over llvmlite, so that a kernel reads like its algorithm.

Python runs while the code is generated, and these objects stand for what happens when it runs. So a Python
`range` unrolls, and `Builder.range` emits a loop.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from llvmlite import ir

from workbench.backends.cpu._target import Target

BIT, I32, I64 = ir.IntType(1), ir.IntType(32), ir.IntType(64)
FLOAT, POINTER, VOID = ir.FloatType(), ir.PointerType(), ir.VoidType()


@dataclass(frozen=True, eq=False)
class Value:
    b: Builder
    raw: ir.Value


class Bool(Value):
    def __and__(self, other: Bool) -> Bool:
        return Bool(self.b, self.b.ir.and_(self.raw, other.raw))

    def __or__(self, other: Bool) -> Bool:
        return Bool(self.b, self.b.ir.or_(self.raw, other.raw))

    def as_int(self) -> Int:
        return Int(self.b, self.b.ir.zext(self.raw, I64))


def _arithmetic(instruction: str, *flags: str) -> Callable[[Int, Index], Int]:
    def method(self: Int, other: Index) -> Int:
        return Int(self.b, getattr(self.b.ir, instruction)(self.raw, self.b.integer(other).raw, flags=flags))

    return method


def _comparison(symbol: str) -> Callable[[Int, Index], Bool]:
    def method(self: Int, other: Index) -> Bool:
        return Bool(self.b, self.b.ir.icmp_signed(symbol, self.raw, self.b.integer(other).raw))

    return method


class Int(Value):
    """64 bits. Division is for numbers that are not negative."""

    __add__ = __radd__ = _arithmetic("add", "nsw")
    __mul__ = __rmul__ = _arithmetic("mul", "nsw")
    __sub__, __floordiv__, __mod__ = _arithmetic("sub", "nsw"), _arithmetic("udiv"), _arithmetic("urem")
    __lt__, __gt__, __ge__ = _comparison("<"), _comparison(">"), _comparison(">=")
    equals, differs = _comparison("=="), _comparison("!=")
    __and__, __or__ = _arithmetic("and_"), _arithmetic("or_")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("lshr")

    def lowest_bit(self) -> Int:
        """Its position, in a number that is not zero."""
        return Int(self.b, self.b.intrinsic("llvm.cttz.i64", I64, self.raw, ir.Constant(BIT, 1)))

    def without_lowest_bit(self) -> Int:
        return self & Int(self.b, self.b.ir.sub(self.raw, ir.Constant(I64, 1)))  # it may wrap

    def as_float(self) -> Vec:
        """The float whose bits are its low 32."""
        return Vec(self.b, self.b.ir.bitcast(self.b.ir.trunc(self.raw, I32), ir.VectorType(FLOAT, 1)))


Index = Int | int


class Vec(Value):
    """A vector. Its arithmetic is for floats."""

    @property
    def lanes(self) -> int:
        return self.raw.type.count

    @property
    def is_float(self) -> bool:
        return self.raw.type.element == FLOAT

    def viewed_as(self, element: ir.Type) -> Vec:
        """The same bits."""
        own, new = (getattr(each, "width", 32) for each in (self.raw.type.element, element))
        return Vec(self.b, self.b.ir.bitcast(self.raw, ir.VectorType(element, self.lanes * own // new)))

    def as_floats(self) -> Vec:
        return self.viewed_as(FLOAT)

    def as_integers(self) -> Vec:
        return self.viewed_as(I32)

    def filled(self, number: float) -> Vec:
        """A constant of its type."""
        return Vec(self.b, ir.Constant(self.raw.type, [number] * self.lanes))

    def repeated(self, lanes: int) -> Vec:
        """Its first lane in every lane."""
        return self.shuffle(self, [0] * lanes)

    def __add__(self, other: Vec) -> Vec:
        return Vec(self.b, self.b.ir.fadd(self.raw, other.raw))

    def __mul__(self, other: Vec) -> Vec:
        return Vec(self.b, self.b.ir.fmul(self.raw, other.raw))

    def __and__(self, mask: Vec) -> Vec:
        """Bitwise. Unlike a product with zero, it also clears a NaN."""
        return Vec(self.b, self.b.ir.and_(self.as_integers().raw, mask.as_integers().raw)).as_floats()

    def add_product(self, x: Vec, y: Vec) -> Vec:
        return Vec(self.b, self.b.intrinsic(f"llvm.fmuladd.v{self.lanes}f32", self.raw.type, x.raw, y.raw, self.raw))

    def clamp(self, low: Vec, high: Vec) -> Vec:
        """A NaN stays a NaN."""
        code = self.b.ir
        raised = code.select(code.fcmp_ordered(">", low.raw, self.raw), low.raw, self.raw)
        return Vec(self.b, code.select(code.fcmp_ordered("<", high.raw, raised), high.raw, raised))

    def is_nan(self) -> Bool:
        """Of its first lane."""
        first = self.b.ir.extract_element(self.raw, ir.Constant(I32, 0))
        return Bool(self.b, self.b.ir.fcmp_unordered("uno", first, first))

    def maximum(self, other: Vec) -> Vec:
        """A NaN in either is the result."""
        code = self.b.ir
        larger = code.select(code.fcmp_ordered(">", self.raw, other.raw), self.raw, other.raw)
        return Vec(self.b, code.select(code.fcmp_unordered("uno", self.raw, self.raw), self.raw, larger))

    def pick(self, lanes: Sequence[int | None]) -> Vec:
        """These lanes, with a zero for each None."""
        return self.shuffle(self.b.zeros(self.lanes), [self.lanes if lane is None else lane for lane in lanes])

    def shuffle(self, following: Vec, lanes: Sequence[int]) -> Vec:
        """These lanes of the two vectors laid end to end."""
        order = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
        return Vec(self.b, self.b.ir.shuffle_vector(self.raw, following.raw, order))

    def total(self) -> Vec:
        """The sum of a power of two of lanes, in a vector of one."""
        half = self.lanes // 2
        return (self.pick(range(half)) + self.pick(range(half, self.lanes))).total() if half else self


def transposed(rows: Sequence[Vec]) -> list[Vec]:
    """The columns of up to as many vectors as they have lanes. A column is padded to a power of two of lanes."""
    lanes, count = rows[0].lanes, 1 << (len(rows) - 1).bit_length()
    vectors, half = [*rows, *[rows[-1]] * (count - len(rows))], count // 2
    zipped = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
    for _ in range(count.bit_length() - 1):  # each perfect shuffle rotates an element's index by one bit
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [a.shuffle(z, part) for a, z in pairs for part in (zipped[:lanes], zipped[lanes:])]
    starts = (divmod(column * count, lanes) for column in range(lanes))
    return [vectors[vector].pick(range(start, start + count)) for vector, start in starts]


class Ptr(Value):
    """An address. Arithmetic counts in units of four bytes: a float or a 32-bit integer."""

    def __add__(self, count: Index) -> Ptr:
        if isinstance(count, int) and count == 0:
            return self
        return Ptr(self.b, self.b.ir.gep(self.raw, [self.b.integer(count).raw], source_etype=FLOAT))

    def plus_bytes(self, count: Index) -> Ptr:
        return Ptr(self.b, self.b.ir.gep(self.raw, [self.b.integer(count).raw], source_etype=ir.IntType(8)))

    def aligned(self) -> Ptr:
        """The first cache line that starts at or after it."""
        return self + ((self.b.integer(0) - Int(self.b, self.b.ir.ptrtoint(self.raw, I64))) & 63) // 4

    def load(self, lanes: int) -> Vec:
        return Vec(self.b, self.b.ir.load(self.raw, typ=ir.VectorType(FLOAT, lanes), align=4))

    def splat(self, lanes: int) -> Vec:
        """One float in every lane."""
        return self.load(1).pick([0] * lanes)

    def integer(self) -> Int:
        return Int(self.b, self.b.ir.sext(self.b.ir.load(self.raw, typ=I32, align=4), I64))

    def store_integer(self, value: Int) -> None:
        self.b.ir.store(self.b.ir.trunc(value.raw, I32), self.raw, align=4)

    def word(self) -> Int:
        """64 bits."""
        return Int(self.b, self.b.ir.load(self.raw, typ=I64, align=8))

    def pointer(self) -> Ptr:
        return Ptr(self.b, self.b.ir.load(self.raw, typ=POINTER, align=8))

    def store_word(self, value: Int) -> None:
        self.b.ir.store(value.raw, self.raw, align=8)

    def prefetch(self, level: int = 1) -> None:
        """Start fetching this line into the cache of that level. Any address will do."""
        read, keep_close, data = (ir.Constant(I32, flag) for flag in (0, 4 - level, 1))
        self.b.intrinsic("llvm.prefetch.p0", VOID, self.raw, read, keep_close, data)

    def store(self, vector: Vec, count: int | None = None) -> None:
        """The first `count` lanes, or all of them."""
        if count is None or count == vector.lanes:
            self.b.ir.store(vector.raw, self.raw, align=4)
        elif self.b.target.isa == "avx512":  # with AVX2 a masked store is slower than several small ones
            mask = ir.Constant(ir.VectorType(BIT, vector.lanes), [int(lane < count) for lane in range(vector.lanes)])
            self.b.intrinsic(f"llvm.masked.store.v{vector.lanes}f32.p0", VOID, vector.raw, self.raw, mask)
        else:
            self.store(vector.pick(range(count)))


V = TypeVar("V", bound=Value)


class Var(Generic[V]):
    """A value that changes from one turn of a loop to the next. LLVM keeps it in a register."""

    def __init__(self, initial: V) -> None:
        self._like = initial
        self._slot = initial.b.entry.alloca(initial.raw.type)
        self.set(initial)

    def get(self) -> V:
        return type(self._like)(self._like.b, self._like.b.ir.load(self._slot, typ=self._like.raw.type))

    def set(self, value: V) -> None:
        value.b.ir.store(value.raw, self._slot)

    def add_product(self: Var[Vec], x: Vec, y: Vec) -> None:
        self.set(self.get().add_product(x, y))


class Builder:
    """Builds one function that returns nothing."""

    def __init__(self, module: ir.Module, name: str, target: Target, parameters: Sequence[type[Ptr | Int]]) -> None:
        self.target = target
        types = [POINTER if kind is Ptr else I64 for kind in parameters]
        self.function = ir.Function(module, ir.FunctionType(VOID, types), name)
        self.function.attributes.add("nounwind")
        self.arguments: list[Any] = [kind(self, raw) for kind, raw in zip(parameters, self.function.args, strict=True)]
        self.entry = ir.IRBuilder(self.function.append_basic_block("entry"))  # for variables
        self.ir = ir.IRBuilder(self.function.append_basic_block("start"))

    def finish(self) -> None:
        self.entry.branch(self.function.blocks[1])
        self.ir.ret_void()

    def integer(self, value: Index) -> Int:
        return value if isinstance(value, Int) else Int(self, ir.Constant(I64, int(value)))

    def zeros(self, lanes: int) -> Vec:
        return Vec(self, ir.Constant(ir.VectorType(FLOAT, lanes), None))

    def floats(self, value: float, lanes: int) -> Vec:
        return Vec(self, ir.Constant(ir.VectorType(FLOAT, lanes), [value] * lanes))

    def integers(self, value: int, lanes: int) -> Vec:
        """Of 32 bits."""
        return Vec(self, ir.Constant(ir.VectorType(I32, lanes), [value] * lanes))

    def table(self, numbers: np.ndarray) -> Ptr:
        """Read-only 32-bit integers that are part of the code."""
        module, data = self.function.module, bytearray(numbers.astype(np.int32).tobytes())
        table = ir.GlobalVariable(module, ir.ArrayType(ir.IntType(8), len(data)), module.get_unique_name("table"))
        table.initializer = ir.Constant(table.value_type, data)
        table.global_constant, table.linkage, table.align = True, "private", 64
        table.type = POINTER
        return Ptr(self, table)

    def scratch(self, count: int) -> Ptr:
        """Floats on the stack."""
        slot = self.entry.alloca(ir.ArrayType(FLOAT, count))
        slot.align, slot.type = 64, POINTER
        return Ptr(self, slot)

    def select(self, condition: Bool, then: V, otherwise: V) -> V:
        return type(then)(self, self.ir.select(condition.raw, then.raw, otherwise.raw))

    def min(self, x: Index, y: Index) -> Int:
        x, y = self.integer(x), self.integer(y)
        return self.select(x < y, x, y)

    def range(self, start: Index, stop: Index, step: int = 1) -> Iterator[Int]:
        """A loop in the generated code. The Python body runs once, and must not break out."""
        body, after = self.ir.append_basic_block("loop"), self.ir.append_basic_block("after")
        start, before = self.integer(start), self.ir.block
        self.ir.cbranch((start < stop).raw, body, after)
        self.ir.position_at_end(body)
        index = self.ir.phi(I64)
        yield Int(self, index)
        following = Int(self, index) + step
        index.add_incoming(start.raw, before)
        index.add_incoming(following.raw, self.ir.block)
        self.ir.cbranch((following < stop).raw, body, after)
        self.ir.position_at_end(after)

    @contextlib.contextmanager
    def repeat_while(self, condition: Callable[[], Bool]) -> Iterator[None]:
        test, body, after = (self.ir.append_basic_block(name) for name in ("test", "body", "after"))
        self.ir.branch(test)
        self.ir.position_at_end(test)
        self.ir.cbranch(condition().raw, body, after)
        self.ir.position_at_end(body)
        yield
        self.ir.branch(test)
        self.ir.position_at_end(after)

    def when(self, condition: Bool) -> contextlib.AbstractContextManager[None]:
        return self.ir.if_then(condition.raw)

    def either(self, unlikely: Bool) -> contextlib.AbstractContextManager[Any]:
        """Gives a context for where the condition holds, and one for where it does not."""
        return self.ir.if_else(unlikely.raw, likely=False)

    def intrinsic(self, name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
        module = self.function.module
        if name not in module.globals:
            ir.Function(module, ir.FunctionType(result, [operand.type for operand in operands]), name)
        return self.ir.call(module.globals[name], operands)
