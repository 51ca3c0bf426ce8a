"""What quantising did."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from workbench._display import Displayed, Table, counted, in_bytes
from workbench.compress._moved import in_words
from workbench.compress._samples import samples_used
from workbench.passes._report import PassSummary, table_of


@dataclass(frozen=True)
class QuantizedLayer:
    """An error is the length of the difference from floats, relative to the length of that."""

    name: str
    kind: str  # "matmul", "pointwise" or "attention"
    weights: str  # "int8" or "int4"
    scales: str
    activations: str  # "static", "dynamic" or "float", for each
    smoothed: bool
    weight_error: float | None
    error: float | None  # of its product on the hardest calibration sample, given the float32 network's inputs


@dataclass(frozen=True)
class Raw:
    """A value that has kept its name, and is not yet what it was: the quantiser after it is to finish the job."""

    factors: np.ndarray | None  # that its channels have on
    ceiling: float | None  # of the Relu or the Clip that saturating stands for

    def finished(self, x: np.ndarray) -> np.ndarray:
        x = x if self.factors is None else x / self.factors.reshape(-1, *[1] * (x.ndim - 2))
        return np.clip(x, 0, self.ceiling) if self.ceiling else x


@dataclass(frozen=True, repr=False)
class QuantizeReport(Displayed):
    weights: str
    activations: str
    drift: float | None  # of the outputs from the float model's, at worst
    drift_note: str
    samples: int
    offered: int  # that the samples were chosen from
    layers: tuple[QuantizedLayer, ...]
    stayed_float: Mapping[str, str]  # why, by the name of each such product or convolution
    passes: tuple[PassSummary, ...]  # those that ran first
    bytes_before: int
    bytes_after: int
    opset_before: int
    opset_after: int
    _raw: Mapping[str, Raw] = field(default_factory=dict, compare=False)  # by name

    def _headline(self) -> str:
        return (
            f"{in_words(self.drift, self.drift_note)} "
            f"{counted(len(self.layers), 'product')} with {self.weights} weights and {self.activations} activations"
            + f", from {samples_used(self.samples, self.offered)}" * bool(self.samples)
            + f"; {len(self.stayed_float)} stayed float; {in_bytes(self.bytes_before)} to {in_bytes(self.bytes_after)}"
            + f"; opset raised from {self.opset_before} to {self.opset_after}" * (self.opset_after != self.opset_before)
        )

    def _tables(self) -> list[Table]:
        rows = [
            [each.name, each.kind, each.weights, each.scales, each.activations, "yes" if each.smoothed else "no"]
            + ["-" if error is None else f"{error:.2%}" for error in (each.weight_error, each.error)]
            for each in self.layers
        ]
        return [
            Table("Stayed float", ["Node", "Why"], list(self.stayed_float.items()), len(self.stayed_float) > 8),
            Table(
                "Layers",
                ["Layer", "Kind", "Weights", "Scales", "Activations", "Smoothed", "Weight error", "Error"],
                rows,
                folded=True,
            ),
            table_of(self.passes),
        ]
