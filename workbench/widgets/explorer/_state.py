"""What one configuration makes of the model, and each step on the way."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from typing import Any

from workbench._display import Table
from workbench.graph._model import Model, Result
from workbench.measure._configuration import Call, Configuration
from workbench.measure._diff import diff
from workbench.measure._fault import after, search
from workbench.measure._inputs import Inputs
from workbench.measure._measurer import counts_of
from workbench.measure._private import impersonal
from workbench.measure._steps import Row
from workbench.passes._driver import Pass
from workbench.passes._pipeline import choose_passes
from workbench.passes._report import OptimizeReport
from workbench.runtime._feeds import Feeds, Shapes


@dataclass(eq=False)
class State:
    token: str
    original: Model
    configuration: Configuration
    calls: list[Call]
    passes: list[Pass]  # as they were defined at the time
    results: list[Result[Any]]
    row: Row = field(default_factory=dict)  # it grows as measurements come in

    @classmethod
    def make(
        cls,
        token: str,
        original: Model,
        configuration: Configuration,
        calibration: Sequence[Feeds] | None,
        shapes: Shapes | None,
        earlier: State | None,
    ) -> State:
        """The first calls are not made again if they are those of the `earlier` state."""
        calls = configuration.calls(calibration is not None)
        passes = choose_passes(configuration.passes, None, False, options=configuration.options)
        same = earlier is not None and [each.own for each in earlier.passes] == [each.own for each in passes]
        results: list[Result[Any]] = []
        for at, call in enumerate(calls):
            if earlier and same and earlier.calls[: at + 1] == calls[: at + 1]:
                results.append(earlier.results[at])
            else:
                results.append(call(results[-1].model if results else original, calibration))
        row = counts_of(results[-1].model, shapes, results) | {"status": "unfinished"}
        return cls(token, original, configuration, calls, passes, results, row)

    @property
    def model(self) -> Model:
        return self.results[-1].model

    @property
    def report(self) -> OptimizeReport:
        return self.results[0].report

    @property
    def steps(self) -> int:
        """Each rewrite is one, and so are pruning and quantising."""
        return len(self.report.rewrites) + len(self.results) - 1

    def after_step(self, step: int) -> Model:
        rewrites = len(self.report.rewrites)
        return self.results[step - rewrites].model if step >= rewrites else after(self.original, self.passes, step)

    def describe_step(self, step: int) -> str:
        if step > (rewrites := len(self.report.rewrites)):
            return f"{self.calls[step - rewrites].function}: {self.results[step - rewrites]._headline()}"
        event = self.report.rewrites[step - 1]
        return f"{event.pass_name}, at the {event.op_type} '{event.node}': {event.detail}"

    def declined(self, most: int = sys.maxsize) -> Table:
        rows = [astuple(event) for event in self.report.refusals]
        for call, result in zip(self.calls, self.results, strict=True):
            floats = result.report.stayed_float if call.function == "quantize" else {}
            rows += [(call.function, name, "", f"it stayed float: {why}") for name, why in floats.items()]
        shown = [(*row[:3], impersonal(row[3])) for row in rows[:most]]
        more = [("", "", "", f"and {len(rows) - most:,} more")] * (len(rows) > most)
        return Table(f"Declined: {len(rows):,}", ["Pass", "Node", "Operator", "Why"], [*shown, *more])

    def fault(self, inputs: Inputs) -> tuple[str, int | None]:
        """Where its results first part from the original's, and that step."""
        found, not_run = search(self.original, self.passes, inputs.shapes, inputs.feeds)
        if found:
            return found._headline(), found.step
        for at, call in enumerate(self.calls[1:], 1):
            changed = diff(self.results[at - 1].model, self.results[at].model, shapes=inputs.shapes, feeds=inputs.feeds)
            if changed.agrees is False:
                first = f" The first value to diverge: {changed.first}" if changed.first else ""
                step = len(self.report.rewrites) + at
                return f"The passes keep the results. They change at '{call.function}'.{first}", step
        return f"The results agree with the original's at every step. {not_run or ''}".strip(), None
