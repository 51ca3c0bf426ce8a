"""The kernel cache: machine code on disk, for this user alone.

An entry is a file: the SHA-256 of its key and code, and then the code. It is renamed into place, so other processes
see all of it or none, and no lock is needed. The cache is only ever a short cut: whatever goes wrong with it, the
code is built instead.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import uuid
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

from workbench._display import Displayed, Table, counted, in_bytes
from workbench._errors import WorkbenchError

_DEFAULT_MB = 256
_MOST_ENTRY_BYTES = 2**28
_OURS = re.compile(r"[0-9a-f]{32,64}\.(kernel|partial)")  # nothing else in the folder is ever deleted


class KernelCache(Displayed):
    """Get it from `wb.runtime.kernel_cache()`."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit

    @property
    def folder(self) -> Path:
        return self._folder

    @property
    def limit(self) -> int:
        """In bytes."""
        return self._limit

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(status.st_size for _, status in self._entries())

    def clear(self) -> None:
        """Delete every entry. This process keeps the code that it has already loaded."""
        self._shrink(0)

    def _fetch(self, builders: Iterable[tuple[str, Callable[[], bytes]]]) -> list[bytes]:
        """The code for each key: the entry's, or else what its builder gives."""
        if not self._limit or not self._is_usable():
            return [build() for _, build in builders]
        objects, written = [], False
        try:
            for key, build in builders:
                path = self._folder / f"{hashlib.sha256(key.encode()).hexdigest()}.kernel"
                if (code := _read(path, key)) is None:
                    _write(path, key, code := build())
                    written = True
                objects.append(code)
        finally:
            if written:
                self._shrink(self._limit)
        return objects

    def _is_usable(self) -> bool:
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            if _is_private(self._folder.stat()):
                return True
            problem = "others can write to it, and what it holds gets run"
        except OSError as error:
            problem = error.strerror or str(error)
        warnings.warn(
            f"Kernels are not cached in '{self._folder}': {problem}. Set WORKBENCH_CACHE to a folder of your own.",
            stacklevel=1,
        )
        return False

    def _shrink(self, size: int) -> None:
        """Those that were used last stay."""
        for path, status in sorted(self._entries(), key=lambda entry: -entry[1].st_mtime_ns):
            if (size := size - status.st_size) < 0 or not status.st_size:
                with contextlib.suppress(OSError):
                    os.unlink(path)

    def _entries(self) -> list[tuple[str, os.stat_result]]:
        entries = []
        with contextlib.suppress(OSError), os.scandir(self._folder) as found:
            for entry in found:
                with contextlib.suppress(OSError):  # another process may be trimming
                    if _OURS.fullmatch(entry.name):
                        entries.append((entry.path, entry.stat()))
        return entries

    def _headline(self) -> str:
        return f"{counted(len(self._entries()), 'kernel')}, {in_bytes(self.size)} of {in_bytes(self._limit)}"

    def _tables(self) -> list[Table]:
        return []


def cache_root() -> Path:
    if not (root := os.environ.get("WORKBENCH_CACHE")):
        import platformdirs

        root = platformdirs.user_cache_dir("onnx-workbench", appauthor=False)
    return Path(os.path.expanduser(root)).absolute()


def kernel_cache() -> KernelCache:
    """The cache of machine code, in the user's cache folder or in the one that WORKBENCH_CACHE names.

    WORKBENCH_CACHE_MB is its limit: 256 by default, and 0 to do without it.
    """
    megabytes = os.environ.get("WORKBENCH_CACHE_MB", "").strip() or str(_DEFAULT_MB)
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?", megabytes):
        raise WorkbenchError(f"WORKBENCH_CACHE_MB must be a number of megabytes, such as 256, not {megabytes!r}.")
    return KernelCache(cache_root() / "kernels", int(float(megabytes) * 1e6))


def _read(path: Path, key: str) -> bytes | None:
    try:
        status = path.lstat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MOST_ENTRY_BYTES:
            return None
        with path.open("rb") as file:
            seal, code = file.read(32), file.read()
            if not _is_private(os.fstat(file.fileno())) or seal != _seal(key, code):
                return None
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return code


def _write(path: Path, key: str, code: bytes) -> None:
    staged = path.with_name(f"{uuid.uuid4().hex}.partial")
    with contextlib.suppress(OSError):
        try:
            with open(staged, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(_seal(key, code) + code)
            staged.replace(path)
        finally:
            staged.unlink(missing_ok=True)


def _seal(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + b"\0" + code).digest()


def _is_private(status: os.stat_result) -> bool:
    if not hasattr(os, "geteuid"):  # Windows, where the user's folder has an access list
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
