"""The time and memory of compiling with constants early and late, and of the next set of weights."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from workbench._errors import WorkbenchError, check_choices, check_count, listed
from workbench._files import StrPath
from workbench._load import load
from workbench._progress import progress
from workbench.graph._model import Model, weight_bytes
from workbench.measure._engines import PEER
from workbench.measure._launch import MOST_REPEATS, Run, binary_file, in_turns, launch, scratch_folder, settle_limit
from workbench.measure._machine import describe_machine
from workbench.measure._quality import compare
from workbench.measure._record import Record
from workbench.runtime._code import MOST_THREADS
from workbench.runtime._examples import example_feeds, shapes_of
from workbench.runtime._feeds import Shapes

Row = dict[str, Any]
WAYS = ("early", "late", "cached", PEER)


def compare_compiling(
    model: Model | StrPath,
    shapes: Shapes | None = None,
    *,
    ways: Iterable[str] = WAYS,
    threads: int = 1,
    repeats: int = 1,
    memory_limit: float | None = None,
    folder: StrPath | None = None,
) -> Record:
    """Get from a file to a function in several ways, each in a fresh process, and then give it weights again.

    ways: "early" reads and folds the weights in memory, and then compiles. "late" compiles without constants, and
          then collects. Both start with an empty kernel cache; "cached" is "late" with a full one. "onnxruntime" opens
          a session. The other options are those of `compare_pipelines`.
    """
    if not (chosen := check_choices("way", ways, WAYS)):
        raise WorkbenchError(f"ways is empty. Choose from: {listed(WAYS)}.")
    threads, repeats = check_count("threads", threads, MOST_THREADS), check_count("repeats", repeats, MOST_REPEATS)
    limit, loaded = settle_limit(memory_limit), load(model)
    feeds = example_feeds(loaded, shapes)

    runs: dict[str, list[Run]] = {way: [] for way in chosen}
    with scratch_folder(folder) as scratch:
        np.savez(scratch / "feeds.npz", *feeds.values())
        job: Row = {"task": "compile", "shapes": shapes_of(feeds), "threads": threads}
        job |= {"source": str(binary_file(model, loaded, scratch)), "feeds": str(scratch / "feeds.npz")}

        def run(way: str) -> Run:
            with scratch_folder(scratch) as own:
                files = {"cache": str(scratch if way == "cached" else own), "output": str(scratch / f"{way}.npz")}
                return launch(job | files | {"tool": way}, limit, own)

        if "cached" in chosen:
            run("cached")
        for way in progress("Measuring", in_turns(chosen, repeats), unit=" runs"):
            runs[way].append(run(way))
        outputs = {way: _outputs(scratch / f"{way}.npz") for way in chosen if not any(r.reason for r in runs[way])}

    tables: dict[str, list[Row]] = {"phases": [], "checks": []}
    for way, own in runs.items():
        failed = next((each for each in own if each.reason), None)
        tables["phases"] += [{"way": way, **row} for row in _phases([failed] if failed else own)]
        checked = compare(outputs[way], outputs[PEER]) if way != PEER and {way, PEER} <= set(outputs) else {}
        reason = failed.reason if failed else None
        tables["checks"].append({"way": way, "status": (failed or own[0]).status, "reason": reason, **checked})
    settings = {"model": loaded._label, "model_bytes": weight_bytes(loaded._ir), "shapes": shapes_of(feeds)}
    settings |= {"threads": threads, "repeats": repeats, "memory_limit": limit}
    return Record("compiling", describe_machine(), settings, tables)


def _outputs(path: Path) -> dict[str, np.ndarray]:
    with np.load(path) as arrays:
        return dict(arrays)


def _phases(runs: list[Run]) -> list[Row]:
    """The first mark is the end of the imports."""
    rows = []
    for phase in zip(*(itertools.pairwise(run.marks) for run in runs), strict=True):
        times = [end["seconds"] - start["seconds"] for start, end in phase]
        peak = max(_peak_until(end, run) for (_, end), run in zip(phase, runs, strict=True))
        spread = {"seconds": statistics.median(times), "least_seconds": min(times), "most_seconds": max(times)}
        rows.append({"phase": phase[0][1]["step"], **spread, "peak_bytes": peak})
    return rows


def _peak_until(mark: Row, run: Run) -> int:
    return max([mark["peak_bytes"], *(size for at, size in run.trace.samples if at <= mark["seconds"])])
