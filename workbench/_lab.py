"""Opening JupyterLab on the notebooks."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from workbench._errors import WorkbenchError
from workbench._files import bundled, make_folder, write_bytes

if TYPE_CHECKING:
    from tornado.httpserver import HTTPServer

_COPIED = (  # laid out as in a checkout, so that the links among them work
    "notebooks/*.ipynb",
    "notebooks/images/*",
    "notebooks/measurements/*.json",
    "docs/*.md",
    "docs/images/*",
    "datasets/README.md",
    "datasets/LICENSE*",
    "README.md",
    "CHANGELOG.md",
)
_GRACE = 2.0  # seconds that a request has to finish, once the server has stopped


def lab_folder(wanted: Path | None) -> Path:
    """A checkout is served in place. Installed notebooks and pages are copied out, but never over the user's files."""
    source = bundled("notebooks").parent
    if wanted is None and source != Path(__file__).parent:
        return source
    folder = (wanted or Path("workbench-notebooks")).absolute()
    try:
        for file in (each for pattern in _COPIED for each in source.glob(pattern) if each.is_file()):
            if not os.path.lexists(copy := folder / file.relative_to(source)):
                make_folder(copy.parent)
                write_bytes(copy, file.read_bytes())
    except WorkbenchError as error:
        raise WorkbenchError(f"{error} Choose another folder with --dir.") from error
    return folder


def open_lab(wanted: Path | None, options: Sequence[str]) -> None:
    """JupyterLab keeps its own defaults: loopback only, behind a token."""
    from jupyter_server.serverapp import ServerApp
    from jupyterlab.labapp import LabApp

    folder = lab_folder(wanted)
    first = min(notebook.name for notebook in bundled("notebooks").glob("*.ipynb"))
    as_root = ["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []  # as in a container
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        # Jupyter takes Ctrl-C over only on a terminal. Elsewhere it would be raised inside a running request.
        signal.signal(signal.SIGINT, lambda *_: signal.raise_signal(signal.SIGTERM))
    opening = f"--LabApp.default_url=/lab/tree/notebooks/{first}"
    LabApp.launch_instance([f"--notebook-dir={folder}", opening, *as_root, *options])
    if hasattr(app := ServerApp.instance(), "http_server"):  # some options make it do something other than serve
        app.io_loop.run_sync(lambda: _finish_requests(app.http_server))


async def _finish_requests(server: HTTPServer) -> None:
    """Jupyter stops its event loop even in the middle of a request, such as an open tab's for the list of files.

    AnyIO's threads end only with the task that started them, so Python would wait for that one for ever.
    """
    server.stop()
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(server.close_all_connections(), _GRACE)
    with contextlib.suppress(TimeoutError):  # which cancels those that are left
        requests = asyncio.all_tasks() - {asyncio.current_task()}
        await asyncio.wait_for(asyncio.gather(*requests, return_exceptions=True), _GRACE)
