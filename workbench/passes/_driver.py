"""The rewrite driver. It runs passes until nothing changes, and records what they did and what they declined."""

from __future__ import annotations

import contextlib
import functools
import inspect
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir

from workbench._errors import WorkbenchError
from workbench._progress import progress
from workbench.constants._pool import Pool, PoolUsage
from workbench.constants._recipe import Recipe
from workbench.graph._model import weight_bytes
from workbench.graph._nodes import count_nodes, is_op, is_used, name_of
from workbench.graph._portable import check_axes, define_operators
from workbench.graph._shapes import Memo, inferred_shapes
from workbench.graph._tensors import tensors_of
from workbench.graph._validate import check_graph
from workbench.passes._editor import Editor
from workbench.passes._report import Event, OptimizeReport, PassRun, PassSummary

_MOST_ROUNDS = 32


@dataclass(frozen=True)
class Rewritten:
    what: str


@dataclass(frozen=True)
class Declined:
    """A near miss, worth a row in the report."""

    reason: str


Outcome = Rewritten | Declined | None  # None is "not my pattern"
Finding = tuple[str, str, Outcome]  # with the name and the kind of what it concerns
Rule = Callable[[ir.Node, Editor], Outcome]


@dataclass(frozen=True)
class Pass:
    """A rule that sees every node, subgraphs included. It makes all its checks before its first edit."""

    name: str
    rule: Rule | None
    backward: bool = False
    finish: Callable[[Editor], Iterable[Finding]] | None = None  # for what belongs to no single node
    stage: int = 0  # it joins in once the passes of earlier stages have nothing left to do
    options: Mapping[str, Any] = field(default_factory=dict, compare=False)  # with their defaults
    configure: Callable[..., Pass] | None = None  # gives it with other values for all of those
    own: Callable[..., Any] | None = None  # the function that it was made from, if it is a user's
    required: str | None = None  # why the call that runs it cannot do without

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self.rule or self.finish) or "").partition("\n")[0]


def run_passes(
    model: ir.Model,
    passes: Sequence[Pass],
    pool: Pool | None = None,
    watch: Callable[[str, PoolUsage], object] = lambda *_: None,
    most_rewrites: int | None = None,
    weights: Mapping[str, Recipe] | None = None,
    memo: Memo | None = None,
) -> OptimizeReport:
    """Rewrite `model` in place. `watch` hears of each step as it ends. The graph is valid after any rewrite.
    `weights` are those that were elided from it, for a user's rule to read.

    Each of our rules shrinks or lowers the graph, or lessens what it transposes, so the rounds come to an end.
    """
    nodes_before, bytes_before = count_nodes(model.graph), weight_bytes(model)
    transposes_before = _count_transposes(model)
    editor = Editor(model, pool, weights)
    editor.pool.collect(tensors_of(model))
    runs: list[PassRun] = []
    rewrites: list[Event] = []
    declined: dict[str, list[Event]] = {}  # by each pass, in its latest sweep
    listed = functools.lru_cache(maxsize=1)(lambda _rewrites: list(model.graph.all_nodes()))

    def run(each: Pass) -> None:
        start, earlier, declined[each.name] = time.perf_counter(), len(rewrites), []
        for name, op_type, outcome in _sweep(each, listed(earlier), editor):
            bar.update()
            if isinstance(outcome, Rewritten):
                rewrites.append(Event(each.name, name, op_type, outcome.what))
                if len(rewrites) == most_rewrites:
                    raise _StopError
            elif isinstance(outcome, Declined):
                declined[each.name].append(Event(each.name, name, op_type, outcome.reason))
        runs.append(PassRun(each.name, len(rewrites) - earlier, time.perf_counter() - start, editor.pool.usage))
        watch(each.name, editor.pool.usage)
        if each.own and len(rewrites) > earlier:
            _check_own(each, model, [run.rewrites for run in runs if run.name == each.name], nodes_before)

    with (
        inferred_shapes(model, memo) as editor.disputed,
        progress("Optimising", unit=" nodes") as bar,
        contextlib.suppress(_StopError),
    ):
        for node in model.graph:  # not subgraphs: a branch for another rank may never be taken
            check_axes(node, with_ranks=True)
        editor.shapes.trust(model.graph)  # not subgraphs, where inference does not see the outer constants' values
        watch("shapes", editor.pool.usage)
        for stage in sorted({each.stage for each in passes}):
            done, settled = None, len(rewrites)
            while done != len(rewrites):
                done = len(rewrites)
                for each in passes:  # those of earlier stages have nothing to do until this one's have done something
                    if each.stage == stage or (each.stage < stage and len(rewrites) > settled):
                        run(each)
    define_operators(model)
    refusals = [event for name in dict.fromkeys(each.name for each in passes) for event in declined.get(name, ())]

    def summary(of: Pass) -> PassSummary:
        own = [each for each in runs if each.name == of.name]
        count, seconds = sum(each.rewrites for each in own), sum(each.seconds for each in own)
        return PassSummary(of.name, count, len(declined.get(of.name, ())), seconds, bool(of.required))

    return OptimizeReport(
        passes=tuple(map(summary, passes)),
        runs=tuple(runs),
        rewrites=tuple(rewrites),
        refusals=tuple(refusals),
        stickified=tuple(replace(each, kept=is_used(value)) for value, each in editor.stickified.items()),
        nodes_before=nodes_before,
        nodes_after=count_nodes(model.graph),
        transposes_before=transposes_before,
        transposes_after=_count_transposes(model),
        bytes_before=bytes_before,
        bytes_after=weight_bytes(model),
    )


class _StopError(Exception):
    """Enough rewrites have been made."""


def _check_own(each: Pass, model: ir.Model, rewrites: Sequence[int], nodes: int) -> None:
    """A user's rule may never be done, or may leave the graph broken."""
    if sum(map(bool, rewrites)) > _MOST_ROUNDS or sum(rewrites) > _MOST_ROUNDS * (nodes + 1):
        raise WorkbenchError(
            f"The pass '{each.name}' still changes the graph after {sum(rewrites):,} rewrites. "
            "It may match what it makes, or undo another pass."
        )
    try:
        check_graph(model, sort=False)
    except WorkbenchError as error:
        raise WorkbenchError(f"The pass '{each.name}' broke the graph: {error}") from error


def _count_transposes(model: ir.Model) -> int:
    return sum(is_op(node, "Transpose") for node in model.graph.all_nodes())


def _sweep(each: Pass, nodes: Sequence[ir.Node], editor: Editor) -> Iterable[Finding]:
    editor.start_sweep()
    if each.rule:
        for node in reversed(nodes) if each.backward else nodes:
            if editor.holds(node):
                yield name_of(node), node.op_type, each.rule(node, editor)
    if each.finish:
        yield from each.finish(editor)
