"""From a file or a ModelProto to a checked model."""

from __future__ import annotations

import os
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from workbench._errors import WorkbenchError
from workbench.constants._file import WeightFile
from workbench.graph._dim_order import check_declared_orders
from workbench.graph._limits import check_ir_limits, check_proto_limits
from workbench.graph._model import Model
from workbench.graph._nodes import is_op, name_of, subgraphs
from workbench.graph._portable import DOMAIN, check_axes, check_portable, define_operators, is_portable, is_sparse_op
from workbench.graph._serialize import root_cause
from workbench.graph._sparse_ops import check_sparse_op
from workbench.graph._sticks import check_sticks
from workbench.graph._tensors import bodies
from workbench.graph._text import TEXT_SUFFIXES, parse_text
from workbench.graph._validate import check_graph, check_proto, check_text, densify
from workbench.graph.io._binary import parse_without_weights
from workbench.graph.io._side_files import attach_weights, read_sparse_tensors


def load_file(path: Path) -> Model:
    try:
        if path.is_dir():
            raise WorkbenchError("it is a folder. Give the .onnx file inside it.")
        if not path.is_file():
            raise WorkbenchError("it is not a regular file.")
        with path.open("rb") as file:
            own = WeightFile(path.resolve(), path, os.fstat(file.fileno()))
            opened = own.status
            model = _from_proto(_parse(file, opened.st_size, path.suffix.lower()), path.name, own)
            if not os.path.samestat(path.stat(), opened):  # the side files may be those of the new one
                raise WorkbenchError("it was replaced while it was being loaded. Load it again.")
        return model
    except OSError as error:
        raise WorkbenchError(f"Cannot load '{path}': {error.strerror}.") from error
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
        check_ir_limits(model)
        check_graph(model, sort=False)  # before cloning, which needs it to hold
        return _adopt(model.clone(), model.graph.name or "model", None)
    except WorkbenchError as error:
        raise WorkbenchError(f"Cannot load the model: {error}") from error.__cause__


def _parse(file: BinaryIO, size: int, suffix: str) -> onnx.ModelProto:
    if size >= 2**31:
        raise WorkbenchError("an ONNX file holds less than 2 GB. If this is a side file, give the .onnx file.")
    if not (head := file.read(32)):
        raise WorkbenchError("the file is empty.")
    if head.startswith(b"version https://git-lfs"):
        raise WorkbenchError("it is a Git LFS pointer, not the model. Run `git lfs pull`.")
    if suffix in TEXT_SUFFIXES:
        return parse_text(head + file.read())
    try:
        return parse_without_weights(file, size)
    except DecodeError as error:
        if head.startswith(b"PK"):
            raise WorkbenchError(
                "it is a zip archive, such as a PyTorch checkpoint, not an ONNX model. "
                "If it is a saved function, use wb.runtime.load."
            ) from error
        raise WorkbenchError("it is truncated, or it is not an ONNX model.") from error


def _from_proto(proto: onnx.ModelProto, label: str, own: WeightFile | None) -> Model:
    for opset in proto.opset_import:
        if opset.domain == "ai.onnx":  # the standard domain's other name
            opset.domain = ""
    check_proto_limits(proto)
    check_text(proto)
    read_sparse_tensors(proto, own)
    densify(proto)
    check_proto(proto)
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        raise WorkbenchError(f"the graph is malformed: {root_cause(error)}") from error
    check_graph(model, sort=True)
    return _adopt(model, label, own)


def _adopt(model: ir.Model, label: str, own: WeightFile | None) -> Model:
    if model.ir_version < 4:
        # That version had to list every weight as an input too. Runtimes treat them as constants.
        inputs = [value for value in model.graph.inputs if not value.is_initializer()]
        model.graph.inputs.clear()
        model.graph.inputs.extend(inputs)
        model.ir_version = 4
    _settle_subgraph_inputs(model)
    attach_weights(model, own)
    check_sticks(model)
    _check_own_operators(model)
    define_operators(model)
    return Model(model, label)


def _check_own_operators(model: ir.Model) -> None:
    check_declared_orders(model)
    for node in (node for body in bodies(model) for node in body.all_nodes()):
        check_axes(node, with_ranks=False)  # a file's shapes may be stale
        if is_portable(node) or is_sparse_op(node):
            if DOMAIN not in model.opset_imports:
                raise WorkbenchError(f"the {node.op_type} node '{node.name}' needs an import of '{DOMAIN}'.")
            (check_portable if is_portable(node) else check_sparse_op)(node, model.opset_imports.get("", 0))


def _settle_subgraph_inputs(model: ir.Model) -> None:
    """A subgraph has no optional inputs. One with an initializer is either always given, or else a constant."""
    for node in model.graph.all_nodes():
        for graph in subgraphs(node):
            always_given = not is_op(node, "If") and len(graph.inputs) <= len(node.inputs)
            for value in [value for value in graph.inputs if value.is_initializer()]:
                if always_given:
                    graph.initializers.pop(name_of(value)).const_value = None
                else:
                    graph.inputs.remove(value)
