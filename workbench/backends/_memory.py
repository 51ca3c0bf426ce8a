"""Aligned memory."""

from __future__ import annotations

import numpy as np

from workbench._arithmetic import round_up
from workbench._display import in_bytes
from workbench._errors import WorkbenchError

ALIGNMENT = 64


def aligned(size: int) -> int:
    return round_up(size, ALIGNMENT)


def allocate(size: int) -> np.ndarray:
    """Zeroed, aligned bytes."""
    try:
        block = np.zeros(size + ALIGNMENT, np.uint8)
    except (MemoryError, ValueError, OverflowError) as error:
        raise WorkbenchError(f"There is no memory for a block of {in_bytes(size)}.") from error
    return block[-block.ctypes.data % ALIGNMENT :][:size]
