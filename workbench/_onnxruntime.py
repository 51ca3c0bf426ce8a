"""ONNX Runtime, opened the same way wherever it is used: as a fallback, a reference or a peer."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import EncodeError

from workbench._errors import WorkbenchError
from workbench._forks import delays_forks, in_child

_sessions: weakref.WeakSet[Session] = weakref.WeakSet()
_opening = threading.RLock()  # opening a session uses state that all of them share
delays_forks(_opening)


class Session:
    def __init__(
        self,
        model: onnx.ModelProto | str,
        *,
        threads: int = 1,
        optimized: bool,
        spin: bool = True,
        arena: bool = True,
        lent: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        """`lent` has the values of the model's external initializers. It reads them in place, but for the matrices
        that it repacks into a form that it multiplies faster."""
        with _opening:
            ort = _import()

        options = ort.SessionOptions()
        levels = ort.GraphOptimizationLevel
        options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimized else levels.ORT_DISABLE_ALL
        options.intra_op_num_threads = threads
        options.enable_cpu_mem_arena = arena
        options.log_severity_level = 4  # its errors arrive as exceptions too
        if not spin:
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._lent = {name: lend(array) for name, array in (lent or {}).items()}
        if self._lent:  # the first call stands in for the side file, and the second keeps it from keeping a copy
            options.add_external_initializers(list(self._lent), list(self._lent.values()))
            for name, value in self._lent.items():
                options.add_initializer(name, value)
        try:
            self._source, self._options = model if isinstance(model, str) else model.SerializeToString(), options
        except (EncodeError, ValueError) as error:
            raise WorkbenchError(f"ONNX Runtime cannot load the graph: {error}") from error
        self._open()
        self._outputs = [output.name for output in self._session.get_outputs()]

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        if self._inherited and (isinstance(self._source, bytes) or os.path.exists(self._source)):
            self._open()
        try:
            return dict(zip(self._outputs, self._session.run(self._outputs, feeds), strict=True))
        except Exception as error:
            raise WorkbenchError(f"ONNX Runtime failed: {error}") from error

    def _open(self) -> None:
        with _opening:
            try:
                self._session = _import().InferenceSession(self._source, self._options, ["CPUExecutionProvider"])
            except Exception as error:  # its exceptions share no base class
                raise WorkbenchError(f"ONNX Runtime cannot load the graph: {error}") from error
            self._inherited = False
            _sessions.add(self)


def _disown_sessions() -> None:
    """A forked child has a session without its threads, and perhaps with its locks taken. So it opens its own, and
    never frees this one, not even as it exits: that would wait for the threads for ever."""
    for session in _sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session._session))
        session._inherited = True


in_child(_disown_sessions)


def lend(array: np.ndarray) -> Any:
    """A value that looks at the array. It goes by the bits, since ONNX Runtime does not know ml_dtypes."""
    onnx_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return _import().OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(f"u{array.itemsize}"), onnx_type)


def _import() -> Any:
    # Its official builds report usage over the network unless this is set before the import.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime
