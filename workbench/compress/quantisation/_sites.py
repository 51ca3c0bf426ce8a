"""Which products are quantised, and why the others stay float."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from workbench._errors import WorkbenchError, check_choices
from workbench.graph._layers import LAYER_OPS, Layer, as_layer, may_be_layer, why_not_constant
from workbench.graph._nodes import constant, is_op, name_of, rank, required

KINDS = ("matmul", "pointwise", "attention")
_OTHER_PRODUCTS = ("Attention", "ConvTranspose", "DeformConv", "Einsum", "GRU", "LSTM", "RNN")


@dataclass(frozen=True, eq=False)
class Site:
    node: ir.Node
    layer: Layer | None  # None for a product of two activations

    @property
    def name(self) -> str:
        return name_of(self.node)

    @property
    def kind(self) -> str:
        return self.layer.kind if self.layer else "attention"

    @property
    def inner_axis(self) -> int:
        """Of its first operand."""
        return 1 if is_op(self.node, "Conv") else -1

    @property
    def shares_weight(self) -> bool:
        return sum(map(may_be_layer, required(self.node, 1).consumers())) > 1

    @property
    def bias(self) -> np.ndarray | None:
        """For each channel: the node's own, or that of an Add after it."""
        assert self.layer is not None
        adds = [reader for reader in self.node.outputs[0].consumers() if is_op(reader, "Add")]
        recipes = map(constant, [*self.node.inputs[2:], *(value for add in adds for value in add.inputs)])
        fits = (recipe for recipe in recipes if recipe and math.prod(recipe.shape) in (1, self.layer.channels))
        return next((np.resize(recipe.evaluate(), self.layer.channels) for recipe in fits), None)

    def shared_axes(self, position: int) -> list[int]:
        """Those along which an operand's dynamic scale holds: a row, a column, or a convolution's whole image."""
        if self.layer and is_op(self.node, "Conv"):
            return list(range(1, len(self.layer.weight.shape)))
        return [-1 - position]

    def rows(self, x: np.ndarray) -> np.ndarray:
        """Its first operand as a matrix, with the inner axis last."""
        return np.moveaxis(x, self.inner_axis, -1).reshape(-1, x.shape[self.inner_axis])


def find_sites(graph: ir.Graph, wanted: Iterable[str] | None, activations: bool) -> tuple[list[Site], dict[str, str]]:
    products = [node for node in graph.all_nodes() if is_op(node, *LAYER_OPS, *_OTHER_PRODUCTS)]
    known = dict.fromkeys(["all", *KINDS, *map(name_of, products)])
    names = set(check_choices("layer", "all" if wanted is None else wanted, known))
    sites, floats = [], {}
    for node in products:
        site = Site(node, as_layer(node))
        reason = _obstacle(site, activations) if node.graph is graph else "it is in a subgraph"
        if reason or names.isdisjoint(("all", site.kind, site.name)):
            floats[site.name] = reason or "it is not among the layers that were asked for"
        else:
            sites.append(site)
    if not sites:
        why = [f"At '{name}', {reason}." for name, reason in floats.items()] or ["The model has no matrix product."]
        raise WorkbenchError(f"Nothing to quantise. {why[-1]}")
    return sites, floats


def _obstacle(site: Site, activations: bool) -> str | None:
    if is_op(node := site.node, *_OTHER_PRODUCTS):
        return f"there is no integer form of {node.op_type} here"
    a, b = required(node, 0), required(node, 1)
    if any(map(_is_dequantised, (a, b))):
        return "it is quantised already"
    if ir.DataType.FLOAT not in (a.dtype, b.dtype):
        return "it is not float32" if a.dtype or b.dtype else "its type cannot be inferred"
    if site.kind in ("convolution", "depthwise"):
        return "only pointwise convolutions are quantised"
    if node.attributes.get_int("transA", 0):
        return "its first operand is transposed"
    if constant(a):
        return "its first operand is a constant"
    if site.layer:
        return None
    if constant(b):
        return "its weight is not one matrix"
    if b.is_initializer():
        return why_not_constant(node, 1)
    if not is_op(node, "MatMul"):
        return "it has no constant weight, and is no MatMul"
    if 1 in (rank(a), rank(b)):
        return "it multiplies a vector"
    return None if activations else "it has no weight, and activations stay float"


def _is_dequantised(value: ir.Value) -> bool:
    while (node := value.producer()) and is_op(node, "Reshape", "Transpose"):
        value = required(node, 0)
    return is_op(node, "DequantizeLinear")
