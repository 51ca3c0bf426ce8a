"""Object code: from this process's memory, from the kernel cache, or else from LLVM."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from workbench._forks import new_lock
from workbench._progress import progress
from workbench.backends._cache import kernel_cache
from workbench.backends.cpu._jit import Library, object_code
from workbench.backends.cpu._llvm import as_llvm
from workbench.backends.cpu._target import Target
from workbench.loops._builder import Builder
from workbench.loops._ir import Code, Pointer, Value

_PACKAGE = Path(__file__).parents[2]
# All that decides what code is made.
_SOURCES = (
    *("backends/cpu/**/*.py", "loops/*.py", "lower/*.py", "sparse/native/*.py"),
    *("_arithmetic.py", "graph/_evaluator.py", "graph/_quantisation.py", "graph/_sizes.py", "graph/_window.py"),
)
_MOST_REMEMBERED = 1024


class TargetBuilder(Builder):
    def __init__(self, name: str, target: Target) -> None:
        super().__init__(name)
        self.target = target

    def splats(self, place: Pointer, count: int, lanes: int) -> Iterator[Value]:
        """So many neighbouring elements, each in every lane. x86 broadcasts as it loads. ARM multiplies by any one
        lane of a register, so there a load serves four."""
        if self.target.is_x86:
            return ((place + at).splat(lanes) for at in range(count))
        fours = ((place + at).load(min(count - at, 4)) for at in range(0, count, 4))
        return (four.lane(at).broadcast(lanes) for four in fours for at in range(four.lanes))


class Unit(ABC):
    """A function to compile."""

    target: Target

    @abstractmethod
    def loops(self) -> Code: ...

    @property
    def identity(self) -> str:
        """All that its code depends on."""
        return repr(self)

    @functools.cached_property
    def symbol(self) -> str:
        return f"{type(self).__name__}_{hashlib.sha256(self.identity.encode()).hexdigest()[:32]}"

    def llvm(self) -> str:
        return as_llvm(self.loops(), self.symbol, self.target)


def compiler_version() -> str | None:
    """A digest of the generator's own source, so that whoever edits a kernel never runs the old one."""
    digest = hashlib.sha256(f"{llvmlite.__version__} {llvm.llvm_version_info}".encode())
    with contextlib.suppress(OSError):
        if files := sorted(path for pattern in _SOURCES for path in _PACKAGE.glob(pattern)):
            digest.update(b"\0".join(path.read_bytes() for path in files))
            return digest.hexdigest()
    return None


_IMPORTED_VERSION = compiler_version()
_remembered: OrderedDict[tuple[str, Target], bytes] = OrderedDict()
_lock = new_lock()


def link(units: Iterable[Unit], target: Target) -> Library:
    keys = {(unit.symbol, target): unit for unit in units}
    with _lock:
        objects = {key: _remembered.pop(key) for key in keys if key in _remembered}
        _remembered.update(objects)  # now the newest
    if missing := [key for key in keys if key not in objects]:
        objects.update(zip(missing, _fetch([keys[key] for key in missing], target), strict=True))
        with _lock:
            _remembered.update(objects)
            while len(_remembered) > _MOST_REMEMBERED:
                _remembered.popitem(last=False)
    return Library(objects.values(), target)


def _fetch(units: list[Unit], target: Target) -> list[bytes]:
    def build(unit: Unit) -> bytes:
        return object_code(unit.llvm(), target)

    cache, version, shown = kernel_cache(), compiler_version(), progress("Compiling kernels", units)
    # After an edit, there is no telling whether this process runs the old source or has reloaded the new.
    if version is None or version != _IMPORTED_VERSION:
        return list(map(build, shown))
    prefix = f"{version} {dataclasses.astuple(target)}"
    return cache._fetch((f"{prefix} {unit.symbol}", functools.partial(build, unit)) for unit in shown)
