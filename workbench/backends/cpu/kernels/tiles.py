"""A dense product's tile of sums, which stays in registers: its shape, its cost, and the loop that adds to it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from workbench._arithmetic import ceil_div, round_up
from workbench.backends.cpu._objects import TargetBuilder
from workbench.backends.cpu._target import Target
from workbench.backends.cpu.kernels.factors import Words
from workbench.backends.cpu.kernels.kernel import Tile
from workbench.graph._sizes import is_symbolic
from workbench.loops._ir import Index, Value, Variable

PRODUCT = 0.56  # cycles for a vector of them, in a tile that waits for nothing
_CHAINS = 8  # of sums, that keep the multipliers busy
_MANY = 720720  # stands for a symbolic size where a tile is chosen, since any tile divides it
Totals = list[list[Variable]]  # by line, and by vector


def proposed_tile(
    rows: int, columns: int, target: Target, narrow: bool = False, tallest: int = 14, holds_left: bool = False
) -> Tile:
    """The width that leaves the fewest vectors idle, and then the height. Registers are left for a row of the panel and
    a broadcast, and if it `holds_left`, for some words of each line."""
    rows, columns = (_MANY * target.lanes if is_symbolic(size) else size for size in (rows, columns))
    count = ceil_div(columns, target.lanes)
    # The best first, for a tie.
    widths = (2,) if narrow else (3, 4) if holds_left else (4, 5, 3) if target.registers > 16 else (2, 3)
    vectors = count if count <= max(widths) else min(widths, key=lambda width: round_up(count, width))
    most = min((target.registers - vectors - 1) // (vectors + holds_left), tallest, rows)
    heights = range(most, most * 2 // 3, -1)
    return Tile(min(heights, key=lambda lines: ceil_div(rows, lines) * (lines + 0.25)), vectors)


def tile_cycles(tile: Tile) -> float:
    """For each word. A narrow tile waits for its loads, and a small one for its last sums."""
    return max(PRODUCT * tile.lines * tile.vectors, 0.8 * (tile.lines + tile.vectors), 4)


def add_products(
    b: TargetBuilder,
    totals: Totals,
    first: Index,
    stop: Index,
    left: Words,
    right: Words,
    bounded: int = 0,
    unrolled: int = 1,
) -> None:
    """`bounded` is how many words' products add up within int16. An unrolled loop takes turns among several chains of
    sums, so that a small tile does not wait for its last product."""
    by_lines = totals[0][0].element == "int32" and not b.target.is_x86 and not b.target.has_dots
    count = 1 if by_lines else min(unrolled, ceil_div(_CHAINS, len(totals) * len(totals[0])))
    chains = [totals, *([[b.variable(x.get().like(0)) for x in line] for line in totals] for _ in range(count - 1))]
    for word in b.range(first, stop, words := max(bounded, unrolled), "k"):
        if by_lines:
            _add_by_lines(b, totals, word, left, right, words, bounded)
        elif bounded > 1:
            _add_in_halves(b, totals, word, left, right, bounded)
        else:
            for further in range(unrolled):
                vectors = right(word, further)
                for line, x in zip(chains[further % count], left(word, further), strict=True):
                    for total, y in zip(line, vectors, strict=True):
                        total.add_product(x, y, bounded > 0)
                if unrolled > 1 and count == 1 and not b.target.is_x86:
                    _keep_order(b, itertools.chain(*totals))
    for total, *others in zip(*(itertools.chain(*chain) for chain in chains), strict=True):
        for other in others:
            total.add(other.get())


def _keep_order(b: TargetBuilder, totals: Iterable[Variable]) -> None:
    """Left to itself, LLVM's scheduler for ARM starts on more than the registers can hold."""
    for total in totals:
        if total.lanes == b.target.lanes:
            total.set(total.get().in_order())


def _add_in_halves(b: TargetBuilder, totals: Totals, word: Value, left: Words, right: Words, words: int) -> None:
    """A word at a time, so that only one's operands take registers."""
    flat = [total for line in totals for total in line]
    halves = [b.zeros(2 * total.lanes, "int16") for total in flat]
    for further in range(words):
        vectors = right(word, further)
        pairs = itertools.product(left(word, further), vectors)
        halves = [half.plus_dot(x, y) for half, (x, y) in zip(halves, pairs, strict=True)]
    for total, half in zip(flat, halves, strict=True):
        total.add_product(half, half.constant(1))


def _add_by_lines(
    b: TargetBuilder, totals: Totals, word: Value, left: Words, right: Words, words: int, bounded: int
) -> None:
    """On ARM without `sdot`. A sum's products take two registers until they are widened, so each sum goes through all
    the words before the next starts."""
    lefts, rights = ([*zip(*(side(word, at) for at in range(words)), strict=True)] for side in (left, right))
    for line, xs in zip(totals, lefts, strict=True):
        for total, ys in zip(line, rights, strict=True):
            for at in range(0, words, bounded or 1):
                if bounded:
                    total.add_dots(*zip(xs[at : at + bounded], ys[at : at + bounded], strict=True))
                else:
                    total.add_product(xs[at], ys[at])
        _keep_order(b, line)
