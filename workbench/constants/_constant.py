"""The lazy constant that users hold."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

from workbench._display import Displayed, Table, counted, in_bytes
from workbench._errors import bad_arguments
from workbench.constants._elementwise import CAST_TYPES
from workbench.constants._recipe import Recipe, elementwise, from_array
from workbench.constants._stream import flat_chunks, materialize


class Constant(Displayed):
    """A source and a chain of pending operations. Arithmetic, slices and the methods here only lengthen the chain.

    Get one from `model.constants` or `wb.lazy`. Operations follow ONNX: both operands have one type.
    """

    __array_ufunc__ = None  # so that NumPy leaves `array * constant` to this class, and reads nothing
    __iter__ = None  # Python would iterate by index

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    @property
    def shape(self) -> tuple[int, ...]:
        return self._recipe.shape

    @property
    def dtype(self) -> np.dtype:
        return self._recipe.dtype.numpy()

    @property
    def nbytes(self) -> int:
        """In a file, where types of less than a byte are packed."""
        return self._recipe.nbytes

    @property
    def pending(self) -> int:
        """How many steps reading it would compute."""
        return sum(not step.stored for step in self._recipe.walk(stop=lambda step: step.stored))

    def numpy(self) -> np.ndarray:
        """The whole value, in a new array."""
        return materialize(self._recipe)

    def chunks(self) -> Iterator[np.ndarray]:
        """The elements in row-major order, a few megabytes at a time."""
        return (flat.copy() for flat in flat_chunks(self._recipe))

    def astype(self, dtype: DTypeLike) -> Constant:
        with bad_arguments("cast the constant"):
            target = ir.DataType.from_numpy(np.dtype(dtype))
            if not {target, self._recipe.dtype} <= CAST_TYPES:
                raise ValueError(f"there is no cast from {self.dtype} to {target.numpy()}")
            return Constant(self._recipe.cast(target))

    def reshape(self, *shape: Any) -> Constant:
        with bad_arguments("reshape the constant"):
            sizes = _integers(shape)
            rest = math.prod(self.shape) // (abs(math.prod(sizes)) or 1)
            if sizes.count(-1) > 1 or min(sizes, default=0) < -1:
                raise ValueError(f"{sizes} is no shape")
            return Constant(self._recipe.reshape(*(rest if n == -1 else n for n in sizes)))

    def transpose(self, *axes: Any) -> Constant:
        with bad_arguments("transpose the constant"):
            order = range(len(self.shape))
            return Constant(self._recipe.transpose(*([order[axis] for axis in _integers(axes)] or order[::-1])))

    @property
    def T(self) -> Constant:
        return self.transpose()

    def __getitem__(self, key: Any) -> Constant:
        keys = list(key) if isinstance(key, tuple) else [key]
        dots = next((i for i, each in enumerate(keys) if each is ...), len(keys))
        keys[dots : dots + 1] = [slice(None)] * (len(self.shape) - len(keys) + (dots < len(keys)))
        recipe, kept = self._recipe, []
        with bad_arguments("index the constant, which takes integers and slices"):
            for axis, each in enumerate(keys):
                taken = range(self.shape[axis])[each]
                kept += [len(taken)] if isinstance(taken, range) else []
                recipe = recipe.slice(axis, taken if isinstance(taken, range) else range(taken, taken + 1))
        return Constant(recipe.reshape(*kept))

    def __add__(self, other: Any) -> Constant:
        return self._apply("Add", self, other)

    def __radd__(self, other: Any) -> Constant:
        return self._apply("Add", other, self)

    def __sub__(self, other: Any) -> Constant:
        return self._apply("Sub", self, other)

    def __rsub__(self, other: Any) -> Constant:
        return self._apply("Sub", other, self)

    def __mul__(self, other: Any) -> Constant:
        return self._apply("Mul", self, other)

    def __rmul__(self, other: Any) -> Constant:
        return self._apply("Mul", other, self)

    def __truediv__(self, other: Any) -> Constant:
        return self._apply("Div", self, other)

    def __rtruediv__(self, other: Any) -> Constant:
        return self._apply("Div", other, self)

    def __neg__(self) -> Constant:
        return self._apply("Neg", self)

    def __abs__(self) -> Constant:
        return self._apply("Abs", self)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def _apply(self, op_type: str, *operands: Any) -> Constant:
        own = self._recipe.dtype

        def recipe(operand: Any) -> Recipe:
            if type(operand) is int or (type(operand) is float and own.is_floating_point()):
                operand = np.array(operand, self.dtype)  # a Python number takes the constant's type
            if (other := lazy(operand)).dtype != self.dtype:
                raise ValueError(f"the operands are {self.dtype} and {other.dtype}. Convert one with astype")
            return other._recipe

        with bad_arguments(f"apply {op_type}"):
            if own not in CAST_TYPES or own == ir.DataType.BOOL:
                raise ValueError(f"there is no arithmetic on {self.dtype}")
            return Constant(elementwise(op_type, [recipe(operand) for operand in operands]))

    def _headline(self) -> str:
        return f"{type_of(self._recipe)}, {in_bytes(self.nbytes)}: {counted(self.pending, 'pending step')}"

    def _tables(self) -> list[Table]:
        numbers = {step: number for number, step in enumerate(self._recipe.walk(), 1)}
        rows = [
            (number, step.label, ", ".join(str(numbers[o]) for o in step.operands), type_of(step), place_of(step))
            for step, number in numbers.items()
        ]
        return [Table("Chain", ["Step", "What", "Of", "Type", "Where"], rows, folded=len(rows) > 12)]


def lazy(array: ArrayLike | Constant) -> Constant:
    """A lazy constant over `array`. The array is not copied, so a later change to it shows."""
    if isinstance(array, Constant):
        return array
    with bad_arguments("make a constant"):
        values = np.asarray(array)
        if values.dtype.kind in "OSUTMm":
            raise ValueError(f"it takes numbers, not {values.dtype}")
        return Constant(from_array(values if values.dtype.isnative else values.astype(values.dtype.newbyteorder())))


def type_of(recipe: Recipe) -> str:
    return f"{recipe.dtype.numpy()}{list(recipe.shape)}"


def place_of(recipe: Recipe) -> str:
    return recipe.stored.place if recipe.stored else "pending"


def _integers(arguments: tuple[Any, ...]) -> list[int]:
    """Given one by one, or as one sequence."""
    return [operator.index(n) for n in (arguments[0] if len(arguments) == 1 and np.ndim(arguments[0]) else arguments)]
