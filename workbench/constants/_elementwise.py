"""ONNX's element-wise operators in NumPy.

Inputs are positional arguments and attributes are keywords. None can fail on a value, so they are safe to run late.
Through `apply`, an element's bits do not depend on its neighbours, so a constant may be computed in any pieces.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

Array = np.ndarray
Operator = Callable[..., Any]
Type = ir.DataType

# The types that NumPy computes with by itself.
PLAIN_TYPES = frozenset(Type.from_numpy(np.dtype(code)) for code in "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split())
_FLOAT8 = (Type.FLOAT8E4M3FN, Type.FLOAT8E4M3FNUZ, Type.FLOAT8E5M2, Type.FLOAT8E5M2FNUZ)
_SMALL_INTEGERS = (Type.INT4, Type.UINT4, Type.INT2, Type.UINT2)
CAST_TYPES = PLAIN_TYPES | {Type.BFLOAT16, Type.FLOAT4E2M1, *_FLOAT8, *_SMALL_INTEGERS}


def div(a: Array, b: Array) -> Array:
    # Integers round toward zero, where NumPy's // rounds down.
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def clip(x: Array, min: Any = None, max: Any = None) -> Array:
    x = x if min is None else np.maximum(np.asarray(min, x.dtype).reshape(()), x)
    return x if max is None else np.minimum(np.asarray(max, x.dtype).reshape(()), x)


def cast(x: Array, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    """Where ONNX leaves the result open, it is that of ONNX Runtime on x86."""
    target = Type(to)
    if target in _SMALL_INTEGERS:
        if x.dtype.kind == "f":
            x = np.trunc(x + np.copysign(0.5, x, dtype=np.float64))
        return (cast(x, to=Type.UINT8) & (2**target.bitwidth - 1)).view(target.numpy())
    if target.is_integer() and x.dtype.kind == "f":
        # Out of range, the processor's vector and scalar instructions disagree. So those values never reach them.
        if target == Type.UINT64:
            return np.where((x >= 2.0**63) & (x < 2.0**64), x.astype(np.uint64), cast(x, to=Type.INT64).view("u8"))
        via = np.dtype("i8" if target in (Type.INT64, Type.UINT32) else "i4")
        limit = np.float64(2 ** (8 * via.itemsize - 1))
        x = np.where(abs(x) < limit, x, -limit).astype(via)
    elif target not in PLAIN_TYPES:
        x = x.astype(np.float32)
        if saturate and target in _FLOAT8:
            x = clip(x, -float(target.max), float(target.max))
    return x.astype(target.numpy())


def _erf(x: Array) -> Array:
    from scipy.special import erf

    return erf(x)


def _in_float64(function: Operator) -> Operator:
    """Libraries differ in the last bit of these functions. Rounding a wider result is as near as any of them."""

    def rounded(*arrays: Array) -> Array:
        # NumPy takes another path, with other bits, for strided data and for scalars.
        wide = [np.array(array, np.float64, order="C", ndmin=1) for array in np.broadcast_arrays(*arrays)]
        return function(*wide).reshape(np.broadcast_shapes(*map(np.shape, arrays)))

    return rounded


def _nan_from_first(function: Operator) -> Operator:
    """Of two NaNs the processor keeps the first, and NumPy's vector and scalar loops swap the operands."""

    def steady(a: Array, b: Array) -> Array:
        result = function(a, b)
        if a.dtype.kind == "f" and np.isnan(min(a, b, key=np.size)).any():
            return np.where(np.isnan(a) & np.isnan(b), a, result)
        return result

    return steady


_add = _nan_from_first(np.add)

# The result is within an ulp of any runtime's, but need not be equal to it.
INEXACT: dict[str, Operator] = {
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "Cos": np.cos,
    "Cosh": np.cosh,
    "Erf": _erf,
    "Exp": np.exp,
    "Log": np.log,
    "Pow": np.power,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sin": np.sin,
    "Sinh": np.sinh,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Softsign": lambda x: x / (1 + abs(x)),
    "Tan": np.tan,
    "Tanh": np.tanh,
}

ELEMENTWISE: dict[str, Operator] = {name: _in_float64(function) for name, function in INEXACT.items()} | {
    "Abs": lambda x: np.abs(x),
    "Add": _add,
    "And": lambda a, b: a & b,
    "BitShift": lambda a, b, *, direction: {"LEFT": np.left_shift, "RIGHT": np.right_shift}[direction](a, b),
    "BitwiseAnd": lambda a, b: a & b,
    "BitwiseNot": lambda x: ~x,
    "BitwiseOr": lambda a, b: a | b,
    "BitwiseXor": lambda a, b: a ^ b,
    "Cast": cast,
    "Ceil": lambda x: np.ceil(x),
    "Clip": clip,
    "Div": div,
    "Equal": lambda a, b: a == b,
    "Floor": lambda x: np.floor(x),
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "IsInf": lambda x, *, detect_negative=1, detect_positive=1: (
        np.isinf(x) & np.where(x < 0, bool(detect_negative), bool(detect_positive))
    ),
    "IsNaN": lambda x: np.isnan(x),
    "LeakyRelu": lambda x, *, alpha=0.01: np.where(x < 0, x * float(np.float32(alpha)), x),
    "Less": lambda a, b: a < b,
    "LessOrEqual": lambda a, b: a <= b,
    "Max": lambda *arrays: functools.reduce(np.maximum, arrays),
    "Mean": lambda *arrays: functools.reduce(_add, arrays) * (1 / len(arrays)),
    "Min": lambda *arrays: functools.reduce(np.minimum, arrays),
    "Mod": lambda a, b, *, fmod=0: np.fmod(a, b) if fmod else np.mod(a, b),
    "Mul": _nan_from_first(np.multiply),
    "Neg": lambda x: -x,
    "Not": lambda x: ~x,
    "Or": lambda a, b: a | b,
    "PRelu": lambda x, slope: np.where(x < 0, x * slope, x),
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: clip(x, 0),
    "Round": lambda x: np.rint(x),
    "Sign": lambda x: np.sign(x),
    "Sqrt": lambda x: np.sqrt(x),
    "Sub": lambda a, b: a - b,
    "Sum": lambda *arrays: functools.reduce(_add, arrays),
    "Where": lambda condition, a, b: np.where(condition, a, b),
    "Xor": lambda a, b: a ^ b,
}


def apply(op_type: str, arrays: Sequence[Array], attributes: Mapping[str, Any], dtype: ir.DataType) -> Array:
    """Narrow types are computed as wide ones, and the result is rounded to `dtype`."""
    with np.errstate(all="ignore"):  # infinities and NaNs are results like any other
        result = np.asarray(ELEMENTWISE[op_type](*map(_widened, arrays), **attributes))
        return result.astype(dtype.numpy(), copy=False)


def accepts(operator: Operator, inputs: Sequence[object], attributes: Mapping[str, object]) -> bool:
    """False for a form that the function does not know, such as an attribute from another opset."""
    try:
        _signature(operator).bind(*inputs, **attributes)
    except TypeError:
        return False
    return True


_signature = functools.cache(inspect.signature)


def _widened(x: Any) -> Any:
    if x is None:  # an omitted input
        return x
    dtype = Type.from_numpy(x.dtype)
    if dtype in _SMALL_INTEGERS:
        return x.astype(np.int8)
    return x.astype(np.float32) if dtype.is_floating_point() and dtype.bitwidth < 32 else x
