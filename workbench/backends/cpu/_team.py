"""The threads that run a table of steps.

The caller leads. For each step it posts a part to every helper's slot, runs its own part, and then takes back
any part that is still unclaimed. So it never waits for a helper that has not started: one that is asleep,
descheduled, or lost in a fork only costs speed. Helpers are Python threads that spin in native code, without
the GIL, and go back to sleep soon after the last call.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from llvmlite import ir

from workbench._forks import new_lock
from workbench.backends._memory import allocate
from workbench.backends.cpu._builder import I64, POINTER, VOID, Bool, Builder, Index, Int, Var
from workbench.backends.cpu._jit import define
from workbench.backends.cpu._objects import link
from workbench.backends.cpu._target import Target

# A kernel's address, and for each operand the index of a base address and an offset in bytes. Where each thread
# has a step of its own, those lie so many bytes apart.
_OPERANDS = ("source", "constants", "result", "residual", "bounds")
STEP = np.dtype([("kernel", "i8"), *((name, "i8", 2) for name in _OPERANDS), ("apart", "i8")])

_SLOT = 16  # words, so that no two slots share a cache line. Slot 0 says whether a call is under way.
_STATE, _STEP, _BASES = range(3)
_IDLE, _POSTED, _TAKEN = range(3)
_GIVE_WAY = "workbench_give_way"  # by name, because its address differs from process to process
_SPINS = 2**14  # about half a millisecond


class Team:
    def __init__(self, target: Target, threads: int) -> None:
        self.target, self.threads = target, threads
        self.lock = new_lock()  # one call at a time: it guards the slots and the arenas
        self._slots = allocate(8 * _SLOT * threads)
        self._slots_address = self._slots.ctypes.data
        self._driver = _driver(target)
        self._helpers = [_Helper(self._driver, self._slots, part) for part in range(1, threads)]
        weakref.finalize(self, _dismiss, self._helpers).atexit = False

    def run(self, steps: np.ndarray, bases: np.ndarray, ticks: np.ndarray | None) -> None:
        """Hold `lock` while calling this. `ticks` gets a counter's reading before the first step and after each."""
        for helper in self._helpers:
            helper.wake()
        counters = 0 if ticks is None else ticks.ctypes.data
        self._driver.lead(steps.ctypes.data, steps.size, bases.ctypes.data, self._slots_address, self.threads, counters)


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
        define(_GIVE_WAY, _give_way())
        self._library = link([DriverCode(target)], target)
        self.lead = self._function("lead", 6)
        self.serve = self._function("serve", 2)

    def _function(self, name: str, arguments: int) -> Callable[..., None]:
        return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * arguments)(self._library.address(name))


_driver = functools.cache(_Driver)


@dataclass(frozen=True)
class DriverCode:
    target: Target

    def module(self) -> ir.Module:
        module = ir.Module("driver")
        for name, emit, arguments in (("lead", _lead, 6), ("serve", _serve, 2)):
            b = Builder(module, name, self.target, [Int] * arguments)
            emit(b, *b.arguments)
            b.finish()
        return module


def _lead(b: Builder, steps: Int, count: Int, bases: Int, slots: Int, threads: Int, ticks: Int) -> None:
    def record_time(index: Index) -> None:
        with b.when(ticks.differs(0)):
            counter = "llvm.readcyclecounter" if b.target.is_x86 else "llvm.readsteadycounter"
            _Word(ticks, index).set(Int(b, b.intrinsic(counter, I64)))

    _Word(slots, 0).set(1)
    record_time(0)
    for index in b.range(0, count):
        step = steps + index * STEP.itemsize
        apart = _Word(step, 1 + 2 * len(_OPERANDS)).get()
        for part in b.range(1, threads):
            _Word(slots, part * _SLOT + _STEP).set(step + part * apart)
            _Word(slots, part * _SLOT + _BASES).set(bases)
            _Word(slots, part * _SLOT + _STATE).set(_POSTED)
        _execute(step, bases, b.integer(0))
        for part in b.range(1, threads):
            state = _Word(slots, part * _SLOT + _STATE)
            with b.when(state.get().equals(_POSTED)), b.when(state.exchange(_POSTED, _IDLE)):
                _execute(step + part * apart, bases, part)
        for part in b.range(1, threads):
            _wait_until_idle(_Word(slots, part * _SLOT + _STATE))
        record_time(index + 1)
    _Word(slots, 0).set(0)


def _serve(b: Builder, slots: Int, part: Int) -> None:
    state, spins = _Word(slots, part * _SLOT + _STATE), Var(b.integer(0))
    with b.repeat_while(lambda: (spins.get() < _SPINS) | _Word(slots, 0).get().equals(1)):
        _relax(spins)
        with b.when(state.get().equals(_POSTED)), b.when(state.exchange(_POSTED, _TAKEN)):
            _execute(_Word(slots, part * _SLOT + _STEP).get(), _Word(slots, part * _SLOT + _BASES).get(), part)
            state.set(_IDLE)
            spins.set(b.integer(0))


def _execute(step: Int, bases: Int, part: Int) -> None:
    code = step.b.ir
    words = range(1, 1 + 2 * len(_OPERANDS), 2)
    operands = [_Word(bases, _Word(step, word).get()).get() + _Word(step, word + 1).get() for word in words]
    _call(_Word(step, 0).get(), *(code.inttoptr(address.raw, POINTER) for address in operands), part.raw)


def _call(address: Int, *arguments: ir.Value) -> None:
    signature = ir.FunctionType(VOID, [argument.type for argument in arguments])
    address.b.ir.call(address.b.ir.inttoptr(address.raw, ir.PointerType(signature)), arguments)


def _wait_until_idle(state: _Word) -> None:
    spins = Var(state.b.integer(0))
    with state.b.repeat_while(lambda: state.get().differs(_IDLE)):
        _relax(spins)


def _relax(spins: Var[Int]) -> None:
    """One turn of a spin. Now and then it offers the core to others, in case threads outnumber cores."""
    count = spins.get() + 1
    b = count.b
    spins.set(count)
    if b.target.is_x86:
        b.intrinsic("llvm.x86.sse2.pause", VOID)
    with b.when((count % 1024).equals(0)):
        b.intrinsic(_GIVE_WAY, VOID)


def _give_way() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class _Word:
    """64 bits that threads share. Setting one publishes all earlier writes to whoever gets it."""

    def __init__(self, base: Int, index: Index) -> None:
        self.b = base.b
        self._address = self.b.ir.inttoptr((base + index * 8).raw, ir.PointerType(I64))

    def get(self) -> Int:
        return Int(self.b, self.b.ir.load_atomic(self._address, "acquire", 8, typ=I64))

    def set(self, value: Index) -> None:
        self.b.ir.store_atomic(self.b.integer(value).raw, self._address, "release", 8)

    def exchange(self, old: int, new: int) -> Bool:
        """Whether it held `old`, and so now holds `new`."""
        pair = self.b.ir.cmpxchg(self._address, ir.Constant(I64, old), ir.Constant(I64, new), "acq_rel", "acquire")
        return Bool(self.b, self.b.ir.extract_value(pair, 1))
