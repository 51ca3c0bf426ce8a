from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from workbench._display import Table
from workbench.graph._permutations import Perm, identity, inverse, is_identity, permute, to_last
from workbench.measure._record import Record
from workbench.plots._layouts import layout_graph
from workbench.plots._memory_order import axis_names, memory_order
from workbench.widgets._panel import Panel, image, menu


class Permutations(Panel):
    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape, count = shape, len(shape)
        choices = {str(perm): perm for perm in itertools.permutations(range(count))}
        menus = {"first": menu("First", choices), "then": menu("then", choices)}
        super().__init__(menus, first=to_last(count) if count > 1 else identity(1), then=identity(count))

    def _compute(self, first: Sequence[int], then: Sequence[int]) -> tuple[Perm, str]:
        first, then = tuple(first), tuple(then)
        both, names = permute(first, then), axis_names(len(first))
        rows = [
            (what, str(perm), "".join(permute(names, perm)), str(permute(self._shape, perm)), str(inverse(perm)))
            for what, perm in (("The first", first), ("Both, which cancel" if is_identity(both) else "Both", both))
        ]
        table = Table("As one Transpose", ["After", "perm", "Axes", "Shape", "Undone by"], rows)
        return both, table.html() + image(memory_order(self._shape, both))


class LayoutSteps(Panel):
    def __init__(self, record: Record) -> None:
        self._record = record
        self._picture = functools.cache(lambda step: image(layout_graph(record, step)))
        super().__init__({"step": {"kind": "count", "label": "Step", "most": len(record.tables["steps"]) - 1}}, step=0)

    def _compute(self, step: int) -> tuple[Record, str]:
        return self._record, self._picture(step) + self._record._tables()[0].html()
