"""The table of calls that the team walks: for each step and thread a kernel, its operands' addresses and its tasks.

What depends on a call's sizes or on addresses that are not yet known is left open, with the steps that work it out.
The leader does that.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from workbench.backends._memory import aligned
from workbench.backends._packing import Packing
from workbench.backends.cpu._team import CALL, Job
from workbench.backends.cpu.kernels.kernel import Kernel, Step
from workbench.graph._evaluator import OPS, Evaluator
from workbench.graph._sizes import alone, is_symbolic, least
from workbench.lower._places import Lookup


class Block(enum.Enum):
    ARENA = enum.auto()
    TABLE = enum.auto()


class Routine(NamedTuple):
    symbol: str


Base = Block | Routine | Packing | Lookup | str  # what has an address. A name is that of one of the caller's arrays


class Word(NamedTuple):
    """One of a kernel's operands."""

    base: Base
    offset: int = 0
    each_image: int = 0  # bytes, where the batch goes through in turns


class _Entry(NamedTuple):
    """A number of the table."""

    fixed: int
    register: int | None = None  # that is added to it


class Table:
    """Before its `job` is run, the registers of the `bases` and the `symbols` must be set."""

    def __init__(
        self,
        steps: Sequence[Step],
        words: Callable[[Step], list[list[Word]]],
        scratch: Callable[[Step], int],
        turns: tuple[int, int],
        threads: int,
        known: Callable[[Base], int | None],
    ) -> None:
        """`words` gives those of each of a step's groups. `turns` is the batch, and the images in a turn."""
        self._threads, self._known, self._sizes = threads, known, Evaluator()
        self.bases, self.symbols = dict[Base, int](), self._sizes.symbols
        self._image, (batch, images) = self._sizes.fresh(), turns
        batch_register, shares = self._sizes.of(batch), functools.cache(self._shares)

        calls, operands = list[_Entry](), list[_Entry]()
        for step in steps:
            starts = []
            for own in words(step):
                starts.append(self._address(Word(Block.TABLE, 8 * (len(CALL) * len(steps) * threads + len(operands)))))
                operands += map(self._address, own)
                operands += (self._entry(alone(each)) for each in step.kernel.group.symbols)  # type: ignore[arg-type]
            # In bands each thread has a group of its own. Otherwise they share the tasks of one.
            for thread, (kernel, further, *tasks) in enumerate(shares(step.kernel, step.schedule.band and len(starts))):
                own_scratch = self._sum(self._address(Word(Block.ARENA, scratch(step))), further)
                calls += kernel, starts[min(thread, len(starts) - 1)], own_scratch, *tasks

        entries = [*calls, *operands]
        patches = [(at, *each) for at, each in enumerate(entries) if each.register is not None]
        program = [(list(OPS).index(op), *registers) for op, *registers in self._sizes.steps]
        words_of = functools.partial(np.array, dtype=np.int64)
        self.job = Job(
            registers=words_of(self._sizes.registers),
            program=words_of(program),
            patches=words_of(patches),
            table=words_of([each.fixed for each in entries]),
            ticks=np.zeros(len(steps), np.int64),
            image=self._image,
            batch=batch_register,
            images=images,
        )

    def _address(self, word: Word) -> _Entry:
        if (address := self._known(word.base)) is None and word.base not in self.bases:
            self.bases[word.base] = self._sizes.fresh()
        base = _Entry(0, self.bases[word.base]) if address is None else _Entry(address)
        entry = self._sum(self._entry(word.offset), base)
        if word.each_image:
            entry = self._sum(entry, _Entry(0, self._sizes.apply("*", self._image, self._sizes.of(word.each_image))))
        return entry

    def _shares(self, kernel: Kernel, bands: int | None) -> list[list[_Entry]]:
        """For each thread: the code, how far along its scratch is, and its first task and its last's end."""
        threads, rows = range(self._threads), list[list[_Entry]]()
        for form in reversed(kernel.forms):
            tasks, code = form.tasks, self._address(Word(Routine(form.symbol)))
            sharing = 1 if bands else least(form.worth_sharing, 1) * (len(threads) - 1) + 1
            # Rounding up gives the leader a lone task.
            cuts = [least((tasks * share + sharing - 1) // sharing, tasks) for share in range(len(threads) + 1)]
            spans = [(0, tasks * (at < bands)) if bands else cuts[at : at + 2] for at in threads]
            own = [[code, *map(self._entry, (at * aligned(4 * form.scratch), *spans[at]))] for at in threads]
            pairs = zip(own, rows, strict=True)
            rows = [[self._if_met(form, *pair) for pair in zip(*each, strict=True)] for each in pairs] if rows else own
        return rows

    def _if_met(self, form: Kernel, then: _Entry, otherwise: _Entry) -> _Entry:
        sizes, (x, y) = self._sizes, (self._register(each) for each in (then, otherwise))
        gain = sizes.apply("+", x, sizes.apply("*", y, sizes.of(-1)))
        for size, fewest in form.needs:
            gain = sizes.apply("*", gain, sizes.of(least(size // fewest, 1)))
        return _Entry(0, sizes.apply("+", y, gain))

    def _entry(self, size: int) -> _Entry:
        return _Entry(0, self._sizes.of(size)) if is_symbolic(size) else _Entry(int(size))

    def _sum(self, a: _Entry, b: _Entry) -> _Entry:
        if a.register is None or b.register is None:
            return _Entry(a.fixed + b.fixed, b.register if a.register is None else a.register)
        return _Entry(a.fixed + b.fixed, self._sizes.apply("+", a.register, b.register))

    def _register(self, entry: _Entry) -> int:
        fixed = self._sizes.of(entry.fixed)
        return fixed if entry.register is None else self._sizes.apply("+", entry.register, fixed)
