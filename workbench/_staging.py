"""Files that are not finished, kept so that even a killed process leaves no lasting litter.

On Linux they have no name until they are whole. Whatever needs a name goes in a hidden folder, which its process keeps
locked. The next such folder to be made in the same place first removes those that nobody holds any more.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import stat
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, cast

from workbench._errors import WorkbenchError

if sys.platform != "win32":
    import fcntl

Writer = Callable[[BinaryIO], object]

_OURS = re.compile(r"\.workbench-[0-9a-f]{32}\.partial")
_LOCK = ".lock"  # it is empty until it has been locked
_SECONDS_TO_LOCK = 600


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """An empty folder within `parent`, or else a private one among the temporary files. It goes afterwards."""
    mode, parent = (0o777, parent) if parent else (0o700, Path(tempfile.gettempdir()))
    sweep(parent)
    held = parent / f".workbench-{uuid.uuid4().hex}.partial"
    owner, lock = os.getpid(), None
    try:
        held.mkdir(mode)
        lock = (held / _LOCK).open("ab", buffering=0)
        _lock(lock.fileno(), wait=True)
        lock.write(b"locked")
        (folder := held / "files").mkdir()
        yield folder
    finally:
        if os.getpid() == owner:  # and not a forked child
            _remove(held, lock)


class Staging:
    """Changes to the files of one folder. Use it through `staging`."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self._folder, self._stack = folder, stack
        self._scratch: Path | None = None
        self._undo: list[Callable[[], object]] = []

    def write(self, path: Path, write: Writer, durable: bool) -> BinaryIO:
        """A new file that is to become `path`, with the permissions of the old one."""
        file = self._stack.enter_context(_nameless(self._folder) or self._new_name().open("x+b"))
        if path.exists():
            os.chmod(file.name, stat.S_IMODE(path.stat().st_mode))
        write(file)
        file.flush()
        if durable:
            os.fsync(file.fileno())
        return file

    def named(self, file: BinaryIO) -> Path:
        """Closes a file that `write` gave, and gives a path to it."""
        with file:
            if not isinstance(file.name, int):
                return Path(file.name)
            try:  # only with a folder's descriptor does Python ask for the link to be followed
                os.link(f"/proc/self/fd/{file.name}", name := self._new_name(), src_dir_fd=file.name)
            except OSError:
                with (name := self._new_name()).open("xb") as copy:
                    os.chmod(name, stat.S_IMODE(os.fstat(file.name).st_mode))
                    file.seek(0)
                    shutil.copyfileobj(file, copy)
                    copy.flush()
                    os.fsync(copy.fileno())
            return name

    def twin(self, path: Path, may_link: bool = True) -> Path:
        """Another name for the same content: a link, or a copy where the file system has no links."""
        name = self._new_name()
        if path.is_symlink():
            name.symlink_to(path.readlink())
            return name
        if may_link:
            with contextlib.suppress(OSError):
                os.link(path, name)
                return name
        with path.open("rb") as source:
            return self.named(self.write(path, lambda file: shutil.copyfileobj(source, file, 2**20), durable=True))

    def put(self, new: Path, path: Path) -> None:
        """One rename, which is undone if anything fails before the commit."""
        old = self.twin(path) if os.path.lexists(path) else None

        def undo() -> None:
            if not os.path.lexists(new):
                os.replace(old, path) if old else path.unlink()

        self._undo.append(undo)
        os.replace(new, path)

    def set_aside(self, path: Path) -> None:
        """For a file that nothing needs now, unless the changes are undone."""
        old = self._new_name()
        self._undo.append(lambda: os.replace(old, path) if os.path.lexists(old) else None)
        if os.path.lexists(path):
            os.replace(path, old)

    def commit(self, new: Path, path: Path) -> None:
        """The last rename."""
        try:
            os.replace(new, path)
        finally:
            if not os.path.lexists(new):
                self._undo.clear()

    def undo(self) -> None:
        """Last first, so that the folder goes back through the same states."""
        try:
            while self._undo:
                self._undo.pop()()
        except OSError as error:
            raise WorkbenchError(
                f"Cannot finish writing in '{self._folder}', nor put the old files back: {error.strerror}. "
                "Each file there is whole, but some may be new."
            ) from error

    def take_turn(self) -> Callable[[], None]:
        """Waits for any other process that is renaming here. Gives a call that waits for the disk to have the names."""
        try:
            folder = os.open(self._folder, os.O_RDONLY)
        except OSError:  # Windows cannot open a folder
            return lambda: None
        self._stack.callback(os.close, folder)
        if _lock(folder, wait=True):
            self._stack.callback(fcntl.flock, folder, fcntl.LOCK_UN)  # a forked child may have it open too

        def settle() -> None:
            with contextlib.suppress(OSError):  # not every file system can
                os.fsync(folder)

        return settle

    def _new_name(self) -> Path:
        self._scratch = self._scratch or self._stack.enter_context(scratch_folder(self._folder))
        return self._scratch / uuid.uuid4().hex[:8]


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Staging]:
    """Renames that were not committed are undone."""
    with contextlib.ExitStack() as stack:
        changes = Staging(folder, stack)
        try:
            yield changes
        finally:
            changes.undo()


def _nameless(folder: Path) -> BinaryIO | None:
    try:
        return cast(BinaryIO, open(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "r+b"))
    except (AttributeError, OSError):
        return None


def _lock(descriptor: int, wait: bool) -> bool:
    """The system lets go of such a lock when the process ends, however it does."""
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError:
        return False
    return True


def sweep(parent: Path) -> None:
    """Remove the scratch folders of processes that were killed."""
    with contextlib.suppress(OSError):
        for name in filter(_OURS.fullmatch, os.listdir(parent)):
            with contextlib.suppress(OSError):
                if _is_abandoned(parent / name):
                    _remove(parent / name)


def _is_abandoned(held: Path) -> bool:
    status, lock = held.lstat(), held / _LOCK
    if not stat.S_ISDIR(status.st_mode) or (sys.platform != "win32" and status.st_uid != os.geteuid()):
        return False
    if not (lock.exists() and lock.stat().st_size):
        return not (held / "files").exists() and time.time() - status.st_mtime > _SECONDS_TO_LOCK
    if sys.platform == "win32":
        lock.unlink()  # which fails while it is open
        return True
    with lock.open("r+b") as file:
        return _lock(file.fileno(), wait=False)


def _remove(held: Path, lock: BinaryIO | None = None) -> None:
    """The lock goes last, so that a removal that is cut short is taken up again."""
    shutil.rmtree(held / "files", ignore_errors=True)
    if lock:
        lock.close()
    if not (held / "files").exists():
        shutil.rmtree(held, ignore_errors=True)
