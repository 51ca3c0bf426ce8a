"""A caller's options, checked, and what they mean for each product."""

from __future__ import annotations

from dataclasses import dataclass, replace

from onnx_ir import DataType

from workbench._errors import WorkbenchError, check_choice, check_count
from workbench.compress.quantize._weights import Grid
from workbench.graph._quantisation import check_sum, words_together

_TYPES = {"int8": (DataType.UINT8, DataType.INT8), "int4": (DataType.UINT4, DataType.INT4)}  # by whether it is signed
_GROUPS, _SMALLEST_GROUP = {"int8": 128, "int4": 32}, 16
_MANY_ROWS = 16  # in a sample. With fewer, reading the weight takes longer than multiplying it


@dataclass(frozen=True)
class Scheme:
    weights: str
    activations: str
    scales: str
    group_size: int
    dynamic: bool | None  # None leaves it to the samples
    head_activations: str  # of a language model's head
    if_compensated: Scheme | None = None  # a narrower one, for where the samples can steer the rounding
    trades_bits: bool = True  # whether int8 weights may lose most of a bit, to be faster without VNNI

    @classmethod
    def of(
        cls,
        weights: str,
        activations: str | None,
        scales: str | None,
        group_size: int | None,
        dynamic: bool | None,
        calibrated: bool,
    ) -> Scheme:
        check_choice("width of weights", weights, _TYPES)
        # Four bits leave no accuracy to spare. Nor does a head, unless the samples can smooth its loud channels.
        head = activations or ("int8" if weights == "int8" and calibrated else "float")
        activations = ("int8" if weights == "int8" else "float") if activations is None else activations
        check_choice("width of activations", activations, [*_TYPES, "float"])
        if scales is None:
            scales = "channel" if weights == "int8" and group_size is None else "group"
        check_choice("kind of scales", scales, ("tensor", "channel", "group"))
        if group_size is not None and scales != "group":
            raise WorkbenchError(f"group_size is for scales='group', not '{scales}'.")
        size = _GROUPS[weights] if group_size is None else check_count("group_size", group_size, 2**16)
        if size % _SMALLEST_GROUP:
            raise WorkbenchError(f"group_size must be a multiple of {_SMALLEST_GROUP}, not {size}.")
        if not isinstance(dynamic, bool | None):
            raise WorkbenchError(f"dynamic must be None, True or False, not {dynamic!r}.")
        if dynamic is False and not calibrated and activations != "float":
            raise WorkbenchError(
                "Static scales for the activations need calibration=. Give that, or leave dynamic out."
            )
        return cls(weights, activations, scales, size, dynamic if calibrated else True, head)

    def for_head(self) -> Scheme:
        """The layer that scores every token of a vocabulary can lose more than all the others together.

        Rounded to the nearest int4, it can treble the perplexity. In groups, and compensated, it adds a few percent.
        """
        own = replace(self, activations=self.head_activations)
        narrow = own if (self.weights, self.scales) == ("int4", "group") else None
        scales = self.scales if self.weights == "int8" else "channel"
        return replace(own, weights="int8", scales=scales, if_compensated=narrow)

    @property
    def has_activations(self) -> bool:
        return self.activations != "float"

    @property
    def is_static(self) -> bool:
        return self.has_activations and self.dynamic is False

    @property
    def why_no_windows(self) -> str | None:
        """Why convolutions that are not pointwise stay float, if they do."""
        if (self.weights, self.activations) != ("int8", "int8") or self.scales == "group":
            return "a window is quantised only with int8 weights and activations, and no groups"
        return "a window needs static scales, and so calibration=" if self.dynamic else None

    @property
    def opset(self) -> int:
        return 21 if "int4" in (self.weights, self.activations) or self.scales == "group" else 13

    def activation_type(self, signed: bool) -> DataType:
        return _TYPES[self.activations][signed]

    def grid(self, name: str, depth: int, rows: int = 1) -> Grid:
        """The kernels want equal groups, so a layer gets the largest size that divides its inputs, or else none."""
        sizes = (
            range(self.group_size, 0, -_SMALLEST_GROUP) if self.scales == "group" and self.group_size < depth else ()
        )
        group = next((n for n in sizes if depth % n == 0), None)
        in_pairs = self.weights == self.activations == "int8" and not group
        words = words_together(depth, is_window=False) if self.trades_bits and rows >= _MANY_ROWS else 1
        grid = Grid(_TYPES[self.weights][True], group, self.scales != "tensor", in_pairs * words)
        self.check_depth(name, grid.group or depth, grid.dtype)
        return grid

    def check_depth(self, name: str, depth: int, right: DataType) -> None:
        if self.has_activations:
            advice = "Use scales='group', or leave it out with layers="
            check_sum(name, depth, (self.activation_type(signed=False), True), (right, False), advice=advice)
