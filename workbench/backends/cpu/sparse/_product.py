"""The product of two sparse matrices, a row at a time into a dense accumulator (Gustavson, 1978).

The columns that a row touches are marked in a tree of bit sets, so they come out in order with no sorting.
"""

from __future__ import annotations

from collections.abc import Iterator

from workbench.backends.cpu._builder import Builder, Int, Ptr, Var, Vec
from workbench.backends.cpu.sparse._routine import routine

BITS = 6  # a word has 2**6 of them
_AHEAD = 6  # entries between a prefetch and its use
Rows = tuple[Ptr, Ptr, Ptr]


def words_by_level(columns: int) -> list[int]:
    """From the leaves up. The last level is scanned for every row, so it is short."""
    words = [-(-columns >> BITS)]
    while words[-1] > 4:
        words.append(-(-words[-1] >> BITS))
    return words


@routine
def product(
    b: Builder,
    data_a: Ptr,
    indices_a: Ptr,
    indptr_a: Ptr,
    data_b: Ptr,
    indices_b: Ptr,
    indptr_b: Ptr,
    first: Int,
    last: Int,
    sums: Ptr,
    tree: Ptr,
    bounds: Ptr,
    data: Ptr,
    indices: Ptr,
    indptr: Ptr,
    *,
    levels: int,
    values: bool,
) -> None:
    """Rows `first` to `last`. `bounds` has the word of `tree` at which each level starts, and then its end.
    `sums` and `tree` are zeros before and after."""
    k, starts = Var((indptr + first).integer()), [(bounds + level).integer() for level in range(levels + 1)]

    def drain(level: int, index: Int) -> None:
        word = tree + (starts[level] + index) * 2
        left = Var(word.word())
        word.store_word(b.integer(0))
        with b.repeat_while(lambda: left.get().differs(0)):
            child = (index << BITS) + left.get().lowest_bit()
            left.set(left.get().without_lowest_bit())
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
                (sums + column).store((sums + column).load(1).add_product(x, y))
            for level in range(levels):
                word = tree + (starts[level] + (column >> BITS * (level + 1))) * 2
                word.store_word(word.word() | (b.integer(1) << ((column >> BITS * level) & (2**BITS - 1))))
        for index in b.range(0, starts[levels] - starts[levels - 1]):
            drain(levels - 1, index)
        (indptr + row + 1).store_integer(k.get())


@routine
def count_terms(b: Builder, indices_a: Ptr, indptr_a: Ptr, indptr_b: Ptr, rows: Int, columns: Int, out: Ptr) -> None:
    """The most entries that each row can have."""
    for row in b.range(0, rows):
        total = Var(b.integer(0))
        for e in b.range((indptr_a + row).integer(), (indptr_a + row + 1).integer()):
            inner = indptr_b + (indices_a + e).integer()
            total.set(total.get() + ((inner + 1).integer() - inner.integer()))
        (out + row).store_integer(b.min(total.get(), columns))


@routine
def fill_product(
    b: Builder,
    data_a: Ptr,
    indices_a: Ptr,
    indptr_a: Ptr,
    data_b: Ptr,
    indices_b: Ptr,
    indptr_b: Ptr,
    rows: Int,
    sums: Ptr,
    data: Ptr,
    indices: Ptr,
    indptr: Ptr,
) -> None:
    """The values, for a pattern that is known."""
    for row in b.range(0, rows):
        for column, x, y in _terms(b, (data_a, indices_a, indptr_a), (data_b, indices_b, indptr_b), row, rows):
            (sums + column).store((sums + column).load(1).add_product(x, y))
        for k in b.range((indptr + row).integer(), (indptr + row + 1).integer()):
            _take(b, sums + (indices + k).integer(), data + k)


def _terms(b: Builder, left: Rows, right: Rows, row: Int, rows: Int) -> Iterator[tuple[Int, Vec, Vec]]:
    final = (left[2] + rows).integer() - 1
    for e in b.range((left[2] + row).integer(), (left[2] + row + 1).integer()):
        # The rows on the right are anywhere in memory, and mispredicted loops keep the processor from looking ahead.
        far, near = (right[2] + (left[1] + b.min(e + ahead, final)).integer() for ahead in (2 * _AHEAD, _AHEAD))
        for place in (far, right[0] + near.integer(), right[1] + near.integer()):
            place.prefetch()
        inner, x = right[2] + (left[1] + e).integer(), (left[0] + e).load(1)
        for f in b.range(inner.integer(), (inner + 1).integer()):
            yield (right[1] + f).integer(), x, (right[0] + f).load(1)


def _take(b: Builder, source: Ptr, result: Ptr) -> None:
    result.store(source.load(1))
    source.store(b.zeros(1))
