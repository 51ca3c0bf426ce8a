"""Element-wise chains and reductions: a row at a time, in as many sweeps as its reductions need."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from workbench.backends.cpu._builder import Int, Ptr, Var, Vec
from workbench.backends.cpu.tensor._formula import BATCH, COLUMN, REDUCE, ROW, needed, variation
from workbench.backends.cpu.tensor._kernel import TensorKernel, split_evenly
from workbench.backends.cpu.tensor._scope import Scope, combine

_PIECE = 256  # vectors. Threads share a longer row, if nothing reduces it
_COSTLY, _MOST_KEPT = 12, 2**15  # a result of so many terms is kept for the later sweeps, up to so many floats in all


@dataclass(frozen=True)
class Rows(TensorKernel):
    @property
    def label(self) -> str:
        return "reduction" if self._reductions else "element-wise" if self._computes else "copy"

    @property
    def transposes(self) -> bool:
        if self._computes:
            return False
        accesses = self.terms[0].data, *(store.access for store in self.stores)
        return not all(_is_in_order(access.view.modes) for access in accesses)

    def emit(self, scope: Scope, part: Int) -> None:
        b, (_, rows, columns) = scope.b, self.frame
        along = [store for store in self.stores if store.access.view.axes[COLUMN]]
        roots, vectors = [store.term for store in along], -(-columns // self.lanes)
        pieces, length = split_evenly(vectors, vectors if self._reductions else _PIECE)
        kept = {index: b.scratch(columns) for index in self._worth_keeping([*self._reductions, roots])}

        scope.hoist([store.term for store in self.stores], BATCH, ROW, COLUMN)
        for unit in self.share(part, rows * pieces):
            row, ready = scope.at(ROW, unit // pieces), dict[int, Ptr]()
            for reductions in self._reductions:
                self._reduce(row, reductions, kept, ready)
            for store in self.stores:
                if store not in along:
                    row.store(store)
            row.hoist(roots, COLUMN)
            first = unit % pieces * length
            for vector in b.range(first, b.min(first + length, vectors)) if along else ():
                here = _recalling(row.at(COLUMN, self._column(vector)), ready)
                for store in along:
                    here.store(store)

    def _column(self, vector: Int) -> Int:
        column, columns = vector * self.lanes, self.frame[COLUMN]
        return vector.b.min(column, columns - self.lanes) if columns % self.lanes else column

    def _reduce(self, row: Scope, reductions: Sequence[int], kept: Mapping[int, Ptr], ready: dict[int, Ptr]) -> None:
        terms = {index: self.terms[index] for index in reductions}
        row.hoist([term.operands[0] for term in terms.values()], COLUMN)
        neutral = {index: self._neutral(row, index) for index in reductions}
        totals = {index: Var(neutral[index]) for index in reductions}
        for here, fresh in self._sweep(row):
            _recalling(here, ready)
            for index, term in terms.items():
                value = here[term.operands[0]].shuffle(neutral[index], fresh)
                totals[index].set(combine(term.data, totals[index].get(), value))
            computed = {index: place for index, place in kept.items() if index in here.known and index not in ready}
            for index, place in computed.items():
                (place + here.index[COLUMN]).store(here[index])
        ready |= computed
        for index, term in terms.items():
            row.known[index] = _folded(term.data, totals[index].get(), neutral[index]).repeated(self.lanes)

    def _sweep(self, row: Scope) -> Iterator[tuple[Scope, list[int]]]:
        """Each vector, with the lanes that no earlier one had. The others point past its end."""
        lanes, columns = self.lanes, self.frame[COLUMN]
        for column in row.b.range(0, columns - lanes + 1, lanes):
            yield row.at(COLUMN, column), list(range(lanes))
        if seen := -columns % lanes:
            yield row.at(COLUMN, columns - lanes), [lanes] * seen + list(range(seen, lanes))

    def _neutral(self, row: Scope, index: int) -> Vec:
        term = self.terms[index]
        if not term.is_float:
            return row.b.integers({"add": 0, "at least": -(2**31), "at most": 2**31 - 1}[term.data], self.lanes)
        return row.b.floats({"add": 0, "at least": -math.inf, "at most": math.inf}[term.data], self.lanes)

    @property
    def _computes(self) -> bool:
        return len(self.terms) > 1 or self.terms[0].op != "load"

    @functools.cached_property
    def _reductions(self) -> list[list[int]]:
        """By sweep. Those that do not depend on each other share one."""
        depth: list[int] = []
        for term in self.terms:
            depth.append(max((depth[operand] for operand in term.operands), default=0) + (term.op == REDUCE))
        live = [at for at in needed(self.terms, [store.term for store in self.stores]) if self.terms[at].op == REDUCE]
        return [[at for at in live if depth[at] == sweep] for sweep in sorted({depth[at] for at in live})]

    def _worth_keeping(self, sweeps: Sequence[Sequence[int]]) -> list[int]:
        """The costly terms that two sweeps need, such as a softmax's exponentials."""
        fixed = {index for index, axes in enumerate(variation(self.terms)) if COLUMN not in axes}
        earlier, kept = set[int](), set[int]()
        for roots in sweeps:
            starts = [self.terms[root].operands[0] if self.terms[root].op == REDUCE else root for root in roots]
            fresh = needed(self.terms, starts, fixed | earlier)
            reused = earlier.intersection([*starts, *(at for index in fresh for at in self.terms[index].operands)])
            kept |= {index for index in reused if len(needed(self.terms, [index], fixed | kept)) >= _COSTLY}
            earlier.update(fresh)
        return sorted(kept)[: _MOST_KEPT // self.frame[COLUMN]]


def _recalling(here: Scope, ready: Mapping[int, Ptr]) -> Scope:
    for index, place in ready.items():
        vector = (place + here.index[COLUMN]).load(here.lanes)
        here.known[index] = vector if here.terms[index].is_float else vector.as_integers()
    return here


def _folded(op: str, vector: Vec, neutral: Vec) -> Vec:
    """All lanes into the first."""
    lanes = count = vector.lanes
    while count > 1:
        half = -(-count // 2)
        upper = vector.shuffle(neutral, [*range(half, count), *[lanes] * (lanes - count + half)])
        vector, count = combine(op, vector, upper), half
    return vector


def _is_in_order(modes: Sequence[tuple[int, int]]) -> bool:
    strides = [abs(stride) for _, stride in modes if stride]
    return strides == sorted(strides, reverse=True)
