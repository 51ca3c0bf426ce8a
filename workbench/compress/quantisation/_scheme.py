"""A caller's options, checked, and what they mean for each product."""

from __future__ import annotations

from dataclasses import dataclass

from onnx_ir import DataType

from workbench._errors import WorkbenchError, check_choice, check_count
from workbench.compress.quantisation._weights import Grid
from workbench.graph._quantisation import check_sum

_TYPES = {"int8": (DataType.UINT8, DataType.INT8), "int4": (DataType.UINT4, DataType.INT4)}  # by whether it is signed
_GROUP, _SMALLEST_GROUP = 128, 16


@dataclass(frozen=True)
class Scheme:
    weights: str
    activations: str
    scales: str
    group_size: int
    dynamic: bool | None  # None leaves it to the samples

    @classmethod
    def of(
        cls,
        weights: str,
        activations: str,
        scales: str | None,
        group_size: int | None,
        dynamic: bool | None,
        calibrated: bool,
    ) -> Scheme:
        check_choice("width of weights", weights, _TYPES)
        check_choice("width of activations", activations, [*_TYPES, "float"])
        scales = ("channel" if group_size is None else "group") if scales is None else scales
        check_choice("kind of scales", scales, ("tensor", "channel", "group"))
        if group_size is not None and scales != "group":
            raise WorkbenchError(f"group_size is for scales='group', not '{scales}'.")
        size = _GROUP if group_size is None else check_count("group_size", group_size, 2**16)
        if size % _SMALLEST_GROUP:
            raise WorkbenchError(f"group_size must be a multiple of {_SMALLEST_GROUP}, not {size}.")
        if not isinstance(dynamic, bool | None):
            raise WorkbenchError(f"dynamic must be None, True or False, not {dynamic!r}.")
        if dynamic is False and not calibrated and activations != "float":
            raise WorkbenchError(
                "Static scales for the activations need calibration=. Give that, or leave dynamic out."
            )
        return cls(weights, activations, scales, size, dynamic if calibrated else True)

    @property
    def has_activations(self) -> bool:
        return self.activations != "float"

    @property
    def opset(self) -> int:
        return 21 if "int4" in (self.weights, self.activations) or self.scales == "group" else 13

    def activation_type(self, signed: bool) -> DataType:
        return _TYPES[self.activations][signed]

    def grid(self, name: str, depth: int) -> Grid:
        """The kernels want equal groups, so a layer gets the largest size that divides its inputs, or else none."""
        sizes = (
            range(self.group_size, 0, -_SMALLEST_GROUP) if self.scales == "group" and self.group_size < depth else ()
        )
        grid = Grid(
            _TYPES[self.weights][True], next((n for n in sizes if depth % n == 0), None), self.scales != "tensor"
        )
        self.check_depth(name, grid.group or depth, grid.dtype)
        return grid

    def check_depth(self, name: str, depth: int, right: DataType) -> None:
        if self.has_activations:
            advice = "Use scales='group', or leave it out with layers="
            check_sum(name, depth, (self.activation_type(signed=False), True), (right, False), advice=advice)
