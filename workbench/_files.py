"""Writing files all or nothing, and finding the ones that ship with the package."""

from __future__ import annotations

import contextlib
import operator
import os
import re
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from workbench._errors import WorkbenchError
from workbench._staging import Staging, Writer, staging

StrPath = str | os.PathLike[str]

_MOST_COPIED_BYTES = 2**28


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


def write_files(writers: Mapping[Path, Writer]) -> None:
    """Write every file of one folder, or none. They are staged, and then renamed in order.

    Only where they replace something does it wait for the disk: a power cut must not cost the old files as well.
    A kill between the renames leaves each file whole, some old and some new. So none may depend on another.
    """
    *others, last = writers
    replacing = any(map(os.path.lexists, writers))
    with _changing(*writers) as changes:
        files = {path: changes.write(path, write, replacing) for path, write in writers.items()}
        staged = {path: changes.named(file) for path, file in files.items()}
        for path in others:
            changes.put(staged[path], path)
        changes.commit(staged[last], last)


def write_pair(path: Path, naming: Callable[[str], Writer], side: Path, write_side: Writer) -> None:
    """Write a file and the side file that it names. At every moment `path` and what it names are both old or both new.

    `naming` gives the writer of `path` for a name of the side file. Over an old file, one rename commits a version
    that names an interim twin of the side file. Nothing then reads the old side file, so it can be replaced, and the
    final version can follow.
    """
    bridged = os.path.lexists(path)
    durable, interim = bridged or os.path.lexists(side), side.with_name(f"{_interim(path)}{uuid.uuid4().hex[:12]}.data")
    with _changing(side, path) as changes:
        files = [changes.write(side, write_side, durable), changes.write(path, naming(side.name), durable)]
        data, final = map(changes.named, files)
        if bridged:
            bridge = changes.named(changes.write(path, naming(interim.name), durable))
            # onnx.load refuses a side file that has two links, as it would after a kill. So copy, if that is quick.
            twin = changes.twin(data, may_link=data.stat().st_size > _MOST_COPIED_BYTES)
        settle = changes.take_turn()
        if bridged:
            changes.put(twin, interim)
            settle()
            changes.put(bridge, path)
            settle()
        changes.set_aside(side)
        changes.put(data, side)
        if durable:
            settle()
        changes.commit(final, path)
        if bridged:
            settle()
        remove_interim_files(path)


def interim_files(path: Path) -> list[Path]:
    """The side files that `write_pair` left, where it was killed. The file at `path` may name one of them."""
    ours = re.compile(re.escape(_interim(path)) + r"[0-9a-f]{12}\.data")
    try:
        return [path.with_name(name) for name in os.listdir(path.parent) if ours.fullmatch(name)]
    except OSError:
        return []


def remove_interim_files(path: Path) -> None:
    """For when `path` has been replaced."""
    for file in interim_files(path):
        with contextlib.suppress(OSError):
            file.unlink()


def reserve(file: BinaryIO, size: int) -> None:
    """Writing is faster into blocks that were claimed at once. If there is no room, the writing will say so."""
    with contextlib.suppress(AttributeError, OSError):
        os.posix_fallocate(file.fileno(), 0, size)


@contextlib.contextmanager
def _changing(*paths: Path) -> Iterator[Staging]:
    for path in paths:
        check_destination(path)
    try:
        with staging(path.parent) as changes:
            yield changes
    except OSError as error:
        named = next((each for each in paths if str(each) in (error.filename, error.filename2)), path)
        raise WorkbenchError(f"Cannot write '{named}': {error.strerror or error}. Nothing was changed.") from error


def _interim(path: Path) -> str:
    """How the name of an interim file starts. It is short, however long the name that it stands for."""
    return f"{path.name[:40]}.interim-{zlib.crc32(os.fsencode(path.name)):08x}"
