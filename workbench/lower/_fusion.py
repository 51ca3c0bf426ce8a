"""Fusion, a node at a time: each joins the group that computes its latest operand, if their elements pair up.

Views cost nothing, and a value reaches memory only when another group reads it. So a chain of reshapes, transposes and
arithmetic after a contraction becomes its epilogue, and is stored once, in the order that its reader wants.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from onnx_ir import DataType

from workbench.graph._permutations import inverse
from workbench.graph._quantisation import HALVES
from workbench.graph._sizes import Span, is_natural, is_symbolic, typical
from workbench.lower._draft import Draft
from workbench.lower._formula import ANCHOR, REDUCE, Expr, Term, element_for
from workbench.lower._operands import Computed, Elements, Operand, common_shape
from workbench.lower._places import Buffer, Place, Slot
from workbench.lower._program import Anchor, IndexCheck, Stop
from workbench.lower._view import Mode, Shape, View

V = TypeVar("V", bound=Operand)
_MOST_TERMS = 400
_MOST_REDUCTIONS = 6  # each may take a sweep along the row, which works out the earlier ones' terms again
_PARTLY = "broadcasts it, or takes a part of it"


class Fusion:
    def __init__(self) -> None:
        self.groups, self.checks = list[Draft](), list[IndexCheck]()
        self.limits: dict[int, int] = {}
        self.node = ""  # that is being lowered
        self.touched: Draft | None = None  # the group that the latest work went to
        self.names: dict[Computed, str] = {}  # of the graph's values
        self._writers = defaultdict[Place, list[Draft]](list)
        self._stored: dict[Elements, Elements] = {}

    def start(self, shape: Shape, frame: Shape | None = None) -> Draft:
        frame = frame or (math.prod(shape[:-2]), math.prod(shape[-2:-1]), math.prod(shape[-1:]))
        self.groups.append(group := Draft(shape, frame, len(self.groups)))
        self.touched = group
        return group

    def anchored(self, group: Draft, anchor: Anchor, dtype: DataType = DataType.FLOAT) -> Elements:
        group.anchor, self.touched = anchor, group
        return Elements.of(group, group.formula.add(Term(ANCHOR, element_for(dtype))), dtype)

    def holds_at_most(self, size: int, most: int) -> bool:
        """A symbolic size does, since each call is held to that."""
        if is_symbolic(size):
            self.limits[size] = min(most, self.limits.get(size, most))
        return is_symbolic(size) or size <= most

    # Views

    def viewed(self, value: V, change: Callable[[View], View | None]) -> V:
        def part(x: Elements) -> Elements:
            if view := change(x.view):
                return x.seen(view)
            return part(self.copied(x, "needs it in an order that no view gives"))  # any change works on a copy

        return value.each(part)  # type: ignore[return-value]

    def reshape(self, value: V, shape: Sequence[int]) -> V:
        return self.viewed(value, lambda view: view.reshaped(tuple(shape)))

    def transpose(self, value: V, perm: Sequence[int]) -> V:
        return self.viewed(value, lambda view: view.transposed(perm))

    def broadcast(self, value: V, shape: Shape) -> V:
        return self.viewed(value, lambda view: view.broadcast(shape))

    def slice(self, value: V, axis: int, kept: range | Span) -> V:
        return self.viewed(value, lambda view: view.sliced(axis, kept))

    def first(self, x: Elements) -> Elements:
        """Its first element, as a scalar."""
        return x.seen(View((), x.view.offset))

    # Arithmetic

    def map(self, function: Callable[..., Expr], *operands: Operand, dtype: DataType = DataType.FLOAT) -> Elements:
        """Element by element, with broadcasting."""
        shape = common_shape(*(operand.shape for operand in operands))
        parts = [self.broadcast(part, shape) for operand in operands for part in operand.parts]
        lead, exprs = self._follow(parts, joined) if isinstance(joined := self._join(parts), str) else joined
        assert isinstance(lead.source, Computed)
        given = iter(exprs)
        expr = function(*(_read(operand, [next(given) for _ in operand.parts]) for operand in operands))
        return Elements(Computed(lead.source.group, expr, lead.source.frame), lead.view, dtype)

    def counted(self, length: int, function: Callable[[Expr], Expr], dtype: DataType) -> Elements:
        """A vector, as a function of each element's place."""
        group = self.start((length,))
        return Elements.of(group, function(group.formula.count()), dtype)

    def filled(self, number: float, shape: Shape, dtype: DataType) -> Elements:
        return self.map(lambda x: x, self.broadcast(Elements.number(number, dtype), shape), dtype=dtype)

    def plain(self, value: Operand) -> Elements:
        return value if isinstance(value, Elements) else self.map(lambda x: x, value)

    def reduce(self, op: str, value: Operand, dtype: DataType = DataType.FLOAT) -> Elements:
        """Along the last axis, which stays, with one element."""
        x = self.plain(value)
        if x.shape[-1] == 1:
            return self.map(lambda x: x, x, dtype=dtype)
        source = (x := self.in_rows(x)).source
        assert isinstance(source, Computed)
        self.touched, columns = source.group, x.shape[-1]
        rows = [tuple(Mode(size, stride // columns) for size, stride in axis) for axis in x.view.axes[:-1]]
        reduced = Computed(source.group, source.expr.reduce(op), (*source.frame[:-1], 1))
        return Elements(reduced, View((*rows, ())), dtype)

    def in_rows(self, value: Operand) -> Elements:
        """As a term of a group that goes through whole rows of it, and so can reduce them."""
        why = "reduces it, and this group does not go through whole rows of that"
        if isinstance(value, Elements) and isinstance(source := value.source, Computed) and _can_lead(value):
            along = value.shape[-1] == source.frame[-1] and value.view.is_dense_along(-1)
            if along and not source.group.anchor:
                if sum(term.op == REDUCE for term in source.group.formula.terms) < _MOST_REDUCTIONS:
                    return value
                why = f"would take it past {_MOST_REDUCTIONS} reductions"
            if source.expr.op == "abs":  # a dynamic scale reads both, so one copy serves
                signed = replace(value, source=replace(source, expr=source.expr.operands[0]))
                return self.map(abs, self.in_rows(signed))
        lead, exprs = self._begin(value.parts, why)
        assert isinstance(lead.source, Computed)
        return Elements.of(lead.source.group, _read(value, exprs), value.dtype)

    # Memory

    def buffer(self, shape: Shape, dtype: DataType, name: str = "") -> Elements:
        return Elements(Buffer(name or self.node, dtype, shape), View.contiguous(shape), dtype)

    def stored(self, x: Elements, why: str) -> Elements:
        """In memory, in whatever order."""
        if not isinstance(source := x.source, Computed):
            return x
        return self.copied(x.seen(View.contiguous(source.frame)), why).seen(x.view)

    def as_matrix(self, x: Elements, why: str) -> Elements:
        """In memory. If it is still to be stored, its last axis will run along a buffer's columns."""
        if isinstance(source := x.source, Place) and source.dtype in HALVES:  # no anchor's source is
            return self.copied(x, why)
        if isinstance(source, Computed) and not (
            x.view.is_dense_along(-1) and is_natural(source.frame[-1] - x.shape[-1])
        ):
            return self.copied(x, why) if _can_lead(x) else self.stored(x, why)
        return self.stored(x, why)

    def copied(self, x: Elements, why: str) -> Elements:
        """In a buffer, and contiguous."""
        name = self.names.get(x.source, "") if isinstance(x.source, Computed) else ""
        if x not in self._stored:
            self._stored[x] = self.buffer(x.shape, x.dtype, name)
            self.write(x, self._stored[x], why)
        elif isinstance(x.source, Computed):
            x.source.group.stops[Stop(self.node, why)] = None
        return self._stored[x]

    def checked(self, indices: Elements, sizes: Shape) -> None:
        """Has the stage look at them. Unless they are the whole of what it is given, they are written out for that."""
        place = indices.source
        is_given = not isinstance(place, Buffer) or place.outside
        is_whole = indices.view == View.contiguous(indices.shape)
        if not isinstance(place, Slot | Buffer) or not (is_whole and is_given and indices.view.covers(place.size)):
            place = Buffer(f"{self.node}, indices", indices.dtype, indices.shape, outside=True)
            self.write(indices, Elements(place, View.contiguous(indices.shape), indices.dtype), "has them checked")
        self.checks.append(IndexCheck(self.node, place, sizes))

    def write(self, value: Operand, into: Elements, why: str) -> None:
        x = self.plain(value)
        view = None
        if isinstance(source := x.source, Computed) and _is_whole(x):
            view = into.view.in_frame(x.view, source.frame)
        if view is None:
            self.write(self._begin([x], why)[0], into, why)
            return
        assert isinstance(source, Computed)
        assert isinstance(into.source, Buffer)
        source.group.store(source.expr, into.source, into.source.dtype, view)
        source.group.stops[Stop(self.node, why)] = None
        self._writers[into.source].append(source.group)

    def operand(self, group: Draft, x: Elements, widened: bool = False) -> int:
        """Of its anchor, for something in memory. A constant of 16-bit floats can be `widened` as it is collected."""
        assert isinstance(x.source, Place)
        group.needs.update(self._writers[x.source])
        return group.operand(x.source, x.dtype if widened else x.source.dtype, x.view)

    def load(self, group: Draft, x: Elements, why: str, beyond: Expr | None = None) -> Expr:
        """For something whose shape is the group's, or its frame's."""
        x = self.stored(x, why)
        return self._load(group, self.reshape(x, group.frame), beyond)

    def _load(self, group: Draft, x: Elements, beyond: Expr | None = None) -> Expr:
        if not isinstance(x.source, Place | Computed):
            return group.formula.constant(x.source, element_for(x.dtype))
        assert isinstance(x.source, Place)
        group.needs.update(self._writers[x.source])
        return group.load(x.source, x.source.dtype, x.view, beyond)

    def _begin(self, parts: Sequence[Elements], why: str) -> tuple[Elements, list[Expr]]:
        """The first as a term of a new group, and the terms of all."""
        group = self.start(parts[0].shape)
        exprs = [self.load(group, part, why if _is_whole(part) else _PARTLY) for part in parts]
        return Elements.of(group, exprs[0], parts[0].dtype), exprs

    def _follow(self, parts: Sequence[Elements], why: str) -> tuple[Elements, list[Expr]]:
        """The same, but it goes through the elements in the order in which the fullest operand has them."""
        order = memory_order(parts)
        lead, exprs = self._begin([self.transpose(part, order) for part in parts], why)
        return self.transpose(lead, inverse(order)), exprs

    def _join(self, parts: Sequence[Elements]) -> tuple[Elements, list[Expr]] | str:
        """Or else why not."""
        computed = [(part, part.source) for part in map(_across_rows, parts) if isinstance(part.source, Computed)]
        if not (leads := [(part, source) for part, source in computed if _can_lead(part)]):
            return f"would take the formula past {_MOST_TERMS} terms"
        lead, source = max(leads, key=lambda pair: pair[1].group.turn)
        group, seen = source.group, list[Elements | Expr]()
        for part in parts:
            if (view := part.view.in_frame(lead.view, source.frame)) is None:
                return "has operands in orders that no one loop can follow"
            if not isinstance(own := part.source, Computed) or own.group is not group:
                seen.append(part.seen(view))
            elif own.frame[-1] in (1, source.frame[-1]) and view == View.contiguous(own.frame).broadcast(source.frame):
                seen.append(own.expr)
            else:
                return "pairs its elements with others of its own"
        if late := _too_late(group, (w for each in seen if isinstance(each, Elements) for w in self._makers(each))):
            return f"needs the whole of {late.name!r}, which cannot run before {group.name!r}"
        self.touched, why = group, f"joins the group {group.name!r} instead"
        return lead, [each if isinstance(each, Expr) else self._load(group, self.stored(each, why)) for each in seen]

    def _makers(self, x: Elements) -> list[Draft]:
        if isinstance(x.source, Computed):
            return [x.source.group]
        return self._writers[x.source] if isinstance(x.source, Place) else []


def memory_order(parts: Sequence[Elements]) -> tuple[int, ...]:
    """Of the axes of the one that has the most elements of its own. Of two such, one that is computed here leads."""

    def fullness(x: Elements) -> tuple[int, bool]:
        ours = isinstance(x.source, Computed) or (isinstance(x.source, Buffer) and not x.source.outside)
        return typical(x.view.distinct), ours

    return tuple(max(parts, key=fullness).view.order)


def _is_whole(x: Elements) -> bool:
    return isinstance(x.source, Computed) and x.view.covers(math.prod(x.source.frame))


def _can_lead(x: Elements) -> bool:
    return _is_whole(x) and isinstance(x.source, Computed) and len(x.source.group.formula.terms) <= _MOST_TERMS


def _across_rows(x: Elements) -> Elements:
    """A reduction that is broadcast along the rows that it came from, as a term for each of their elements."""
    if not isinstance(source := x.source, Computed) or source.frame == (frame := source.group.frame):
        return x
    repeated = View.contiguous(source.frame).broadcast(frame)
    if math.prod(x.shape) != math.prod(frame) or x.view.reshaped(frame) != repeated:
        return x
    return Elements(Computed(source.group, source.expr, frame), View.contiguous(x.shape), x.dtype)


def _too_late(group: Draft, others: Iterable[Draft]) -> Draft | None:
    """Brings forward those that are later, and gives one whose needs do not allow that."""
    for other in others:
        if other.turn >= group.turn:
            earliest = max((each.turn for each in other.needs), default=group.turn - 1)
            if other is group or not earliest < (turn := (earliest + group.turn) / 2) < group.turn:
                return other
            other.turn = turn
    return None


def _read(value: Operand, parts: Sequence[Expr]) -> Expr:
    if isinstance(value, Elements):
        return parts[0]
    numbers = (parts[0] - parts[-1] if value.zero else parts[0]).to("float32")
    return numbers * parts[1] if value.scale else numbers
