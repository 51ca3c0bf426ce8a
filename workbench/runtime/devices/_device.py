"""A device manager: the functions on one device, within its memory."""

from __future__ import annotations

import contextlib
import hashlib
import threading
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np

from workbench._display import Displayed, Table, counted, in_bytes
from workbench._errors import WorkbenchError, check_bytes, check_choice, listed
from workbench._forks import freed_in_child, new_lock
from workbench.backends._memory import aligned, allocate
from workbench.backends._packing import Packing
from workbench.graph._model import Model
from workbench.graph._sizing import Symbols, at_sizes
from workbench.runtime._code import BACKENDS, Code
from workbench.runtime._collector import Collector, reader_for, with_progress
from workbench.runtime._feeds import Feeds
from workbench.runtime._function import Function
from workbench.runtime._instance import Instance

Digest = bytes
Known = dict[Packing, tuple[Digest, int]]  # what one model's weights have packed to: the content, and the size


@dataclass(frozen=True)
class Usage:
    """The bytes that a function adds to a device that holds those before it."""

    constant_bytes: int
    activation_bytes: int
    io_bytes: int
    shared_bytes: int  # more constants, which the device held already

    @property
    def total_bytes(self) -> int:
        return self.constant_bytes + self.activation_bytes + self.io_bytes

    def _in_words(self) -> str:
        return (
            f"{self.total_bytes:,} bytes ({in_bytes(self.constant_bytes)} of constants, "
            f"{in_bytes(self.activation_bytes)} of activations, {in_bytes(self.io_bytes)} of inputs and outputs)"
        )


@dataclass(frozen=True)
class Resident:
    instance: Instance
    constants: Mapping[Digest, np.ndarray]
    turn: threading.Lock  # its activations are counted once, so its calls take turns
    working: tuple[int, int]  # the most bytes of activations, and of inputs and outputs, that a call has needed


class Device(Displayed):
    """A budget of `memory` bytes, and the functions that live within it. The memory itself is this process's.

    The budget counts constants, activations, inputs and outputs. Constants with the same bytes are held once.
    """

    def __init__(self, name: str, memory: float, *, backend: str = "cpu") -> None:
        check_name(name, "device")
        check_choice("backend", backend, BACKENDS)
        self._name, self._memory, self._backend = name, check_bytes("memory", memory), backend
        self._residents: Mapping[str, Resident] = {}  # replaced and never changed, so readers need no lock
        self._lock = freed_in_child(threading.RLock())

    @property
    def name(self) -> str:
        return self._name

    @property
    def backend(self) -> str:
        return self._backend

    @property
    def memory(self) -> int:
        return self._memory

    @property
    def used(self) -> int:
        return sum(usage.total_bytes for usage in self.functions.values())

    @property
    def free(self) -> int:
        return self._memory - self.used

    @property
    def functions(self) -> dict[str, Usage]:
        """What each function takes, by name. A shared constant counts for the first one that has it."""
        return _usages(self._residents)

    def add(self, name: str, function: Function, model: Model | None = None) -> None:
        """Put a compiled function on the device, with the weights of `model`, or else with those that it has.

        The device gets an instance of its own: `function` is not changed, and changes to it do not reach the device.
        """
        if not isinstance(function, Function):
            raise WorkbenchError(
                f"Expected a compiled function, not a {type(function).__name__}. "
                "Use wb.compile_without_constants, or give the model to a Provisioner."
            )
        code = function._code
        if model is None and not function.has_constants:
            raise WorkbenchError(f"The function '{name}' has no constants. Give a model to take them from.")
        read = function._collected().reader() if model is None else reader_for(code.source, model)
        with self._loading(name, Collector(code, read), {}):
            pass

    def collect_constants(self, name: str, model: Model) -> None:
        """Swap in the weights of `model`. If they are wrong or do not fit, the old ones stay in use."""
        with self._lock:
            code = self._resident(name).instance.code
            with self._loading(name, Collector(code, reader_for(code.source, model)), {}, swap=True):
                pass

    def run(self, name: str, feeds: Feeds) -> dict[str, Any]:
        resident = self._resident(name)
        with resident.turn:
            instance = resident.instance
            if instance.code.sizing:
                self._make_room(name, instance.code, instance.symbols_of(instance.checked(feeds, instance.code.inputs)))
            return instance.run(feeds)

    def _make_room(self, name: str, code: Code, symbols: Symbols) -> None:
        """What a call of larger sizes takes stays with the function."""
        activations, io = _working(code, symbols)
        if activations <= (held := self._resident(name).working)[0] and io <= held[1]:
            return  # without waiting for a swap of weights
        with self._lock:
            held = (resident := self._resident(name)).working
            working = max(activations, held[0]), max(io, held[1])
            if (more := sum(working) - sum(held)) > 0:
                if more > self.free:
                    sizes = ", ".join(f"{symbol} = {size}" for symbol, size in symbols.items())
                    raise WorkbenchError(
                        f"With {sizes}, the function '{name}' needs {more:,} bytes more, and the device "
                        f"'{self._name}' has {self.free:,} of its {self._memory:,} free."
                    )
                self._residents = {**self._residents, name: replace(resident, working=working)}

    def evict(self, name: str) -> None:
        """Free its memory, but for the constants that others share."""
        with self._lock:
            self._resident(name)
            self._residents = {other: resident for other, resident in self._residents.items() if other != name}

    def _resident(self, name: str) -> Resident:
        residents = self._residents
        if not isinstance(name, str) or name not in residents:
            raise WorkbenchError(f"The device '{self._name}' has no function {name!r}. It has: {listed(residents)}.")
        return residents[name]

    @property
    def _is_empty(self) -> bool:
        return not self._residents

    def _holds(self, name: str, code: Code) -> bool:
        resident = self._residents.get(name)
        return resident is not None and resident.instance.code is code

    def _check_new(self, name: str) -> None:
        check_name(name, "function")
        if name in self._residents:
            raise WorkbenchError(f"The device '{self._name}' already has a function '{name}'. Evict it first.")

    @contextlib.contextmanager
    def _loading(self, name: str, collector: Collector, known: Known, swap: bool = False) -> Iterator[None]:
        """Collects on entry, and puts the function in place on a clean exit. So several can succeed or fail as one."""
        code = collector.code
        with self._lock:
            old = self._resident(name) if swap else None
            if not swap:
                self._check_new(name)
            if code.settings.backend != self._backend:
                raise WorkbenchError(
                    f"The function '{name}' was compiled for the backend '{code.settings.backend}', "
                    f"and the device '{self._name}' is for '{self._backend}'."
                )
            others = {other: resident for other, resident in self._residents.items() if other != name}
            free = self._memory - sum(usage.total_bytes for usage in _usages(others).values())
            needed = _needed(collector, known, _held(others), old.working if old else _working(code))
            if needed.total_bytes > free:
                raise WorkbenchError(
                    f"The function '{name}' needs {needed._in_words()}, and the device '{self._name}' has {free:,} of "
                    f"its {self._memory:,} free. Evict another, or have a Provisioner split it over several devices."
                )
            if unsized := code.bundle.unsized:
                warnings.warn(
                    f"The budget of '{self._name}' cannot count {listed(unsized, 3)} of '{name}', "
                    "whose size is unknown until it runs.",
                    stacklevel=1,
                )
            held, own, constants = _held(self._residents), {}, {}
            for packing in with_progress(code.bundle.packings):
                digest = _hold(packing, collector, known, held)
                constants[packing] = own[digest] = held[digest]
            instance = Instance(code, constants, old.instance if old else None, frugal=True)
            yield
            turn, working = (old.turn, old.working) if old else (new_lock(), _working(code))
            self._residents = {**self._residents, name: Resident(instance, own, turn, working)}

    def _has_room_for(self, collector: Collector, known: Known) -> bool:
        return self._needs(collector, known).total_bytes <= self.free

    def _needs(self, collector: Collector, known: Known) -> Usage:
        return _needed(collector, known, _held(self._residents), _working(collector.code))

    def _headline(self) -> str:
        return (
            f"{self._name} ({self._backend}): {counted(len(self._residents), 'function')} "
            f"in {in_bytes(self.used)} of {in_bytes(self._memory)}"
        )

    def _tables(self) -> list[Table]:
        return [Table("Functions", ["Function", *USAGE_COLUMNS], [(n, *cells(u)) for n, u in self.functions.items()])]


USAGE_COLUMNS = ("Constants", "Activations", "Inputs and outputs", "Shared constants")


def cells(usage: Usage) -> list[str]:
    return [in_bytes(size) for size in astuple(usage)]


def check_name(name: object, kind: str) -> None:
    if not isinstance(name, str) or not name:
        raise WorkbenchError(f"The name of a {kind} must be some text, not {name!r:.80}.")


def _held(residents: Mapping[str, Resident]) -> dict[Digest, np.ndarray]:
    return {digest: raw for resident in residents.values() for digest, raw in resident.constants.items()}


def _usages(residents: Mapping[str, Resident]) -> dict[str, Usage]:
    usages, seen = {}, set[Digest]()
    for name, resident in residents.items():
        sizes = {digest: aligned(raw.nbytes) for digest, raw in resident.constants.items()}
        shared = sum(sizes[digest] for digest in seen & set(sizes))
        usages[name] = Usage(sum(sizes.values()) - shared, *resident.working, shared)
        seen.update(sizes)
    return usages


def _working(code: Code, symbols: Symbols | None = None) -> tuple[int, int]:
    symbols = symbols or code.symbols_for({})
    return at_sizes(code.bundle.activation_bytes, symbols), at_sizes(code.bundle.io_bytes, symbols)


def _needed(collector: Collector, known: Known, held: Mapping[Digest, np.ndarray], working: tuple[int, int]) -> Usage:
    """A weight is read only if its mask decides its size, or if the device holds a constant that might equal it."""
    bundle, sizes = collector.code.bundle, {raw.nbytes for raw in held.values()}
    new, shared = dict[object, int](), dict[object, int]()
    for packing in with_progress(bundle.packings):
        if packing not in known and (packing.is_sparse or packing.nbytes in sizes):
            raw = collector.pack(packing)
            known[packing] = _digest(raw), raw.nbytes
        key, size = known.get(packing, (packing, packing.nbytes))
        (shared if key in held else new)[key] = aligned(size)
    return Usage(sum(new.values()), *working, sum(shared.values()))


def _hold(packing: Packing, collector: Collector, known: Known, held: dict[Digest, np.ndarray]) -> Digest:
    """Add the constant to `held`, unless it is there. One that `_needed` found there is not packed again."""
    if packing in known and known[packing][0] in held:
        return known[packing][0]
    raw = collector.pack(packing)
    if (digest := _digest(raw)) not in held:
        held[digest] = allocate(raw.nbytes)
        held[digest][:] = raw
    return digest


def _digest(raw: np.ndarray) -> Digest:
    return hashlib.sha256(raw.data).digest()
