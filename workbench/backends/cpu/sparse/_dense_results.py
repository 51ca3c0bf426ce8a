"""Products whose result is dense."""

from __future__ import annotations

from workbench.backends.cpu._builder import Builder, Int, Ptr, Var
from workbench.backends.cpu.sparse._routine import routine

_PAIRS = 4  # that share each load of a tap's weights


def _tiling(b: Builder, length: int, most: int) -> tuple[int, int, list[int]]:
    """Lanes, the span of a tile, and where its vectors start. The last vector and the last tile overlap the ones
    before them, so nothing is masked."""
    lanes = min(b.target.lanes, 1 << (length.bit_length() - 1))
    vectors = -(-length // lanes)
    span = min(length, lanes * -(-vectors // -(-vectors // most)))
    return lanes, span, [min(start, span - lanes) for start in range(0, span, lanes)]


@routine
def multiply(
    b: Builder, data: Ptr, indices: Ptr, indptr: Ptr, rows: Int, x: Ptr, bias: Ptr, y: Ptr, *, n: int, r: int, c: int
) -> None:
    """y = A x + bias, for x of n columns, and A in blocks of r by c."""
    together = next(count for count in (4, 2, 1) if r % count == 0)
    lanes, span, starts = _tiling(b, n, min(8, (b.target.registers - 4) // together))
    for tile in b.range(0, n, span):
        left = b.min(tile, n - span)
        for row in b.range(0, rows):
            for part in b.range(0, r, together):
                top = row * r + part
                sums = [[Var((bias + top + i).splat(lanes)) for i in range(together)] for _ in starts]
                for e in b.range((indptr + row).integer(), (indptr + row + 1).integer()):
                    for j in b.range(0, c) if c > 1 else [0]:
                        line = x + ((indices + e).integer() * c + j) * n + left
                        weights = [(data + (e * r + part + i) * c + j).splat(lanes) for i in range(together)]
                        for start, totals in zip(starts, sums, strict=True):
                            vector = (line + start).load(lanes)
                            for total, weight in zip(totals, weights, strict=True):
                                total.add_product(weight, vector)
                for i in range(together):
                    for start, totals in zip(starts, sums, strict=True):
                        (y + (top + i) * n + left + start).store(totals[i].get())


@routine
def scatter(b: Builder, y: Ptr, x: Ptr, weights: Ptr, pairs: Ptr, count: Int, *, depth: int, width: int) -> None:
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
                sums = [[Var(place.load(lanes)) for place in row] for row in places]
                for k in b.range(0, depth):
                    vectors = [(weights + k * width + left + v * lanes).load(lanes) for v in range(breadth)]
                    for source, totals in zip(sources, sums, strict=True):
                        for total, vector in zip(totals, vectors, strict=True):
                            total.add_product((source + k).splat(lanes), vector)
                for row, totals in zip(places, sums, strict=True):
                    for place, total in zip(row, totals, strict=True):
                        place.store(total.get())
