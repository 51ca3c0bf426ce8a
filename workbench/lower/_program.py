"""A Program: groups that run one after another. A group is an anchor, if it has one, and a formula on its results."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from onnx_ir import DataType

from workbench._errors import WorkbenchError
from workbench.graph._sizes import Unknown, unknowns_in
from workbench.graph._sizing import Symbols, at_sizes
from workbench.graph._window import Axis, Spread
from workbench.lower._appends import Append
from workbench.lower._formula import ANCHOR, BATCH, COLUMN, COUNT, LOAD, REDUCE, ROW, Term, needed
from workbench.lower._places import Buffer, Place
from workbench.lower._view import Shape, View

Window = tuple[Axis, Axis]  # down and across. A map of one dimension is one row


class Access(NamedTuple):
    dtype: DataType
    view: View


class Store(NamedTuple):
    operand: int
    term: int


class Stop(NamedTuple):
    """Why a result goes to memory: a node that could not join its group."""

    node: str
    why: str  # the rest of a sentence about the node

    def __str__(self) -> str:
        return f"{self.node!r} {self.why}"


@dataclass(frozen=True)
class Weight:
    """(numbers - zero) * scale. Each is an operand of the group, seen as [batch, inner, column]."""

    numbers: int
    scale: int | None = None  # only if it changes along the inner axis. Otherwise the formula applies it
    zero: int | None = None
    group: int | None = None  # how far along the inner axis those two hold, if not all the way
    constant: bool = False  # the numbers are the whole of one constant, and so can be arranged beforehand
    block: int = 0  # if it is sparse: the columns that share their zeros
    constant_scale: bool = False  # the same of its scales, with one for each group

    def by_group(self, view: View) -> View | None:
        """Of its scale, as [batch, group, column]."""
        batch, depth, columns = view.shape
        apart = view.reshaped((batch, depth // (self.group or depth), self.group or depth, columns))
        return apart and View((*apart.axes[:2], apart.axes[3]), apart.offset)

    @property
    def format(self) -> str:
        return "dense" if not self.block else "CSR" if self.block == 1 else f"blocks of {self.block}"


@dataclass(frozen=True)
class Contraction:
    """MatMul, Gemm and Conv: the sums of (source - zero) * weight along an inner axis.

    They are int32 if the source has integers and the weight no scale. The source is [batch, row, inner]. With a window
    it is [image, y, x, channel], and the weight is [group, (channel, y, x), column of the group].
    """

    source: int
    weight: Weight
    zero: int | None = None  # [batch, row, 1], or with a window [image, pixel, channel]
    window: Window | None = None
    padded: tuple[Axis, ...] = ()  # if the source's rows are windows, a tap after another, and its padding is `zero`
    of_tokens: bool = False  # the source's rows are those of sequences


@dataclass(frozen=True)
class Pool:
    """The sum or the maximum of each window of [image, y, x, channel], less its padding.

    Bytes give int32: the sum of (source - zero), or the number that is the largest once it is scaled.
    """

    source: int
    window: Window
    op: str
    zero: int | None = None  # both as the group's frame, though they do not vary
    scale: int | None = None


@dataclass(frozen=True)
class Opaque:
    """An operator that a backend has its own code for."""

    sources: tuple[int | None, ...]
    shape: Shape
    code: Any
    attributes: Mapping[str, Any] = field(hash=False)


@dataclass(frozen=True)
class Scan:
    """The sum of each row so far. Its source is seen as the group's frame."""

    source: int
    exclusive: bool  # of the element itself


Anchor = Contraction | Pool | Scan | Opaque


@dataclass(frozen=True)
class Group:
    """Equal groups do the same work, wherever their operands are. So they can share their code."""

    frame: Shape
    anchor: Anchor | None
    terms: tuple[Term, ...]
    stores: tuple[Store, ...]
    operands: tuple[Access, ...]
    places: tuple[Place, ...] = field(compare=False, repr=False)  # of the operands
    name: str = field(compare=False, repr=False)
    nodes: tuple[str, ...] = field(default=(), compare=False, repr=False)
    stops: tuple[Stop, ...] = field(default=(), compare=False, repr=False)
    declared: Mapping[int, DataType] = field(default_factory=dict, compare=False, repr=False)  # see `Draft.declare`

    @property
    def window(self) -> Window | None:
        return getattr(self.anchor, "window", None)

    @property
    def multiplies_integers(self) -> bool:
        return isinstance(self.anchor, Contraction) and self.operands[self.anchor.source].dtype.is_integer()

    @property
    def is_depthwise(self) -> bool:
        if not isinstance(anchor := self.anchor, Contraction) or not anchor.window:
            return False
        groups, _, outputs = self.view(anchor.weight.numbers).shape
        return (groups, outputs) == (self.view(anchor.source).shape[-1], 1) and not isinstance(anchor.window[1], Spread)

    @property
    def only_copies(self) -> bool:
        return not self.anchor and len(self.live) == 1 and not self.keeps_its_frame

    @property
    def only_transposes(self) -> bool:
        """Whether all that it does is put elements in another order."""
        return self.only_copies and not all(view.is_in_order for _, view in self.operands)

    @functools.cached_property
    def live(self) -> list[int]:
        """The terms that its stores need."""
        return needed(self.terms, [store.term for store in self.stores])

    @property
    def reduces(self) -> bool:
        """A result with one number for each row counts, even if it has no need of its reduction."""
        narrow = any(self.view(operand).shape != self.frame for operand in self.stored)
        return narrow or any(self.terms[index].op == REDUCE for index in self.live)

    @property
    def loaded(self) -> list[int]:
        """The operands that the formula reads."""
        return [self.terms[index].data for index in self.live if self.terms[index].op == LOAD]

    @property
    def stored(self) -> list[int]:
        return [store.operand for store in self.stores]

    @property
    def gathers(self) -> bool:
        """Whether it reads at offsets that it computes."""
        return any(term.op == LOAD and term.operands for term in self.terms)

    @property
    def counts(self) -> bool:
        return any(term.op == COUNT for term in self.terms)

    @property
    def keeps_its_frame(self) -> bool:
        """Whether it would compute something else in another."""
        return self.reduces or self.gathers or self.counts

    @functools.cached_property
    def symbols(self) -> list[Unknown]:
        """That its sizes follow from."""
        in_views = (size for _, view in self.operands for mode in view.modes for size in mode)
        unknowns = unknowns_in([*self.frame, *in_views, *(term.data for term in self.terms)])
        return sorted(each for each in unknowns if not each.op)

    @functools.cached_property
    def variation(self) -> list[tuple[int, ...]]:
        """For each term, the axes whose loops it must stay inside."""
        own, axes = {ANCHOR: (BATCH, ROW, COLUMN), COUNT: (COLUMN,), REDUCE: (BATCH, ROW)}, list[tuple[int, ...]]()
        for term in self.terms:
            loaded = {axis for axis in range(3) if term.op == LOAD and self.view(term.data).varies_along(axis)}
            axes.append(own.get(term.op) or tuple(sorted(loaded.union(*(axes[each] for each in term.operands)))))
        return axes

    def view(self, operand: int) -> View:
        return self.operands[operand].view

    def seeing(self, views: Mapping[int, View], **changes: Any) -> Group:
        operands = tuple(Access(each.dtype, views.get(at, each.view)) for at, each in enumerate(self.operands))
        return replace(self, operands=operands, **changes)

    def using(self, operand: int, place: Place, view: View) -> Group:
        return self.seeing({operand: view}, places=(*self.places[:operand], place, *self.places[operand + 1 :]))

    def reframed(self, frame: Shape, change: Callable[[View], View | None]) -> Group | None:
        """With this change to each of the formula's views, if it can be made."""
        views = {operand: change(self.view(operand)) for operand in (*self.loaded, *self.stored)}
        found = {operand: view for operand, view in views.items() if view}
        return self.seeing(found, frame=frame) if len(found) == len(views) else None


@dataclass(frozen=True)
class IndexCheck:
    """Indices are looked at before a program runs, or if it computes them, afterwards. Kernels only clamp them."""

    node: str
    place: Place
    sizes: Shape  # of the axes that they pick along

    def __call__(self, indices: np.ndarray, symbols: Symbols) -> None:
        sizes = np.array([at_sizes(size, symbols) for size in self.sizes])
        rows = indices.reshape(-1, len(sizes))
        if (wrong := (rows < -sizes) | (rows >= sizes)).any():
            size = sizes[np.nonzero(wrong)[1][0]]
            raise WorkbenchError(f"The node '{self.node}' was given the index {rows[wrong][0]}, for an axis of {size}.")


@dataclass(frozen=True)
class Program:
    groups: tuple[Group, ...]
    inputs: tuple[Buffer, ...]
    checks: tuple[IndexCheck, ...]
    appends: tuple[Append, ...]
    limits: Mapping[int, int]  # of the symbolic lengths of integer sums
    cuts: dict[int, Program | None] = field(default_factory=dict, init=False, compare=False, repr=False)  # by images
