"""Measuring the configurations of one model: the files and the worker that this takes."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from workbench._errors import WorkbenchError
from workbench._progress import progress
from workbench.graph._model import Model, Result, weight_bytes
from workbench.graph._nodes import count_nodes
from workbench.graph.io._save import save
from workbench.measure._configuration import Configuration
from workbench.measure._inputs import Inputs
from workbench.measure._steps import STEPS, Row
from workbench.measure._worker import Worker


def counts_of(model: Model, results: Sequence[Result[Any]] = ()) -> Row:
    """What can be told at a glance."""
    row: Row = {"nodes": count_nodes(model._ir.graph), "bytes": weight_bytes(model._ir)}
    return row | ({"passes_s": sum(each.seconds for each in results[0].report.passes)} if results else {})


class Measurer:
    def __init__(self, model: Model, inputs: Inputs) -> None:
        self._model, self._inputs, self._written = model, inputs, set[str]()
        self._folder = Path(tempfile.mkdtemp(prefix="workbench-"))
        self._worker, self._numbers = Worker(self._folder), itertools.count()
        self._saved = weakref.WeakKeyDictionary[Model, Path]()
        self.close = weakref.finalize(self, _close, self._worker, self._folder, os.getpid())

    def measure(
        self, model: Model, configuration: Configuration, seconds: float, steps: Sequence[str] = STEPS
    ) -> Iterator[Row]:
        """The fields of its row, as they come. `seconds` is how long to time for."""
        self._write_original()
        job = {"folder": str(self._folder), "model": str(self._write(model)), "seconds": seconds, **vars(configuration)}
        job |= {"passes": None, "options": None} if configuration.own_passes else {}  # they live in this process
        job |= {"compiling": configuration.compiling, "number": next(self._numbers)}
        for step in steps:
            if step == "accuracy":
                self._write_pictures()
            try:
                yield from self._worker.run(job | {"step": step})
            except WorkbenchError as error:
                yield {f"{step}_failure": str(error)}

    def _write(self, model: Model) -> Path:
        """Only the latest is kept. It serves again for other threads, schedules or passes in compiling."""
        if model not in self._saved:
            self._saved.clear()
            for file in self._folder.glob("model-*"):
                with contextlib.suppress(OSError):  # on Windows the worker may still have it open
                    file.unlink()
            save(model, path := self._folder / f"model-{next(self._numbers)}.onnx", side_file=True)
            self._saved[model] = path
        return self._saved[model]

    def _write_original(self) -> None:
        if "original" not in self._written:
            files = {f"given-{number}.npz": feeds for number, feeds in enumerate(self._inputs.feeds or ())}
            for name, feeds in (files | {"feeds.npz": self._inputs.timed(self._model)}).items():
                np.savez(self._folder / name, np.array(list(feeds), str), *feeds.values())
            about = {"shapes": self._inputs.shapes, "given": list(files)}
            (self._folder / "inputs.json").write_text(json.dumps(about))
            save(self._model, self._folder / "original.onnx", side_file=True)
            self._written.add("original")

    def _write_pictures(self) -> None:
        if "pictures" in self._written or (data := self._inputs.scored()) is None:
            return
        (first,), offered = next(iter(data)).values(), len(self._inputs.data or ())
        pictures = np.lib.format.open_memmap(
            self._folder / "pictures.npy", "w+", first.dtype, (len(data), *first.shape)
        )
        for index, feeds in enumerate(progress("Reading pictures", data)):
            (pictures[index],) = feeds.values()
        pictures.flush()
        np.save(self._folder / "labels.npy", np.r_[data.labels, len(data.classes), data._open_ended, offered])
        self._written.add("pictures")


def _close(worker: Worker, folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child
        worker.close()
        shutil.rmtree(folder, ignore_errors=True)
