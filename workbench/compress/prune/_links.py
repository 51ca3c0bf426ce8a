"""Which channels can be taken out of a graph, and what has to go with each.

A layer gives each of its output channels a number. The numbers follow the values along one axis, and those that meet,
as in a residual Add or in one head of an attention, become one *unit*. Whatever is not understood pins them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from workbench.graph._layers import Layer, as_layer
from workbench.graph._nodes import (
    BROADCASTING_OPS,
    UNARY_OPS,
    argument,
    attributes,
    constant,
    is_op,
    name_of,
    operand,
    reads,
    required,
)
from workbench.graph._permutations import perm_of

Shapes = Mapping[str, tuple[int, ...]]  # of the values that are no constants, on one sample
_PINNED = 0  # the number of whatever has to stay


class Carried(NamedTuple):
    axis: int
    numbers: np.ndarray


class Cut(NamedTuple):
    """A place in a node that has to change when some of these channels go."""

    node: str
    what: Literal["constant", "size", "group"]  # slices of an operand; an entry of one that counts them; the attribute
    position: int  # of the operand
    axis: int  # or the entry
    numbers: np.ndarray


@dataclass(frozen=True, eq=False)
class Group:
    """Units that the same layers write and read, so any of them may go in place of another."""

    units: np.ndarray
    writers: tuple[str, ...]
    readers: Mapping[str, np.ndarray]  # for each layer, its input channels as [unit, channel]
    nodes: frozenset[str]  # all that have less to do without them
    channels: int  # that each unit stands for


class Links:
    """It knows nodes by their names, so it serves for any copy of the model."""

    def __init__(self, model: ir.Model, shapes: Shapes) -> None:
        self._shapes, self._opset = shapes, model.opset_imports.get("", 0)
        self._carried: dict[ir.Value | None, Carried] = {}
        self._count, self._joined, self._cuts = 1, list[np.ndarray](), list[Cut]()
        self._written, self._read = dict[str, np.ndarray](), dict[str, np.ndarray]()
        for node in model.graph:
            rule = _RULES.get(node.op_type) if node.domain == "" else None
            if as_layer(node) or any(value in self._carried for value in reads(node)):
                known = all(self._has_shape(value) for value in (*node.inputs, node.outputs[0]) if value and value.name)
                if not (rule and known and rule(self, node)):
                    self._pin(*reads(node))
        self._pin(*model.graph.outputs)
        units = self._units()
        self.cuts = [cut._replace(numbers=units[cut.numbers]) for cut in self._cuts]
        self.groups = self._groups(model.graph, units)

    def _units(self) -> np.ndarray:
        """For each number, that of its unit."""
        from scipy.sparse import coo_array, csgraph

        a, b = np.concatenate([np.zeros((2, 1), int), *self._joined], axis=1)
        return csgraph.connected_components(coo_array((np.ones(len(a)), (a, b)), (self._count,) * 2), False)[1]

    def _groups(self, graph: ir.Graph, units: np.ndarray) -> list[Group]:
        places: dict[int, list[int]] = {}
        for index, cut in enumerate(self.cuts):
            for unit in cut.numbers[cut.numbers != _PINNED].tolist():
                places.setdefault(unit, []).append(index)
        alike: dict[tuple[int, ...], list[int]] = {}
        for unit, own in places.items():
            alike.setdefault(tuple(own), []).append(unit)

        def having(unit: int, numbers: Mapping[str, np.ndarray]) -> list[str]:
            return [name for name, own in numbers.items() if unit in units[own]]

        groups = []
        for own in (own for own in alike.values() if len(own) > 1):
            read = {name: units[self._read[name]] for name in having(own[0], self._read)}
            readers = {name: np.stack([np.flatnonzero(x == unit) for unit in own]) for name, x in read.items()}
            values = {value for value, carried in self._carried.items() if own[0] in units[carried.numbers]}
            nodes = frozenset(name_of(node) for node in graph if not values.isdisjoint([*node.inputs, *node.outputs]))
            writers = having(own[0], self._written)
            sizes = [np.sum(units[self._written[name]] == own[0]) for name in writers]
            if readers:
                channels = min(*sizes, *(each.shape[1] for each in readers.values()))
                groups.append(Group(np.array(own), tuple(writers), readers, nodes, int(channels)))
        return groups

    def _has_shape(self, value: ir.Value) -> bool:
        return name_of(value) in self._shapes or constant(value) is not None

    def _shape(self, value: ir.Value) -> tuple[int, ...]:
        return recipe.shape if (recipe := constant(value)) else self._shapes[name_of(value)]

    def _join(self, a: np.ndarray, b: np.ndarray | int) -> None:
        self._joined.append(np.stack(np.broadcast_arrays(a, b)).reshape(2, -1))

    def _pin(self, *values: ir.Value | None) -> None:
        for carried in filter(None, map(self._carried.get, values)):
            self._join(carried.numbers, _PINNED)

    def _pass(self, node: ir.Node, axis: int, numbers: np.ndarray) -> bool:
        self._carried |= dict.fromkeys(node.outputs, Carried(axis, numbers))
        return True

    def _cut(self, node: ir.Node, position: int, axis: int, numbers: np.ndarray) -> None:
        """Of an operand that is absent, or the same for all channels, there is nothing to cut."""
        if (value := operand(node, position)) is None or -axis > len(shape := self._shape(value)) or shape[axis] == 1:
            return
        if constant(value):
            self._cuts.append(Cut(name_of(node), "constant", position, axis, numbers))
        elif (carried := self._carried.get(value)) and carried.axis == axis % len(shape):
            self._join(carried.numbers, numbers)
        else:
            self._join(numbers, _PINNED)

    def _first(self, node: ir.Node) -> Carried | None:
        """What the first operand carries, for an operator whose others only say what to do."""
        self._pin(*node.inputs[1:])
        return self._carried.get(node.inputs[0])

    def _axes(self, node: ir.Node, axes: Iterable[int]) -> list[int]:
        return [int(axis) % len(self._shape(required(node, 0))) for axis in axes]

    # Each rule says whether it understood the node.

    def _product(self, node: ir.Node) -> bool:
        if (layer := as_layer(node)) is None:
            return is_op(node, "MatMul") and self._elementwise(node, inner=2)
        source = self._first(node)
        if layer.kind == "depthwise" and source and source.axis == 1:
            self._cuts.append(Cut(layer.name, "group", 0, 0, source.numbers))
            return self._write(layer, source.numbers.repeat(layer.channels // len(source.numbers)))
        if attributes(node).get("group", 1) != 1 or attributes(node).get("transA"):
            return False
        if source and source.axis == (1 if is_op(node, "Conv") else len(self._shape(required(node, 0))) - 1):
            self._cut(node, 1, 1 - layer.output_axis, source.numbers)
            self._read[layer.name] = source.numbers
        else:
            self._pin(node.inputs[0])
        self._written[layer.name] = np.arange(self._count, self._count + layer.channels)
        self._count += layer.channels
        return self._write(layer, self._written[layer.name])

    def _write(self, layer: Layer, numbers: np.ndarray) -> bool:
        self._cut(layer.node, 1, layer.output_axis, numbers)
        self._cut(layer.node, 2, -1, numbers)
        last = len(self._shape(layer.node.outputs[0])) - 1
        return self._pass(layer.node, 1 if is_op(layer.node, "Conv") else last, numbers)

    def _elementwise(self, node: ir.Node, inner: int = 0) -> bool:
        """Or matrix by matrix, if the last two axes are `inner`."""
        shape, given = self._shape(node.outputs[0]), {x: self._carried[x] for x in node.inputs if x in self._carried}
        ends = {value: carried.axis - len(self._shape(value)) for value, carried in given.items() if value}
        full = [value for value, axis in ends.items() if len(given[value].numbers) > 1 and axis < -inner]
        if not full or any(len(self._shape(value)) < inner for value in node.inputs if value):
            return False
        axis, numbers = ends[full[0]], given[full[0]].numbers
        self._pin(*(value for value in ends if value not in full or ends[value] != axis))
        for position in range(len(node.inputs)):
            self._cut(node, position, axis, numbers)
        return self._pass(node, len(shape) + axis, numbers)

    def _channelwise(self, node: ir.Node) -> bool:
        if not (source := self._first(node)) or source.axis != 1 or any(x.name for x in node.outputs[1:]):
            return False
        for position in range(1, len(node.inputs)):
            self._cut(node, position, 0, source.numbers)
        return self._pass(node, *source)

    def _along_others(self, node: ir.Node) -> bool:
        """Of an operator that works along some axes, and keeps or drops them."""
        source, axes = self._first(node), _worked_axes(node, len(self._shape(required(node, 0))), self._opset)
        if not source or axes is None or source.axis in (axes := self._axes(node, axes)):
            return False
        gained = len(self._shape(node.outputs[0])) - len(self._shape(required(node, 0)))
        before = sum(axis < source.axis for axis in axes)
        return self._pass(node, source.axis + gained * before // len(axes or [0]), source.numbers)

    def _transpose(self, node: ir.Node) -> bool:
        axis, numbers = self._carried[node.inputs[0]]
        perm = perm_of(node) or range(len(self._shape(required(node, 0))))[::-1]
        return self._pass(node, list(perm).index(axis), numbers)

    def _reshape(self, node: ir.Node) -> bool:
        source, shape = self._first(node), self._shape(node.outputs[0])
        if not source or len(source.numbers) < 2 or (is_op(node, "Squeeze") and argument(node, "axes", 1) is None):
            return False
        if not (found := self._reshaped(source, self._shape(required(node, 0)), shape)):
            return False
        if is_op(node, "Reshape"):
            if (size := stated_size(required(node, 1), found.axis)) is None or (
                size == 0 and found.axis != source.axis
            ):
                return False
            if size > 0:
                self._cuts.append(Cut(name_of(node), "size", 1, *found))
        return self._pass(node, *found)

    def _reshaped(self, source: Carried, old: Sequence[int], new: Sequence[int]) -> Carried | None:
        """The axis may merge with others, or split. Of its parts, the last but one is taken for the heads."""
        inner, outer = math.prod(old[source.axis + 1 :]), math.prod(old[source.axis :])
        spans = {axis: (math.prod(new[axis + 1 :]), math.prod(new[axis:])) for axis, n in enumerate(new) if n > 1}
        for axis, (low, high) in spans.items() if math.prod(old) else ():
            if inner % low == high % outer == 0:
                return Carried(axis, np.tile(source.numbers.repeat(inner // low), high // outer))
        parts = [axis for axis, (low, high) in spans.items() if inner <= low and high <= outer]
        if len(parts) < 2 or (spans[parts[-1]][0], spans[parts[0]][1]) != (inner, outer):
            return None
        numbers = source.numbers.reshape(-1, new[parts[-2]], new[parts[-1]])
        self._join(numbers, numbers[:1, :, :1])
        return Carried(parts[-2], numbers[0, :, 0])

    def _concat(self, node: ir.Node) -> bool:
        (axis,), parts = self._axes(node, [node.attributes.get_int("axis", 1)]), list(filter(None, node.inputs))
        if not all(self._carried[part].axis == axis for part in parts if part in self._carried):
            lead = next(self._carried[part] for part in parts if part in self._carried)
            same = all(part in self._carried and self._carried[part].axis == lead.axis for part in parts)
            return same and self._elementwise(node)
        pinned = {part: Carried(axis, np.full(self._shape(part)[axis], _PINNED)) for part in parts}
        return self._pass(node, axis, np.concatenate([self._carried.get(x, pinned[x]).numbers for x in parts]))

    def _split(self, node: ir.Node) -> bool:
        source, (axis,) = self._first(node), self._axes(node, [node.attributes.get_int("axis", 0)])
        if not source or source.axis != axis:
            return source is not None and self._pass(node, *source)
        if (sizes := constant(operand(node, 1))) is None:
            return False
        for entry, numbers in enumerate(np.split(source.numbers, np.cumsum(sizes.evaluate())[:-1])):
            self._cuts.append(Cut(name_of(node), "size", 1, entry, numbers))
            self._carried[node.outputs[entry]] = Carried(axis, numbers)
        return True

    def _shape_of(self, node: ir.Node) -> bool:
        """So long as nobody asks for the number of channels."""
        axes = np.arange(len(self._shape(required(node, 0))))
        axes = axes[node.attributes.get_int("start") : node.attributes.get_int("end")]
        asked = [axes] if node.outputs[0].is_graph_output() else []
        asked += [_picked(reader, axes) for reader in node.outputs[0].consumers()]
        return not any(self._carried[node.inputs[0]].axis in each for each in asked)


def stated_size(sizes: ir.Value, entry: int) -> int | None:
    """An entry of a constant, or of a constant among those that a Concat joins."""
    if recipe := constant(sizes):
        return int(recipe.evaluate()[entry])
    concat = sizes.producer()
    for part in filter(None, concat.inputs) if concat and is_op(concat, "Concat") else ():
        length = part.shape[0] if part.shape else None
        if not isinstance(length, int) or entry < length:
            return stated_size(part, entry) if isinstance(length, int) else None
        entry -= length
    return None


def _picked(reader: ir.Node, entries: np.ndarray) -> np.ndarray:
    """Those entries of a vector that the node may look at."""
    if is_op(reader, "Gather") and (indices := constant(reader.inputs[1])):
        return np.ravel(entries[indices.evaluate()])
    if is_op(reader, "Slice") and argument(reader, "steps", 4, 1) == 1:
        start, end = argument(reader, "starts", 1), argument(reader, "ends", 2)
        return entries if start is None or end is None else entries[start.item() : end.item()]
    return entries


def _worked_axes(node: ir.Node, rank: int, opset: int) -> Sequence[int] | None:
    everything, number = np.arange(rank), node.attributes.get_int
    if is_op(node, "Softmax", "LogSoftmax") and opset >= 13:
        return [number("axis", -1)]
    if is_op(node, "Softmax", "LogSoftmax", "LayerNormalization"):
        return list(everything[number("axis", -1 if is_op(node, "LayerNormalization") else 1) :])
    if is_op(node, "Gather"):
        return [number("axis", 0)]
    if is_op(node, "Pad"):
        pads = argument(node, "pads", 1) if operand(node, 3) is None else None
        return None if pads is None else list(everything[pads.reshape(2, -1).any(0)])
    if is_op(node, "Resize", "Upsample"):
        scales = argument(node, "scales", min(2, len(node.inputs) - 1))
        return (
            None
            if scales is None or scales.size != rank or "axes" in node.attributes
            else list(everything[scales != 1])
        )
    axes = argument(node, "axes", 3 if is_op(node, "Slice") else 1)
    return None if axes is None or not axes.size else list(axes.ravel())


_RULES: dict[str, Callable[[Links, ir.Node], bool]] = {
    name: rule
    for rule, names in {
        Links._product: ["Conv", "Gemm", "MatMul"],
        Links._elementwise: {*UNARY_OPS, *BROADCASTING_OPS} - {"CastLike", "DynamicQuantizeLinear"},
        Links._channelwise: "AveragePool BatchNormalization GlobalAveragePool GlobalMaxPool InstanceNormalization "
        "MaxPool".split(),
        Links._along_others: "Gather LayerNormalization LogSoftmax Pad ReduceMax ReduceMean ReduceSum Resize Slice "
        "Softmax Upsample".split(),
        Links._transpose: ["Transpose"],
        Links._reshape: ["Flatten", "Reshape", "Squeeze", "Unsqueeze"],
        Links._concat: ["Concat"],
        Links._split: ["Split"],
        Links._shape_of: ["Shape"],
    }.items()
    for name in names
}
