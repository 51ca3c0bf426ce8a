"""Reading and writing a single-file model while its weights stay on disk."""

from __future__ import annotations

import io
import itertools
from collections.abc import Sequence
from typing import BinaryIO

import onnx
import onnx_ir as ir
from onnx import TensorProto

from workbench.constants._recipe import SMALL_BYTES
from workbench.graph._serialize import serialize
from workbench.graph._tensors import hollow_out, is_large
from workbench.graph.io._wire import Piece, Wire, sized

OWN_FILE = "<this file>"  # the location of a weight that was left in the model's file

# Packed, these fields have the same bytes as raw data. The others hold numbers of varying length, and are read.
_RAW_FIELDS: dict[int, set[int]] = {
    TensorProto.RAW_DATA_FIELD_NUMBER: set(TensorProto.DataType.values()) - {TensorProto.STRING},
    TensorProto.FLOAT_DATA_FIELD_NUMBER: {TensorProto.FLOAT, TensorProto.COMPLEX64},
    TensorProto.DOUBLE_DATA_FIELD_NUMBER: {TensorProto.DOUBLE, TensorProto.COMPLEX128},
}
_MOST_TENSOR_FIELDS = 1000  # more means that each number is a field of its own


def parse_without_weights(file: BinaryIO, size: int) -> onnx.ModelProto:
    """The model, with each large tensor turned into a reference to its place in the file."""
    wire = Wire(file)

    def as_reference(tensor: range) -> list[Piece]:
        fields = list(itertools.islice(wire.fields(tensor), _MOST_TENSOR_FIELDS))
        data = [field for field in fields if field.number in _RAW_FIELDS]
        if len(data) == 1 and len(fields) < _MOST_TENSOR_FIELDS and len(data[0].content) > SMALL_BYTES:
            (field,) = data
            rest = wire.read(range(tensor.start, field.start)) + wire.read(range(field.content.stop, tensor.stop))
            proto = TensorProto.FromString(rest)
            if proto.data_type in _RAW_FIELDS[field.number] and not proto.data_location:
                proto.data_location = TensorProto.EXTERNAL
                del proto.external_data[:]
                place = {"location": OWN_FILE, "offset": field.content.start, "length": len(field.content)}
                for key, value in place.items():
                    proto.external_data.add(key=key, value=str(value))
                return [proto.SerializeToString()]
        return [wire.read(tensor)]

    pieces = wire.edit_tensors(range(size), lambda message: len(message) > SMALL_BYTES, as_reference)
    return onnx.ModelProto.FromString(b"".join(piece for piece in pieces if isinstance(piece, bytes)))


def pieces_of(model: ir.Model, first: Sequence[onnx.NodeProto] = ()) -> list[Piece]:
    """The bytes that protobuf would write, with recipes where the large tensors' values go. Changes `model`.

    `first` are nodes that onnx-ir cannot hold.
    """
    marker, recipes = hollow_out(model, lambda tensor: is_large(tensor) and not isinstance(tensor, ir.ExternalTensor))
    whole = serialize(model)
    for node in reversed(first):
        whole.graph.node.insert(0, node)
    skeleton = whole.SerializeToString(deterministic=True)
    wire = Wire(io.BytesIO(skeleton))

    def with_values(tensor: range) -> list[Piece]:
        proto = TensorProto.FromString(wire.read(tensor))
        recipe = recipes[proto.external_data[0].value]
        proto.ClearField("external_data")
        proto.ClearField("data_location")
        # Fields go in the order of their numbers, and only the notes come after the raw data.
        notes = TensorProto(doc_string=proto.doc_string or None, metadata_props=proto.metadata_props)
        proto.ClearField("doc_string")
        proto.ClearField("metadata_props")
        raw = sized(TensorProto.RAW_DATA_FIELD_NUMBER, [recipe])
        return [proto.SerializeToString(), *raw, notes.SerializeToString()]

    def is_marked(message: range) -> bool:
        return skeleton.find(marker.encode(), message.start, message.stop) >= 0

    return wire.edit_tensors(range(len(skeleton)), is_marked, with_values)
