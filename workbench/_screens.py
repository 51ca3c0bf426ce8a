"""Where one line of text can be shown and then taken back: a terminal, or a notebook's cell."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import uuid
from typing import Any, TextIO


def current_screen() -> Screen | None:
    """None if nobody is looking, as in a pipe."""
    shell: Any = sys.modules["IPython"].get_ipython() if "ipykernel.zmqshell" in sys.modules else None
    if hasattr(shell, "kernel"):
        request = shell.get_parent() or {}
        if not request.get("content", {}).get("allow_stdin", True):  # nbclient and nbconvert, which have no user
            return None
        return _cell(shell, request.get("header", {}).get("msg_id"))
    return _terminal if sys.stderr and sys.stderr.isatty() else None


class Terminal:
    """Uses only carriage returns and spaces, since Windows's older consoles know no escape codes."""

    def __init__(self) -> None:
        self._shown: tuple[TextIO, int] | None = None  # on which stream, and by which process
        self._stand_ins: dict[int, _Erasing] = {}  # kept, since `print` holds no reference to the one it writes to

    @property
    def is_plain(self) -> bool:
        return "utf" not in (getattr(sys.stderr, "encoding", None) or "").lower()

    def show(self, line: str) -> None:
        stream = _unwrapped(sys.stderr)
        self._shown = stream, os.getpid()
        for name in ("stdout", "stderr"):
            if (real := _unwrapped(getattr(sys, name))) and real.isatty():
                setattr(sys, name, self._stand_ins.setdefault(id(real), _Erasing(real)))
        width = _width(stream) - 2  # the ^C that a terminal echoes must not wrap
        stream.write("\r" + "".join(filter(str.isprintable, line))[:width].ljust(width))
        stream.flush()

    def erase(self) -> None:
        if not (shown := self._shown):
            return
        self._shown, (stream, process) = None, shown
        sys.stdout, sys.stderr = _unwrapped(sys.stdout), _unwrapped(sys.stderr)
        if process == os.getpid():
            with contextlib.suppress(OSError, ValueError):  # it has been closed
                stream.write("\r" + " " * _width(stream) + "\r")
                stream.flush()


class _Erasing:
    """Stands in for a stream while the line is shown, so that a print, a warning or a traceback gets a clean line."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        _terminal.erase()
        return self.stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def _unwrapped(stream: Any) -> TextIO:
    return stream.stream if isinstance(stream, _Erasing) else stream


def _width(stream: TextIO) -> int:
    """Less the last column, where some terminals wrap."""
    try:
        return (os.get_terminal_size(stream.fileno()).columns or 80) - 1
    except OSError:  # IDLE's shell, for one, only claims to be a terminal
        return 79


class Cell:
    """A display that is updated in place.

    Jupyter's protocol removes either all of a cell's outputs or none. So this one ends with no data, and no height.
    """

    is_plain = False

    def __init__(self, shell: Any) -> None:
        self._shell, self._id = shell, uuid.uuid4().hex
        self._exists = self._is_shown = False

    def show(self, line: str) -> None:
        if not self._is_shown:
            self._is_shown = True
            self._shell.events.register("post_execute", self.erase)  # an error may leave its loop open
        self._publish({"text/plain": line})

    def erase(self) -> None:
        if self._is_shown:
            self._is_shown = False
            self._shell.events.unregister("post_execute", self.erase)
            self._publish({})

    def _publish(self, data: dict[str, str]) -> None:
        exists, self._exists = self._exists, True
        self._shell.display_pub.publish(data, transient={"display_id": self._id}, update=exists)


@functools.lru_cache(maxsize=1)
def _cell(shell: Any, request_id: str | None) -> Cell:
    """One for each run of a cell, however many bars follow one another in it."""
    return Cell(shell)


Screen = Terminal | Cell
_terminal = Terminal()
atexit.register(_terminal.erase)
