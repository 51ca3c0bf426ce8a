"""Memory and time of the constant pipelines and of other optimisers, each from file to file in a fresh process."""

from __future__ import annotations

import importlib.util
import zlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from workbench._arithmetic import ceil_div
from workbench._errors import WorkbenchError, check_choices, check_count, missing_extra
from workbench._files import StrPath
from workbench._load import load
from workbench._progress import progress
from workbench.constants._pool import PIPELINES
from workbench.constants._workers import THREADS
from workbench.graph._model import Model, weight_bytes
from workbench.graph._nodes import constant, count_nodes, is_op
from workbench.graph._sticks import STICKIFIED_CONSTANT, is_stick_op
from workbench.graph.io._load import load_file
from workbench.measure import _jobs
from workbench.measure._launch import (
    MOST_REPEATS,
    Run,
    binary_file,
    in_turns,
    launch,
    scratch_folder,
    settle_limit,
    without_paths,
)
from workbench.measure._machine import describe_machine
from workbench.measure._process import Trace
from workbench.measure._record import Record

Row = dict[str, Any]
_MOST_SAMPLES = 500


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
    asked = list(_jobs.PEERS) if peers is None else check_choices("peer", peers, _jobs.PEERS)
    missing = [name for name in asked if importlib.util.find_spec(name) is None]
    if missing and peers is not None:
        raise missing_extra(missing[0], "peers")
    if not (tools := tools + [name for name in asked if name not in missing]):
        raise WorkbenchError("There is nothing to compare: pipelines and peers are both empty.")
    repeats = check_count("repeats", repeats, MOST_REPEATS)
    limit, loaded = settle_limit(memory_limit), load(model)

    runs: dict[str, list[Run]] = {tool: [] for tool in tools}
    with scratch_folder(folder) as scratch:
        path = binary_file(model, loaded, scratch)
        for tool in progress("Measuring", in_turns(tools, repeats), unit=" runs"):
            runs[tool].append(_run(tool, path, bool(stickify), limit, scratch))

    tables: dict[str, list[Row]] = {"runs": [], "samples": [], "marks": []}
    for tool, own in runs.items():
        kept = next((run for run in own if run.reason), None) or _typical(own)
        tables["runs"].append({"tool": tool, **_summary(kept, own, runs.get("onnxruntime", []))})
        tables["samples"] += [{"tool": tool, "seconds": at, "bytes": size} for at, size in _thinned(kept.trace)]
        tables["marks"] += [{"tool": tool, **mark} for mark in kept.marks]
    tables["skipped"] = [{"engine": name, "reason": "it is not installed"} for name in missing]
    settings = {"model": loaded._label, "model_bytes": weight_bytes(loaded._ir), "stickify": bool(stickify)}
    settings |= {"threads": THREADS, "repeats": repeats, "memory_limit": limit}
    return Record("pipelines", describe_machine(), settings, tables)


def job_for(tool: str, source: Path, output: Path, stickify: bool = False) -> _jobs.Job:
    files = {"source": str(source), "output": str(output), "side_file": f"{output.name}.data"}
    return {"task": "optimize", "tool": tool, "stickify": stickify, "threads": THREADS, **files}


def _run(tool: str, source: Path, stickify: bool, limit: int, scratch: Path) -> Run:
    with scratch_folder(scratch) as folder:
        job = job_for(tool, source, output := folder / "out.onnx", stickify)
        run = launch(job, limit, folder)
        try:
            return run if run.reason else replace(run, result=_describe(output))
        except WorkbenchError as error:
            return replace(run, reason=without_paths(str(error), folder))


def _describe(output: Path) -> Row:
    """What a tool wrote, so that one that is fast because it folded less shows up."""
    model = load_file(output)._ir
    unfolded = set()
    for node in model.graph.all_nodes():
        inputs = [value for value in node.inputs if value is not None]
        folded = is_op(node, "Constant") or is_stick_op(node, STICKIFIED_CONSTANT)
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


def _typical(runs: list[Run]) -> Run:
    return sorted(runs, key=_seconds)[len(runs) // 2]


def _summary(kept: Run, own: list[Run], peer: list[Run]) -> Row:
    times = [_seconds(run) for run in own if bool(run.reason) == bool(kept.reason)]
    row = {
        "status": kept.status,
        "reason": kept.reason,
        "peak_bytes": max(run.trace.peak for run in own),
        "seconds": _seconds(kept),
        "least_seconds": min(times),
        "most_seconds": max(times),
    }
    if peer and not any(run.reason for run in (*own, *peer)):
        row["speedup"] = _seconds(_typical(peer)) / _seconds(kept)
    return row | kept.result


def _thinned(trace: Trace) -> list[tuple[float, int]]:
    """The highest sample of each stretch."""
    step = ceil_div(len(trace.samples), _MOST_SAMPLES) or 1
    stretches = (trace.samples[start : start + step] for start in range(0, len(trace.samples), step))
    return [(round(at, 3), size) for at, size in (max(each, key=lambda sample: sample[1]) for each in stretches)]
