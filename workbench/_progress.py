"""Progress bars that appear only once the work has proved long, and leave nothing behind.

Work that runs in the background has a watcher instead, which hears of each step and may stop it by raising `Cancelled`.
"""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

Watcher = Callable[[str, float | None], None]  # of what is being done, and the share that is done if that is known
_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)
_deadline: ContextVar[float | None] = ContextVar("deadline", default=None)


class Cancelled(BaseException):
    """Like KeyboardInterrupt, it passes through code that handles errors."""


class OutOfTime(BaseException):
    """So does this."""


def progress(description: str, items: Iterable[Any] | None = None, **options: Any) -> tqdm[Any]:
    if items is not None and (deadline := _deadline.get()) is not None:
        options.setdefault("total", len(items) if isinstance(items, Sized) else None)
        items = _before(deadline, items)
    if watcher := _watcher.get():
        return _Watched(watcher, description, items, options.get("total"))
    stream = sys.stdout if "ipykernel" in sys.modules else sys.stderr  # a notebook paints stderr like an error
    return tqdm(items, description, file=stream, delay=2, leave=False, **options)


def tell(description: str, share: float | None = None) -> None:
    """For a wait that has no bar."""
    if watcher := _watcher.get():
        watcher(description, share)


@contextlib.contextmanager
def watched_by(watcher: Watcher) -> Iterator[None]:
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """After so long, the next step of any work that shows its progress raises `OutOfTime`."""
    token = _deadline.set(time.monotonic() + seconds)
    try:
        yield
    finally:
        _deadline.reset(token)


def _before(deadline: float, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        if time.monotonic() > deadline:
            raise OutOfTime
        yield item


class _Watched(tqdm):
    def __init__(self, watcher: Watcher, description: str, items: Iterable[Any] | None, total: int | None) -> None:
        super().__init__(items, total=total, disable=True)
        self._watcher, self._description = watcher, description

    def __iter__(self) -> Iterator[Any]:
        self.update(0)
        for item in self.iterable:
            yield item
            self.update()

    def update(self, n: float | None = 1) -> None:
        self.n += n or 0
        self._watcher(self._description, self.n / self.total if self.total else None)
