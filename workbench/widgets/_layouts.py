from __future__ import annotations

import functools
import itertools

import ipywidgets

from workbench._display import Table
from workbench.graph._permutations import Perm, identity, inverse, is_identity, permute, to_last
from workbench.measure._record import Record
from workbench.plots._layouts import layout_graph
from workbench.plots._memory_order import axis_names, memory_order
from workbench.widgets._panel import Panel, image


class Permutations(Panel):
    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape, count = shape, len(shape)
        options = [(str(perm), perm) for perm in itertools.permutations(range(count))]
        starts = {"First": to_last(count) if count > 1 else identity(1), "then": identity(count)}
        self._menus = [ipywidgets.Dropdown(options=options, value=v, description=name) for name, v in starts.items()]
        super().__init__(self._menus, ipywidgets.HBox(self._menus))

    def _compute(self) -> tuple[Perm, str]:
        first, then = (menu.value for menu in self._menus)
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
        self._slider = ipywidgets.IntSlider(0, 0, len(record.tables["steps"]) - 1, description="Step")
        self._slider.continuous_update = False
        self._picture = functools.cache(lambda step: image(layout_graph(record, step)))
        super().__init__([self._slider], self._slider)

    def _compute(self) -> tuple[Record, str]:
        return self._record, self._picture(self._slider.value) + self._record._tables()[0].html()
