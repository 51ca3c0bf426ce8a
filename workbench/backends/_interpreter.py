"""The interpreter: one NumPy function for each operator, and scipy.sparse for pruned layers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench._errors import WorkbenchError
from workbench.backends._backend import Plan
from workbench.backends._partition import Part
from workbench.constants._operators import OPERATORS, PLAIN_TYPES, Array, Operator, accepts, call
from workbench.constants._recipe import Recipe
from workbench.graph._layers import as_layer
from workbench.graph._nodes import attributes, constant, name_of
from workbench.graph._window import window_axes
from workbench.runtime._function import Stage
from workbench.sparse._weight import to_csr


def conv(x: Array, w: Any, b: Array | None = None, *, group: int = 1, **window: Any) -> Array:
    """Each output channel is a row of weights times a column of the input's pixels under the window."""
    batch, channels, *extents = x.shape
    taps = window.get("kernel_shape") or w.shape[2:]
    axes = window_axes(extents, taps, window)
    sizes = [axis.outputs for axis in axes]
    if any(axis.before or axis.after for axis in axes):
        x = np.pad(x, [(0, 0), (0, 0), *((axis.before, axis.after) for axis in axes)])

    # The input as each tap of the window sees it, channels first and the batch among the pixels.
    spans = [[slice(t * a.dilation, None, a.stride) for t in range(a.taps)] for a in axes]
    views = [x.swapaxes(0, 1)[:, :, *tap][:, :, *map(slice, sizes)] for tap in itertools.product(*spans)]
    columns = views[0] if len(views) == 1 else np.stack(views, axis=1)

    if group == 1:
        y = w.reshape(w.shape[0], -1) @ columns.reshape(channels * len(views), -1)
    else:
        y = w.reshape(group, w.shape[0] // group, -1) @ columns.reshape(group, channels // group * len(views), -1)
    y = y.reshape(w.shape[0], -1)
    if b is not None:
        y += b[:, None]
    return y.reshape(w.shape[0], batch, *sizes).swapaxes(0, 1)


def gemm(
    a: Array, b: Any, c: Array | None = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Array:
    y = alpha * ((a.T if transA else a) @ (b.T if transB else b))
    return y if c is None or beta == 0 else y + beta * c


def matmul(a: Array, b: Any) -> Array:
    if b.ndim != 2 or a.ndim <= 2:
        return a @ b
    return (a.reshape(-1, a.shape[-1]) @ b).reshape(*a.shape[:-1], b.shape[1])  # scipy.sparse multiplies matrices


def batch_norm(
    x: Array, gain: Array, shift: Array, mean: Array, var: Array, *, epsilon: float = 1e-5, momentum: float = 0.9
) -> Array:
    return ((x.swapaxes(1, -1) - mean) * (gain / np.sqrt(var + epsilon)) + shift).swapaxes(1, -1)


def reduce_mean(x: Array, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Array:
    everything = () if noop_with_empty_axes else None
    return x.mean(everything if axes is None or len(axes) == 0 else tuple(axes), keepdims=bool(keepdims))


def average_pool(x: Array, *, kernel_shape: tuple[int, ...], **window: Any) -> Array:
    """Without padding only, where it is a depthwise convolution with equal weights."""
    w = np.full((x.shape[1], 1, *kernel_shape), 1 / np.prod(kernel_shape), x.dtype)
    return conv(x, w, group=x.shape[1], **window)


# These add up many terms or round on the way, so they are left to ONNX Runtime in all but the wide float types.
FLOAT_OPERATORS: dict[str, Operator] = {
    "AveragePool": average_pool,
    "BatchNormalization": batch_norm,
    "Conv": conv,
    "Exp": lambda x: np.exp(x),
    "Gemm": gemm,
    "GlobalAveragePool": lambda x: x.mean(tuple(range(2, x.ndim)), keepdims=True),
    "MatMul": matmul,
    "ReduceMean": reduce_mean,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Tanh": lambda x: np.tanh(x),
}
_ALL_OPERATORS = OPERATORS | FLOAT_OPERATORS


class Interpreter:
    description = "NumPy interpreter"

    def refusal(self, node: ir.Node) -> str | None:
        if node.domain or node.op_type not in _ALL_OPERATORS:
            return f"the interpreter has no {node.op_type}"
        types = {value.dtype for value in (*node.inputs, *node.outputs) if value is not None}
        if not types <= PLAIN_TYPES or not all(isinstance(v.type, ir.TensorType) for v in node.outputs):
            return "it works on a type that NumPy lacks"
        if node.op_type in FLOAT_OPERATORS and node.outputs[0].dtype not in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
            return f"the interpreter's {node.op_type} is for float32 and float64"
        if node.op_type in FLOAT_OPERATORS and any(v is not None and 0 in (v.shape or ()) for v in node.inputs):
            return f"the interpreter's {node.op_type} takes no empty tensor"
        given = _attributes(node)
        padded = any(given.get("pads", ())) or given.get("ceil_mode") or "SAME" in given.get("auto_pad", "")
        unknown = not accepts(_ALL_OPERATORS[node.op_type], node.inputs, given) or len(node.outputs) > 1
        if unknown or (node.op_type == "AveragePool" and padded):
            return f"the interpreter lacks this form of {node.op_type}"
        return None

    def break_even(self, part: Part) -> dict[str, float]:
        # scipy.sparse does a multiply-add about a tenth as fast as BLAS does.
        return {layer.name: 0.88 for layer in part.layers if layer.node.attributes.get_int("group", 1) == 1}

    def generate(self, part: Part, plan: Plan) -> Stage:
        return Interpreted(part, plan)


def _attributes(node: ir.Node) -> dict[str, Any]:
    given = attributes(node)
    if given.get("training_mode") == 0:  # only says what its absence says
        del given["training_mode"]
    return given


@dataclass(frozen=True)
class Instruction:
    name: str
    operator: Operator
    operands: list[str | Recipe | None]  # a value by its name, or a constant
    attributes: dict[str, Any]
    result: str


class Interpreted(Stage):
    engine = "NumPy"

    def __init__(self, part: Part, plan: Plan) -> None:
        self.name = part.name
        self.inputs = [name_of(value) for value in part.inputs]
        self._outputs = [name_of(value) for value in part.outputs]
        self._instructions: list[Instruction] = []
        self._sparse: set[Recipe] = set()
        self._constants: dict[str | Recipe | None, Any] = {}
        for node in part.nodes:
            operands = [constant(value) or (value.name if value else None) for value in node.inputs]
            given = _attributes(node)
            if node.name in plan and plan[name_of(node)].sparse and (layer := as_layer(node)):
                rows, *others = layer.weight.shape
                operands[1] = matrix = layer.weight.reshape(rows, math.prod(others))
                self._sparse.add(matrix)
                if node.op_type == "Conv":  # the matrix no longer tells
                    given.setdefault("kernel_shape", layer.weight.shape[2:])
            operator = _ALL_OPERATORS[node.op_type]
            self._instructions.append(Instruction(name_of(node), operator, operands, given, name_of(node.outputs[0])))
        self._last_reader = {operand: each for each in self._instructions for operand in each.operands}

    def collect(self) -> None:
        for operand in self._last_reader:
            if isinstance(operand, Recipe):
                self._constants[operand] = to_csr(operand.evaluate()) if operand in self._sparse else operand.evaluate()

    def run(self, values: Mapping[str, Any]) -> dict[str, Any]:
        live = self._constants | {name: values[name] for name in self.inputs}
        for each in self._instructions:
            try:
                live[each.result] = call(each.operator, [live.get(name) for name in each.operands], each.attributes)
            except (ValueError, IndexError, MemoryError) as error:
                raise WorkbenchError(f"The node '{each.name}' cannot run on these inputs: {error}") from error
            for operand in each.operands:
                if self._last_reader[operand] is each and operand not in self._outputs:
                    live.pop(operand, None)
        return {name: np.array(live[name], order="C") for name in self._outputs}
