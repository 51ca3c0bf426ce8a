"""A kernel's view of its arguments, and its epilogue: from the formula's terms to statements, a vector at a time."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from onnx_ir import DataType

from workbench.backends.cpu._objects import TargetBuilder
from workbench.graph._quantisation import HALVES, NARROW
from workbench.loops._builder import saturated, transposed
from workbench.loops._functions import LONG_FUNCTIONS
from workbench.loops._ir import INDEX, Index, Pointer, Value
from workbench.lower._formula import COLUMN, CONSTANT, COUNT, LOAD, ROW, Term, element_for, needed
from workbench.lower._places import element_bytes
from workbench.lower._program import Contraction, Group, Store
from workbench.lower._view import Mode, View

Position = Sequence[Index]
Sums = Sequence[Sequence[Value]]  # by line, and by vector
Range = tuple[Index, Index]
_SUMS = 0  # an anchor's term is the first
_MOST_UNROLLED = 256  # instructions of a tile's epilogue. A longer one is a loop over sums on the stack


class Call:
    def __init__(self, b: TargetBuilder, group: Group) -> None:
        self.b, self.group, self._lanes = b, group, b.target.lanes
        table, self.scratch = b.parameter(Pointer, "operands"), b.parameter(Pointer, "scratch", "float32")
        self.first, self.stop = b.parameter(Value, "first"), b.parameter(Value, "stop")
        self.operands = [
            (table + at).pointer(_in_memory(dtype)).named(_role(group, at))
            for at, (dtype, _) in enumerate(group.operands)
        ]
        for at, symbol in enumerate(group.symbols, len(group.operands)):  # their values follow the addresses
            b.symbols[symbol] = (table + at).load().named(symbol.name if symbol.name.isidentifier() else "size")

    def for_part(self, group: Group, operands: Sequence[Pointer], scratch: Pointer) -> Call:
        """For another kernel's code within this one's."""
        part = copy.copy(self)
        part.group, part.operands, part.scratch = group, list(operands), scratch
        return part

    # Tasks

    def share(self, count: int, split: bool = True) -> Range:
        """The tasks, if this is the axis that they `split`, and otherwise all of it."""
        return (self.first, self.stop) if split else (0, count)

    def nested(self, inner: int, name: str) -> Iterator[tuple[Value, Range]]:
        """For tasks that count through two axes: a loop over the outer one, and each turn's range of the inner."""
        for outer in self.b.range(self.first // inner, (self.stop + (inner - 1)) // inner, name=name):
            before = outer * inner
            own = self.b.max(self.first - before, 0), self.b.min(self.stop - before, inner)
            yield outer, own if inner != 1 else (0, 1)

    # Operands

    def address(self, operand: int, at: Position) -> Pointer:
        offsets = (_offset(modes, index) for modes, index in zip(self.group.view(operand).axes, at, strict=True))
        return self.operands[operand] + sum(offsets)

    def rows(self, operand: int, batch: Index, first: Index, count: int) -> list[Pointer]:
        """Where each of a tile's rows starts. If their count divides all the rows, it divides `first`."""
        *outer, inner = self.group.view(operand).axes[ROW] or (Mode(1, 0),)
        if outer and inner.size % count:
            return [self.address(operand, (batch, first + line, 0)) for line in range(count)]
        return [self.address(operand, (batch, first, 0)) + line * inner.stride for line in range(count)]

    def lanes_of(self, operand: int, at: Position, along: int, lanes: int, aligned: bool) -> Pointer | list[Pointer]:
        """Where a vector starts, if it lies in one piece, and otherwise where each lane is."""
        *outer, inner = self.group.view(operand).axes[along] or (Mode(1, 0),)
        if outer and lanes > 1 and (inner.size % lanes or not aligned):
            return [self.address(operand, moved(at, along, at[along] + lane)) for lane in range(lanes)]
        first = self.address(operand, at)
        return first if inner.stride == 1 else [first + lane * inner.stride for lane in range(lanes)]

    def load(
        self, operand: int, at: Position, along: int, lanes: int, aligned: bool = True, beyond: Sequence[Index] = (0,)
    ) -> Value:
        """As float32, int32, int64 or bool. `aligned` says that it starts at a multiple of `lanes`, or ends the axis.
        `beyond` is a further offset, for all lanes or for each."""
        places = self.lanes_of(operand, at, along, lanes, aligned)
        if isinstance(places, Pointer) and len(beyond) == 1:
            vector = (places + beyond[0]).load(lanes)
        else:
            places = [places + lane for lane in range(lanes)] if isinstance(places, Pointer) else places
            places = [place + beyond[lane % len(beyond)] for lane, place in enumerate(places)]
            same = len(set(places)) == 1
            vector = places[0].splat(lanes) if same else self.b.vector([place.load() for place in places])
        return widened(vector, self.group.operands[operand].dtype)

    # Results

    def finish_rows(
        self,
        sums: Sums,
        batch: Index,
        row: Index,
        column: Callable[[Index], Index],
        step: int = 1,
        aligned: bool = True,
    ) -> None:
        """A tile whose vectors run along columns. If the results lie the other way, it is turned round in registers,
        so a change of layout takes no pass over memory."""
        if step > 1 or not turns_tiles(self.group):
            Scope(self, COLUMN, sums[0][0].lanes, aligned).finish(sums, lambda i, v: (batch, row + i * step, column(v)))
            return
        for v in range(len(sums[0])):
            for first in range(0, len(sums), self._lanes):
                turned = transposed([line[v] for line in sums[first : first + self._lanes]])
                self.finish_columns([[each] for each in turned], row + first, column(v), batch)

    def finish_columns(self, sums: Sums, pixel: Index, channel: Index, batch: Index = 0) -> None:
        """A tile whose vectors run along rows. The last of each line may be shorter."""
        lanes = sums[0][0].lanes
        if (whole := sum(vector.lanes == lanes for vector in sums[0])) < len(sums[0]):
            self.finish_columns([line[whole:] for line in sums], pixel + whole * lanes, channel, batch)
        scope = Scope(self, ROW, lanes, aligned=False)
        scope.finish([line[:whole] for line in sums], lambda i, v: (batch, pixel + v * lanes, channel + i))

    def bias(self, at: Position, along: int, lanes: int, aligned: bool = True) -> Value:
        """What sums start from, so that a bias costs no addition."""
        if (found := _bias(self.group)) is None:
            return self.b.zeros(lanes)
        return Scope(self, along, lanes, aligned).value(found[1], at)


@dataclass(frozen=True)
class Scope:
    """The formula for vectors of one length and direction. Each term is worked out once for the places that it varies
    with, and is then at hand until the end of the block."""

    call: Call
    along: int
    lanes: int
    aligned: bool = True
    occasion: object = None  # scopes share their terms only if they have the same

    def value(self, root: int, at: Position) -> Value:
        terms, known = self.call.group.terms, self.call.b.known
        waiting = [root]
        while waiting:
            keys = {index: self._key(index, at) for index in (waiting[-1], *terms[waiting[-1]].operands)}
            if keys[index := waiting[-1]] in known:
                waiting.pop()
            elif missing := [each for each in terms[index].operands if keys[each] not in known]:
                waiting += reversed(missing)
            else:
                with self.call.b.written_for((self.call.group.name, index)):
                    known[keys[index]] = self._compute(index, at, [known[keys[x]] for x in terms[index].operands])
        return known[self._key(root, at)]

    def give(self, term: int, at: Position, value: Value) -> None:
        self.call.b.known[self._key(term, at)] = value

    def has(self, term: int, at: Position) -> bool:
        return self._key(term, at) in self.call.b.known

    def hoist(self, at: Position, *loops: int, roots: Iterable[int] | None = None) -> None:
        """Compute now what loops over these axes will not change."""
        group = self.call.group
        for index in group.live if roots is None else needed(group.terms, roots):
            if not set(group.variation[index]).intersection(loops):
                self.value(index, at)

    def store(self, store: Store, *positions: Position) -> None:
        with self.call.b.written_for((self.call.group.name, store)):
            self._store(store, positions)

    def _store(self, store: Store, positions: Sequence[Position]) -> None:
        """Bytes are narrowed from all of up to four vectors at once."""
        call, element = self.call, self.call.operands[store.operand].element
        places = [call.lanes_of(store.operand, at, self.along, self.lanes, self.aligned) for at in positions]
        if (dtype := call.group.operands[store.operand].dtype) in HALVES:
            vectors = [
                self.value(store.term, at).apply(f"to_{dtype.name.lower()}", element=element) for at in positions
            ]
        elif dtype not in NARROW:
            vectors = [self.value(store.term, at).to(element) for at in positions]
        else:
            whole = saturated([self.value(unsaturated(call.group, store), at) for at in positions], element)
            vectors = [whole.pick(range(first, first + self.lanes)) for first in range(0, whole.lanes, self.lanes)]
            for count in (4, 2):  # neighbours go in one store
                for first in range(0, len(places) - count + 1, count):
                    if isinstance(start := places[first], Pointer) and all(
                        places[first + at] is start + at * self.lanes for at in range(1, count)
                    ):
                        start.store(whole.pick(range(first * self.lanes, (first + count) * self.lanes)))
                        places[first : first + count] = [[]] * count
        for place, vector in zip(places, vectors, strict=True):
            if isinstance(place, Pointer):
                place.store(vector)
                continue
            for lane, each in enumerate(dict.fromkeys(place)):
                each.store(vector.lane(lane))

    def results(self, sums: Sequence[tuple[Value, Position]]) -> None:
        """The anchor's go through the formula, and are stored."""
        group = self.call.group
        given = found[0] if (found := _bias(group)) else _SUMS
        together = 4 if any(group.operands[operand].dtype in NARROW for operand in group.stored) else 1
        for first in range(0, len(sums), together):
            for total, at in (some := sums[first : first + together]):
                self.give(given, at, total)
            for store in group.stores:
                self.store(store, *(at for _, at in some))

    def finish(self, sums: Sums, place: Callable[[Index, Index], Position]) -> None:
        """A tile's results."""
        b, counts = self.call.b, (len(sums), len(sums[0]))
        if instructions(self.call.group) * counts[0] * counts[1] <= _MOST_UNROLLED or max(counts) == 1:
            self.results([(total, place(i, v)) for i, totals in enumerate(sums) for v, total in enumerate(totals)])
            return
        spilled = b.stack(counts[0] * counts[1] * self.lanes, "spilled", sums[0][0].element)
        for index, total in enumerate(total for totals in sums for total in totals):
            (spilled + index * self.lanes).store(total)
        for outer in b.range(0, max(counts)):
            some = [(outer, inner) if counts[0] >= counts[1] else (inner, outer) for inner in range(min(counts))]
            totals = ((spilled + (i * counts[1] + v) * self.lanes).load(self.lanes) for i, v in some)
            self.results([(total, place(*at)) for total, at in zip(totals, some, strict=True)])

    def _key(self, term: int, at: Position) -> tuple[object, ...]:
        place = (self.call.b.index(at[axis]) for axis in self.call.group.variation[term])
        return self.call, term, self.along, self.lanes, self.occasion, *place

    def _compute(self, index: int, at: Position, operands: Sequence[Value]) -> Value:
        term, call = self.call.group.terms[index], self.call
        if term.op == CONSTANT:
            read = float if term.element == "float32" else int
            return call.b.constant(
                read(term.data) if isinstance(term.data, str) else term.data, term.element, self.lanes
            )
        if term.op == COUNT:
            first = call.b.index(at[COLUMN]).broadcast(self.lanes)
            return first + call.b.counting(self.lanes).to(INDEX) if self.along == COLUMN else first
        if term.op != LOAD:
            return operands[0].apply(term.op, *operands[1:], element=term.element)
        differs = operands and self.along in call.group.variation[term.operands[0]]
        beyond = [x.lane(lane).to(INDEX) for x in operands for lane in range(self.lanes if differs else 1)]
        return call.load(term.data, at, self.along, self.lanes, self.aligned, beyond or (0,))


def widened(x: Value, dtype: DataType) -> Value:
    """From its form in memory."""
    return x.apply(f"from_{dtype.name.lower()}", element="float32") if dtype in HALVES else x.to(element_for(dtype))


def moved(at: Position, axis: int, index: Index) -> Position:
    return *at[:axis], index, *at[axis + 1 :]


def instructions(group: Group) -> int:
    """Roughly, for each vector of its results."""
    most = max(len(group.variation[index]) for index in group.live)
    varying = (group.terms[index] for index in group.live if len(group.variation[index]) == most)
    return sum(16 if term.op in LONG_FUNCTIONS else 1 for term in varying)


def unsaturated(group: Group, store: Store) -> int:
    """Its term, less a last clamp at 0 that narrowing to unsigned bytes makes anyway."""
    term = group.terms[store.term]
    clamps = term.op == "max" and group.terms[term.operands[1]] == Term(CONSTANT, "int32", data="0")
    return term.operands[0] if clamps and not group.operands[store.operand].dtype.is_signed() else store.term


def is_scattered(view: View, along: int) -> bool:
    return view.step(along) not in (0, 1)


def turns_tiles(group: Group) -> bool:
    first = group.view(group.stores[0].operand)
    return is_scattered(first, COLUMN) and first.axes[ROW] == (Mode(group.frame[ROW], 1),)


def _bias(group: Group) -> tuple[int, int] | None:
    """The term that is the sums plus one number for each column, if nothing else reads them, and that load."""
    if not isinstance(anchor := group.anchor, Contraction) or anchor.weight.scale is not None:
        return None
    readers = [index for index in group.live if _SUMS in group.terms[index].operands]
    if len(readers) != 1 or any(store.term == _SUMS for store in group.stores):
        return None
    add, other = group.terms[readers[0]], max(group.terms[readers[0]].operands)
    fits = (add.op, add.element, group.terms[other].op) == ("+", "float32", LOAD)
    return (readers[0], other) if fits and group.variation[other] in ((), (COLUMN,)) else None


def _offset(modes: Sequence[Mode], index: Index) -> Index:
    offset: Index = 0
    for size, stride in reversed(modes[1:]):
        offset, index = offset + index % size * stride, index // size
    return offset + index * modes[0].stride if modes else 0


def _in_memory(dtype: DataType) -> str:
    if dtype == DataType.FLOAT:
        return "float32"
    return f"{'int' if dtype.is_integer() and dtype.is_signed() else 'uint'}{8 * element_bytes(dtype)}"


def _role(group: Group, operand: int) -> str:
    anchor = group.anchor
    if isinstance(anchor, Contraction) and operand == anchor.weight.numbers:
        return "weights"
    if operand == getattr(anchor, "source", None):
        return "source"
    if (found := _bias(group)) and group.terms[found[1]].data == operand:
        return "bias"
    return "result" if operand in group.stored else "operand"
