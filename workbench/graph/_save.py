"""Saving a model as standard ONNX, all or nothing."""

from __future__ import annotations

from pathlib import Path
from typing import BinaryIO

import onnx_ir as ir

from workbench._errors import WorkbenchError
from workbench._files import StrPath, as_path, check_destination, write_files
from workbench._progress import progress
from workbench.constants._file_tensor import is_being_read
from workbench.constants._recipe import SMALL_BYTES
from workbench.graph._load import TEXT_SUFFIXES
from workbench.graph._model import PROTOBUF_LIMIT, Model, check_model, serialize, weight_bytes
from workbench.graph._nodes import is_op

_ALIGNMENT = 64  # so that a runtime that maps the side file gets aligned arrays


def save(model: Model, path: StrPath, *, side_file: bool = False) -> None:
    """Write `model` as standard ONNX. If that fails, the files that were there before stay as they were.

    The weights go to `<path>.data` when `side_file` is set, or when they would not fit in one ONNX file.
    """
    check_model(model)
    path = as_path(path)
    check_destination(path)
    if path.suffix.lower() in TEXT_SUFFIXES:
        raise WorkbenchError(f"Cannot write '{path}': models are saved in binary form. Use the suffix .onnx.")
    copy = model.to_ir()
    data = path.with_name(f"{path.name}.data")
    writers = {path: lambda file: file.write(serialize(copy).SerializeToString(deterministic=True))}
    if side_file or weight_bytes(copy) > PROTOBUF_LIMIT:
        writers = {data: lambda file: _move_weights(copy, file, data), **writers}
    for destination in writers:
        if is_being_read(destination):
            raise WorkbenchError(
                f"Cannot write '{destination}': a loaded model still reads its weights from that file. "
                "Save under another name."
            )
    write_files(writers)


def _move_weights(model: ir.Model, file: BinaryIO, path: Path) -> None:
    """Write the large tensors one at a time, and leave references to them in the model."""
    bar = progress("Writing weights", total=weight_bytes(model), unit="B", unit_scale=True)

    def moved(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype.is_string() or tensor.nbytes <= SMALL_BYTES:  # shape inference cannot read a side file
            return tensor
        file.write(bytes(-file.tell() % _ALIGNMENT))
        offset = file.tell()
        bar.update(file.write(tensor.tobytes()))
        shape = ir.Shape(tensor.shape.numpy())
        return ir.ExternalTensor(path.name, offset, tensor.nbytes, tensor.dtype, shape=shape, name=tensor.name or "")

    with bar:
        for graph in model.graphs():
            for value in graph.initializers.values():
                if value.const_value is not None:
                    value.const_value = moved(value.const_value)
            for node in graph:
                if is_op(node, "Constant") and (tensor := node.attributes.get_tensor("value")) is not None:
                    node.attributes["value"] = ir.AttrTensor("value", moved(tensor))
