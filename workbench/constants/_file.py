"""Files that constants are read from. They are read, not mapped: mapped pages count as the process's memory, and
a mapped file that is truncated kills it."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import sys
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from io import FileIO
from pathlib import Path
from typing import BinaryIO, TypeVar, cast

from workbench._errors import WorkbenchError
from workbench._forks import new_lock
from workbench._progress import progress

T = TypeVar("T")
Pieces = Iterable[tuple[int, memoryview]]  # where to read, and into what

CAN_REPLACE_OPEN_FILES = sys.platform != "win32"

_BLOCK_BYTES = 2**20
_MOST_READ_BYTES = 2**30  # macOS refuses 2 GB at once
_loaded: weakref.WeakSet[WeightFile] = weakref.WeakSet()


class WeightFile:
    """A model's own file or its side file, as it was when the model was loaded.

    It is opened for each read, because a model may have more side files than a process may keep open.

    While its status is the same, so is its content. The reverse does not hold, as after `touch` or `chmod`, and only
    a checksum from before can tell those from an edit. Taking that reads the whole file, so it waits for `seal`.
    """

    def __init__(self, path: Path, owner: Path, status: os.stat_result) -> None:
        self.path, self.owner, self.status = path, owner, status
        self._checksum: int | None = None
        self._held: FileIO | None = None
        self._copy: ScratchFile | None = None
        self._lock = new_lock()
        _loaded.add(self)

    def seal(self) -> None:
        if self._checksum is None and self._copy is None:
            self._checksum = self._use(self._checksum_of)

    def hold(self) -> None:
        """Let its content outlive its name: in the open file, or in a copy where an open file cannot be replaced."""
        if not CAN_REPLACE_OPEN_FILES:
            self._copy = self._copy or self._use(self._copy_of)
        elif self._held is None:
            with self._opened() as file:
                self._vouch_for(file)  # a change until now is still an error
                self._held = FileIO(os.dup(file.fileno()))
            weakref.finalize(self, self._held.close)

    def reads(self, path: Path) -> bool:
        if self._copy:
            return False
        if not os.path.samestat(path.stat(), self.status) and (self._held or self.path != path.resolve()):
            return False
        try:
            return self._use(lambda file: os.path.samestat(os.fstat(file.fileno()), path.stat()))
        except WorkbenchError:
            return False

    def read(self, offsets: Sequence[int], into: memoryview) -> None:
        if self._copy:
            return self._copy.read(offsets, into)
        self._use(lambda file: _read(file, _pieces(offsets, into)))

    def _use(self, read: Callable[[FileIO], T]) -> T:
        """What `read` gives, from a time throughout which the file had its content."""
        with self._opened() as file:
            while True:
                before, result = self._vouch_for(file), read(file)
                if self._marks(os.fstat(file.fileno())) == self._marks(before):
                    return result

    def _vouch_for(self, file: FileIO) -> os.stat_result:
        """Its status, if its content is the same."""
        while self._marks(now := os.fstat(file.fileno())) != self._marks(self.status):
            comparable = self._checksum is not None and now.st_size == self.status.st_size
            if not comparable or self._checksum_of(file) != self._checksum:
                raise WorkbenchError(f"'{self.path}' changed after the model was loaded. Load it again.")
            if self._marks(os.fstat(file.fileno())) == self._marks(now):
                self.status = now
        return now

    def _marks(self, status: os.stat_result) -> tuple[int, ...]:
        # Tools can put the time of modification back, but not that of change. Losing its name moves that one too.
        changed = 0 if self._held and self._checksum is None else status.st_ctime_ns
        return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, changed

    def _checksum_of(self, file: FileIO) -> int:
        return functools.reduce(lambda crc, block: zlib.crc32(block, crc), self._blocks(file, "Checking"), 0)

    def _copy_of(self, file: FileIO) -> ScratchFile:
        with (copy := ScratchFile()).appending() as scratch:
            scratch.writelines(self._blocks(file, "Copying"))
        return copy

    def _blocks(self, file: FileIO, doing: str) -> Iterator[memoryview]:
        size = self.status.st_size
        block = memoryview(bytearray(min(size, _BLOCK_BYTES)))
        for start in progress(f"{doing} {self.path.name}", range(0, size, _BLOCK_BYTES), unit=" MiB"):
            _read(file, [(start, part := block[: size - start])])
            yield part

    @contextlib.contextmanager
    def _opened(self) -> Iterator[FileIO]:
        try:
            if self._held:
                with self._lock:
                    yield self._held
            else:
                with FileIO(self.path) as file:
                    yield file
        except OSError as error:
            raise WorkbenchError(f"Cannot read the weights in '{self.path}': {error.strerror}.") from error


class ScratchFile:
    """Room on disk for results. It has no name, so it goes when nothing reads it any more, or with the process."""

    def __init__(self) -> None:
        self._file: BinaryIO | None = None
        self.lock = new_lock()  # for whoever moves the file's position while other threads read

    @contextlib.contextmanager
    def appending(self) -> Iterator[BinaryIO]:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, _discard, self._file)
            self._file.seek(0, os.SEEK_END)
            yield self._file
            self._file.flush()
        except OSError as error:
            raise WorkbenchError(
                f"Cannot write a temporary file: {error.strerror}. Set TMPDIR to a folder with room."
            ) from error

    def read(self, offsets: Sequence[int], into: memoryview) -> None:
        with self.lock:
            _read(cast(FileIO, self._file), _pieces(offsets, into))


def readers_of(path: Path) -> list[WeightFile]:
    """The files of live constants that are this one."""

    def found() -> list[WeightFile]:
        return [file for file in list(_loaded) if file.reads(path)] if path.exists() else []

    if found():
        gc.collect()  # graphs are cyclic, so a dropped model lingers until now
    return found()


def _pieces(offsets: Sequence[int], into: memoryview) -> Pieces:
    """An equal part of it from each offset."""
    length = len(into) // max(len(offsets), 1)
    return ((offset, into[i * length : (i + 1) * length]) for i, offset in enumerate(offsets))


def _read(file: FileIO, pieces: Pieces) -> None:
    """By offset, since a forked process shares an open file's position. Windows cannot, but nor can it fork."""
    for offset, into in pieces:
        while into:
            if hasattr(os, "preadv"):
                count = os.preadv(file.fileno(), [into[:_MOST_READ_BYTES]], offset)
            else:
                file.seek(offset)
                count = file.readinto(into)
            if not count:
                break
            offset, into = offset + count, into[count:]


def _discard(file: BinaryIO) -> None:
    with contextlib.suppress(OSError):  # closing tries again to write what did not fit
        file.close()
