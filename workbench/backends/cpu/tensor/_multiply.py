"""Setting up a product: which arithmetic, the form that each operand goes in, and how zero points come out."""

from __future__ import annotations

import math

from onnx_ir import DataType

from workbench.backends._packing import Packing, Plain
from workbench.backends.cpu.tensor._arithmetic import Arithmetic
from workbench.backends.cpu.tensor._formula import COLUMN_SUMS, SUMS, Access, Expr, Term
from workbench.backends.cpu.tensor._fusion import Fusion
from workbench.backends.cpu.tensor._panels import PackedWeight, Panels, Widened
from workbench.backends.cpu.tensor._product import Factors
from workbench.backends.cpu.tensor._tensors import Block, Place, Quantised, Tensor, Value, common_shape, require
from workbench.graph._quantisation import NARROW, NIBBLES, check_sum, longest_sum

_FEWEST_IN_A_GROUP = 8
_NONE = Tensor.number(0, DataType.INT32)


def multiply(f: Fusion, a: Value, b: Value) -> Tensor:
    """Of matrices, or batches of them. It is in integers if the scales can be taken out of the sums."""
    _check_shapes(a, b)
    if not isinstance(b, Quantised) or b.numbers.dtype not in NARROW or (group := _group_of(b, -2)) is None:
        return _Sums(f, Arithmetic.FLOATS, f.plain(a), Quantised(f.plain(b), None, None)).total
    assert b.scale is not None
    grouped = group < b.shape[-2]
    right = Quantised(b.numbers, b.scale if grouped else None, b.zero)
    scales = [] if grouped else [f.slice(b.scale, -2, range(1))]
    if isinstance(a, Quantised) and a.scale and _group_of(a, -1) == a.shape[-1] and _fits(a, b, group):
        total = _in_integers(f, a, right, group)
        scales.append(f.slice(a.scale, -1, range(1)))
    else:
        total = _Sums(f, Arithmetic.FLOATS, f.plain(a), right, group).total
    return (
        f.map(lambda x, *s: x.to_float() * (s[0] if len(s) == 1 else s[0] * s[1]), total, *scales) if scales else total
    )


def multiply_integers(f: Fusion, name: str, a: Quantised, b: Quantised) -> Tensor:
    _check_shapes(a, b)
    depth = a.shape[-1]
    require(_group_of(a, -1) == _group_of(b, -2) == depth, "its zero points change along the inner axis")
    check_sum(name, depth, a.kind, b.kind)
    return _in_integers(f, a, b, depth)


def _check_shapes(a: Value, b: Value) -> None:
    require(a.shape[-1] == b.shape[-2], "its operands' shapes do not fit together")
    common_shape(a.shape[:-2], b.shape[:-2])


def _fits(a: Quantised, b: Quantised, group: int) -> bool:
    return a.numbers.dtype in NARROW and group <= longest_sum(a.kind, b.kind)


def _group_of(value: Quantised, inner: int) -> int | None:
    """How far along the inner axis its scale and zero point hold, if that suits the kernel."""
    views = [part.view for part in value.parts[1:] if part.view.varies_along(inner)]
    group = math.gcd(value.shape[inner], *(1 if (m := view.axes[inner][-1]).stride else m.size for view in views))
    return group if not views or (group >= _FEWEST_IN_A_GROUP and group % 4 == 0) else None


def _in_integers(f: Fusion, a: Quantised, b: Quantised, group: int) -> Tensor:
    """The sums of (a - its zero) (b - its zero): int32, or weighed by `b.scale` and then floats."""
    unsigned = b.numbers.dtype == DataType.UINT8
    outgrows_a_byte = b.numbers.dtype not in NIBBLES and (unsigned or b.zero is not None)
    if not f.target.has_vnni or (b.scale and outgrows_a_byte):
        left = f.map(lambda q, zero: q - zero, a.numbers, a.zero or _NONE, dtype=DataType.INT16)
        return _Sums(f, Arithmetic.HALVES, left, b, group).total

    # VNNI takes unsigned by signed bytes. So the numbers go in shifted, and their zero points come out of the sums.
    lift, drop = 128 * a.numbers.dtype.is_signed(), 128 * unsigned
    left = f.map(lambda q: q + lift, a.numbers, dtype=DataType.UINT8) if lift else a.numbers
    zero_a, zero_b, row_sums = f.slice(a.zero, -1, range(1)) if a.zero else _NONE, _NONE, _NONE
    if outgrows_a_byte:
        zero_b, row_sums = f.slice(b.zero, -2, range(1)) if b.zero else _NONE, f.reduce("add", left, DataType.INT32)
        b = Quantised(b.numbers, None, f.broadcast(Tensor.number(drop, DataType.INT32), b.shape) if drop else None)
    sums = _Sums(f, Arithmetic.BYTES, left, b, group)

    def less_a(total: Expr, columns: Expr, zero: Expr) -> Expr:
        return total - columns * ((zero + lift).to_float() if total.is_float else zero + lift)

    def less_b(total: Expr, rows: Expr, zero: Expr, own: Expr) -> Expr:
        return total - (own - drop) * (rows - (zero + lift) * a.shape[-1])

    total = sums.total
    if lift or a.zero:
        total = f.map(less_a, total, sums.of_columns(), zero_a, dtype=total.dtype)
    return f.map(less_b, total, row_sums, zero_a, zero_b, dtype=total.dtype) if outgrows_a_byte else total


class _Sums:
    """A new product kernel, which applies the zero point and the scale that `b` has."""

    def __init__(self, f: Fusion, arithmetic: Arithmetic, a: Tensor, b: Quantised, group: int | None = None) -> None:
        (rows, depth), columns, batch = a.shape[-2:], b.shape[-1], common_shape(a.shape[:-2], b.shape[:-2])
        a = f.broadcast(_dense_rows(f, a, arithmetic), (*batch, rows, depth))
        b = f.reshape(f.broadcast(b.each(f.stored), (*batch, depth, columns)), (math.prod(batch), depth, columns))
        if not any(part.view.varies_along(0) for part in b.parts):  # then the batch is only more rows
            b = f.slice(b, 0, range(1))
        frame = b.shape[0], math.prod(batch) * rows // b.shape[0], columns
        a = f.reshape(a, (*frame[:2], depth))
        self._group = own = f.start((*batch, rows, columns), frame)

        assert isinstance(a.source, Place)
        left, panels = own.reads(a.source, a.dtype, a.view), Panels.of(depth, columns, f.target, arithmetic.value)
        zero, scale = (own.load(part).index if part else None for part in (b.zero, b.scale))
        group = group if b.scale else None
        own.factors = Factors(arithmetic, panels, left, self._right(b.numbers, panels), zero, scale, group)
        self._dtype = DataType.FLOAT if b.scale or arithmetic is Arithmetic.FLOATS else DataType.INT32
        self.total = self._result(SUMS)

    def of_columns(self) -> Tensor:
        return self._result(COLUMN_SUMS)

    def _result(self, op: str) -> Tensor:
        return self._group.result(self._group.formula.add(Term(op, self._dtype == DataType.FLOAT)), self._dtype)

    def _right(self, b: Tensor, panels: Panels) -> Access | int:
        if isinstance(b.source, Plain | Widened) and b.shape[0] == 1 and b.view.covers(b.source.slot.size):
            matrix = b.view.reshaped(b.shape[1:])
            assert matrix is not None
            return self._group.reads(PackedWeight(b.source.slot, matrix, panels), b.dtype, b.view)
        return self._group.load(b).index


def _dense_rows(f: Fusion, a: Tensor, arithmetic: Arithmetic) -> Tensor:
    """A row's last word may run past its end, and only the arena has a margin for that."""
    outside = isinstance(a.source, Packing) or (isinstance(a.source, Block) and a.source.outside)
    if isinstance(a.source, float) or not a.view.is_dense_along(-1) or (outside and a.shape[-1] % arithmetic.value):
        return f.copied(a)
    return f.stored(a)
