"""What one configuration makes of the model, and each step on the way."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from typing import Any

from workbench._display import Table, printable
from workbench._errors import WorkbenchError
from workbench.graph._digest import digest_of
from workbench.graph._model import Model, Result
from workbench.graph._nodes import name_of
from workbench.measure._configuration import Call, Configuration
from workbench.measure._diff import diff
from workbench.measure._fault import after, search
from workbench.measure._inputs import Inputs
from workbench.measure._measurer import counts_of
from workbench.measure._private import impersonal
from workbench.measure._steps import Row
from workbench.passes._driver import Pass
from workbench.passes._pipeline import choose_passes
from workbench.passes._report import Event, OptimizeReport
from workbench.runtime._feeds import Feeds
from workbench.widgets.explorer._definitions import Definition, are_current
from workbench.widgets.explorer._latest import without_collecting
from workbench.widgets.explorer._levels import origin_of
from workbench.widgets.explorer._pins import Pin


@dataclass(eq=False)
class State:
    token: str
    original: Model
    configuration: Configuration
    calls: list[Call]
    passes: list[Pass]  # as they were defined at the time
    definitions: dict[str, Definition]  # of those that are the user's
    results: list[Result[Any]]
    row: Row  # it grows as measurements come in
    profile: Row = field(default_factory=dict)  # its kernels' times
    timed: threading.Event = field(default_factory=threading.Event)  # once no more timings are to come

    @classmethod
    def make(
        cls,
        token: str,
        original: Model,
        configuration: Configuration,
        calibration: Sequence[Feeds] | None,
        earlier: State | None,
    ) -> State:
        """The first calls are not made again if they are those of the `earlier` state. A user's passes are, since they
        may read anything, and the later calls then follow if the result is another."""
        calls = configuration.calls(calibration is not None)
        passes = choose_passes(configuration.passes, None, False, options=configuration.options)
        definitions = {each.name: Definition.of(each.name, each.own) for each in passes if each.own}
        state = cls(token, original, configuration, calls, passes, definitions, [], {"status": "unfinished"})
        for at, call in enumerate(calls):
            if (
                earlier
                and earlier.calls[: at + 1] == calls[: at + 1]
                and (state.digest == earlier.digest if at else not definitions)
            ):
                state.results.append(earlier.results[at])
            else:
                with contextlib.nullcontext() if at else without_collecting:  # the later calls may take minutes
                    state.results.append(call(state.model if at else original, calibration))
        state.row |= counts_of(state.model, state.results)
        return state

    @functools.cached_property
    def digest(self) -> str | None:
        """Of what the passes made, if any is the user's."""
        return digest_of(self.results[0].model) if self.definitions else None

    @property
    def model(self) -> Model:
        return self.results[-1].model

    @property
    def report(self) -> OptimizeReport:
        return self.results[0].report

    @property
    def pin(self) -> Pin:
        return Pin(self.configuration, self.definitions, self.digest, self.row, self.profile)

    def can_be_made_again(self) -> bool:
        """A user may have changed what a pass reads. So may the pass, as one does that keeps a log."""
        with contextlib.suppress(WorkbenchError):
            return are_current(self.definitions) or digest_of(self.calls[0](self.original, None).model) == self.digest
        return False

    def has_the_graph_of(self, other: State) -> bool:
        """As after toggling a pass that has nothing to do."""

        def making(state: State) -> object:
            is_plain = len(state.calls) == 1 and not state.definitions
            own = state.configuration
            return (state.report.rewrites, own.options, own.constants) if is_plain else state.model

        return making(self) == making(other)

    def pin_among(self, pins: Sequence[Pin]) -> Pin | None:
        return next((pin for pin in pins if pin.configuration == self.configuration and pin.is_like(self.pin)), None)

    @property
    def steps(self) -> int:
        """Each rewrite is one, and so are pruning and quantising."""
        return len(self.report.rewrites) + len(self.results) - 1

    def shown_profile(self) -> Row:
        """With each kernel's nodes under the names that they have in the graph."""
        nodes = {name_of(node) for node in self.model._ir.graph.all_nodes()} if self.profile else ()

        def shown(kernel: Row) -> Row:
            origins = dict.fromkeys(
                filter(None, (origin_of(name, nodes) for name in kernel["nodes"] or [kernel["name"]]))
            )
            return kernel | {"name": printable(kernel["name"]), "nodes": list(map(printable, origins))}

        return {**self.profile, "token": self.token, "kernels": list(map(shown, self.profile.get("kernels", ())))}

    def after_step(self, step: int) -> Model:
        rewrites = len(self.report.rewrites)
        return self.results[step - rewrites].model if step >= rewrites else after(self.original, self.passes, step)

    def describe_step(self, step: int) -> str:
        if step > (rewrites := len(self.report.rewrites)):
            return f"{self.calls[step - rewrites].function}: {self.results[step - rewrites]._headline()}"
        event = self.report.rewrites[step - 1]
        return f"{event.pass_name}, at the {event.op_type} '{event.node}': {event.detail}"

    def declined(self, most: int = sys.maxsize) -> Table:
        rows = [astuple(event) for event in self._refusals()]
        shown = [(*row[:3], impersonal(row[3])) for row in rows[:most]]
        more = [("", "", "", f"and {len(rows) - most:,} more")] * (len(rows) > most)
        return Table(f"Declined: {len(rows):,}", ["Pass", "Node", "Operator", "Why"], [*shown, *more])

    def history(self, node: str) -> Table:
        """What each pass did at a node, or why it did not."""
        rows = [(x.pass_name, "rewrote it", x.detail) for x in self.report.rewrites if x.node == node]
        rows += [(x.pass_name, "declined", x.detail) for x in self._refusals() if x.node == node]
        return Table("Passes", ["Pass", "Outcome", "Why, or how"], rows)

    def _refusals(self) -> list[Event]:
        events = list(self.report.refusals)
        for call, result in zip(self.calls, self.results, strict=True):
            floats = result.report.stayed_float if call.function == "quantize" else {}
            events += [Event(call.function, name, "", f"it stayed float: {why}") for name, why in floats.items()]
        return events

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
