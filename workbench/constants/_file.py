"""Files that constants are read from. They are read, not mapped: mapped pages count as the process's memory, and
a mapped file that is truncated kills it."""

from __future__ import annotations

import contextlib
import gc
import os
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from io import FileIO
from pathlib import Path
from typing import BinaryIO, cast

from workbench._errors import WorkbenchError

Pieces = Iterable[tuple[int, memoryview]]  # where to read, and into what

_loaded: weakref.WeakSet[WeightFile] = weakref.WeakSet()


class WeightFile:
    """A model's own file or its side file, as it was when the model was loaded.

    It is opened for each read, because a model may have more side files than a process may keep open.
    """

    def __init__(self, path: Path, owner: Path, status: os.stat_result) -> None:
        self.path, self.owner, self.status = path, owner, status
        self._held: FileIO | None = None
        self._lock = threading.Lock()
        _loaded.add(self)

    def is_unchanged(self, now: os.stat_result) -> bool:
        # Tools can put the time of modification back, but not that of change. Losing its name moves that one too.
        marks = ["st_size", "st_mtime_ns", *([] if self._held else ["st_ctime_ns"])]
        return os.path.samestat(now, self.status) and all(getattr(now, m) == getattr(self.status, m) for m in marks)

    def hold(self) -> None:
        """Keep the file open, so that its content outlives its name."""
        with self._lock:
            if self._held is None:
                with self._opened():  # a change until now is still an error
                    self._held = FileIO(self.path)
                weakref.finalize(self, self._held.close)

    def read(self, pieces: Pieces) -> None:
        with self._opened() as file, self._lock if file is self._held else contextlib.nullcontext():
            _read(file, pieces)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[FileIO]:
        try:
            with contextlib.nullcontext(self._held) if self._held else FileIO(self.path) as file:
                yield file
                now = os.fstat(file.fileno())
        except OSError as error:
            raise WorkbenchError(f"Cannot read the weights in '{self.path}': {error.strerror}.") from error
        if not self.is_unchanged(now):
            raise WorkbenchError(f"'{self.path}' changed after the model was loaded. Load it again.")


class ScratchFile:
    """Room on disk for results. It has no name, so it goes when nothing reads it any more, or with the process."""

    def __init__(self) -> None:
        self._file: BinaryIO | None = None
        self.lock = threading.Lock()  # for whoever moves the file's position while other threads read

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

    def read(self, pieces: Pieces) -> None:
        with self.lock:
            _read(cast(FileIO, self._file), pieces)


def readers_of(path: Path) -> list[WeightFile]:
    """The files of live constants that are this one."""

    def found() -> list[WeightFile]:
        return [file for file in _loaded if file.is_unchanged(path.stat())] if path.exists() else []

    if found():
        gc.collect()  # graphs are cyclic, so a dropped model lingers until now
    return found()


def _read(file: FileIO, pieces: Pieces) -> None:
    for offset, into in pieces:
        file.seek(offset)
        while into and (count := file.readinto(into)):
            into = into[count:]


def _discard(file: BinaryIO) -> None:
    with contextlib.suppress(OSError):  # closing tries again to write what did not fit
        file.close()
