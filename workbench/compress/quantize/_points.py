"""Which values of a convolutional network are kept in bytes. We call them its points.

They are what each convolution reads and writes, and the operands and results of the joins between convolutions: Adds,
pools, Concats and gates. An activation function between two points is computed in floats, from one to the other.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from workbench.graph._nodes import argument, constant, is_op, name_of, only_reader, rank, reads, required

AVERAGES = ("AveragePool", "GlobalAveragePool", "ReduceMean")
_POOLS = (*AVERAGES, "MaxPool")
_BETWEEN = (
    *"Add BatchNormalization Clip Div Elu Erf Gelu HardSwish LeakyRelu Mish Mul Pad PRelu Relu Resize".split(),
    *"HardSigmoid Selu Sigmoid Softplus Sub Swish Tanh".split(),
)

Named = tuple[bool, str]  # a node and a value may have one name


def named(item: ir.Node | ir.Value) -> Named:
    return isinstance(item, ir.Node), name_of(item)


@dataclass(frozen=True)
class Point:
    value: ir.Value
    maker: ir.Node | None = None  # the convolution or the join whose result it is, which then has no float one
    ceiling: float | None = None  # if it comes through a Relu or a Clip from 0, which saturating can stand for

    @property
    def window(self) -> tuple[float, float]:
        """Beyond these, its one reader gives the same whatever it is."""
        reader = only_reader(self.value) if self.maker else None
        if is_op(reader, "HardSwish"):
            return -3, math.inf
        if reader and is_op(reader, "HardSigmoid"):
            slope, start = reader.attributes.get_float("alpha", 0.2), reader.attributes.get_float("beta", 0.5)
            return (-start / slope, (1 - start) / slope) if slope > 0 and 0 <= start <= 1 else (-math.inf, math.inf)
        return -math.inf, math.inf


class Points:
    def __init__(
        self,
        graph: ir.Graph,
        convolutions: Container[ir.Node],
        products: Container[ir.Node],
        known: Container[Named] | None = None,
    ) -> None:
        """`products` are the other nodes that will be in integers, such as a classifier. If `known` is given, it names
        all that may be a point or a join."""
        self.all: dict[ir.Value, Point] = {}
        self.joins: set[ir.Node] = set()
        self._origins: dict[ir.Value, ir.Value] = {}  # the point that each value is a function of
        self.sources: dict[ir.Value, ir.Value] = {}  # for a point that is a function of another, that one
        self._known = known
        to_convolutions, to_products = _leading_to(graph, convolutions), _leading_to(graph, products)
        for node in graph:
            operands = [value for value in node.inputs if value and not constant(value)]
            origins = {self._origins.get(value) for value in operands}
            is_inside = node in to_convolutions or (node in to_products and not is_op(node, *_POOLS))
            if node in convolutions:
                self._add(node, operands)
            elif is_inside and None not in origins and _is_join(node, len(origins)) and self._knows(node, *operands):
                self.joins.add(node)
                self._add(node, operands)
            elif is_op(node, *_BETWEEN) and len(origins) == 1 and (origin := origins.pop()):
                self._origins[node.outputs[0]] = origin

    def _add(self, node: ir.Node, operands: Sequence[ir.Value]) -> None:
        for value in operands:
            self.all.setdefault(value, Point(value))
            if (origin := self._origins.setdefault(value, value)) is not value:
                self.sources[value] = origin
        value = (point := _result(node)).value
        # ONNX Runtime would merge our rounding with one that the model has.
        is_rounded = any(is_op(reader, "QuantizeLinear") for reader in value.consumers())
        if not value.is_graph_output() and not is_rounded and self._knows(value):
            self.all[value], self._origins[value] = point, value

    def _knows(self, *items: ir.Node | ir.Value) -> bool:
        return self._known is None or all(named(item) in self._known for item in items)

    def families(self) -> list[list[Point]]:
        """Points whose channels must be scaled alike, since a join passes them on from one to another."""
        family = {value: [point] for value, point in self.all.items()}
        for point in self.all.values():
            for value in passed_on(point.maker) if point.maker in self.joins else ():
                if (other := family[value]) is not (own := family[point.value]):
                    other += own
                    family |= {each.value: other for each in own}
        return list({id(each): each for each in family.values()}.values())

    def is_fixed(self, point: Point) -> bool:
        """Whether scaling its channels would take a Mul that nothing else needs."""
        neighbours = point.maker, *point.value.consumers()
        needs_real = any(is_op(x, "Concat") if x in self.joins else is_op(x, *_POOLS) for x in neighbours)
        return point.value.producer() is None or needs_real


def passed_on(join: ir.Node | None) -> list[ir.Value]:
    """The operands that share their channels' factors with its result. A gate or a global pool changes their sizes."""
    return [value for value in join.inputs if value] if join and is_op(join, "Add", "AveragePool", "MaxPool") else []


def _is_join(node: ir.Node, sources: int) -> bool:
    """A function that is written as x * f(x) has one source, and is none."""
    operands = node.inputs[:1] if is_op(node, *_POOLS) else node.inputs
    ranks = {rank(value) for value in (*operands, *node.outputs)}
    if len(node.outputs) != 1 or len(ranks) != 1 or (count := ranks.pop()) is None or any(map(constant, operands)):
        return False
    if is_op(node, "ReduceMean"):
        axes = argument(node, "axes", 1)
        return axes is not None and np.size(axes) > 0 and bool((np.mod(axes, count) > 1).all())
    return is_op(node, *_POOLS, "Concat") or (is_op(node, "Add", "Mul") and sources == 2)


def _result(node: ir.Node) -> Point:
    reader = only_reader(value := node.outputs[0])
    if not reader or reader.graph is not node.graph or any(each.is_graph_output() for each in reader.outputs):
        return Point(value, node)
    if is_op(reader, "Relu"):
        return Point(reader.outputs[0], node, math.inf)
    if is_op(reader, "Clip") and required(reader, 0) is value:
        low, high = argument(reader, "min", 1, -math.inf), argument(reader, "max", 2, math.inf)
        if low is not None and high is not None and low == 0 < high:
            return Point(reader.outputs[0], node, np.asarray(high).item())
    return Point(value, node)


def _leading_to(graph: ir.Graph, ends: Container[ir.Node]) -> set[ir.Node]:
    found: set[ir.Node] = set()
    for node in reversed(graph):
        if node in ends or node in found:
            found.update(_producers(node))
    return found


def _producers(node: ir.Node) -> Iterator[ir.Node]:
    return filter(None, (value.producer() for value in reads(node)))
