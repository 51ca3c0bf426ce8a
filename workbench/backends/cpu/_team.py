"""The threads that run a table of steps.

The caller leads. For each step it posts each helper's call to its slot, runs its own, and then takes back
any that is still unclaimed. So it never waits for a helper that has not started: one that is asleep,
descheduled, or lost in a fork only costs speed. Helpers are Python threads that spin in native code, without
the GIL, and go back to sleep soon after the last call.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
import weakref
from dataclasses import dataclass

import numpy as np

from workbench._arithmetic import ceil_div
from workbench._forks import new_lock
from workbench.backends._memory import allocate
from workbench.backends.cpu._jit import define
from workbench.backends.cpu._objects import Unit, link
from workbench.backends.cpu._target import Target
from workbench.graph._evaluator import OPS
from workbench.loops._builder import Builder
from workbench.loops._ir import INDEX, Code, Index, Pointer, Statement, Value, Variable

# A kernel's address and its arguments. The table has one for each step and thread.
CALL = ("kernel", "operands", "scratch", "first", "stop")

_WORDS = len(CALL)
SLOT = 16  # words, so that no two slots share a cache line. Slot 0 says whether a call is under way.
_STATE, _CALL = range(2)
_IDLE, _POSTED, _TAKEN = range(3)
_WHOLE_SYSTEM = 15  # what ARM's barrier takes. It stands for x86's pause, since `yield` does nothing on most cores
_SPINS = 2**14  # about half a millisecond


class Team:
    def __init__(self, target: Target, threads: int) -> None:
        self.target, self.threads = target, threads
        self.lock = new_lock()  # one call at a time: it guards the slots and the arenas
        self._slots = allocate(8 * SLOT * threads)
        self._slots_address = self._slots.ctypes.data
        self._driver = _driver(target)
        self._helpers = [_Helper(self._driver, self._slots, part) for part in range(1, threads)]
        weakref.finalize(self, _dismiss, self._helpers).atexit = False

    def run(self, job: Job) -> None:
        """Hold `lock`."""
        for helper in self._helpers:
            helper.wake()
        self._driver.lead(job.address, self._slots_address, self.threads)


class Job:
    """A table of calls to walk, once for each turn of a batch. Before each, a program fills in what is open in it.

    program: rows of an `Evaluator`'s op, and the registers of its result and its operands.
    patches: rows of a place in the table, a number, and a register to add to that.
    ticks:   gets the time that each step took, by the processor's counter.
    image, batch: the registers for a turn's first image, and for how many there are in all.

    The leader gets the addresses of its `arrays`, and then its `counts`.
    """

    def __init__(
        self,
        registers: np.ndarray,
        program: np.ndarray,
        patches: np.ndarray,
        table: np.ndarray,
        ticks: np.ndarray,
        image: int,
        batch: int,
        images: int,
    ) -> None:
        self.arrays = registers, program, patches, table, ticks
        self.registers, self.table, self.ticks = registers, table, ticks
        self._batch, self._images = batch, images
        self.counts = len(program), len(patches), len(self.ticks), image, batch, images
        self._words = np.array([*(array.ctypes.data for array in self.arrays), *self.counts], np.int64)
        self.address = self._words.ctypes.data

    @property
    def turns(self) -> int:
        """Of the last call."""
        return ceil_div(int(self.registers[self._batch]), self._images)


class _Helper(threading.Thread):
    def __init__(self, driver: _Driver, slots: np.ndarray, part: int) -> None:
        super().__init__(name=f"workbench-helper-{part}", daemon=True)
        self._driver, self._slots, self._part = driver, slots, part
        self._asleep = threading.Lock()
        self._asleep.acquire()
        self.dismissed = False
        self.start()

    def wake(self) -> None:
        if self._asleep.locked():
            self._asleep.release()

    def run(self) -> None:
        while self._asleep.acquire() and not self.dismissed:
            self._driver.serve(self._slots.ctypes.data, self._part)


def _dismiss(helpers: list[_Helper]) -> None:
    for helper in helpers:
        helper.dismissed = True
        helper.wake()


class _Driver:
    def __init__(self, target: Target) -> None:
        define(name := _give_way(target), ctypes.cast(_system()[name], ctypes.c_void_p).value or 0)
        self._library = link(units := [Lead(target), Serve(target)], target)
        self.lead, self.serve = (
            ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * count)(self._library.address(unit.symbol))
            for unit, count in zip(units, (3, 2), strict=True)
        )


_driver = functools.cache(_Driver)


@dataclass(frozen=True)
class Lead(Unit):
    target: Target

    def loops(self) -> Code:
        b = Builder("lead")
        job, slots, threads = b.parameter(Pointer, "job"), b.parameter(Pointer, "slots"), b.parameter(Value, "threads")
        registers, program, patches, calls, ticks = ((job + at).pointer(INDEX) for at in range(5))
        length, patched, steps, image, batch, images = ((job + at).load() for at in range(5, 11))

        for step in b.range(0, steps):
            (ticks + step).store(b.index(0))
        _release(slots, 1)
        last = (registers + batch).load() - images
        for turn in b.range(0, (last + 2 * images - 1) // images):
            (registers + image).store((turn * images).at_most(last))  # so the last may overlap the one before it
            _evaluate(b, registers, program, length)
            for at in b.range(0, patched):
                place, fixed, register = ((patches + 3 * at + word).load() for word in range(3))
                (calls + place).store(fixed + (registers + register).load())
            self._walk(b, calls, steps, slots, threads, ticks)
        _release(slots, 0)
        return b.finish()

    def _walk(self, b: Builder, calls: Pointer, steps: Value, slots: Pointer, threads: Value, ticks: Pointer) -> None:
        counter = "llvm.readcyclecounter"  # on ARM, the timer that every program may read
        then = b.variable(b.add(Value, "call", INDEX, 0, data=counter))
        for step in b.range(0, steps):
            first = step * threads * _WORDS
            for thread in b.range(1, threads):
                call, slot = first + thread * _WORDS, slots + thread * SLOT
                with b.when(_has_tasks(calls + call)):
                    (slot + _CALL).store((calls + call).address())
                    _release(slot + _STATE, _POSTED)
            with b.when(_has_tasks(calls + first)):
                _execute(calls + first)
            for thread in b.range(1, threads):
                state = slots + thread * SLOT + _STATE
                with b.when(_acquire(state).equals(_POSTED)), b.when(_exchange(state, _POSTED, _IDLE)):
                    _execute(calls + first + thread * _WORDS)
            for thread in b.range(1, threads):
                state, spins = slots + thread * SLOT + _STATE, b.variable(b.index(0))
                with b.repeat_while(lambda: _acquire(state).differs(_IDLE)):  # noqa: B023
                    _relax(b, spins, self.target)
            now = b.add(Value, "call", INDEX, 0, data=counter)
            (ticks + step).store((ticks + step).load() + (now - then.get()))
            then.set(now)


def _evaluate(b: Builder, registers: Pointer, program: Pointer, length: Value) -> None:
    for at in b.range(0, length):
        op, result, *operands = ((program + 4 * at + word).load() for word in range(4))
        x, y = ((registers + each).load() for each in operands)
        for number, name in enumerate(OPS):
            with b.when(op.equals(number)):
                (registers + result).store(x.apply(name, y.at_least(1) if name == "//" else y))


@dataclass(frozen=True)
class Serve(Unit):
    target: Target

    def loops(self) -> Code:
        b = Builder("serve")
        slots, thread = b.parameter(Pointer, "slots"), b.parameter(Value, "thread")
        slot, spins = slots + thread * SLOT, b.variable(b.index(0))
        with b.repeat_while(lambda: (spins.get() < _SPINS) | _acquire(slots).equals(1)):
            _relax(b, spins, self.target)
            with b.when(_acquire(slot + _STATE).equals(_POSTED)), b.when(_exchange(slot + _STATE, _POSTED, _TAKEN)):
                _execute((slot + _CALL).pointer(INDEX))
                _release(slot + _STATE, _IDLE)
                spins.set(b.index(0))
        return b.finish()


def _has_tasks(call: Pointer) -> Value:
    return (call + 3).load() < (call + 4).load()


def _execute(call: Pointer) -> None:
    pointers, tasks = [(call + word).pointer() for word in range(3)], [(call + word).load() for word in (3, 4)]
    call.code.add(Statement, "call", "", 0, *pointers, *tasks)


def _relax(b: Builder, spins: Variable, target: Target) -> None:
    """One turn of a spin. Now and then it offers the core to others, in case threads outnumber cores."""
    spins.add(1)
    if target.is_x86:
        b.add(Statement, "call", "", 0, data="llvm.x86.sse2.pause")
    else:
        b.add(Statement, "call", "", 0, b.constant(_WHOLE_SYSTEM, "int32"), data="llvm.aarch64.isb")
    with b.when((spins.get() % 1024).equals(0)):
        b.add(Statement, "call", "", 0, data=_give_way(target))


def _acquire(word: Pointer) -> Value:
    return word.code.add(Value, "acquire", INDEX, 0, word)


def _release(word: Pointer, value: Index) -> None:
    """It publishes all earlier writes to whoever acquires the word."""
    word.code.add(Statement, "release", "", 0, word, word.code.index(value))


def _exchange(word: Pointer, old: int, new: int) -> Value:
    """Whether it held `old`, and so now holds `new`."""
    return word.code.add(Value, "exchange", "bool", 0, word, word.code.index(old), word.code.index(new))


def _give_way(target: Target) -> str:
    """The system's function for that."""
    return "SwitchToThread" if "windows" in target.triple else "sched_yield"


def _system() -> ctypes.CDLL:
    return ctypes.windll.kernel32 if sys.platform == "win32" else ctypes.CDLL(None)  # type: ignore[attr-defined]
