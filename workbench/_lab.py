"""Opening JupyterLab on the notebooks."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from workbench._errors import WorkbenchError
from workbench._files import bundled, make_folder, write_bytes

_COPIED = ("*.ipynb", "images/*.png", "measurements/*.json")


def notebook_folder(wanted: Path | None) -> Path:
    """A checkout's notebooks open in place. Installed ones are copied out, but never over the user's edits."""
    source = bundled("notebooks")
    if wanted is None and source.parent != Path(__file__).parent:
        return source
    folder = (wanted or Path("workbench-notebooks")).absolute()
    try:
        for file in (each for pattern in _COPIED for each in source.glob(pattern)):
            if not os.path.exists(copy := folder / file.relative_to(source)):
                make_folder(copy.parent)
                write_bytes(copy, file.read_bytes())
    except WorkbenchError as error:
        raise WorkbenchError(f"{error} Choose another folder with --dir.") from error
    return folder


def open_lab(wanted: Path | None, options: Sequence[str]) -> None:
    """JupyterLab keeps its own defaults: loopback only, behind a token."""
    from jupyterlab.labapp import LabApp

    folder = notebook_folder(wanted)
    first = min(notebook.name for notebook in bundled("notebooks").glob("*.ipynb"))
    as_root = ["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []  # as in a container
    LabApp.launch_instance([f"--notebook-dir={folder}", f"--LabApp.default_url=/lab/tree/{first}", *as_root, *options])
