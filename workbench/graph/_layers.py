"""Layers: the convolutions and matrix products whose weight is a constant."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from workbench.constants._recipe import Recipe
from workbench.graph._nodes import constant, is_op, name_of, operand, required
from workbench.graph._portable import is_form_of

LAYER_OPS = ("Conv", "Gemm", "MatMul")
_ZEROS = "onnx-workbench.zeros"  # a key of a node's metadata
_BLOCK = "onnx-workbench.block"  # another
BLOCKS = (1, 2, 4)  # how many output channels may share their zeros
WORD = 4  # bytes that one lane multiplies at once
Kind = Literal["pointwise", "depthwise", "convolution", "matmul"]


@dataclass(frozen=True)
class Layer:
    node: ir.Node
    weight: Recipe

    @property
    def name(self) -> str:
        return name_of(self.node)

    @property
    def is_quantised(self) -> bool:
        """Then its weight is the integers behind a DequantizeLinear."""
        return not self.weight.dtype.is_floating_point()

    @property
    def value(self) -> ir.Value:
        """That holds its weight."""
        operand = required(self.node, 1)
        return required(producer, 0) if self.is_quantised and (producer := operand.producer()) else operand

    @property
    def kind(self) -> Kind:
        if not is_form_of(self.node, "Conv"):
            return "matmul"
        group = self.node.attributes.get_int("group", 1)
        if group > 1 and self.weight.shape[1] == 1:
            return "depthwise"
        return "pointwise" if group == 1 and math.prod(self.weight.shape[2:]) == 1 else "convolution"

    @property
    def output_axis(self) -> int:
        """The axis of the weight that runs over output channels."""
        transposed = self.node.attributes.get_int("transB", 0) or "permB" in self.node.attributes
        return 0 if is_form_of(self.node, "Conv") or transposed else 1

    @property
    def channels(self) -> int:
        return self.weight.shape[self.output_axis]

    @property
    def inputs(self) -> int:
        """Channels that each output reads."""
        return self.weight.shape[1 - self.output_axis]

    def share_of_zeros(self, weight: np.ndarray) -> float:
        """That a kernel can skip. Bytes are skipped only four neighbouring inputs at a time."""
        if not self.is_quantised:
            return int(np.count_nonzero(weight == 0)) / weight.size
        rows = weight.swapaxes(0, self.output_axis)[:, : self.inputs - self.inputs % WORD]
        words = np.ascontiguousarray(np.moveaxis(rows, 1, -1)).view(np.int32)
        return WORD * (words.size - int(np.count_nonzero(words))) / weight.size

    @property
    def recorded_zeros(self) -> float | None:
        """The share of zeros that pruning left, which lets a compiler plan without reading the weight."""
        try:
            share = float(self.node.metadata_props[_ZEROS])
        except (KeyError, ValueError):
            return None
        return share if 0 <= share <= 1 else None

    @property
    def recorded_block(self) -> int:
        return {str(block): block for block in BLOCKS}.get(self.node.metadata_props.get(_BLOCK, ""), 1)

    def record_zeros(self, share: float, block: int = 1) -> None:
        self.node.metadata_props[_ZEROS] = repr(share)
        self.node.metadata_props.pop(_BLOCK, None)
        if block > 1:
            self.node.metadata_props[_BLOCK] = str(block)

    def matrix(self) -> np.ndarray:
        """The weight with a row for each output channel."""
        return as_matrix(self.weight.evaluate(), self.output_axis)


def as_matrix(weight: np.ndarray, output_axis: int) -> np.ndarray:
    return weight.swapaxes(0, output_axis).reshape(weight.shape[output_axis], -1)


def may_be_layer(node: ir.Node) -> bool:
    """Our variants of an operator keep its weight as it was."""
    return is_form_of(node, *LAYER_OPS)


def as_layer(node: ir.Node | None) -> Layer | None:
    if node is None or not may_be_layer(node) or (weight := constant(operand(node, 1))) is None:
        return None
    return _fitting(node, weight) if weight.dtype.is_floating_point() else None


def as_quantised_layer(node: ir.Node) -> Layer | None:
    """One whose weight is int8."""
    source = required(node, 1).producer() if may_be_layer(node) else None
    weight = constant(source.inputs[0]) if source and is_op(source, "DequantizeLinear") else None
    return _fitting(node, weight) if weight and weight.dtype == ir.DataType.INT8 else None


def _fitting(node: ir.Node, weight: Recipe) -> Layer | None:
    fits = len(weight.shape) >= 3 if is_form_of(node, "Conv") else len(weight.shape) == 2
    return Layer(node, weight) if fits and all(weight.shape) else None


def layers_of(model: ir.Model) -> list[Layer]:
    return [layer for node in model.graph.all_nodes() if (layer := as_layer(node))]


def why_not_constant(node: ir.Node, index: int) -> str:
    value = required(node, index)
    if value.is_initializer():
        return f"'{value.name}' is also a graph input, so a caller may override it"
    return f"'{value.name}' is not a constant"
