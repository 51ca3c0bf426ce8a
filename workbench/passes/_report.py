"""The record of a run of passes."""

from __future__ import annotations

from dataclasses import astuple, dataclass

from workbench._display import Displayed, Table, in_bytes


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
    seconds: float


@dataclass(frozen=True, repr=False)
class OptimizeReport(Displayed):
    passes: tuple[PassSummary, ...]
    rewrites: tuple[Event, ...]  # in the order they were made
    refusals: tuple[Event, ...]  # those that still stand in the final graph
    nodes_before: int
    nodes_after: int
    bytes_before: int
    bytes_after: int

    def _headline(self) -> str:
        return (
            f"{self.nodes_before:,} -> {self.nodes_after:,} nodes, "
            f"{in_bytes(self.bytes_before)} -> {in_bytes(self.bytes_after)} of weights"
        )

    def _tables(self) -> list[Table]:
        passes = [(p.name, p.rewrites, p.refusals, f"{p.seconds * 1e3:.1f}") for p in self.passes]
        declined = [astuple(event) for event in self.refusals]
        return [
            Table("Passes", ["Pass", "Rewrites", "Declined", "ms"], passes),
            Table("Declined", ["Pass", "Node", "Operator", "Why"], declined, folded=len(declined) > 8),
        ]
