"""The record of a run of passes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple, dataclass, field

from workbench._display import Displayed, Table, counted, in_bytes
from workbench.constants._pool import PoolUsage
from workbench.constants._sticks import Clamps

_MOST_SHOWN = 8  # refusals of one pass. A transformer has the same ones in every layer


@dataclass(frozen=True)
class Event:
    """A rewrite or a refusal: which pass, at which node, and what it did or why it did not."""

    pass_name: str
    node: str
    op_type: str
    detail: str


@dataclass(frozen=True)
class PassSummary:
    name: str
    rewrites: int
    refusals: int
    seconds: float = field(compare=False)
    required: bool = False  # it runs whatever was asked for


def table_of(passes: Sequence[PassSummary], folded: bool = True) -> Table:
    marked = any(p.required for p in passes)
    rows = [
        [p.name, p.rewrites, p.refusals, f"{p.seconds * 1e3:.1f}", *["yes" if p.required else "no"] * marked]
        for p in passes
    ]
    return Table("Passes", ["Pass", "Rewrites", "Declined", "ms", *["Required"] * marked], rows, folded)


@dataclass(frozen=True)
class PassRun:
    """One sweep of a pass over the graph, and the pool after it."""

    name: str
    rewrites: int
    seconds: float
    pool: PoolUsage


@dataclass(frozen=True)
class StickifiedConstant:
    name: str
    layout: str
    shape: tuple[int, ...]
    nbytes: int
    padding_bytes: int
    _clamps: Clamps = field(repr=False, compare=False)
    kept: bool = True  # or else folded into another constant, with what clamping did to it

    @property
    def clamped(self) -> int:
        """How many of its values were beyond DLFloat16's range. It is read now, if nothing has read it yet."""
        return self._clamps.count()


@dataclass(frozen=True, repr=False)
class OptimizeReport(Displayed):
    passes: tuple[PassSummary, ...]
    runs: tuple[PassRun, ...]
    rewrites: tuple[Event, ...]  # in the order they were made
    refusals: tuple[Event, ...]  # those that still stand in the final graph
    stickified: tuple[StickifiedConstant, ...]
    nodes_before: int
    nodes_after: int
    transposes_before: int
    transposes_after: int
    bytes_before: int
    bytes_after: int

    def _headline(self) -> str:
        counts = self.transposes_before, self.transposes_after
        transposes = "{:,} -> {:,} Transposes, ".format(*counts) if any(counts) else ""
        return (
            f"{self.nodes_before:,} -> {self.nodes_after:,} nodes, {transposes}"
            f"{in_bytes(self.bytes_before)} -> {in_bytes(self.bytes_after)} of weights{self._stick_summary()}"
        )

    def _clamps_known(self) -> bool:
        return all(each._clamps.known for each in self.stickified if each.kept)

    def _stick_summary(self) -> str:
        if not self.stickified:
            return ""
        sticks = [each for each in self.stickified if each.kept]
        padding = sum(each.padding_bytes for each in sticks) / (sum(each.nbytes for each in sticks) or 1)
        if self._clamps_known():
            clamps = f"{counted(sum(each.clamped for each in self.stickified), 'value')} clamped"
        else:
            clamps = "clamped values are counted when they are saved"  # showing a report reads no weights
        return f"; {counted(len(sticks), 'constant')} stickified, with {padding:.1%} padding; {clamps}"

    def _tables(self) -> list[Table]:
        declined: list[tuple[str, ...]] = []
        for name in dict.fromkeys(event.pass_name for event in self.refusals):
            own = [astuple(event) for event in self.refusals if event.pass_name == name]
            declined += own[:_MOST_SHOWN]
            if len(own) > _MOST_SHOWN:
                declined.append((name, "", "", f"and {len(own) - _MOST_SHOWN:,} more, in report.refusals or --json"))
        pool = [
            (run.name, run.pool.constants, in_bytes(run.pool.total_bytes), in_bytes(run.pool.live_bytes))
            for run in self.runs
            if run.rewrites
        ]
        clamped = (
            [(each.name, each.clamped) for each in self.stickified if each.clamped] if self._clamps_known() else []
        )
        return [
            table_of(self.passes, folded=False),
            Table("Declined", ["Pass", "Node", "Operator", "Why"], declined, folded=len(declined) > 8),
            Table("The pool", ["After", "Constants", "If dense", "In memory"], pool, folded=True),
            Table("Clamped", ["Constant", "Values"], clamped, folded=len(clamped) > 8),
        ]
