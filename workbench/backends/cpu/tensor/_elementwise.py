"""ONNX's element-wise operators as formulas. Operands are positional, and attributes are keywords."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection
from typing import NamedTuple

from onnx_ir import DataType

from workbench.backends.cpu.tensor import _functions as fn
from workbench.backends.cpu.tensor._formula import Expr
from workbench.backends.cpu.tensor._tensors import require

FLOATS, BOOLS = (DataType.FLOAT,), (DataType.BOOL,)
NUMBERS = (DataType.FLOAT, DataType.INT32)
CASTS = (*NUMBERS, DataType.INT8, DataType.UINT8, DataType.INT16, DataType.UINT16, DataType.BOOL)


class Elementwise(NamedTuple):
    formula: Callable[..., Expr]
    takes: Collection[DataType] = FLOATS
    gives: DataType | None = None  # if not what it takes


def cast(x: Expr, to: DataType) -> Expr:
    if to == DataType.FLOAT:
        return x.to_float()
    if to == DataType.BOOL:
        return x.equals(0) ^ 1
    whole, spare = fn.truncated(x) if x.is_float else x, 32 - to.bitwidth
    return whole if not spare else whole << spare >> spare if to.is_signed() else whole & (2**to.bitwidth - 1)


def cast_halves(low: Expr, high: Expr, to: DataType) -> Expr:
    """Of an int64."""
    if to == DataType.FLOAT:  # the low half counts as signed, and the high one makes up for that
        return (high.to_float() - (low >> 31).to_float()).times_plus(2.0**32, low.to_float())
    return cast(low | high if to == DataType.BOOL else low, to)


def power(x: Expr, exponent: float) -> Expr:
    """For a half, or a whole exponent."""
    if exponent < 0:
        return 1 / power(x, -exponent)
    if exponent == 0.5:  # unlike the root, it is positive for -0 and for minus infinity
        return fn.absolute(x.where(x.equals(-math.inf), x.apply("sqrt")))
    return functools.reduce(operator.mul, [x] * int(exponent) or [x.like(1)])


def _gelu(x: Expr, approximate: str = "none") -> Expr:
    require(approximate in ("none", "tanh"), "its approximation is unknown")
    if approximate == "tanh":
        inner = fn.tanh(x * (x * x).times_plus(0.044715 * math.sqrt(2 / math.pi), math.sqrt(2 / math.pi)))
    else:
        inner = fn.erf(x * math.sqrt(0.5))
    return x * inner.times_plus(0.5, 0.5)


def _hard_sigmoid(x: Expr, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return (x * alpha + beta).clamp(0, 1)


def _folding(pair: Callable[[Expr, Expr], Expr]) -> Callable[..., Expr]:
    return lambda *operands: functools.reduce(pair, operands)


def _with_nans(pair: Callable[[Expr, Expr], Expr]) -> Callable[..., Expr]:
    return _folding(lambda x, y: y.where(fn.is_nan(y), pair(x, y)))


_COMPARISONS = {
    "Equal": Expr.equals,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}

ELEMENTWISE = {
    **{name: Elementwise(compare, CASTS, DataType.BOOL) for name, compare in _COMPARISONS.items()},
    "Abs": Elementwise(fn.absolute),
    "Add": Elementwise(operator.add, NUMBERS),
    "And": Elementwise(operator.and_, BOOLS),
    "Ceil": Elementwise(lambda x: fn.negative(fn.floor(fn.negative(x)))),
    "Div": Elementwise(operator.truediv),
    "Elu": Elementwise(lambda x, alpha=1.0: (alpha * (fn.exp_of_negative(x.at_most(0)) - 1)).where(x < 0, x)),
    "Erf": Elementwise(fn.erf),
    "Exp": Elementwise(fn.exp),
    "Floor": Elementwise(fn.floor),
    "Gelu": Elementwise(_gelu),
    "HardSigmoid": Elementwise(_hard_sigmoid),
    "HardSwish": Elementwise(lambda x: x * _hard_sigmoid(x, 1 / 6)),
    "IsNaN": Elementwise(fn.is_nan, gives=DataType.BOOL),
    "LeakyRelu": Elementwise(lambda x, alpha=0.01: (x * alpha).where(x < 0, x)),
    "Log": Elementwise(fn.log),
    "Max": Elementwise(_with_nans(Expr.at_least), NUMBERS),
    "Mean": Elementwise(lambda *operands: _folding(operator.add)(*operands) / len(operands)),
    "Min": Elementwise(_with_nans(Expr.at_most), NUMBERS),
    "Mul": Elementwise(operator.mul, NUMBERS),
    "Neg": Elementwise(fn.negative),
    "Not": Elementwise(lambda x: x ^ 1, BOOLS),
    "Or": Elementwise(operator.or_, BOOLS),
    "PRelu": Elementwise(lambda x, slope: (x * slope).where(x < 0, x)),
    "Reciprocal": Elementwise(lambda x: 1 / x),
    "Relu": Elementwise(lambda x: x.at_least(0)),
    "Round": Elementwise(fn.rounded),
    "Sigmoid": Elementwise(fn.sigmoid),
    "Softplus": Elementwise(lambda x: x.at_least(0) + fn.log_one_plus(fn.exp_of_negative(fn.negative(fn.absolute(x))))),
    "Sqrt": Elementwise(lambda x: x.apply("sqrt")),
    "Sub": Elementwise(operator.sub, NUMBERS),
    "Sum": Elementwise(_folding(operator.add)),
    "Tanh": Elementwise(fn.tanh),
    "Xor": Elementwise(operator.xor, BOOLS),
}
