"""Aligned memory."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from workbench._arithmetic import round_up
from workbench._display import in_bytes
from workbench._errors import WorkbenchError
from workbench.graph._evaluator import Evaluator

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


class Arena:
    """The block that native stages take turns in. With symbolic sizes it grows to the largest call so far."""

    def __init__(self, size: int) -> None:
        self._sizes = Evaluator()
        self._size = self._sizes.of(size)
        self._hold(0 if self._sizes.symbols else size)

    def address(self, symbols: Mapping[str, int]) -> int:
        """Any earlier one is void, so only a stage that has its turn may ask."""
        if symbols and (size := self._sizes(symbols)[self._size]) > len(self._block):
            self._hold(0)  # so as not to have both at once
            self._hold(size)
        return self._address

    def _hold(self, size: int) -> None:
        block = allocate(size)
        self._block, self._address = block, block.ctypes.data
