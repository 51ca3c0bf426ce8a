"""The rewrite driver. It runs passes until nothing changes, and records what they did and what they declined."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from workbench._progress import progress
from workbench.graph._model import weight_bytes
from workbench.graph._nodes import name_of
from workbench.graph._shapes import inferred_shapes
from workbench.passes._editor import Editor
from workbench.passes._report import Event, OptimizeReport, PassSummary


@dataclass(frozen=True)
class Rewritten:
    what: str


@dataclass(frozen=True)
class Declined:
    """A near miss, worth a row in the report."""

    reason: str


Outcome = Rewritten | Declined | None  # None is "not my pattern"
Rule = Callable[[ir.Node, Editor], Outcome]


@dataclass(frozen=True)
class Pass:
    """A rule that sees every node, subgraphs included. It makes all its checks before its first edit."""

    name: str
    rule: Rule
    backward: bool = False
    finish: Callable[[Editor], Iterable[tuple[str, Rewritten]]] | None = None  # for what belongs to no node

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self.rule) or "").partition("\n")[0]


def run_passes(model: ir.Model, passes: Sequence[Pass]) -> OptimizeReport:
    """Rewrite `model` in place. Every rule shrinks the graph, so the rounds come to an end."""
    nodes_before, bytes_before = _count_nodes(model), weight_bytes(model)
    editor = Editor(model)
    seconds = dict.fromkeys(passes, 0.0)
    rewrites: list[Event] = []
    refusals: list[Event] = []

    with inferred_shapes(model), progress("Optimising", unit=" nodes") as bar:
        done = None
        while done != len(rewrites):
            done = len(rewrites)
            refusals.clear()  # only the last round's still stand
            for each in passes:
                start = time.perf_counter()
                for name, op_type, outcome in _sweep(each, editor):
                    bar.update()
                    if isinstance(outcome, Rewritten):
                        rewrites.append(Event(each.name, name, op_type, outcome.what))
                    elif isinstance(outcome, Declined):
                        refusals.append(Event(each.name, name, op_type, outcome.reason))
                seconds[each] += time.perf_counter() - start

    def count(events: list[Event], each: Pass) -> int:
        return sum(event.pass_name == each.name for event in events)

    return OptimizeReport(
        passes=tuple(PassSummary(p.name, count(rewrites, p), count(refusals, p), seconds[p]) for p in seconds),
        rewrites=tuple(rewrites),
        refusals=tuple(refusals),
        nodes_before=nodes_before,
        nodes_after=_count_nodes(model),
        bytes_before=bytes_before,
        bytes_after=weight_bytes(model),
    )


def _sweep(each: Pass, editor: Editor) -> Iterable[tuple[str, str, Outcome]]:
    editor.start_sweep()
    nodes = list(editor.model.graph.all_nodes())
    for node in reversed(nodes) if each.backward else nodes:
        if editor.holds(node):
            yield name_of(node), node.op_type, each.rule(node, editor)
    for name, outcome in each.finish(editor) if each.finish else ():
        yield name, "initializer", outcome


def _count_nodes(model: ir.Model) -> int:
    return sum(1 for _ in model.graph.all_nodes())
