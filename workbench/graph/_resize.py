"""What a Resize does to each axis."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from workbench.graph._nodes import argument, dims_of

# From an output's index to a position among the inputs, given the numbers of inputs and outputs.
_POSITIONS: dict[str, Callable[[np.ndarray, int, int], np.ndarray]] = {
    "asymmetric": lambda i, inputs, outputs: i * inputs / outputs,
    "align_corners": lambda i, inputs, outputs: i * (inputs - 1) / max(outputs - 1, 1),
    **dict.fromkeys(
        ("half_pixel", "pytorch_half_pixel"), lambda i, inputs, outputs: (i + 0.5) * inputs / outputs - 0.5
    ),
}
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
}


@dataclass(frozen=True)
class Sampling:
    positions: str
    rounding: str | None  # None for linear interpolation

    @classmethod
    def of(cls, node: ir.Node) -> Sampling | None:
        text = node.attributes.get_string
        mode, positions = text("mode", "nearest"), text("coordinate_transformation_mode", "half_pixel")
        rounding = text("nearest_mode", "round_prefer_floor")
        if mode not in ("nearest", "linear") or positions not in _POSITIONS or rounding not in _ROUNDINGS:
            return None
        if len(node.inputs) < 3 or node.attributes.get_int("antialias"):  # the first Resize had other rules
            return None
        return cls(positions, rounding if mode == "nearest" else None)

    @property
    def taps(self) -> int:
        return 1 if self.rounding else 2

    def outputs(self, inputs: int, scale: float | None) -> int:
        """0 where runtimes differ: in how they round positions, or in whether those follow the scale or the size."""
        if not scale or scale < 0 or not math.isfinite(scale):
            return 0
        if scale % 1 == 0:
            return inputs * int(scale)
        size = int(inputs * scale + 1e-9)
        return size if size > 1 and not self.rounding and math.isclose(size, inputs * scale, rel_tol=2e-7) else 0

    def sources(self, inputs: int, outputs: int) -> tuple[np.ndarray, np.ndarray]:
        """For each output and tap, the input that it reads, and with what weight."""
        at = _POSITIONS[self.positions](np.arange(outputs), inputs, outputs).clip(0, inputs - 1)[:, None]
        if self.rounding:
            return _ROUNDINGS[self.rounding](at).astype(int), np.ones_like(at, np.float32)
        low = at.astype(int)
        return np.hstack([low, np.minimum(low + 1, inputs - 1)]), np.hstack([1 - at % 1, at % 1]).astype(np.float32)


def scales_of(node: ir.Node) -> list[float | None] | None:
    """For each axis, the result's size over the input's, where that is known. None if nothing is."""
    if (dims := dims_of(node.inputs[0])) is None:
        return None
    axes, nothing = node.attributes.get_ints("axes") or range(len(dims)), np.empty(0)
    # Upsample and the first Resize have no region of interest before their scales.
    scales = argument(node, "scales", 2 if len(node.inputs) > 2 else 1, nothing)
    given = scales if scales is None or scales.size else argument(node, "sizes", 3, nothing)
    if given is None or given.shape != (len(axes),) or not all(-len(dims) <= axis < len(dims) for axis in axes):
        return None
    stretches = node.attributes.get_string("keep_aspect_ratio_policy", "stretch") == "stretch"
    result: list[float | None] = [1.0] * len(dims)
    for axis, number in zip(axes, given.tolist(), strict=True):
        size = dims[axis]
        result[axis] = number if given is scales else number / size if size and stretches else None
    return result


def resized_axes(node: ir.Node) -> list[int] | None:
    """Those that it may change."""
    scales = scales_of(node)
    return None if scales is None else [axis for axis, scale in enumerate(scales) if scale != 1]
