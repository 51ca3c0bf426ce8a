"""Which products are quantised, and why the others stay float."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from workbench._errors import WorkbenchError, check_choices
from workbench.compress.quantize._scheme import Scheme
from workbench.compress.quantize._ties import heads
from workbench.graph._language import past_inputs
from workbench.graph._layers import LAYER_OPS, Layer, as_layer, may_be_layer, why_not_constant
from workbench.graph._nodes import constant, is_op, name_of, operand, rank, required
from workbench.graph._quantisation import why_no_integers
from workbench.passes._editor import Editor

KINDS = ("matmul", "pointwise", "depthwise", "convolution", "attention")
WINDOWED = ("depthwise", "convolution")
_PRODUCTS = (*LAYER_OPS, "ConvTranspose")
_OTHER_PRODUCTS = ("Attention", "DeformConv", "Einsum", "GRU", "LSTM", "RNN")
_FUSED_PRODUCT = re.compile("Attention|Conv|Gemm|MatMul")  # in the name of another domain's operator
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)


@dataclass(frozen=True, eq=False)
class Site:
    node: ir.Node
    layer: Layer | None  # None for a product of two activations
    scheme: Scheme

    @property
    def name(self) -> str:
        return name_of(self.node)

    @property
    def kind(self) -> str:
        if is_op(self.node, "ConvTranspose"):
            return "convolution"
        return self.layer.kind if self.layer else "attention"

    @property
    def inner_axis(self) -> int:
        """Of its first operand."""
        return 1 if is_op(self.node, "Conv") else -1

    @property
    def shares_weight(self) -> bool:
        return sum(map(may_be_layer, required(self.node, 1).consumers())) > 1

    @property
    def weight_key(self) -> tuple[ir.Value, int, Scheme]:
        """The same for layers that can share one rounded weight."""
        assert self.layer is not None
        return required(self.node, 1), self.layer.output_axis, self.scheme

    @property
    def largest_bias(self) -> np.ndarray:
        """For each channel: the node's own, and those of Adds after it."""
        assert self.layer is not None
        adds = [reader for reader in self.node.outputs[0].consumers() if is_op(reader, "Add")]
        recipes = map(constant, [*self.node.inputs[2:], *(value for add in adds for value in add.inputs)])
        fits = (recipe for recipe in recipes if recipe and math.prod(recipe.shape) in (1, self.layer.channels))
        return sum((np.abs(recipe.evaluate()).ravel() for recipe in fits), np.zeros(self.layer.channels))

    def shared_axes(self, position: int) -> list[int]:
        """Those along which an operand's dynamic scale holds: a row, a column or a pixel. Where a convolution moves
        its pixels, it is the whole image."""
        if self.layer and is_op(self.node, "Conv"):
            own = self.node.attributes
            moves = any(step != 1 for step in own.get_ints("strides", ())) or any(own.get_ints("pads", ()))
            return list(range(1, len(self.layer.weight.shape))) if moves else [1]
        return [-1 - position]

    def rows(self, x: np.ndarray) -> np.ndarray:
        """Its first operand as a matrix, with the inner axis last."""
        return np.moveaxis(x, self.inner_axis, -1).reshape(-1, x.shape[self.inner_axis])


def find_sites(graph: ir.Graph, wanted: Iterable[str] | None, scheme: Scheme) -> tuple[list[Site], dict[str, str]]:
    products = [node for node in graph.all_nodes() if _is_product(node)]
    known = dict.fromkeys(["all", *KINDS, *map(name_of, products)])
    names = set(check_choices("layer", "all" if wanted is None else wanted, known))
    sites, floats, last = [], {}, [head.node for head in heads(graph)]
    scheme = replace(scheme, trades_bits=not last)  # a language model has none to spare, and mostly runs on one row
    spares_attention = wanted is None and bool(past_inputs(graph))
    for node in products:
        site = Site(node, _layer(node), scheme.for_head() if node in last and wanted is None else scheme)
        reason = _obstacle(site)
        if not reason and node.graph is not graph and (site.scheme.is_static or site.kind in WINDOWED):
            reason = "it is in a subgraph, where no sample is seen, and "
            reason += "dynamic=False" if site.scheme.is_static else "its window needs a static scale"
        if not reason and spares_attention and site.kind == "attention":
            reason = "the model has a cache, all of which would be rounded again for each token"
        if reason or names.isdisjoint(("all", site.kind, site.name)):
            floats[site.name] = reason or "it is not among the layers that were asked for"
        else:
            sites.append(site)
    if not sites:
        raise nothing_to_quantise(floats)
    return sites, floats


def nothing_to_quantise(floats: Mapping[str, str]) -> WorkbenchError:
    why = [f"At '{name}', {reason}." for name, reason in floats.items()] or ["The model has no matrix product."]
    return WorkbenchError(f"Nothing to quantise. {why[-1]}")


def in_float32(sites: Iterable[Site], editor: Editor) -> Iterator[Site]:
    """Puts Casts round the products of other types. Scales and sums would not fit in float16."""
    converted: dict[tuple[ir.Value, object], ir.Value] = {}
    for site in sites:
        node, dtype = site.node, _type_of(site.node)
        if dtype and dtype != ir.DataType.FLOAT:
            for position, value in [(at, value) for at, value in enumerate(node.inputs) if value]:
                name, recipe = f"{value.name}.float32", constant(value)
                if (key := (value, None if recipe else node.graph)) not in converted:
                    converted[key] = (
                        editor.add_constant(value, name, recipe.cast(ir.DataType.FLOAT))
                        if recipe
                        else editor.add_node(node, name, "Cast", [value], {"to": int(ir.DataType.FLOAT)})
                    )
                    converted[key].type, converted[key].shape = ir.TensorType(ir.DataType.FLOAT), value.shape
                editor.set_input(node, position, converted[key])
            editor.add_after(node.outputs[0], "float32", "Cast", {"to": int(dtype)})
            node.outputs[0].type = ir.TensorType(ir.DataType.FLOAT)
        yield replace(site, layer=_layer(node))


def _layer(node: ir.Node) -> Layer | None:
    weight = constant(node.inputs[1]) if is_op(node, "ConvTranspose") else None
    return Layer(node, weight) if weight and len(weight.shape) > 2 and all(weight.shape) else as_layer(node)


def _window_obstacle(node: ir.Node) -> str | None:
    if not has_constant_bias(node):
        return why_not_constant(node, 2)
    return why_no_integers(node)


def has_constant_bias(node: ir.Node) -> bool:
    return operand(node, 2) is None or constant(operand(node, 2)) is not None


def _is_product(node: ir.Node) -> bool:
    return bool(_FUSED_PRODUCT.search(node.op_type)) if node.domain else is_op(node, *_PRODUCTS, *_OTHER_PRODUCTS)


def _type_of(node: ir.Node) -> ir.DataType | None:
    return required(node, 0).dtype or required(node, 1).dtype


def _obstacle(site: Site) -> str | None:
    if not is_op(node := site.node, *_PRODUCTS):
        return f"there is no integer form of {node.op_type} here"
    a, b = required(node, 0), required(node, 1)
    if any(map(_is_dequantised, (a, b))):
        return "it is quantised already"
    if (dtype := _type_of(node)) not in _FLOATS:
        return "it multiplies integers" if dtype else "its type cannot be inferred"
    if site.layer and site.kind in WINDOWED and (reason := site.scheme.why_no_windows or _window_obstacle(node)):
        return reason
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
    return None if site.scheme.has_activations else "it has no weight, and activations stay float"


def _is_dequantised(value: ir.Value) -> bool:
    while (node := value.producer()) and is_op(node, "Reshape", "Transpose"):
        value = required(node, 0)
    return is_op(node, "DequantizeLinear")
