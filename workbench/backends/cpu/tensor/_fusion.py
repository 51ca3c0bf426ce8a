"""Fusion, a node at a time: each joins the group that computes its latest operand, if their elements pair up.

Views cost nothing, and a value reaches memory only when another group reads it. So a chain of reshapes, transposes and
arithmetic after a product becomes that product's epilogue, and is stored once, in the order that its reader wants.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from onnx_ir import DataType

from workbench.backends.cpu._target import Target
from workbench.backends.cpu.tensor._formula import Expr
from workbench.backends.cpu.tensor._group import Group
from workbench.backends.cpu.tensor._scope import element_bytes
from workbench.backends.cpu.tensor._tensors import Block, Computed, Quantised, Tensor, Value, common_shape
from workbench.backends.cpu.tensor._view import Mode, Shape, View

V = TypeVar("V", bound=Value)


class Fusion:
    def __init__(self, target: Target) -> None:
        self.target, self.groups = target, list[Group]()
        self.touched: Group | None = None  # the group that the latest work went to
        self._stored: dict[tuple[Computed, DataType], Block] = {}

    def start(self, shape: Shape, frame: Shape | None = None) -> Group:
        frame = frame or (1, math.prod(shape[:-1]), math.prod(shape[-1:]))
        self.groups.append(group := Group(shape, frame, len(self.groups)))
        self.touched = group
        return group

    def block(self, shape: Shape, dtype: DataType) -> Tensor:
        """Room in the arena."""
        return Tensor(Block("", math.prod(shape) * element_bytes(dtype)), View.contiguous(shape), dtype)

    # Views

    def viewed(self, value: V, change: Callable[[View], View | None]) -> V:
        def part(tensor: Tensor) -> Tensor:
            if view := change(tensor.view):
                return tensor.seen(view)
            return part(self.copied(tensor))  # any change works on a contiguous tensor

        return value.each(part)  # type: ignore[return-value]

    def reshape(self, value: V, shape: Sequence[int]) -> V:
        return self.viewed(value, lambda view: view.reshaped(shape))

    def transpose(self, value: V, perm: Sequence[int]) -> V:
        return self.viewed(value, lambda view: view.transposed(perm))

    def broadcast(self, value: V, shape: Shape) -> V:
        return self.viewed(value, lambda view: view.broadcast(shape))

    def slice(self, value: V, axis: int, kept: range) -> V:
        return self.viewed(value, lambda view: view.sliced(axis, kept))

    # Arithmetic

    def map(self, function: Callable[..., Expr], *operands: Value, dtype: DataType = DataType.FLOAT) -> Tensor:
        """Element by element, with broadcasting."""
        shape = common_shape(*(operand.shape for operand in operands))
        tensors = [self.broadcast(part, shape) for operand in operands for part in _parts(operand)]
        lead, exprs = self._join(tensors) or self._begin(tensors)
        assert isinstance(lead.source, Computed)
        given = iter(exprs)
        expr = function(*(_read(operand, [next(given) for _ in _parts(operand)]) for operand in operands))
        return Tensor(Computed(lead.source.group, expr, lead.source.frame), lead.view, dtype)

    def plain(self, value: Value) -> Tensor:
        return value if isinstance(value, Tensor) else self.map(lambda x: x, value)

    def reduce(self, op: str, value: Value, dtype: DataType = DataType.FLOAT) -> Tensor:
        """Along the last axis, which stays, with one element."""
        tensor = self.plain(value)
        if tensor.shape[-1] == 1:
            return self.map(lambda x: x, tensor, dtype=dtype)
        source = (tensor := self.in_rows(tensor)).source
        assert isinstance(source, Computed)
        self.touched, columns = source.group, tensor.shape[-1]
        rows = [tuple(Mode(size, stride // columns) for size, stride in axis) for axis in tensor.view.axes[:-1]]
        return Tensor(Computed(source.group, source.expr.reduce(op), (*source.frame[:-1], 1)), View((*rows, ())), dtype)

    def in_rows(self, value: Value) -> Tensor:
        """As a term of a group that goes through whole rows of it, and so can reduce them."""
        if isinstance(value, Tensor) and isinstance(source := value.source, Computed) and _can_lead(value):
            along = value.shape[-1] == source.frame[-1] and value.view.is_dense_along(-1)
            if along and not source.group.factors:
                return value
        lead, exprs = self._begin(_parts(value))
        assert isinstance(lead.source, Computed)
        return lead.source.group.result(_read(value, exprs), value.dtype)

    # Memory

    def stored(self, tensor: Tensor) -> Tensor:
        """In memory, in whatever order."""
        if not isinstance(source := tensor.source, Computed):
            return tensor
        if (key := (source, tensor.dtype)) not in self._stored:
            self._stored[key] = block = Block("", math.prod(source.frame) * element_bytes(tensor.dtype))
            source.group.store(source.expr, block, tensor.dtype, View.contiguous(source.frame))
        return Tensor(self._stored[key], tensor.view, tensor.dtype)

    def copied(self, tensor: Tensor) -> Tensor:
        """In the arena, and contiguous."""
        self.write(tensor, result := self.block(tensor.shape, tensor.dtype))
        return result

    def write(self, value: Value, into: Tensor) -> None:
        tensor, view = self.plain(value), None
        if tensor.dtype == DataType.INT64:
            tensor, into = tensor.in_halves(), into.in_halves()
        if isinstance(source := tensor.source, Computed) and _can_lead(tensor):
            view = into.view.in_frame(tensor.view, source.frame)
        if view is None:
            self.write(self._begin([tensor])[0], into)
            return
        assert isinstance(source, Computed)
        assert isinstance(into.source, Block)
        source.group.store(source.expr, into.source, into.dtype, view)

    def load(self, group: Group, tensor: Tensor, frame: Shape, beyond: Expr | None = None) -> Expr:
        """For a frame that only merges the tensor's axes."""
        return group.load(self.reshape(self.stored(tensor), frame), beyond)

    def _begin(self, tensors: Sequence[Tensor]) -> tuple[Tensor, list[Expr]]:
        """The first tensor as a term of a new group, and all their terms."""
        group = self.start(tensors[0].shape)
        exprs = [self.load(group, tensor, group.frame) for tensor in tensors]
        return group.result(exprs[0], tensors[0].dtype), exprs

    def _join(self, tensors: Sequence[Tensor]) -> tuple[Tensor, list[Expr]] | None:
        leads = [(tensor, tensor.source) for tensor in tensors if isinstance(tensor.source, Computed)]
        if not (leads := [(tensor, source) for tensor, source in leads if _can_lead(tensor)]):
            return None
        lead, source = max(leads, key=lambda pair: pair[1].group.turn)
        group, seen = source.group, list[Tensor | Expr]()
        for tensor in tensors:
            if (view := tensor.view.in_frame(lead.view, source.frame)) is None:
                return None
            if not isinstance(own := tensor.source, Computed) or own.group is not group:
                seen.append(tensor.seen(view))
            elif own.frame[-1] <= source.frame[-1] and view == View.contiguous(own.frame).broadcast(source.frame):
                seen.append(own.expr)
            else:
                return None
        if not _run_before(group, (writer for each in seen if isinstance(each, Tensor) for writer in _writers(each))):
            return None
        self.touched = group
        return lead, [each if isinstance(each, Expr) else group.load(self.stored(each)) for each in seen]


def _can_lead(tensor: Tensor) -> bool:
    source = tensor.source
    return isinstance(source, Computed) and not source.group.is_full and tensor.view.covers(math.prod(source.frame))


def _run_before(group: Group, others: Iterable[Group]) -> bool:
    """Brings forward those that are later, where what they need allows it."""
    for other in others:
        if other.turn >= group.turn:
            earliest = max((each.turn for each in other.needs), default=group.turn - 1)
            if other is group or not earliest < (turn := (earliest + group.turn) / 2) < group.turn:
                return False
            other.turn = turn
    return True


def _writers(tensor: Tensor) -> list[Group]:
    source = tensor.source
    return [source.group] if isinstance(source, Computed) else source.writers if isinstance(source, Block) else []


def _parts(value: Value) -> list[Tensor]:
    return value.parts if isinstance(value, Quantised) else [value]


def _read(value: Value, parts: Sequence[Expr]) -> Expr:
    if isinstance(value, Tensor):
        return parts[0]
    numbers = (parts[0] - parts[-1] if value.zero else parts[0]).to_float()
    return numbers * parts[1] if value.scale else numbers
