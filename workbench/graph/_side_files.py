"""Tying a loaded model's tensors to the files that hold their values."""

from __future__ import annotations

import functools
import os
from pathlib import Path

import onnx_ir as ir

from workbench._errors import WorkbenchError
from workbench.constants._file import WeightFile
from workbench.constants._storage import Elided, FileRange, Storage
from workbench.constants._tensors import StoredTensor, labelled_as
from workbench.graph._binary import OWN_FILE
from workbench.graph._tensors import replace_tensors
from workbench.graph._text import ELIDED


def attach_weights(model: ir.Model, own: WeightFile | None) -> None:
    """`own` is the model's file, if it came from one."""
    open_side_file = functools.cache(_side_file)

    def storage_of(tensor: ir.ExternalTensor) -> Storage:
        location, offset = os.fspath(tensor.location), tensor.offset or 0
        if location == ELIDED:
            return Elided(tensor.name or "a constant")
        if tensor.dtype.is_string():
            raise WorkbenchError(f"'{tensor.name}' holds strings, which cannot be in a side file.")
        if own:
            file = own if location == OWN_FILE else open_side_file(own.owner, location)
        elif tensor.base_dir:  # a model that onnx-ir loaded knows only its folder
            file = open_side_file(Path(tensor.base_dir, "model").absolute(), location)
        else:
            raise WorkbenchError(f"'{tensor.name}' is in the side file '{location}'. Load the model by its path.")
        where = "the model's file" if file is own else f"the side file '{location}'"
        if offset < 0 or tensor.length not in (None, tensor.nbytes):
            raise WorkbenchError(
                f"the data of '{tensor.name}' does not match its shape: it needs {tensor.nbytes} bytes, "
                f"but claims {tensor.length} at offset {offset} of {where}."
            )
        if (end := offset + tensor.nbytes) > (size := file.status.st_size):
            raise WorkbenchError(f"{where} is too short: it has {size} bytes, and '{tensor.name}' ends at {end}.")
        return FileRange(file, offset, tensor.dtype, tensor.shape.numpy())

    def attached(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        return labelled_as(tensor, StoredTensor(storage_of(tensor), tensor.dtype, tensor.shape.numpy()))

    replace_tensors(model, attached)


def _side_file(model: Path, location: str) -> WeightFile:
    if "\0" in location:
        raise WorkbenchError(f"the side file's name {location!r} is not a path.")
    real = Path(os.path.realpath(model.parent / location))
    # In the Hugging Face cache the model and its side file are both links into another folder.
    if not any(real.is_relative_to(folder) for folder in (model.parent.resolve(), model.resolve().parent)):
        raise WorkbenchError(f"the side file '{location}' lies outside the model's folder. Copy it there.")
    if not os.path.isfile(real):
        raise WorkbenchError(f"the side file '{location}' is missing. It belongs in '{model.parent}'.")
    return WeightFile(real, model, real.stat())
