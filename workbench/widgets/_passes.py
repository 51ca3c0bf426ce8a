from __future__ import annotations

import functools
from collections import Counter
from typing import Any

import ipywidgets

from workbench._display import Table, escaped
from workbench._errors import WorkbenchError
from workbench.graph._model import Model, Result
from workbench.measure._diff import named
from workbench.measure._trials import GivenFeeds, Trials
from workbench.passes._pipeline import available, optimize
from workbench.runtime._feeds import Shapes
from workbench.widgets._panel import Panel


class PassSwitches(Panel):
    def __init__(self, model: Model, shapes: Shapes | None, feeds: GivenFeeds | None) -> None:
        self._model, self._shapes, self._feeds = model, shapes, feeds
        self._boxes = {
            name: ipywidgets.Checkbox(True, description=name, indent=False, layout={"width": "auto"})
            for name in available()
        }
        cells = [cell for name, text in available().items() for cell in (self._boxes[name], ipywidgets.Label(text))]
        grid = ipywidgets.GridBox(cells, layout={"grid_template_columns": "15em 1fr"})
        super().__init__(list(self._boxes.values()), grid)

    def _compute(self) -> tuple[Result[Any], str]:
        result = optimize(self._model, passes=[name for name, box in self._boxes.items() if box.value])
        before, after = (Counter(n.op_type for n in m._ir.graph.all_nodes()) for m in (self._model, result.model))
        rows = [(op_type, before[op_type], after[op_type]) for op_type, _ in (before + after).most_common()]
        tables = [Table("Operators", ["Operator", "Before", "After"], rows), *result.report._tables()]
        columns = "".join(table.html() for table in tables if table.rows)
        return result, (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escaped(result.report._headline())}.</b> '
            f"{escaped(self._error(result.model))}</p>"
            f'<div style="display:flex;flex-wrap:wrap;gap:2em">{columns}</div></div>'
        )

    @functools.cached_property
    def _trials(self) -> Trials:
        return Trials(named(self._model), self._shapes, self._feeds)

    def _error(self, optimized: Model) -> str:
        try:
            verdict = self._trials.judge(optimized)
        except WorkbenchError as error:
            return f"The outputs were not compared. {error}"
        trial, _, found = verdict.worst()
        how = "in shape, or in where they are finite"
        if found["error"] is not None:
            how = f"by {found['error']:.0e} of their largest value"
        where = f", with {trial.words}" * bool(trial.words and not found["agrees"])
        return f"The outputs differ from the original's {how}{where}. {verdict.not_run or ''}"
