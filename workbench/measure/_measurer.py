"""Measuring the configurations of one model: the files and the worker that this takes."""

from __future__ import annotations

import contextlib
import itertools
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from workbench._dataset import Dataset
from workbench._errors import WorkbenchError
from workbench._progress import progress
from workbench._sampling import bytes_of, spread
from workbench.graph._model import Model, Result, weight_bytes
from workbench.graph._nodes import count_nodes
from workbench.graph._save import save
from workbench.measure._configuration import Configuration
from workbench.measure._layouts import transposed_bytes
from workbench.measure._steps import STEPS, Row
from workbench.measure._worker import Worker
from workbench.runtime._examples import example_feeds, shapes_of
from workbench.runtime._feeds import Feeds, Shapes

_MOST_PICTURE_BYTES = 2**29


def feeds_for(model: Model, shapes: Shapes | None, data: Dataset | None) -> Feeds:
    if data is None:
        return example_feeds(model, shapes)
    if not isinstance(data, Dataset) or not len(data):
        raise WorkbenchError(f"data must be a wb.zoo.Dataset with pictures in it, not {data!r:.200}.")
    if shapes is not None and shapes_of(example_feeds(model, shapes)) != shapes_of(next(iter(data))):
        raise WorkbenchError(f"The data comes as {shapes_of(next(iter(data)))}, so leave shapes= out.")
    return next(iter(data))


def scored_part(data: Dataset) -> Dataset:
    """As many pictures as the worker is given, from all over the data."""
    return data._part(spread(len(data))[: max(_MOST_PICTURE_BYTES // bytes_of(next(iter(data))), 1)])


def counts_of(model: Model, shapes: Shapes | None, results: Sequence[Result[Any]] = ()) -> Row:
    """What can be told without running it."""
    row: Row = {"nodes": count_nodes(model._ir.graph), "bytes": weight_bytes(model._ir), "transposed_bytes": None}
    with contextlib.suppress(WorkbenchError):
        row["transposed_bytes"] = transposed_bytes(model, shapes)
    return row | ({"passes_s": sum(each.seconds for each in results[0].report.passes)} if results else {})


class Measurer:
    def __init__(self, model: Model, shapes: Shapes | None, data: Dataset | None) -> None:
        self._model, self._shapes, self._data, self._written = model, shapes, data, set[str]()
        self._folder = Path(tempfile.mkdtemp(prefix="workbench-"))
        self._worker, self._numbers = Worker(self._folder), itertools.count()
        self.close = weakref.finalize(self, _close, self._worker, self._folder)

    def measure(
        self, model: Model, configuration: Configuration, seconds: float, steps: Sequence[str] = STEPS
    ) -> Iterator[Row]:
        """The fields of its row, as they come. `seconds` is how long to time for."""
        self._write_original()
        path = self._folder / f"{next(self._numbers)}.onnx"
        job = {"folder": str(self._folder), "model": str(path), "seconds": seconds, **vars(configuration)}
        job |= {"passes": None, "options": None} if configuration.own_passes else {}  # they live in this process
        try:
            save(model, path, side_file=True)
            for step in steps:
                if step == "accuracy":
                    self._write_pictures()
                try:
                    yield from self._worker.run(job | {"steps": [step]})
                except WorkbenchError as error:
                    yield {f"{step}_failure": str(error)}
        finally:
            for file in self._folder.glob(f"{path.name}*"):
                with contextlib.suppress(OSError):  # on Windows the worker may still have it open
                    file.unlink()

    def _write_original(self) -> None:
        if "original" not in self._written:
            feeds = feeds_for(self._model, self._shapes, self._data)
            np.savez(self._folder / "feeds.npz", np.array(list(feeds), str), *feeds.values())
            save(self._model, self._folder / "original.onnx", side_file=True)
            self._written.add("original")

    def _write_pictures(self) -> None:
        if "pictures" in self._written or (data := self._data) is None or data.labels is None:
            return
        (first,), offered, data = next(iter(data)).values(), len(data), scored_part(data)
        pictures = np.lib.format.open_memmap(
            self._folder / "pictures.npy", "w+", first.dtype, (len(data), *first.shape)
        )
        for index, feeds in enumerate(progress("Reading pictures", data)):
            (pictures[index],) = feeds.values()
        pictures.flush()
        np.save(self._folder / "labels.npy", np.r_[data.labels, len(data.classes), data._open_ended, offered])
        self._written.add("pictures")


def _close(worker: Worker, folder: Path) -> None:
    worker.close()
    shutil.rmtree(folder, ignore_errors=True)
