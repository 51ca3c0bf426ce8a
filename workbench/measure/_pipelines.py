"""Memory and time of the constant pipelines and of other optimisers, each from file to file in a fresh process."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import math
import numbers
import os
import statistics
import sys
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench._display import in_bytes
from workbench._errors import WorkbenchError, check_choices, check_count, missing_extra
from workbench._files import StrPath, as_path
from workbench._load import load
from workbench._progress import progress
from workbench.constants._pool import PIPELINES
from workbench.constants._workers import THREADS
from workbench.graph._load import load_file
from workbench.graph._model import Model, weight_bytes
from workbench.graph._nodes import constant, count_nodes, is_op
from workbench.graph._save import save
from workbench.graph._sticks import STICKIFIED_CONSTANT, is_ours
from workbench.graph._text import TEXT_SUFFIXES
from workbench.measure import _optimizers
from workbench.measure._machine import describe_machine
from workbench.measure._process import Trace, free_memory, watch
from workbench.measure._record import Record
from workbench.zoo import models

Row = dict[str, Any]
_MOST_SAMPLES, _MOST_REPEATS = 500, 100


def compare_pipelines(
    model: Model | StrPath,
    pipelines: Iterable[str] = PIPELINES,
    *,
    peers: Iterable[str] | None = (),
    stickify: bool = False,
    repeats: int = 1,
    memory_limit: float | None = None,
    folder: StrPath | None = None,
) -> Record:
    """Optimise a model from file to file with each tool, and record resident memory over time, the peak and the time.

    model:        a model, which is saved first, or the path of one.
    peers:        any of "onnxruntime", "onnxsim", "onnxslim" and "onnxscript", or None for those that are installed.
    stickify:     whether the pipelines also stickify. No peer can.
    repeats:      how many rounds the tools take turns for. The run of median time is kept.
    memory_limit: in bytes. A run that passes it is stopped and reported. At most 80% of the free memory.
    folder:       where the temporary files go. It needs room for the model twice.
    """
    tools = check_choices("pipeline", pipelines, PIPELINES)
    asked = list(_optimizers.PEERS) if peers is None else check_choices("peer", peers, _optimizers.PEERS)
    missing = [name for name in asked if importlib.util.find_spec(name) is None]
    if missing and peers is not None:
        raise missing_extra(missing[0], "peers")
    if not (tools := tools + [name for name in asked if name not in missing]):
        raise WorkbenchError("There is nothing to compare: pipelines and peers are both empty.")
    repeats = check_count("repeats", repeats, _MOST_REPEATS)
    if memory_limit is not None and not (isinstance(memory_limit, numbers.Real) and float(memory_limit) > 0):
        raise WorkbenchError(f"memory_limit must be a positive number of bytes, not {memory_limit!r}.")
    limit = int(min(0.8 * free_memory(), memory_limit or math.inf))

    loaded = load(model)
    path = as_path(model) if isinstance(model, str | os.PathLike) and model not in models() else None
    runs: dict[str, list[Run]] = {tool: [] for tool in tools}
    with scratch_folder(folder) as scratch:
        if path is None or path.suffix.lower() in TEXT_SUFFIXES:
            save(loaded, path := scratch / "model.onnx", side_file=True)
        turns = [tools[(first + i) % len(tools)] for first in range(repeats) for i in range(len(tools))]
        for tool in progress("Measuring", turns, unit=" runs"):
            runs[tool].append(run_tool(tool, path, bool(stickify), limit, scratch))

    tables: dict[str, list[Row]] = {"runs": [], "samples": [], "marks": []}
    for tool, own in runs.items():
        kept = next((run for run in own if run.reason), None) or sorted(own, key=_seconds)[len(own) // 2]
        tables["runs"].append({"tool": tool, **_summary(kept, own, runs.get("onnxruntime", []))})
        tables["samples"] += [{"tool": tool, "seconds": at, "bytes": size} for at, size in _thinned(kept.trace)]
        tables["marks"] += [{"tool": tool, **mark} for mark in kept.marks]
    tables["skipped"] = [{"engine": name, "reason": "it is not installed"} for name in missing]
    settings = {"model": loaded._label, "model_bytes": weight_bytes(loaded._ir), "stickify": bool(stickify)}
    settings |= {"threads": THREADS, "repeats": repeats, "memory_limit": limit}
    return Record("pipelines", describe_machine(), settings, tables)


@dataclass(frozen=True)
class Run:
    trace: Trace
    marks: list[Row]
    reason: str | None  # why there is no result
    result: Row


@contextlib.contextmanager
def scratch_folder(within: StrPath | None) -> Iterator[Path]:
    parent = Path(tempfile.gettempdir()) if within is None else as_path(within)
    try:
        made = tempfile.TemporaryDirectory(prefix="workbench-", dir=parent)
    except OSError as error:
        raise WorkbenchError(f"Cannot make temporary files in '{parent}': {error.strerror}.") from error
    with made as name:
        yield Path(name)


def command_for(tool: str, source: Path, output: Path, stickify: bool = False) -> list[str]:
    files = {"source": str(source), "output": str(output), "marks": str(output.with_name("marks"))}
    job = {"tool": tool, "stickify": stickify, "side_file": f"{output.name}.data", "threads": THREADS}
    return [sys.executable, "-P", _optimizers.__file__, json.dumps(job | files | {"path": list(map(str, sys.path))})]


def run_tool(tool: str, source: Path, stickify: bool, limit: int, scratch: Path) -> Run:
    with scratch_folder(scratch) as folder:
        output, log, marked = folder / "out.onnx", folder / "log", folder / "marks"
        marked.touch()
        trace = watch(command_for(tool, source, output, stickify), limit, log)
        marks = [json.loads(line) for line in marked.read_text().split("\n")[:-1]]  # a kill may cut the last short
        for mark in marks:
            mark["seconds"] = mark.pop("at") - trace.start
        if trace.stopped:
            return Run(trace, marks, f"it passed the limit of {in_bytes(limit)}", {})
        try:
            if trace.status:
                raise WorkbenchError(_last_words(log, trace.status))
            return Run(trace, marks, None, _describe(output))
        except WorkbenchError as error:
            reason = str(error).replace(f"{folder}{os.sep}", "").replace(f"{source.parent}{os.sep}", "")
            return Run(trace, marks, reason[:300], {})


def _last_words(log: Path, status: int) -> str:
    if status < 0:
        return f"it was ended by signal {-status}" + ", perhaps for want of memory" * (status == -9)
    return log.read_text(errors="replace").strip().rpartition("\n")[2] or f"it ended with status {status}"


def _describe(output: Path) -> Row:
    """What a tool wrote, so that one that is fast because it folded less shows up."""
    model = load_file(output)._ir
    unfolded = set()
    for node in model.graph.all_nodes():
        inputs = [value for value in node.inputs if value is not None]
        folded = is_op(node, "Constant") or is_ours(node, STICKIFIED_CONSTANT)
        if inputs and not folded and all(constant(value) or value.producer() in unfolded for value in inputs):
            unfolded.add(node)
    checksum = 0
    for path in sorted(output.parent.glob(f"{output.name}*")):
        with path.open("rb") as file:
            while block := file.read(2**20):
                checksum = zlib.crc32(block, checksum)
    nodes = count_nodes(model.graph)
    return {"nodes": nodes, "unfolded": len(unfolded), "bytes": weight_bytes(model), "checksum": f"{checksum:08x}"}


def _seconds(run: Run) -> float:
    return run.trace.seconds


def _summary(kept: Run, own: list[Run], peer: list[Run]) -> Row:
    times = [_seconds(run) for run in own if bool(run.reason) == bool(kept.reason)]
    row = {
        "status": "stopped" if kept.trace.stopped else "failed" if kept.reason else "done",
        "reason": kept.reason,
        "peak_bytes": max(run.trace.peak for run in own),
        "seconds": _seconds(kept),
        "least_seconds": min(times),
        "most_seconds": max(times),
    }
    if peer and not any(run.reason for run in (*own, *peer)):  # a ratio for each round, as in `benchmark`
        row["speedup"] = statistics.median(_seconds(b) / _seconds(a) for a, b in zip(own, peer, strict=True))
    return row | kept.result


def _thinned(trace: Trace) -> list[tuple[float, int]]:
    """The highest sample of each stretch."""
    step = math.ceil(len(trace.samples) / _MOST_SAMPLES) or 1
    stretches = (trace.samples[start : start + step] for start in range(0, len(trace.samples), step))
    return [(round(at, 3), size) for at, size in (max(each, key=lambda sample: sample[1]) for each in stretches)]
