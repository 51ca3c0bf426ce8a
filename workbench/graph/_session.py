"""A graph of any size in ONNX Runtime."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx_ir as ir

from workbench._errors import WorkbenchError
from workbench._onnxruntime import Session
from workbench._staging import scratch_folder
from workbench.graph._model import PROTOBUF_LIMIT, Model, weight_bytes
from workbench.graph._sticks import is_stick_op
from workbench.graph.io._save import save

_MOST_COPIED = 2**27  # bytes


def refuse_sticks(nodes: Iterable[ir.Node]) -> None:
    if any(map(is_stick_op, nodes)):
        raise WorkbenchError(
            "A stickified graph is in an accelerator's storage format, which ONNX Runtime cannot run. "
            'Use wb.compile(model, backend="interpreter").'
        )


def open_session(
    model: Model, *, threads: int = 1, optimized: bool, spin: bool = True, arena: bool = True, lean: bool = False
) -> Session:
    """Handing a model over in memory takes two more copies of it. So a large one that is `lean` goes through a file."""
    refuse_sticks(model._ir.graph)
    if weight_bytes(model._ir) <= (_MOST_COPIED if lean else PROTOBUF_LIMIT):
        return Session(model.to_onnx(), threads=threads, optimized=optimized, spin=spin, arena=arena)
    with as_file(model) as path:
        return Session(str(path), threads=threads, optimized=optimized, spin=spin, arena=arena)


@contextlib.contextmanager
def as_file(model: Model) -> Iterator[Path]:
    with scratch_folder() as folder:
        save(model, path := folder / "model.onnx")
        yield path
