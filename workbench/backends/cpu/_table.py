"""The table of calls that the team walks: for each step and thread a kernel, its operands' addresses and its tasks.

It is written down once, in terms of the symbolic sizes, and worked out whenever a call has other ones.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from workbench.backends._memory import aligned
from workbench.backends.cpu._jit import Library
from workbench.backends.cpu._team import CALL, Team
from workbench.backends.cpu.kernels.kernel import Kernel, Step
from workbench.graph._sizes import Evaluator, alone
from workbench.graph._sizing import Symbols

ABSOLUTE, ARENA = -2, -1  # any other base is one of the caller's arrays, by its number


class Word(NamedTuple):
    """One of a kernel's operands."""

    base: int
    offset: int
    each_image: int = 0  # bytes, where the batch goes through in turns


class Table:
    def __init__(
        self,
        steps: Sequence[Step],
        words: Callable[[Step], list[list[Word]]],
        scratch: Callable[[Step], int],
        turns: tuple[int, int],
        library: Library,
        team: Team,
    ) -> None:
        """`words` gives those of each of a step's groups. `turns` is the batch, and the images in a turn."""
        self._team, threads = team, team.threads
        kernels = {kernel: at for at, kernel in enumerate(dict.fromkeys(step.kernel for step in steps))}
        self._forms = [[(library.address(x.symbol), [n for _, n in x.needs]) for x in each.forms] for each in kernels]
        self._kernels = np.array([kernels[step.kernel] for step in steps], np.intp)

        # In bands each thread has a group of its own. Otherwise they share the tasks of one.
        every, self._starts = list[Word](), np.zeros((len(steps), threads), np.int64)
        for at, step in enumerate(steps):
            for thread, own in enumerate(words(step)):
                self._starts[at, thread:] = 8 * len(every)
                every += [*own, *(Word(ABSOLUTE, alone(each)) for each in step.kernel.group.symbols)]  # type: ignore[arg-type]
        self._bands = np.array([len(step.groups) * bool(step.schedule.band) for step in steps], np.int64)[:, None]
        self._bases, self._each_image = np.array([(x.base, x.each_image) for x in every], np.int64).reshape(-1, 2).T

        of_forms = [size for each in kernels for form in each.forms for size in _sizes_of(form)]
        parts = [x.offset for x in every], [*map(scratch, steps)], turns, of_forms
        self._evaluate, self._cuts = Evaluator([x for part in parts for x in part]), np.cumsum([*map(len, parts[:-1])])
        self._made_for: tuple[Symbols, int] | None = None
        self.turns = 0

    def run(self, symbols: Symbols, arena: int, arrays: Sequence[int]) -> None:
        """Hold the team's lock. `arrays` are addresses."""
        if self._made_for != (symbols, arena):
            self._made_for = None
            self._work_out(symbols, arena)
            self._made_for = symbols, arena
        for at, base, offset in self._outside:
            self._raw[at] = arrays[base] + offset
        self._run()

    @property
    def spent(self) -> np.ndarray:
        """The ticks of each step in the last call."""
        return np.diff(self._ticks).reshape(self.turns, -1).sum(axis=0)

    def _work_out(self, symbols: Symbols, arena: int) -> None:
        offsets, scratch, (batch, images), of_forms = np.split(self._evaluate(symbols), self._cuts)
        numbers, chosen = iter(of_forms.tolist()), []
        for forms in self._forms:
            found = [(address, [next(numbers) for _ in range(3 + len(needs))], needs) for address, needs in forms]
            chosen.append(next((at, *own[:3]) for at, own, needs in found if all(map(int.__ge__, own[3:], needs))))
        address, tasks, worth, each_scratch = np.array(chosen, np.int64).reshape(-1, 4)[self._kernels].T[..., None]

        thread = np.arange(self._team.threads)
        sharing = np.where((self._bands > 0) | (worth == 0), 1, np.clip(tasks, 1, len(thread)))
        share = np.where(thread < self._bands, 0, np.minimum(thread, sharing))
        calls = np.zeros(self._starts.shape, CALL)
        calls["kernel"], calls["scratch"] = address, arena + scratch[:, None] + thread * each_scratch
        calls["first"], calls["stop"] = share * tasks // sharing, np.minimum(share + 1, sharing) * tasks // sharing

        # Turns differ only in their part of the caller's arrays. If they do not divide the batch, the last overlaps.
        firsts = np.minimum(np.arange(0, batch, images), batch - images)
        words = (offsets + arena * (self._bases == ARENA) + firsts[:, None] * self._each_image).ravel()
        bases = np.tile(self._bases, len(firsts))
        (outside,) = np.nonzero(bases >= 0)
        self._outside = list(zip(outside.tolist(), bases[outside].tolist(), words[outside].tolist(), strict=True))
        calls["operands"] = words.ctypes.data + self._starts
        self._calls = np.tile(calls, (len(firsts), 1))
        self._calls["operands"] += 8 * len(offsets) * np.arange(len(firsts)).repeat(len(calls))[:, None]
        self.turns, self._ticks = len(firsts), np.zeros(len(self._calls) + 1, np.int64)
        self._raw, self._run = words.data, self._team.runner(self._calls, self._ticks)


def _sizes_of(form: Kernel) -> list[int]:
    return [form.tasks, form.worth_sharing, aligned(4 * form.scratch), *(size for size, _ in form.needs)]
