"""Permutations of axes. As in ONNX and NumPy, axis i of the result is axis perm[i] of the source."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, TypeVar

import onnx_ir as ir

from workbench._errors import WorkbenchError
from workbench.graph._nodes import Dims, rank, required

Perm = tuple[int, ...]
T = TypeVar("T")

CHANNELS_FIRST, CHANNELS_LAST = LAYOUTS = ("channels_first", "channels_last")
IMAGE_RANKS = (3, 4, 5)  # a batch, channels, and one to three spatial axes


def identity(rank: int) -> Perm:
    return tuple(range(rank))


def is_identity(perm: Perm) -> bool:
    return perm == identity(len(perm))


def permute(items: Sequence[T], perm: Perm) -> tuple[T, ...]:
    """Also composes: p and then q is `permute(p, q)`."""
    return tuple(items[axis] for axis in perm)


def inverse(perm: Perm) -> Perm:
    return tuple(perm.index(axis) for axis in range(len(perm)))


def to_last(rank: int) -> Perm:
    """From N, C, H, W to N, H, W, C."""
    return (0, *range(2, rank), 1)


def to_first(rank: int) -> Perm:
    return inverse(to_last(rank))


def last_two_swapped(rank: int) -> Perm:
    return (*range(rank - 2), rank - 1, rank - 2)


def as_reshape(dims: Dims, perm: Perm) -> list[int] | None:
    """The target of a Reshape that does the same, if only axes of size 1 move and a constant can say so."""
    others = [axis for axis in perm if dims[axis] != 1]
    if others != sorted(others) or 0 in dims:
        return None
    if dims.count(None) <= 1:
        return [dims[axis] or -1 for axis in perm]
    in_place = all(dims[axis] is not None or axis == place for place, axis in enumerate(perm))
    return [dims[axis] or 0 for axis in perm] if in_place else None


def check_permutation(what: str, given: Any, rank: int | None = None) -> Perm:
    axes: list[Any] = list(given) if isinstance(given, Sequence) or getattr(given, "shape", None) else [None]
    whole = all(isinstance(axis, numbers.Integral) and not isinstance(axis, bool) for axis in axes)
    count = len(axes) if rank is None else rank
    if not whole or sorted(axes) != list(range(count)):
        raise WorkbenchError(f"{what} must name each of {count} axes once, counting from 0, and is {given!r:.200}.")
    return tuple(map(int, axes))


def perm_of(node: ir.Node) -> Perm | None:
    """Of a Transpose. None if that hangs on a rank that is unknown, or if it does not fit the rank."""
    given, count = node.attributes.get_ints("perm"), rank(required(node, 0))
    if given is None:
        return None if count is None else identity(count)[::-1]
    return tuple(given) if count in (None, len(given)) else None
