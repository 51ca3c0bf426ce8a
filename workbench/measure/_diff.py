"""Two models side by side: their nodes, their outputs, and the first value on which they part."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from workbench._display import Displayed, Table, counted
from workbench._errors import WorkbenchError
from workbench._progress import progress
from workbench.backends._partition import can_pass
from workbench.compress.quantize._report import Raw
from workbench.graph._changes import changes_between
from workbench.graph._model import Model, check_model, weight_bytes
from workbench.graph._names import name_everything
from workbench.graph._nodes import describe_type, name_of, reads
from workbench.graph._shapes import infer_shapes
from workbench.measure._engines import open_reference
from workbench.measure._quality import compare, drift
from workbench.measure._trials import GivenFeeds, Trials
from workbench.runtime._feeds import Feeds, Shapes

_AT_ONCE = 256  # values that one run keeps


@dataclass(frozen=True)
class NodeChange:
    change: str  # "added", "removed" or "changed"
    node: str
    op_type: str
    detail: str = ""


@dataclass(frozen=True)
class Difference:
    """`error` is the largest difference relative to the largest value, or None if shapes or finiteness differ."""

    name: str
    error: float | None
    drift: float | None
    agrees: bool
    node: str = ""  # that computes it in the second model
    op_type: str = ""

    def __str__(self) -> str:
        how = "in its shape, or in where it is finite" if self.error is None else f"by {self.error:.2g} of its largest"
        return f"'{self.name}', from the {self.op_type} node '{self.node}', differs {how}"


@dataclass(frozen=True, repr=False)
class Diff(Displayed):
    nodes: tuple[NodeChange, ...]
    interface: tuple[str, ...]  # how the inputs and outputs differ
    outputs: tuple[Difference, ...]
    first: Difference | None  # the earliest value whose difference reaches an output
    not_run: str | None  # why the results, or some of them, were not compared
    nodes_before: int
    nodes_after: int
    bytes_before: int
    bytes_after: int
    agrees: bool | None  # None unless all was compared. Given feeds answer for the branches that they take
    differs_with: str | None  # the input that brought the difference out, where it took a special one

    def _headline(self) -> str:
        counts = (
            f"{sum(each.change == kind for each in self.nodes):,} {kind}" for kind in ("added", "removed", "changed")
        )
        verdict = {None: "were not compared", True: "agree", False: "differ"}[self.agrees]
        if self.not_run and self.outputs and self.agrees is not False:
            verdict = "agree on these feeds, which leave a part untried" if self.agrees else "were not compared in full"
        verdict += f" with {self.differs_with}" if self.differs_with else ""
        first = f". The first to diverge: {self.first}" if self.first else ""
        nodes = f"{self.nodes_before:,} -> {counted(self.nodes_after, 'node')}"
        return f"{nodes}: {', '.join(counts)}. The results {verdict}{first}"

    def _tables(self) -> list[Table]:
        def share(number: float | None) -> str:
            return "-" if number is None else f"{number:.1e}"

        outputs = [
            (each.name, share(each.error), share(each.drift), "yes" if each.agrees else "NO") for each in self.outputs
        ]
        nodes = [(each.change, each.node, each.op_type, each.detail) for each in self.nodes]
        return [
            Table("Not compared", ["Why"], [[self.not_run]] * bool(self.not_run)),
            Table("Interface", ["Difference"], [[each] for each in self.interface]),
            Table("Outputs", ["Output", "Error", "Drift", "Agrees"], outputs),
            Table("Nodes", ["Change", "Node", "Operator", "How"], nodes, folded=len(nodes) > 12),
        ]


def diff(before: Model, after: Model, *, shapes: Shapes | None = None, feeds: GivenFeeds | None = None) -> Diff:
    """Compare the main graphs of any two models, and their results in ONNX Runtime.

    That is on `feeds`, which may be a list of several, or else on inputs that are made up to reach every branch.
    Nodes are paired by their names and their results' names, and values by theirs.
    """
    old, new = named(before), named(after)
    graphs = old._ir.graph, new._ir.graph
    changes = changes_between(*graphs)
    kept = set(changes.pairs.values())
    nodes = [NodeChange("removed", name_of(node), node.op_type) for node in graphs[0] if node not in changes.pairs]
    nodes += [NodeChange("added", name_of(node), node.op_type) for node in graphs[1] if node not in kept]
    nodes += [NodeChange("changed", name_of(node), node.op_type, how) for node, how in changes.changed.items()]

    outputs, first, not_run, agrees, words = list[Difference](), None, None, None, None
    try:
        verdict = Trials(old, shapes, feeds).judge(new)
        expected, got = ([name_of(value) for value in graph.outputs] for graph in graphs)
        if not (names := [name for name in dict.fromkeys(expected) if name in got]):
            raise WorkbenchError("No output has the same name in both.")
        lone = sorted(set(expected) ^ set(got))
        not_run = f"Only one of the models has the output '{lone[0]}'." if lone else verdict.not_run
        for name in names:
            trial, results, _ = verdict.worst([name])
            outputs.append(_compared(name, results, trial.expected, graphs[1]))
        agrees = all(each.agrees for each in outputs) and (None if lone else verdict.is_whole)
        if agrees is False:
            trial, results = next(x for x in verdict.results if wrong_among(names, x[1], x[0].expected))
            words = trial.words or None
            first = first_divergence(old, new, trial.feeds, wrong_among(names, results, trial.expected))
    except WorkbenchError as error:
        not_run = not_run if outputs else str(error)
    sizes = len(graphs[0]), len(graphs[1]), weight_bytes(old._ir), weight_bytes(new._ir)
    return Diff(tuple(nodes), _interface_differences(*graphs), tuple(outputs), first, not_run, *sizes, agrees, words)


def wrong_among(names: Iterable[str], got: Mapping[str, Any], expected: Mapping[str, Any]) -> list[str]:
    return [name for name in names if not compare(got, {name: expected[name]})["agrees"]]


def named(model: Model) -> Model:
    """With the names that the passes would give its nodes and values."""
    check_model(model)
    name_everything(copy := model.to_ir())
    return Model(copy, model._label)


def first_divergence(old: Model, new: Model, feeds: Feeds, wrong: list[str]) -> Difference | None:
    """Walks up from the wrong outputs, and stops at values that agree. So it is not misled by a value further up
    that has kept its name and rightly changed, as one that now lies transposed."""
    found = value_differences(old, new, feeds, wrong)
    suspects, first = set(wrong), None
    for node in reversed(new._ir.graph):
        own = [found.get(name_of(value)) for value in node.outputs if value.name in suspects]
        if any(each is None or not each.agrees for each in own):
            first = next((each for each in own if each and not each.agrees), first)
            suspects.update(map(name_of, reads(node)))
    return first


def value_differences(
    old: Model, new: Model, feeds: Feeds, wrong: Container[str] = (), raw: Mapping[str, Raw] | None = None
) -> dict[str, Difference]:
    """Of the results that have one name, type and shape in both main graphs, and of those known to be `wrong`.
    `raw` is from the report, if `new` has been quantised."""
    copies = old.to_ir(), new.to_ir()
    for copy in copies:
        infer_shapes(copy)
    before, after = ({name_of(v): v for node in copy.graph for v in node.outputs if can_pass(v)} for copy in copies)
    common = [name for name in after if name in before and before[name].dtype == after[name].dtype]

    found: dict[str, Difference] = {}
    for start in progress("Comparing values", range(0, len(common), _AT_ONCE)):
        names, results = common[start : start + _AT_ONCE], []
        for copy, values in zip(copies, (before, after), strict=True):
            copy.graph.outputs[:] = [values[name] for name in names]
            results.append(open_reference(Model(copy, "probe"), feeds).run(feeds))
        results[1] |= {name: raw[name].finished(results[1][name]) for name in names if raw and name in raw}
        shaped = [name for name in names if results[0][name].shape == results[1][name].shape or name in wrong]
        found |= {name: _compared(name, results[1], results[0], copies[1].graph, after[name]) for name in shaped}
    return found


def _compared(
    name: str, got: Mapping[str, Any], expected: Mapping[str, Any], graph: ir.Graph, value: ir.Value | None = None
) -> Difference:
    pair = {name: got[name]}, {name: expected[name]}
    node = (value or next(each for each in graph.outputs if each.name == name)).producer()
    checked = compare(*pair)
    return Difference(
        name, checked["error"], drift(*pair), checked["agrees"], *((name_of(node), node.op_type) if node else ())
    )


def _interface_differences(old: ir.Graph, new: ir.Graph) -> tuple[str, ...]:
    found = []
    for role, *sides in (("input", old.inputs, new.inputs), ("output", old.outputs, new.outputs)):
        before, after = ({name_of(value): describe_type(value) for value in side} for side in sides)
        for name in dict.fromkeys(itertools.chain(before, after)):
            if before.get(name) != after.get(name):
                found.append(
                    f"The {role} '{name}' was {before.get(name, 'absent')}, and is {after.get(name, 'absent')}"
                )
    return tuple(found)
