"""Generated functions that Python calls directly, on NumPy arrays."""

from __future__ import annotations

import ctypes
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench.backends.cpu._objects import TargetBuilder, Unit, link
from workbench.backends.cpu._target import Target
from workbench.loops._ir import Code, Pointer

# In NumPy's ABI an array object starts with the address of its data. Generated code reads it there, since
# `ctypes.data` on each operand would take as long as a small product.
_DATA_FIELD = object.__basicsize__


@dataclass(frozen=True)
class _Routine(Unit):
    name: str
    target: Target
    static: tuple[tuple[str, Any], ...]
    emit: Callable[..., None] = field(repr=False, compare=False)

    @property
    def parameters(self) -> list[inspect.Parameter]:
        _, *rest = inspect.signature(self.emit, eval_str=True).parameters.values()
        return [each for each in rest if each.kind != each.KEYWORD_ONLY]

    def loops(self) -> Code:
        b = TargetBuilder(self.name, self.target)
        given = [b.parameter(each.annotation, each.name) for each in self.parameters]
        self.emit(b, *(each.pointer() if isinstance(each, Pointer) else each for each in given), **dict(self.static))
        return b.finish()


def routine(emit: Callable[..., None]) -> Callable[..., None]:
    """`emit` takes a builder, then pointers and integers, and by keyword what the code is specialised to.

    The result takes a target, then contiguous arrays and ints, and the same keywords.
    """

    @functools.lru_cache(maxsize=256)
    def linked(target: Target, static: tuple[tuple[str, Any], ...]) -> tuple[Any, object]:
        library = link([unit := _Routine(emit.__name__, target, static, emit)], target)
        return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(unit.parameters))(library.address(unit.symbol)), library

    def call(target: Target, *arguments: np.ndarray | int, **static: Any) -> None:
        function, _library = linked(target, tuple(static.items()))  # it must outlive the call
        function(*[id(each) + _DATA_FIELD if isinstance(each, np.ndarray) else each for each in arguments])

    return call
