"""From nodes to kernels. A layer takes the residual and the activation after it into its epilogue."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from workbench._errors import WorkbenchError
from workbench.backends._backend import Plan
from workbench.backends._packing import Slot
from workbench.backends._partition import Part
from workbench.backends.cpu._constants import Bounds, Weights
from workbench.backends.cpu._kernels.convolution import Convolution
from workbench.backends.cpu._kernels.dense import DensePointwise
from workbench.backends.cpu._kernels.depthwise import Depthwise
from workbench.backends.cpu._kernels.kernel import Kernel, Weighted
from workbench.backends.cpu._kernels.simple import Copy, Elementwise, GlobalAverage
from workbench.backends.cpu._kernels.sparse import SparsePointwise
from workbench.backends.cpu._layout import MOST_BYTES, Planes
from workbench.backends.cpu._support import CLAMP_OPS, POOL_OPS, VIEW_OPS, axes_of, is_matrix_product, shape_of
from workbench.backends.cpu._target import Target
from workbench.graph._layers import Layer, as_layer
from workbench.graph._nodes import is_op, name_of, only_reader, operand, required

_GROUP_BYTES = 2**22  # a batch runs in groups of images whose largest activation is at most this size


@dataclass(frozen=True)
class Operation:
    """A kernel, and the values that it works on."""

    name: str
    kernel: Kernel
    source: str
    result: str
    residual: str | None = None
    weights: Weights | None = None
    bounds: Bounds | None = None


def group_size(part: Part) -> int | None:
    """How many images go through all the layers together. None if the values do not share one batch."""
    shapes = [shape_of(value) for value in (*part.inputs, *(node.outputs[0] for node in part.nodes))]
    if len({shape[0] for shape in shapes}) > 1:
        return None
    batch, largest = shapes[0][0], max(4 * int(np.prod(shape[1:])) for shape in shapes)
    groups = -(-batch // max(1, _GROUP_BYTES // largest))
    return -(-batch // groups)


class Lowering:
    def __init__(self, part: Part, plan: Plan, target: Target, threads: int) -> None:
        self._part, self._plan, self._target, self._threads = part, plan, target, threads
        self._members = set(part.nodes)
        self._stored_as: dict[ir.Value, str] = {}  # a view shares the buffer of the value that it looks at
        self.images = group_size(part)

    def operations(self) -> list[Operation]:
        chains: dict[ir.Node, list[ir.Node]] = {}
        fused: set[ir.Node] = set()
        for node in self._part.nodes:
            if node not in fused:
                chain = self._chain(node, fused)
                fused.update(chain)
                chains[chain[-1]] = chain

        operations = [self._copy(value, inward=True) for value in self._part.inputs]
        for node in self._part.nodes:  # a chain runs where its last node stood, when its residual is ready
            if is_op(node, *VIEW_OPS):
                self._stored_as[node.outputs[0]] = self._buffer(required(node, 0))
            elif node in chains:
                operations.append(self._fuse(chains[node]))
        return operations + [self._copy(value, inward=False) for value in self._part.outputs]

    def _chain(self, head: ir.Node, taken: set[ir.Node]) -> list[ir.Node]:
        chain = [head]
        if is_op(head, *VIEW_OPS, *CLAMP_OPS):
            return chain
        for op_types in (CLAMP_OPS,) if is_op(head, "Add") else (("Add",), CLAMP_OPS):
            reader = only_reader(chain[-1].outputs[0])
            if reader in self._members and reader not in taken and is_op(reader, *op_types):
                chain.append(reader)
        return chain

    def _fuse(self, chain: list[ir.Node]) -> Operation:
        head, source, result = chain[0], required(chain[0], 0), chain[-1].outputs[0]
        residual = bounds = None
        for node in chain:
            if is_op(node, "Add"):
                own = source if node is head else head.outputs[0]
                residual = self._buffer(required(node, 1 if node.inputs[0] is own else 0))
            elif is_op(node, *CLAMP_OPS):
                bounds = _bounds(node)

        common = (self._target, self._threads, self._planes(source), self._planes(result), bool(residual), bool(bounds))
        kernel: Kernel
        if layer := as_layer(head):
            bias = Slot.of(given) if (given := operand(head, 2)) else None
            kernel = weighted = self._kernel_for(layer, common)
            zeros = self._plan[layer.name].zeros if isinstance(kernel, SparsePointwise) else None
            weights = Weights(weighted, Slot.of(required(head, 1)), layer.output_axis, bias, zeros)
        else:
            kernel, weights = (GlobalAverage if is_op(head, *POOL_OPS) else Elementwise)(*common), None
        return Operation(name_of(head), kernel, self._buffer(source), name_of(result), residual, weights, bounds)

    def _kernel_for(self, layer: Layer, common: tuple[Target, int, Planes, Planes, bool, bool]) -> Weighted:
        if is_matrix_product(layer):
            return (SparsePointwise if self._plan[layer.name].sparse else DensePointwise)(*common)
        axes, groups = axes_of(layer), layer.node.attributes.get_int("group", 1)
        depthwise = Depthwise(*common, *axes)
        suits = groups == layer.channels == depthwise.source.channels and depthwise.fits
        return depthwise if suits else Convolution(*common, *axes, groups)

    def _copy(self, value: ir.Value, inward: bool) -> Operation:
        planes, name = self._planes(value), name_of(value)
        kernel = Copy(self._target, self._threads, planes, planes, False, False, inward)
        return Operation(name, kernel, self._buffer(value), name)

    def _planes(self, value: ir.Value) -> Planes:
        planes = Planes.of(shape_of(value), self.images)
        if planes.nbytes > MOST_BYTES:  # only where the batch cannot be cut into groups
            raise WorkbenchError(f"'{value.name}' would take more than 4 GiB. Compile for a smaller batch.")
        return planes

    def _buffer(self, value: ir.Value) -> str:
        return self._stored_as.get(value, name_of(value))


def _bounds(node: ir.Node) -> Bounds:
    if is_op(node, "Relu"):
        return Bounds((0.0, np.inf))
    largest = float(np.finfo(np.float32).max)  # Clip's default, where Relu lets infinity through
    low, high = (
        Slot.of(given) if (given := operand(node, index)) else node.attributes.get_float(name, default)
        for index, name, default in ((1, "min", -largest), (2, "max", largest))
    )
    return Bounds((low, high))
