"""Writing files all or nothing, and finding the ones that ship with the package."""

from __future__ import annotations

import contextlib
import operator
import os
import shutil
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO

from workbench._errors import WorkbenchError

StrPath = str | os.PathLike[str]


def as_path(path: StrPath) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise WorkbenchError(f"Expected a file path, not a {type(path).__name__}.")
    return Path(os.path.expanduser(path)).absolute()


def bundled(folder: str) -> Path:
    """`datasets` or `notebooks`: inside the package when installed from a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / folder if (package / folder).is_dir() else package.parent / folder


def check_destination(path: Path) -> None:
    try:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            path.stat()
    except (OSError, ValueError) as error:  # too long a name, for one
        raise WorkbenchError(f"Cannot write {str(path)!r}: {getattr(error, 'strerror', error)}.") from error
    if path.is_dir():
        raise WorkbenchError(f"Cannot write '{path}': it is a folder. Give a file name.")
    if path.exists() and not path.is_file():
        raise WorkbenchError(f"Cannot write '{path}': it is not a regular file.")
    if not path.parent.is_dir():
        raise WorkbenchError(f"Cannot write '{path}': the folder '{path.parent}' does not exist.")


def write_bytes(path: Path, content: bytes) -> None:
    write_contents({path: content})


def write_contents(contents: Mapping[Path, bytes]) -> None:
    write_files({path: operator.methodcaller("write", content) for path, content in contents.items()})


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        raise WorkbenchError(f"Cannot make the folder '{folder}': {getattr(error, 'strerror', error)}.") from error


def write_files(writers: Mapping[Path, Callable[[BinaryIO], object]]) -> None:
    """Write every file or none. Each is staged beside its destination, and then they are renamed in order.

    Only where they replace something does it wait for the disk: a power cut must not cost the old files as well.
    """
    staged = {path: _temporary(path) for path in writers}
    replacing = any(map(os.path.lexists, writers))
    try:
        for path, write in writers.items():
            check_destination(path)
            with staged[path].open("xb") as file:
                write(file)
                file.flush()
                if replacing:
                    os.fsync(file.fileno())
            if path.exists():
                shutil.copymode(path, staged[path])
        _swap_in(staged)
    except OSError as error:
        raise WorkbenchError(f"Cannot write '{path}': {error.strerror or error}. Nothing was changed.") from error
    finally:
        for leftover in staged.values():
            if os.path.lexists(leftover):
                leftover.unlink()


def reserve(file: BinaryIO, size: int) -> None:
    """Writing is faster into blocks that were claimed at once. If there is no room, the writing will say so."""
    with contextlib.suppress(AttributeError, OSError):
        os.posix_fallocate(file.fileno(), 0, size)


def _swap_in(staged: Mapping[Path, Path]) -> None:
    """The last rename commits. Until then the earlier files are only set aside, so that they can be put back."""
    *others, last = staged
    backups = {path: _temporary(path) for path in others}
    try:
        for path in others:
            if os.path.lexists(path):
                os.replace(path, backups[path])
            os.replace(staged[path], path)
        os.replace(staged[last], last)
    finally:
        committed = not staged[last].exists()
        for path, backup in backups.items():
            if committed:
                backup.unlink(missing_ok=True)
            elif os.path.lexists(backup):
                os.replace(backup, path)
            elif not staged[path].exists():
                path.unlink()


def _temporary(beside: Path) -> Path:
    return beside.with_name(f".{uuid.uuid4().hex}.partial")
