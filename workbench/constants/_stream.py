"""Reading and writing a recipe in chunks, within a fixed amount of memory."""

from __future__ import annotations

import contextlib
import math
import mmap
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
import onnx_ir as ir

from workbench._display import in_bytes
from workbench._errors import WorkbenchError
from workbench.constants._box import Box, Shape, index, runs, whole
from workbench.constants._file import ScratchFile
from workbench.constants._storage import PACKED_GROUP, FileRange, Storage
from workbench.constants._tiler import Tiler

if TYPE_CHECKING:
    from workbench.constants._recipe import Recipe

_STRIP = 64

Chunks = Iterator[tuple[Box, np.ndarray]]


def chunks(recipe: Recipe, in_order: bool = False) -> Chunks:
    """Boxes that make up the value, each with its elements. Only `in_order` do they follow row-major order.

    A few recipes cannot be cut without repeating work, such as a Reshape between two Transposes of coprime sizes.
    The step at fault is then computed once, into a temporary file, and read from there.
    """
    scratch, spilled = ScratchFile(), dict["Recipe", Storage]()
    blocking: list[Recipe] = []
    while True:
        tiler = Tiler(blocking[-1].same_bytes if blocking else recipe, spilled)
        boxes = tiler.cut(in_order and not blocking)
        if not isinstance(boxes, list):
            blocking.append(boxes)
        elif blocking:
            step = blocking.pop()
            with scratch.appending() as file:
                place = FileRange(scratch, file.tell(), step.dtype, step.shape, packed=False)
                _write_chunks(tiler.recipe, zip(boxes, map(tiler.compute, boxes), strict=True), file, lambda _: None)
            spilled[step] = place
        else:
            return zip(boxes, map(tiler.compute, boxes), strict=True)


def flat_chunks(recipe: Recipe) -> Iterator[np.ndarray]:
    """The elements in row-major order. All chunks but the last fill whole bytes when they are packed."""
    left = np.empty(0, recipe.dtype.numpy())
    for _, array in chunks(recipe.same_bytes, in_order=True):
        flat = _contiguous(array).reshape(-1)
        if recipe.dtype.bitwidth < 8:
            flat = np.concatenate([left, flat])
            flat, left = np.split(flat, [len(flat) - len(flat) % PACKED_GROUP])
        yield flat
    if len(left):
        yield left


def read_all(recipe: Recipe) -> np.ndarray:
    if 0 in recipe.shape:
        return np.empty(recipe.shape, recipe.dtype.numpy())
    flat = recipe if recipe.stored else recipe.same_bytes
    if flat.stored:
        return flat.stored.reader()(whole(flat.shape)).reshape(recipe.shape)
    return materialize(recipe)


def materialize(recipe: Recipe) -> np.ndarray:
    """The value in a buffer of its own."""
    flat = recipe.same_bytes
    result = _allocate(flat.shape, flat.dtype.numpy())
    for box, array in chunks(flat):
        _copy(array, result[index(box)])
    return result.reshape(recipe.shape)


def write(recipe: Recipe, file: BinaryIO, advance: Callable[[int], object] = lambda _: None) -> None:
    """Write ONNX's raw form of the value at the file's position, and move to its end."""
    if recipe.dtype.bitwidth < 8:  # tiles would share bytes
        for flat in flat_chunks(recipe):
            advance(file.write(ir.Tensor(flat, recipe.dtype).tobytes()))
    else:
        _write_chunks(recipe.same_bytes, chunks(recipe.same_bytes), file, advance)


def _write_chunks(recipe: Recipe, pieces: Chunks, file: BinaryIO, advance: Callable[[int], object]) -> None:
    origin, width = file.tell(), recipe.dtype.numpy().itemsize
    for box, array in pieces:
        starts, length = runs(box, recipe.shape)
        rows = _contiguous(array).reshape(-1, length).view(np.uint8)
        for start, row in zip(starts.tolist(), rows, strict=True):
            file.seek(origin + start * width)
            file.write(row.data)
        advance(rows.nbytes)
    file.seek(origin + math.prod(recipe.shape) * width)


def _allocate(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Large arrays get pages of their own, which go back to the system with them. malloc would keep many."""
    nbytes = math.prod(shape) * dtype.itemsize
    try:
        if nbytes < 2**18:
            return np.empty(shape, dtype)
        pages = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise WorkbenchError(f"There is no memory for a constant of {in_bytes(nbytes)}.") from error
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)  # as NumPy does, on Linux
    return np.frombuffer(pages, np.uint8).view(dtype).reshape(shape)


def _contiguous(array: np.ndarray) -> np.ndarray:
    return array if array.flags.c_contiguous else _copy(array, np.empty(array.shape, array.dtype))


def _copy(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """NumPy transposes a whole row at a time, which uses one element of each cache line. Strips use them all."""
    if source.ndim < 2 or abs(source.strides[-1]) < 64:
        target[...] = source
    else:
        for start in range(0, source.shape[-1], _STRIP):
            target[..., start : start + _STRIP] = source[..., start : start + _STRIP]
    return target
