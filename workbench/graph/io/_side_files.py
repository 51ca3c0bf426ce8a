"""Tying a loaded model's tensors to the files that hold their values."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar, cast

import onnx
import onnx_ir as ir
from google.protobuf.message import Message

from workbench._display import in_bytes
from workbench._errors import WorkbenchError
from workbench.constants._file import WeightFile
from workbench.constants._recipe import Recipe
from workbench.constants._storage import Elided, FileRange, Storage
from workbench.constants._tensors import RecipeTensor, StoredTensor, labelled_as
from workbench.graph._model import PROTOBUF_LIMIT
from workbench.graph._tensors import replace_tensors, tensors_of
from workbench.graph._text import ELIDED
from workbench.graph.io._binary import OWN_FILE

Kind = TypeVar("Kind", bound=Message)

SEALED_AT_ONCE_BYTES = 2**28  # which takes about a tenth of a second

_HOLDERS = {f"{kind}Proto" for kind in ("Graph", "Function", "Node", "Attribute", "SparseTensor", "Tensor")}


def attach_weights(model: ir.Model, own: WeightFile | None) -> None:
    """`own` is the model's file, if it came from one."""
    open_side_file, files = functools.cache(_side_file), set[WeightFile]()

    def attached(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        if isinstance(storage := _storage_of(tensor, own, open_side_file), FileRange):
            files.add(cast(WeightFile, storage.file))
        return labelled_as(tensor, StoredTensor(storage, tensor.dtype, tensor.shape.numpy()))

    replace_tensors(model, attached)
    if sum(file.status.st_size for file in files) <= SEALED_AT_ONCE_BYTES:
        for file in files:
            file.seal()


def seal_sources(model: ir.Model) -> None:
    """For work that reads the weights anyway, and would be costly to lose to a `touch` of the files that hold them."""
    seen = set[Recipe]()
    for tensor in tensors_of(model):
        for step in tensor.recipe.walk(stop=seen.__contains__) if isinstance(tensor, RecipeTensor) else ():
            seen.add(step)
            if isinstance(step.stored, FileRange) and isinstance(step.stored.file, WeightFile):
                step.stored.file.seal()


def read_sparse_tensors(model: onnx.ModelProto, own: WeightFile | None) -> None:
    """They are made dense as the model is loaded, so what they have in side files is read at once."""
    parts = (part for each in _within(model, onnx.SparseTensorProto) for part in (each.values, each.indices))
    room = PROTOBUF_LIMIT
    for part in (each for each in parts if each.data_location):
        try:
            tensor = cast(ir.ExternalTensor, ir.serde.deserialize_tensor(part))
            if (room := room - tensor.nbytes) < 0:
                raise WorkbenchError(f"its sparse tensors take more than {in_bytes(PROTOBUF_LIMIT)}.")
            stored = StoredTensor(_storage_of(tensor, own, _side_file), tensor.dtype, tensor.shape.numpy())
            part.raw_data = stored.tobytes()
        except (ir.serde.SerdeError, ValueError, TypeError) as error:
            raise WorkbenchError(f"the sparse tensor '{part.name}' is malformed.") from error
        part.ClearField("data_location")
        part.ClearField("external_data")


def side_files_of(model: onnx.ModelProto) -> list[str]:
    tensors = (each for each in _within(model, onnx.TensorProto) if each.data_location)
    locations = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return sorted(each for each in locations - {OWN_FILE, ELIDED} if isinstance(each, str))


def _within(model: onnx.ModelProto, kind: type[Kind]) -> Iterator[Kind]:
    messages: list[Message] = [model]
    while messages:
        if isinstance(message := messages.pop(), kind):
            yield message
        elif not isinstance(message, onnx.TensorProto):  # listing its fields would copy its data
            for field, content in message.ListFields():
                if field.message_type and field.message_type.name in _HOLDERS:
                    messages += [content] if isinstance(content, Message) else content


def _storage_of(
    tensor: ir.ExternalTensor, own: WeightFile | None, open_side_file: Callable[[Path, str], WeightFile]
) -> Storage:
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


def _side_file(model: Path, location: str) -> WeightFile:
    if "\0" in location:
        raise WorkbenchError(f"the side file's name {location!r} is not a path.")
    real = Path(os.path.realpath(model.parent / location))
    if not _belongs_to(model, model.parent / location, real):
        raise WorkbenchError(f"the side file '{location}' lies outside the model's folder. Copy it there.")
    if not os.path.isfile(real):
        raise WorkbenchError(f"the side file '{location}' is missing. It belongs in '{model.parent}'.")
    try:
        with real.open("rb") as file:  # on Windows, `stat` of a path has another meaning for its ctime
            return WeightFile(real, model, os.fstat(file.fileno()))
    except OSError as error:
        raise WorkbenchError(f"the side file '{location}' cannot be read: {error.strerror}.") from error


def _belongs_to(model: Path, named: Path, real: Path) -> bool:
    """In the Hugging Face cache, a file of `models--*/snapshots/*/` is a link into `blobs/` of that repository. What
    is there may be a link in its turn, into a `blobs/` that all the repositories share."""
    folder = model.parent.resolve()
    if real.is_relative_to(folder):
        return True
    snapshots = next((each for each in folder.parents if each.match("*--*/snapshots")), None)
    if snapshots is None:
        return real.is_relative_to(model.resolve().parent)
    if not Path(os.path.realpath(named.parent)).is_relative_to(folder) or not os.path.islink(named):
        return False
    blob, repository = named.parent / named.readlink(), snapshots.parent
    if Path(os.path.realpath(blob.parent)) != repository / "blobs":
        return False
    shared = re.fullmatch("[0-9a-f]{64}", real.name) and real.parent == repository.parent / "blobs" / real.name[:2]
    return bool(shared) or real.parent == repository / "blobs"
