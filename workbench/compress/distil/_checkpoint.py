"""A retraining run, part done. It is a NumPy archive, so nothing in it is ever run. docs/formats.md describes it."""

from __future__ import annotations

import contextlib
import json
import time
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from workbench._errors import WorkbenchError
from workbench._files import make_folder, write_files
from workbench.backends._cache import cache_root

FORMAT, VERSION = "onnx-workbench-checkpoint", 1
_MOST_HEADER_BYTES = 2**24
_KEPT_SECONDS = 30 * 24 * 3600

Arrays = Mapping[str, np.ndarray]
Accepted = Mapping[str, Sequence[Any]]  # the values that each setting may have


class Checkpoint:
    """The file that a caller named. It is the caller's: it stays, and a fault in it is an error."""

    def __init__(self, path: Path, settings: Mapping[str, Any], same_data: Sequence[int] = ()) -> None:
        """`same_data` has other checksums that stand for the data of these settings."""
        self.path, self._settings = path, settings
        self._accepted = {key: [value, *(same_data if key == "data" else ())] for key, value in settings.items()}

    def is_begun(self) -> bool:
        return self.read({}) is not None

    def read(self, like: Arrays) -> tuple[int, Arrays] | None:
        return read_checkpoint(self.path, self._accepted, like) if self.path.exists() else None

    def write(self, step: int, arrays: Arrays) -> None:
        write_checkpoint(self.path, self._settings, step, arrays)

    def finish(self) -> None:
        pass


class CachedCheckpoint(Checkpoint):
    """For a run that was given none. It goes when the run is done, and no fault of its own stops the run."""

    def __init__(self, digest: str, settings: Mapping[str, Any]) -> None:
        super().__init__(cache_root() / "checkpoints" / f"{digest}.npz", settings)

    def read(self, like: Arrays) -> tuple[int, Arrays] | None:
        with contextlib.suppress(WorkbenchError, OSError):
            return super().read(like)
        return None

    def write(self, step: int, arrays: Arrays) -> None:
        try:
            make_folder(self.path.parent)
            super().write(step, arrays)
        except WorkbenchError as error:
            warnings.warn(f"This run could not be resumed from here. {error} Give checkpoint= a path.", stacklevel=1)

    def finish(self) -> None:
        """Those of runs that were given up long ago go too."""
        with contextlib.suppress(OSError):
            for path in self.path.parent.glob("[0-9a-f]" * len(self.path.stem) + ".npz"):
                if path == self.path or time.time() - path.stat().st_mtime > _KEPT_SECONDS:
                    path.unlink()


def write_checkpoint(path: Path, settings: Mapping[str, Any], step: int, arrays: Arrays) -> None:
    header = {"format": FORMAT, "version": VERSION, "settings": settings, "step": step, "arrays": list(arrays)}
    members = {str(number): array for number, array in enumerate(arrays.values())}
    members["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    write_files({path: lambda file: np.savez(file, allow_pickle=False, **members)})


def stored_batch(path: Path) -> Any:
    """That of the run which this file is of, if there is one."""
    if not path.exists():
        return None
    with _opened(path, {}) as (_, header):
        return header["settings"].get("batch")


def read_checkpoint(path: Path, accepted: Accepted, like: Arrays) -> tuple[int, dict[str, np.ndarray]]:
    """The steps that are done, and arrays `like` these."""
    with _opened(path, accepted) as (archive, header):
        arrays = {n: _member(archive, str(i), like[n].nbytes) for i, n in enumerate(header["arrays"]) if like}
        if any((arrays[name].shape, arrays[name].dtype) != (each.shape, each.dtype) for name, each in like.items()):
            raise ValueError("an array has the wrong shape or type")
        return max(int(header["step"]), 0), arrays


@contextlib.contextmanager
def _opened(path: Path, accepted: Accepted) -> Iterator[tuple[zipfile.ZipFile, Any]]:
    """With its header."""
    try:
        with zipfile.ZipFile(path) as archive:
            header = json.loads(_member(archive, "header", _MOST_HEADER_BYTES).tobytes())
            _check_header(path, header, accepted)
            yield archive, header
    except (
        OSError,
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        EOFError,
        MemoryError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise WorkbenchError(f"'{path}' is not a checkpoint, or is damaged ({error}). Give another path.") from error


def _check_header(path: Path, header: Any, accepted: Accepted) -> None:
    if header["format"] != FORMAT:
        raise ValueError(f"its format is not '{FORMAT}'")
    if header["version"] != VERSION:
        raise WorkbenchError(f"'{path}' has format version {header['version']}. Upgrade onnx-workbench.")
    for key, values in accepted.items():
        if (saved := header["settings"].get(key)) not in values:
            other = {"model": "another model", "data": "other data"}.get(key, f"{key}={saved!r}, not {values[0]!r}")
            raise WorkbenchError(f"'{path}' is of a run with {other}. Repeat that run's call, or give another path.")


def _member(archive: zipfile.ZipFile, name: str, most: int) -> np.ndarray:
    if archive.getinfo(f"{name}.npy").file_size > most + 1024:
        raise ValueError(f"its member '{name}' is too large")
    with archive.open(f"{name}.npy") as file:
        return np.lib.format.read_array(file, allow_pickle=False)
