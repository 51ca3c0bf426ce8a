"""The file of weights, in little-endian words of 64 bits. docs/formats.md describes it, and `_entry.py` reads it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import BinaryIO

import numpy as np

from workbench._progress import progress
from workbench.backends._memory import aligned
from workbench.runtime._bundle import end_to_end

MAGIC, VERSION = b"WBWEIGHT", 1
AT_MAGIC, AT_VERSION, AT_KEY, AT_SIZE, AT_CHECKSUM, AT_OFFSETS = 0, 1, 2, 4, 5, 6

_PIECE = 2**22  # bytes


def offsets(constants: Sequence[np.ndarray]) -> list[int]:
    """Of each, and then of the end. A sparse one's size depends on its mask, so the code cannot know them."""
    return end_to_end([8 * (AT_OFFSETS + len(constants)), *(len(each) for each in constants)])[1:]


def write(key: bytes, constants: Sequence[np.ndarray], file: BinaryIO) -> None:
    *starts, size = offsets(constants)
    table = np.array(starts, "<u8").view(np.uint8)
    checksum = sum(map(_checksum, (table, *constants), (8 * AT_OFFSETS, *starts))) % 2**64
    file.write(MAGIC + np.array([VERSION], "<u8").tobytes() + key + np.array([size, checksum], "<u8").tobytes())
    for raw in progress("Writing", [table, *constants], unit=" constants"):
        file.write(raw.data)
        file.write(bytes(aligned(file.tell()) - file.tell()))


def _checksum(raw: np.ndarray, offset: int) -> int:
    """Each word counts 2n + 1 times, by its place n in the file. That is odd, so a change to any one word shows."""
    total = 0
    for start in range(0, len(raw), _PIECE):
        piece = raw[start : start + _PIECE]
        words = np.pad(piece, (0, -len(piece) % 8)).view("<u8")
        total += int(words @ (2 * ((offset + start) // 8 + np.arange(len(words), dtype=np.uint64)) + 1))
    return total
