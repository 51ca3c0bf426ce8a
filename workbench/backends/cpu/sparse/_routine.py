"""Generated functions that Python calls directly, on NumPy arrays."""

from __future__ import annotations

import ctypes
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from llvmlite import ir

from workbench.backends.cpu._builder import Builder, Int, Ptr
from workbench.backends.cpu._objects import link
from workbench.backends.cpu._target import Target

# In NumPy's ABI an array object starts with the address of its data. Generated code reads it there, since
# `ctypes.data` on each operand would take as long as a small product.
_DATA_FIELD = object.__basicsize__


@dataclass(frozen=True)
class _Unit:
    name: str
    target: Target
    static: tuple[tuple[str, Any], ...]
    emit: Callable[..., None] = field(repr=False, compare=False)

    @property
    def parameters(self) -> list[type[Ptr | Int]]:
        _, *rest = inspect.signature(self.emit, eval_str=True).parameters.values()
        return [each.annotation for each in rest if each.kind != each.KEYWORD_ONLY]

    def module(self) -> ir.Module:
        b = Builder(module := ir.Module(self.name), self.name, self.target, self.parameters)
        arguments = [each.pointer() if isinstance(each, Ptr) else each for each in b.arguments]
        self.emit(b, *arguments, **dict(self.static))
        b.finish()
        return module


def routine(emit: Callable[..., None]) -> Callable[..., None]:
    """`emit` takes a builder, then pointers and integers, and by keyword what the code is specialised to.

    The result takes a target, then contiguous arrays and ints, and the same keywords.
    """

    @functools.lru_cache(maxsize=256)
    def linked(target: Target, static: tuple[tuple[str, Any], ...]) -> tuple[Any, object]:
        library = link([unit := _Unit(f"sparse_{emit.__name__}", target, static, emit)], target)
        return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(unit.parameters))(library.address(unit.name)), library

    def call(target: Target, *arguments: np.ndarray | int, **static: Any) -> None:
        function, _library = linked(target, tuple(static.items()))  # it must outlive the call
        function(*[id(each) + _DATA_FIELD if isinstance(each, np.ndarray) else each for each in arguments])

    return call
