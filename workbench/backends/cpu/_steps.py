"""From nodes to steps, which have no layout yet. A layer takes the residual and the activation after it with it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.backends._backend import Plan
from workbench.backends._packing import Slot
from workbench.backends._partition import Part
from workbench.backends.cpu import _support
from workbench.backends.cpu._constants import Bounds
from workbench.backends.cpu._kernels.channelwise_last import AveragePoolLast, DepthwiseLast, MaxPoolLast
from workbench.backends.cpu._kernels.convolution import Convolution
from workbench.backends.cpu._kernels.copy import Copy
from workbench.backends.cpu._kernels.dense import DensePointwise
from workbench.backends.cpu._kernels.dense_last import DenseLast
from workbench.backends.cpu._kernels.depthwise import Depthwise
from workbench.backends.cpu._kernels.kernel import Kernel
from workbench.backends.cpu._kernels.resize_last import ResizeLast
from workbench.backends.cpu._kernels.simple import Elementwise, ElementwiseLast, GlobalAverage, GlobalAverageLast
from workbench.backends.cpu._kernels.sparse import SparsePointwise
from workbench.backends.cpu._kernels.sparse_window import Frame, SparseWindow
from workbench.backends.cpu._layout import Kind, Pixels, Plain, Planes
from workbench.backends.cpu._phases import framed_shape
from workbench.backends.cpu._support import CLAMP_OPS, POOL_OPS, VIEW_OPS, Shape, axes_of, layer_of, shape_of
from workbench.graph._dim_order import declared_order
from workbench.graph._layers import Layer
from workbench.graph._names import Names
from workbench.graph._nodes import is_op, name_of, only_reader, operand, required
from workbench.graph._permutations import Perm, perm_of, to_first, to_last
from workbench.graph._resize import Sampling

Family = tuple[type[Kernel], tuple[Any, ...]]  # a kernel, and its fields after those that all have


@dataclass(frozen=True)
class Tensor:
    """A buffer, seen with a shape."""

    buffer: str
    shape: Shape
    kind: Kind | None = None  # None while it is still to be chosen
    outside: bool = False  # the buffer is a caller's array


@dataclass(frozen=True)
class Step:
    name: str
    source: Tensor
    result: Tensor
    families: Sequence[Family] = field(default_factory=lambda: [(Copy, ())])
    residual: Tensor | None = None
    bounds: Bounds | None = None
    layer: Layer | None = None
    channel: int | None = None  # where its part of a Concat's result starts


def array_order(value: ir.Value) -> Perm | None:
    """In which the kernels take or give a part's input or output: channels-last if so declared, or else contiguous."""
    order = declared_order(value)
    return order if order == to_last(len(shape_of(value))) else None


class Steps:
    def __init__(self, part: Part, plan: Plan) -> None:
        self._part, self._plan, self._members = part, plan, set(part.nodes)
        self._tensors = {value: _outside(value) for value in part.inputs}
        self._outputs = {value: _outside(value) for value in part.outputs}
        self._names = Names(value for node in part.nodes for value in node.outputs if value.name)
        self.all: list[Step] = []

        chains: dict[ir.Node, list[ir.Node]] = {}
        fused: set[ir.Node] = set()
        for node in part.nodes:
            if node not in fused:
                chain = self._chain(node, fused)
                fused.update(chain)
                chains[chain[-1]] = chain
        for node in part.nodes:  # a chain runs where its last node stood, when its residual is ready
            if is_op(node, "Transpose", *VIEW_OPS):
                self._view(node)
            elif is_op(node, "Concat"):
                self._concat(node)
            elif node in chains:
                self._fuse(chains[node])
        for value, array in self._outputs.items():
            if self._tensors[value] != array:
                self.all.append(Step(name_of(value), self._tensors[value], array))

    def _chain(self, head: ir.Node, taken: set[ir.Node]) -> list[ir.Node]:
        chain = [head]
        if is_op(head, "Concat", "Transpose", *VIEW_OPS, *CLAMP_OPS):
            return chain
        for op_types in (CLAMP_OPS,) if is_op(head, "Add") else (("Add",), CLAMP_OPS):
            reader = only_reader(chain[-1].outputs[0])
            if reader in self._members and reader not in taken and is_op(reader, *op_types):
                chain.append(reader)
        return chain

    def _view(self, node: ir.Node) -> None:
        """No data moves if the source lies the right way. A channels-last N, C, H, W is a contiguous N, H, W, C."""
        source, result = self._tensors[required(node, 0)], node.outputs[0]
        if _support.keeps_channels(node):
            self._tensors[result] = replace(source, shape=shape_of(result))
            return
        before, after = _rearranged(node, source)
        if source.kind is not before:
            outside = after is Plain and self._outputs.get(result) == Tensor(
                name_of(result), shape_of(result), Plain, True
            )
            copied = Tensor(name_of(result), source.shape, before, outside)
            self.all.append(Step(name_of(node), source, copied))
            source = copied
        self._tensors[result] = replace(source, shape=shape_of(result), kind=after)

    def _concat(self, node: ir.Node) -> None:
        result, channel = self._new(node.outputs[0]), 0
        for source in (self._tensors[value] for value in _support.activations_of(node)):
            self.all.append(Step(name_of(node), source, result, channel=channel))
            channel += source.shape[1]

    def _fuse(self, chain: list[ir.Node]) -> None:
        head, source = chain[0], required(chain[0], 0)
        residual = bounds = None
        for node in chain:
            if is_op(node, "Add"):
                own = source if node is head else head.outputs[0]
                residual = self._tensors[required(node, 1 if node.inputs[0] is own else 0)]
            elif is_op(node, *CLAMP_OPS):
                bounds = _bounds(node)
        layer, result = layer_of(head), self._new(chain[-1].outputs[0])
        tensor = self._tensors[source]
        if layer and layer.name in self._plan and self._plan[layer.name].sparse:
            tensor, families = self._sparse(layer, tensor, result)
        else:
            families = _dense_families(layer) if layer else _families(head)
        self.all.append(Step(name_of(head), tensor, result, families, residual, bounds, layer))

    def _sparse(self, layer: Layer, source: Tensor, result: Tensor) -> tuple[Tensor, list[Family]]:
        """What its kernel reads, and the kernel."""
        axes, groups = axes_of(layer.node), layer.node.attributes.get_int("group", 1)
        block = math.gcd(self._plan[layer.name].block, layer.channels // groups)
        if not _support.is_matrix_product(layer):
            name = self._names.fresh(f"{result.buffer}, framed")
            frame = Tensor(name, framed_shape(source.shape, *axes), Planes)
            self.all.append(Step(f"{layer.name}, frame", source, frame, [(Frame, axes)]))
            source = frame
        pointwise = layer.kind in ("pointwise", "matmul") and math.prod(source.shape[2:]) == math.prod(result.shape[2:])
        return source, [(SparsePointwise, (block,)) if pointwise else (SparseWindow, (block, *axes, groups))]

    def _new(self, value: ir.Value) -> Tensor:
        self._tensors[value] = Tensor(name_of(value), shape_of(value))
        return self._tensors[value]


def _outside(value: ir.Value) -> Tensor:
    return Tensor(name_of(value), shape_of(value), Pixels if array_order(value) else Plain, outside=True)


def _rearranged(node: ir.Node, source: Tensor) -> tuple[Kind, Kind]:
    """The layouts in which its source and its result are the same bytes. With three axes both pairs will do."""
    if not is_op(node, "Transpose"):
        return Plain, Plain
    perm, rank = perm_of(node), len(source.shape)
    inward = perm == to_first(rank) and (source.kind is Plain or perm != to_last(rank))
    return (Plain, Pixels) if inward else (Pixels, Plain)


def _dense_families(layer: Layer) -> list[Family]:
    node = layer.node
    axes, groups = axes_of(node), node.attributes.get_int("group", 1)
    dense: Family = DenseLast, (*axes, groups)
    if is_op(node, "ConvTranspose"):
        return [dense]
    if _support.is_matrix_product(layer):
        return [(DensePointwise, ()), dense]
    window: Family = Convolution, (*axes, groups)
    if groups == layer.channels == shape_of(node.inputs[0])[1]:
        return [(Depthwise, axes), window, (DepthwiseLast, (*axes, 1))]
    return [window, dense]


def _families(node: ir.Node) -> list[Family]:
    if is_op(node, "Resize"):
        return [(ResizeLast, (Sampling.of(node),))]
    if not is_op(node, *POOL_OPS):
        return [(Elementwise, ()), (ElementwiseLast, ())]
    if _support.is_global_average(node):
        return [(GlobalAverage, ()), (GlobalAverageLast, ())]
    if is_op(node, "MaxPool"):
        return [(MaxPoolLast, (*axes_of(node), 1))]
    return [(AveragePoolLast, (*axes_of(node), 1, bool(node.attributes.get_int("count_include_pad", 0))))]


def _bounds(node: ir.Node) -> Bounds:
    if is_op(node, "Relu"):
        return Bounds((0.0, np.inf))
    largest = float(np.finfo(np.float32).max)  # Clip's default, where Relu lets infinity through
    low, high = (
        Slot.of(given) if (given := operand(node, index)) else node.attributes.get_float(name, default)
        for index, name, default in ((1, "min", -largest), (2, "max", largest))
    )
    return Bounds((low, high))
