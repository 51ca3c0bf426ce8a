"""A retraining run, part done. It is a NumPy archive, so nothing in it is ever run. docs/formats.md describes it."""

from __future__ import annotations

import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from workbench._errors import WorkbenchError
from workbench._files import write_files

FORMAT, VERSION = "onnx-workbench-checkpoint", 1
_MOST_HEADER_BYTES = 2**24

Arrays = Mapping[str, np.ndarray]


def write_checkpoint(path: Path, settings: Mapping[str, Any], step: int, arrays: Arrays) -> None:
    header = {"format": FORMAT, "version": VERSION, "settings": settings, "step": step, "arrays": list(arrays)}
    members = {str(number): array for number, array in enumerate(arrays.values())}
    members["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    write_files({path: lambda file: np.savez(file, allow_pickle=False, **members)})


def read_checkpoint(path: Path, settings: Mapping[str, Any], like: Arrays) -> tuple[int, dict[str, np.ndarray]]:
    """The steps that are done, and arrays `like` these."""
    try:
        with zipfile.ZipFile(path) as archive:
            header = json.loads(_member(archive, "header", _MOST_HEADER_BYTES).tobytes())
            _check_header(path, header, settings)
            arrays = {n: _member(archive, str(i), like[n].nbytes) for i, n in enumerate(header["arrays"])}
        if any((arrays[name].shape, arrays[name].dtype) != (each.shape, each.dtype) for name, each in like.items()):
            raise ValueError("an array has the wrong shape or type")
        return max(int(header["step"]), 0), arrays
    except (OSError, ValueError, KeyError, TypeError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise WorkbenchError(f"'{path}' is not a checkpoint, or is damaged ({error}). Give another path.") from error


def _check_header(path: Path, header: Any, settings: Mapping[str, Any]) -> None:
    if header["format"] != FORMAT:
        raise ValueError(f"its format is not '{FORMAT}'")
    if header["version"] != VERSION:
        raise WorkbenchError(f"'{path}' has format version {header['version']}. Upgrade onnx-workbench.")
    for key, value in settings.items():
        if (saved := header["settings"][key]) != value:
            other = {"model": "another model", "data": "other data"}.get(key, f"{key}={saved!r}, not {value!r}")
            raise WorkbenchError(f"'{path}' is of a run with {other}. Repeat that run's call, or give another path.")


def _member(archive: zipfile.ZipFile, name: str, most: int) -> np.ndarray:
    if archive.getinfo(f"{name}.npy").file_size > most + 1024:
        raise ValueError(f"its member '{name}' is too large")
    with archive.open(f"{name}.npy") as file:
        return np.lib.format.read_array(file, allow_pickle=False)
