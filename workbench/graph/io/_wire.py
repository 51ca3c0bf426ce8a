"""Editing the tensors of an ONNX file in protobuf's wire format, without holding the file in memory.

A message is a row of fields. Each starts with its number and its kind, and one that holds a message or bytes then
gives its length. So a reader can step over a weight, and a writer can know every length before it has the weights.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import onnx
from google.protobuf.message import DecodeError

from workbench.constants._recipe import Recipe

Piece = bytes | Recipe  # a recipe stands for its raw bytes

VARINT, FIXED64, SIZED, FIXED32 = 0, 1, 2, 5
_MOST_DEPTH = 100  # protobuf's own limit
_MOST_FIELDS = 2**20  # the rest of a longer message is left to protobuf, which is faster

# The fields that lead to the tensors that `replace_tensors` reaches.
_TOWARD_TENSORS = {
    "ModelProto": ("graph", "functions"),
    "FunctionProto": ("node", "attribute_proto"),
    "GraphProto": ("node", "initializer"),
    "NodeProto": ("attribute",),
    "AttributeProto": ("t", "tensors", "g", "graphs"),
}


@dataclass(frozen=True)
class Field:
    number: int
    kind: int
    start: int
    content: range  # in the file


class Wire:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def read(self, span: range) -> bytes:
        self._file.seek(span.start)
        return self._file.read(len(span))

    def fields(self, message: range) -> Iterator[Field]:
        position = message.start
        while position < message.stop:
            self._file.seek(position)
            number, kind = divmod(self._varint(), 8)
            start = self._file.tell()
            if kind == VARINT:
                self._varint()
                stop = self._file.tell()
            elif kind == SIZED:
                length = self._varint()
                start, stop = self._file.tell(), self._file.tell() + length
            else:
                stop = start + (8 if kind == FIXED64 else 4)
            if not number or kind not in (VARINT, FIXED64, SIZED, FIXED32) or stop > message.stop:
                raise DecodeError("a field is invalid, or runs past the end of its message")
            yield Field(number, kind, position, range(start, stop))
            position = stop

    def edit_tensors(
        self, model: range, wanted: Callable[[range], bool], edit: Callable[[range], Sequence[Piece]]
    ) -> list[Piece]:
        """The model, with `edit` applied to its tensors. A message that is not `wanted` is copied unopened."""

        def edited(message: range, schema: Any, depth: int) -> Sequence[Piece]:
            if schema is onnx.TensorProto.DESCRIPTOR:
                return edit(message)
            if depth > _MOST_DEPTH:
                raise DecodeError("its messages are nested too deeply")
            toward = [schema.fields_by_name[name] for name in _TOWARD_TENSORS[schema.name]]
            schemas = {field.number: field.message_type for field in toward}
            pieces: list[Piece] = []
            copied = message.start
            for _, field in zip(range(_MOST_FIELDS), self.fields(message), strict=False):
                if (inner := schemas.get(field.number)) and field.kind == SIZED and wanted(field.content):
                    pieces.append(self.read(range(copied, field.start)))
                    pieces += sized(field.number, edited(field.content, inner, depth + 1))
                    copied = field.content.stop
            return [*pieces, self.read(range(copied, message.stop))]

        return list(edited(model, onnx.ModelProto.DESCRIPTOR, 0))

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            if not (byte := self._file.read(1)):
                break
            value |= (byte[0] & 0x7F) << shift
            if byte[0] < 0x80:
                return value
        raise DecodeError("a number is cut short or too long")


def sized(number: int, content: Sequence[Piece]) -> list[Piece]:
    """A field that holds these pieces."""
    return [_varint(number * 8 + SIZED) + _varint(length_of(content)), *content]


def length_of(pieces: Sequence[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)


def _varint(value: int) -> bytes:
    *low, top = [value >> shift & 0x7F for shift in range(0, value.bit_length() or 1, 7)]
    return bytes([*(digit | 0x80 for digit in low), top])
