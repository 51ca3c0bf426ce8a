"""Which tile a product gets, and how much padding that takes. The tiles and the rule are TVM's, for tensor cores."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from workbench._display import Displayed, Table, counted
from workbench._errors import WorkbenchError, bad_arguments, check_count

Triple = tuple[int, int, int]  # M, K and N, for [M, K] times [K, N]
Tiles = Mapping[str, Sequence[Sequence[int]]]  # by the name of a type, with the preferred one first

TENSOR_CORES: Tiles = {
    **dict.fromkeys(("float16", "int8", "uint8"), ((16, 16, 16), (32, 16, 8), (8, 16, 32))),
    **dict.fromkeys(("int4", "uint4"), ((8, 32, 8),)),
}
LIMIT = 3.0


@dataclass(frozen=True)
class TileChoice:
    dtype: str
    shape: tuple[int | None, ...]  # M, K and N, where they are static
    tile: Triple | None = None  # the best one, even if it is refused
    padding: Triple = (0, 0, 0)
    work: float = 1.0  # multiply-adds with that padding, over those without
    refusal: str | None = None


@dataclass(frozen=True, repr=False)
class TileReport(Displayed):
    limit: float
    products: Mapping[str, TileChoice]  # by node name

    def _headline(self) -> str:
        taken = [any(each.padding) for each in self.products.values() if not each.refusal]
        return (
            f"{counted(len(self.products), 'product')}: {taken.count(False)} legal already, {sum(taken)} padded, "
            f"{len(self.products) - len(taken)} refused; the limit is {self.limit:g}x the work"
        )

    def _tables(self) -> list[Table]:
        def sizes(triple: Iterable[int | None] | None) -> str:
            return ", ".join("?" if size is None else str(size) for size in triple or ()) or "-"

        rows = [
            (name, c.dtype, sizes(c.shape), sizes(c.tile), sizes(c.padding), f"{c.work:.2f}x", c.refusal or "")
            for name, c in self.products.items()
        ]
        return [
            Table("Products", ["Node", "Type", "M, K, N", "Tile", "Padding", "Work", "Refused"], rows, len(rows) > 12)
        ]


def choose_tile(
    dtype: str, shape: Sequence[int | None], *, limit: float = LIMIT, tiles: Tiles | None = None
) -> TileChoice:
    """For a product of this type and (M, K, N): the tile that needs the least work once padded, the first if equal.

    limit: the most work that padding may lead to, as a multiple of the original.
    tiles: each type's (M, K, N) tiles. By default, those of NVIDIA's tensor cores.
    """
    known = checked_tiles(limit, tiles)
    with bad_arguments("choose a tile"):
        sizes = tuple(None if size is None else range(size).stop for size in shape)
        if len(sizes) != 3 or any(size and size < 0 for size in sizes):
            raise ValueError(f"a shape is M, K and N, and none is negative, but this is {shape}")
    if not known.get(dtype):
        return TileChoice(dtype, sizes, refusal=f"the target has no tile for {dtype}")
    if len(static := [size for size in sizes if size]) < 3:
        return TileChoice(dtype, sizes, refusal="it is empty" if 0 in sizes else "its shape is not static")

    def padding(tile: Triple) -> Triple:
        m, k, n = (-size % step for size, step in zip(static, tile, strict=True))
        return m, k, n

    def work(tile: Triple) -> int:
        return math.prod(size + more for size, more in zip(static, padding(tile), strict=True))

    ratio = work(best := min(known[dtype], key=work)) / math.prod(static)
    refusal = f"padding would make it {ratio:.3g}x the work, and the limit is {limit:g}x" if ratio > limit else None
    return TileChoice(dtype, sizes, best, padding(best), ratio, refusal)


def checked_tiles(limit: float, tiles: Tiles | None) -> dict[str, list[Triple]]:
    if isinstance(limit, bool) or not isinstance(limit, numbers.Real) or not float(limit) >= 1:
        raise WorkbenchError(f"limit is a multiple of the work without padding, from 1 up, not {limit!r}.")
    try:
        given = (TENSOR_CORES if tiles is None else tiles).items()
        return {name: [(_side(m), _side(k), _side(n)) for m, k, n in own] for name, own in given}
    except (AttributeError, TypeError, ValueError) as error:
        raise WorkbenchError("tiles has each type's (M, K, N) tiles, such as {'int8': [(16, 32, 8)]}.") from error


def _side(size: int) -> int:
    return check_count("A tile's side", size, 2**12)
