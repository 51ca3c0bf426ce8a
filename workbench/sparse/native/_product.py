"""The product of two sparse matrices, a row at a time into a dense accumulator (Gustavson, 1978).

The columns that a row touches are marked in a tree of bit sets, so they come out in order with no sorting.
"""

from __future__ import annotations

from collections.abc import Iterator

from workbench._arithmetic import ceil_div
from workbench.backends.cpu._objects import TargetBuilder
from workbench.loops._ir import INDEX, Pointer, Value
from workbench.sparse.native._routine import routine

BITS = 6  # a word has 2**6 of them
_AHEAD = 6  # entries between a prefetch and its use
Rows = tuple[Pointer, Pointer, Pointer]


def words_by_level(columns: int) -> list[int]:
    """From the leaves up. The last level is scanned for every row, so it is short."""
    words = [ceil_div(columns, 2**BITS)]
    while words[-1] > 4:
        words.append(ceil_div(words[-1], 2**BITS))
    return words


@routine
def product(
    b: TargetBuilder,
    data_a: Pointer,
    indices_a: Pointer,
    indptr_a: Pointer,
    data_b: Pointer,
    indices_b: Pointer,
    indptr_b: Pointer,
    first: Value,
    last: Value,
    sums: Pointer,
    tree: Pointer,
    bounds: Pointer,
    data: Pointer,
    indices: Pointer,
    indptr: Pointer,
    *,
    levels: int,
    values: bool,
) -> None:
    """Rows `first` to `last`. `bounds` has the word of `tree` at which each level starts, and then its end.
    `sums` and `tree` are zeros before and after."""
    tree = tree.as_pointer_to(INDEX)
    k, starts = b.variable((indptr + first).integer()), [(bounds + level).integer() for level in range(levels + 1)]

    def drain(level: int, index: Value) -> None:
        word = tree + starts[level] + index
        left = b.variable(word.load())
        word.store(b.index(0))
        with b.repeat_while(lambda: left.get().differs(0)):
            child = (index << BITS) + left.get().apply("lowest_bit")
            left.set(left.get() & (left.get() - 1))
            if level:
                drain(level - 1, child)
            else:
                (indices + k.get()).store_integer(child)
                if values:
                    _take(b, sums + child, data + k.get())
                k.set(k.get() + 1)

    for row in b.range(first, last):
        for column, x, y in _terms(b, (data_a, indices_a, indptr_a), (data_b, indices_b, indptr_b), row, last):
            if values:
                (sums + column).store(x.times_plus(y, (sums + column).load(1)))
            for level in range(levels):
                word = tree + starts[level] + (column >> BITS * (level + 1))
                word.store(word.load() | (b.index(1) << ((column >> BITS * level) & (2**BITS - 1))))
        for index in b.range(0, starts[levels] - starts[levels - 1]):
            drain(levels - 1, index)
        (indptr + row + 1).store_integer(k.get())


@routine
def count_terms(
    b: TargetBuilder,
    indices_a: Pointer,
    indptr_a: Pointer,
    indptr_b: Pointer,
    rows: Value,
    columns: Value,
    out: Pointer,
) -> None:
    """The most entries that each row can have."""
    for row in b.range(0, rows):
        total = b.variable(b.index(0))
        for e in b.range((indptr_a + row).integer(), (indptr_a + row + 1).integer()):
            inner = indptr_b + (indices_a + e).integer()
            total.set(total.get() + ((inner + 1).integer() - inner.integer()))
        (out + row).store_integer(b.min(total.get(), columns))


@routine
def fill_product(
    b: TargetBuilder,
    data_a: Pointer,
    indices_a: Pointer,
    indptr_a: Pointer,
    data_b: Pointer,
    indices_b: Pointer,
    indptr_b: Pointer,
    rows: Value,
    sums: Pointer,
    data: Pointer,
    indices: Pointer,
    indptr: Pointer,
) -> None:
    """The values, for a pattern that is known."""
    for row in b.range(0, rows):
        for column, x, y in _terms(b, (data_a, indices_a, indptr_a), (data_b, indices_b, indptr_b), row, rows):
            (sums + column).store(x.times_plus(y, (sums + column).load(1)))
        for k in b.range((indptr + row).integer(), (indptr + row + 1).integer()):
            _take(b, sums + (indices + k).integer(), data + k)


def _terms(b: TargetBuilder, left: Rows, right: Rows, row: Value, rows: Value) -> Iterator[tuple[Value, Value, Value]]:
    final = (left[2] + rows).integer() - 1
    for e in b.range((left[2] + row).integer(), (left[2] + row + 1).integer()):
        # The rows on the right are anywhere in memory, and mispredicted loops keep the processor from looking ahead.
        far, near = (right[2] + (left[1] + b.min(e + ahead, final)).integer() for ahead in (2 * _AHEAD, _AHEAD))
        for place in (far, right[0] + near.integer(), right[1] + near.integer()):
            place.prefetch()
        inner, x = right[2] + (left[1] + e).integer(), (left[0] + e).load(1)
        for f in b.range(inner.integer(), (inner + 1).integer()):
            yield (right[1] + f).integer(), x, (right[0] + f).load(1)


def _take(b: TargetBuilder, source: Pointer, result: Pointer) -> None:
    result.store(source.load(1))
    source.store(b.zeros(1))
