"""A weight that stays in its side file until it is read."""

from __future__ import annotations

import gc
import os
import weakref
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from workbench._errors import WorkbenchError

_open_files: weakref.WeakSet[SideFile] = weakref.WeakSet()


class SideFile:
    """A file of weights as it was when the model was loaded. It is read, not mapped: a mapped file that is
    truncated kills the process."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.status = path.stat()
        _open_files.add(self)

    def read(self, offset: int, length: int) -> np.ndarray:
        try:
            with self.path.open("rb") as file:
                data = np.fromfile(file, np.uint8, length, offset=offset)
                now = os.fstat(file.fileno())
        except OSError as error:
            raise WorkbenchError(f"Cannot read the side file '{self.path}': {error.strerror}.") from error
        if (now.st_size, now.st_mtime_ns) != (self.status.st_size, self.status.st_mtime_ns):
            raise WorkbenchError(f"The side file '{self.path}' changed after the model was loaded. Load it again.")
        return data


class FileTensor(ir.LazyTensor):
    def __init__(self, file: SideFile, offset: int, declared: ir.TensorProtocol) -> None:
        dtype, shape, length = declared.dtype, declared.shape.numpy(), declared.nbytes

        def read() -> ir.TensorProtocol:
            data = file.read(offset, length)
            if dtype.bitwidth < 8:  # onnx-ir unpacks these
                return ir.serde.TensorProtoTensor(onnx.TensorProto(dims=shape, data_type=dtype, raw_data=bytes(data)))
            return ir.Tensor(data.view(dtype.numpy()).reshape(shape), dtype)

        super().__init__(read, dtype, ir.Shape(shape), name=declared.name)


def is_being_read(path: Path) -> bool:
    """Whether a live constant reads this file."""

    def found() -> bool:
        return path.exists() and any(os.path.samestat(file.status, path.stat()) for file in _open_files)

    if found():
        gc.collect()  # graphs are cyclic, so a dropped model lingers until now
    return found()
