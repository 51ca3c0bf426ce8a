"""Telling whether a checkpoint is of this run."""

from __future__ import annotations

import hashlib
import itertools
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench._dataset import Dataset, Feed, labels_of
from workbench._errors import WorkbenchError
from workbench._progress import progress
from workbench.compress._pool import Pool, digest
from workbench.compress.distil._checkpoint import CachedCheckpoint, Checkpoint
from workbench.graph._nodes import attributes, held_by


def checkpoint_for(path: Path | None, graph: ir.Graph, data: Dataset | Pool, settings: Mapping[str, Any]) -> Checkpoint:
    same_data = _data_checksums(data)
    run = {"model": _model_checksum(graph), "data": same_data[0], **settings}
    return Checkpoint(path, run, same_data) if path else CachedCheckpoint(_run_digest(run, data), run)


def _model_checksum(graph: ir.Graph) -> int:
    wiring = [(node.op_type, [v and v.name for v in node.inputs], sorted(attributes(node).items())) for node in graph]
    constants = (recipe.evaluate() for node in graph for value in node.inputs if value and (recipe := held_by(value)))
    return _checksum(itertools.chain([np.frombuffer(repr(wiring).encode(), np.uint8)], constants))


def _data_checksums(data: Dataset | Pool) -> list[int]:
    """Of the labels, and the rounded sums of a few pictures. Another machine or release may resize a little
    otherwise, so after that of these very sums come those of the sums nearby."""
    totals = [np.abs(next(iter(feeds.values()))).sum(dtype=np.float64) for feeds in _some(data, 4)]
    near = [dict.fromkeys(f"{total * (1 + off / 1000):.3g}" for off in (0, -1, 1, -2, 2)) for total in totals]
    labels = _checksum([np.array(len(data)) if isinstance(data, Pool) else labels_of(data).astype(np.int64)])
    return [zlib.crc32(" ".join(sizes).encode(), labels) for sizes in itertools.product(*near)]


def _some(data: Dataset | Pool, count: int) -> list[Feed]:
    indices = np.linspace(0, len(data) - 1, count).astype(int).tolist()
    return [data[index] if isinstance(data, Pool) else data._batch([index]) for index in indices]


def _run_digest(settings: Mapping[str, Any], data: Dataset | Pool) -> str:
    """Nobody asked for this run to be resumed, so it has to be the same in every picture."""
    whole, source = hashlib.sha256(repr(settings).encode()), data.source if isinstance(data, Pool) else data
    for feeds in _some(data, 16) if isinstance(source, Dataset) else data:  # of a dataset, for the preprocessing
        whole.update(digest(feeds))
    for picture in progress("Checking pictures", source.pictures if isinstance(source, Dataset) else ()):
        try:
            whole.update(picture.read_bytes() if isinstance(picture, Path) else np.asarray(picture).tobytes())
        except OSError as error:
            raise WorkbenchError(f"Cannot read the picture '{picture}': {error.strerror}.") from error
    return whole.hexdigest()[:32]


def _checksum(arrays: Iterable[np.ndarray]) -> int:
    total = 0
    for array in arrays:
        total = zlib.crc32(np.ascontiguousarray(array).tobytes(), total)
    return total
