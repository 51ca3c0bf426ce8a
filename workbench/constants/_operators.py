"""ONNX's element-wise and data-movement operators in NumPy, for recipes and for the interpreter.

Inputs are positional arguments and attributes are keywords. Where a later opset turned an attribute into an
input, one parameter serves both. None of these can fail on a value, so they are safe to run late.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

Array = np.ndarray
Operator = Callable[..., Any]

# The types that NumPy computes with by itself.
PLAIN_TYPES = frozenset(ir.DataType.from_numpy(np.dtype(code)) for code in "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split())


def div(a: Array, b: Array) -> Array:
    # Integers round toward zero, where NumPy's // rounds down.
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def clip(x: Array, min: Any = None, max: Any = None) -> Array:
    x = x if min is None else np.maximum(x, np.asarray(min, x.dtype).reshape(()))
    return x if max is None else np.minimum(x, np.asarray(max, x.dtype).reshape(()))


def cast(x: Array, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    return x.astype(ir.DataType(to).numpy())  # the other two attributes concern 8-bit floats only


def reshape(x: Array, shape: Any, *, allowzero: int = 0) -> Array:
    return x.reshape([x.shape[axis] if n == 0 and not allowzero else n for axis, n in enumerate(shape)])


def flatten(x: Array, *, axis: int = 1) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def squeeze(x: Array, axes: Any = None) -> Array:
    return np.squeeze(x, None if axes is None or np.size(axes) == 0 else tuple(np.ravel(axes)))


OPERATORS: dict[str, Operator] = {
    "Abs": lambda x: np.abs(x),
    "Add": lambda a, b: a + b,
    "Cast": cast,
    "Clip": clip,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Div": div,
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
    "Flatten": flatten,
    "Identity": lambda x: x,
    "Mod": lambda a, b, *, fmod=0: np.fmod(a, b) if fmod else np.mod(a, b),
    "Mul": lambda a, b: a * b,
    "Neg": lambda x: -x,
    "Relu": lambda x: clip(x, 0),
    "Reshape": reshape,
    "Sqrt": lambda x: np.sqrt(x),
    "Squeeze": squeeze,
    "Sub": lambda a, b: a - b,
    "Transpose": lambda x, *, perm=None: np.transpose(x, perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(np.ravel(axes))),
}


def accepts(operator: Operator, inputs: Sequence[object], attributes: Mapping[str, object]) -> bool:
    """False for a form that the function does not know, such as an attribute from another opset."""
    try:
        inspect.signature(operator).bind(*inputs, **attributes)
    except TypeError:
        return False
    return True


def call(operator: Operator, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Array:
    with np.errstate(all="ignore"):  # infinities and NaNs are results like any other
        return np.asarray(operator(*inputs, **attributes))
