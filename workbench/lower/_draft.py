"""A group, while nodes may still join it."""

from __future__ import annotations

from onnx_ir import DataType

from workbench.lower._formula import LOAD, Expr, Formula, Term, element_for
from workbench.lower._places import Place
from workbench.lower._program import Access, Anchor, Group, Stop, Store
from workbench.lower._view import Shape, View


class Draft:
    def __init__(self, shape: Shape, frame: Shape, turn: float) -> None:
        self.shape, self.frame = shape, frame
        self.turn = turn  # groups run in the order of their turns
        self.anchor: Anchor | None = None
        self.formula, self.stores = Formula(), list[Store]()
        self.needs: set[Draft] = set()
        self.name, self.nodes = "", list[str]()  # the node that began it, and all that it stands for
        self.stops: dict[Stop, None] = {}
        self._declared: dict[int, DataType] = {}
        self._operands: list[tuple[Place, Access]] = []
        self._loads: dict[tuple[Place, Access, tuple[int, ...]], Expr] = {}

    def operand(self, place: Place, dtype: DataType, view: View) -> int:
        """Each use has its own, since a backend may want each in another form."""
        self._operands.append((place, Access(dtype, view)))
        return len(self._operands) - 1

    def load(self, place: Place, dtype: DataType, view: View, beyond: Expr | None) -> Expr:
        further = () if beyond is None else (beyond.index,)
        if (key := (place, Access(dtype, view), further)) not in self._loads:
            self._loads[key] = self.formula.add(
                Term(LOAD, element_for(dtype), further, self.operand(place, dtype, view))
            )
        return self._loads[key]

    def store(self, expr: Expr, place: Place, dtype: DataType, view: View) -> None:
        self.stores.append(Store(self.operand(place, dtype, view), expr.index))

    def declare(self, expr: Expr, dtype: DataType) -> None:
        """The graph's type for a term of floats, in which a backend may store it. Equal terms may have two."""
        self._declared[expr.index] = dtype if self._declared.get(expr.index, dtype) == dtype else DataType.FLOAT

    def finished(self, name: str) -> Group:
        places, operands = zip(*self._operands, strict=True)
        terms, stores = tuple(self.formula.terms), tuple(self.stores)
        nodes, stops = tuple(self.nodes), tuple(self.stops)
        return Group(self.frame, self.anchor, terms, stores, operands, places, name, nodes, stops, self._declared)
