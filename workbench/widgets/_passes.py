from __future__ import annotations

import functools
from collections import Counter
from typing import Any

from workbench._display import Table, escaped
from workbench._errors import WorkbenchError
from workbench.graph._model import Model, Result
from workbench.measure._diff import named
from workbench.measure._quality import mismatch
from workbench.measure._trials import GivenFeeds, Trials
from workbench.passes._pipeline import available, optimize
from workbench.runtime._feeds import Shapes
from workbench.widgets._panel import Panel


class PassSwitches(Panel):
    def __init__(self, model: Model, shapes: Shapes | None, feeds: GivenFeeds | None) -> None:
        self._model, self._shapes, self._feeds = model, shapes, feeds
        boxes = {name: {"kind": "switch", "label": name, "note": text} for name, text in available().items()}
        super().__init__(boxes, **dict.fromkeys(boxes, True))

    def _compute(self, **ticked: bool) -> tuple[Result[Any], str]:
        result = optimize(self._model, passes=[name for name in available() if ticked[name]])
        before, after = (Counter(n.op_type for n in m._ir.graph.all_nodes()) for m in (self._model, result.model))
        rows = [(op_type, before[op_type], after[op_type]) for op_type, _ in (before + after).most_common()]
        tables = [Table("Operators", ["Operator", "Before", "After"], rows), *result.report._tables()]
        columns = "".join(table.html() for table in tables if table.rows)
        return result, (
            f"<p><b>{escaped(result.report._headline())}.</b> {escaped(self._error(result.model))}</p>"
            f'<div class="wb-tables">{columns}</div>'
        )

    @functools.cached_property
    def _trials(self) -> Trials:
        return Trials(named(self._model), self._shapes, self._feeds)

    def _error(self, optimized: Model) -> str:
        try:
            verdict = self._trials.judge(optimized)
        except WorkbenchError as error:
            return f"The outputs were not compared. {error}"
        trial, outputs, found = verdict.worst()
        if found["error"] == 0 and found["agrees"]:
            return f"The outputs equal the original's. {verdict.not_run or ''}"
        if found["error"] is None:
            how = f"since {mismatch(outputs, trial.expected)}"
        else:
            how = f"by {found['error']:.0e} of their largest value"
        where = f", with {trial.words}" * bool(trial.words and not found["agrees"])
        return f"The outputs differ from the original's {how}{where}. {verdict.not_run or ''}"
