"""The sizes that code is made for, where the inputs' are symbolic.

A pass must hold for all sizes. Code need only hold for those that it lets in. So where two sizes meet, as in an Add,
they are taken to be equal from then on, and that becomes a demand on each call.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from workbench._errors import WorkbenchError
from workbench.graph._evaluator import Evaluator
from workbench.graph._nodes import constant, is_op, name_of, required, static_shape
from workbench.graph._sizes import (
    Size,
    Span,
    Unknown,
    alone,
    is_natural,
    is_symbolic,
    least,
    substituted,
    symbol,
    terms_of,
    unknowns_in,
)
from workbench.graph._symbolic import END, Facts, Sizes

Shape = tuple[int, ...]  # in which a polynomial may pass for an int
Symbols = Mapping[str, int]
MOST_ELEMENTS = 2**34
_PLACEHOLDER = re.compile(r"[\W_]*(-\d+|none|null|nan|unk|unknown|undefined|dyn|dynamic|any|var|variable)?[\W_]*", re.I)
_SHAPE, _ELEMENTS = "workbench.shape", "workbench.elements"  # keys of a value's `meta`


class OtherSizesError(WorkbenchError):
    """The code is not for these sizes, though the model may be."""


class _Demand(NamedTuple):
    node: str
    first: Size
    second: Size


class Sizing:
    """Making one notes each value's sizes on it, for `shape_of` and `elements_of`."""

    def __init__(self, model: ir.Model) -> None:
        graph = model.graph
        self.inputs = {name_of(value): shape for value in graph.inputs if (shape := _open_shape(value))}
        self._axes = {
            name: [(axis, str(size)) for axis, size in enumerate(shape) if is_symbolic(size)]
            for name, shape in self.inputs.items()
        }
        self._symbols = {name for axes in self._axes.values() for _, name in axes}
        facts = _Assuming(graph, model.opset_imports.get("", 0), self.inputs)
        for node in graph:
            facts.visit(node)
        symbols = unknowns_in(size for shape in self.inputs.values() for size in shape)

        def is_known(sizes: Any) -> bool:
            return sizes is not None and all(each.op or each in symbols for each in unknowns_in(np.ravel(sizes)))

        for value, shape in facts.shapes.items():
            value.meta[_SHAPE] = shape if is_known(shape) else None
        for value, elements in facts.elements.items():
            value.meta[_ELEMENTS] = elements if is_known(elements) and not constant(value) else None
        self._solved = [each for each in facts.solved if is_known(each[1:])]

        shapes = {shape for value in facts.shapes if not _is_only_joined(value) and (shape := shape_of(value))}
        sides = sorted({size for shape in shapes for size in shape if is_symbolic(size)} | facts.sides, key=repr)
        self._evaluate, self._volumes = Evaluator(), set(map(math.prod, shapes))
        self._sides = [(size, self._evaluate.of(size)) for size in sides if is_known([size])]
        self._demands = [
            (x, self._evaluate.of(x.first), self._evaluate.of(x.second)) for x in facts.demands if is_known(x[1:])
        ]
        self._checked: Symbols = {}  # sizes that are known not to be too large

    def solve(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
        """The values of the symbols that these inputs have. `check` says whether the code is for them."""
        symbols, sources = dict[str, int](), dict[str, str]()
        for name, shape in shapes.items():
            for axis, key in self._axes.get(name, ()):
                source = sources.setdefault(key, name)
                if symbols.setdefault(key, shape[axis]) != shape[axis]:
                    raise OtherSizesError(f"{key} is {symbols[key]} in '{source}', and {shape[axis]} in '{name}'.")
        return symbols

    def usual(self, given: Symbols) -> dict[str, int]:
        """Of the others a batch is 1, and any other size 32 unless it follows from the rest."""
        symbols = dict.fromkeys(sorted(self._symbols), 32)
        symbols |= {key: 1 for axes in self._axes.values() for axis, key in axes if axis == 0} | dict(given)
        for unknown, solution in reversed(self._solved):
            if unknown.name in symbols and unknown.name not in given:
                symbols[unknown.name] = at_sizes(solution, symbols)
        return symbols

    def implied(self, given: Symbols) -> dict[str, int]:
        """With the other symbols that the model makes equal to these, or to a number."""
        known = dict(given)
        for pair in (*reversed(self._solved), *self._solved):
            names = pair[0].name, str(pair[1])
            size = pair[1] if isinstance(pair[1], int) else next((known[x] for x in names if x in known), None)
            if size is not None and (isinstance(pair[1], int) or names[1] in self._symbols):
                known |= {name: size for name in names if name in self._symbols and name not in known}
        return known

    def check(self, symbols: Symbols) -> None:
        def given() -> str:
            return ", ".join(f"{name} = {size}" for name, size in symbols.items())

        if any(size > self._checked.get(name, 0) for name, size in symbols.items()):
            if self._are_small(roomy := {name: 2 * size for name, size in symbols.items()}):
                self._checked = roomy
            elif not self._are_small(symbols):
                raise WorkbenchError(f"With {given()}, a tensor is past the limit of {MOST_ELEMENTS:,} elements.")
        numbers = self._evaluate(symbols)
        for (node, first, second), one, other in self._demands:
            if (a := numbers[one]) != (b := numbers[other]):
                sizes = (f"{size} = {n}" if is_symbolic(size) else str(n) for size, n in ((first, a), (second, b)))
                kind = OtherSizesError if min(a, b) <= 1 else WorkbenchError  # it may broadcast, or be empty
                raise kind(f"With {given()}, two sizes that meet at the node '{node}' differ: {' and '.join(sizes)}.")
        for size, at in self._sides:
            if (number := numbers[at]) < 1:
                raise OtherSizesError(f"With {given()}, {size} is {number}, and the code needs it to be 1 or more.")

    def _are_small(self, symbols: Symbols) -> bool:
        return all(at_sizes(volume, symbols) <= MOST_ELEMENTS for volume in self._volumes)


def shape_of(value: ir.Value | None) -> Shape | None:
    return None if value is None else shape if (shape := static_shape(value)) is not None else value.meta.get(_SHAPE)


def elements_of(value: ir.Value | None) -> np.ndarray | None:
    """If they follow from the sizes alone."""
    return None if value is None else value.meta.get(_ELEMENTS)


def at_sizes(size: Size, symbols: Symbols) -> int:
    return size if isinstance(size, int) else substituted(size, lambda unknown: symbols.get(unknown.name))


def name_of_axis(dim: int | ir.SymbolicDim, axis: int) -> str | None:
    """What an exporter writes for every size that it does not know ties no axes together, but for the batches."""
    name = None if isinstance(dim, int) else dim.value
    return None if name and axis > 0 and _PLACEHOLDER.fullmatch(name) else name


def span_of(size: Any, start: Any, end: Any, step: int) -> Span:
    """What a Slice keeps of an axis. A symbolic bound that is negative is taken not to be 0."""
    if not is_symbolic(size, start, end):
        return Span((kept := range(size)[max(start, -size) : end : step]).start, len(kept), step)
    if is_symbolic(step) or step < 1 or not all(is_natural(each) or is_natural(-each) for each in (start, end)):
        raise ValueError("it goes backward along a symbolic size, or its bounds may have either sign")

    def place(bound: Any) -> Any:
        if not is_symbolic(bound) and abs(bound) >= END:
            return size if bound > 0 else 0
        return least(bound, size) if is_natural(bound) else size - least(-bound, size)

    first, stop = place(start), place(end)
    return Span(first, (stop - first + step - 1) // step, step)


def _open_shape(value: ir.Value) -> tuple[Any, ...] | None:
    """Of an input that has symbolic sizes."""
    if value.shape is None or not isinstance(value.type, ir.TensorType) or static_shape(value) is not None:
        return None
    return tuple(
        dim if isinstance(dim, int) and dim >= 0 else symbol(name_of_axis(dim, axis) or f"{value.name}[{axis}]")
        for axis, dim in enumerate(value.shape)
    )


def _is_only_joined(value: ir.Value) -> bool:
    """Such an input may be empty, as a cache is at first."""
    return value.is_graph_input() and all(is_op(node, "Concat", "Shape", "Size") for node in value.consumers())


class _Assuming(Facts):
    def __init__(self, graph: ir.Graph, opset: int, inputs: Mapping[str, Sizes]) -> None:
        super().__init__(graph, opset)
        self._names = set()
        self.shapes |= {value: inputs[name_of(value)] for value in graph.inputs if value.name in inputs}
        self.demands = list[_Demand]()
        self.sides = set[Size]()  # further sizes that must be 1 or more
        self.solved: list[tuple[Unknown, Size]] = []
        self._node = ""

    def visit(self, node: ir.Node) -> None:
        self._node = name_of(node)
        super().visit(node)
        for value in node.outputs:
            if (own := self.shape(value)) and value.shape is not None and len(own) == len(value.shape):
                self.shapes[value] = tuple(  # ONNX may know more, from the values of constants
                    dim if isinstance(dim, int) and dim >= 0 else size
                    for dim, size in zip(value.shape, own, strict=True)
                )

    def _is_settled(self, node: ir.Node) -> bool:
        return not any(is_symbolic(*self.shape(value) or ()) for value in node.inputs) and super()._is_settled(node)

    def _same(self, sizes: Sequence[Size]) -> Size:
        """From now on they are equal. One of the unknowns in their difference gives way to the others."""
        for other in sizes[1:]:
            first, second = self._now(sizes[0]), self._now(other)
            if first == second:
                continue
            difference = first - second
            solutions = [
                (monomial[0], solution)
                for monomial, factor in terms_of(difference)
                if len(monomial) == 1 and abs(factor) == 1
                if is_natural(solution := alone(monomial[0]) - difference * factor)
                if monomial[0] not in unknowns_in([solution])
            ]
            if not solutions:
                raise ValueError
            self.demands.append(_Demand(self._node, first, second))
            self.solved.append(max(solutions, key=lambda pair: (pair[0] in self._opaque, bool(pair[0].op))))
            for value, shape in self.shapes.items():
                self.shapes[value] = shape and tuple(map(self._now, shape))
            for value, elements in self.elements.items():
                if elements is not None:
                    self.elements[value] = np.asarray(np.frompyfunc(self._now, 1, 1)(elements), object)
        return self._now(sizes[0])

    @property
    def _opaque(self) -> frozenset[Unknown]:
        return unknowns_in(self._unknowns.values())

    def _now(self, size: Size) -> Size:
        for unknown, solution in self.solved:
            if unknown in unknowns_in([size]):
                size = substituted(size, {unknown: solution}.get)
        return size

    def _shape_of(self, node: ir.Node) -> Sequence[Size] | None:
        shapes = [self.shape(value) for value in node.inputs]
        if not self._opaque.isdisjoint(unknowns_in(size for shape in shapes for size in shape or ())):
            return None  # no call could check what is assumed of those
        if is_op(node, "MatMul", "MatMulInteger") and (a := shapes[0]) and (b := shapes[1]):
            self._same([a[-1], b[-min(len(b), 2)]])
            own = [*(self._broadcast([a[:-2], b[:-2]]) or ()), *a[-2:-1], *b[1:][-1:]]
        elif is_op(node, "Flatten") and (a := shapes[0]):
            own = [math.prod(a[: (axis := node.attributes.get_int("axis", 1))]), math.prod(a[axis:])]
        elif is_op(node, "Range") and all(bounds := [self._integers(node, "", at) for at in range(3)]):
            (start,), (limit,), (step,) = bounds
            if is_symbolic(step) or not step:
                raise ValueError
            own = [((limit - start if step > 0 else start - limit) + abs(step) - 1) // abs(step)]
        elif is_op(node, "Tile") and (a := shapes[0]):
            own = [size * times for size, times in zip(a, self._integers(node, "repeats", 1), strict=True)]
        elif is_op(node, "Pad") and (a := shapes[0]):
            own, pads = list(a), self._integers(node, "pads", 1)
            for at, axis in enumerate(self._integers(node, "axes", 3, range(len(a)))):
                own[axis] += pads[at] + pads[at + len(pads) // 2]
        else:
            own = super()._shape_of(node)  # type: ignore[assignment]
        if is_op(node, "Reshape") and own is not None and (source := self.shape(required(node, 0))) is not None:
            self._same([math.prod(source), math.prod(own)])
        return None if own is None else [self._now(size) for size in own]

    def _broadcast(self, shapes: Sequence[Sizes | None]) -> Sizes | None:
        if any(shape is None for shape in shapes):
            return None
        rank = max(len(shape or ()) for shape in shapes)
        axes = zip(*((1,) * (rank - len(shape or ())) + (shape or ()) for shape in shapes), strict=True)
        return tuple(self._same([size for size in sizes if size != 1] or [1]) for sizes in axes)

    def _joined(self, shapes: Sequence[Sizes], axis: int) -> list[Size]:
        axes = enumerate(zip(*shapes, strict=True))
        return [sum(sizes) if at == axis % len(shapes[0]) else self._same(sizes) for at, sizes in axes]

    def _sliced(self, node: ir.Node, shape: list[Size]) -> list[Size]:
        for axis, start, end, step in self._bounds(node):
            shape[axis] = span_of(shape[axis], start, end, step).length
            self.sides.update(-bound for bound in (start, end) if is_symbolic(bound) and not is_natural(bound))
        return shape

    def _is_size(self, size: Size) -> bool:
        """Each call checks that a tensor's sides are 1 or more."""
        return (is_symbolic(size) and not is_natural(-size)) or is_natural(size)

    def _divided(self, size: Size, divisor: Size) -> Size:
        if not (is_natural(size) and is_natural(divisor) and divisor):
            raise ValueError
        self.sides.update([divisor] * is_symbolic(divisor))
        return size // divisor

    def _wrapped(self, size: Size) -> Size:
        if not is_symbolic(size):
            return super()._wrapped(size)
        self.sides.update((END + 1 - size, END + 1 + size))
        return size
