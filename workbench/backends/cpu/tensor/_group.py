"""Nodes that will be one kernel."""

from __future__ import annotations

import math

from onnx_ir import DataType

from workbench.backends.cpu._target import Target
from workbench.backends.cpu.tensor._formula import REDUCE, Access, Expr, Formula, Store, Term
from workbench.backends.cpu.tensor._kernel import TensorKernel
from workbench.backends.cpu.tensor._product import Factors, Product
from workbench.backends.cpu.tensor._rows import Rows
from workbench.backends.cpu.tensor._tensors import Block, Computed, Place, Tensor
from workbench.backends.cpu.tensor._view import Shape, View

_MOST_TERMS = 400


class Group:
    def __init__(self, shape: Shape, frame: Shape, turn: float) -> None:
        self.shape, self.frame = shape, frame
        self.turn = turn  # groups run in the order of their turns
        self.formula, self.stores = Formula(), list[Store]()
        self.factors: Factors | None = None
        self.operands: dict[Place, int] = {}
        self.needs: set[Group] = set()
        self.name, self.nodes = "", list[str]()  # the node that began it, and all that it stands for

    @property
    def is_full(self) -> bool:
        return len(self.formula.terms) > _MOST_TERMS

    def result(self, expr: Expr, dtype: DataType) -> Tensor:
        return Tensor(Computed(self, expr, self.frame), View.contiguous(self.shape), dtype)

    def reads(self, place: Place, dtype: DataType, view: View) -> Access:
        self.needs.update(place.writers if isinstance(place, Block) else ())
        return self._access(place, dtype, view)

    def load(self, tensor: Tensor, beyond: Expr | None = None) -> Expr:
        """Of a tensor in memory, seen in the frame."""
        is_float = tensor.dtype == DataType.FLOAT
        if isinstance(tensor.source, float):
            return self.formula.constant(tensor.source, is_float)
        assert isinstance(tensor.source, Place)
        access = self.reads(tensor.source, tensor.dtype, tensor.view)
        return self.formula.add(Term("load", is_float, (beyond.index,) if beyond else (), access))

    def store(self, expr: Expr, block: Block, dtype: DataType, view: View) -> None:
        self.stores.append(Store(self._access(block, dtype, view), expr.index))
        block.writers.append(self)

    def kernel(self, target: Target, threads: int) -> TensorKernel:
        terms, stores, frame = tuple(self.formula.terms), tuple(self.stores), self.frame
        if self.factors:
            return Product(target, threads, frame, len(self.operands), terms, stores, self.factors)
        if not any(term.op == REDUCE for term in terms):
            frame = self._longest_rows()
            terms = tuple(t._replace(data=_in_frame(t.data, frame)) if t.op == "load" else t for t in terms)
            stores = tuple(store._replace(access=_in_frame(store.access, frame)) for store in stores)
        return Rows(target, threads, frame, len(self.operands), terms, stores)

    def _access(self, place: Place, dtype: DataType, view: View) -> Access:
        return Access(self.operands.setdefault(place, len(self.operands)), dtype, view)

    def _longest_rows(self) -> Shape:
        """A row takes in as many of the last axes as every operand can go through at one stride."""
        views = [term.data.view for term in self.formula.terms if term.op == "load"]
        views += [store.access.view for store in self.stores]
        for axis in range(len(self.shape)):
            frame = 1, math.prod(self.shape[:axis]), math.prod(self.shape[axis:])
            if all((seen := view.reshaped(frame)) and len(seen.axes[-1]) <= 1 for view in views):
                return frame
        return self.frame


def _in_frame(access: Access, frame: Shape) -> Access:
    view = access.view.reshaped(frame)
    assert view is not None
    return access._replace(view=view)
