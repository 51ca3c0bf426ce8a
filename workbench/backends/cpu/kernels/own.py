"""A user's own kernel for an operator. What it stores goes through the formula, so later nodes fuse with it too."""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from workbench._display import counted
from workbench._errors import WorkbenchError
from workbench.backends.cpu._llvm import as_llvm
from workbench.backends.cpu._objects import TargetBuilder
from workbench.backends.cpu.kernels.call import Call, Scope
from workbench.backends.cpu.kernels.kernel import Kernel, in_one_batch
from workbench.loops._ir import Code, Index, Statement, Value, check_scopes, value_of, walk
from workbench.lower._formula import COLUMN
from workbench.lower._program import Group, Opaque
from workbench.lower._view import Shape


class KernelBuilder(TargetBuilder):
    call: Call
    count: int | None = None  # of its tasks

    @property
    def lanes(self) -> int:
        return self.target.lanes

    def tasks(self, count: int, name: str = "task") -> Iterator[Value]:
        """A loop whose turns the threads share."""
        if self.count is not None or self.around:
            raise ValueError("a kernel has one loop over tasks, and that is its outermost")
        self.count = int(count)
        return self.range(self.call.first, self.call.stop, name=name)

    def ends(self) -> list[dict[Statement, int]]:
        """The counters of the loops around here, at each one's first and last turn. None are known inside a branch."""
        found: list[dict[Statement, int]] = [{self.call.first: 0, self.call.stop: self.count or 0}]
        for loop in self.around:
            found = [each for outer in found for each in _turns(loop, outer)] if loop.op == "for" else []
        return found


def _turns(loop: Statement, outer: dict[Statement, int]) -> list[dict[Statement, int]]:
    start, stop = (value_of(end, outer) for end in loop.operands)
    if start is None or stop is None:
        return [outer]
    turns = range(start, stop, loop.data)
    return [outer | {loop: turn} for turn in {*turns[:1], *turns[-1:]}]


class Array:
    """An input, or the result. An index may leave out leading axes: its first number then counts through them all."""

    def __init__(self, b: KernelBuilder, shape: Shape, operand: int | None) -> None:
        self.shape, self._b, self._operand = shape, b, operand
        self.rows, self.columns = math.prod(shape[:-1]), math.prod(shape[-1:])

    def load(self, at: Sequence[Index], lanes: int = 1) -> Value:
        """A vector along the last axis, as float32, int32 or bool."""
        if (operand := self._operand) is None:
            raise ValueError("the result cannot be read")
        call, shape = copy.copy(self._b.call), self._checked(at, lanes)
        call.group = call.group.seeing({operand: call.group.view(operand).reshaped(shape)})  # type: ignore[dict-item]
        return call.load(operand, at, len(at) - 1, lanes, aligned=False)

    def splat(self, at: Sequence[Index], lanes: int) -> Value:
        return self.load(at).broadcast(lanes)

    def store(self, at: Sequence[Index], value: Value) -> None:
        call, vector = self._b.call, value if value.lanes else value.broadcast(1)
        if self._operand is not None:
            raise ValueError("an input cannot be written")
        if vector.element != (element := call.group.terms[0].element):
            raise TypeError(f"the result takes {element}, not {vector.element}")
        row: Index = 0
        for index, size in zip(at[:-1], self._checked(at, vector.lanes), strict=False):
            row = row * size + index
        scope = Scope(call, COLUMN, vector.lanes, aligned=False, occasion=vector)  # it may store here more than once
        scope.finish([[vector]], lambda *_: (0, row, at[-1]))

    def _checked(self, at: Sequence[Index], lanes: int) -> Shape:
        """The shape that the index is into."""
        rank = len(self.shape)
        if not isinstance(at, tuple | list) or not min(rank or 1, 2) <= len(at) <= max(rank, 2):
            raise TypeError(f"an index into {list(self.shape)} is a tuple such as (row, column), or one for each axis")
        if lanes < 1:
            raise ValueError(f"a vector has at least one lane, not {lanes}")
        kept = ((1, 1, *self.shape)[1 - len(at) :]) if len(at) > 1 else ()
        shape = math.prod(self.shape) // math.prod(kept), *kept
        for counters, (axis, index) in itertools.product(self._b.ends(), enumerate(map(self._b.index, at))):
            length = lanes if axis == len(at) - 1 else 1
            if (reach := value_of(index, counters)) is not None and not 0 <= reach <= shape[axis] - length:
                raise IndexError(f"index {axis} reaches {reach}, for {counted(lanes, 'lane')} of {list(shape)}")
        return shape


class Own(Kernel):
    name, layout = "own", None

    @classmethod
    def arranged(cls, group: Group) -> Group:
        return in_one_batch(group)

    @property
    def anchor(self) -> Opaque:
        assert isinstance(self.group.anchor, Opaque)
        return self.group.anchor

    @property
    def label(self) -> str:
        return str(self.anchor.code.name)

    @property
    def identity(self) -> str:
        """A function can be edited, and keep its name."""
        return as_llvm(self.loops(), "own", self.target)

    @property
    def tasks(self) -> int:
        return 1 if self._built.count is None else self._built.count

    @property
    def cycles(self) -> float:
        return 1e6  # unknown, so threads share it

    def loops(self) -> Code:
        return self._built

    @functools.cached_property
    def _built(self) -> KernelBuilder:
        b = KernelBuilder(self.label if self.label.isidentifier() else "own", self.target)
        b.call = Call(b, self.group)
        self.emit(b.call)
        b.finish()
        return b

    def emit(self, call: Call) -> None:
        b, anchor = call.b, self.anchor
        assert isinstance(b, KernelBuilder)
        inputs = [None if at is None else Array(b, self.group.view(at).shape, at) for at in anchor.sources]
        try:
            anchor.code.function(b, Array(b, anchor.shape, None), *inputs, **anchor.attributes)
            if b.around:
                raise ValueError("it left a loop with break or return")
            check_scopes(b.body, set(b.parameters))
            if not any(each.op == "store" and _base(each.operands[0]).name == "result" for each in walk(b.body)):
                raise ValueError("it stores no result")
        except Exception as error:
            node, cause = self.group.name, f"{type(error).__name__}: {error}"
            raise WorkbenchError(f"Your kernel '{self.label}' failed for the node '{node}'. {cause}") from error


def _base(pointer: Statement) -> Statement:
    return _base(pointer.operands[0]) if pointer.op == "+" else pointer
