"""Saving a model as standard ONNX, all or nothing, and a chunk at a time."""

from __future__ import annotations

import functools
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from workbench._display import in_bytes
from workbench._errors import WorkbenchError
from workbench._files import (
    StrPath,
    as_path,
    check_destination,
    interim_files,
    remove_interim_files,
    reserve,
    write_files,
    write_pair,
)
from workbench._progress import progress
from workbench._staging import Writer, sweep
from workbench.constants._file import readers_of
from workbench.constants._stream import write
from workbench.constants._tensors import RecipeTensor, recipe_of
from workbench.graph._model import PROTOBUF_LIMIT, Model, check_model, weight_bytes
from workbench.graph._tensors import bodies, is_large, reference_to, replace_tensors, tensors_of
from workbench.graph._text import TEXT_SUFFIXES, text_of
from workbench.graph.io._binary import pieces_of
from workbench.graph.io._sparse_weights import take_sparse_weights
from workbench.graph.io._wire import Piece, length_of

_ALIGNMENT = 64  # so that a runtime that maps the side file gets aligned arrays
_MOST_TEXT_BYTES = 2**28  # of weights. A byte takes up to five characters, and a file must stay under 2 GB


def save(model: Model, path: StrPath, *, side_file: bool = False, sparse_weights: bool = False) -> None:
    """Write `model` as standard ONNX. If that fails, the files that were there before stay as they were.

    The weights go to `<path>.data` when `side_file` is set, when they would not fit in one ONNX file, or when their
    stickification was deferred. A path that ends in .onnxtxt gets the text form, with every weight in it.

    With `sparse_weights`, those that are mostly zeros are stored as ONNX's sparse tensors.
    """
    check_model(model)
    path = as_path(path)
    check_destination(path)
    copy, size = model.to_ir(), weight_bytes(model._ir)
    if path.suffix.lower() in TEXT_SUFFIXES:
        _check_text(copy, path, size, side_file, sparse_weights)
        return _save_whole(path, size, lambda file: _write_text(text_of(copy, None), file))
    sparse = take_sparse_weights(copy) if sparse_weights else []
    deferred = any(isinstance(tensor, RecipeTensor) and tensor.needs_side_file for tensor in tensors_of(copy))
    if side_file or deferred or weight_bytes(copy) + sum(node.ByteSize() for node in sparse) > PROTOBUF_LIMIT:
        return _save_with_side_file(copy, sparse, path, size)
    return _save_whole(path, size, _binary_writer(copy, sparse, path))


def _check_text(model: ir.Model, path: Path, size: int, side_file: bool, sparse_weights: bool) -> None:
    if sparse_weights:
        raise WorkbenchError(f"Cannot write '{path}': the text form has no sparse tensors. Use the suffix .onnx.")
    if side_file or size > _MOST_TEXT_BYTES:
        raise WorkbenchError(
            f"Cannot write '{path}': the text form has no side file, and holds up to 256 MiB of weights. "
            "Use the suffix .onnx, or to_text() to leave the weights out."
        )
    # ONNX's printer leaves out the first of these, and its parser the second.
    defaults = [a for function in model.functions.values() for a in function.attributes.values() if a.value is not None]
    given = (a for body in bodies(model) for node in body.all_nodes() for a in node.attributes.values())
    if lost := defaults or [each for each in given if each.type == ir.AttributeType.TENSORS and each.value]:
        raise WorkbenchError(
            f"Cannot write '{path}': the text form would lose the attribute '{lost[0].name}'. Use the suffix .onnx."
        )


def _save_whole(path: Path, size: int, write: Writer) -> None:
    _make_way(path, size)
    write_files({path: write})
    remove_interim_files(path)


def _save_with_side_file(model: ir.Model, sparse: list[onnx.NodeProto], path: Path, size: int) -> None:
    check_destination(data := path.with_name(f"{path.name}.data"))
    if data.name != data.name.encode(errors="replace").decode():
        raise WorkbenchError(f"Cannot write {str(data)!r}: the name of a side file must be valid UTF-8.")

    def naming(location: str) -> Writer:
        replace_tensors(model, lambda t: reference_to(t, location, t.offset) if isinstance(t, ir.ExternalTensor) else t)
        return _binary_writer(model, sparse, path)

    _make_way(path, size, data)
    write_pair(path, naming, data, functools.partial(_write_pieces, _move_weights(model, data.name)))


def _binary_writer(model: ir.Model, sparse: list[onnx.NodeProto], path: Path) -> Writer:
    if length_of(pieces := pieces_of(model, sparse)) >= 2**31:
        raise WorkbenchError(f"Cannot write '{path}': an ONNX file holds less than 2 GB. Use a side file.")
    return functools.partial(_write_pieces, pieces)


def _make_way(path: Path, size: int, *side_files: Path) -> None:
    check_room(path, size)
    for destination in (*side_files, *interim_files(path), path):
        protect_readers(destination, path)


def _move_weights(model: ir.Model, location: str) -> list[Piece]:
    """The content of the side file. The model is left with references to it."""
    pieces: list[Piece] = []
    end = 0

    def moved(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        nonlocal end
        if not is_large(tensor):
            return tensor
        gap = -end % _ALIGNMENT
        pieces.extend([bytes(gap), recipe_of(tensor)])
        end += gap + tensor.nbytes
        return reference_to(tensor, location, end - tensor.nbytes)

    replace_tensors(model, moved)
    return pieces


def check_room(path: Path, size: int) -> None:
    sweep(path.parent)  # what a killed save left may be what fills the disk
    if size > (free := shutil.disk_usage(path.parent).free):
        raise WorkbenchError(
            f"Cannot write '{path}': it takes {in_bytes(size)}, and the disk has {in_bytes(free)} free."
        )


def protect_readers(destination: Path, model_path: Path) -> None:
    """A model may be saved over itself: live constants then hold the old files, and go on reading those."""
    for file in readers_of(destination):
        if file.owner.resolve() != model_path.resolve():
            raise WorkbenchError(
                f"Cannot write '{destination}': the loaded model '{file.owner}' still reads its weights from that "
                "file. Save under another name."
            )
        file.hold()


def _write_pieces(pieces: list[Piece], file: BinaryIO) -> None:
    reserve(file, size := length_of(pieces))
    with progress("Writing", total=size, unit="B", unit_scale=True) as bar:
        write(pieces, file, bar.update)


def _write_text(pieces: Iterable[str], file: BinaryIO) -> None:
    with progress("Writing", unit="B", unit_scale=True) as bar:
        for piece in pieces:
            bar.update(file.write(piece.encode()))
