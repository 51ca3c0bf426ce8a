"""Object code: from this process's memory, from the kernel cache, or else from LLVM."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from workbench._forks import new_lock
from workbench._progress import progress
from workbench.backends._cache import kernel_cache
from workbench.backends.cpu._jit import Library, object_code
from workbench.backends.cpu._target import Target

_PACKAGE = Path(__file__).parents[2]
# All that decides what code is made.
_SOURCES = (
    "backends/cpu/**/*.py",
    "backends/_memory.py",
    "graph/_quantisation.py",
    "graph/_resize.py",
    "graph/_window.py",
)
_MOST_REMEMBERED = 1024


class Unit(Protocol):
    """Something to compile. Its `repr` holds all that its code depends on."""

    def module(self) -> ir.Module: ...


def compiler_version() -> str | None:
    """A digest of the generator's own source, so that whoever edits a kernel never runs the old one."""
    digest = hashlib.sha256(f"{llvmlite.__version__} {llvm.llvm_version_info}".encode())
    with contextlib.suppress(OSError):
        if files := sorted(path for pattern in _SOURCES for path in _PACKAGE.glob(pattern)):
            digest.update(b"\0".join(path.read_bytes() for path in files))
            return digest.hexdigest()
    return None


_IMPORTED_VERSION = compiler_version()
_remembered: OrderedDict[tuple[Unit, Target], bytes] = OrderedDict()
_lock = new_lock()


def link(units: Iterable[Unit], target: Target) -> Library:
    keys = dict.fromkeys((unit, target) for unit in units)
    with _lock:
        objects = {key: _remembered.pop(key) for key in keys if key in _remembered}
        _remembered.update(objects)  # now the newest
    if missing := [key for key in keys if key not in objects]:
        objects.update(zip(missing, _fetch([unit for unit, _ in missing], target), strict=True))
        with _lock:
            _remembered.update(objects)
            while len(_remembered) > _MOST_REMEMBERED:
                _remembered.popitem(last=False)
    return Library(objects.values(), target)


def _fetch(units: list[Unit], target: Target) -> list[bytes]:
    def build(unit: Unit) -> bytes:
        return object_code(unit.module(), target)

    cache, version, shown = kernel_cache(), compiler_version(), progress("Compiling kernels", units)
    # After an edit, there is no telling whether this process runs the old source or has reloaded the new.
    if version is None or version != _IMPORTED_VERSION:
        return list(map(build, shown))
    prefix = f"{version} {dataclasses.astuple(target)}"
    return cache._fetch((f"{prefix} {unit!r}", functools.partial(build, unit)) for unit in shown)
