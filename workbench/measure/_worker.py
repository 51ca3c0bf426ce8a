"""A process that measures, so that a notebook's own work does not disturb a timing, and a crash does not end it.

It reads a job from each line of its input, and writes lines of JSON. An empty line cancels the job that is under way.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import queue
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from workbench._errors import WorkbenchError
from workbench._progress import Cancelled, tell, watched_by
from workbench.measure._process import how_it_ended, python, start
from workbench.measure._steps import Measurement, Original, Row

_GRACE = 1.0  # seconds that a cancelled job has to stop, before its process is ended
_IDLE = 600  # seconds without a job, after which it ends. The next job starts another


class Worker:
    """It starts at once, so that its imports are done by the time that there is a job. One thread uses it at a time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._start()

    def run(self, job: Row) -> Iterator[Row]:
        if self._process.poll() is not None:
            self.close()
            self._start()
        self._send(json.dumps(job))
        doing, ended = ("Starting", None), False
        try:
            while not ended:
                tell(*doing)
                with contextlib.suppress(queue.Empty):
                    message = self._messages.get(timeout=0.03)
                    doing, ended = message.get("progress", doing), "end" in message
                    if "row" in message:
                        yield message["row"]
                    elif ended and message["end"]:
                        raise WorkbenchError(message["end"])
        finally:
            if not ended:
                self._cancel()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        with contextlib.suppress(OSError):
            self._input.close()

    def _start(self) -> None:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        # In a session of its own, since Jupyter interrupts a kernel's whole process group.
        self._process = start(python(__file__, self._folder), **pipes, start_new_session=True)
        assert self._process.stdin is not None
        self._input, self._messages = self._process.stdin, queue.SimpleQueue[Row]()
        threading.Thread(target=_relay, args=(self._process, self._messages), daemon=True).start()

    def _send(self, line: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # its end is reported by the relay
            print(line, file=self._input, flush=True)

    def _cancel(self) -> None:
        self._send("")
        deadline = time.monotonic() + _GRACE
        try:
            while "end" not in self._messages.get(timeout=max(deadline - time.monotonic(), 0)):
                pass
        except queue.Empty:
            self.close()


def _relay(process: subprocess.Popen[str], messages: queue.SimpleQueue[Row]) -> None:
    assert process.stdout is not None
    with process.stdout, contextlib.suppress(ValueError):  # a kill may cut the last line short
        for line in process.stdout:
            messages.put(json.loads(line))
    messages.put({"end": f"The measuring process {how_it_ended(process.wait())}"})


def _serve() -> None:
    output = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # so that nothing else can write between the messages
    jobs = queue.SimpleQueue[tuple[Row, threading.Event]]()
    threading.Thread(target=_listen, args=(jobs,), daemon=True).start()
    import workbench.backends.cpu._backend  # noqa: F401  # LLVM loads while it waits

    originals = functools.lru_cache(maxsize=1)(Original)

    @functools.lru_cache(maxsize=1)  # its steps share one compiled function
    def measurement(described: str) -> Measurement:
        job = json.loads(described)
        return Measurement(originals(Path(job["folder"])), job)

    while True:
        try:
            job, cancelled = jobs.get(timeout=_IDLE)
        except queue.Empty:
            os._exit(0)
        failure = None
        try:
            with watched_by(_Reporter(output, cancelled)):
                if (step := job.pop("step")) == "memory":  # which needs the room, and not the function
                    measurement.cache_clear()
                print(json.dumps({"row": measurement(json.dumps(job)).row(step)}), file=output, flush=True)
        except Cancelled:
            pass
        except Exception as error:
            failure = str(error) if isinstance(error, WorkbenchError) else f"{type(error).__name__}: {error}"
        print(json.dumps({"end": failure}), file=output, flush=True)


def _listen(jobs: queue.SimpleQueue[tuple[Row, threading.Event]]) -> None:
    cancelled = threading.Event()
    for line in sys.stdin:
        if line.strip():
            jobs.put((json.loads(line), cancelled := threading.Event()))
        else:
            cancelled.set()
    shutil.rmtree(sys.argv[1], ignore_errors=True)  # the other end has gone without tidying up: a kernel was killed
    os._exit(0)


class _Reporter:
    def __init__(self, output: IO[str], cancelled: threading.Event) -> None:
        self._output, self._cancelled, self._last = output, cancelled, 0.0

    def __call__(self, doing: str, share: float | None) -> None:
        if self._cancelled.is_set():
            raise Cancelled
        if time.monotonic() - self._last > 0.2:
            self._last = time.monotonic()
            print(json.dumps({"progress": [doing, share]}), file=self._output, flush=True)


if __name__ == "__main__":
    _serve()
