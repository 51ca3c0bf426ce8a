"""The measurements of one configuration, as a worker process makes them. Each adds a few fields to its row."""

from __future__ import annotations

import contextlib
import functools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from workbench._dataset import Dataset
from workbench._errors import WorkbenchError
from workbench._progress import tell
from workbench._timing import beside, interleave
from workbench.graph._model import Model
from workbench.graph._sticks import is_stick_op
from workbench.graph.io._load import load_file
from workbench.measure._configuration import as_schedules
from workbench.measure._engines import PEER, Engine, open_engine
from workbench.measure._kernel_times import peaks_for, time_kernels
from workbench.measure._launch import launch, scratch_folder, settle_limit
from workbench.measure._machine import describe_machine
from workbench.measure._quality import accuracy, compare, drift, leeway, mismatch
from workbench.measure._trials import Trials
from workbench.runtime._compile import compile
from workbench.runtime._examples import shapes_of
from workbench.runtime._function import Function

Row = dict[str, Any]
STEPS = ("latency", "error", "accuracy", "memory")


class Original:
    """What all of a model's configurations share. Its files are in one folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.model = folder, load_file(folder / "original.onnx")
        self.feeds = _feeds_in(folder / "feeds.npz")
        self.peaks: dict[int, dict[str, float]] = {}  # by the number of threads
        self.peer = functools.lru_cache(maxsize=1)(
            lambda n: open_engine(PEER, self.model, shapes_of(self.feeds), n, None)
        )

    @functools.cached_property
    def trials(self) -> Trials:
        about = json.loads((self.folder / "inputs.json").read_text())
        return Trials(self.model, about["shapes"], [_feeds_in(self.folder / name) for name in about["given"]] or None)

    @functools.cached_property
    def scored(self) -> tuple[Dataset, int] | None:
        """The pictures, and how many they were chosen from."""
        if not (self.folder / "labels.npy").exists():
            return None
        (name,), (*labels, classes, open_ended, offered) = self.feeds, np.load(self.folder / "labels.npy").tolist()
        pictures = np.load(self.folder / "pictures.npy", mmap_mode="r")
        data = Dataset(pictures, np.array(labels), [""] * classes, lambda x: {name: np.array(x[0])}, bool(open_ended))
        return data, offered

    @functools.cached_property
    def accuracy(self) -> float:
        assert self.scored is not None
        return accuracy(self.peer(1), self.scored[0])["accuracy"]


class Measurement:
    def __init__(self, original: Original, job: Row) -> None:
        self._original, self._job, self._feeds = original, job, original.feeds
        self._threads, self._shapes = job["threads"], shapes_of(original.feeds)

    def row(self, step: str) -> Row:
        try:
            return getattr(self, f"_{step}")()
        except (WorkbenchError, MemoryError) as error:
            reason = str(error).replace(f"{self._original.folder}", "") or "There was not enough memory."
            return {f"{step}_failure": reason}

    @functools.cached_property
    def _model(self) -> Model:
        return load_file(Path(self._job["model"]))

    @functools.cached_property
    def _function(self) -> Function:
        schedules = as_schedules(self._job["schedules"])
        return self._unscheduled.with_schedules(schedules) if schedules else self._unscheduled

    @functools.cached_property
    def _unscheduled(self) -> Function:
        tell("Compiling")
        job = self._job
        return compile(self._model, self._shapes, backend=job["backend"], threads=self._threads, **job["compiling"])

    def _latency(self) -> Row:
        """Beside ONNX Runtime on the original, and on this very model."""
        function, start = self._function, time.perf_counter()
        engines: dict[str, Engine] = {"ours": function}
        row: Row = {
            "compile_s": sum(sum(each.report.seconds.values()) for each in {function, self._unscheduled}),
            "fallback_nodes": len(function.fallback_nodes),
            "compiled_with": ",".join(each.name for each in function.report.passes),
            "steps": len(function.bundle.steps),
        }
        if not any(map(is_stick_op, self._model._ir.graph)):
            engines["peer"] = open_engine(PEER, self._model, self._shapes, self._threads, None)
            row["peer_setup_s"] = time.perf_counter() - start
        engines["original"] = self._original.peer(self._threads)
        calls: dict[str, Callable[[], object]] = {n: functools.partial(e.run, self._feeds) for n, e in engines.items()}
        with threadpool_limits(self._threads) if self._job["backend"] == "interpreter" else contextlib.nullcontext():
            times = interleave(calls, self._job["seconds"], turn=min(0.03, self._job["seconds"] / 30))
        others = {f"{name}_ms": own["median_ms"] for name, own in times.items() if name != "ours"}
        where = {"host": "host 1", "cpu": _cpu()}  # a cluster numbers its own. Their names are not for publishing
        return row | beside(times["ours"], times["original"]) | others | where

    def _kernels(self) -> Row:
        """For the explorer. With schedules, each is also timed as the compiler would have had it."""
        function, is_cpu = self._function, self._job["backend"] == "cpu"
        if is_cpu and self._threads not in (known := self._original.peaks):
            known[self._threads] = peaks_for(self._threads, in_integers=True)
        peaks = self._original.peaks[self._threads] if is_cpu else {}
        functions = list(dict.fromkeys([function, self._unscheduled]))
        rows, *usual = time_kernels(functions, self._feeds, peaks, self._job["seconds"] * len(functions) / 2)
        about: dict[str, Row] = {x.name: {"nodes": x.nodes} for x in function.program.groups}  # fallbacks too
        about |= {x.name: {"nodes": x.nodes, "schedule": x.schedule._given()} for x in function.kernels}
        before = {row["name"]: row["median_ms"] for own in usual for row in own}
        kernels = [
            {**x, "nodes": (), **about.get(x["name"], {}), "unscheduled_ms": before.get(x["name"])} for x in rows
        ]
        return {"profile": {"kernels": kernels, "peaks": peaks, "unscheduled_ms": sum(before.values()) or None}}

    def _error(self) -> Row:
        """The model against the original, and then our backend against the model."""
        tell("Comparing")
        verdict = self._original.trials.judge(self._model)
        trial, outputs, row = verdict.worst()
        row |= {"drift": drift(outputs, trial.expected), "not_run": verdict.not_run}
        row["mismatch"] = mismatch(outputs, trial.expected)
        row |= {
            "agrees": row["agrees"] and verdict.is_whole,
            "differs_with": (not row["agrees"] and trial.words) or None,
        }
        with contextlib.suppress(WorkbenchError):  # the latency says why it does not compile
            runs = [(each.feeds, got) for each, got in verdict.results if shapes_of(each.feeds) == self._shapes]
            least = leeway(self._model, *runs[0]) if runs else {}
            agreed = [compare(self._function.run(feeds), got, least)["agrees"] for feeds, got in runs]
            row["backend_agrees"] = all(agreed) if agreed else None
        return row

    def _accuracy(self) -> Row:
        if self._original.scored is None:
            return {}
        data, offered = self._original.scored
        counts = {"pictures": len(data), "pictures_offered": offered}
        return accuracy(self._function, data) | {"original_accuracy": self._original.accuracy, **counts}

    def _memory(self) -> Row:
        """Each in a fresh process."""
        job, folder, row = self._job, self._original.folder, {}
        running = {"task": "run", "source": job["model"], "feeds": str(folder / "feeds.npz"), "shapes": self._shapes}
        running |= {name: job[name] for name in ("threads", "backend", "compiling", "schedules")}
        jobs = {"peak_bytes": running | {"tool": "workbench"}, "peer_peak_bytes": running | {"tool": PEER}}
        if job["passes"] is not None:
            folding = {
                "task": "fold",
                "tool": job["constants"],
                "source": str(folder / "original.onnx"),
                "stickify": False,
            }
            jobs["passes_peak_bytes"] = folding | {"passes": job["passes"], "options": job["options"]}
        for field, each in jobs.items():
            with scratch_folder(folder) as own:
                run = launch(each | {"output": str(own / "model.onnx")}, settle_limit(None), own)
            if run.reason and field == "peak_bytes":
                raise WorkbenchError(f"The process did not finish: {run.reason}")
            row[field] = None if run.reason else run.trace.peak
        return row


def _feeds_in(path: Path) -> dict[str, np.ndarray]:
    with np.load(path) as arrays:
        names, *values = arrays.values()
    return dict(zip(names.tolist(), values, strict=True))


@functools.cache
def _cpu() -> str:
    return describe_machine()["cpu"]
