"""The table of calls that the team walks: for each step and thread a kernel, its operands' addresses and its tasks.

What depends on a call's sizes or on its arrays is left open, with the steps that work it out. The leader does that.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from workbench._arithmetic import ceil_div
from workbench.backends._memory import aligned
from workbench.backends.cpu._jit import Library
from workbench.backends.cpu._team import CALL, Job, Team
from workbench.backends.cpu.kernels.kernel import Kernel, Step
from workbench.graph._evaluator import OPS, Evaluator
from workbench.graph._sizes import alone, is_symbolic, least
from workbench.graph._sizing import Symbols

ABSOLUTE, ARENA = -2, -1  # any other base is one of the caller's arrays, by its number


class Word(NamedTuple):
    """One of a kernel's operands."""

    base: int
    offset: int
    each_image: int = 0  # bytes, where the batch goes through in turns


class _Entry(NamedTuple):
    """A number of the table."""

    fixed: int
    register: int | None = None  # that is added to it


class Table:
    def __init__(
        self,
        steps: Sequence[Step],
        words: Callable[[Step], list[list[Word]]],
        scratch: Callable[[Step], int],
        arrays: int,
        turns: tuple[int, int],
        library: Library,
        team: Team,
    ) -> None:
        """`words` gives those of each of a step's groups. `turns` is the batch, and the images in a turn."""
        self._library, self._team, self._sizes = library, team, Evaluator()
        self._image, self._arena, *self._arrays = (self._sizes.fresh() for _ in range(2 + arrays))
        batch, images = turns
        self._batch, self._images = self._sizes.of(batch), images
        shares = functools.cache(self._shares)

        calls, operands = list[_Entry](), list[_Entry]()
        for step in steps:
            starts = []
            for own in words(step):
                starts.append(8 * (len(CALL) * len(steps) * team.threads + len(operands)))
                symbols = (Word(ABSOLUTE, alone(each)) for each in step.kernel.group.symbols)  # type: ignore[arg-type]
                operands += map(self._address, (*own, *symbols))
            # In bands each thread has a group of its own. Otherwise they share the tasks of one.
            for thread, (kernel, further, *tasks) in enumerate(shares(step.kernel, step.schedule.band and len(starts))):
                own_scratch = self._sum(self._address(Word(ARENA, scratch(step))), further)
                calls += kernel, _Entry(starts[min(thread, len(starts) - 1)]), own_scratch, *tasks

        entries = [*calls, *operands]
        self._table = np.array([each.fixed for each in entries], np.int64)
        self._table[CALL.index("operands") : len(calls) : len(CALL)] += self._table.ctypes.data
        patches = [(at, *each) for at, each in enumerate(entries) if each.register is not None]
        program = [(list(OPS).index(op), *registers) for op, *registers in self._sizes.steps]
        self._registers, self.ticks = np.array(self._sizes.registers, np.int64), np.zeros(len(steps), np.int64)
        parts = self._registers, np.array(program, np.int64), np.array(patches, np.int64), self._table, self.ticks
        self._job, self._raw = Job(*parts, self._image, self._batch, images), self._registers.data

    @property
    def turns(self) -> int:
        """Of the last call, whose `ticks` are for each step."""
        return ceil_div(self._raw[self._batch], self._images)

    def run(self, symbols: Symbols, arena: int, arrays: Sequence[int]) -> None:
        """Hold the team's lock. `arrays` are addresses."""
        registers = self._raw
        for name, at in self._sizes.symbols.items():
            registers[at] = symbols[name]
        for at, address in enumerate((arena, *arrays), self._arena):
            registers[at] = address
        self._team.run(self._job)

    def _address(self, word: Word) -> _Entry:
        entry = self._entry(word.offset)
        if word.base != ABSOLUTE:
            entry = self._sum(entry, _Entry(0, self._arena if word.base == ARENA else self._arrays[word.base]))
        if word.each_image:
            entry = self._sum(entry, _Entry(0, self._sizes.apply("*", self._image, self._sizes.of(word.each_image))))
        return entry

    def _shares(self, kernel: Kernel, bands: int | None) -> list[list[_Entry]]:
        """For each thread: the code, how far along its scratch is, and its first task and its last's end."""
        threads, rows = range(self._team.threads), list[list[_Entry]]()
        for form in reversed(kernel.forms):
            tasks, code = form.tasks, self._library.address(form.symbol)
            sharing = 1 if bands else least(form.worth_sharing, 1) * (len(threads) - 1) + 1
            # Rounding up gives the leader a lone task.
            cuts = [least((tasks * share + sharing - 1) // sharing, tasks) for share in range(len(threads) + 1)]
            spans = [(0, tasks * (at < bands)) if bands else cuts[at : at + 2] for at in threads]
            own = [[*map(self._entry, (code, at * aligned(4 * form.scratch), *spans[at]))] for at in threads]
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
