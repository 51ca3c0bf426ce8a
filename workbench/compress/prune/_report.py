"""What pruning did, by any method."""

from __future__ import annotations

from dataclasses import dataclass

from workbench._display import Displayed, Table, counted
from workbench.compress._moved import in_words
from workbench.compress._samples import samples_used
from workbench.compress.prune._patterns import CHANNELS
from workbench.passes._report import PassSummary, table_of


@dataclass(frozen=True)
class PrunedLayer:
    name: str
    kind: str
    weights: int
    zeros: int  # or the weights that went with their channels
    # With calibration:
    error: float | None = None  # of its result on the samples, relative to the dense network's
    sensitivity: tuple[tuple[float, float], ...] = ()  # a share of zeros, and the outputs' drift if it alone had it
    channels: tuple[int, int] | None = None  # that it gave before and gives now, if whole ones were pruned


@dataclass(frozen=True)
class Candidate:
    """A sparsity that a search tried."""

    sparsity: float
    median_ms: float
    agreement: float
    accuracy: float | None
    within: bool  # the budget


@dataclass(frozen=True, repr=False)
class PruneReport(Displayed):
    sparsity: float  # the share of zeros over the pruned layers, as reached
    method: str  # "magnitude", "reconstruction" or "retraining"
    scope: str
    pattern: str
    layers: tuple[PrunedLayer, ...]
    passes: tuple[PassSummary, ...]  # those that ran first
    drift: float | None  # of the outputs from the dense model's, at worst
    drift_note: str
    samples: int = 0  # that it calibrated or trained on
    offered: int = 0  # that those were chosen from
    losses: tuple[float, ...] = ()  # the mean of each epoch of retraining, or with `minutes` of each tenth
    views: int = 0  # that retraining saw
    speedup: float | None = None  # as measured, if one was asked for
    candidates: tuple[Candidate, ...] = ()

    def _headline(self) -> str:
        samples = f" on {samples_used(self.samples, self.offered)}" * bool(self.samples)
        samples += f", in {counted(self.views, 'view')}" * bool(self.views)
        return (
            f"{in_words(self.drift, self.drift_note)} "
            f"{self.sparsity:.1%} {'fewer weights' if self.pattern == CHANNELS else 'zeros'} "
            f"over {counted(len(self.layers), 'layer')}, by {self.method}{samples} "
            f"(scope: {self.scope}, pattern: {self.pattern})"
            + (f". It runs {self.speedup:.2f}x as fast here" if self.speedup else "")
        )

    def _tables(self) -> list[Table]:
        fitted = any(each.error is not None for each in self.layers)
        rows = [
            [each.name, each.kind, f"{each.weights:,}", f"{each.zeros / each.weights:.1%}"]
            + ["-" if each.error is None else f"{each.error:.1%}"] * fitted
            + (["{} to {}".format(*each.channels)] if each.channels else [])
            for each in self.layers
        ]
        gone = ["Removed", "Channels"] if self.pattern == CHANNELS else ["Zeros", *["Error"] * fitted]
        epochs = [(number, f"{loss:.4f}") for number, loss in enumerate(self.losses, 1)]
        tried = [
            (
                f"{each.sparsity:.1%}",
                f"{each.median_ms:.3f}",
                f"{each.agreement:.1%}",
                "-" if each.accuracy is None else f"{each.accuracy:.1%}",
                "chosen" if each.sparsity == self.sparsity else "yes" if each.within else "no",
            )
            for each in self.candidates
        ]
        return [
            Table("Tried", ["Zeros", "Median ms", "Agreement", "Accuracy", "Within the budget"], tried),
            Table("Layers", ["Layer", "Kind", "Weights", *gone], rows, folded=True),
            Table("Training", ["Part", "Loss"], epochs, folded=True),
            table_of(self.passes),
        ]
