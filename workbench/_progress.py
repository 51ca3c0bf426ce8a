"""One progress bar for all nested work. It appears only once the work has proved long, and leaves nothing behind.

Work that runs in the background has a watcher instead, which hears of each step and may stop it by raising `Cancelled`.
"""

from __future__ import annotations

import contextlib
import inspect
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextvars import ContextVar
from types import FrameType
from typing import Any

from tqdm import tqdm

from workbench._forks import in_child, new_lock
from workbench._screens import Screen, current_screen

_DELAY = 2.0  # seconds before the bar appears
_INTERVAL = 0.2  # seconds between two drawings of it
_WITH_TOTAL = "{l_bar}{bar}| {n_fmt}/{total_fmt}{unit} [{elapsed}<{remaining}]{postfix}"
_WITHOUT_TOTAL = "{desc}: {n_fmt}{unit} [{elapsed}]{postfix}"

Watcher = Callable[[str, float | None], None]  # of what is being done, and the share that is done if that is known
_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)
_deadline: ContextVar[float | None] = ContextVar("deadline", default=None)


class Cancelled(BaseException):
    """Like KeyboardInterrupt, it passes through code that handles errors."""


class OutOfTime(BaseException):
    """So does this."""


def progress(description: str, items: Iterable[Any] | None = None, **options: Any) -> Work:
    """Loop over the result, or call its `update` in a `with` block."""
    return Work(description, items, **options)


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


class Work:
    """A loop or a block that counts its steps. The options mean what tqdm's do."""

    def __init__(
        self,
        description: str,
        items: Iterable[Any] | None,
        *,
        total: int | None = None,
        initial: int = 0,
        unit: str = "",
        unit_scale: bool = False,
        bar_format: str | None = None,
        disable: bool = False,
    ) -> None:
        self.description, self.n, self.note = description, initial, ""
        self.total = len(items) if total is None and isinstance(items, Sized) else total
        self.began, self.frame_id = 0.0, 0
        self._items = () if items is None else items
        self._watcher, self._deadline = _watcher.get(), _deadline.get()
        self._is_shown = not (disable or self._watcher)
        style = bar_format or (_WITH_TOTAL if self.total else _WITHOUT_TOTAL)
        self._style: dict[str, Any] = {"initial": initial, "unit": unit, "unit_scale": unit_scale, "bar_format": style}

    def __enter__(self) -> Work:
        self.began, self.frame_id = time.monotonic(), _driver_id()
        if self._is_shown:
            _bar.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_shown:
            _bar.remove(self)

    def __iter__(self) -> Iterator[Any]:
        with self:
            self.update(0)
            for item in self._items:
                if self._deadline is not None and time.monotonic() > self._deadline:
                    raise OutOfTime
                yield item
                self.frame_id = _driver_id()  # an iterator can be handed on
                self.update()

    def update(self, n: int = 1) -> None:
        self.n += n
        if self._watcher:
            self._watcher(self.description, self.n / self.total if self.total else None)
        elif self._is_shown:
            _bar.step()

    def meter(self, plain: bool) -> str:
        elapsed = time.monotonic() - self.began
        total = max(self.total, self.n) if self.total else 0  # tqdm drops a total that is exceeded
        return tqdm.format_meter(
            self.n, total, elapsed, prefix=self.description, ascii=plain, postfix=self.note, **self._style
        )

    def summary(self) -> str:
        return f"{self.description} {self.n / self.total:.0%}" if self.total else self.description


class _Bar:
    """The meter of the outermost work, and then the name of the innermost."""

    def __init__(self) -> None:
        self._lock = new_lock()
        self.forget()

    def forget(self) -> None:
        self._open: dict[Work, None] = {}  # oldest first
        self._screen: Screen | None = None  # while the bar is on it
        self._drawn, self._is_outdated = -math.inf, False

    def add(self, work: Work) -> None:
        self._open[work] = None

    def remove(self, work: Work) -> None:
        self._open.pop(work, None)
        if self._screen and not self._long_work():
            self._refresh()

    def step(self) -> None:
        if (now := time.monotonic()) - self._drawn >= _INTERVAL:
            self._drawn = now
            self._refresh()

    def _refresh(self) -> None:
        """The lock's holder draws for everyone: it may be this very thread, if the collector has closed a loop."""
        self._is_outdated = True
        while self._is_outdated and not self._lock.locked():
            with self._lock, contextlib.suppress(OSError, ValueError):  # a closed terminal must not stop the work
                self._is_outdated = False
                self._draw()

    def _draw(self) -> None:
        works = self._long_work()
        screen = current_screen() if works else None
        if self._screen and self._screen is not screen:
            self._screen.erase()
        self._screen = screen
        if screen:
            meter = works[0].meter(screen.is_plain)
            screen.show(f"{meter} > {works[-1].summary()}" if len(works) > 1 else meter)

    def _long_work(self) -> list[Work]:
        """All that is under way, if any of it has proved long."""
        works, long_ago = list(self._open), time.monotonic() - _DELAY
        if not works or works[0].began > long_ago:
            return []
        # A traceback can keep a failed loop's iterator open for as long as the session lasts.
        running = {id(frame) for top in sys._current_frames().values() for frame in _stack(top)}
        works = [work for work in works if work.frame_id in running]
        return works if works and works[0].began <= long_ago else []


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _driver_id() -> int:
    """Of the frame that stays on the stack while the work goes on, as a generator's does not."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return id(frame)


_bar = _Bar()
in_child(_bar.forget)  # the parent's bar is the parent's to erase
