"""What quantising did."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from workbench._display import Displayed, Table, counted, in_bytes


@dataclass(frozen=True)
class QuantizedLayer:
    """An error is the length of the difference from float32, relative to the length of that."""

    name: str
    kind: str  # "matmul", "pointwise" or "attention"
    scales: str  # of its weight
    activations: str  # "static", "dynamic" or "float", for each
    smoothed: bool
    weight_error: float | None
    error: float | None  # of its product on calibration samples, given the float32 network's inputs


@dataclass(frozen=True, repr=False)
class QuantizeReport(Displayed):
    weights: str
    activations: str
    samples: int
    layers: tuple[QuantizedLayer, ...]
    stayed_float: Mapping[str, str]  # why, by the name of each such product or convolution
    bytes_before: int
    bytes_after: int
    opset_before: int
    opset_after: int

    def _headline(self) -> str:
        return (
            f"{counted(len(self.layers), 'product')} with {self.weights} weights and {self.activations} activations"
            + f", from {counted(self.samples, 'sample')}" * bool(self.samples)
            + f"; {len(self.stayed_float)} stayed float; {in_bytes(self.bytes_before)} to {in_bytes(self.bytes_after)}"
            + f"; opset raised from {self.opset_before} to {self.opset_after}" * (self.opset_after != self.opset_before)
        )

    def _tables(self) -> list[Table]:
        rows = [
            [each.name, each.kind, each.scales, each.activations, "yes" if each.smoothed else "no"]
            + ["-" if error is None else f"{error:.2%}" for error in (each.weight_error, each.error)]
            for each in self.layers
        ]
        return [
            Table("Stayed float", ["Node", "Why"], list(self.stayed_float.items()), len(self.stayed_float) > 8),
            Table(
                "Layers",
                ["Layer", "Kind", "Scales", "Activations", "Smoothed", "Weight error", "Error"],
                rows,
                folded=True,
            ),
        ]
