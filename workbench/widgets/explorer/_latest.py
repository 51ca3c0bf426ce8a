"""Background work of which only the latest request matters."""

from __future__ import annotations

import contextlib
import gc
import logging
import threading
import time
from collections.abc import Callable, Iterator

from workbench._display import printable
from workbench._errors import WorkbenchError
from workbench._forks import new_lock
from workbench._progress import Cancelled, Watcher, watched_by

_QUIET = 0.25  # seconds between two reports of progress


class Latest:
    """A new job replaces the one that waits, and stops the one that runs at its next step. No thread idles."""

    def __init__(self, report: Watcher = lambda *_: None, delay: float = 0) -> None:
        """A job starts after `delay` seconds, unless it is replaced by then."""
        self._delay = delay
        self._report, self._changed = report, threading.Condition()
        self._waiting: Callable[[], None] | None = None
        self._stop = self.is_running = False
        self._reported = 0.0

    def submit(self, job: Callable[[], None] | None) -> None:
        """None only stops what there is."""
        with self._changed:
            self._waiting, self._stop = job, True
            self._changed.notify_all()
            if job and not self.is_running:
                self.is_running = True
                threading.Thread(target=self._serve, name="workbench-explorer", daemon=True).start()

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self.is_running)

    def _serve(self) -> None:
        while job := self._next():
            with self._changed:
                if self._delay and self._changed.wait_for(lambda: self._stop, self._delay):
                    continue
            try:
                with watched_by(self._watch):
                    job()
            except Cancelled:
                pass
            except BaseException:  # whoever waits must not wait for ever
                logging.getLogger(__name__).exception("The explorer's background work failed")

    def _next(self) -> Callable[[], None] | None:
        with self._changed:
            job, self._waiting, self._stop, self._reported = self._waiting, None, False, time.monotonic()
            self.is_running = job is not None
            self._changed.notify_all()
            return job

    def _watch(self, doing: str, share: float | None) -> None:
        if self._stop:
            raise Cancelled
        if time.monotonic() - self._reported > _QUIET:
            self._reported = time.monotonic()
            self._report(doing, share)


@contextlib.contextmanager
def reporting(show: Callable[[str], object]) -> Iterator[None]:
    """A background thread has nowhere else to say what went wrong."""
    try:
        yield
    except Cancelled:
        raise
    except BaseException as error:  # a user's pass may even call sys.exit
        show(printable(error if isinstance(error, WorkbenchError) else f"{type(error).__name__}: {error}"))


class _WithoutCollecting(contextlib.ContextDecorator):
    """Copying a large graph sets off a full collection, which in a notebook takes as long as the passes do.

    It counts the threads that are inside, since a job that was stopped leaves while the next one is at work.
    """

    def __init__(self) -> None:
        self._lock, self._inside, self._was_on = new_lock(), 0, False

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._was_on = gc.isenabled()
                gc.disable()
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if self._was_on and not self._inside:
                gc.enable()


without_collecting = _WithoutCollecting()
