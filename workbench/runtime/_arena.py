"""Laying buffers out in one block of memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from workbench._display import in_bytes
from workbench._errors import WorkbenchError

ALIGNMENT = 64


@dataclass(frozen=True)
class Lifetime:
    size: int
    first: int  # the step that writes it
    last: int  # the last step that reads it


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def place(buffers: Sequence[Lifetime]) -> tuple[list[int], int]:
    """Offsets such that buffers alive together never overlap, and the total size. Largest first, lowest gap."""
    offsets = [0] * len(buffers)
    alive: dict[int, list[tuple[int, int]]] = {}  # the byte ranges taken at each step
    total = 0
    for index in sorted(range(len(buffers)), key=lambda i: -buffers[i].size):
        size, steps = round_up(buffers[index].size, ALIGNMENT), range(buffers[index].first, buffers[index].last + 1)
        offset = 0
        for start, end in sorted({taken for step in steps for taken in alive.get(step, ())}):
            if offset + size <= start:
                break
            offset = max(offset, end)
        for step in steps:
            alive.setdefault(step, []).append((offset, offset + size))
        offsets[index], total = offset, max(total, offset + size)
    return offsets, total


def allocate(size: int) -> np.ndarray:
    """Zeroed, aligned bytes."""
    try:
        block = np.zeros(size + ALIGNMENT, np.uint8)
    except MemoryError as error:
        raise WorkbenchError(f"Cannot allocate {in_bytes(size)}. Compile for smaller shapes.") from error
    return block[-block.ctypes.data % ALIGNMENT :][:size]
