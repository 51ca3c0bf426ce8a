"""Folds that each grow the model, but not when they are made together.

Three Slices of one weight are such a group, and so is a Cast to float32, a Mul and a Cast back.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from workbench.constants._recipe import SMALL_BYTES
from workbench.graph._nodes import count_uses, static_shape


def groups(nodes: Sequence[ir.Node]) -> Iterator[list[ir.Node]]:
    """The nodes that large values connect, each group in the order given."""
    position = {node: number for number, node in enumerate(nodes)}
    touching: dict[ir.Value, list[ir.Node]] = {}
    for node in nodes:
        for value in _large(node):
            touching.setdefault(value, []).append(node)
    grouped: set[ir.Node] = set()
    for first in nodes:
        if first in grouped:
            continue
        grouped.add(first)
        group = [first]
        for node in group:
            for value in _large(node):
                group += (new := set(touching.pop(value, ())) - grouped)
                grouped |= new
        yield sorted(group, key=position.__getitem__)


def affordable(group: Sequence[ir.Node], allowance: int) -> tuple[int, int]:
    """The most of the group's first nodes that grow the model by no more than `allowance`, and their growth."""
    made = {value for node in group for value in node.outputs}
    sources = {value for node in group for value in node.inputs if value is not None and value not in made}
    # An eager pipeline has to hold each step, so none may be larger than what the group starts from.
    most_elements = sum(map(_elements, sources)) + allowance
    folded_uses: Counter[ir.Value] = Counter()
    best, growth = (0, 0), 0
    for count, node in enumerate(group, 1):
        if sum(map(_elements, node.outputs)) > most_elements:
            break
        growth += sum(_bytes(value) for value in node.outputs if count_uses(value))
        for value in filter(None, node.inputs):
            folded_uses[value] += 1
            growth -= _bytes(value) if folded_uses[value] == count_uses(value) else 0
        if growth <= allowance:
            best = count, growth
    return best


def _large(node: ir.Node) -> list[ir.Value]:
    """A small operand, such as a scalar, may be shared by every layer. A node's results stay with their readers."""
    read = [value for value in node.inputs if value is not None and (value.producer() or _bytes(value) > SMALL_BYTES)]
    return [*read, *node.outputs]


def _elements(value: ir.Value) -> int:
    return math.prod(static_shape(value) or ())


def _bytes(value: ir.Value) -> int:
    return _elements(value) * (value.dtype.bitwidth if value.dtype else 0) // 8
