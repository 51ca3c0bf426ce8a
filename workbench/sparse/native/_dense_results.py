"""Products whose result is dense."""

from __future__ import annotations

from workbench._arithmetic import ceil_div, even_piece
from workbench.backends.cpu._layout import LINE
from workbench.backends.cpu._objects import TargetBuilder
from workbench.loops._ir import Pointer, Value, Variable
from workbench.sparse.native._routine import routine

_PANEL_FLOATS, _WIDEST = 2**13, 7  # about a first-level cache, and the vectors in a tile
_STRIP_FLOATS = 2**16  # with little reuse, longer runs matter more than a nearer cache
_PAIRS = 4  # that share each load of a tap's weights


def _tiling(b: TargetBuilder, length: int, most: int) -> tuple[int, int, list[int]]:
    """Lanes, the span of a tile, and where its vectors start. The last vector and the last tile overlap the ones
    before them, so nothing is masked."""
    lanes = min(b.target.lanes, 1 << (length.bit_length() - 1))
    vectors = ceil_div(length, lanes)
    span = min(length, lanes * even_piece(vectors, most))
    return lanes, span, [min(start, span - lanes) for start in range(0, span, lanes)]


def panel_floats(k: int) -> int:
    """The most that `multiply` needs."""
    return max(_PANEL_FLOATS, k * _WIDEST * LINE)


@routine
def multiply(
    b: TargetBuilder,
    data: Pointer,
    indices: Pointer,
    indptr: Pointer,
    rows: Value,
    x: Pointer,
    bias: Pointer,
    y: Pointer,
    panel: Pointer,
    *,
    k: int,
    n: int,
    r: int,
    c: int,
    packs: bool,
) -> None:
    """y = A x + bias, for x of k by n, and A in blocks of r by c.

    Each row goes across a panel of x that stays in cache. Its loop then repeats, which predicts, and y is written in
    runs. If it `packs`, the panel is first copied to where no load crosses a cache line.
    """
    together = next(count for count in (4, 2, 1) if r % count == 0)
    lanes, span, starts = _tiling(b, n, min(_WIDEST, (b.target.registers - 3) // together))
    floats = len(starts) * lanes
    tiles = max(1, min((_PANEL_FLOATS if packs else _STRIP_FLOATS) // (floats * max(k, 1)), ceil_div(n, span)))
    panel += ((0 - panel.address()) & 63) // 4  # to the start of a line
    for first in b.range(0, n, tiles * span):
        last = b.min(first + tiles * span, n)
        for line in b.range(0, k) if packs else ():
            for tile in b.range(first, last, span):
                copy = panel + ((tile - first) // span * k + line) * floats
                for v, start in enumerate(starts):
                    (copy + v * lanes).store((x + line * n + b.min(tile, n - span) + start).load(lanes))
        for top in b.range(0, rows * r, together):
            entries = (indptr + top // r).integer(), (indptr + top // r + 1).integer()
            for tile in b.range(first, last, span):
                left = b.min(tile, n - span)
                source, step = (panel + (tile - first) // span * (k * floats), floats) if packs else (x + left, n)
                sums = [[b.variable((bias + top + i).splat(lanes)) for i in range(together)] for _ in starts]
                for e in b.range(*entries):
                    for j in b.range(0, c) if c > 1 else [0]:
                        vectors = source + ((indices + e).integer() * c + j) * step
                        weights = [(data + (e * r + top % r + i) * c + j).splat(lanes) for i in range(together)]
                        places = range(0, floats, lanes) if packs else starts
                        _add_products(sums, weights, [(vectors + place).load(lanes) for place in places])
                for i in range(together):
                    for start, totals in zip(starts, sums, strict=True):
                        (y + (top + i) * n + left + start).store(totals[i].get())


def _add_products(sums: list[list[Variable]], inner: list[Value], outer: list[Value]) -> None:
    for totals, x in zip(sums, outer, strict=True):
        for total, y in zip(totals, inner, strict=True):
            total.add_product(x, y)


@routine
def scatter(
    b: TargetBuilder, y: Pointer, x: Pointer, weights: Pointer, pairs: Pointer, count: Value, *, depth: int, width: int
) -> None:
    """y[output] += x[input] @ weights for each pair, straight from row to row. `width` is whole vectors."""
    lanes = b.target.lanes
    breadth = next(v for v in (4, 3, 2, 1) if width // lanes % v == 0 and (_PAIRS + 1) * v < b.target.registers)
    whole = count - count % _PAIRS
    for first, last, together in ((0, whole, _PAIRS), (whole, count, 1)):
        for p in b.range(first, last, together):
            sources = [x + (pairs + (p + i) * 2).integer() * depth for i in range(together)]
            results = [y + (pairs + (p + i) * 2 + 1).integer() * width for i in range(together)]
            for left in b.range(0, width, breadth * lanes):
                places = [[result + left + v * lanes for v in range(breadth)] for result in results]
                sums = [[b.variable(place.load(lanes)) for place in row] for row in places]
                for k in b.range(0, depth):
                    vectors = [(weights + k * width + left + v * lanes).load(lanes) for v in range(breadth)]
                    _add_products(sums, vectors, [(source + k).splat(lanes) for source in sources])
                for row, totals in zip(places, sums, strict=True):
                    for place, total in zip(row, totals, strict=True):
                        place.store(total.get())
