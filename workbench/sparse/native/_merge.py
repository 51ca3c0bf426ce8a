"""Sums and element-wise products. Two sorted rows are merged, with no branch that depends on their columns."""

from __future__ import annotations

from workbench.backends.cpu._objects import TargetBuilder
from workbench.loops._ir import INDEX, Pointer, Value
from workbench.sparse.native._routine import routine


@routine
def merge(
    b: TargetBuilder,
    data_a: Pointer,
    indices_a: Pointer,
    indptr_a: Pointer,
    data_b: Pointer,
    indices_b: Pointer,
    indptr_b: Pointer,
    rows: Value,
    out: Pointer,
    indices: Pointer,
    indptr: Pointer,
    *,
    union: bool,
    values: bool,
) -> None:
    """`out` gets the `values`, or else for each entry where it is in a and in b, with -1 for nowhere.

    An intersection writes every candidate and keeps some, so it needs room for one more.
    """
    i, j, k = (b.variable(b.index(0)) for _ in range(3))
    one, nought = b.index(1), b.index(0)

    def put(column: Value, in_a: Value, in_b: Value) -> None:
        (indices + k.get()).store_integer(column)
        if values:
            pairs = (data_a, i, in_a), (data_b, j, in_b)
            x, y = (
                b.zeros(1) if has is nought else _if(data + at.get(), has if union else one) for data, at, has in pairs
            )
            (out + k.get()).store(x + y if union else x * y)
        else:
            for side, (at, has) in enumerate(((i, in_a), (j, in_b))):
                (out + k.get() * 2 + side).store_integer(at.get() | (has - 1))
        for counter, step in ((k, one if union else in_a & in_b), (i, in_a), (j, in_b)):
            counter.set(counter.get() + step)

    for row in b.range(0, rows):
        end_a, end_b = (indptr_a + row + 1).integer(), (indptr_b + row + 1).integer()
        with b.repeat_while(lambda: (i.get() < end_a) & (j.get() < end_b)):  # noqa: B023
            x, y = (indices_a + i.get()).integer(), (indices_b + j.get()).integer()
            put(b.min(x, y), (y >= x).to(INDEX), (x >= y).to(INDEX))
        if union:
            for _ in b.range(i.get(), end_a):
                put((indices_a + i.get()).integer(), one, nought)
            for _ in b.range(j.get(), end_b):
                put((indices_b + j.get()).integer(), nought, one)
        i.set(end_a)
        j.set(end_b)
        (indptr + row + 1).store_integer(k.get())


@routine
def fill(
    b: TargetBuilder, data_a: Pointer, data_b: Pointer, places: Pointer, count: Value, out: Pointer, *, union: bool
) -> None:
    """The values, from the places that `merge` found. Each operand must have room for one entry, if none."""
    for k in b.range(0, count):
        i, j = ((places + k * 2 + side).integer() for side in (0, 1))
        if union:
            x, y = (_if(data + at * (has := (at >= 0).to(INDEX)), has) for data, at in ((data_a, i), (data_b, j)))
            (out + k).store(x + y)
        else:
            (out + k).store((data_a + i).load(1) * (data_b + j).load(1))


def _if(place: Pointer, flag: Value) -> Value:
    """The number, or zero. On its bits, since a choice between floats would be a branch."""
    return (place.integer() * flag).to("int32").broadcast(1).bits("float32")
