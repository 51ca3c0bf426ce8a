"""A product, a reduction of its rows, and a product of those: three kernels that take turns on a band of rows.

What passes between them is only a band's worth, in the thread's scratch, so the whole matrix of scores is never held.
The formulas are the groups' own. So any mask, scale or quantising that fused with them is here too.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from workbench._arithmetic import round_up
from workbench.backends._schedule import Schedule
from workbench.backends.cpu._layout import LINE
from workbench.backends.cpu.kernels.call import Call
from workbench.backends.cpu.kernels.kernel import Kernel
from workbench.backends.cpu.kernels.product import Product
from workbench.backends.cpu.kernels.rows import Rows
from workbench.graph._sizes import enough_for, fixed_factor, is_symbolic, least
from workbench.loops._ir import Index
from workbench.lower._formula import BATCH, COLUMN, ROW
from workbench.lower._places import element_bytes
from workbench.lower._program import Group

_ROWS = 128  # in a band. Each band stages the keys and the values again
_FEW_HEADS, _FEWER_ROWS = 8, 48  # so that threads have tasks to share


@dataclass(frozen=True)
class Attention(Kernel):
    """Its group has the operands of its three parts, end to end."""

    parts: tuple[Kernel, ...] = ()
    inner: tuple[tuple[int, tuple[int, ...]], ...] = ()  # what passes between them: bytes a row, and the operands

    name = "product"

    @classmethod
    def joining(cls, parts: Sequence[Kernel], whole: Group, inner: Sequence[tuple[int, tuple[int, ...]]]) -> Self:
        return cls.of(parts[0].target, whole)._with(parts, inner=tuple(inner))

    def _with(self, parts: Sequence[Kernel], **changes: object) -> Self:
        longest = (joined := replace(self, parts=tuple(parts), **changes)).longest  # type: ignore[arg-type]
        return replace(joined, parts=tuple(replace(x, band=longest) if isinstance(x, Product) else x for x in parts))

    @property
    def label(self) -> str:
        return self.parts[0].label.replace("product", "attention")

    @property
    def schedule(self) -> Schedule:
        return self.parts[0].schedule

    @property
    def overreach(self) -> int:
        return max(part.overreach for part in self.parts)

    @property
    def needs(self) -> list[tuple[int, int]]:
        return list(dict.fromkeys(need for part in self.parts for need in part.needs))

    @property
    def forms(self) -> list[Self]:
        wide = [[form for form in part.forms if not form.narrow][-1] for part in self.parts]
        return list(dict.fromkeys([self, self._with(wide), self._with([part.forms[-1] for part in self.parts])]))

    @property
    def unit(self) -> int:
        """Of rows. A band starts where a tile of each product does."""
        return math.lcm(*(part.tile.lines for part in self.parts))

    @property
    def shortest(self) -> int:
        return round_up(_FEWER_ROWS if fixed_factor(self.group.frame[BATCH]) < _FEW_HEADS else _ROWS, self.unit)

    @functools.cached_property
    def bands(self) -> int:
        """Of each head. What is left over goes to them, since a last tile reaches back over the rows before it."""
        whole = self.group.frame[ROW] // self.shortest
        return whole + 1 - least(whole, 1)

    @property
    def longest(self) -> int:
        return 2 * self.shortest

    @property
    def tasks(self) -> int:
        return self.group.frame[BATCH] * self.bands

    @property
    def cycles(self) -> float:
        return sum(part.cycles for part in self.parts)

    def multiply_adds(self) -> int:
        return sum(part.multiply_adds() for part in self.parts)

    @functools.cached_property
    def _starts(self) -> list[int]:
        """In the scratch: of each inner buffer, and then of the parts' own."""
        rows = least(self.group.frame[ROW], self.longest)
        return list(itertools.accumulate((round_up(rows * size, 4 * LINE) // 4 for size, _ in self.inner), initial=0))

    @property
    def scratch(self) -> int:
        return self._starts[-1] + enough_for(part.scratch for part in self.parts)

    def emit(self, call: Call) -> None:
        b, rows, bands, unit = call.b, self.group.frame[ROW], self.bands, self.unit
        for task in b.range(call.first, call.stop, name="task"):
            head, band = task // bands, task % bands
            first, end = ((band + more) * (rows // unit) // bands * unit for more in (0, 1))
            stop = b.index(rows).where((band + 1).equals(bands), end)
            operands = list(call.operands)
            for start, (size, own) in zip(self._starts, self.inner, strict=False):
                origin = (call.scratch + start).as_pointer_to("uint8") + (head * rows + first) * -size
                for at in own:
                    operands[at] = origin.as_pointer_to(operands[at].element).named("scores")
            counts = itertools.accumulate((len(part.group.operands) for part in self.parts), initial=0)
            scratch = call.scratch + self._starts[-1]
            calls = [call.for_part(x.group, operands[at:], scratch) for x, at in zip(self.parts, counts, strict=False)]
            if self.parts[0].tile.lines == fixed_factor(rows):
                _fetch(self.parts[0], calls[0], head, COLUMN)
                _fetch(self.parts[2], calls[2], head, ROW)
            for part, own_call in zip(self.parts, calls, strict=True):
                with b.written_for((part.group.name, None)):
                    _emit_rows(part, own_call, head, first, stop)


def _fetch(part: Kernel, call: Call, head: Index, along: int) -> None:
    """A head's keys or values. With so few rows, staging them would be mostly a wait for memory."""
    (dtype, view), across = part.group.operands[part.weight.numbers], ROW + COLUMN - along
    if view.is_dense_along(across) and not is_symbolic(size := view.shape[across]):
        for token in call.b.range(0, view.shape[along], name="token"):
            for at in call.b.range(0, size, 4 * LINE // element_bytes(dtype)):
                call.address(part.weight.numbers, (head, token, at) if along == ROW else (head, at, token)).prefetch(2)


def _emit_rows(part: Kernel, call: Call, head: Index, first: Index, stop: Index) -> None:
    if isinstance(part, Rows):
        call.first, call.stop = (call.b.index(head * part.group.frame[ROW] + row) for row in (first, stop))
        part.emit(call)
    else:
        assert isinstance(part, Product)
        tiles = first // part.tile.lines, (stop + (part.tile.lines - 1)) // part.tile.lines
        part.emit_block(call, call.b.index(head), tiles, (0, part.panels.count))
