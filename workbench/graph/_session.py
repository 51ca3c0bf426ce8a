"""A graph of any size in ONNX Runtime."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from workbench._onnxruntime import Session
from workbench.graph._model import PROTOBUF_LIMIT, Model, weight_bytes
from workbench.graph._save import save


def open_session(model: Model, *, threads: int = 1, optimized: bool, spin: bool = True) -> Session:
    if weight_bytes(model._ir) <= PROTOBUF_LIMIT:
        return Session(model.to_onnx(), threads=threads, optimized=optimized, spin=spin)
    with as_file(model) as path:
        return Session(str(path), threads=threads, optimized=optimized, spin=spin)


@contextlib.contextmanager
def as_file(model: Model) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        save(model, path := Path(folder, "model.onnx"))
        yield path
