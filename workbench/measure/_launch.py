"""Giving a job of `_jobs.py` to a fresh process, and reading what became of it."""

from __future__ import annotations

import contextlib
import json
import math
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench import _staging
from workbench._display import in_bytes
from workbench._errors import WorkbenchError, check_bytes
from workbench._files import StrPath, as_path
from workbench.graph._model import Model
from workbench.graph._text import TEXT_SUFFIXES
from workbench.graph.io._save import save
from workbench.measure import _jobs
from workbench.measure._private import impersonal
from workbench.measure._process import Trace, free_memory, how_it_ended, python, watch
from workbench.zoo._models import is_named

MOST_REPEATS = 100


@dataclass(frozen=True)
class Run:
    trace: Trace
    marks: list[dict[str, Any]]
    reason: str | None  # why there is no result
    result: dict[str, Any] = field(default_factory=dict)

    @property
    def status(self) -> str:
        return "stopped" if self.trace.stopped else "failed" if self.reason else "done"


def settle_limit(memory_limit: float | None) -> int:
    return int(
        min(0.8 * free_memory(), math.inf if memory_limit is None else check_bytes("memory_limit", memory_limit))
    )


def in_turns(tools: list[str], rounds: int) -> list[str]:
    """Each round starts with another tool."""
    return [tools[(first + i) % len(tools)] for first in range(rounds) for i in range(len(tools))]


@contextlib.contextmanager
def scratch_folder(within: StrPath | None) -> Iterator[Path]:
    parent = Path(tempfile.gettempdir()) if within is None else as_path(within)
    with contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(_staging.scratch_folder(None if within is None else parent))
            folder.chmod(0o700)  # it will hold the model
        except OSError as error:
            raise WorkbenchError(f"Cannot make temporary files in '{parent}': {error.strerror}.") from error
        yield folder


def binary_file(given: Model | StrPath, loaded: Model, scratch: Path) -> Path:
    """The file that was given, if every tool can read that. Otherwise the model is saved."""
    path = as_path(given) if isinstance(given, str | os.PathLike) and not is_named(given) else None
    if path is None or path.suffix.lower() in TEXT_SUFFIXES:
        save(loaded, path := scratch / "model.onnx", side_file=True)
    return path


def command(job: _jobs.Job, folder: Path) -> list[StrPath]:
    return python(_jobs.__file__, json.dumps(job | {"marks": str(folder / "marks")}))


def launch(job: _jobs.Job, limit: int, folder: Path) -> Run:
    """`folder` is the job's own."""
    log, marked = folder / "log", folder / "marks"
    marked.touch()
    trace = watch(command(job, folder), limit, log)
    marks = [json.loads(line) for line in marked.read_text().split("\n")[:-1]]  # a kill may cut the last short
    for mark in marks:
        mark["seconds"] = mark.pop("at") - trace.start
        trace.peak = max(trace.peak, mark["peak_bytes"])
    if trace.stopped:
        return Run(trace, marks, f"it passed the limit of {in_bytes(limit)}")
    return Run(trace, marks, without_paths(_last_words(log, trace.status), folder) if trace.status else None)


def without_paths(reason: str, folder: Path) -> str:
    return impersonal(reason.replace(f"{folder}{os.sep}", ""))[:300]


def _last_words(log: Path, status: int) -> str:
    said = "" if status < 0 else log.read_text(errors="replace").strip().rpartition("\n")[2]
    return said or f"it {how_it_ended(status)}"
