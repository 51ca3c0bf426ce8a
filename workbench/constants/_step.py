"""All that reading a constant in pieces needs to know of its recipe."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np
import onnx_ir as ir

from workbench.constants._box import Box, Shape
from workbench.constants._storage import Storage


class Step(Protocol):
    """`Recipe` says what each of these means."""

    dtype: ir.DataType
    shape: Shape
    stored: Storage | None

    @property
    def nbytes(self) -> int: ...

    @property
    def label(self) -> str: ...

    @property
    def same_bytes(self) -> Step: ...

    def needs(self, box: Box) -> Needs: ...

    def compute(self, box: Box, arrays: Sequence[np.ndarray]) -> np.ndarray: ...

    def walk(self, stop: Callable[[Step], object]) -> Iterator[Step]: ...

    def packed(self) -> Step: ...


Needs = Sequence[tuple[Step, Box]]
