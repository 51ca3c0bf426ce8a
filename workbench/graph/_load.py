"""From a file or a ModelProto to a checked model."""

from __future__ import annotations

import functools
import os
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from workbench._errors import WorkbenchError
from workbench.constants._file_tensor import FileTensor, SideFile
from workbench.graph._model import Model, root_cause
from workbench.graph._validate import bodies, check_graph, check_proto, check_text, densify

TEXT_SUFFIXES = (".onnxtxt", ".onnxtext")


def load_file(path: Path) -> Model:
    try:
        return _from_proto(_parse(path), path.name, path)
    except WorkbenchError as error:
        raise WorkbenchError(f"Cannot load '{path}': {error}") from error.__cause__


def load_proto(proto: onnx.ModelProto) -> Model:
    ours = onnx.ModelProto()
    ours.CopyFrom(proto)  # onnx-ir's tensors keep pointing into the message
    try:
        return _from_proto(ours, proto.graph.name or "model", None)
    except WorkbenchError as error:
        raise WorkbenchError(f"Cannot load the model: {error}") from error.__cause__


def load_ir(model: ir.Model) -> Model:
    try:
        check_graph(model, sort=False)  # before cloning, which needs it to hold
        return _adopt(model.clone(), model.graph.name or "model", None)
    except WorkbenchError as error:
        raise WorkbenchError(f"Cannot load the model: {error}") from error.__cause__


def _parse(path: Path) -> onnx.ModelProto:
    if path.is_dir():
        raise WorkbenchError("it is a folder. Give the .onnx file inside it.")
    if not path.is_file():
        raise WorkbenchError("it is not a regular file.")
    try:
        if path.stat().st_size >= 2**31:
            raise WorkbenchError("an ONNX file holds less than 2 GB. If this is a side file, give the .onnx file.")
        data = path.read_bytes()
    except OSError as error:
        raise WorkbenchError(f"{error.strerror}.") from error
    if not data:
        raise WorkbenchError("the file is empty.")
    if data.startswith(b"version https://git-lfs"):
        raise WorkbenchError("it is a Git LFS pointer, not the model. Run `git lfs pull`.")
    if path.suffix.lower() in TEXT_SUFFIXES:
        try:
            encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
            return onnx.parser.parse_model(data.decode(encoding))
        except (onnx.parser.ParseError, ValueError, IndexError, RuntimeError) as error:
            detail = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error
            raise WorkbenchError(f"it is not valid ONNX text. {detail}") from error
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError as error:
        if data.startswith(b"PK"):
            raise WorkbenchError("it is a zip archive, such as a PyTorch checkpoint, not an ONNX model.") from error
        raise WorkbenchError("it is truncated, or it is not an ONNX model.") from error


def _from_proto(proto: onnx.ModelProto, label: str, path: Path | None) -> Model:
    for opset in proto.opset_import:
        if opset.domain == "ai.onnx":  # the standard domain's other name
            opset.domain = ""
    check_text(proto)
    densify(proto)
    check_proto(proto)
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        raise WorkbenchError(f"the graph is malformed: {root_cause(error)}") from error
    check_graph(model, sort=True)
    return _adopt(model, label, path)


def _adopt(model: ir.Model, label: str, path: Path | None) -> Model:
    if model.ir_version < 4:
        # That version had to list every weight as an input too. Runtimes treat them as constants.
        inputs = [value for value in model.graph.inputs if not value.is_initializer()]
        model.graph.inputs.clear()
        model.graph.inputs.extend(inputs)
        model.ir_version = 4
    _attach_side_files(model, path)
    return Model(model, label)


def _attach_side_files(model: ir.Model, path: Path | None) -> None:
    open_side_file = functools.cache(_side_file)

    def attach(tensor: ir.ExternalTensor) -> FileTensor:
        location, offset = os.fspath(tensor.location), tensor.offset or 0
        # A model that onnx-ir loaded knows only its folder.
        owner = path or (Path(tensor.base_dir, "model").absolute() if tensor.base_dir else None)
        if owner is None:
            raise WorkbenchError(f"'{tensor.name}' is in the side file '{location}'. Load the model by its path.")
        file = open_side_file(owner, location)
        if offset < 0 or tensor.length not in (None, tensor.nbytes):
            raise WorkbenchError(
                f"'{tensor.name}' needs {tensor.nbytes} bytes, but claims {tensor.length} at offset {offset} "
                f"of the side file '{location}'."
            )
        if (end := offset + tensor.nbytes) > (size := file.status.st_size):
            raise WorkbenchError(
                f"the side file '{location}' is too short: it has {size} bytes, and '{tensor.name}' ends at {end}."
            )
        return FileTensor(file, offset, tensor)

    for body in bodies(model):
        for graph in (body, *body.subgraphs()):
            for value in graph.initializers.values():
                if isinstance(value.const_value, ir.ExternalTensor):
                    value.const_value = attach(value.const_value)
        for node in body.all_nodes():
            for name, attribute in list(node.attributes.items()):
                if isinstance(attribute.value, ir.ExternalTensor):
                    node.attributes[name] = ir.AttrTensor(name, attach(attribute.value))


def _side_file(model: Path, location: str) -> SideFile:
    if "\0" in location:
        raise WorkbenchError(f"the side file's name {location!r} is not a path.")
    real = Path(os.path.realpath(model.parent / location))
    # In the Hugging Face cache the model and its side file are both links into another folder.
    if not any(real.is_relative_to(folder) for folder in (model.parent.resolve(), model.resolve().parent)):
        raise WorkbenchError(f"the side file '{location}' lies outside the model's folder. Copy it there.")
    if not os.path.isfile(real):
        raise WorkbenchError(f"the side file '{location}' is missing. It belongs in '{model.parent}'.")
    return SideFile(real)
