"""Writing a function. A Python `range` unrolls, and `Builder.range` makes a loop."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from workbench.loops._ir import INDEX, Code, Index, Pointer, S, Statement, Value, Variable, needed


class Builder(Code):
    def parameter(self, kind: type[S], name: str, element: str = INDEX) -> S:
        self.parameters.append(parameter := kind(self, "parameter", element, 0, (), None).named(name))
        return parameter

    def finish(self) -> Code:
        self.body = needed(self.body, set())
        return self

    # Values

    def zeros(self, lanes: int, element: str = "float32") -> Value:
        return self.constant(0, element, lanes)

    def vector(self, scalars: Sequence[Value]) -> Value:
        return self.pure(Value, "vector", scalars[0].element, len(scalars), *scalars)

    def counting(self, lanes: int) -> Value:
        """Each lane has its own number."""
        return self.vector([self.constant(lane, "int32") for lane in range(lanes)])

    def variable(self, initial: Value, name: str = "sum") -> Variable:
        (variable := self.add(Variable, "variable", initial.element, initial.lanes).named(name)).set(initial)
        return variable

    def min(self, x: Index, y: Index) -> Value:
        return self.index(x).at_most(y)

    def max(self, x: Index, y: Index) -> Value:
        return self.index(x).at_least(y)

    # Memory

    def table(self, numbers: np.ndarray, name: str = "table") -> Pointer:
        """Read-only float32 or int32 numbers that are part of the code."""
        array = np.asarray(numbers)
        element = "float32" if array.dtype.kind == "f" else "int32"
        return self.pure(Pointer, "table", element, 0, data=array.astype(element).tobytes()).named(name)

    def stack(self, count: int, name: str = "stack", element: str = "float32") -> Pointer:
        return self.add(Pointer, "stack", element, 0, data=count).named(name)

    # Control

    def range(self, start: Index, stop: Index, step: int = 1, name: str = "i") -> Iterator[Value]:
        """A loop in the code. The Python body runs once, and must not break out."""
        if operator.index(step) < 1:
            raise ValueError(f"a loop counts upward, not in steps of {step}")
        start, stop = self.index(start), self.index(stop)
        if start.op == stop.op == "constant" and start.data + step >= stop.data:
            yield from [start] * (start.data < stop.data)
            return
        loop = self.add(Value, "for", INDEX, 0, start, stop, data=step).named(name)
        loop.blocks = [[]]
        with self.inside(loop, loop.blocks[0]):
            yield loop

    def pieces(self, count: int, lanes: int, name: str = "i") -> Iterator[tuple[Value, int]]:
        """The start and the length of each whole vector, in a loop, and then of what is left."""
        whole = count - count % lanes
        for start in self.range(0, whole, lanes, name):
            yield start, lanes
        if whole < count:
            yield self.index(whole), count - whole

    def when(self, condition: Value) -> contextlib.AbstractContextManager[None]:
        return self.either(condition)[0]

    def either(self, condition: Value, rarely: bool = False) -> list[contextlib.AbstractContextManager[None]]:
        """A context for where a scalar condition holds, and one for where it does not."""
        if condition.element != "bool" or condition.lanes > 1:
            raise TypeError(f"a condition is one bool, not {condition.type}")
        if condition.op == "constant":
            never = self.inside(condition, [])
            return [contextlib.nullcontext() if condition.data == side else never for side in (1, 0)]
        branch = self.add(Statement, "if", "", 0, condition.lane(0), data=rarely)
        branch.blocks = [[], []]
        return [self.inside(branch, block) for block in branch.blocks]

    @contextlib.contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        loop = self.add(Statement, "forever", "", 0)
        loop.blocks = [[]]
        with self.inside(loop, loop.blocks[0]):
            self.add(Statement, "leave unless", "", 0, condition())
            yield


def transposed(rows: Sequence[Value]) -> list[Value]:
    """The columns of up to as many vectors as a register has lanes."""
    code, element = rows[0].code, rows[0].element
    square = code.pure(Statement, "transpose", element, rows[0].lanes, *rows).named("turned")
    return [code.pure(Value, "part", element, len(rows), square, data=column) for column in range(rows[0].lanes)]


def joined(vectors: Sequence[Value]) -> Value:
    """End to end."""
    if len(vectors) == 1:
        return vectors[0]
    head, tail = joined(vectors[: (half := (len(vectors) + 1) // 2)]), joined(vectors[half:])
    return head.shuffle(tail.resized(head.lanes), range(head.lanes + tail.lanes))


def interleaved(vectors: Sequence[Value]) -> Value:
    """The first lane of each, then the second, and so on."""
    return joined(vectors).pick(np.arange(len(vectors) * vectors[0].lanes).reshape(len(vectors), -1).T.ravel().tolist())


def saturated(vectors: Sequence[Value], element: str) -> Value:
    """Up to four vectors of int32, end to end as bytes. A number out of their range becomes its nearer end."""
    return vectors[0].code.pure(Value, "saturate", element, len(vectors) * vectors[0].lanes, *vectors)
