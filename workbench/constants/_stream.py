"""Reading and writing a recipe in chunks, within a fixed amount of memory."""

from __future__ import annotations

import contextlib
import functools
import math
import mmap
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

import numpy as np
import onnx_ir as ir

from workbench._display import in_bytes
from workbench._errors import WorkbenchError
from workbench.constants._box import Box, Shape, extents, index, runs, size, whole
from workbench.constants._file import ScratchFile
from workbench.constants._step import Step
from workbench.constants._storage import PACKED_GROUP, FileRange, Storage
from workbench.constants._tiler import Slab, Tiler, compute_if_small
from workbench.constants._workers import Job, run_all

SLAB_BYTES = 2**25
JOB_BYTES = 2**18  # less is not worth a thread's turn at the file
_STRIP = 128


def chunks(recipe: Step, in_order: bool = False) -> Iterator[np.ndarray]:
    """Boxes that make up the value. Only `in_order` do they follow row-major order."""
    tiler, slabs = _cut(recipe, math.inf, in_order)
    return (tiler.compute(tile) for slab in slabs for tile in slab.tiles)


def flat_chunks(recipe: Step, multiple: int = PACKED_GROUP) -> Iterator[np.ndarray]:
    """The elements in row-major order. All chunks but the last have a `multiple` of them: by default, whole bytes."""
    left = np.empty(0, recipe.dtype.numpy())
    for array in chunks(recipe.same_bytes, in_order=True):
        flat = contiguous(array).reshape(-1)
        flat = np.concatenate([left, flat]) if len(left) else flat
        flat, left = np.split(flat, [len(flat) - len(flat) % multiple])
        if len(flat):
            yield flat
    if len(left):
        yield left


def read_all(recipe: Step) -> np.ndarray:
    if 0 in recipe.shape:
        return np.empty(recipe.shape, recipe.dtype.numpy())
    flat = recipe if recipe.stored else recipe.same_bytes
    if flat.stored:
        return flat.stored.reader()(whole(flat.shape)).reshape(recipe.shape)
    return materialize(recipe)


def materialize(recipe: Step) -> np.ndarray:
    """The value in a buffer of its own."""
    flat = recipe.same_bytes
    result = _allocate(flat.shape, flat.dtype.numpy())
    if (small := compute_if_small(flat)) is not None:
        return _copy(small, result).reshape(recipe.shape)
    tiler, slabs = _cut(flat, math.inf)

    def fill(tile: Box) -> None:
        _copy(tiler.compute(tile), result[index(tile)])

    run_all(functools.partial(fill, tile) for slab in slabs for tile in slab.tiles)
    return result.reshape(recipe.shape)


def write(pieces: Iterable[bytes | Step], file: BinaryIO, advance: Callable[[int], object]) -> None:
    """Write bytes, and ONNX's raw form of each recipe's value, one after the other."""
    writer = _Writer(file, threading.Lock(), advance)

    def jobs() -> Iterator[Job]:
        for piece in pieces:
            if isinstance(piece, bytes):
                writer.append(piece)
            elif (raw := piece.packed()).dtype.bitwidth < 8 or raw.nbytes < JOB_BYTES:  # the former's slabs share bytes
                for flat in flat_chunks(piece):
                    writer.append(ir.Tensor(flat, piece.dtype).tobytes())
            else:
                yield from writer.jobs(*_cut(raw, SLAB_BYTES))

    run_all(jobs())
    writer.flush()


class _Writer:
    """Appends to a file. The slabs of a value may be written in any order, by any thread."""

    def __init__(self, file: BinaryIO, lock: threading.Lock, advance: Callable[[int], object] = lambda _: None) -> None:
        self._file, self._advance, self._end = file, advance, file.tell()
        self._lock, self._own = lock, threading.local()
        self._waiting, self._waiting_bytes = list[tuple[int, bytes]](), 0

    def append(self, content: bytes) -> None:
        self._waiting.append((self._end, content))
        self._end += len(content)
        self._waiting_bytes += len(content)
        if self._waiting_bytes >= JOB_BYTES:
            self.flush()

    def flush(self) -> None:
        self._put(self._waiting)
        self._waiting, self._waiting_bytes = [], 0

    def jobs(self, tiler: Tiler, slabs: list[Slab]) -> list[Job]:
        origin = self._end
        self._end += math.prod(tiler.recipe.shape) * tiler.recipe.dtype.numpy().itemsize
        return [functools.partial(self._write, tiler, slab, origin) for slab in slabs]

    def _write(self, tiler: Tiler, slab: Slab, origin: int) -> None:
        if not hasattr(self._own, "buffer"):  # fresh pages for each slab would cost as much as filling them
            self._own.buffer = _allocate((SLAB_BYTES,), np.dtype(np.uint8))
        dtype = tiler.recipe.dtype.numpy()
        raw = self._own.buffer[: size(slab.box) * dtype.itemsize]
        gathered = raw.view(dtype).reshape(extents(slab.box))
        for tile in slab.tiles:
            _copy(tiler.compute(tile), gathered[index(tile, slab.box)])
        starts, _ = runs(slab.box, tiler.recipe.shape)
        self._put(zip((origin + starts * dtype.itemsize).tolist(), raw.reshape(len(starts), -1), strict=True))

    def _put(self, rows: Iterable[tuple[int, bytes]]) -> None:
        with self._lock:
            written = 0
            for offset, row in rows:
                self._file.seek(offset)
                written += self._file.write(row)
            self._advance(written)


def _cut(recipe: Step, slab_bytes: float, in_order: bool = False) -> tuple[Tiler, list[Slab]]:
    """A few recipes cannot be cut without repeating work, such as a Reshape between two Transposes of coprime sizes.
    The step at fault is then computed once, into a temporary file, and read from there."""
    scratch, spilled = ScratchFile(), dict[Step, Storage]()
    blocking: list[Step] = []
    while True:
        tiler = Tiler(blocking[-1].same_bytes if blocking else recipe, spilled)
        slabs = tiler.cut(SLAB_BYTES, in_order=False) if blocking else tiler.cut(slab_bytes, in_order)
        if not isinstance(slabs, list):
            blocking.append(slabs)
        elif blocking:
            step = blocking.pop()
            with scratch.appending() as file:
                place = FileRange(scratch, file.tell(), step.dtype, step.shape, packed=False)
                run_all(_Writer(file, scratch.lock).jobs(tiler, slabs))
            spilled[step] = place
        else:
            return tiler, slabs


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


def contiguous(array: np.ndarray) -> np.ndarray:
    return array if array.flags.c_contiguous else _copy(array, np.empty(array.shape, array.dtype))


def _copy(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """NumPy transposes a whole row at a time, which uses one element of each cache line. Strips use them all."""
    if source.ndim < 2 or abs(source.strides[-1]) < 64:
        target[...] = source
    else:
        for start in range(0, source.shape[-1], _STRIP):
            target[..., start : start + _STRIP] = source[..., start : start + _STRIP]
    return target
