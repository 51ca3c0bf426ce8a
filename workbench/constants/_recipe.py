"""A lazy constant is a recipe: steps over named source weights.

Nothing is computed until it is read. A step says which box of each operand it `needs` for a box of its result, and
`compute`s the one from the others; `_stream.py` does the rest. A recipe over weights that are elided cannot be read,
but it can be replayed on real ones.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench._errors import WorkbenchError
from workbench.constants._box import Box, Shape, along, cover, extents, flat_span, index
from workbench.constants._elementwise import Array, apply
from workbench.constants._step import Needs
from workbench.constants._storage import Elided, InMemory, Storage, count_bytes
from workbench.constants._stream import contiguous, read_all

# Results up to this size are remembered. They are shapes and axes, which passes read again and again.
SMALL_BYTES = 1024


@dataclass(eq=False, repr=False)
class Recipe:
    dtype: ir.DataType
    shape: Shape
    operands: Sequence[Recipe] = ()
    stored: Storage | None = field(default=None, kw_only=True)  # the value, where it is kept
    readable: bool = field(init=False)  # False while it waits for weights that are elided

    def __post_init__(self) -> None:
        self.readable = not isinstance(self.stored, Elided) if self.stored else all(o.readable for o in self.operands)

    @property
    def nbytes(self) -> int:
        return count_bytes(self.dtype, math.prod(self.shape))

    @property
    def is_at_hand(self) -> bool:
        """Whether a pass may look at its values."""
        return self.readable and not self.dtype.is_string() and self.nbytes <= SMALL_BYTES

    @property
    def label(self) -> str:
        return type(self).__name__

    @property
    def same_bytes(self) -> Recipe:
        """The earliest step whose elements are these, in this order."""
        return self

    def needs(self, box: Box) -> Needs:
        raise NotImplementedError

    def compute(self, box: Box, arrays: Sequence[Array]) -> Array:
        raise NotImplementedError

    def evaluate(self) -> Array:
        """The whole value. It may share memory with a source, so it is not to be changed."""
        array = read_all(self)
        if self.stored is None and array.nbytes <= SMALL_BYTES:
            self.stored = InMemory(ir.Tensor(array.copy(), self.dtype))  # a view would keep its base alive
        return array

    def walk(self, stop: Callable[[Recipe], object] = lambda _: False) -> Iterator[Recipe]:
        """Operands before their readers, but not those of a `stop`. No recursion: a chain can be very long."""
        seen: set[Recipe] = set()
        stack = [(self, False)]
        while stack:
            recipe, ready = stack.pop()
            if ready:
                yield recipe
            elif recipe not in seen:
                seen.add(recipe)
                stack.append((recipe, True))
                if not stop(recipe):
                    stack.extend((operand, False) for operand in reversed(recipe.operands))

    def wanted(self) -> dict[str, Recipe]:
        """The elided weights that it is made from, by name."""
        return {step.stored.name: step for step in self.walk() if isinstance(step.stored, Elided)}

    def replay(self, weights: Mapping[str, Recipe], done: MutableMapping[Recipe, Recipe] | None = None) -> Recipe:
        """The same steps, with these in place of the elided weights. `done` has steps from before, and gets these."""
        again = {} if done is None else done
        for step in self.walk(stop=lambda step: step.readable or step in again):
            if isinstance(step.stored, Elided):
                again[step] = weights[step.stored.name]
            elif step not in again:
                again[step] = step if step.readable else step._on([again[operand] for operand in step.operands])
        return again[self]

    def _on(self, operands: Sequence[Recipe]) -> Recipe:
        return replace(self, operands=operands)

    def __add__(self, other: Recipe) -> Recipe:
        return elementwise("Add", [self, other])

    def __sub__(self, other: Recipe) -> Recipe:
        return elementwise("Sub", [self, other])

    def __mul__(self, other: Recipe) -> Recipe:
        return elementwise("Mul", [self, other])

    def __truediv__(self, other: Recipe) -> Recipe:
        return elementwise("Div", [self, other])

    def sqrt(self) -> Recipe:
        return elementwise("Sqrt", [self])

    def cast(self, dtype: ir.DataType) -> Recipe:
        return self if dtype == self.dtype else elementwise("Cast", [self], {"to": int(dtype)}, dtype)

    def packed(self) -> Recipe:
        """Its raw bytes, if its elements share bytes and its rows do not. Otherwise the same elements."""
        flat, bits = self.same_bytes, self.dtype.bitwidth
        if bits not in (2, 4) or not flat.shape or flat.shape[-1] * bits % 8:
            return flat
        return Pack(ir.DataType.UINT8, (*flat.shape[:-1], flat.shape[-1] * bits // 8), [flat])

    # These raise ValueError for arguments that do not fit, and add no step where none is needed.

    def reshape(self, *shape: int) -> Recipe:
        if math.prod(shape) != math.prod(self.shape):
            raise ValueError(f"{list(self.shape)} cannot be reshaped to {list(shape)}")
        flat = self.same_bytes
        return flat if shape == flat.shape else Reshape(self.dtype, shape, [flat])

    def expand(self, *shape: int) -> Recipe:
        if broadcast(self.shape, shape) != shape:
            raise ValueError(f"{list(self.shape)} cannot be expanded to {list(shape)}")
        return self if shape == self.shape else Expand(self.dtype, shape, [self])

    def transpose(self, *perm: int) -> Recipe:
        if sorted(perm) != list(range(len(self.shape))):
            raise ValueError(f"{list(perm)} is no order of {len(self.shape)} axes")
        shape = tuple(self.shape[axis] for axis in perm)
        return self if list(perm) == sorted(perm) else Transpose(self.dtype, shape, [self], perm=perm)

    def slice(self, axis: int, taken: range) -> Recipe:
        shape = (*self.shape[:axis], len(taken), *self.shape[axis + 1 :])
        everything = taken == range(self.shape[axis])
        return self if everything else Slice(self.dtype, shape, [self], axis=axis, taken=taken)

    def pad(self, axis: int, before: int, after: int, fill: Recipe) -> Recipe:
        sides = [fill.expand(*self.shape[:axis], n, *self.shape[axis + 1 :]) for n in (before, after)]
        return concat([sides[0], self, sides[1]], axis)


@dataclass(eq=False, repr=False, kw_only=True)
class Source(Recipe):
    """A weight of the model or, without a name, a number that a pass brought in."""

    name: str | None = None

    @property
    def label(self) -> str:
        return self.name or "constant"


class Expand(Recipe):
    def needs(self, box: Box) -> Needs:
        def own(shape: Shape) -> Box:
            spans = box[len(box) - len(shape) :]
            return tuple(range(1) if n == 1 else span for n, span in zip(shape, spans, strict=True))

        return [(operand, own(operand.shape)) for operand in self.operands]

    def compute(self, box: Box, arrays: Sequence[Array]) -> Array:
        return np.broadcast_to(arrays[0], extents(box))


@dataclass(eq=False, repr=False, kw_only=True)
class Elementwise(Expand):
    op_type: str
    attributes: Mapping[str, Any]

    @property
    def label(self) -> str:
        return self.op_type

    def compute(self, box: Box, arrays: Sequence[Array]) -> Array:
        return apply(self.op_type, arrays, self.attributes, self.dtype)

    @property
    def divides_by_zero(self) -> bool:
        """As far as that can be seen at little cost. A runtime refuses it for integers, where NumPy gives 0."""
        divides = self.op_type in ("Div", "Mod") and self.dtype.is_integer()
        return divides and self.operands[-1].is_at_hand and not self.operands[-1].evaluate().all()

    def _on(self, operands: Sequence[Recipe]) -> Recipe:
        if (step := replace(self, operands=operands)).divides_by_zero:
            raise WorkbenchError("It divides an integer by zero.")
        return step


@dataclass(eq=False, repr=False, kw_only=True)
class Transpose(Recipe):
    perm: Sequence[int]

    def needs(self, box: Box) -> Needs:
        return [(self.operands[0], tuple(box[self.perm.index(axis)] for axis in range(len(box))))]

    def compute(self, box: Box, arrays: Sequence[Array]) -> Array:
        return arrays[0].transpose(self.perm)


@dataclass(eq=False, repr=False, kw_only=True)
class Slice(Recipe):
    axis: int
    taken: range  # with any step, backward too

    def needs(self, box: Box) -> Needs:
        ends = self.taken[box[self.axis][0]], self.taken[box[self.axis][-1]]
        return [(self.operands[0], along(box, self.axis, range(min(ends), max(ends) + 1)))]

    def compute(self, box: Box, arrays: Sequence[Array]) -> Array:
        return arrays[0][(slice(None),) * self.axis + (slice(None, None, self.taken.step),)]


@dataclass(eq=False, repr=False, kw_only=True)
class Concat(Recipe):
    axis: int

    @functools.cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(part.shape[self.axis] for part in self.operands)]

    def needs(self, box: Box) -> Needs:
        span, starts = box[self.axis], self._starts
        needs = []
        for i in range(bisect.bisect_right(starts, span.start) - 1, bisect.bisect_left(starts, span.stop)):
            own = range(max(span.start, starts[i]) - starts[i], min(span.stop, starts[i + 1]) - starts[i])
            needs.append((self.operands[i], along(box, self.axis, own)))
        return needs

    def compute(self, box: Box, arrays: Sequence[Array]) -> Array:
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, self.axis)


class Pack(Recipe):
    def needs(self, box: Box) -> Needs:
        per_byte = 8 // self.operands[0].dtype.bitwidth
        return [(self.operands[0], (*box[:-1], range(box[-1].start * per_byte, box[-1].stop * per_byte)))]

    def compute(self, box: Box, arrays: Sequence[Array]) -> Array:
        raw = ir.Tensor(contiguous(arrays[0]), self.operands[0].dtype).tobytes()
        return np.frombuffer(raw, np.uint8).reshape(extents(box))


class Reshape(Recipe):
    """The axes on both sides fall into groups of equal size, such as (12, 64) and (768). In each group, a box is
    cut out of the stretch of elements from its first to its last."""

    @property
    def same_bytes(self) -> Recipe:
        return self.operands[0]

    @functools.cached_property
    def _groups(self) -> list[tuple[slice, Shape]]:
        """Which axes of the result are in each group, and the sizes of the operand's."""
        shapes = self.shape, self.operands[0].shape
        before = [list(itertools.accumulate(shape, operator.mul, initial=1)) for shape in shapes]
        cuts = [(before[0].index(n), before[1].index(n)) for n in sorted(set(before[0]) & set(before[1]))]
        cuts.append((len(shapes[0]), len(shapes[1])))
        return [(slice(a, b), shapes[1][c:d]) for (a, c), (b, d) in itertools.pairwise(cuts)]

    def _stretches(self, box: Box) -> Iterator[tuple[Box, range, Box, range]]:
        """For each group: whole rows of the result round the box, whole rows of the operand round those, and the
        row-major positions of both."""
        for axes, sizes in self._groups:
            rows = cover(flat_span(box[axes], self.shape[axes]), self.shape[axes])
            read = cover(wanted := flat_span(rows, self.shape[axes]), sizes)
            yield rows, wanted, read, flat_span(read, sizes)

    def needs(self, box: Box) -> Needs:
        return [(self.operands[0], sum((read for _, _, read, _ in self._stretches(box)), ()))]

    def compute(self, box: Box, arrays: Sequence[Array]) -> Array:
        parts, wanted, _, held = zip(*self._stretches(box), strict=True)
        rows = sum(parts, ())
        return arrays[0].reshape(extents(held))[index(wanted, held)].reshape(extents(rows))[index(box, rows)]


def elementwise(
    op_type: str,
    operands: Sequence[Recipe],
    attributes: Mapping[str, Any] | None = None,
    dtype: ir.DataType | None = None,
) -> Elementwise:
    shape = broadcast(*(operand.shape for operand in operands))
    return Elementwise(dtype or operands[0].dtype, shape, operands, op_type=op_type, attributes=attributes or {})


def concat(parts: Sequence[Recipe], axis: int) -> Recipe:
    first = parts[0]
    if len({(len(part.shape), part.shape[:axis], part.shape[axis + 1 :], part.dtype) for part in parts}) > 1:
        raise ValueError(f"its parts differ in type, or in more than axis {axis}")
    parts = [part for part in parts if part.shape[axis]] or [first]
    shape = (*first.shape[:axis], sum(part.shape[axis] for part in parts), *first.shape[axis + 1 :])
    return parts[0] if len(parts) == 1 else Concat(first.dtype, shape, parts, axis=axis)


def broadcast(*shapes: Shape) -> Shape:
    """NumPy's own function refuses shapes that no array could have."""
    sizes = [set(dims) - {1} or {1} for dims in itertools.zip_longest(*map(reversed, shapes), fillvalue=1)]
    if any(len(choices) > 1 for choices in sizes):
        raise ValueError(f"the shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")
    return tuple(choices.pop() for choices in reversed(sizes))


def from_array(array: Array) -> Recipe:
    tensor = ir.Tensor(array)
    return Source(tensor.dtype, array.shape, stored=InMemory(tensor))


def literal(value: Any, dtype: Any = np.float64) -> Recipe:
    return from_array(np.array(value, dtype))
