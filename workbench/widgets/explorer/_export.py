"""Writing an explorer's state to a folder, all or nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from workbench import plots
from workbench._errors import WorkbenchError
from workbench._files import StrPath, as_path
from workbench._sampling import spread
from workbench._staging import scratch_folder
from workbench.graph._model import Model
from workbench.graph.io._save import save
from workbench.measure._private import without_local_notes
from workbench.measure._record import Record
from workbench.plots._style import image_of
from workbench.runtime._feeds import Feeds
from workbench.widgets.explorer._state import State

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Writer = Callable[[Path], object]
_IMAGES = ("svg", "png")


def files_of(state: State, record: Record, scripts: Mapping[str, str]) -> dict[str, Writer]:
    """Those that every export has."""
    return {
        "model.onnx": model(state.model),
        "reproduce.py": _text(scripts["python"]),
        "reproduce.sh": _text(scripts["shell"]),
        "configurations.json": record.save,
        "configurations.csv": _text(record.to_csv()),
        "declined.csv": _text(state.declined().csv()),
        **_pictures("graph", plots.graph_changes(state.original, state.model)),
        **_pictures("configurations", plots.configurations(record)),
    }


def write_folder(folder: StrPath, files: Mapping[str, Writer]) -> Path:
    folder = as_path(folder)
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise WorkbenchError(f"'{folder}' is there already, and is not an empty folder. Choose another name.")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(folder.parent) as partial:
            for name, write in files.items():
                write(partial / name)
            if folder.exists():
                folder.rmdir()
            partial.rename(folder)
    except (OSError, ValueError) as error:
        raise WorkbenchError(
            f"Cannot export to {str(folder)!r}: {getattr(error, 'strerror', None) or error}."
        ) from error
    return folder


def model(given: Model) -> Writer:
    return functools.partial(save, without_local_notes(given))


def _text(content: str) -> Writer:
    """A spreadsheet needs the mark to read a CSV as UTF-8."""
    return lambda path: path.write_bytes(content.encode("utf-8-sig" if path.suffix == ".csv" else "utf-8"))


def _pictures(name: str, figure: Figure) -> dict[str, Writer]:
    return {f"{name}.{suffix}": lambda path: path.write_bytes(image_of(figure, path.suffix[1:])) for suffix in _IMAGES}


def samples(calibration: Sequence[Feeds]) -> Writer:
    """In the order from which sampling gives theirs again."""
    names, calibration = list(calibration[0]), [calibration[at] for at in np.argsort(spread(len(calibration)))]
    arrays = {f"{n}.{at}": feeds[name] for n, feeds in enumerate(calibration) for at, name in enumerate(names)}
    return lambda path: np.savez(path, names=np.array(names, str), count=len(calibration), **arrays)
