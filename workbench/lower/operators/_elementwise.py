"""Element-wise operators. In the table of formulas, operands are positional and attributes are keywords."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from workbench.graph._nodes import attributes, is_op, only_reader
from workbench.graph._quantisation import HALVES
from workbench.lower._formula import Expr, element_for
from workbench.lower._fusion import Fusion
from workbench.lower._operands import Elements, Operand, require
from workbench.lower.operators._table import CASTS, MOST_OPERANDS, NUMBERS, floats, known, lowers, opset_of

_FLOATS, _BOOLS = (DataType.FLOAT,), (DataType.BOOL,)
_LARGEST = float(np.finfo(np.float32).max)


class _Entry(NamedTuple):
    formula: Callable[..., Expr]
    takes: Collection[DataType] = _FLOATS
    gives: DataType | None = None  # if not what it takes


def _gelu(x: Expr, approximate: str = "none") -> Expr:
    require(approximate in ("none", "tanh"), "its approximation is unknown")
    if approximate == "tanh":
        inner = (x * (x * x).times_plus(0.044715 * math.sqrt(2 / math.pi), math.sqrt(2 / math.pi))).tanh()
    else:
        inner = (x * math.sqrt(0.5)).erf()
    return x * inner.times_plus(0.5, 0.5)


def _hard_sigmoid(x: Expr, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return x.times_plus(alpha, beta).clamp(0, 1)


def _folding(pair: Callable[[Expr, Expr], Expr]) -> Callable[..., Expr]:
    return lambda *operands: functools.reduce(pair, operands)


def _with_nans(pair: Callable[[Expr, Expr], Expr]) -> Callable[..., Expr]:
    return _folding(lambda x, y: y.where(y.is_nan(), pair(x, y)))


_COMPARISONS = {
    "Equal": Expr.equals,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}

_FORMULAS = {
    **{name: _Entry(compare, CASTS, DataType.BOOL) for name, compare in _COMPARISONS.items()},
    "Abs": _Entry(abs),
    "Add": _Entry(operator.add, NUMBERS),
    "And": _Entry(operator.and_, _BOOLS),
    "Ceil": _Entry(lambda x: -(-x).floor()),
    "Cos": _Entry(Expr.cos),
    "Div": _Entry(operator.truediv),
    "Elu": _Entry(lambda x, alpha=1.0: (alpha * (x.at_most(0).apply("exp_of_negative") - 1)).where(x < 0, x)),
    "Erf": _Entry(Expr.erf),
    "Exp": _Entry(Expr.exp),
    "Floor": _Entry(Expr.floor),
    "Gelu": _Entry(_gelu),
    "HardSigmoid": _Entry(_hard_sigmoid),
    "HardSwish": _Entry(lambda x: x * _hard_sigmoid(x, 1 / 6)),
    "IsNaN": _Entry(Expr.is_nan, gives=DataType.BOOL),
    "LeakyRelu": _Entry(lambda x, alpha=0.01: (x * alpha).where(x < 0, x)),
    "Log": _Entry(Expr.log),
    "Max": _Entry(_with_nans(Expr.at_least), NUMBERS),
    "Mean": _Entry(lambda *operands: _folding(operator.add)(*operands) / len(operands)),
    "Min": _Entry(_with_nans(Expr.at_most), NUMBERS),
    "Mul": _Entry(operator.mul, NUMBERS),
    "Neg": _Entry(operator.neg),
    "Not": _Entry(lambda x: x ^ True, _BOOLS),
    "Or": _Entry(operator.or_, _BOOLS),
    "PRelu": _Entry(lambda x, slope: (x * slope).where(x < 0, x)),
    "Reciprocal": _Entry(lambda x: 1 / x),
    "Relu": _Entry(lambda x: x.at_least(0)),
    "Round": _Entry(Expr.round),
    "Sigmoid": _Entry(Expr.sigmoid),
    "Sin": _Entry(Expr.sin),
    "Softplus": _Entry(lambda x: x.at_least(0) + (-abs(x)).apply("exp_of_negative").log1p()),
    "Sqrt": _Entry(Expr.sqrt),
    "Sub": _Entry(operator.sub, NUMBERS),
    "Sum": _Entry(_folding(operator.add)),
    "Swish": _Entry(lambda x, alpha=1.0: x * (x * alpha).sigmoid()),
    "Tanh": _Entry(Expr.tanh),
    "Xor": _Entry(operator.xor, _BOOLS),
}


@lowers(*_FORMULAS)
def _by_formula(f: Fusion, node: ir.Node, *inputs: Operand) -> Elements:
    formula, takes, gives = _FORMULAS[node.op_type]
    if opset_of(node) < 7:  # before NumPy's broadcasting
        alike = len({x.shape for x in inputs}) == 1 and {"axis", "broadcast", "consumed_inputs"}.isdisjoint(
            node.attributes
        )
        require(alike, "its opset is too old")
    require(len(inputs) <= MOST_OPERANDS, "it has too many operands")
    require({x.dtype for x in inputs} == {inputs[0].dtype} <= set(takes), "there is no kernel for its type")
    return f.map(functools.partial(formula, **attributes(node)), *inputs, dtype=gives or inputs[0].dtype)


@lowers("Cast")
def _cast(f: Fusion, node: ir.Node, x: Operand) -> Operand:
    if node.attributes["to"].value == x.dtype:
        return x
    if isinstance(x, Elements) and _is_looked_up(node, x.dtype):
        return replace(x, dtype=DataType(node.attributes["to"].value))
    to = node.attributes["to"].value
    require(x.dtype in CASTS and to in (*CASTS, *HALVES), "there is no kernel for its types")
    if to in HALVES:  # a Cast rounds, though arithmetic on such floats does not
        return f.map(lambda x: x.to("float32").apply(f"round_to_{DataType(to).name.lower()}"), x)
    return f.map(lambda x: _converted(x, DataType(to)), x, dtype=DataType(to))


def _is_looked_up(cast: ir.Node, dtype: DataType) -> bool:
    """A Gather takes no 4-bit table, so a Cast comes between. Only the rows that it picks need be widened."""
    wide = DataType.INT8 if dtype == DataType.INT4 else DataType.UINT8 if dtype == DataType.UINT4 else None
    return cast.attributes["to"].value == wide and is_op(only_reader(cast.outputs[0]), "Gather")


def _converted(x: Expr, to: DataType) -> Expr:
    if to in (DataType.FLOAT, DataType.BOOL):
        return x.to(element_for(to))
    if x.element == "float32":  # a number out of range may be converted to anything, so none is
        bound = 2.0 ** (max(to.bitwidth, 32) - 1)
        x = x.like(-bound).at_least(x).at_most(bound - bound / 2**24)
    whole, spare = x.to(element_for(to)), 32 - to.bitwidth
    return whole if spare <= 0 else whole << spare >> spare if to.is_signed() else whole & (2**to.bitwidth - 1)


@lowers("Clip")
def _clip(f: Fusion, node: ir.Node, x: Operand, low: Operand | None = None, high: Operand | None = None) -> Elements:
    require(x.dtype in CASTS and {each.dtype for each in (x, low, high) if each} == {x.dtype}, "it mixes types")
    for side, name, bound, limit in ((Expr.at_least, "min", low, -_LARGEST), (Expr.at_most, "max", high, _LARGEST)):
        if not bound and x.dtype == DataType.FLOAT:
            bound = Elements.number(node.attributes.get_float(name, limit))
        if bound:
            require(math.prod(bound.shape) == 1, "its bounds are not scalars")
            x = f.map(side, x, f.reshape(bound, ()), dtype=x.dtype)
    return f.plain(x)


@lowers("Pow")
def _pow(f: Fusion, node: ir.Node, x: Operand, _: Operand) -> Elements:
    floats(x)
    exponent, *others = known(node, "exponent", 1)
    require(not others and abs(exponent) in (0.5, *range(9)), "its exponent is not a half or a small whole number")
    return f.map(lambda x: _power(x, exponent), x)


def _power(x: Expr, exponent: float) -> Expr:
    if exponent < 0:
        return 1 / _power(x, -exponent)
    if exponent == 0.5:  # unlike the root, it is positive for -0 and for minus infinity
        return abs(x.where(x.equals(-math.inf), x.sqrt()))
    return functools.reduce(operator.mul, [x] * int(exponent) or [x.like(1)])


@lowers("Where")
def _where(f: Fusion, _: ir.Node, condition: Operand, then: Operand, otherwise: Operand) -> Elements:
    fits = condition.dtype == DataType.BOOL and then.dtype == otherwise.dtype in CASTS
    require(fits, "there is no kernel for its type")
    return f.map(Expr.where, then, condition, otherwise, dtype=then.dtype)


@lowers("BatchNormalization")
def _batch_norm(f: Fusion, node: ir.Node, x: Operand, *statistics: Operand) -> Elements:
    floats(x, *statistics)
    require(len(node.outputs) == 1 and not node.attributes.get_int("training_mode", 0), "it is training")
    require(len(x.shape) >= 2 and {each.shape for each in statistics} == {x.shape[1:2]}, "it is not per channel")
    epsilon = node.attributes.get_float("epsilon", 1e-5)

    def normalise(x: Expr, gain: Expr, shift: Expr, mean: Expr, variance: Expr) -> Expr:
        return (x - mean).times_plus(gain / (variance + epsilon).sqrt(), shift)

    return f.map(normalise, x, *(f.reshape(each, (*each.shape, *[1] * (len(x.shape) - 2))) for each in statistics))
